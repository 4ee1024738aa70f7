"""Turn pieces of tensors into chunk files and index entries."""

import datetime
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zckpt.engine.chunks.compare import note_opening
from zckpt.engine.chunks.gather import Chunk as Chunk
from zckpt.engine.chunks.gather import gather
from zckpt.engine.state.buffers import COMPRESSION_MEMORY, WINDOW, Buffer, Piece, scratch
from zckpt.errors import UsageError
from zckpt.format import compression
from zckpt.format.digests import BlockDigests, sha256
from zckpt.format.dtypes import features_of
from zckpt.format.index import Entry, encode_part
from zckpt.format.manifest import Manifest, PartInfo, TensorInfo
from zckpt.format.names import chunk_key, pack_key, part_key
from zckpt.format.ranks import RankList
from zckpt.format.sealing import FORMAT_VERSION
from zckpt.format.values import Node
from zckpt.plan import grid
from zckpt.plan.authorship import Tables
from zckpt.plan.boxes import index_at, shape_of, whole
from zckpt.storage.base import Repeatable, Sink
from zckpt.threads import run_all
from zckpt.version import __version__

BLOCK_SIZE = 256 << 10
# Host memory is copied, hashed and written in steps of this size, which stay in the processor's cache.
_STEP_BYTES = 1 << 20
# A rank splits its chunks over several packs for speed only where each gets this much, and into few at most.
_SMALL_PACK_BYTES = 64 << 20
_MOST_SMALL_PACKS = 4
# One request can still copy an object of this size inside S3.
_LARGE_PACK_BYTES = 4 << 30


@dataclass(frozen=True)
class Encoding:
    """How a checkpoint's chunks are stored."""

    compression: str | None = None
    packed: bool = False
    block_size: int = BLOCK_SIZE

    def __post_init__(self) -> None:
        if self.compression not in (None, *compression.LEVELS):
            raise UsageError(f"compression is {self.compression!r}. Use None, 'zstd' or 'lz4'.")

    @property
    def chunk_sizes(self) -> grid.ChunkSizes:
        """The sizes that the planner aims for."""
        return grid.COMPRESSED if self.compression else grid.PLAIN


def pack_batches(sizes: Sequence[int], threads: int) -> list[range]:
    """Share chunks of these sizes out, in order, over enough packs to keep the threads busy.

    The bytes are cut into equal shares, and each chunk goes to the share in which it begins.
    """
    total = sum(sizes)
    wanted = min(threads, _MOST_SMALL_PACKS, total // _SMALL_PACK_BYTES)
    needed = -(-total // _LARGE_PACK_BYTES)
    packs = max(wanted, needed, 1)
    first_chunks: dict[int, int] = {}
    offset = 0
    for number, size in enumerate(sizes):
        first_chunks.setdefault(offset * packs // total, number)
        offset += size
    return [range(start, stop) for start, stop in itertools.pairwise([*first_chunks.values(), len(sizes)])]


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
    """A manifest that is written now, by this version. `fields` are the members that the other arguments leave."""
    return Manifest(
        format_version=FORMAT_VERSION,
        required_features=features_of(info.dtype for info in tables.tensors.values()),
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
    """Write small files, given by their keys."""
    run_all(lambda key: sink.write(key, [documents[key]]), list(documents), threads)


class Pack(NamedTuple):
    """Chunks that are to lie in one file, whose key came from `ChunkWriter.new_pack_key`."""

    key: str
    chunks: Sequence[Chunk]


class ChunkWriter:
    """Writes one rank's chunks, and remembers their entries."""

    def __init__(self, sink: Sink, rank: int, encoding: Encoding, threads: int) -> None:
        self._sink = sink
        self._rank = rank
        self._encoding = encoding
        self._threads = threads
        self._pack_numbers = itertools.count()
        #: Each written chunk's entry, with its array's path.
        self.entries: list[tuple[str, Entry]] = []

    def new_pack_key(self) -> str:
        """A key that no other pack will get."""
        return pack_key(self._rank, next(self._pack_numbers))

    def threads_for(self, chunks: Sequence[Chunk]) -> int:
        """How many threads may work on these chunks within the limit on memory."""
        if not (self._encoding.compression and chunks):
            return self._threads
        # Each thread holds a chunk, Blosc's frame, and a copy of the frame.
        per_thread = 3 * max(chunk.info.chunk_bytes for chunk in chunks)
        return max(1, min(self._threads, COMPRESSION_MEMORY // per_thread))

    def write_all(self, chunks: Sequence[Chunk], packs: Sequence[Pack] = ()) -> None:
        """Write on several threads: `chunks` in any files, and `packs` as they are."""
        threads = self.threads_for([*chunks, *(chunk for pack in packs for chunk in pack.chunks)])
        if self._encoding.packed:
            sizes = [chunk.info.chunk_bytes for chunk in chunks]
            batches = [chunks[batch.start : batch.stop] for batch in pack_batches(sizes, threads)]
        else:
            # The largest first, so that no thread is left alone with one at the end.
            batches = [[chunk] for chunk in sorted(chunks, key=lambda one: -one.info.chunk_bytes)]
        jobs = [functools.partial(self._write_batch, pack.chunks, pack.key) for pack in packs]
        jobs += [functools.partial(self._write_batch, batch) for batch in batches]
        run_all(operator.call, jobs, threads)

    def write_stream(self, chunks: Iterable[Chunk]) -> None:
        """Write on this thread, each chunk before the next is taken."""
        queue = iter(chunks)
        for first in queue:
            self._write_file(
                self._key_for(first), itertools.chain([first], queue) if self._encoding.packed else [first]
            )

    def _write_batch(self, chunks: Sequence[Chunk], first_key: str | None = None) -> None:
        while chunks:
            taken = self._write_file(first_key or self._key_for(chunks[0]), chunks)
            chunks, first_key = chunks[taken:], None

    def _key_for(self, first: Chunk) -> str:
        return self.new_pack_key() if self._encoding.packed else chunk_key(first.info.path, first.index)

    def _write_file(self, key: str, chunks: Iterable[Chunk]) -> int:
        """Returns how many chunks went in. Unless they come from an iterator, the sink may begin the file again."""
        entries: list[tuple[str, Entry]] = []
        with scratch() as memory:
            pieces = functools.partial(self._file_bytes, key, chunks, memory, entries)
            self._sink.write(key, pieces() if isinstance(chunks, Iterator) else Repeatable(pieces))
        self.entries.extend(entries)
        return len(entries)

    def _file_bytes(
        self, key: str, chunks: Iterable[Chunk], memory: memoryview, entries: list[tuple[str, Entry]]
    ) -> Iterator[memoryview]:
        """The bytes of one file, hashed as they pass. A pack that is full leaves the remaining chunks untaken."""
        is_compressed = self._encoding.compression is not None
        entries.clear()
        offset = 0
        for chunk in chunks:
            digests = BlockDigests(None if is_compressed else self._encoding.block_size)
            yield from self._stored_bytes(chunk, memory, digests)
            entry = Entry(chunk.index, key, offset, digests.length, tuple(digests.sha256), tuple(digests.xxh3))
            entries.append((chunk.info.path, entry))
            offset += digests.length
            if offset >= _LARGE_PACK_BYTES:
                return

    def _stored_bytes(self, chunk: Chunk, memory: memoryview, digests: BlockDigests) -> Iterable[memoryview]:
        """A chunk as it is stored, in memory that no other thread can change. The same bytes go to `digests`."""
        codec = self._encoding.compression
        if codec is None:
            block = self._encoding.block_size
            step = _STEP_BYTES if _is_on_host(chunk.pieces[0]) else WINDOW  # a device likes few, large transfers
            return gather(chunk, max(block, step // block * block), memory, digests)
        size = chunk.info.chunk_bytes
        if size > len(memory):
            memory = np.empty(size, np.uint8).data
        (data,) = gather(chunk, size, memory)
        frame = memoryview(compression.compress(data, codec, chunk.info.itemsize))
        digests.add(frame)
        note_opening(digests.xxh3[0], data)
        return [frame]


def _is_on_host(piece: Piece) -> bool:
    return piece.buffer.view(whole(shape_of(piece.box))) is not None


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
        part = write_part(sink, rank, writer.entries, values.get(rank, {}))
        if part is not None:
            parts.append(part)
        on_written(sum(chunk.info.chunk_bytes for chunk in by_writer[rank]))
    return tuple(parts)
