"""Copies a run's checkpoints to a second directory, in the background, from rank 0."""

import threading
from collections.abc import Callable

from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.results import log
from zckpt.engine.run.directory import Run
from zckpt.engine.run.retention import Retention
from zckpt.engine.run.rotation import Rotation
from zckpt.engine.save.unseen import UnseenErrors, new_thread, try_to_start
from zckpt.engine.tools.rewrite import copy, is_same_checkpoint
from zckpt.errors import CheckpointError, CheckpointExistsError, CorruptCheckpointError
from zckpt.storage.base import Storage


class Mirror:
    """Copies steps from `origin` to `run` in order, each on a thread that first waits for the earlier ones."""

    def __init__(self, origin: Run, run: Run, retention: Retention) -> None:
        self.run = run
        #: The copies that failed.
        self.errors = UnseenErrors()
        self._origin = origin
        self._rotation = Rotation(run, retention)
        self._threads: dict[int, threading.Thread] = {}

    def start(self, step: int) -> None:
        """Copy a step that has just been committed."""
        self._enqueue(step, self._copy)

    def catch_up(self, step: int) -> None:
        """Copy a restored step if the mirror is behind it, as it is after a job died between commit and copy."""
        self._enqueue(step, self._copy_if_behind)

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

    def _enqueue(self, step: int, work: Callable[[int], None]) -> None:
        self._threads = {other: thread for other, thread in self._threads.items() if thread.is_alive()}
        earlier = list(self._threads.values())

        def take_turn() -> None:
            while earlier:
                earlier.pop().join()
            try:
                work(step)
            except Exception as error:
                self._record_failure(step, error)

        thread = new_thread(take_turn)
        if try_to_start(thread):
            self._threads[step] = thread
        else:
            take_turn()

    def _record_failure(self, step: int, error: Exception) -> None:
        cause = as_checkpoint_error(error, "mirror")
        url = self.run.directory.url
        self.errors.add(CheckpointError(f"Step {step} was saved, but not mirrored to {url}: {cause}"))
        log.error("Mirroring step %d failed: %s", step, cause)

    def _copy_if_behind(self, step: int) -> None:
        if not self.run.steps(start=step):
            self._copy(step)

    def _copy(self, step: int) -> None:
        source = Source.open(self._origin.at(step))
        target = self.run.at(step)
        taken = self.run.steps(start=step)
        # Rotation would take this step for an old one, and a restore would take the other run's for the newest.
        if taken and (taken[-1] > step or _holds_another_checkpoint(target, source)):
            raise CheckpointExistsError(
                f"It already has step {taken[-1]}, which this run did not save. To continue that run call restore() "
                "first; for a new run use a new mirror."
            )
        base = self.run.base_for(step) if self.run.is_incremental else None
        copy(source, target, overwrite=bool(taken), base=None if base is None else self.run.at(base))
        self._rotation.after_commit(step)
        self.run.directory.sweep()  # only now, since the copy may have taken up what an interrupted one left


def _holds_another_checkpoint(target: Storage, source: Source) -> bool:
    """False if the target holds a copy of `source`, or one that is too damaged to tell."""
    try:
        return not is_same_checkpoint(source, Source.open(target))
    except CorruptCheckpointError:
        return False
