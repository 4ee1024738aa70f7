"""Copies a run's checkpoints to a second directory, in the background, from rank 0."""

import threading
from collections.abc import Callable

from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.team import as_checkpoint_error
from zckpt.engine.results import log
from zckpt.engine.run.directory import Run
from zckpt.engine.run.retention import Retention
from zckpt.engine.save import background
from zckpt.engine.tools.rewrite import copy, is_same_checkpoint
from zckpt.errors import CheckpointError, CheckpointExistsError, CorruptCheckpointError
from zckpt.storage.base import Storage


class Mirror:
    def __init__(self, local: Run, remote: Run, retention: Retention) -> None:
        self.run = remote
        self._local, self._retention = local, retention
        self._threads: dict[int, threading.Thread] = {}
        self._failure: CheckpointError | None = None

    def start(self, step: int) -> None:
        """Copy a committed step, after those that are still under way."""
        self._enqueue(step, self._copy)

    def catch_up(self, step: int) -> None:
        """Copy a restored step if the mirror is behind it, as it is after a job died between commit and copy."""
        self._enqueue(step, lambda step: None if self.run.steps(step) else self._copy(step))

    def _enqueue(self, step: int, work: Callable[[int], None]) -> None:
        self._threads = {one: thread for one, thread in self._threads.items() if thread.is_alive()}
        arguments = step, work, list(self._threads.values())
        # Not a daemon: the interpreter finishes the copy before it exits.
        thread = threading.Thread(target=self._attend, args=arguments, name="zckpt-mirror", daemon=False)
        try:
            thread.start()
        except RuntimeError:  # see `threads.run_all`
            self._attend(*arguments)
        else:
            self._threads[step] = thread

    def _attend(self, step: int, work: Callable[[int], None], earlier: list[threading.Thread]) -> None:
        while earlier:
            earlier.pop().join()
        try:
            work(step)
        except Exception as error:
            cause = as_checkpoint_error(error, "mirror")
            log.error("Mirroring step %d failed: %s", step, cause)
            self._failure = self._failure or CheckpointError(
                f"Step {step} was saved, but not mirrored to {self.run.directory.url}: {cause}"
            )
            background.EXIT_CHECKS.add(self)

    def _copy(self, step: int) -> None:
        source, target = Source.open(self._local.at(step)), self.run.at(step)
        taken = self.run.steps(step)
        # Rotation would take this step for an old one, and a restore would take the other run's for the newest.
        if taken and (taken[-1] > step or self._is_rival(source, target)):
            raise CheckpointExistsError(
                f"It already has step {taken[-1]}, which this run did not save. To continue that run call restore() "
                "first; for a new run use a new mirror."
            )
        copy(source, target, overwrite=bool(taken))
        self.run.trusted.add(step)
        self.run.rotate(self._retention)
        self.run.directory.sweep()  # only now, since the copy may have taken up what an interrupted one left

    @staticmethod
    def _is_rival(source: Source, target: Storage) -> bool:
        """Whether the target holds another checkpoint, rather than a copy of this one or one past reading."""
        try:
            return not is_same_checkpoint(source, Source.open(target))
        except CorruptCheckpointError:
            return False

    def wait(self, step: int | None = None) -> None:
        """Until one step, or every step, has been dealt with."""
        for one, thread in list(self._threads.items()):
            if step in (None, one):
                thread.join()

    def finish(self) -> None:
        self.wait()
        self.raise_unseen()

    def raise_unseen(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            background.EXIT_CHECKS.discard(self)
            raise failure
