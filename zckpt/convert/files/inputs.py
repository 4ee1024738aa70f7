"""Read ranges of a foreign file, and report whatever is wrong with it as an error that names the file."""

import contextlib
import io
import mmap
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.dtypes import Array
from zckpt.format.sealing import lfs_remedy

_HEAD_BYTES = 64
#: How much of a large file is held at once while it is checked or copied.
PIECE_BYTES = 4 << 20


@contextlib.contextmanager
def interpreting(path: str, kind: str) -> Iterator[None]:
    """Report any error as damage to the file, since other projects' parsers raise errors of every class.

    `kind` says what the file should be, as in "an npz file".
    """
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename is not None:
            raise CheckpointError(f"Cannot read {path}: {error}. Check the storage and the access to it.") from error
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise CorruptCheckpointError(
            f"{path} is damaged, or is not {kind}: {cause.rstrip('.'):.400}. Get another copy of it."
        ) from error


class InputFile:
    """A file of the source. Each read opens it anew, since a checkpoint may have more files than a process can open."""

    def __init__(self, path: str) -> None:
        self.path = path
        with interpreting(path, "a file"):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("it is a folder, a pipe or a device")
            self.size = status.st_size
            self._version = _version(status)
            #: The first bytes, which tell the format.
            self.head = self.window(0, min(self.size, _HEAD_BYTES)).readall()
        if remedy := lfs_remedy(self.head):
            raise CorruptCheckpointError(f"{path} {remedy}.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor to read from. Raises afterwards if the file is no longer the one that was first seen."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                yield file.fileno()
                if _version(os.fstat(file.fileno())) != self._version:
                    raise CheckpointError(
                        f"{self.path} changed while it was being read. Convert it once it is complete."
                    )
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error}. Check the storage and try again.") from error

    def window(self, start: int, length: int) -> "Window":
        """A range of the file. Raises ValueError if the file is too short for it."""
        if not 0 <= start <= start + length <= self.size:
            raise ValueError(f"it has {self.size:,} bytes, and should have at least {start + length:,}")
        return Window(self.opened, start, length)

    def whole(self) -> "Window":
        """All of the file."""
        return self.window(0, self.size)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def file_inside(folder: str, name: object, listed_in: str) -> InputFile:
    """A file that the index `listed_in` names. Links are followed: Hugging Face's cache consists of them."""
    if not isinstance(name, str) or "\0" in name or any(part in ("", "..") for part in name.split("/")):
        raise CorruptCheckpointError(
            f"{listed_in} names the file {name!r:.200}, which does not lie inside its folder. Get another copy of it."
        )
    path = os.path.join(folder, name)
    if not os.path.exists(path):
        raise CorruptCheckpointError(f"{listed_in} names the file {name!r:.200}, which is missing. Copy it again.")
    return InputFile(path)


class Window(io.RawIOBase):
    """A range of a file, which other libraries can read as a file of its own. `opened` gives the descriptor."""

    def __init__(self, opened: Callable[[], contextlib.AbstractContextManager[int]], start: int, length: int) -> None:
        self.length = length
        self._opened = opened
        self._start = start
        self._position = 0

    def part(self, start: int, length: int) -> "Window":
        """A range of this range. Raises ValueError if it does not lie inside."""
        if not 0 <= start <= start + length <= self.length:
            raise ValueError(f"{length:,} bytes at {start:,} do not lie within the {self.length:,} that are there")
        return Window(self._opened, self._start + start, length)

    def rest(self, start: int = 0) -> "Window":
        """The range from `start` to the end, with a position of its own."""
        return self.part(start, self.length - start)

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

    def _remaining(self) -> int:
        return max(0, self.length - self._position)

    def read_at(self, offset: int, into: memoryview) -> None:
        """Fill `into` without moving the position, so that threads can share a window."""
        with self._opened() as fd:
            while into:
                count = os.preadv(fd, [into], self._start + offset)
                if not count:
                    raise OSError("it ends too early")
                offset += count
                into = into[count:]

    def gather(self, offset: int, strides: Sequence[int], out: Array) -> None:
        """Copy out elements that lie `strides` bytes apart. Mapping them touches only the pages that hold some."""
        first = self._start + offset
        page_start = first - first % mmap.ALLOCATIONGRANULARITY
        end = first + extent(out.shape, strides, out.itemsize)
        with self._opened() as fd:
            if os.fstat(fd).st_size < end:
                raise OSError("it ends too early")
            memory = mmap.mmap(fd, end - page_start, offset=page_start, access=mmap.ACCESS_READ)
            out[...] = np.ndarray(out.shape, out.dtype, memory, first - page_start, strides)


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """The bytes from the start of an array's first element to the end of its last. `strides` count bytes."""
    return itemsize + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
