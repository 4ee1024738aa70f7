"""Read one version of an object by position."""

import contextlib

from zckpt.storage.base import File
from zckpt.storage.remote.bucket import Bucket

# An answer is held whole before it is copied to its place.
_REQUEST_BYTES = 8 << 20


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

    def borrow(self, start: int, stop: int, wanted: int) -> contextlib.AbstractContextManager[memoryview]:
        return contextlib.nullcontext(self._download(start, stop))

    def _download(self, start: int, stop: int) -> memoryview:
        return self._bucket.get_range_of(self._key, start, stop, self._meta)
