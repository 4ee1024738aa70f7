"""Durable writing of an attempt's files."""

import contextlib
import errno
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from zckpt.format.digests import Bytes
from zckpt.format.names import parents
from zckpt.storage.base import Sink, Storage
from zckpt.storage.descriptors import Descriptor
from zckpt.storage.local import syscalls
from zckpt.storage.local.flusher import Flusher
from zckpt.threads import run_all

T = TypeVar("T")

# A large file goes to the flusher each time that it has grown by this much.
_WRITEBACK_BYTES = 8 << 20
# Smaller files are not worth a hand-over to the flusher.
_SMALL_BYTES = 256 << 10
# The kernel merges the cache flushes of fsyncs that wait together.
_SYNC_THREADS = 16
_MOST_OPEN = 2048
# ENOTDIR: the source lies in a zip file.
_NO_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.ENOTDIR)


class NewFile:
    """A file that is being written, and goes to the disk as it grows."""

    def __init__(self, path: str, flusher: Flusher) -> None:
        self.path = path
        self.file = create(path)
        self.size = 0
        self._flusher = flusher
        self._unflushed = 0

    def add(self, piece: Bytes) -> None:
        """Append."""
        with _naming(self.path):
            count = write_fully(self.file.fd, piece)
        self.size += count
        self._unflushed += count
        if self._unflushed >= _WRITEBACK_BYTES:
            self._flusher.add(self.file, self.path, self._unflushed)
            self._unflushed = 0

    def end(self) -> None:
        """Have the disk start on the rest."""
        if self.size >= _SMALL_BYTES:
            self._flusher.add(self.file, self.path, self._unflushed)
        else:
            syscalls.start_writeback(self.file.fd, 0, 0)


class LocalSink(Sink):
    """Starts write-back as each file is written, and waits for all of it at the end.

    Files stay open until their fsync, since only a descriptor that was open is sure to hear of a failed write-back.
    """

    def __init__(self, root: str, reader: Storage) -> None:
        """`reader` reads the files below `root`."""
        self._root = root
        self._reader = reader
        self._folders = {""}
        self._unsynced: deque[tuple[Descriptor, str]] = deque()
        self._syncing = threading.Lock()
        self._flusher = Flusher()
        self._most_open = most_unsynced()

    def _prepare_path(self, key: str) -> str:
        """A key's path, with its folders made. The root is never made: if that is gone, the attempt was given up."""
        if key.rpartition("/")[0] not in self._folders:
            for folder in parents(key):
                if folder not in self._folders:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(f"{self._root}/{folder}")
                    self._folders.add(folder)
        return f"{self._root}/{key}"

    def write(self, key: str, pieces: Iterable[Bytes]) -> None:
        new = NewFile(self._prepare_path(key), self._flusher)
        try:
            for piece in pieces:
                new.add(piece)
        except BaseException:
            new.file.close_quietly()
            raise
        self.keep(new)

    def new_spare(self, key: str) -> NewFile:
        """Begin a spare copy of a file, which need not stay in the page cache. Pass it to `keep`, or else close it."""
        path = self._prepare_path(key)
        self._flusher.keep_out_of_cache(path)
        return NewFile(path, self._flusher)

    def keep(self, new: NewFile) -> None:
        """Take a file that is complete, to sync it with the others."""
        try:
            new.end()
        except BaseException:
            new.file.close_quietly()
            raise
        self._hold(new.file, new.path)

    def _hold(self, file: Descriptor, path: str) -> None:
        """Keep a file open until it is synced."""
        self._unsynced.append((file, path))
        with self._syncing:
            # All at once, which measured faster than syncing one file beside each new one.
            if len(self._unsynced) > self._most_open:
                self._sync_held()

    def _sync_held(self) -> None:
        run_all(lambda _: self._sync_oldest(), range(len(self._unsynced)), _SYNC_THREADS)

    def _sync_oldest(self) -> None:
        file, path = self._unsynced.popleft()
        with _naming(path), file:
            syscalls.sync_file(file.fd)

    def link(self, key: str, source: Storage, source_key: str) -> bool:
        if source.remote:
            return False
        origin = f"{source.url}/{source_key}"
        if os.path.islink(origin):
            # link() does not follow a symbolic link, and a relative one would dangle in its new place.
            origin = os.path.realpath(origin)
        path = self._prepare_path(key)
        try:
            _anew(path, lambda: os.link(origin, path))
        except OSError as error:
            if error.errno in _NO_LINKS:
                return False
            raise
        return True

    def reuse(self, key: str, source: Storage, source_key: str, is_right: Callable[[Storage, str], bool]) -> bool:
        if not (self.link(key, source, source_key) and is_right(self._reader, key)):
            return False
        # It is synced like a new file: the source may be a copy that some tool has left in the page cache.
        path = f"{self._root}/{key}"
        self._hold(Descriptor.open(path, os.O_RDONLY), path)
        return True

    def adopt(self, key: str, size: int, is_right: Callable[[Storage, str], bool]) -> bool:
        path = self._prepare_path(key)
        if not (os.path.exists(path) and self._reader.size(key) == size and is_right(self._reader, key)):
            return False
        self._hold(Descriptor.open(path, os.O_RDONLY), path)
        return True

    def finish(self) -> None:
        self._flusher.finish()
        self._sync_held()
        run_all(syscalls.sync_folder, [f"{self._root}/{folder}" for folder in self._folders], _SYNC_THREADS)
        syscalls.flush_drive(self._root)

    def close(self) -> None:
        self._flusher.close()
        while self._unsynced:
            file, _ = self._unsynced.pop()
            file.close_quietly()


def most_unsynced() -> int:
    """How many files may wait for their fsync. Most of the process's descriptors are left to the program."""
    allowed = syscalls.descriptor_limit()
    if allowed is None:
        return _MOST_OPEN
    return max(1, min(_MOST_OPEN, allowed // 4))


def create(path: str) -> Descriptor:
    """A new, empty file, open for writing."""
    return _anew(path, lambda: Descriptor.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))


def _anew(path: str, make: Callable[[], T]) -> T:
    """Call `make`, which creates `path`, after deleting what an interrupted run may have left there.

    That may be a hard link into a checkpoint, so it is never written through.
    """
    try:
        return make()
    except FileExistsError:
        os.unlink(path)
        return make()


def write_fully(fd: int, data: Bytes) -> int:
    """Write all of `data`, in as many calls as that takes, and return its length."""
    rest = memoryview(data)
    while rest:
        count = os.write(fd, rest)
        if not count:
            raise OSError(errno.EIO, "The file system accepted no bytes")
        rest = rest[count:]
    return len(data)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Put the path into an error from a call that knows only a descriptor."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise
