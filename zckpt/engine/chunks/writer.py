"""Turn pieces of tensors into chunk files and index entries."""

import datetime
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zckpt.engine.state.buffers import COMPRESSION_MEMORY, WINDOW, Buffer, Piece, array_in, run_in, scratch
from zckpt.errors import UsageError
from zckpt.format import compression
from zckpt.format.digests import BlockDigests, sha256
from zckpt.format.index import Entry, encode_part
from zckpt.format.manifest import FORMAT_VERSION, Manifest, PartInfo, TensorInfo
from zckpt.format.names import chunk_key, pack_key, part_key
from zckpt.format.ranks import RankList
from zckpt.format.values import Node
from zckpt.plan import grid
from zckpt.plan.authorship import Tables
from zckpt.plan.boxes import (
    Index,
    index_at,
    intersect,
    padded_chunk_box,
    shifted,
    slices,
    span_boxes,
    volume,
    whole,
    within,
)
from zckpt.storage.base import Sink
from zckpt.threads import run_all
from zckpt.version import __version__

BLOCK_SIZE = 256 << 10
# Hashed and then written in pieces of this size, so that the kernel copies them from the processor's cache.
_PIECE_BYTES = 1 << 20
_SMALL_PACK_BYTES = 64 << 20
# One request can still copy an object of this size inside S3.
_LARGE_PACK_BYTES = 4 << 30


@dataclass(frozen=True)
class Encoding:
    compression: str | None = None
    packed: bool = False
    block_size: int = BLOCK_SIZE

    def __post_init__(self) -> None:
        if self.compression not in (None, *compression.LEVELS):
            raise UsageError(f"compression is {self.compression!r}. Use None, 'zstd' or 'lz4'.")

    @property
    def chunk_sizes(self) -> grid.ChunkSizes:
        return grid.COMPRESSED if self.compression else grid.PLAIN


@dataclass(frozen=True)
class Chunk:
    """A chunk to write, with pieces that cover it."""

    info: TensorInfo
    index: Index
    pieces: Sequence[Piece]


def chunk_bytes(chunk: Chunk, step: int, memory: memoryview) -> Iterator[memoryview]:
    """A chunk's bytes, `step` at a time: the owner's own memory where it has them in order, else a copy in `memory`."""
    info, size = chunk.info, chunk.info.itemsize
    extent = padded_chunk_box(chunk.index, info.chunks)
    parts = [(common, piece) for piece in chunk.pieces if (common := intersect(piece.box, extent)) is not None]
    runs = [run_in(within(box, extent), info.chunks, piece.buffer.view(within(box, piece.box))) for box, piece in parts]
    is_padded = sum(volume(box) for box, _ in parts) < volume(extent)
    for start in range(0, info.chunk_bytes, step):
        stop = min(start + step, info.chunk_bytes)
        if run := next((run for run in runs if run and run[0] <= start and stop <= run[0] + len(run[1])), None):
            yield run[1][start - run[0] : stop - run[0]]
            continue
        if is_padded:
            np.frombuffer(memory, np.uint8, stop - start).fill(0)
        at = 0
        for slab in span_boxes((start // size, stop // size), info.chunks):
            out = array_in(memory[at:], slab, info.dtype)
            placed = shifted(slab, extent)
            for box, piece in parts:
                if (common := intersect(box, placed)) is not None:
                    piece.buffer.read(within(common, piece.box), out[slices(within(common, placed))])
            at += out.nbytes
        yield memory[:at]


def pack_batches(sizes: Sequence[int], threads: int) -> list[range]:
    """Share chunks out, in order, over enough packs to keep the threads busy."""
    total = sum(sizes)
    count = max(min(threads, 4, total // _SMALL_PACK_BYTES), -(-total // _LARGE_PACK_BYTES), 1)
    numbers = [start * count // total for start in itertools.accumulate(sizes[:-1], initial=0)] if sizes else []
    bounds = itertools.accumulate((len(list(same)) for _, same in itertools.groupby(numbers)), initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def write_part(sink: Sink, rank: int, entries: Iterable[tuple[str, Entry]], values: dict[str, Node]) -> PartInfo | None:
    """Write the index of `entries`, each with its array's path. A rank with nothing to list has no part."""
    arrays: defaultdict[str, list[Entry]] = defaultdict(list)
    for path, entry in sorted(entries, key=lambda one: (one[0], one[1].chunk)):
        arrays[path].append(entry)
    if not arrays and not values:
        return None
    data = encode_part(arrays, values)
    sink.write(part_key(rank), [data])
    return PartInfo(rank, len(data), sha256(data))


def new_manifest(tables: Tables, encoding: Encoding, **fields: Any) -> Manifest:
    return Manifest(
        format_version=FORMAT_VERSION,
        required_features=(),
        created=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        software=f"zckpt {__version__}",
        packed=encoding.packed,
        compression=encoding.compression,  # type: ignore[arg-type]
        block_size=encoding.block_size,
        tensors=tables.tensors,
        layouts=tables.layouts,
        writers=tables.writers,
        **fields,
    )


def write_documents(sink: Sink, documents: Mapping[str, bytes], threads: int) -> None:
    run_all(lambda key: sink.write(key, [documents[key]]), list(documents), threads)


class ChunkWriter:
    """Writes one rank's chunks, and remembers their entries."""

    def __init__(self, sink: Sink, rank: int, encoding: Encoding, threads: int) -> None:
        self._sink, self._rank, self._encoding, self._threads = sink, rank, encoding, threads
        self._packs = itertools.count()
        self.entries: list[tuple[str, Entry]] = []

    def write_all(self, chunks: Sequence[Chunk]) -> None:
        """Write on several threads."""
        threads = self._threads
        if self._encoding.compression and chunks:
            threads = max(1, min(threads, COMPRESSION_MEMORY // (3 * max(one.info.chunk_bytes for one in chunks))))
        if self._encoding.packed:
            sizes = [chunk.info.chunk_bytes for chunk in chunks]
            batches = [chunks[batch.start : batch.stop] for batch in pack_batches(sizes, threads)]
        else:
            # The largest first, so that no thread is left alone with one at the end.
            batches = [[chunk] for chunk in sorted(chunks, key=lambda one: -one.info.chunk_bytes)]
        run_all(self.write_stream, batches, threads)

    def write_stream(self, chunks: Iterable[Chunk]) -> None:
        """Write on this thread, each chunk before the next is taken."""
        queue = iter(chunks)
        with scratch() as memory:
            for first in queue:
                if self._encoding.packed:
                    key = pack_key(self._rank, next(self._packs))
                    self._sink.write(key, self._file(key, itertools.chain([first], queue), memory))
                else:
                    key = chunk_key(first.info.path, first.index)
                    self._sink.write(key, self._file(key, [first], memory))

    def _file(self, key: str, chunks: Iterable[Chunk], memory: memoryview) -> Iterator[memoryview]:
        offset = 0
        for chunk in chunks:
            digests = BlockDigests(None if self._encoding.compression else self._encoding.block_size)
            for data in self._stored_bytes(chunk, memory):
                digests.add(data)
                yield data
            entry = Entry(chunk.index, key, offset, digests.length, tuple(digests.sha256), tuple(digests.xxh3))
            self.entries.append((chunk.info.path, entry))
            offset += digests.length
            if offset >= _LARGE_PACK_BYTES:
                return

    def _stored_bytes(self, chunk: Chunk, memory: memoryview) -> Iterator[memoryview]:
        block, codec = self._encoding.block_size, self._encoding.compression
        if codec is None:
            is_host = all(piece.buffer.view(within(piece.box, piece.box)) is not None for piece in chunk.pieces[:1])
            yield from chunk_bytes(chunk, max(block, (_PIECE_BYTES if is_host else WINDOW) // block * block), memory)
            return
        size = chunk.info.chunk_bytes
        room = memory if size <= len(memory) else np.empty(size, np.uint8).data
        (data,) = chunk_bytes(chunk, size, room)
        yield memoryview(compression.compress(data, codec, chunk.info.itemsize))


def write_for_all_ranks(
    sink: Sink,
    arrays: Mapping[TensorInfo, Buffer],
    tables: Tables,
    values: Mapping[int, dict[str, Node]],
    encoding: Encoding,
    threads: int,
    on_written: Callable[[int], None] = lambda _: None,
) -> tuple[PartInfo, ...]:
    """Write, in this process alone, the chunks and the part of every rank. Each buffer holds a whole tensor."""
    by_writer: defaultdict[int, list[Chunk]] = defaultdict(list)
    for info, buffer in arrays.items():
        for place, rank in enumerate(RankList(tables.writers[info.writers])):
            by_writer[rank].append(Chunk(info, index_at(place, info.grid), [Piece(whole(info.shape), buffer)]))
    parts = []
    for rank in sorted({*by_writer, *values}):
        writer = ChunkWriter(sink, rank, encoding, threads)
        writer.write_all(by_writer[rank])
        parts.append(write_part(sink, rank, writer.entries, values.get(rank, {})))
        on_written(sum(chunk.info.chunk_bytes for chunk in by_writer[rank]))
    return tuple(filter(None, parts))
