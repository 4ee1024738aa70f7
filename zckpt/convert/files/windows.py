"""Ranges of a file on a disk or in an object store, read as a stream, by position, or with strides."""

import functools
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zckpt.errors import CheckpointError
from zckpt.format.dtypes import Array
from zckpt.storage.base import File, FileChangedError, WrongSizeError

#: How much of a large file is held at once while it is checked, copied or picked from.
PIECE_BYTES = 4 << 20
# Parsers read a few bytes at a time. From an object store they get them out of pages of this size.
_PAGE_BYTES = 16 << 10
# Fetching a gap of this size costs less than another request.
_GAP_BYTES = 256 << 10


class Window(io.RawIOBase):
    """A range of a file, which other libraries can read as a file of its own."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self.length = length
        self.remote = file.remote
        self._file = file
        self._start = start
        self._position = 0

    def part(self, start: int, length: int) -> "Window":
        """A range of this range. Raises ValueError if it does not lie inside."""
        if not 0 <= start <= start + length <= self.length:
            raise ValueError(f"{length:,} bytes at {start:,} do not lie within the {self.length:,} that are there")
        return Window(self._file, self._start + start, length)

    def rest(self, start: int = 0) -> "Window":
        """The range from `start` to the end, with a position of its own."""
        return self.part(start, self.length - start)

    def retained(self) -> "Window":
        """The same range, for reading twice. What is downloaded the first time stays on a disk."""
        return Window(self._file.retained(self._start, self._start + self.length), self._start, self.length)

    def in_memory(self, alignment: int) -> memoryview:
        """The range as writable memory. It is mapped, if the file can be and the range begins at such a multiple."""
        try:
            mapped = self._file.mapped()
        except OSError as error:
            raise unreadable(self._file.url, error) from error
        if mapped is not None and self._start % alignment == 0:
            return mapped[self._start : self._start + self.length]
        copy = np.empty(self.length, np.uint8).data
        self.read_at(0, copy)
        return copy

    def readable(self) -> bool:
        """True, as for any file that is open for reading."""
        return True

    def seekable(self) -> bool:
        """True, as for any regular file."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move the position, which counts from the start of the range."""
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.length}[whence]
        if origin + offset < 0:
            raise OSError("a position lies before the start")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer from the position on, as far as the range goes."""
        wanted = memoryview(buffer).cast("B")[: self._remaining()]
        if self.remote and len(wanted) <= _PAGE_BYTES:
            self._read_from_pages(self._position, wanted)
        else:
            self.read_at(self._position, wanted)
        self._position += len(wanted)
        return len(wanted)

    def readall(self) -> bytes:
        """The bytes from the position to the end of the range."""
        return self.read(self._remaining()) or b""

    def pieces(self) -> Iterator[bytes]:
        """The same bytes as `readall`, a bounded number at a time."""
        while piece := self.read(min(PIECE_BYTES, self._remaining())):
            yield piece

    def crc32(self) -> int:
        """The checksum of all of the range, as zip files have it."""
        memory = np.empty(min(self.length, PIECE_BYTES), np.uint8).data
        crc = 0
        for offset in range(0, self.length, PIECE_BYTES):
            piece = memory[: self.length - offset]
            self.read_at(offset, piece)
            crc = zlib.crc32(piece, crc)
        return crc

    def _remaining(self) -> int:
        return max(0, self.length - self._position)

    def read_at(self, offset: int, into: memoryview) -> None:
        """Fill `into` without moving the position, so that threads can share a window."""
        try:
            self._file.read_into(self._start + offset, into)
        except OSError as error:
            raise unreadable(self._file.url, error) from error

    def _read_from_pages(self, offset: int, into: memoryview) -> None:
        while into:
            number, skipped = divmod(self._start + offset, _PAGE_BYTES)
            found = _page(self._file, number)[skipped : skipped + len(into)]
            into[: len(found)] = found
            offset += len(found)
            into = into[len(found) :]

    def gather(self, offset: int, strides: Sequence[int], out: Array) -> None:
        """Copy out the elements that lie `strides` bytes apart, from `offset` on. Threads can do so at once."""
        if not out.size:
            return
        try:
            for start, part in _runs(self._start + offset, strides, out, self.remote):
                stop = start + extent(part.shape, strides, part.itemsize)
                with self._file.borrow(start, stop) as memory:
                    part[...] = np.ndarray(part.shape, part.dtype, memory, 0, strides)
        except OSError as error:
            raise unreadable(self._file.url, error) from error


@functools.lru_cache(maxsize=256)
def _page(file: File, number: int) -> bytearray:
    """All files share the cache, so that its size does not grow with their number."""
    start = number * _PAGE_BYTES
    page = bytearray(min(_PAGE_BYTES, file.size - start))
    Window(file, 0, file.size).read_at(start, memoryview(page))
    return page


def _runs(start: int, strides: Sequence[int], out: Array, skips_gaps: bool) -> Iterator[tuple[int, Array]]:
    """Cut `out` into views whose elements come from one range of at most PIECE_BYTES, each with that range's start.

    The cuts go across the axis with the longest stride. If it `skips_gaps`, no range has a wide gap in it either.
    """
    is_short = extent(out.shape, strides, out.itemsize) <= PIECE_BYTES
    has_gaps = skips_gaps and _widest_gap(out, strides) > _GAP_BYTES
    if is_short and not has_gaps:
        yield start, out
        return
    axis = _long_axes(out, strides)[-1]
    size = out.shape[axis]
    row_bytes = extent(out.shape, strides, out.itemsize) - (size - 1) * strides[axis]
    rows = 1
    if not has_gaps:
        rows += max(0, PIECE_BYTES - row_bytes) // strides[axis]
    for first in range(0, size, rows):
        part = out[(slice(None),) * axis + (slice(first, first + rows),)]
        yield from _runs(start + first * strides[axis], strides, part, skips_gaps)


def _long_axes(out: Array, strides: Sequence[int]) -> list[int]:
    """The axes that have several elements, from the shortest stride to the longest."""
    return sorted((axis for axis, size in enumerate(out.shape) if size > 1), key=strides.__getitem__)


def _widest_gap(out: Array, strides: Sequence[int]) -> int:
    """The most bytes that lie between two neighbouring elements in the file."""
    widest = 0
    covered = out.itemsize
    for axis in _long_axes(out, strides):
        widest = max(widest, strides[axis] - covered)
        covered += (out.shape[axis] - 1) * strides[axis]
    return widest


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """The bytes from the start of an array's first element to the end of its last. `strides` count bytes."""
    return itemsize + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def unreadable(path: str, error: OSError) -> CheckpointError:
    """The error for a read that failed. Windows lie inside their file, so one that ends too early has changed."""
    if isinstance(error, FileChangedError | WrongSizeError):
        return CheckpointError(f"{path} changed while it was being read. Try again once it is complete.")
    return CheckpointError(f"Cannot read {path}: {error}. Check the storage and the access to it.")
