"""Whether a chunk in memory has the same bytes as one that was stored earlier.

In the end only a comparison of the bytes themselves says so. The other tests spare that for a chunk that has changed.
Most such chunks differ at their very start, so a save in which all have changed pays little for having asked.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import xxhash

from zckpt.engine.chunks.gather import Chunk, gather, in_place
from zckpt.engine.state.buffers import WINDOW, scratch
from zckpt.format.digests import BlockDigests, xxh3_blocks
from zckpt.format.index import Entry
from zckpt.storage.base import ReadInto

# Read and then compared in steps of this size, which stay in the processor's cache.
_STEP_BYTES = 512 << 10
_OPENING_BYTES = 16 << 10
_MOST_NOTES = 1 << 16


class _Notes:
    """What this process has lately learned about stored chunks. Forgetting it costs only time."""

    def __init__(self) -> None:
        self._notes: OrderedDict[str, int] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> int | None:
        return self._notes.get(key)

    def put(self, key: str, note: int) -> None:
        with self._lock:
            self._notes[key] = note
            self._notes.move_to_end(key)
            if len(self._notes) > _MOST_NOTES:
                self._notes.popitem(last=False)


#: The entries whose SHA-256 this process has computed a second time, by a hash of all their digests.
_confirmed = _Notes()
#: A hash of the first bytes of a compressed chunk, by the XXH3 of its frame.
_openings = _Notes()


def seems_unchanged(chunk: Chunk, entry: Entry, block_size: int) -> bool:
    """Whether it is worth comparing a chunk with the bytes of an uncompressed entry.

    The first time that a process meets an entry, all of its digests must be the chunk's. That keeps a SHA-256 that was
    wrong from the start, as from a fault in memory, from being handed on through a whole run. A chunk that has once
    been unchanged is likely to be frozen, so from then on its first block is enough.
    """
    if xxh3_blocks(_first_bytes(chunk, block_size), block_size)[0] != entry.xxh3[0]:
        return False
    if not (is_confirmed(entry) or _has_digests(chunk, entry, block_size)):
        return False
    confirm(entry)
    return True


def is_confirmed(entry: Entry) -> bool:
    """Whether this process has found bytes with both of an entry's digests. From then on its XXH3 stands for both."""
    return _confirmed.get(_key_of(entry)) is not None


def confirm(entry: Entry) -> None:
    """Remember that some bytes had both of an entry's digests."""
    _confirmed.put(_key_of(entry), True)


def _key_of(entry: Entry) -> str:
    return xxhash.xxh3_128_hexdigest("".join(entry.sha256 + entry.xxh3).encode())


def _has_digests(chunk: Chunk, entry: Entry, block_size: int) -> bool:
    """Both are taken from one copy of the bytes, so that they agree even if another thread changes the tensor."""
    found = BlockDigests(block_size)
    with scratch() as memory:
        for _ in gather(chunk, WINDOW // block_size * block_size, memory, found):
            if tuple(found.xxh3) != entry.xxh3[: len(found.xxh3)]:
                return False
    return tuple(found.sha256) == entry.sha256


def has_bytes(chunk: Chunk, read_into: ReadInto, offset: int, block_size: int = 1) -> bool:
    """Whether a chunk, with its padding, is just the bytes that can be read from `offset` on, in whole blocks."""
    step = max(block_size, _STEP_BYTES // block_size * block_size)
    with scratch() as memory, scratch() as other:
        for data in _steps(chunk, WINDOW // step * step, memory):
            for start in range(0, len(data), step):
                own = data[start : start + step]
                stored = other[: len(own)]
                read_into(offset + start, stored)
                if not _are_equal(own, stored):
                    return False
            offset += len(data)
    return True


def _are_equal(one: memoryview, other: memoryview) -> bool:
    """By numpy, which is many times faster than `==` on memoryviews, and lets other threads run."""
    word = np.uint8 if len(one) % 8 else np.uint64
    return bool((np.frombuffer(one, word) == np.frombuffer(other, word)).all())


def note_opening(frame_xxh3: str, data: memoryview) -> None:
    """Remember how the chunk in a frame begins. An entry has only the digests of the frame, which do not tell."""
    _openings.put(frame_xxh3, xxhash.xxh3_64_intdigest(data[:_OPENING_BYTES]))


def opens_otherwise(chunk: Chunk, entry: Entry) -> bool:
    """Whether a chunk is known to begin otherwise than the one in a compressed entry's frame."""
    known = _openings.get(entry.xxh3[0])
    return known is not None and known != xxhash.xxh3_64_intdigest(_first_bytes(chunk, _OPENING_BYTES))


def _steps(chunk: Chunk, step: int, memory: memoryview) -> Iterator[memoryview]:
    """As `gather`, but without a copy where none is needed, since these bytes are not stored."""
    data = in_place(chunk)
    if data is None:
        return gather(chunk, step, memory)
    return (data[start : start + step] for start in range(0, len(data), step))


def _first_bytes(chunk: Chunk, count: int) -> memoryview:
    data = in_place(chunk)
    if data is not None:
        return data[:count]
    with scratch() as memory:
        return memoryview(bytes(next(gather(chunk, count, memory))))
