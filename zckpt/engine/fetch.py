"""Read the blocks that some boxes need, check each one, and put the elements where they belong."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from zckpt.engine.buffers import WINDOW, Buffer, HostBuffer, Piece, array_in, run_in, scratch
from zckpt.engine.source import Source
from zckpt.format import compression, digests
from zckpt.format.dtypes import Array
from zckpt.format.index import Entry
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import (
    Box,
    Index,
    bounding_span,
    chunks_touching,
    intersect,
    padded_chunk_box,
    slices,
    span_boxes,
    within,
)
from zckpt.plan.reads import byte_ranges
from zckpt.storage.base import ReadInto
from zckpt.threads import run_all

Digest = Literal["sha256", "xxh3"]

# Read and then hashed in steps of this size, so that the hash finds them in the processor's cache.
_STEP_BYTES = 512 << 10
_BATCH_BYTES = 8 << 20
_COMPRESSION_MEMORY = 160 << 20
_HASHES: dict[Digest, Callable[[memoryview], str]] = {"sha256": digests.sha256, "xxh3": digests.xxh3}


class _Copy(NamedTuple):
    """`box` is the buffer's own place, and `wanted` its part of the chunk; both are measured in the chunk."""

    wanted: Box
    box: Box
    buffer: Buffer


@dataclass(slots=True)
class Read:
    """A range of whole blocks of one chunk's stored bytes."""

    name: str
    info: TensorInfo
    entry: Entry
    start: int
    stop: int
    copies: Sequence[_Copy] = ()


def plan_reads(source: Source, wanted: Iterable[tuple[str, Sequence[Piece]]]) -> list[Read]:
    """Reads the index parts that list the needed chunks, and no others."""
    manifest = source.manifest
    chunks: list[tuple[str, Index, int, list[_Copy]]] = []
    for name, pieces in wanted:
        info = manifest.tensors[name]
        by_chunk: defaultdict[Index, list[_Copy]] = defaultdict(list)
        for box, buffer in pieces:
            # A padded target may reach past the saved tensor.
            inside = tuple([(start, min(stop, size)) for (start, stop), size in zip(box, info.shape, strict=True)])
            for index in chunks_touching(inside, info.chunks):
                extent = padded_chunk_box(index, info.chunks)
                if (common := intersect(inside, extent)) is not None:
                    by_chunk[index].append(_Copy(within(common, extent), within(box, extent), buffer))
        chunks += [(name, index, source.writer(info, index), copies) for index, copies in by_chunk.items()]
    source.load_parts({writer: name for name, _, writer, _ in reversed(chunks)})
    reads = []
    for name, index, writer, copies in chunks:
        info, entry = manifest.tensors[name], source.entry(name, index, writer)
        if manifest.compression or entry.length <= manifest.block_size:
            reads.append(Read(name, info, entry, 0, entry.length, copies))
            continue
        size = info.itemsize
        spans = [bounding_span(copy.wanted, info.chunks) for copy in copies]
        boxes = [copy.wanted for copy in copies]
        for start, stop in byte_ranges(boxes, info.chunks, size, manifest.block_size, _BATCH_BYTES):
            near = [
                copy
                for copy, span in zip(copies, spans, strict=True)
                if span[0] * size < stop and start < span[1] * size
            ]
            reads.append(Read(name, info, entry, start, stop, near))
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
        read_into(span[0], [data])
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
    threads = max(1, min(source.threads, _COMPRESSION_MEMORY // (2 * largest or 1)))
    run_all(lambda batch: _fetch_batch(source, batch, digest, copy), batches, threads)


def _fetch_batch(source: Source, batch: list[Read], digest: Digest, copy: bool) -> None:
    ranges = [(read.entry.offset + read.start, read.entry.offset + read.stop) for read in batch]
    with (
        source.reading(batch[0].entry.file, batch[-1].name) as key,
        source.storage.open(key, ranges) as read_into,
        scratch() as memory,
    ):
        for read in batch:
            if source.manifest.compression:
                _fetch_compressed(source, read, read_into, digest, copy)
            else:
                _fetch_plain(source, read, read_into, digest, read.copies if copy else (), memory)


def _fetch_compressed(source: Source, read: Read, read_into: ReadInto, digest: Digest, copy: bool) -> None:
    frame = np.empty(read.entry.length, np.uint8).data
    read_into(read.entry.offset, [frame])
    _check(source, read, 0, frame, digest)
    if copy:
        _scatter(read.info, read.copies, 0, memoryview(inflate(source, read, frame)))


def _fetch_plain(
    source: Source, read: Read, read_into: ReadInto, digest: Digest, copies: Sequence[_Copy], memory: memoryview
) -> None:
    block = source.manifest.block_size
    if not copies:
        step = max(block, _STEP_BYTES // block * block)
        for start in range(read.start, read.stop, step):
            read_into(read.entry.offset + start, [data := memory[: min(step, read.stop - start)]])
            _check(source, read, start, data, digest)
        return
    views = [copy.buffer.view(within(copy.wanted, copy.box)) for copy in copies]
    run = run_in(copies[0].wanted, read.info.chunks, views[0]) if len(copies) == 1 else None
    # A device takes few, large transfers best.
    step = max(block, (WINDOW if any(view is None for view in views) else _STEP_BYTES) // block * block)
    for start in range(read.start, read.stop, step):
        stop = min(start + step, read.stop)
        # Whole blocks that lie inside the target go straight there; the rest goes through `memory`.
        low = high = stop
        if run:
            origin, end = run[0], run[0] + len(run[1])
            low = min(stop, max(start, -(-origin // block) * block))
            high = stop if end >= stop else max(low, end // block * block)
        head, tail = memory[: low - start], memory[high - start : stop - start]
        middle = run[1][low - run[0] : high - run[0]] if run and low < high else memory[:0]
        segments = [(at, data) for at, data in ((start, head), (low, middle), (high, tail)) if len(data)]
        read_into(read.entry.offset + start, [data for _, data in segments])
        for at, data in segments:
            _check(source, read, at, data, digest)
            if data is not middle:
                _scatter(read.info, copies, at, data)


def _check(source: Source, read: Read, start: int, data: memoryview, digest: Digest) -> None:
    block = len(data) if source.manifest.compression else source.manifest.block_size
    expected, hashed = getattr(read.entry, digest), _HASHES[digest]
    for at in range(0, len(data), block):
        if hashed(data[at : at + block]) != expected[(start + at) // block]:
            place = f"chunk {list(read.entry.chunk)}, the block at byte {read.entry.offset + start + at}"
            kind = "SHA-256" if digest == "sha256" else "XXH3"
            raise source.damage(read.entry.file, f"is damaged: {place} does not match its {kind}", read.name)


def _scatter(info: TensorInfo, copies: Sequence[_Copy], start: int, data: memoryview) -> None:
    """Hand out the elements in `data`, which begins `start` bytes into the chunk."""
    size = info.itemsize
    for slab in span_boxes((start // size, (start + len(data)) // size), info.chunks):
        values = array_in(data, slab, info.dtype)
        data = data[values.nbytes :]
        for wanted, box, buffer in copies:
            if (common := intersect(wanted, slab)) is not None:
                buffer.write(within(common, box), values[slices(within(common, slab))])


class SavedBuffer(Buffer):
    """A whole tensor of a checkpoint, read and verified on demand."""

    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name

    def read(self, box: Box, out: Array) -> None:
        reads = plan_reads(self._source, [(self._name, [Piece(box, HostBuffer(out))])])
        fetch(self._source, reads, "sha256", copy=True)
