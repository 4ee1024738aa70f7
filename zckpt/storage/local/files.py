"""Read regular files by position."""

import contextlib
import errno
import mmap
import os
import stat
from abc import abstractmethod
from collections.abc import Iterator

from zckpt.storage.base import File, FileChangedError, WrongSizeError
from zckpt.storage.descriptors import READ_FLAGS, Descriptor, read_at
from zckpt.storage.local import caches


class DiskFile(File):
    """A file that has a descriptor. `File` describes the methods."""

    remote = False

    @abstractmethod
    def descriptor(self) -> contextlib.AbstractContextManager[int]:
        """The open file, until the end of a `with` block."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self.descriptor() as fd:
            read_fully(fd, offset, buffer)

    @contextlib.contextmanager
    def borrow(self, start: int, stop: int) -> Iterator[memoryview]:
        """Mapped, which measured several times faster than a copy even where half of the bytes are picked."""
        with self.descriptor() as fd:
            memory = _map(fd, start, stop)
            if memory is None:
                memory = memoryview(bytearray(stop - start))
                read_fully(fd, start, memory)
            yield memory


class LocalFile(DiskFile):
    """Each read opens it anew, since a checkpoint may have more files than a process can open."""

    def __init__(self, path: str) -> None:
        status = status_of(path)
        self.url = path
        self.size = status.st_size
        self.tag = str(status.st_mtime_ns)
        self._version = _version(status)
        self._mapping: mmap.mmap | None = None

    def mapped(self) -> memoryview | None:
        """All callers share one mapping, since each holds a descriptor."""
        if self._mapping is None:
            with self.descriptor() as fd:
                try:
                    self._mapping = mmap.mmap(fd, self.size, access=mmap.ACCESS_COPY)
                except (OSError, ValueError):
                    return None
        return memoryview(self._mapping)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """The version is compared afterwards, so that it vouches for all that was read."""
        with _open(self.url) as file:
            yield file.fd
            if _version(os.fstat(file.fd)) != self._version:
                raise FileChangedError(self.url)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _map(fd: int, start: int, stop: int) -> memoryview | None:
    """A range, mapped until its last view goes. None where it cannot be: some FUSE file systems map nothing."""
    page_start = start - start % mmap.ALLOCATIONGRANULARITY
    try:
        memory = mmap.mmap(fd, stop - page_start, offset=page_start, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # ValueError: the file has become shorter, which reading it will report
        return None
    return memoryview(memory)[start - page_start :]


def read_fully(fd: int, offset: int, buffer: memoryview) -> None:
    """Fill a buffer from an offset. Raises WrongSizeError if the file ends first."""
    while buffer:
        count = read_at(fd, offset, buffer)
        if not count:
            raise WrongSizeError(f"it ends after {offset} bytes")
        offset += count
        buffer = buffer[count:]


def status_of(path: str) -> os.stat_result:
    """As `os.stat`, but never from a cache, and anything other than a regular file counts as missing."""
    try:
        status = caches.refreshing_if_missing(os.stat, path)
    except OSError as error:
        _raise_if_unreachable(error, path)
        raise
    _file_size(status, path)
    if caches.may_be_cached(status):
        with contextlib.suppress(PermissionError), _open(path) as file:
            return os.fstat(file.fd)
    return status


def _open(path: str) -> Descriptor:
    return Descriptor(os.open, path, READ_FLAGS)


def open_file(path: str) -> tuple[Descriptor, int]:
    """A regular file, open for reading, and its size."""
    try:
        file = caches.refreshing_if_missing(_open, path)
    except OSError as error:
        _raise_if_unreachable(error, path)
        raise
    try:
        return file, _file_size(os.fstat(file.fd), path)
    except BaseException:
        file.close()
        raise


def _raise_if_unreachable(error: OSError, path: str) -> None:
    """A path that cannot lead to a file counts as missing."""
    if error.errno in (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
        raise FileNotFoundError(errno.ENOENT, error.strerror, path) from error


def _file_size(status: os.stat_result, path: str) -> int:
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    return status.st_size
