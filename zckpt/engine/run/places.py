"""Where a manager keeps its steps: in a directory that all ranks share, or on the nodes' disks (`tiered`)."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from zckpt.engine.load.protocol import LoadRequest
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import log
from zckpt.engine.run.mirror import Mirror
from zckpt.engine.run.restoring import Restore, Restored, all_steps, roll_back
from zckpt.engine.run.steps.directory import Run, step_name
from zckpt.engine.run.steps.retention import Retention
from zckpt.engine.run.steps.rotation import Rotation
from zckpt.engine.save.request import SaveRequest
from zckpt.engine.state.adapter import Runtime
from zckpt.engine.tier import bypass
from zckpt.errors import CheckpointExistsError
from zckpt.storage.base import Storage

#: Gives a new team on the channel of this name. Call it on the caller's thread, while the process group exists.
#: Once a later team has used the channel, an earlier one must not: it would not know of a lost connection.
TeamOn: TypeAlias = Callable[[str], Team]


class Places(ABC):
    """One rank's part. Except for `steps`, all ranks make the same calls."""

    #: The folder or prefix into which this rank saves.
    home: Storage

    @abstractmethod
    def steps(self) -> list[int]:
        """The committed steps, ascending."""

    @abstractmethod
    def prepare(self, request: SaveRequest, step: int, previous_step: int | None, *, is_last: bool) -> SaveRequest:
        """The request that saves `step` here. If it `is_last` before the job ends, no failed copy stops it."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the copies, and raise the error of the first that failed."""

    @abstractmethod
    def restore(self, runtime: Runtime, request: LoadRequest, step: int | None) -> Restored | None:
        """Load `step`, or else the newest that loads. None if the run is new."""

    @abstractmethod
    def roll_back(self, runtime: Runtime, step: int) -> None:
        """Make `step` the newest."""

    def meet(self) -> None:  # noqa: B027
        """Before each `prepare`, and also where the step is unusable on some ranks."""

    def secure_newest(self) -> None:  # noqa: B027
        """The job is about to end: begin whatever its newest step still needs to outlast it."""

    def interrupt(self) -> None:  # noqa: B027
        """Stop, on this rank alone, background work that is not worth waiting for."""


class SharedDirectory(Places):
    """A directory that all ranks share, and perhaps its mirror. These are added to the protocol of a plain save:

    | When | Where | What |
    |---|---|---|
    | Before the state is read | Every rank | Raise an earlier copy's error |
    | While the caller waits | Rank 0 | Refuse a step that is not the newest |
    | Before files are taken from a base | Rank 0 | Choose the newest step for that, if the run is incremental |
    | Before the first byte is written | Rank 0 | Rotate, to make room |
    | After the commit | Rank 0 | Rotate again. The first time, give up any later steps of a local tier |
    | After the save | Every rank | Start the copy to the mirror |
    """

    def __init__(self, runs: Sequence[Run], retention: Retention, team_on: TeamOn) -> None:
        """`runs` is the directory, followed by its mirror if it has one."""
        self._runs = runs
        self._run = runs[0]
        self._team_on = team_on
        self._mirror = Mirror(runs[0], runs[1], retention) if runs[1:] else None
        self._rotation = Rotation(self._run, retention, self._mirror.wait_for if self._mirror else None)
        self.home = self._run.directory
        self._has_saved = False

    def steps(self) -> list[int]:
        return all_steps(self._runs)

    def prepare(self, request: SaveRequest, step: int, previous_step: int | None, *, is_last: bool) -> SaveRequest:
        run, mirror = self._run, self._mirror
        communicator = self._team_on(mirror.channel).communicator if mirror else None

        def precondition() -> None:
            request.precondition()
            if mirror and not is_last:
                mirror.errors.raise_first()

        def check_destination() -> None:
            if previous_step is not None and step > previous_step:
                return  # while the steps ascend, the listing is left to `make_room`, and stays out of the pause
            require_newest(run, step)
            if mirror:
                with contextlib.suppress(OSError):  # a mirror that is down does not stop a save
                    require_newest(mirror.run, step)

        def choose_base() -> str | None:
            base = run.base_for(step)
            return None if base is None else step_name(base)

        def make_room(destination: Storage, need: int) -> None:
            require_newest(run, step)
            self._rotation.make_room(destination, need)

        def after_commit() -> None:
            if not self._has_saved:
                self._give_up_local_steps(step)
            self._rotation.after_commit(step)

        def after_save() -> None:
            if mirror and communicator:
                mirror.start(step, communicator)

        return dataclasses.replace(
            request,
            path=run.at(step),
            base=run.directory if run.is_incremental else None,
            choose_base=choose_base,
            precondition=precondition,
            check_destination=check_destination,
            make_room=make_room,
            after_commit=after_commit,
            after_save=after_save,
        )

    def _give_up_local_steps(self, step: int) -> None:
        """Those that the run has not come by, as far as its directory tells. The next save tries again."""
        previous = self._run.base_for(step)
        try:
            bypass.give_up_after(self.home, -1 if previous is None else previous)
        except OSError as error:
            log.warning("Could not look after a local tier's ledger in %s: %s", self.home.url, error)
        else:
            self._has_saved = True

    def wait(self) -> None:
        if self._mirror:
            self._team_on("main").lead("wait for the mirror", self._mirror.finish)

    def restore(self, runtime: Runtime, request: LoadRequest, step: int | None) -> Restored | None:
        team = self._team_on("main")
        restored = Restore(team, runtime, self._runs, request).run(step)
        if step is None and team.rank == 0:
            bypass.warn_of_later_steps(self.home, restored.loaded.step if restored else None)
        if restored and self._mirror and restored.loaded.place == 0:
            self._mirror.catch_up(restored.loaded.step, self._team_on(self._mirror.channel).communicator)
        return restored

    def roll_back(self, runtime: Runtime, step: int) -> None:
        team = self._team_on("main")
        roll_back(team, self._runs, step)
        team.lead("roll back", lambda: bypass.give_up_after(self.home, int(step)))


def require_newest(run: Run, step: int) -> None:
    """Raise CheckpointExistsError unless the step is newer than all in a directory."""
    in_the_way = run.steps(start=step)
    if in_the_way:
        raise CheckpointExistsError(
            f"Cannot save step {step}: {run.directory.url} already has step {in_the_way[-1]}. To continue that "
            "run call restore() first; to go back call rollback(step); for a new run use a new directory."
        )
