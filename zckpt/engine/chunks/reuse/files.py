"""Whether a file that an attempt did not write itself is right: one from a base, or from an interrupted copy."""

import contextlib
import enum
from collections.abc import Callable, Sequence

import numpy as np

from zckpt.engine.chunks import compare
from zckpt.engine.chunks.gather import Chunk
from zckpt.engine.state.buffers import scratch
from zckpt.format.digests import sha256_blocks, xxh3_blocks
from zckpt.format.index import Entry
from zckpt.format.manifest import Manifest
from zckpt.storage.base import ReadInto, Storage, WrongSizeError

# Read and then hashed in steps of this size, so that the hash finds them in the processor's cache.
_STEP_BYTES = 1 << 20
_WINDOW_BYTES = 8 << 20


class Finding(enum.Enum):
    """What a file of the base turns out to be."""

    RIGHT = enum.auto()
    #: As far as it was read it is intact, but the tensor has other bytes by now.
    OUTDATED = enum.auto()
    DAMAGED = enum.auto()


def file_matches(storage: Storage, key: str, entries: Sequence[Entry], manifest: Manifest, *, by_sha256: bool) -> bool:
    """Whether a file is just these chunks, end to end, by the XXH3 of each block and perhaps by its SHA-256 too."""

    def has_digests(read_into: ReadInto, entry: Entry, memory: memoryview) -> bool:
        block = entry.length if manifest.compression else manifest.block_size
        step = max(block, _STEP_BYTES // block * block)
        for start in range(0, entry.length, step):
            length = min(step, entry.length - start)
            data = memory[:length] if length <= len(memory) else np.empty(length, np.uint8).data
            read_into(entry.offset + start, data)
            blocks = slice(start // block, (start + step) // block)
            if tuple(xxh3_blocks(data, block)) != entry.xxh3[blocks]:
                return False
            if by_sha256 and tuple(sha256_blocks(data, block)) != entry.sha256[blocks]:
                return False
        return True

    with scratch() as memory:
        return _passes(storage, key, entries, lambda read: all(has_digests(read, entry, memory) for entry in entries))


def compare_file(storage: Storage, key: str, entries: Sequence[Entry], chunks: Sequence[Chunk], block: int) -> Finding:
    """It is right if it is just these uncompressed chunks, byte for byte, and each block has its entry's XXH3."""
    is_outdated = False

    def holds(read_into: ReadInto, chunk: Chunk, entry: Entry) -> bool:
        nonlocal is_outdated
        is_intact = True

        def read_and_check(offset: int, buffer: memoryview) -> None:
            nonlocal is_intact
            read_into(offset, buffer)
            found, first = tuple(xxh3_blocks(buffer, block)), (offset - entry.offset) // block
            is_intact &= found == entry.xxh3[first : first + len(found)]

        is_same = compare.has_bytes(chunk, read_and_check, entry.offset, block)
        is_outdated = is_intact and not is_same
        return is_intact and is_same

    places = list(zip(chunks, entries, strict=True))
    if _passes(storage, key, entries, lambda read: all(holds(read, chunk, entry) for chunk, entry in places)):
        return Finding.RIGHT
    return Finding.OUTDATED if is_outdated else Finding.DAMAGED


def _passes(storage: Storage, key: str, entries: Sequence[Entry], test: Callable[[ReadInto], bool]) -> bool:
    """Whether a file has the size of these chunks, and passes a test that reads it from front to back."""
    size = sum(entry.length for entry in entries)
    try:
        if storage.size(key) != size:
            return False
        with contextlib.closing(_Windows(storage, key, size)) as windows:
            return test(windows.read_into)
    except (WrongSizeError, FileNotFoundError):
        return False


class _Windows:
    """Opens a file for one window after the other, since an object store's reader holds its range in memory."""

    def __init__(self, storage: Storage, key: str, size: int) -> None:
        self._storage, self._key, self._size = storage, key, size
        self._opened = contextlib.ExitStack()
        self._read: ReadInto | None = None
        self._stop = 0

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._read is None or offset + len(buffer) > self._stop:
            self.close()
            self._stop = min(self._size, offset + max(len(buffer), _WINDOW_BYTES))
            self._read = self._opened.enter_context(self._storage.open(self._key, [(offset, self._stop)]))
        self._read(offset, buffer)

    def close(self) -> None:
        self._read = None
        self._opened.close()
