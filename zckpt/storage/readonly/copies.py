"""Temporary copies of files that can only be had from their start, and that threads then read at random.

Such are a deflated member of a zip, and a file on a server that ignores ranges.
"""

import collections
import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from zckpt.storage.base import WrongSizeError
from zckpt.storage.descriptors import Descriptor, write_at
from zckpt.storage.local.files import read_fully
from zckpt.storage.remote.spool import nameless_file, spool_capacity
from zckpt.threads import thread_count

# Each takes a descriptor.
_MOST_COPIES = 128


class TemporaryCopy:
    """The first bytes of a file, in `TMPDIR`, until the last reference to this goes."""

    def __init__(self) -> None:
        self.size = 0
        try:
            self._file = Descriptor(nameless_file)
        except OSError as error:
            raise _unwritable(error) from error
        weakref.finalize(self, self._file.close_quietly)

    def append(self, data: bytes) -> None:
        """Add the next bytes. One thread at a time may do so, while others read."""
        rest = memoryview(data)
        try:
            while rest:
                written = write_at(self._file.fd, self.size, rest)
                self.size += written
                rest = rest[written:]
        except OSError as error:
            raise _unwritable(error) from error

    def read(self, start: int, stop: int) -> memoryview:
        """Raises WrongSizeError if the copy ends before `stop`."""
        require_length(self.size, stop)
        data = np.empty(stop - start, np.uint8).data
        read_fully(self._file.fd, start, data)
        return data


def _unwritable(error: OSError) -> OSError:
    """Without an error number, or a missing folder would pass for a missing file of the checkpoint."""
    return OSError(
        f"It cannot be read in ranges, and its copy in {tempfile.gettempdir()} failed ({error.strerror}). "
        "Set TMPDIR to a disk with room for it"
    )


def require_length(size: int, stop: int) -> None:
    """Raise WrongSizeError if a file of this size ends before `stop`."""
    if size < stop:
        raise WrongSizeError(f"it has {size} bytes, and should have at least {stop}")


class _HasCopy(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_HasCopy)


class RecentCopies(Generic[T]):
    """What holds a copy, for each of the files that were used last. A forked child begins with none.

    One for each thread stays, whatever its size. More stay while there is room, since a reader that goes from tensor
    to tensor comes back to every rank's pack.
    """

    def __init__(self) -> None:
        self.reset()
        _all_recent.add(self)

    def reset(self) -> None:
        """Forget all copies. No other thread may be using this."""
        self._lock = threading.Lock()
        self._room: int | None = None
        self._by_path: collections.OrderedDict[str, T] = collections.OrderedDict()

    def find(self, path: str) -> T | None:
        """What is kept for a path, if anything."""
        with self._lock:
            if path in self._by_path:
                self._by_path.move_to_end(path)
            return self._by_path.get(path)

    def get(self, path: str, make: Callable[[], T]) -> T:
        """What is kept for a path; if nothing, what `make` gives. All threads get the same."""
        found = self.find(path)
        if found is not None:
            return found
        made = make()
        with self._lock:
            kept = self._by_path.setdefault(path, made)
            while len(self._by_path) > thread_count(remote=True) and self._is_full():
                self._by_path.popitem(last=False)
            return kept

    def _is_full(self) -> bool:
        if self._room is None:
            self._room = 0
            with contextlib.suppress(OSError):
                self._room = spool_capacity() // 2  # a load has its spool on the same disk
        return len(self._by_path) > _MOST_COPIES or sum(one.nbytes for one in self._by_path.values()) > self._room


_all_recent: weakref.WeakSet[RecentCopies[Any]] = weakref.WeakSet()


def _forget_inherited() -> None:
    """In a forked child, which has closed the copies' descriptors, before it can start a thread."""
    for recent in _all_recent:
        recent.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited)
