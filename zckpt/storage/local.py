"""A checkpoint in a folder of a POSIX file system."""

import contextlib
import errno
import os
import shutil
import stat
import time
from collections.abc import Iterator, Sequence

from zckpt.storage import local_commit, syscalls
from zckpt.storage.base import Attempt, ReadInto, Sink, Storage, WrongSizeError
from zckpt.storage.local_sink import LocalSink

# NFS may answer from a cache that predates the attempt.
_VISIBILITY_SECONDS = 5.0
_IOV_MAX = 1024


class LocalStorage(Storage):
    remote = False

    def __init__(self, path: str) -> None:
        self.url = path

    def child(self, name: str) -> "LocalStorage":
        return LocalStorage(os.path.join(self.url, name))

    def children(self) -> list[str]:
        try:
            with os.scandir(self.url) as found:
                return sorted(entry.name for entry in found if entry.is_dir())
        except FileNotFoundError:
            return []

    def holds_checkpoint(self) -> bool:
        return local_commit.holds_checkpoint(self.url)

    def is_occupied(self) -> bool:
        return bool(local_commit.listing(self.url))

    def committed(self) -> "LocalStorage":
        return LocalStorage(local_commit.displaced(self.url) or self.url)

    @contextlib.contextmanager
    def _opened(self, key: str) -> Iterator[tuple[int, int]]:
        path = f"{self.url}/{key}"
        with _only_files(path):
            # Without O_NONBLOCK, a pipe in a file's place would block for ever.
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield fd, _file_size(os.fstat(fd), path)
        finally:
            os.close(fd)

    def read(self, key: str, limit: int) -> bytes:
        with self._opened(key) as (fd, size):
            if size > limit:
                raise WrongSizeError(f"it has {size} bytes, and may have {limit} at most")
            with open(fd, "rb", closefd=False) as file:
                return file.read(size)

    def size(self, key: str) -> int:
        path = f"{self.url}/{key}"
        with _only_files(path):
            return _file_size(os.stat(path), path)

    @contextlib.contextmanager
    def open(self, key: str, ranges: Sequence[tuple[int, int]]) -> Iterator[ReadInto]:
        with self._opened(key) as (fd, size):
            if ranges[-1][1] > size:
                raise WrongSizeError(f"it has {size} bytes, and should have at least {ranges[-1][1]}")
            # No read-ahead hint: the kernel's own uses large pages, and measured faster.
            yield lambda offset, buffers: _read_fully(fd, offset, [one for one in buffers if len(one)])

    def begin(self, attempt_id: str, *, overwrite: bool) -> Attempt:
        # The checkpoint takes the place of the folder that a link points to, not of the link.
        return local_commit.LocalAttempt(os.path.realpath(self.url), attempt_id, overwrite=overwrite)

    def join(self, ticket: str) -> Sink:
        parent = os.path.dirname(os.path.realpath(self.url))
        folder = os.path.join(parent, ticket)
        deadline = time.monotonic() + _VISIBILITY_SECONDS
        while not os.path.isdir(folder):
            if time.monotonic() > deadline:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
            time.sleep(0.05)
            with contextlib.suppress(OSError):
                os.listdir(parent)  # makes NFS ask the server again
        return LocalSink(folder, LocalStorage(folder))

    def remove(self) -> None:
        local_commit.discard(self.url)

    def rename(self, name: str) -> None:
        parent = os.path.dirname(self.url)
        os.rename(self.url, os.path.join(parent, name))
        syscalls.sync_folder(parent)

    def sweep(self) -> None:
        local_commit.sweep(self.url)

    def free_bytes(self) -> int | None:
        folder = self.url
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        usage = shutil.disk_usage(folder)
        return usage.free if usage.total else None  # some FUSE file systems report zeros

    def reclaimable_bytes(self) -> int:
        if os.path.islink(self.url):
            return 0
        files = (os.lstat(f"{folder}/{name}") for folder, _, names in os.walk(self.url) for name in names)
        return sum(file.st_blocks * 512 for file in files if file.st_nlink == 1)


@contextlib.contextmanager
def _only_files(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            raise FileNotFoundError(errno.ENOENT, error.strerror, path) from error
        raise


def _file_size(status: os.stat_result, path: str) -> int:
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    return status.st_size


def _read_fully(fd: int, offset: int, buffers: list[memoryview]) -> None:
    while buffers:
        if not (count := os.preadv(fd, buffers[:_IOV_MAX], offset)):
            raise WrongSizeError(f"it ends after {offset} bytes")
        offset += count
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        if count:
            buffers[0] = buffers[0][count:]
