"""Read an object, or any other file that is fetched in ranges, by position."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from zckpt.storage.base import File, ReadInto, WrongSizeError
from zckpt.storage.remote.spool import shared_spool

#: Fetches the bytes of one file from a start to a stop.
Download: TypeAlias = Callable[[int, int], memoryview]

# Fetching a gap of this size costs less than another request.
_COALESCE_BYTES = 256 << 10
_SHARED_REQUEST_BYTES = 16 << 20
# An answer is held whole before it is copied to its place.
_REQUEST_BYTES = 8 << 20
_RETAINED_BYTES = 4 << 20


def range_reader(download: Download, ranges: Sequence[tuple[int, int]]) -> ReadInto:
    """What `Storage.open` gives for these ranges. It holds one answer at a time."""
    requests = _coalesced(ranges)
    starts = [start for start, _ in requests]
    latest = functools.lru_cache(maxsize=1)(download)

    def read_into(offset: int, buffer: memoryview) -> None:
        if not buffer:
            return
        end = offset + len(buffer)
        start, stop = requests[bisect.bisect_right(starts, offset) - 1]
        if offset < start or stop < end:  # outside the ranges that were announced
            start, stop = offset, end
        buffer[:] = latest(start, stop)[offset - start : end - start]

    return read_into


def _coalesced(ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The requests for some ascending ranges: those that overlap or lie close together share one."""
    requests = list(ranges[:1])
    for start, stop in ranges[1:]:
        first, end = requests[-1]
        if start < end or (start - end < _COALESCE_BYTES and stop - first <= _SHARED_REQUEST_BYTES):
            requests[-1] = first, max(stop, end)
        else:
            requests.append((start, stop))
    return requests


class RemoteFile(File):
    """One version of a file, for which `download` vouches. `File` describes the methods."""

    remote = True

    def __init__(self, url: str, size: int, tag: str | None, download: Download) -> None:
        self.url = url
        self.size = size
        self.tag = tag
        self._download = download

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for done in range(0, len(buffer), _REQUEST_BYTES):
            part = buffer[done : done + _REQUEST_BYTES]
            part[:] = self._download(offset + done, offset + done + len(part))

    def borrow(self, start: int, stop: int) -> contextlib.AbstractContextManager[memoryview]:
        return contextlib.nullcontext(self._download(start, stop))

    def retained(self, start: int, stop: int) -> File:
        return _Retained(self, self._download, start, stop)


class _Retained(File):
    """A range of an object that is downloaded in fixed pieces, which stay in a spool while there is room."""

    remote = True

    def __init__(self, file: File, download: Download, start: int, stop: int) -> None:
        self.url = file.url
        self.size = file.size
        self._download = download
        self._start = start
        self._stop = stop
        self._spool = shared_spool()
        # Stands for this object in the spool's keys, which would otherwise keep it alive.
        self._token = object()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            skipped = (offset - self._start) % _RETAINED_BYTES
            first = offset - skipped
            download = functools.partial(self._download, first, min(first + _RETAINED_BYTES, self._stop))
            found = self._spool.get((self._token, first), download)[skipped : skipped + len(buffer)]
            if not found:
                raise WrongSizeError(f"its range ends after {self._stop} bytes")
            buffer[: len(found)] = found
            offset += len(found)
            buffer = buffer[len(found) :]

    def borrow(self, start: int, stop: int) -> contextlib.AbstractContextManager[memoryview]:
        copy = memoryview(bytearray(stop - start))
        self.read_into(start, copy)
        return contextlib.nullcontext(copy)
