"""A bounded local copy of downloads, so that the two passes of a verified load fetch each byte once."""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from zckpt.errors import UsageError
from zckpt.storage.descriptors import Descriptor, read_at, write_at
from zckpt.threads import local_ranks


class _Place(NamedTuple):
    offset: int
    length: int


class Spool:
    """Downloads, end to end in a temporary file. Threads may share it.

    What does not fit, or cannot be written, is downloaded again. The reader checks digests, or the object's
    version, either way.
    """

    def __init__(self) -> None:
        self._file: Descriptor | None = None
        self._capacity = 0
        self._used = 0
        self._places: dict[Hashable, _Place] = {}
        self._lock = threading.Lock()
        with contextlib.suppress(OSError):
            self._capacity = spool_capacity()
            self._file = Descriptor(nameless_file)
            weakref.finalize(self, self._file.close_quietly)

    def get(self, key: Hashable, download: Callable[[], memoryview]) -> memoryview:
        """The bytes that are kept under a key; if there are none, those that `download` gives."""
        if self._file is None:
            return download()
        place = self._places.get(key)
        if place is not None:
            with contextlib.suppress(OSError):
                kept = np.empty(place.length, np.uint8).data
                if read_at(self._file.fd, place.offset, kept) == place.length:
                    return kept
        data = download()
        place = self._reserve(len(data))
        with contextlib.suppress(OSError):
            if place is not None and write_at(self._file.fd, place.offset, data) == place.length:
                self._places[key] = place
        return data

    def _reserve(self, length: int) -> _Place | None:
        with self._lock:
            if self._used + length > self._capacity:
                return None
            place = _Place(self._used, length)
            self._used += length
            return place

    def close(self) -> None:
        """Give the file's space back."""
        if self._file is not None:
            self._file.close_quietly()


_shared: weakref.WeakSet[Spool] = weakref.WeakSet()
_sharing = threading.Lock()


def shared_spool() -> Spool:
    """The one spool, and so the one bound, of all that hold it now. It is closed when the last has let go."""
    with _sharing:
        spool = next(iter(_shared), None) or Spool()
        _shared.add(spool)
        return spool


def spool_capacity() -> int:
    """`ZCKPT_SPOOL_BYTES`, or this rank's share of half the free space."""
    setting = os.environ.get("ZCKPT_SPOOL_BYTES")
    if not setting:
        return shutil.disk_usage(tempfile.gettempdir()).free // (2 * local_ranks())
    if not setting.isdecimal():
        raise UsageError(f"ZCKPT_SPOOL_BYTES is {setting!r}. Set it to a number of bytes, or unset it.")
    return int(setting)


def nameless_file() -> int:
    """A file of which a killed process leaves nothing."""
    with tempfile.TemporaryFile(prefix="zckpt-spool-", buffering=0) as file:
        return os.dup(file.fileno())
