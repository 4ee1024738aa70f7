"""The directory of a run's checkpoints, as one process sees it."""

import contextlib
import re
import secrets
from collections.abc import Callable

from zckpt.engine.chunks.fetch import fetch, whole_chunk
from zckpt.engine.chunks.source import Source
from zckpt.engine.reader.lazy_values import metadata_of
from zckpt.engine.results import log, warn
from zckpt.engine.run.retention import Retention
from zckpt.errors import CheckpointError, CorruptCheckpointError, UsageError
from zckpt.storage.base import Storage

_STEP = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,15})")
SET_ASIDE = re.compile(r"step_[0-9]+\.(corrupt|rolled-back)-[0-9a-f]+")


def _damage(storage: Storage) -> CorruptCheckpointError | None:
    """What would stop a load. Unlike `verify`, this raises where storage merely fails to answer: that is no damage."""
    try:
        source = Source.open(storage)
        source.load_parts({part.rank: f"the values of rank {part.rank}" for part in source.manifest.parts})
        entries = ((name, entry) for name in source.manifest.arrays() for _, entry in source.entries(name))
        fetch(source, [read for one in entries for read in whole_chunk(source, *one)], "sha256", copy=False)
    except CorruptCheckpointError as error:
        return error
    return None


class Run:
    def __init__(self, directory: Storage) -> None:
        self.directory = directory
        #: Steps that this process has written or loaded, and so need no check before older ones go.
        self.trusted: set[int] = set()
        #: Has every step that rotation has met.
        self._scores: dict[int, float | None] = {}

    def at(self, step: int) -> Storage:
        return self.directory.child(f"step_{step:08d}")

    def _folders(self) -> list[int]:
        return sorted(int(match[1]) for name in self.directory.children() if (match := _STEP.fullmatch(name)))

    def steps(self, start: int = 0) -> list[int]:
        """The committed steps from `start` on, ascending, damaged or not."""
        return [step for step in self._folders() if step >= start and self.at(step).holds_checkpoint()]

    def require_unused(self) -> None:
        """For a run without steps: raise if that is no sign of a new run."""
        url = self.directory.url
        if self.directory.holds_checkpoint():
            raise UsageError(f"{url} is a checkpoint. Give the manager the directory above it, or use zckpt.load.")
        strange = [f"step_{step:08d}" for step in self._folders() if self.at(step).is_occupied()]
        if names := [*self._corrupt(), *strange]:
            raise CorruptCheckpointError(
                f"{url} holds only checkpoints that are damaged, or are not zckpt's: {names}. "
                "Repair or convert one, or move them away to start from scratch."
            )

    def _corrupt(self) -> list[str]:
        """The names of the checkpoints that were set aside as damaged."""
        return [
            name for name in self.directory.children() if (found := SET_ASIDE.fullmatch(name)) and found[1] == "corrupt"
        ]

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
        if retention.keep is None:
            return []
        # On an object store, each look into a folder is a request.
        steps = [step for step in self._folders() if step in self._scores or self.at(step).holds_checkpoint()]
        while doomed := retention.doomed({step: self._score(step, retention) for step in steps}, incoming):
            if steps[-1] in self.trusted or (damage := _damage(self.at(steps[-1]))) is None:
                self.trusted.add(steps[-1])
                break
            name = self.set_aside(steps.pop(), "corrupt")
            warn(f"Set a damaged checkpoint aside as {name}: {damage}")
        return doomed

    def _score(self, step: int, retention: Retention) -> float | None:
        if step not in self._scores:
            score = None
            if retention.keep_best is not None:
                with contextlib.suppress(CorruptCheckpointError, UsageError):
                    score = retention.score(metadata_of(Source.open(self.at(step))))
            self._scores[step] = score
        return self._scores[step]

    def rotate(self, retention: Retention, before_removal: Callable[[int], None] = lambda _: None) -> None:
        """After a commit. A failure here costs only space, so it does not fail the save."""
        try:
            for step in self.doomed(retention):
                before_removal(step)
                self.remove(step)
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove old checkpoints from %s: %s", self.directory.url, error)
