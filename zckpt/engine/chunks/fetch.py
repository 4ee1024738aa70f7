"""Read the blocks that some boxes need, check each one, and put the elements where they belong.

`plan_reads` turns boxes into reads, and `fetch` carries them out on several threads. A verified load fetches twice:
once to check SHA-256 and change nothing, and once to copy, checking the much cheaper XXH3.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from zckpt.engine.chunks.stored import BATCH_CHUNKS, StoredCheckpoint
from zckpt.engine.state.buffers import (
    COMPRESSION_MEMORY,
    WINDOW,
    Piece,
    array_in,
    bytes_of,
    scratch,
)
from zckpt.format import compression, digests
from zckpt.format.index import Entry
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Box, Span, intersect, slices, span_boxes, whole, within
from zckpt.plan.reads import Overlap, Stretch, plan_stretches
from zckpt.storage.base import ReadInto
from zckpt.threads import run_all

Digest = Literal["sha256", "xxh3"]

# Read and then hashed in steps of this size, so that the hash finds them in the processor's cache.
_STEP_BYTES = 1 << 20
# What one thread takes at a time, and the most that one read covers.
_BATCH_BYTES = 8 << 20
_HASHES: dict[Digest, digests.BlockHash] = {"sha256": digests.sha256_blocks, "xxh3": digests.xxh3_blocks}
_DIGEST_NAMES: dict[Digest, str] = {"sha256": "SHA-256", "xxh3": "XXH3"}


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
        for stretch in stretches_of(boxes, info.shape, info.chunks, info.itemsize, block, _BATCH_BYTES):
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
    return [Read(name, info, entry, *step) for step in _steps(0, entry.length, WINDOW, manifest.block_size)]


def _steps(start: int, stop: int, size: int, block: int) -> list[Span]:
    """Cut a range of bytes into steps of whole blocks, of at most `size` bytes unless one block is larger."""
    if 0 < stop - start <= size:
        return [(start, stop)]
    step = max(block, size // block * block)
    return [(at, min(at + step, stop)) for at in range(start, stop, step)]


def read_stored(source: StoredCheckpoint, read: Read, checks: Sequence[Digest] = ("sha256",)) -> memoryview:
    """The checked bytes of one read, as they are stored."""
    start, stop = read.file_range
    with source.reading(read.entry.file, read.name) as key, source.storage.open(key, [(start, stop)]) as read_into:
        data = np.empty(stop - start, np.uint8).data
        read_into(start, data)
    for digest in checks:
        _check(source, read, read.start, data, digest)
    return data


def take_in(source: StoredCheckpoint, read: Read, data: memoryview, digest: Digest, *, copy: bool) -> None:
    """As `fetch`, for one read whose stored bytes are in memory already."""
    if len(data) != read.stop - read.start:
        raise ValueError(f"{len(data)} bytes were given for a read of {read.stop - read.start}")
    _check(source, read, read.start, data, read.digest or digest)
    if copy:
        _scatter(read, read.start, memoryview(inflate(source, read, data)) if source.manifest.compression else data)


def inflate(source: StoredCheckpoint, read: Read, frame: memoryview) -> bytes:
    """The bytes of a compressed chunk, from its checked frame."""
    try:
        return compression.decompress(frame, read.info.chunk_bytes)
    except ValueError as error:
        raise source.damage(read.entry.file, f"holds a chunk that cannot be inflated: {error}", read.name) from error


def require_files(source: StoredCheckpoint, reads: Iterable[Read]) -> None:
    """Find missing and truncated files without reading them."""
    last_reads = {read.entry.file: read for read in sorted(reads, key=lambda read: read.entry.offset + read.stop)}
    for file, read in last_reads.items():
        source.require_length(file, read.entry.offset + read.stop, read.name)


def fetch(source: StoredCheckpoint, reads: Iterable[Read], digest: Digest, *, copy: bool) -> None:
    """Check every block against one digest. With `copy`, also fill the buffers."""
    ordered = sorted(reads, key=lambda read: (read.entry.file, read.entry.offset + read.start))
    threads = source.threads
    if source.manifest.compression and ordered:
        # Each thread holds a frame and its chunk.
        per_thread = 2 * max(read.info.chunk_bytes for read in ordered)
        threads = max(1, min(threads, COMPRESSION_MEMORY // per_thread))
    run_all(functools.partial(_fetch_batch, source, digest, copy), list(_batches(ordered)), threads)


def _batches(reads: list[Read]) -> Iterator[list[Read]]:
    """Group neighbouring reads of one file, so that it is opened once for them and a store can merge their requests."""
    batch: list[Read] = []
    size = 0
    for read in reads:
        length = read.stop - read.start
        if batch and (size + length > _BATCH_BYTES or read.entry.file != batch[0].entry.file):
            yield batch
            batch, size = [], 0
        batch.append(read)
        size += length
    if batch:
        yield batch


def _fetch_batch(source: StoredCheckpoint, digest: Digest, copy: bool, batch: list[Read]) -> None:
    file = batch[0].entry.file
    ranges = [read.file_range for read in batch]
    try:
        with source.storage.open(source.manifest.key(file), ranges) as read_into, scratch() as memory:
            reader = _Reader(source, read_into, digest, memory)
            for read in batch:
                if source.manifest.compression:
                    reader.read_frame(read, copy)
                elif copy:
                    reader.copy(read)
                else:
                    reader.check(read)
    except OSError as error:
        raise source.read_error(error, file, batch[-1].name) from error


class _Reader:
    """One thread's reads from one file."""

    def __init__(self, source: StoredCheckpoint, read_into: ReadInto, digest: Digest, scratch: memoryview) -> None:
        self._source = source
        self._read_into = read_into
        self._digest = digest
        self._scratch = scratch
        self._block = source.manifest.block_size

    def read_frame(self, read: Read, copy: bool) -> None:
        """Check a compressed chunk. With `copy`, also fill the buffers."""
        frame = np.empty(read.entry.length, np.uint8).data
        self._fill(read, 0, frame)
        if copy:
            _scatter(read, 0, memoryview(inflate(self._source, read, frame)))

    def check(self, read: Read) -> None:
        """Check the blocks, and keep none."""
        for start, stop in _steps(read.start, read.stop, _STEP_BYTES, self._block):
            self._fill(read, start, self._scratch[: stop - start])

    def copy(self, read: Read) -> None:
        """Check the blocks and fill the buffers. Blocks that are one run of a buffer's memory go straight there."""
        overlap = read.overlaps[0]
        view = read.pieces[overlap.number].buffer.view(overlap.place)
        if view is None:
            self._copy_through_scratch(read, read.start, read.stop, WINDOW)  # a device likes few, large transfers
            return
        if len(read.overlaps) > 1 or not (overlap.is_run and view.flags.c_contiguous):
            self._copy_through_scratch(read, read.start, read.stop)
            return
        low, high = self._whole_blocks(read, overlap)
        target = bytes_of(view)
        if read.start < low:
            self._copy_through_scratch(read, read.start, low)
        for start, stop in _steps(low, high, _STEP_BYTES, self._block):
            self._fill(read, start, target[start - overlap.start : stop - overlap.start])
        if high < read.stop:
            self._copy_through_scratch(read, high, read.stop)

    def _whole_blocks(self, read: Read, overlap: Overlap) -> Span:
        """The blocks of a read that lie wholly inside the overlap. The read's last block may be a short one."""
        first_boundary = -(-overlap.start // self._block) * self._block
        low = min(read.stop, max(read.start, first_boundary))
        if overlap.stop >= read.stop:
            return low, read.stop
        last_boundary = overlap.stop // self._block * self._block
        return low, max(low, last_boundary)

    def _copy_through_scratch(self, read: Read, low: int, high: int, size: int = _STEP_BYTES) -> None:
        for start, stop in _steps(low, high, size, self._block):
            data = self._scratch[: stop - start]
            self._fill(read, start, data)
            _scatter(read, start, data)

    def _fill(self, read: Read, start: int, data: memoryview) -> None:
        """Read `data` from `start` bytes into the chunk, and check it."""
        self._read_into(read.entry.offset + start, data)
        _check(self._source, read, start, data, read.digest or self._digest)


def _check(source: StoredCheckpoint, read: Read, start: int, data: memoryview, digest: Digest) -> None:
    """Raise unless each block of `data`, which begins `start` bytes into the chunk, has its digest."""
    block = len(data) if source.manifest.compression else source.manifest.block_size
    expected = getattr(read.entry, digest)
    for number, found in enumerate(_HASHES[digest](data, block), start // block):
        if found != expected[number]:
            place = f"chunk {list(read.entry.chunk)}, the block at byte {read.entry.offset + number * block}"
            what = f"is damaged: {place} does not match its {_DIGEST_NAMES[digest]}"
            raise source.damage(read.entry.file, what, read.name)


def _scatter(read: Read, start: int, data: memoryview) -> None:
    """Hand the elements in `data`, which begins `start` bytes into the chunk, to the buffers that want them."""
    info = read.info
    span = start // info.itemsize, (start + len(data)) // info.itemsize
    for slab in span_boxes(span, info.chunks):
        values = array_in(data, slab, info.dtype)
        data = data[values.nbytes :]
        for overlap in read.overlaps:
            common = intersect(overlap.wanted, slab)
            if common is not None:
                buffer = read.pieces[overlap.number].buffer
                buffer.write(within(common, overlap.box), values[slices(within(common, slab))])
