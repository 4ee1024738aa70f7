"""Whether a chunk in memory has the same bytes as one that was stored earlier.

Most chunks that differ do so at their very start. So each test begins with a quick look there, and a save in which
everything has changed pays little for having asked.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterator

import xxhash

from zckpt.engine.chunks.gather import Chunk, gather
from zckpt.engine.state.buffers import WINDOW, bytes_of, scratch
from zckpt.format.digests import sha256_blocks, xxh3_blocks
from zckpt.format.index import Entry
from zckpt.plan.boxes import intersect, padded_chunk_box, within

_OPENING_BYTES = 16 << 10
_MOST_OPENINGS = 1 << 16


def has_digests(chunk: Chunk, entry: Entry, block_size: int) -> bool:
    """Whether each block of a chunk has the SHA-256 that an uncompressed entry lists."""
    if xxh3_blocks(_first_bytes(chunk, block_size), block_size)[0] != entry.xxh3[0]:
        return False
    done = 0
    with scratch() as memory:
        for data in _steps(chunk, WINDOW // block_size * block_size, memory):
            found = tuple(sha256_blocks(data, block_size))
            if found != entry.sha256[done : done + len(found)]:
                return False
            done += len(found)
    return done == len(entry.sha256)


def has_bytes(chunk: Chunk, expected: bytes) -> bool:
    """Whether a chunk, with its padding, is just these bytes."""
    done = 0
    with scratch() as memory:
        for data in _steps(chunk, WINDOW, memory):
            if not expected.startswith(data, done):
                return False
            done += len(data)
    return done == len(expected)


class Openings:
    """A hash of the first bytes of each chunk that this process has compressed lately, by its frame's digest.

    An entry has the digests of a frame, which say nothing about a chunk until the frame is read and inflated. This
    spares that for a chunk that has changed. It never shows that one has not.
    """

    def __init__(self) -> None:
        self._hashes: OrderedDict[str, int] = OrderedDict()
        self._lock = threading.Lock()

    def note(self, frame_digest: str, data: memoryview) -> None:
        """Remember how the chunk in a frame begins."""
        opening = xxhash.xxh3_64_intdigest(data[:_OPENING_BYTES])
        with self._lock:
            self._hashes[frame_digest] = opening
            self._hashes.move_to_end(frame_digest)
            if len(self._hashes) > _MOST_OPENINGS:
                self._hashes.popitem(last=False)

    def rule_out(self, chunk: Chunk, entry: Entry) -> bool:
        """Whether the chunk is known to begin otherwise than the one in the entry's frame."""
        known = self._hashes.get(entry.xxh3[0])
        return known is not None and known != xxhash.xxh3_64_intdigest(_first_bytes(chunk, _OPENING_BYTES))


openings = Openings()


def _in_place(chunk: Chunk) -> memoryview | None:
    """The chunk's bytes without a copy, if one piece has them all, in order, on the host."""
    info, piece = chunk.info, chunk.pieces[0]
    extent = padded_chunk_box(chunk.index, info.chunks)
    if intersect(piece.box, extent) != extent:
        return None
    view = piece.buffer.view(within(extent, piece.box))
    if view is None or not view.flags.c_contiguous:
        return None
    return bytes_of(view)


def _steps(chunk: Chunk, step: int, memory: memoryview) -> Iterator[memoryview]:
    """As `gather`, but without a copy where none is needed, since these bytes are not stored."""
    data = _in_place(chunk)
    if data is None:
        return gather(chunk, step, memory)
    return (data[start : start + step] for start in range(0, len(data), step))


def _first_bytes(chunk: Chunk, count: int) -> memoryview:
    data = _in_place(chunk)
    if data is not None:
        return data[:count]
    with scratch() as memory:
        return memoryview(bytes(next(gather(chunk, count, memory))))
