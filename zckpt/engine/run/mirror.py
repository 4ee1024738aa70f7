"""Copies a run's steps to a second directory in the background: to its mirror, or from the nodes to shared storage.

Every rank queues the same copies, and sends its own files (`tools/joint_copy`) on a channel that no save uses. Only
rank 0 keeps the errors, and only it needs to wait: its part in a copy ends after that of all others.
"""

import contextlib
import dataclasses
import threading
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.communicator import Communicator, Solo
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import log
from zckpt.engine.run.steps.directory import Run, step_name
from zckpt.engine.run.steps.retention import Retention
from zckpt.engine.run.steps.rotation import Rotation
from zckpt.engine.save.unseen import UnseenErrors, new_thread, try_to_start
from zckpt.engine.tier.nodes import Nodes
from zckpt.engine.tier.restoring.holdings import find_holdings
from zckpt.engine.tier.restoring.opening import Copies
from zckpt.engine.tools.joint_copy.protocol import JointCopy, Origin, Terms
from zckpt.engine.tools.joint_copy.reach import Reach
from zckpt.engine.tools.rewrite import is_same_checkpoint
from zckpt.errors import CheckpointError, CheckpointExistsError, CorruptCheckpointError
from zckpt.storage.base import Storage

_CONNECT_SECONDS = 5.0


@dataclass(frozen=True)
class OnNodes:
    """Says that a step is spread over the nodes' folders, of which each rank sees one."""

    checkpoint_id: str
    nodes: Nodes
    #: A new team on a second channel, for reading other nodes' files. It connects only if a file is damaged.
    side_team: Team


@dataclass(frozen=True)
class _Job:
    step: int
    on_nodes: OnNodes | None
    only_if_behind: bool
    #: On rank 0: it copies the step apart from the others, and takes this turn only to tell them so.
    is_void: bool = False


class _Queued(NamedTuple):
    thread: threading.Thread
    #: By `time.monotonic`.
    since: float


#: The thread of the last copy that was queued on each channel, by its `id`. A group's managers share the channels.
_last_on_channel: dict[int, threading.Thread] = {}


class Mirror:
    """Copies steps from `origin` to `run` in order, each on a thread that first waits for the earlier ones.

    `start` and `catch_up` take a new communicator on `channel`.
    """

    def __init__(
        self, origin: Run, run: Run, retention: Retention, channel: Literal["mirror", "directory"] = "mirror"
    ) -> None:
        self.run = run
        self.channel = channel
        #: On rank 0: the copies that failed.
        self.errors = UnseenErrors()
        #: On rank 0: the ids of the checkpoints on the nodes that were copied, or were found to need no copy.
        self.settled: set[str] = set()
        #: How long the last copy that has ended took, from when it was queued.
        self.last_seconds = 0.0
        self._origin = origin
        self._rotation = Rotation(run, retention)
        self._reach = Reach()
        self._queued: dict[int, _Queued] = {}
        self._has_met = threading.Event()
        #: Set once the ranks have lost one another. Rank 0 then copies alone whatever it can read alone.
        self._has_lost_ranks = False

    def start(self, step: int, communicator: Communicator, on_nodes: OnNodes | None = None) -> None:
        """On every rank: copy a step that has just been committed."""
        self._enqueue(_Job(step, on_nodes, only_if_behind=False), Team(communicator))

    def catch_up(self, step: int, communicator: Communicator, on_nodes: OnNodes | None = None) -> None:
        """On every rank: copy an earlier step if `run` is behind it, as after a job died between commit and copy."""
        self._enqueue(_Job(step, on_nodes, only_if_behind=True), Team(communicator))

    def unfinished(self) -> dict[int, float]:
        """The steps whose copies are queued or running, each with the `time.monotonic` at which it was queued."""
        return {step: one.since for step, one in list(self._queued.items()) if one.thread.is_alive()}

    def wait_for(self, step: int, seconds: float | None = None) -> None:
        """Wait until the copy of one step has succeeded or failed, or for at most so many seconds."""
        queued = self._queued.get(step)
        if queued is not None:
            queued.thread.join(seconds)

    def finish(self) -> None:
        """Wait for all copies, and raise the error of the first that failed."""
        for step in list(self._queued):
            self.wait_for(step)
        self.errors.raise_first()

    def _enqueue(self, job: _Job, team: Team) -> None:
        self._queued = {step: one for step, one in self._queued.items() if one.thread.is_alive()}
        own = [one.thread for one in self._queued.values()]
        before = _last_on_channel.get(id(team.communicator.channel))
        on_channel = [before] if before and before.is_alive() else []
        is_own_turn = before in own or not (own or on_channel)
        if team.rank == 0 and team.size > 1 and job.on_nodes is None and not is_own_turn:
            # Another manager has the channel, and its mirror may be slow or down. Or that was so for the last step.
            self._launch(job, Team(Solo()), own)
            self._launch(dataclasses.replace(job, is_void=True), team, on_channel)
        else:
            self._launch(job, team, own + on_channel)

    def _launch(self, job: _Job, team: Team, earlier: list[threading.Thread]) -> None:
        is_next = not earlier
        since = time.monotonic()

        def take_turn() -> None:
            while earlier:
                earlier.pop().join()
            try:
                self._copy(job, team)
            except Exception as error:
                if team.rank == 0:
                    self._record_failure(job.step, error)
            self.last_seconds = time.monotonic() - since

        thread = new_thread(take_turn)
        if not try_to_start(thread):
            take_turn()
            return
        if not job.is_void:
            self._queued[job.step] = _Queued(thread, since)
        if team.size > 1:
            _last_on_channel[id(team.communicator.channel)] = thread
            if is_next:
                # Once the ranks are connected, one that exits is missed at once, and not only at the timeout.
                self._has_met.wait(_CONNECT_SECONDS)
                self._has_met.set()

    def _record_failure(self, step: int, error: Exception) -> None:
        cause = as_checkpoint_error(error, "mirror")
        url = self.run.directory.url
        if self.channel == "mirror":
            self.errors.add(CheckpointError(f"Step {step} was saved, but not mirrored to {url}: {cause}"))
            log.error("Mirroring step %d failed: %s", step, cause)
        else:
            self.errors.add(CheckpointError(f"Step {step} was saved on the nodes, but not copied to {url}: {cause}"))
            log.error("Copying step %d to %s failed: %s", step, url, cause)

    def _copy(self, job: _Job, team: Team) -> None:
        if job.on_nodes is not None:
            self._copy_from_nodes(job, job.on_nodes, team)
            return
        origin = Origin(self._origin.at(job.step))
        is_done = team.size > 1 and not self._has_lost_ranks and self._try_together(job, origin, team)
        if team.rank == 0 and not (is_done or job.is_void):
            alone = Team(Solo())
            self._carry_out(self._joint_copy(job, origin, alone), job, alone)

    def _try_together(self, job: _Job, origin: Origin, team: Team) -> bool:
        """False if rank 0 is to copy alone. It sees all files, so the others only make it faster."""
        helping = team if team.rank == 0 else Team(cast(Communicator, _UntilExit(team.communicator)))
        copy = self._joint_copy(job, origin, helping)
        try:
            if self._meet(job, team):  # also at exit, since a rank that never comes is missed only at the timeout
                self._carry_out(copy, job, helping)
                # A rank that left in the last vote would be missed by some only, and they would await it next time.
                team.each("end the copy", lambda: None)
        except _OutOfStepError:
            return False
        except CheckpointError as error:
            self._has_lost_ranks = not _is_connected(team)
            if not (self._has_lost_ranks or copy.was_withdrawn):
                raise
            if team.rank == 0:
                log.warning("Rank 0 mirrors step %d alone: %s", job.step, error)
            return False
        return True

    def _copy_from_nodes(self, job: _Job, on_nodes: OnNodes, team: Team) -> None:
        """If some file is intact on no node, the ranks read as a restore does, block by block from any of them."""
        folder = self._origin.at(job.step)
        self._meet(job, team)
        try:
            self._carry_out(self._joint_copy(job, Origin(folder, on_nodes.checkpoint_id), team), job, team)
        except CorruptCheckpointError as error:
            holdings = find_holdings(team, on_nodes.nodes, folder, on_nodes.checkpoint_id)
            with contextlib.ExitStack() as cleanup:
                source, _ = Copies(on_nodes.nodes, holdings, folder, {}).open(team, on_nodes.side_team, cleanup)
                self._carry_out(self._joint_copy(job, Origin(folder, whole=source), team), job, team)
            if team.rank == 0:
                log.warning("The copy of step %d was pieced together from several nodes: %s", job.step, error)
        self.settled.add(on_nodes.checkpoint_id)

    def _joint_copy(self, job: _Job, origin: Origin, team: Team) -> JointCopy:
        return JointCopy(team, origin, self.run.at(job.step), self._reach)

    def _meet(self, job: _Job, team: Team) -> bool:
        """Returns whether rank 0 wants the others' help.

        After a lost connection, some ranks may have queued a step that others have not. They drop it here.
        """

        def decide(steps: list[int]) -> tuple[int, int, bool]:
            return min(steps), max(steps), job.is_void

        while True:
            oldest, newest, is_void = team.vote(
                "agree to copy", lambda: job.step, decide, ballot=int, decision=tuple[int, int, bool]
            )
            self._has_met.set()
            if job.step < newest:
                raise _OutOfStepError(f"Other ranks have gone on to step {newest}.")
            if job.step == oldest:
                return not is_void

    def _carry_out(self, copy: JointCopy, job: _Job, team: Team) -> None:
        def tidy_up() -> None:
            self._rotation.after_commit(job.step)
            self.run.directory.sweep()  # only now, since the copy may have taken up what an interrupted one left

        if copy.run(lambda source: self._terms(job, source)):
            team.lead("rotate the copies", tidy_up)

    def _terms(self, job: _Job, source: Source) -> Terms | None:
        step = job.step
        taken = self.run.steps(start=step)
        if taken and job.only_if_behind:
            return None
        # Rotation would take this step for an old one, and a restore would take the other run's for the newest.
        if taken and (taken[-1] > step or _holds_another_checkpoint(self.run.at(step), source)):
            raise CheckpointExistsError(
                f"It already has step {taken[-1]}, which this run did not save. To continue that run call restore() "
                f"first; for a new run use a new {self.channel}."
            )
        base = self.run.base_for(step) if self.run.is_incremental else None
        return Terms(overwrite=bool(taken), base=None if base is None else step_name(base))


class _OutOfStepError(CheckpointError):
    """The other ranks are at a later copy, and take no part in this one."""


class _UntilExit:
    """The communicator of a rank that only helps. It hangs up once its program has ended.

    A launcher restarts a job when a failed rank exits, and that must not wait for a mirror that is slow or hung.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator

    def broadcast(self, data: bytes, phase: str) -> bytes:
        """Every vote and every heartbeat comes by here."""
        if not threading.main_thread().is_alive():
            self._communicator.abandon()
        return self._communicator.broadcast(data, phase)

    def __getattr__(self, name: str) -> object:
        return getattr(self._communicator, name)


def _is_connected(team: Team) -> bool:
    """After a vote that failed on all ranks. A communicator that has lost one raises again at once."""
    try:
        team.each("give up the copy", lambda: None)
    except CheckpointError:
        return False
    return True


def _holds_another_checkpoint(target: Storage, source: Source) -> bool:
    """False if the target holds a copy of `source`, or one that is too damaged to tell."""
    try:
        return not is_same_checkpoint(source, Source.open(target))
    except CorruptCheckpointError:
        return False
