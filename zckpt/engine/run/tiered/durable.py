"""Which steps go from the nodes to the directory and its mirror, and when. No save waits long for either.

A place is *behind* while it has a copy that was queued more than `PATIENCE_SECONDS` ago. After a copy that took that
long, it is behind while it has any.

| | The place keeps up | It is behind |
|---|---|---|
| A step is due | Its copy is queued | It is skipped. The first save after that, or `wait`, copies the newest step |
| That is a step of `keep_every` or `keep_best` | The same | It stays on the nodes, and is copied ahead of that one |
| Rotation would remove a step that is being copied | It waits | The step stays until a later save |
"""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

from zckpt.engine.ranks.team import Team
from zckpt.engine.run.mirror import Mirror, OnNodes
from zckpt.engine.run.places import TeamOn
from zckpt.engine.run.steps.directory import Run
from zckpt.engine.run.steps.retention import Retention, Scores, best_step
from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.tier.ledger import Entry, Ledger
from zckpt.engine.tier.tier import LocalTier
from zckpt.errors import CheckpointError
from zckpt.threads import run_within

PATIENCE_SECONDS = 5.0
#: How long a save waits for a copy if a node's disk has no room for the new step beside the one that is being copied.
SHORTAGE_SECONDS = 600.0
_CHANNELS: list[Literal["directory", "mirror"]] = ["directory", "mirror"]


class _Teams(NamedTuple):
    """For the copies to one place."""

    main: Team
    side: Team


def scores_of(ledger: Ledger, retention: Retention) -> Scores:
    """For each step of a ledger."""
    return {entry.step: retention.score(entry.metrics) for entry in ledger.steps}


class DurableCopies:
    """One rank's part. Rank 0 decides, and all ranks queue the same copies."""

    def __init__(
        self, tier: LocalTier, local: Run, runs: Sequence[Run], retention: Retention, team_on: TeamOn, every: int
    ) -> None:
        """`runs` is the directory, followed by its mirror, as far as there are any."""
        self._tier, self._retention, self._team_on, self._every = tier, retention, team_on, every
        self._mirrors = [Mirror(local, run, retention, name) for run, name in zip(runs, _CHANNELS, strict=False)]
        #: On rank 0: the places for which a copy was skipped, and no later one is queued yet.
        self._owed: set[Mirror] = set()
        self._warned: set[Mirror] = set()

    # All ranks call these.

    def prepare(self, *, is_last: bool) -> Callable[[Team], None]:
        """On the caller's thread, before a save. Call the result once the step is acknowledged."""
        teams = [self._teams_for(mirror) for mirror in self._mirrors]

        def start(team: Team) -> None:
            ledger = self._tier.ledger
            assert ledger is not None
            newest = ledger.steps[-1]
            choose = functools.partial(self._choose, ledger=ledger, is_last=is_last)
            for mirror, own_teams in zip(self._mirrors, teams, strict=True):
                entries = team.lead("choose the copies", functools.partial(choose, mirror), decision=list[Entry])
                for entry in entries:
                    queue = mirror.start if entry.step == newest.step else mirror.catch_up
                    queue(entry.step, own_teams.main.communicator, self._on_nodes(entry, own_teams))

        return start

    def catch_up(self, team: Team, newest: Entry) -> None:
        """Copy a step to the places that have nothing as new."""

        def lacking(mirror: Mirror) -> list[Entry]:
            self._owed.discard(mirror)
            with contextlib.suppress(OSError):  # the copy will meet that, and report it
                if mirror.run.steps(start=newest.step):
                    return []
            return [*self._chosen_before(newest.step, mirror), newest]

        for mirror in self._mirrors:
            teams = self._teams_for(mirror)
            for entry in team.lead("catch up", functools.partial(lacking, mirror), decision=list[Entry]):
                mirror.catch_up(entry.step, teams.main.communicator, self._on_nodes(entry, teams))

    def wait(self) -> None:
        """Make up for skipped copies, wait for all, and raise the error of the first that failed."""
        if not self._mirrors:
            return
        team = self._team_on("main")
        is_owed = team.lead("wait for the copies", lambda: bool(self._owed), decision=bool)
        ledger = self._tier.ledger
        if is_owed and ledger and ledger.steps and self._has_all_ranks(team):
            self.catch_up(team, ledger.steps[-1])
        team.lead("wait for the copies", self._finish)

    def secure(self, newest: Entry) -> None:
        """The job is about to end, so its newest step must be copied. A copy that has failed is tried once more."""
        if not self._mirrors:
            return
        team = self._team_on("main")
        if not self._has_all_ranks(team):
            self._warn_of_lost_group(newest.step)
            return

        def wait_for_copy() -> None:
            self._wait_for(newest.step)
            self.warn_of_failures()

        team.lead("wait for the copies", wait_for_copy)
        self.catch_up(team, newest)

    # Rank 0 calls these, during a save.

    def still_read(self, steps: Collection[int]) -> set[int]:
        """Those of the steps whose copies are unfinished. It waits for places that are not behind."""
        for mirror in self._mirrors:
            for step in steps:
                mirror.wait_for(step, _patience_with(mirror))
        return {step for mirror in self._mirrors for step in mirror.unfinished() if step in steps}

    def wait_for_room(self, step: int) -> None:
        """Before a step is removed. It is still being copied only if a node's disk is short of space."""
        deadline = time.monotonic() + SHORTAGE_SECONDS
        for mirror in self._mirrors:
            if step in mirror.unfinished():
                warn_without_raising(
                    f"This save waits for the copy of step {step} to {mirror.run.directory.url}, since a node has no "
                    f"room for another step beside that one. After {SHORTAGE_SECONDS:g} s the step is removed anyway, "
                    "and its copy fails. Free space on the nodes, lower keep, or raise durable_every."
                )
                mirror.wait_for(step, max(0, deadline - time.monotonic()))

    def is_safe(self, step: int) -> bool:
        """Whether a step of `keep_every` may leave the nodes: the directory has it, and no skipped copy needs it."""
        if self._owed or not self._tier.is_directory_up or self.still_read([step]):
            return False
        with contextlib.suppress(OSError):
            return run_within(self._mirrors[0].run.at(step).holds_checkpoint, PATIENCE_SECONDS)
        return False

    def warn_of_failures(self) -> None:
        """Give a warning, and no error, for the copies that have failed."""
        for mirror in self._mirrors:
            try:
                mirror.errors.raise_first()
            except CheckpointError as error:
                warn_without_raising(str(error))

    def _choose(self, mirror: Mirror, ledger: Ledger, is_last: bool) -> list[Entry]:
        """What to queue after a save, oldest first."""
        newest = ledger.steps[-1]
        is_due = ledger.saves % self._every == 0 or newest in self._chosen(ledger)
        if not (is_due or is_last or mirror in self._owed):
            return []
        if mirror.unfinished() and not _patience_with(mirror) and not is_last:
            self._owed.add(mirror)
            self._warn_of_skipping(mirror, newest.step)
            return []
        self._owed.discard(mirror)
        return [*self._chosen_before(newest.step, mirror), newest]

    def _chosen(self, ledger: Ledger) -> list[Entry]:
        """The steps of `keep_every` and `keep_best`."""
        best, every = best_step(scores_of(ledger, self._retention)), self._retention.keep_every
        return [entry for entry in ledger.steps if entry.step == best or (every and entry.step % every == 0)]

    def _chosen_before(self, step: int, mirror: Mirror) -> list[Entry]:
        """Those that may not have reached a place yet. They go first, since it takes no step older than its newest."""
        assert self._tier.ledger is not None
        unfinished = mirror.unfinished()
        earlier = [entry for entry in self._chosen(self._tier.ledger) if entry.step < step]
        return [entry for entry in earlier if entry.step not in unfinished and entry.id not in mirror.settled]

    def _teams_for(self, mirror: Mirror) -> _Teams:
        return _Teams(self._team_on(mirror.channel), self._team_on(f"{mirror.channel}-reads"))

    def _on_nodes(self, entry: Entry, teams: _Teams) -> OnNodes:
        return OnNodes(entry.id, self._tier.nodes, teams.side)

    def _has_all_ranks(self, team: Team) -> bool:
        """False once the process group has ended."""
        return team.size == len(self._tier.nodes.number_of)

    def _wait_for(self, step: int) -> None:
        for mirror in self._mirrors:
            mirror.wait_for(step)

    def _finish(self) -> None:
        with contextlib.ExitStack() as all_of_them:  # also after one has raised
            for mirror in self._mirrors:
                all_of_them.callback(mirror.finish)

    def _warn_of_skipping(self, mirror: Mirror, step: int) -> None:
        if mirror not in self._warned:
            self._warned.add(mirror)
            warn_without_raising(
                f"{mirror.run.directory.url} is slower than the saves, or does not answer, so step {step} is not "
                "copied there. From now on, steps are skipped while a copy is running. Raise durable_every to choose "
                "which go there."
            )

    def _warn_of_lost_group(self, step: int) -> None:
        if self._tier.nodes.rank != 0:
            return
        self._wait_for(step)
        directory = self._mirrors[0].run
        with contextlib.suppress(OSError):
            if directory.at(step).holds_checkpoint():
                return
        warn_without_raising(
            f"Step {step} is on the nodes only, since the process group has ended. Close the manager before that, so "
            f"that the last step is copied to {directory.directory.url}."
        )


def _patience_with(mirror: Mirror) -> float:
    """For how many more seconds a save may wait for a place's unfinished copies. Zero if it is behind."""
    queued = mirror.unfinished()
    if not queued or mirror.last_seconds > PATIENCE_SECONDS:
        return 0.0
    return max(0.0, min(queued.values()) + PATIENCE_SECONDS - time.monotonic())
