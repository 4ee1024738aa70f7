"""Copies a run's checkpoints to a second directory, in the background, from rank 0."""

import threading

from zckpt.engine import background
from zckpt.engine.results import log
from zckpt.engine.retention import Retention
from zckpt.engine.rewrite import copy
from zckpt.engine.run import Run
from zckpt.engine.source import Source
from zckpt.engine.team import as_checkpoint_error
from zckpt.errors import CheckpointError


class Mirror:
    def __init__(self, local: Run, remote: Run, retention: Retention) -> None:
        self.run = remote
        self._local, self._retention = local, retention
        self._threads: dict[int, threading.Thread] = {}
        self._failure: CheckpointError | None = None

    def start(self, step: int) -> None:
        """Copy a committed step, after those that are still under way."""
        self._threads = {one: thread for one, thread in self._threads.items() if thread.is_alive()}
        earlier = list(self._threads.values())
        thread = threading.Thread(target=self._copy, args=(step, earlier), name="zckpt-mirror", daemon=False)
        try:
            thread.start()
        except RuntimeError:  # see `threads.run_all`
            self._copy(step, earlier)
        else:
            self._threads[step] = thread

    def _copy(self, step: int, earlier: list[threading.Thread]) -> None:
        while earlier:
            earlier.pop().join()
        try:
            self.run.directory.sweep()
            copy(Source.open(self._local.at(step)), self.run.at(step))
            self.run.trusted.add(step)
            self.run.rotate(self._retention)
        except Exception as error:
            cause = as_checkpoint_error(error, "mirror")
            log.error("Mirroring step %d failed: %s", step, cause)
            background.EXIT_CHECKS.add(self)
            self._failure = self._failure or CheckpointError(
                f"Step {step} was saved, but not mirrored to {self.run.directory.url}: {cause}"
            )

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
