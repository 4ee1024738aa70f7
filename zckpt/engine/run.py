"""The directory of a run's checkpoints, as one process sees it."""

import contextlib
import re
import secrets
import warnings
from collections.abc import Callable

from zckpt.engine.checkpoint import Checkpoint
from zckpt.engine.results import log
from zckpt.engine.retention import Retention
from zckpt.engine.source import Source
from zckpt.engine.verify import verify
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.storage.base import Storage

_STEP = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,15})")
_CORRUPT = re.compile(r"step_[0-9]+\.corrupt-[0-9a-f]+")


class Run:
    def __init__(self, directory: Storage) -> None:
        self.directory = directory
        #: Steps that this process has written or loaded, and so need no check before older ones go.
        self.trusted: set[int] = set()
        self._scores: dict[int, float | None] = {}

    def at(self, step: int) -> Storage:
        return self.directory.child(f"step_{step:08d}")

    def steps(self) -> list[int]:
        """The committed steps, ascending, damaged or not."""
        found = sorted(int(match[1]) for name in self.directory.children() if (match := _STEP.fullmatch(name)))
        return [step for step in found if self.at(step).holds_checkpoint()]

    def corrupt(self) -> list[str]:
        """The names of the checkpoints that were set aside as damaged."""
        return [name for name in self.directory.children() if _CORRUPT.fullmatch(name)]

    def set_aside(self, step: int, reason: str) -> str:
        name = f"step_{step:08d}.{reason}-{secrets.token_hex(4)}"
        self._forget(step)
        self.at(step).rename(name)
        return name

    def remove(self, step: int) -> None:
        self._forget(step)
        with contextlib.suppress(FileNotFoundError):
            self.at(step).remove()
        log.debug("removed %s", self.at(step).url)

    def _forget(self, step: int) -> None:
        self.trusted.discard(step)
        self._scores.pop(step, None)

    def doomed(self, retention: Retention, incoming: int = 0) -> list[int]:
        """The steps that `retention` gives up. They are older than a checkpoint that is known to be good."""
        steps = self.steps()
        while doomed := retention.doomed({step: self._score(step, retention) for step in steps}, incoming):
            if steps[-1] in self.trusted or (report := verify(self.at(steps[-1]))).ok:
                self.trusted.add(steps[-1])
                break
            name = self.set_aside(steps.pop(), "corrupt")
            warnings.warn(
                f"Set a damaged checkpoint aside as {name}: {report.problems[0]}", RuntimeWarning, stacklevel=1
            )
        return doomed

    def _score(self, step: int, retention: Retention) -> float | None:
        if retention.keep_best is None:
            return None
        if step not in self._scores:
            try:
                self._scores[step] = retention.score(Checkpoint(Source.open(self.at(step))).metadata)
            except CorruptCheckpointError:
                return None
        return self._scores[step]

    def rotate(self, retention: Retention, before_removal: Callable[[int], None] = lambda _: None) -> None:
        """After a commit. A failure here costs only space, so it does not fail the save."""
        try:
            for step in self.doomed(retention):
                before_removal(step)
                self.remove(step)
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove old checkpoints from %s: %s", self.directory.url, error)
