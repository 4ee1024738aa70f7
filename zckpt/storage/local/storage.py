"""A checkpoint in a folder of a POSIX file system."""

import contextlib
import errno
import os
import shutil
import stat
import time
from collections.abc import Sequence

from zckpt.format.names import MANIFEST
from zckpt.storage.base import Attempt, File, Listing, ReadInto, Sink, Storage, WrongSizeError
from zckpt.storage.descriptors import no_fork
from zckpt.storage.local import attempts, folders, syscalls
from zckpt.storage.local import commit as local_commit
from zckpt.storage.local.caches import refresh
from zckpt.storage.local.files import LocalFile, open_file, read_fully, status_of
from zckpt.storage.local.sink import LocalSink

# How long a rank looks for an attempt, on file systems whose caches `refresh` does not reach.
_VISIBILITY_SECONDS = 5.0


class LocalStorage(Storage):
    """A folder, by its absolute path. `Storage` describes the methods."""

    remote = False

    def __init__(self, path: str) -> None:
        self.url = path

    def _current(self) -> str:
        """The path, once this machine knows what others have done there. Each operation on the folder starts so."""
        refresh(self.url)
        return self.url

    def child(self, name: str) -> "LocalStorage":
        return LocalStorage(os.path.join(self.url, name))

    def parent(self) -> "LocalStorage":
        return LocalStorage(os.path.dirname(self.url))

    def listing(self) -> Listing:
        names = sorted(folders.listing(self._current()))
        inner = {name for name in names if os.path.isdir(os.path.join(self.url, name))}
        return Listing(sorted(inner), [name for name in names if name not in inner])

    def as_file(self) -> File:
        return LocalFile(self._current())

    def children(self) -> list[str]:
        try:
            with no_fork(), os.scandir(self._current()) as found:
                return sorted(entry.name for entry in found if entry.is_dir())
        except FileNotFoundError:
            return []

    def holds_checkpoint(self) -> bool:
        return local_commit.holds_checkpoint(self._current())

    def is_occupied(self) -> bool:
        return bool(folders.listing(self._current()))

    def committed(self) -> "LocalStorage":
        return LocalStorage(attempts.displaced(self._current()) or self.url)

    def _path(self, key: str) -> str:
        """The manifest tells which checkpoint is here now, so a cache must not answer for it."""
        return f"{self._current() if key == MANIFEST else self.url}/{key}"

    def read(self, key: str, limit: int) -> bytes:
        file, size = open_file(self._path(key))
        with file:
            if size > limit:
                raise WrongSizeError(f"it has {size} bytes, and may have {limit} at most")
            with open(file.fd, "rb", closefd=False) as stream:
                return stream.read(size)

    def size(self, key: str) -> int:
        return status_of(self._path(key)).st_size

    def open(self, key: str, ranges: Sequence[tuple[int, int]]) -> contextlib.AbstractContextManager[ReadInto]:
        # No read-ahead hint is given: the kernel's own uses large pages, and measured faster.
        _, end = ranges[-1]
        return _FileReader(self._path(key), end)

    def put(self, key: str, data: bytes) -> None:
        folders.make_folders(self.url)
        folders.replace_file(f"{self._current()}/{key}", data)

    def begin(self, attempt_id: str, *, overwrite: bool) -> Attempt:
        syscalls.require_posix(self.url)
        # The checkpoint takes the place of the folder that a link points to, not of the link.
        return local_commit.LocalAttempt(os.path.realpath(self._current()), attempt_id, overwrite=overwrite)

    def join(self, ticket: str) -> Sink:
        folder = os.path.join(os.path.dirname(os.path.realpath(self._current())), ticket)
        deadline = time.monotonic() + _VISIBILITY_SECONDS
        while not os.path.isdir(folder):
            if time.monotonic() > deadline:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
            time.sleep(0.05)
            refresh(folder)
        return LocalSink(folder, LocalStorage(folder))

    def remove(self) -> None:
        syscalls.require_posix(self.url)
        attempts.discard(self._current())

    def rename(self, name: str) -> None:
        syscalls.require_posix(self.url)
        parent = os.path.dirname(self.url)
        folders.rename(self._current(), os.path.join(parent, name))
        syscalls.sync_folder(parent)

    def sweep(self) -> None:
        if syscalls.IS_POSIX:  # elsewhere a run can still be restored
            attempts.sweep(self._current())

    def unfinished(self) -> list[str]:
        return list(filter(attempts.is_hidden, self.children()))

    def free_bytes(self) -> int | None:
        folder = self.url
        while not os.path.exists(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        usage = shutil.disk_usage(folder)
        return usage.free if usage.total else None  # some FUSE file systems report zeros

    def reclaimable_bytes(self) -> int:
        if os.path.islink(self.url):
            return 0
        return _unshared_bytes(self.url)


def _unshared_bytes(folder: str) -> int:
    """The space taken by the files below a folder that have no hard link elsewhere."""
    total = 0
    with contextlib.suppress(OSError):  # what cannot be listed cannot be deleted either
        for name in folders.listing(folder):
            status = os.lstat(f"{folder}/{name}")
            if stat.S_ISDIR(status.st_mode):
                total += _unshared_bytes(f"{folder}/{name}")
            elif status.st_nlink == 1:
                total += status.st_blocks * 512 if syscalls.IS_POSIX else status.st_size
    return total


class _FileReader:
    """A `with` block in which a file of at least `end` bytes is open. A generator would cost more for each file."""

    def __init__(self, path: str, end: int) -> None:
        self._path = path
        self._end = end

    def __enter__(self) -> ReadInto:
        self._file, size = open_file(self._path)
        if size < self._end:
            self._file.close()
            raise WrongSizeError(f"it has {size} bytes, and should have at least {self._end}")
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._file.close()

    def __call__(self, offset: int, buffer: memoryview) -> None:
        read_fully(self._file.fd, offset, buffer)

    def fileno(self) -> int:
        """The descriptor, for code that reads by position without Python."""
        return self._file.fd
