"""Going back to a saved step: restoring the newest that loads, and rolling a run back.

`runs` is always the manager's directory, followed by its mirror if it has one. Only rank 0 lists and renames; the
other ranks wait for it, however long that takes.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.ranks.failures import require_same, sendable
from zckpt.engine.ranks.team import Team, always
from zckpt.engine.results import LoadReport, log
from zckpt.engine.run.steps.directory import MAX_LOOKS, Run
from zckpt.engine.save.request import check_step
from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    PartialLoadError,
    UsageError,
)


class Candidate(msgspec.Struct, frozen=True):
    """One copy of a step."""

    step: int
    #: The index in `runs`: 0 for the directory, 1 for the mirror. The local tier adds a place of its own.
    place: int


class Intent(msgspec.Struct, frozen=True):
    """What one rank was called with."""

    urls: list[str]
    step: int | None


@dataclass(frozen=True)
class Restored:
    """The outcome of a restore."""

    loaded: Candidate
    report: LoadReport
    #: A sentence for each damaged checkpoint that was passed over.
    warnings: list[str]


class OvertakenError(Exception):
    """The step that was being loaded has been removed or replaced."""


def all_steps(runs: Sequence[Run]) -> list[int]:
    """The steps that any of the runs has, ascending."""
    return sorted({step for run in runs for step in run.steps()})


class Restore:
    """One restore on one rank. It tries the candidates, newest first, until one loads.

    | The load fails, and the step | Then |
    |---|---|
    | is gone, as another job's rotation removed it | List the steps again |
    | is damaged | Try the next |
    | does not fit the state, or cannot be read | Raise |
    """

    def __init__(self, team: Team, runtime: Runtime, runs: Sequence[Run], request: LoadRequest) -> None:
        """The request's path is replaced with that of each candidate."""
        self._team = team
        self._runtime = runtime
        self._runs = runs
        self._request = request
        #: The problem of each candidate that was found damaged.
        self._damaged: dict[Candidate, str] = {}
        #: The candidates that could not be found once, though they are there.
        self._missed: set[Candidate] = set()
        #: The error of a load that lost its checkpoint after it had begun to change the state.
        self._partial: PartialLoadError | None = None

    def run(self, step: int | None) -> Restored | None:
        """Load `step`, or else the newest that loads. None if the run is new."""
        try:
            restored = self._search(step)
        except CheckpointError as error:
            if self._partial is None or isinstance(error, PartialLoadError):
                raise
            raise self._partial from error
        if restored is None and self._partial is not None:
            raise self._partial
        return restored

    def _search(self, step: int | None) -> Restored | None:
        for _ in range(MAX_LOOKS):
            with contextlib.suppress(OvertakenError):
                return self._load_first_intact(step)
        raise CheckpointError(
            f"{MAX_LOOKS} checkpoints of {self._run_name()} were removed while they were being loaded. "
            "Let the job that saves them keep more, or save less often."
        )

    def _load_first_intact(self, step: int | None) -> Restored | None:
        for candidate in self._list(step):
            if candidate in self._damaged:
                continue
            try:
                report = self._load(candidate)
            except CorruptCheckpointError as error:
                self._damaged[candidate] = str(error)
            else:
                return self._conclude(candidate, report)
        if self._damaged:
            raise self._nothing_loads(step)
        return None

    def _list(self, step: int | None) -> list[Candidate]:
        """The newest first, and the directory's copy before the mirror's."""

        def list_candidates(intents: list[Intent]) -> list[Candidate]:
            wanted = agreed_step(intents)
            self._runs[0].directory.sweep()
            candidates = _candidates(self._runs, start=0)
            if wanted is not None:
                candidates = [one for one in candidates if one.step == wanted]
                if not candidates:
                    raise _no_such_step(self._runs, wanted)
            if not candidates:
                for run in self._runs:
                    require_new(run)
            return candidates

        return self._team.vote(
            "list the steps",
            lambda: intent_of(self._runs, step),
            list_candidates,
            ballot=Intent,
            decision=list[Candidate],
            keep_waiting=always,
        )

    def _load(self, candidate: Candidate) -> LoadReport:
        """Raises OvertakenError in place of an error that is due to another job's rotation."""
        storage = self._runs[candidate.place].at(candidate.step)
        request = dataclasses.replace(self._request, path=storage)
        try:
            return Load(self._team, self._runtime.adapter(self._team.size), request).run()
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            is_there = self._team.lead("look again", storage.holds_checkpoint, decision=bool)
            if not is_there:
                raise OvertakenError from error
            if isinstance(error, CorruptCheckpointError) or candidate in self._missed:
                raise
            self._missed.add(candidate)  # it may have been replaced
            raise OvertakenError from error
        except PartialLoadError as error:
            # A strict load of the next step overwrites all that this one has written. Another might not.
            if not (isinstance(error.__cause__, CheckpointNotFoundError) and self._request.strict):
                raise
            self._partial = error
            raise OvertakenError from error

    def _conclude(self, loaded: Candidate, report: LoadReport) -> Restored:
        def update_the_runs() -> None:
            # What was left out was not verified, and rotation must check it before older steps go.
            is_verified = not (report.skipped or report.unexpected or report.mismatched or report.padded)
            if is_verified and self._is_in_runs(loaded):
                run = self._runs[loaded.place]
                run.forget(loaded.step)
                run.health(loaded.step).trust()
            # Only now: if nothing loads, the next restart must find the same checkpoints and fail the same way.
            for candidate in filter(self._is_in_runs, self._damaged):
                self._set_aside(candidate, loaded)

        self._team.lead("set aside", update_the_runs)
        warnings = [f"{self._passed_over(one, loaded)} {problem}" for one, problem in self._damaged.items()]
        return Restored(loaded, report, warnings)

    def _is_in_runs(self, candidate: Candidate) -> bool:
        """Whether it is an ordinary checkpoint in one of `runs`."""
        return True

    def _passed_over(self, damaged: Candidate, loaded: Candidate) -> str:
        return f"{self._name_of(damaged)} is damaged, so {self._name_of(loaded)} was restored."

    def _name_of(self, candidate: Candidate) -> str:
        return self._runs[candidate.place].at(candidate.step).url

    def _run_name(self) -> str:
        return self._runs[0].directory.url

    def _set_aside(self, damaged: Candidate, loaded: Candidate) -> None:
        run = self._runs[damaged.place]
        if damaged.place == loaded.place and run.linked_from([loaded.step], [damaged.step]):
            return
        try:
            name = run.set_aside(damaged.step, "corrupt")
        except OSError as error:  # a read-only run can still be restored from
            log.warning("Could not set %s aside: %s", run.at(damaged.step).url, error)
        else:
            log.warning("Set a damaged checkpoint aside as %s", name)

    def _nothing_loads(self, step: int | None) -> CorruptCheckpointError:
        url = self._run_name()
        problems = "".join(f"\n  step {one.step}: {problem}" for one, problem in self._damaged.items())
        in_runs = filter(self._is_in_runs, self._damaged)
        if any(self._runs[one.place].health(one.step).has_hard_links() for one in in_runs):
            problems += (
                "\nThere are hard links among these files, as after incremental saves. Damage to a shared file hits "
                "every step that shares it, and overwriting it in place with an intact copy repairs them all."
            )
        if step is not None:
            return CorruptCheckpointError(
                f"No copy of step {step} in {url} can be loaded:{problems}\nRepair it, or restore another step."
            )
        return CorruptCheckpointError(
            f"No checkpoint in {url} can be loaded:{problems}\nRepair one, or move them away to start from scratch."
        )


def roll_back(team: Team, runs: Sequence[Run], step: int) -> None:
    """Rename the steps after `step` out of the way, the newest first."""

    def set_later_steps_aside(intents: list[Intent]) -> None:
        agreed_step(intents)
        if step not in all_steps(runs):
            raise _no_such_step(runs, step)
        later = _candidates(runs, start=int(step) + 1)
        for place, run in enumerate(runs):
            _require_no_links(run, [one.step for one in later if one.place == place])
        for one in later:
            runs[one.place].set_aside(one.step, "rolled-back")

    team.vote(
        "roll back",
        lambda: intent_of(runs, check_step(step)),
        set_later_steps_aside,
        ballot=Intent,
        keep_waiting=always,
    )


def intent_of(runs: Sequence[Run], step: int | None) -> Intent:
    """This rank's ballot. Raises UsageError for a step that cannot be one."""
    urls = [sendable(run.directory.url) for run in runs]
    return Intent(urls, None if step is None else check_step(step))


def agreed_step(intents: list[Intent]) -> int | None:
    """The step that all ranks have asked for. Raises UsageError if they differ."""
    require_same("the directory", [intent.urls for intent in intents])
    require_same("the step", [intent.step for intent in intents])
    return intents[0].step


def _candidates(runs: Sequence[Run], start: int) -> list[Candidate]:
    found = [Candidate(step, place) for place, run in enumerate(runs) for step in run.steps(start)]
    return sorted(found, key=lambda one: (-one.step, one.place))


def _no_such_step(runs: Sequence[Run], step: int) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(f"{runs[0].directory.url} has no step {step}. It has {all_steps(runs)}.")


def require_new(run: Run) -> None:
    """For a run without steps: object to whatever shows that starting from scratch would be a mistake."""
    url = run.directory.url
    if run.directory.holds_checkpoint():
        raise UsageError(f"{url} is a checkpoint. Give the manager the directory above it, or use zckpt.load.")
    unusable = run.unusable_names()
    if unusable and not run.steps():  # another job may have committed its first step just now
        raise CorruptCheckpointError(
            f"{url} holds only checkpoints that are damaged, or are not zckpt's: {unusable}. "
            "Repair or convert one, or move them away to start from scratch."
        )
    numbered = [name for name in run.other_checkpoints() if name[-1].isdigit()]
    if numbered:
        warn_without_raising(
            f"Nothing was restored, since {url} has no checkpoint named like step_00001000. To continue from one such "
            f"as {numbered[-1]}, rename it, or use zckpt.load."
        )


def _require_no_links(run: Run, later: list[int]) -> None:
    staying = set(run.steps()) - set(later)
    for step in sorted(staying):
        targets = run.linked_from([step], later)
        if targets:
            raise UsageError(
                f"Cannot roll back: {run.at(step).url} has a symbolic link to step {min(targets)}, which would be "
                "renamed. Replace the link with a copy, or remove it."
            )
