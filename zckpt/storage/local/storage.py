"""A checkpoint in a folder of a POSIX file system."""

import contextlib
import errno
import os
import shutil
import stat
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from zckpt.storage.base import Attempt, ReadInto, Sink, Storage, WrongSizeError
from zckpt.storage.local import attempts, folders, syscalls
from zckpt.storage.local import commit as local_commit
from zckpt.storage.local.sink import LocalSink

T = TypeVar("T")

# NFS may answer from a cache that predates the attempt.
_VISIBILITY_SECONDS = 5.0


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
        return bool(folders.listing(self.url))

    def committed(self) -> "LocalStorage":
        return LocalStorage(attempts.displaced(self.url) or self.url)

    def read(self, key: str, limit: int) -> bytes:
        file = _OpenFile(f"{self.url}/{key}")
        with file:
            if file.size > limit:
                raise WrongSizeError(f"it has {file.size} bytes, and may have {limit} at most")
            with open(file.fd, "rb", closefd=False) as stream:
                return stream.read(file.size)

    def size(self, key: str) -> int:
        path = f"{self.url}/{key}"
        return _file_size(_only_files(os.stat, path), path)

    def open(self, key: str, ranges: Sequence[tuple[int, int]]) -> contextlib.AbstractContextManager[ReadInto]:
        return _OpenFile(f"{self.url}/{key}", ranges[-1][1])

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
        attempts.discard(self.url)

    def rename(self, name: str) -> None:
        parent = os.path.dirname(self.url)
        os.rename(self.url, os.path.join(parent, name))
        syscalls.sync_folder(parent)

    def sweep(self) -> None:
        attempts.sweep(self.url)

    def unfinished(self) -> list[str]:
        return list(filter(attempts.is_hidden, self.children()))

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


class _OpenFile:
    """No read-ahead hint is given: the kernel's own uses large pages, and measured faster."""

    def __init__(self, path: str, least_size: int = 0) -> None:
        self._path, self._least_size = path, least_size

    def __enter__(self) -> ReadInto:
        # Without O_NONBLOCK, a pipe in a file's place would block for ever.
        self.fd = _only_files(os.open, self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self.size = _file_size(os.fstat(self.fd), self._path)
            if self.size < self._least_size:
                raise WrongSizeError(f"it has {self.size} bytes, and should have at least {self._least_size}")
        except BaseException:
            os.close(self.fd)
            raise
        return self._read_into

    def __exit__(self, *exc_info: object) -> None:
        os.close(self.fd)

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            if not (count := os.preadv(self.fd, [buffer], offset)):
                raise WrongSizeError(f"it ends after {offset} bytes")
            offset, buffer = offset + count, buffer[count:]


def _only_files(call: Callable[..., T], path: str, *arguments: int) -> T:
    """A path that cannot lead to a file counts as missing."""
    try:
        return call(path, *arguments)
    except OSError as error:
        if error.errno in (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            raise FileNotFoundError(errno.ENOENT, error.strerror, path) from error
        raise


def _file_size(status: os.stat_result, path: str) -> int:
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    return status.st_size
