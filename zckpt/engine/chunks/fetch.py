"""Read the blocks that some boxes need, check each one, and put the elements where they belong."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from zckpt.engine.chunks.source import Source
from zckpt.engine.state.buffers import (
    COMPRESSION_MEMORY,
    WINDOW,
    Buffer,
    HostBuffer,
    Piece,
    array_in,
    bytes_of,
    scratch,
)
from zckpt.format import compression, digests
from zckpt.format.dtypes import Array
from zckpt.format.index import Entry
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Box, Span, intersect, slices, span_boxes, within
from zckpt.plan.reads import Overlap, plan_stretches
from zckpt.storage.base import ReadInto
from zckpt.threads import run_all

Digest = Literal["sha256", "xxh3"]

# Read and then hashed in steps of this size, so that the hash finds them in the processor's cache.
_STEP_BYTES = 1 << 20
_BATCH_BYTES = 8 << 20
_HASHES: dict[Digest, digests.BlockHash] = {"sha256": digests.sha256_blocks, "xxh3": digests.xxh3_blocks}


@dataclass(slots=True)
class Read:
    """A range of whole blocks of one chunk's stored bytes."""

    name: str
    info: TensorInfo
    entry: Entry
    start: int
    stop: int
    #: Where its elements go.
    overlaps: Sequence[Overlap] = ()
    pieces: Sequence[Piece] = ()


def plan_reads(source: Source, wanted: Iterable[tuple[str, Sequence[Piece]]]) -> list[Read]:
    """Reads the index parts that list the needed chunks, and no others."""
    manifest = source.manifest
    # A model has thousands of tensors but few geometries, and each is worked out once.
    stretches_of = functools.cache(plan_stretches)
    needed = []
    for name, pieces in wanted:
        info, boxes = manifest.tensors[name], tuple([box for box, _ in pieces])
        stretches = stretches_of(boxes, info.shape, info.chunks, info.itemsize, manifest.block_of(info), _BATCH_BYTES)
        needed += [(name, info, pieces, one, source.writer(info, one.chunk)) for one in stretches]
    source.load_parts({writer: name for name, _, _, _, writer in reversed(needed)})
    reads = []
    for name, info, pieces, (index, start, stop, overlaps), writer in needed:
        entry = source.entry(name, index, writer)
        reads.append(Read(name, info, entry, start, entry.length if manifest.compression else stop, overlaps, pieces))
    return reads


def whole_chunk(source: Source, name: str, entry: Entry) -> list[Read]:
    """Reads for all of a chunk's stored bytes, bound for no buffer."""
    manifest = source.manifest
    step = entry.length if manifest.compression else WINDOW // manifest.block_size * manifest.block_size
    info = manifest.tensors[name]
    return [Read(name, info, entry, at, min(at + step, entry.length)) for at in range(0, entry.length, step)]


def read_stored(source: Source, read: Read, checks: Sequence[Digest] = ("sha256",)) -> memoryview:
    """The checked bytes of one read, as they are stored."""
    span = read.entry.offset + read.start, read.entry.offset + read.stop
    with source.reading(read.entry.file, read.name) as key, source.storage.open(key, [span]) as read_into:
        data = np.empty(read.stop - read.start, np.uint8).data
        read_into(span[0], data)
    for digest in checks:
        _check(source, read, read.start, data, digest)
    return data


def inflate(source: Source, read: Read, frame: memoryview) -> bytes:
    try:
        return compression.decompress(frame, read.info.chunk_bytes)
    except ValueError as error:
        raise source.damage(read.entry.file, f"holds a chunk that cannot be inflated: {error}", read.name) from error


def require_files(source: Source, reads: Iterable[Read]) -> None:
    """Find missing and truncated files without reading them."""
    last = {read.entry.file: read for read in sorted(reads, key=lambda read: read.entry.offset + read.stop)}
    for file, read in last.items():
        source.require_length(file, read.entry.offset + read.stop, read.name)


def fetch(source: Source, reads: Iterable[Read], digest: Digest, *, copy: bool) -> None:
    """Check every block against one digest. With `copy`, also fill the buffers."""
    batches: list[list[Read]] = []
    room = largest = 0
    for read in sorted(reads, key=lambda read: (read.entry.file, read.entry.offset + read.start)):
        room -= read.stop - read.start
        if not batches or room < 0 or read.entry.file != batches[-1][0].entry.file:
            batches.append([])
            room = _BATCH_BYTES - (read.stop - read.start)
        batches[-1].append(read)
        largest = max(largest, read.info.chunk_bytes if source.manifest.compression else 1)
    threads = max(1, min(source.threads, COMPRESSION_MEMORY // (2 * largest or 1)))
    run_all(lambda batch: _fetch_batch(source, batch, digest, copy), batches, threads)


def _fetch_batch(source: Source, batch: list[Read], digest: Digest, copy: bool) -> None:
    ranges = [(read.entry.offset + read.start, read.entry.offset + read.stop) for read in batch]
    with (
        source.reading(batch[0].entry.file, batch[-1].name) as key,
        source.storage.open(key, ranges) as read_into,
        scratch() as memory,
    ):
        reader = _Reader(source, read_into, digest, memory)
        for read in batch:
            if source.manifest.compression:
                reader.compressed(read, copy)
            elif copy:
                reader.copy(read)
            else:
                reader.check(read)


class _Reader:
    """One thread's reads from one file."""

    def __init__(self, source: Source, read_into: ReadInto, digest: Digest, memory: memoryview) -> None:
        self._source, self._read_into, self._digest, self._memory = source, read_into, digest, memory
        self._block = source.manifest.block_size

    def _fill(self, read: Read, start: int, data: memoryview) -> memoryview:
        self._read_into(read.entry.offset + start, data)
        _check(self._source, read, start, data, self._digest)
        return data

    def _steps(self, start: int, stop: int, size: int = _STEP_BYTES) -> list[Span]:
        step = max(self._block, size // self._block * self._block)
        return [(at, min(at + step, stop)) for at in range(start, stop, step)]

    def compressed(self, read: Read, copy: bool) -> None:
        frame = self._fill(read, 0, np.empty(read.entry.length, np.uint8).data)
        if copy:
            _scatter(read, 0, memoryview(inflate(self._source, read, frame)))

    def check(self, read: Read) -> None:
        for start, stop in self._steps(read.start, read.stop):
            self._fill(read, start, self._memory[: stop - start])

    def copy(self, read: Read) -> None:
        """Whole blocks that are one run of the target's memory go straight there."""
        first, block = read.overlaps[0], self._block
        view = read.pieces[first.number].buffer.view(first.place)
        if view is None or len(read.overlaps) > 1 or not (first.is_run and view.flags.c_contiguous):
            # A device takes few, large transfers best.
            self._copy_indirectly(read, read.start, read.stop, WINDOW if view is None else _STEP_BYTES)
            return
        low = min(read.stop, max(read.start, -(-first.start // block) * block))
        high = read.stop if first.stop >= read.stop else max(low, first.stop // block * block)
        target = bytes_of(view)
        self._copy_indirectly(read, read.start, low)
        for start, stop in self._steps(low, high):
            self._fill(read, start, target[start - first.start : stop - first.start])
        self._copy_indirectly(read, high, read.stop)

    def _copy_indirectly(self, read: Read, low: int, high: int, size: int = _STEP_BYTES) -> None:
        for start, stop in self._steps(low, high, size) if low < high else ():
            _scatter(read, start, self._fill(read, start, self._memory[: stop - start]))


def _check(source: Source, read: Read, start: int, data: memoryview, digest: Digest) -> None:
    block = len(data) if source.manifest.compression else source.manifest.block_size
    expected = getattr(read.entry, digest)
    for number, found in enumerate(_HASHES[digest](data, block), start // block):
        if found != expected[number]:
            place = f"chunk {list(read.entry.chunk)}, the block at byte {read.entry.offset + number * block}"
            kind = "SHA-256" if digest == "sha256" else "XXH3"
            raise source.damage(read.entry.file, f"is damaged: {place} does not match its {kind}", read.name)


def _scatter(read: Read, start: int, data: memoryview) -> None:
    """Hand out the elements in `data`, which begins `start` bytes into the chunk."""
    info, size = read.info, read.info.itemsize
    for slab in span_boxes((start // size, (start + len(data)) // size), info.chunks):
        values = array_in(data, slab, info.dtype)
        data = data[values.nbytes :]
        for one in read.overlaps:
            if (common := intersect(one.wanted, slab)) is not None:
                read.pieces[one.number].buffer.write(within(common, one.box), values[slices(within(common, slab))])


class SavedBuffer(Buffer):
    """A whole tensor of a checkpoint, read and verified on demand."""

    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name

    def read(self, box: Box, out: Array) -> None:
        reads = plan_reads(self._source, [(self._name, [Piece(box, HostBuffer(out))])])
        fetch(self._source, reads, "sha256", copy=True)
