"""Read the blocks that some boxes need, check each one, and put the elements where they belong.

`plan_reads` turns boxes into reads, and `fetch` carries them out on several threads. A verified load fetches twice:
once to check SHA-256 and change nothing, and once to copy, checking the much cheaper XXH3. Each thread takes a batch of
reads at a time. It offers them to `native`, and does those that are left through `blocks`.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from zckpt.engine.chunks.blocks import BlockReader, check_blocks, inflate, scatter
from zckpt.engine.chunks.native import NativeReader, OpenRead
from zckpt.engine.chunks.reads import BATCH_BYTES, Digest, Read, plan_reads, whole_chunk
from zckpt.engine.chunks.stored import StoredCheckpoint
from zckpt.engine.state.buffers import COMPRESSION_MEMORY
from zckpt.engine.state.transfers import WriteBehind
from zckpt.errors import CheckpointError
from zckpt.threads import run_all

__all__ = ["Digest", "Read", "fetch", "inflate", "plan_reads", "read_stored", "require_files", "take_in", "whole_chunk"]

# The reads of one file in one batch, ascending.
_FileReads = list[Read]


def read_stored(source: StoredCheckpoint, read: Read, checks: Sequence[Digest] = ("sha256",)) -> memoryview:
    """The checked bytes of one read, as they are stored."""
    start, stop = read.file_range
    with source.reading(read.entry.file, read.name) as key, source.storage.open(key, [(start, stop)]) as read_into:
        data = np.empty(stop - start, np.uint8).data
        read_into(start, data)
    for digest in checks:
        check_blocks(source, read, read.start, data, digest)
    return data


def read_together(source: StoredCheckpoint, wanted: Sequence[tuple[Read, memoryview]], digest: Digest) -> None:
    """Put the checked bytes of each read, as they are stored, into its memory. Each file is opened once."""
    ordered = sorted(wanted, key=lambda pair: (pair[0].entry.file, pair[0].file_range))
    for file, in_file in itertools.groupby(ordered, key=lambda pair: pair[0].entry.file):
        reads, memories = zip(*in_file, strict=True)
        ranges = [read.file_range for read in reads]
        with source.reading(file, reads[-1].name) as key, source.storage.open(key, ranges) as read_into:
            for (start, _), memory in zip(ranges, memories, strict=True):
                read_into(start, memory)
    for read, memory in wanted:
        take_in(source, read, memory, digest, copy=False)


def take_in(source: StoredCheckpoint, read: Read, data: memoryview, digest: Digest, *, copy: bool) -> None:
    """As `fetch`, for one read whose stored bytes are in memory already."""
    if len(data) != read.stop - read.start:
        raise ValueError(f"{len(data)} bytes were given for a read of {read.stop - read.start}")
    check_blocks(source, read, read.start, data, read.digest or digest)
    if copy:
        hand_over(source, read, data)


def hand_over(source: StoredCheckpoint, read: Read, data: memoryview) -> None:
    """Fill a read's buffers from its stored bytes, which have been checked."""
    scatter(read, read.start, memoryview(inflate(source, read, data)) if source.manifest.compression else data)


def require_files(source: StoredCheckpoint, reads: Iterable[Read]) -> None:
    """Find missing and truncated files without reading them."""
    last_reads = {read.entry.file: read for read in sorted(reads, key=lambda read: read.entry.offset + read.stop)}
    for file, read in last_reads.items():
        source.require_length(file, read.entry.offset + read.stop, read.name)


def fetch(
    source: StoredCheckpoint,
    reads: Iterable[Read],
    digest: Digest,
    *,
    copy: bool,
    rescue: Callable[[list[Read]], None] | None = None,
) -> None:
    """Check every block against one digest. With `copy`, also fill the buffers.

    A caller that has other copies of the files gives `rescue`. That gets each batch that fails, to do it anew.
    """
    ordered = sorted(reads, key=lambda read: (read.entry.file, read.entry.offset + read.start))
    native = NativeReader.if_useful(source, ordered)

    def take(batch: list[_FileReads]) -> None:
        try:
            _fetch_batch(source, digest, copy, native, batch)
        except CheckpointError:
            if rescue is None:
                raise
        else:
            return
        rescue(
            [read for in_file in batch for read in in_file]
        )  # outside `except`, which holds on to the batch's memory

    batches = _batches(ordered, native.most_files if native else 1)
    run_all(take, list(batches), threads_for(source, ordered))


def threads_for(source: StoredCheckpoint, reads: Sequence[Read]) -> int:
    """How many threads may work on these reads. With compression, each holds a frame and its chunk."""
    if not (source.manifest.compression and reads):
        return source.threads
    per_thread = 2 * max(read.info.chunk_bytes for read in reads)
    return max(1, min(source.threads, COMPRESSION_MEMORY // per_thread))


def _batches(reads: list[Read], most_files: int) -> Iterator[list[_FileReads]]:
    """Group neighbouring reads, so that a file is opened once for them and a store can merge their requests."""
    batch: list[_FileReads] = []
    size = 0
    for read in reads:
        length = read.stop - read.start
        is_new_file = not batch or read.entry.file != batch[-1][0].entry.file
        if batch and (size + length > BATCH_BYTES or (is_new_file and len(batch) == most_files)):
            yield batch
            batch, size = [], 0
        if is_new_file or not batch:
            batch.append([])
        batch[-1].append(read)
        size += length
    if batch:
        yield batch


def _fetch_batch(
    source: StoredCheckpoint, digest: Digest, copy: bool, native: NativeReader | None, batch: list[_FileReads]
) -> None:
    current = batch[0][0]  # the read that an error is about
    try:
        with contextlib.ExitStack() as files:
            waiting: list[OpenRead] = []
            for reads in batch:
                current = reads[-1]
                key, ranges = source.manifest.key(current.entry.file), [read.file_range for read in reads]
                read_into = files.enter_context(source.storage.open(key, ranges))
                waiting += [(read, read_into) for read in reads]
            if native:
                waiting = native.take(waiting, digest, copy=copy)
            if waiting:
                behind = files.enter_context(WriteBehind())
                for current, read_into in waiting:
                    BlockReader(source, read_into, digest, behind).take(current, copy)
    except OSError as error:
        raise source.read_error(error, current.entry.file, current.name) from error
