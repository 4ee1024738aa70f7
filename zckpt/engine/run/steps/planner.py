"""Decides which steps of a run may be removed. The manager, its mirror and `zckpt prune` all go by this plan.

1. The options name the steps to keep (`retention`). If that leaves none over, nothing is read.
2. Those that the run relies on are checked: the newest and the best in full, the other recent ones by their sizes.
3. A step with a fault is left where it is, and counts for nothing. Start again at 1 without it.
4. A step also stays if one that stays is a symbolic link to it, or has links into it.

So the newest intact step and the best intact one are never removed.
"""

from dataclasses import dataclass

from zckpt.engine.progress import Progress
from zckpt.engine.run.steps.directory import Run
from zckpt.engine.run.steps.health import Fault
from zckpt.engine.run.steps.retention import Retention, Scores, best_step
from zckpt.errors import CheckpointError


@dataclass(frozen=True)
class RemovalPlan:
    """Each step of a run in one of three groups, all ascending."""

    keep: list[int]
    remove: list[int]
    faulty: dict[int, Fault]
    #: None if no step has the metric of `keep_best`.
    best: int | None


def plan_removal(run: Run, retention: Retention, incoming: int = 0, progress: Progress | None = None) -> RemovalPlan:
    """Plan, and change nothing. `incoming` saves are about to start, and count toward `keep`."""
    scores: Scores = {}
    faulty: dict[int, Fault] = {}
    for step in run.steps_with_known():
        try:
            scores[step] = run.health(step).score(retention)
        except (CheckpointError, OSError) as error:  # for all we know, it is the best
            faulty[step] = Fault(str(error))

    while retention.surplus(scores, incoming):
        found = _first_fault(run, _relied_on(scores, retention, incoming), progress)
        if found is None:
            break
        step, fault = found
        faulty[step] = fault
        del scores[step]

    surplus = set(retention.surplus(scores, incoming))
    staying = (scores.keys() | faulty.keys()) - surplus
    surplus -= run.linked_from(staying, surplus)
    # Somebody may have removed a step meanwhile, or put something else in its place.
    gone = {step for step in surplus | faulty.keys() if not run.at(step).holds_checkpoint()}
    for step in gone:
        run.forget(step)
    return RemovalPlan(
        keep=sorted(scores.keys() - surplus),
        remove=sorted(surplus - gone),
        faulty={step: faulty[step] for step in sorted(faulty.keys() - gone)},
        best=best_step(scores),
    )


def _relied_on(scores: Scores, retention: Retention, incoming: int) -> dict[int, bool]:
    """The steps to check, each with whether it must be read in full."""
    newest, *other_recent = retention.recent(scores, incoming)
    in_full = {newest: True} | dict.fromkeys(other_recent, False)
    best = best_step(scores)
    if best is not None:
        in_full[best] = True
    return in_full


def _first_fault(run: Run, checks: dict[int, bool], progress: Progress | None) -> tuple[int, Fault] | None:
    for step, in_full in checks.items():
        fault = run.health(step).fault(in_full=in_full, progress=progress)
        if fault is not None:
            return step, fault
    return None
