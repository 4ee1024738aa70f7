"""Turn the boxes that a load wants into reads: ranges of whole blocks, each with its entry in the index."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zckpt.engine.chunks.stored import BATCH_CHUNKS, StoredCheckpoint
from zckpt.engine.state.buffers import WINDOW, Piece
from zckpt.format.index import Entry
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Box, Span, intersect, whole
from zckpt.plan.reads import Overlap, Stretch, plan_stretches

Digest = Literal["sha256", "xxh3"]

#: What one thread takes at a time, and the most that one read covers.
BATCH_BYTES = 8 << 20


@dataclass(slots=True)
class Read:
    """A range of whole blocks of one chunk's stored bytes."""

    #: The tensor's name, for errors.
    name: str
    info: TensorInfo
    entry: Entry
    #: Bytes, measured in the chunk.
    start: int
    stop: int
    #: Where its elements go. Each overlap has the number of its piece.
    overlaps: Sequence[Overlap] = ()
    pieces: Sequence[Piece] = ()
    #: What `fetch` checks its blocks against, in the place of the digest that it was given for all reads.
    digest: Digest | None = None

    @property
    def file_range(self) -> Span:
        """The same bytes, measured in the chunk's file."""
        return self.entry.offset + self.start, self.entry.offset + self.stop


class _Need(NamedTuple):
    """A read whose entry has not been looked up yet."""

    name: str
    info: TensorInfo
    pieces: Sequence[Piece]
    stretch: Stretch
    writer: int


def plan_reads(source: StoredCheckpoint, wanted: Iterable[tuple[str, Sequence[Piece]]]) -> list[Read]:
    """The reads that fill these pieces of the named tensors. Only the index parts that list their chunks are read.

    Planning never runs far ahead of the index, so chunks that the manifest merely claims cost little.
    """
    manifest = source.manifest
    # A model has thousands of tensors but few geometries, and each is worked out once.
    stretches_of = functools.cache(plan_stretches)
    reads: list[Read] = []
    needs: list[_Need] = []
    for name, pieces in wanted:
        info = manifest.tensors[name]
        boxes = tuple([piece.box for piece in pieces])
        block = manifest.block_of(info)
        if math.prod(info.grid) * -(-info.chunk_bytes // block) > BATCH_CHUNKS:
            _require_listed(source, name, boxes)
        for stretch in stretches_of(boxes, info.shape, info.chunks, info.itemsize, block, BATCH_BYTES):
            needs.append(_Need(name, info, pieces, stretch, source.writer(info, stretch.chunk)))
        if len(needs) >= BATCH_CHUNKS:
            reads += _look_up(source, needs)
            needs = []
    return reads + _look_up(source, needs)


def _require_listed(source: StoredCheckpoint, name: str, boxes: Iterable[Box]) -> None:
    """Raise at the first chunk that the index lacks. A padded target's boxes may reach past the tensor."""
    extent = whole(source.manifest.tensors[name].shape)
    inside = (intersect(box, extent) for box in boxes)
    for _ in source.entries(name, (box for box in inside if box is not None)):
        pass


def _look_up(source: StoredCheckpoint, needs: list[_Need]) -> list[Read]:
    source.load_parts({need.writer: need.name for need in reversed(needs)})  # an error names the first tensor
    reads = []
    for name, info, pieces, stretch, writer in needs:
        entry = source.entry(name, stretch.chunk, writer)
        stop = entry.length if source.manifest.compression else stretch.stop
        reads.append(Read(name, info, entry, stretch.start, stop, stretch.overlaps, pieces))
    return reads


def whole_chunk(source: StoredCheckpoint, name: str, entry: Entry) -> list[Read]:
    """Reads for all of a chunk's stored bytes, bound for no buffer."""
    manifest = source.manifest
    info = manifest.tensors[name]
    if manifest.compression:
        return [Read(name, info, entry, 0, entry.length)]
    return [Read(name, info, entry, *step) for step in block_steps(0, entry.length, WINDOW, manifest.block_size)]


def block_steps(start: int, stop: int, size: int, block: int) -> list[Span]:
    """Cut a range of bytes into steps of whole blocks, of at most `size` bytes unless one block is larger."""
    if 0 < stop - start <= size:
        return [(start, stop)]
    step = max(block, size // block * block)
    return [(at, min(at + step, stop)) for at in range(start, stop, step)]
