"""Read a compressed tensor from the several threads of a writer, within the limit on memory.

An ordinary read starts threads of its own, and each of those holds a frame and its chunk. The allocator then keeps that
memory for every thread that has used it. Here only a few chunks are inflated at once in the whole process, in pages
that go back to the system.
"""

import threading

from zckpt.engine.chunks.blocks import inflate, scatter
from zckpt.engine.chunks.reads import Read, plan_reads
from zckpt.engine.chunks.source import Source
from zckpt.engine.saved.state import SavedBuffer, SavedState
from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece, Staging
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box

_TURNS = threading.Semaphore(3)


def buffer_for_threads(source: SavedState, name: str) -> Buffer:
    """A whole saved tensor, for several threads that each read a window at a time."""
    if isinstance(source, Source) and source.manifest.compression:
        return _InflatingBuffer(source, name)
    return SavedBuffer(source, name)


class _InflatingBuffer(Buffer):
    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._name = name

    def read(self, box: Box, out: Array) -> None:
        for read in plan_reads(self._source, [(self._name, [Piece(box, HostBuffer(out))])]):
            with _TURNS:
                self._take(read)

    def _take(self, read: Read) -> None:
        frame = _pages(read.entry.length)
        self._source.fetch_stored([(read, frame)], "sha256")
        chunk = _pages(read.info.chunk_bytes)
        inflate(self._source, read, frame, chunk)
        scatter(read, 0, chunk)


def _pages(size: int) -> memoryview:
    return memoryview(Staging.allocate(size))[:size]
