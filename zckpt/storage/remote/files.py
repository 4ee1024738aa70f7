"""Read one version of an object by position."""

import contextlib
import functools
from collections.abc import Callable

from zckpt.storage.base import File, WrongSizeError
from zckpt.storage.remote.bucket import Bucket
from zckpt.storage.remote.spool import shared_spool

# An answer is held whole before it is copied to its place.
_REQUEST_BYTES = 8 << 20
_RETAINED_BYTES = 4 << 20


class RemoteFile(File):
    """An object. `File` describes the methods."""

    remote = True

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._meta = bucket.head(key)
        self.url = f"{bucket.url}/{key}"
        self.size = self._meta["size"]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for done in range(0, len(buffer), _REQUEST_BYTES):
            part = buffer[done : done + _REQUEST_BYTES]
            part[:] = self._download(offset + done, offset + done + len(part))

    def borrow(self, start: int, stop: int) -> contextlib.AbstractContextManager[memoryview]:
        return contextlib.nullcontext(self._download(start, stop))

    def retained(self, start: int, stop: int) -> File:
        return _Retained(self, self._download, start, stop)

    def _download(self, start: int, stop: int) -> memoryview:
        return self._bucket.get_range_of(self._key, start, stop, self._meta)


class _Retained(File):
    """A range of an object that is downloaded in fixed pieces, which stay in a spool while there is room."""

    remote = True

    def __init__(self, file: File, download: Callable[[int, int], memoryview], start: int, stop: int) -> None:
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
