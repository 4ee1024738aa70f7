"""Copies a run's steps to a second directory in the background: to its mirror, or from the nodes to shared storage.

Every rank queues the same copies, and sends its own files (`tools/joint_copy`) on a channel that no save uses. Only
rank 0 keeps the errors, and only it needs to wait: its part in a copy ends after that of all others.
"""

import threading
from dataclasses import dataclass
from typing import Literal

from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.communicator import Communicator, Solo
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import log
from zckpt.engine.run.directory import Run, step_name
from zckpt.engine.run.retention import Retention
from zckpt.engine.run.rotation import Rotation
from zckpt.engine.save.unseen import UnseenErrors, new_thread, try_to_start
from zckpt.engine.tools.joint_copy.protocol import JointCopy, Origin, Terms
from zckpt.engine.tools.joint_copy.reach import Reach
from zckpt.engine.tools.rewrite import is_same_checkpoint
from zckpt.errors import CheckpointError, CheckpointExistsError, CorruptCheckpointError
from zckpt.storage.base import Storage

#: The thread of the last copy that was queued on each channel. A process's managers share the channels.
_last_on_channel: dict[str, threading.Thread] = {}
_CONNECT_SECONDS = 5.0


@dataclass(frozen=True)
class _Job:
    step: int
    origin: Origin
    only_if_behind: bool


class Mirror:
    """Copies steps from `origin` to `run` in order, each on a thread that first waits for the earlier ones.

    `start` and `catch_up` take a new communicator on `channel`. A `checkpoint_id` says that `origin` is this node's
    folder, which has only some of that checkpoint's files.
    """

    def __init__(
        self, origin: Run, run: Run, retention: Retention, channel: Literal["mirror", "directory"] = "mirror"
    ) -> None:
        self.run = run
        self.channel = channel
        #: On rank 0: the copies that failed.
        self.errors = UnseenErrors()
        self._origin = origin
        self._rotation = Rotation(run, retention)
        self._reach = Reach()
        self._threads: dict[int, threading.Thread] = {}
        self._has_met = threading.Event()
        #: Set once the ranks have lost one another. Rank 0 then copies alone whatever it can read alone.
        self._has_lost_ranks = False

    def start(self, step: int, communicator: Communicator, checkpoint_id: str | None = None) -> None:
        """On every rank: copy a step that has just been committed."""
        job = _Job(step, Origin(self._origin.at(step), checkpoint_id), only_if_behind=False)
        self._enqueue(job, Team(communicator))

    def catch_up(self, step: int, communicator: Communicator, checkpoint_id: str | None = None) -> None:
        """On every rank: copy a restored step if `run` is behind it, as after a job died between commit and copy."""
        job = _Job(step, Origin(self._origin.at(step), checkpoint_id), only_if_behind=True)
        self._enqueue(job, Team(communicator))

    def wait_for(self, step: int) -> None:
        """Wait until the copy of one step has succeeded or failed."""
        thread = self._threads.get(step)
        if thread is not None:
            thread.join()

    def finish(self) -> None:
        """Wait for all copies, and raise the error of the first that failed."""
        for step in list(self._threads):
            self.wait_for(step)
        self.errors.raise_first()

    def _enqueue(self, job: _Job, team: Team) -> None:
        self._threads = {step: thread for step, thread in self._threads.items() if thread.is_alive()}
        earlier = list(self._threads.values())
        before = _last_on_channel.get(self.channel)
        if team.size > 1 and before and before.is_alive():
            earlier.append(before)
        is_next = not earlier

        def take_turn() -> None:
            while earlier:
                earlier.pop().join()
            try:
                self._copy(job, team)
            except Exception as error:
                if team.rank == 0:
                    self._record_failure(job.step, error)

        thread = new_thread(take_turn)
        if not try_to_start(thread):
            take_turn()
            return
        self._threads[job.step] = thread
        if team.size > 1:
            _last_on_channel[self.channel] = thread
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
        """With all ranks if that can be done. Where rank 0 sees all files, the others only make it faster."""
        if not (job.origin.is_shared and self._has_lost_ranks):
            copy = JointCopy(team, job.origin, self.run.at(job.step), self._reach)
            try:
                self._meet(job.step, team)
                self._carry_out(copy, job, team)
            except _OutOfStepError:
                if not job.origin.is_shared:
                    raise
            except CheckpointError as error:
                self._has_lost_ranks = not _is_connected(team)
                if not (job.origin.is_shared and (self._has_lost_ranks or copy.was_withdrawn)):
                    raise
                if team.rank == 0:
                    log.warning("Rank 0 mirrors step %d alone: %s", job.step, error)
            else:
                return
        if team.rank == 0:
            alone = Team(Solo())
            self._carry_out(JointCopy(alone, job.origin, self.run.at(job.step), self._reach), job, alone)

    def _meet(self, step: int, team: Team) -> None:
        """After a lost connection, some ranks may have queued a step that others have not. They drop it here."""

        def extremes(steps: list[int]) -> tuple[int, int]:
            return min(steps), max(steps)

        while True:
            oldest, newest = team.vote("agree to copy", lambda: step, extremes, ballot=int, decision=tuple[int, int])
            self._has_met.set()
            if step < newest:
                raise _OutOfStepError(f"Other ranks have gone on to step {newest}.")
            if step == oldest:
                return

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
