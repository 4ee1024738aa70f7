"""Decide which of a run's checkpoints may go, without changing anything."""

import os
from dataclasses import dataclass

from zckpt.engine.chunks.source import Source
from zckpt.engine.progress import Progress
from zckpt.engine.reader.lazy_values import metadata_of
from zckpt.engine.run.directory import Run
from zckpt.engine.run.retention import Retention, best_step
from zckpt.engine.tools.verify import verify
from zckpt.errors import CorruptCheckpointError, UsageError


@dataclass(frozen=True)
class Pruning:
    kept: list[int]
    doomed: list[int]
    #: The first problem of each checkpoint that was to be kept and is damaged. These stay, and count for nothing.
    damaged: dict[int, str]


def plan_pruning(run: Run, retention: Retention, progress: Progress | None = None) -> Pruning:
    """Before any step is given up, the newest and the best are verified, and the other recent ones measured."""
    scores = _scores(run, retention)
    damaged: dict[int, str] = {}
    checked: set[tuple[int, bool]] = set()
    while doomed := retention.doomed(scores):
        recent = sorted(scores, reverse=True)[: retention.keep]
        in_full = recent[:1] if (best := best_step(scores)) is None else [recent[0], best]
        due = [(step, False) for step in in_full] + [(step, True) for step in recent if step not in in_full]
        if (check := next((one for one in due if one not in checked), None)) is None:
            break
        step, quick = check
        checked.add(check)
        if problems := verify(run.at(step), quick=quick, progress=progress).problems:
            damaged[step] = problems[0]
            del scores[step]
    # A step that stays may be a symbolic link to one that would go.
    staying = {_place(run, step) for step in scores.keys() - doomed}
    doomed = [step for step in doomed if _place(run, step) not in staying]
    return Pruning(sorted(scores.keys() - doomed), doomed, dict(sorted(damaged.items())))


def _place(run: Run, step: int) -> str:
    storage = run.at(step)
    return storage.url if storage.remote else os.path.realpath(storage.url)


def _scores(run: Run, retention: Retention) -> dict[int, float | None]:
    scores: dict[int, float | None] = dict.fromkeys(run.steps())
    if retention.keep_best is None:
        return scores
    keys: set[object] = set()
    for step in scores:
        try:
            metadata = metadata_of(Source.open(run.at(step)))
        except CorruptCheckpointError:
            continue
        keys.update(metadata)
        scores[step] = retention.score(metadata)
    if scores and retention.keep_best not in keys:
        raise UsageError(
            f"No checkpoint in {run.directory.url} has {retention.keep_best!r} in its metadata, so none is best. "
            f"The keys are {sorted(key for key in keys if isinstance(key, str))[:20]}."
        )
    return scores
