"""File descriptors that a forked child does not keep, and their use by position, on Windows too.

A data loader forks its workers while a background save has hundreds of files open, and `O_CLOEXEC` does nothing for a
child that never calls `exec`. It would keep removed checkpoints on the disk, and hold the lock of a dead attempt.

So every descriptor is listed here, and a child closes the listed ones. The list must be exact at the moment of the
fork: with a number too few the child keeps a file, and with one too many it closes somebody else's. Each thread
therefore holds a lock while it opens or closes, and a fork takes the locks of all threads. With one lock for all,
threads would queue for each other's calls to a slow file system.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable

#: For `os.open`. Without O_NONBLOCK a pipe in a file's place would block for ever. Without O_BINARY, Windows would
#: translate line ends.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)

# Threads that share a descriptor share its position. A descriptor's number picks its lock.
_POSITION_LOCKS = [threading.Lock() for _ in range(64)]


class Descriptor:
    """An open file or folder. A `with` block closes it at its end."""

    def __init__(self, make: Callable[..., int], *args: object) -> None:
        """`make(*args)` opens something, and returns its number."""
        with _locks.own():
            #: The number; -1 once it is closed, so that it can never stand for another file.
            self.fd = make(*args)
            _open.add(self)

    @staticmethod
    def open(path: str, flags: int, **options: int) -> "Descriptor":
        """As `os.open`. A file that this creates has the usual mode."""
        return Descriptor(lambda: os.open(path, flags, 0o666, **options))

    def duplicate(self) -> "Descriptor":
        """The same open file, to be closed separately."""
        return Descriptor(lambda: os.dup(self.fd))

    def close(self) -> None:
        """Close it, if it is open. It is closed even if this raises, as NFS does to report a failed write."""
        with _locks.own():
            fd, self.fd = self.fd, -1
            _open.discard(self)
            if fd >= 0:
                os.close(fd)

    def close_quietly(self) -> None:
        """Close it, where its contents no longer matter."""
        with contextlib.suppress(OSError):
            self.close()

    def __enter__(self) -> "Descriptor":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def read_at(fd: int, offset: int, buffer: memoryview) -> int:
    """Read into a buffer from an offset, and return how many bytes came. Threads may share the descriptor."""
    if hasattr(os, "preadv"):
        return os.preadv(fd, [buffer], offset)
    with _position_lock(fd), open(fd, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer)


def write_at(fd: int, offset: int, data: memoryview) -> int:
    """Write at an offset, and return how many bytes went. Threads may share the descriptor."""
    if hasattr(os, "pwrite"):
        return os.pwrite(fd, data, offset)
    with _position_lock(fd):
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)


def _position_lock(fd: int) -> threading.Lock:
    return _POSITION_LOCKS[fd % len(_POSITION_LOCKS)]


class _Locks:
    """The lock of each thread. They are reentrant, since a signal handler may save or fork at any point."""

    def __init__(self) -> None:
        self._own = threading.local()
        self._all: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
        self._joining = threading.RLock()

    def own(self) -> threading.RLock:
        try:
            lock: threading.RLock = self._own.lock
        except AttributeError:
            lock = threading.RLock()
            with self._joining:
                self._all.add(lock)
            self._own.lock = lock
        return lock

    def acquire_all(self) -> None:
        self._own.held = held = contextlib.ExitStack()
        held.enter_context(self._joining)
        for lock in list(self._all):
            held.enter_context(lock)

    def release_all(self) -> None:
        if hasattr(self._own, "held"):
            self._own.held.close()


_open: set[Descriptor] = set()
_locks = _Locks()


def no_fork() -> threading.RLock:
    """A context in which no other thread forks: for short calls that open and close by themselves, as `os.listdir`."""
    return _locks.own()


def _close_inherited() -> None:
    """In the child. Closing its copy leaves the parent's file, and a lock on it, as they are."""
    global _locks
    _locks = _Locks()
    for descriptor in list(_open):
        descriptor.close_quietly()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _locks.acquire_all(),
        after_in_parent=lambda: _locks.release_all(),
        after_in_child=_close_inherited,
    )
