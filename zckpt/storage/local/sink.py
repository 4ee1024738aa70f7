"""Durable writing of an attempt's files."""

import contextlib
import errno
import os
import resource
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from zckpt.format.digests import Bytes
from zckpt.format.names import parents
from zckpt.storage.base import Sink, Storage
from zckpt.storage.local import syscalls
from zckpt.storage.local.flusher import Flusher
from zckpt.threads import run_all

T = TypeVar("T")

_WRITEBACK_BYTES = 8 << 20
# Smaller files are not worth a hand-over to the flusher.
_SMALL_BYTES = 256 << 10
# The kernel merges the cache flushes of fsyncs that wait together.
_SYNC_THREADS = 16
_NO_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS, errno.EACCES)


class LocalSink(Sink):
    """Starts write-back as each file is written, and waits for all of it at the end.

    Files stay open until their fsync, since only a descriptor that was open is sure to hear of a failed write-back.
    """

    def __init__(self, root: str, reader: Storage) -> None:
        self._root = root
        self._reader = reader
        self._folders = {""}
        self._unsynced: deque[tuple[int, str]] = deque()
        self._syncing = threading.Lock()
        self._flusher = Flusher()
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = 2048 if allowed == resource.RLIM_INFINITY else max(1, min(2048, allowed // 4))

    def _place(self, key: str) -> str:
        """Make the key's folders, but never the root: if that is gone, the attempt was given up."""
        if key.rpartition("/")[0] not in self._folders:
            for folder in parents(key):
                if folder not in self._folders:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(f"{self._root}/{folder}")
                    self._folders.add(folder)
        return f"{self._root}/{key}"

    def write(self, key: str, pieces: Iterable[Bytes]) -> None:
        path = self._place(key)
        fd = create(path)
        try:
            written = started = 0
            for piece in pieces:
                with _naming(path):
                    written += write_fully(fd, piece)
                if written - started >= _WRITEBACK_BYTES:
                    self._flusher.add(fd, path, written - started)
                    started = written
            if written >= _SMALL_BYTES:
                self._flusher.add(fd, path, written - started)
            else:
                syscalls.start_writeback(fd, 0, 0)
        except BaseException:
            with contextlib.suppress(OSError):
                os.close(fd)
            raise
        self._hold(fd, path)

    def _hold(self, fd: int, path: str) -> None:
        self._unsynced.append((fd, path))
        with self._syncing:
            # All at once, which measured faster than syncing one file beside each new one.
            if len(self._unsynced) > self._most_open:
                self._sync_held()

    def _sync_held(self) -> None:
        run_all(lambda _: self._sync_oldest(), range(len(self._unsynced)), _SYNC_THREADS)

    def _sync_oldest(self) -> None:
        fd, path = self._unsynced.popleft()
        with _naming(path):
            try:
                syscalls.sync_file(fd)
            finally:
                os.close(fd)

    def link(self, key: str, source: Storage, source_key: str) -> bool:
        if source.remote:
            return False
        origin = f"{source.url}/{source_key}"
        # link() does not follow a symbolic link, and a relative one would dangle in its new place.
        origin, path = os.path.realpath(origin) if os.path.islink(origin) else origin, self._place(key)
        try:
            _anew(path, lambda: os.link(origin, path))
        except OSError as error:
            if error.errno in _NO_LINKS:
                return False
            raise
        return True

    def adopt(self, key: str, size: int, is_right: Callable[[Storage, str], bool]) -> bool:
        path = self._place(key)
        if not (os.path.exists(path) and self._reader.size(key) == size and is_right(self._reader, key)):
            return False
        self._hold(os.open(path, os.O_RDONLY), path)
        return True

    def finish(self) -> None:
        self._flusher.finish()
        self._sync_held()
        run_all(syscalls.sync_folder, [f"{self._root}/{folder}" for folder in self._folders], _SYNC_THREADS)
        syscalls.flush_drive(self._root)

    def close(self) -> None:
        self._flusher.close()
        while self._unsynced:
            with contextlib.suppress(OSError):
                os.close(self._unsynced.pop()[0])


def create(path: str) -> int:
    return _anew(path, lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))


def _anew(path: str, make: Callable[[], T]) -> T:
    """A file that an interrupted run left may be a hard link into a checkpoint, so it is never written through."""
    try:
        return make()
    except FileExistsError:
        os.unlink(path)
        return make()


def write_fully(fd: int, data: Bytes) -> int:
    rest = memoryview(data)
    while rest:
        if not (count := os.write(fd, rest)):
            raise OSError(errno.EIO, "The file system accepted no bytes")
        rest = rest[count:]
    return len(data)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise
