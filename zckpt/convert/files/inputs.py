"""Foreign files, read in ranges and believed in nothing."""

import contextlib
import io
import math
import mmap
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from zckpt.engine.state.buffers import Buffer, bytes_of
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.dtypes import Array
from zckpt.format.manifest import lfs_remedy
from zckpt.plan.boxes import Box, shape_of


@contextlib.contextmanager
def interpreting(path: str, kind: str) -> Iterator[None]:
    """Blame the file for whatever goes wrong. Other projects' parsers raise errors of every class."""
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
    """Opened anew for each read, since a checkpoint may have more files than a process may hold open."""

    def __init__(self, path: str) -> None:
        self.path = path
        with interpreting(path, "a file"):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("it is a folder, a pipe or a device")
            self.size, self._version = status.st_size, _version(status)
            #: The first bytes, which tell the format.
            self.head = self.window(0, min(self.size, 64)).read()
        if remedy := lfs_remedy(self.head):
            raise CorruptCheckpointError(f"{path} {remedy}.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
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
        if not 0 <= start <= start + length <= self.size:
            raise ValueError(f"it has {self.size:,} bytes, and should have at least {start + length:,}")
        return Window(self.opened, start, length)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def file_inside(folder: str, name: Any, listed_in: str) -> InputFile:
    """A file that an index names. Links are followed: Hugging Face's cache consists of them."""
    if not isinstance(name, str) or "\0" in name or {"", ".."} & set(name.split("/")):
        raise CorruptCheckpointError(
            f"{listed_in} names the file {name!r:.200}, which does not lie inside its folder. Get another copy of it."
        )
    if not os.path.exists(path := os.path.join(folder, name)):
        raise CorruptCheckpointError(f"{listed_in} names the file {name!r:.200}, which is missing. Copy it again.")
    return InputFile(path)


class Window(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, opened: Callable[[], contextlib.AbstractContextManager[int]], start: int, length: int) -> None:
        self._opened, self._start, self.length = opened, start, length
        self._at = 0

    def part(self, start: int, length: int) -> "Window":
        if not 0 <= start <= start + length <= self.length:
            raise ValueError(f"{length:,} bytes at {start:,} do not lie within the {self.length:,} that are there")
        return Window(self._opened, self._start + start, length)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self.length)[whence]) < 0:
            raise OSError("a position lies before the start")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(0, self.length - self._at)]
        self.read_at(self._at, wanted)
        self._at += len(wanted)
        return len(wanted)

    def readall(self) -> bytes:
        return self.read(max(0, self.length - self._at)) or b""

    def read_at(self, offset: int, into: memoryview) -> None:
        with self._opened() as fd:
            while into:
                if not (count := os.preadv(fd, [into], self._start + offset)):
                    raise OSError("it ends too early")
                offset, into = offset + count, into[count:]

    def gather(self, offset: int, strides: Sequence[int], out: Array) -> None:
        """Copy out elements that do not lie in a row. Mapping them touches only the pages that hold some."""
        start = self._start + offset
        lead = start % mmap.ALLOCATIONGRANULARITY
        length = lead + _reach(out.shape, strides) + out.itemsize
        with self._opened() as fd:
            if os.fstat(fd).st_size < start - lead + length:
                raise OSError("it ends too early")
            memory = mmap.mmap(fd, length, offset=start - lead, prot=mmap.PROT_READ)
            out[...] = np.ndarray(out.shape, out.dtype, memory, lead, strides)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of C order, in elements."""
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from the first element to the last."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class FileBuffer(Buffer):
    """An array that begins where a window does. Its strides count elements, and are those of C order by default."""

    def __init__(
        self, window: Window, shape: Sequence[int], itemsize: int, strides: Sequence[int] | None = None
    ) -> None:
        self._window = window
        self._strides = [stride * itemsize for stride in (row_major(shape) if strides is None else strides)]
        if all(shape) and (
            min(self._strides, default=0) < 0 or _reach(shape, self._strides) + itemsize > window.length
        ):
            raise ValueError(f"a tensor of shape {list(shape)} does not fit its {window.length:,} bytes")

    def read(self, box: Box, out: Array) -> None:
        offset = sum(start * stride for (start, _), stride in zip(box, self._strides, strict=True))
        axes = zip(shape_of(box), self._strides, out.strides, strict=True)
        if out.flags.c_contiguous and all(size == 1 or here == there for size, here, there in axes):
            self._window.read_at(offset, bytes_of(out))
        else:
            self._window.gather(offset, self._strides, out)


class Deferred(Buffer):
    """A buffer that is costly to set up, and so is set up when it is first read."""

    def __init__(self, make: Callable[[], Buffer]) -> None:
        self._make = make
        self._made: Buffer | None = None
        self._lock = threading.Lock()

    def read(self, box: Box, out: Array) -> None:
        with self._lock:
            self._made = self._made or self._make()
        self._made.read(box, out)
