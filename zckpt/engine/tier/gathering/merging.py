"""Lays the nodes' folders of one step over one another. Each block comes from the first folder that has it intact."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from zckpt.engine.chunks.fetch import Digest, Read, read_stored
from zckpt.engine.chunks.reads import block_steps
from zckpt.engine.chunks.source import Source
from zckpt.engine.progress import Progress
from zckpt.engine.tier.gathering.choosing import Chosen, remedy
from zckpt.engine.tools import rewrite
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.names import part_key
from zckpt.storage.base import Storage

T = TypeVar("T")


def gather(chosen: Chosen, destination: Storage, *, overwrite: bool, progress: Progress | None = None) -> list[str]:
    """Write the step as an ordinary checkpoint, like `rewrite.copy`. Returns the damaged files that it read around."""
    overlay = _Overlay(chosen)
    rewrite.copy(overlay, destination, overwrite=overwrite, progress=progress)
    return sorted(overlay.damaged)


class _Overlay(Source):
    """The checkpoint that the folders make together, as far as a copy needs it."""

    def __init__(self, chosen: Chosen) -> None:
        super().__init__(chosen.sources[0].storage, chosen.sources[0].raw)
        self._chosen = chosen
        #: For each writer, the folders in the order to try: a writer's files tend to lie together.
        self._likely: dict[int, Sequence[Source]] = {}
        self.damaged: set[str] = set()

    def part_bytes(self, rank: int, needed_for: str) -> bytes:
        return self._from_any(rank, part_key(rank), needed_for, lambda source: source.part_bytes(rank, needed_for))

    def fetch_stored(self, wanted: Sequence[tuple[Read, memoryview]], digest: Digest) -> None:
        """Always by SHA-256."""
        for read, memory in wanted:
            memory[:] = self._read(read)

    def _read(self, read: Read) -> memoryview:
        """The checked bytes of one read. If no folder has all its blocks intact, they are sought one by one."""
        try:
            return self._read_whole(read)
        except CorruptCheckpointError:
            block = self.manifest.block_size
            if self.manifest.compression or read.stop - read.start <= block:
                raise
        spans = block_steps(read.start, read.stop, block, block)
        blocks = [self._read_whole(dataclasses.replace(read, start=start, stop=stop)) for start, stop in spans]
        return memoryview(b"".join(blocks))

    def _read_whole(self, read: Read) -> memoryview:
        writer = self.writer(read.info, read.entry.chunk)
        return self._from_any(writer, read.entry.file, read.name, lambda source: read_stored(source, read))

    def _from_any(self, writer: int, file: str, needed_for: str, take: Callable[[Source], T]) -> T:
        sources = self._likely.get(writer, self._chosen.sources)
        damaged = []
        for source in sources:
            try:
                found = take(source)
            except CheckpointError:
                if not _lacks(source, file):
                    damaged.append(source.url_of(file))
                    self.damaged.add(source.url_of(file))
            else:
                if source is not sources[0]:
                    self._likely[writer] = [source, *(other for other in sources if other is not source)]
                return found
        where = f"is damaged or unreadable at {' and '.join(damaged)}" if damaged else "is in none of the folders"
        raise CorruptCheckpointError(
            f"Step {self._chosen.step} cannot be made whole: {file}, needed for {needed_for!r}, {where}. "
            f"{remedy(self._chosen.earlier)}"
        )


def _lacks(source: Source, file: str) -> bool:
    try:
        source.storage.size(source.manifest.key(file))
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
