"""A checkpoint under a prefix of an object store."""

import bisect
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from zckpt.errors import UsageError
from zckpt.format.digests import Bytes
from zckpt.format.names import INDEX, MANIFEST
from zckpt.storage.base import Attempt, ReadInto, Sink, Storage
from zckpt.storage.bucket import Bucket
from zckpt.storage.remote_commit import Prefix, RemoteAttempt
from zckpt.storage.spool import Spool
from zckpt.threads import run_all, thread_count

# Fetching a gap of this size costs less than another request.
_COALESCE_BYTES = 256 << 10


class RemoteStorage(Storage):
    remote = True

    def __init__(self, bucket: Bucket, prefix: str, spool: Spool | None = None) -> None:
        self._bucket = bucket
        self._prefix = Prefix(bucket, prefix)
        self._spool = spool
        self.url = self._prefix.url

    @staticmethod
    def at(url: str, options: Mapping[str, Any]) -> "RemoteStorage":
        scheme, _, rest = url.partition("://")
        bucket, *segments = rest.split("/")
        if not bucket or {".", ".."} & set(segments):
            raise UsageError(f"{url} is not a usable URL. Write it as s3://bucket/path, without '.' or '..'.")
        return RemoteStorage(Bucket(f"{scheme.lower()}://{bucket}", options), "/".join(filter(None, segments)))

    @contextlib.contextmanager
    def spooled(self) -> Iterator["RemoteStorage"]:
        with contextlib.closing(Spool()) as spool:
            yield RemoteStorage(self._bucket, self._prefix.path, spool)

    def child(self, name: str) -> "RemoteStorage":
        return RemoteStorage(self._bucket, self._prefix.key(name))

    def children(self) -> list[str]:
        return sorted(self._bucket.listing(self._prefix.path)[0])

    def holds_checkpoint(self) -> bool:
        folders, files = self._bucket.listing(self._prefix.path)
        # Files that no attempt or deletion answers for are a checkpoint that lost its manifest.
        orphaned = any(folder == INDEX or folder.startswith("attempt-") for folder in folders)
        return MANIFEST in files or (orphaned and not self._prefix.markers())

    def read(self, key: str, limit: int) -> bytes:
        return self._bucket.get(self._prefix.key(key), limit)

    def size(self, key: str) -> int:
        return self._bucket.head(self._prefix.key(key))["size"]

    @contextlib.contextmanager
    def open(self, key: str, ranges: Sequence[tuple[int, int]]) -> Iterator[ReadInto]:
        key = self._prefix.key(key)
        starts, stops = [ranges[0][0]], [ranges[0][1]]
        for start, stop in ranges[1:]:
            if start - stops[-1] < _COALESCE_BYTES and stop - starts[-1] <= 16 << 20:
                stops[-1] = max(stop, stops[-1])
            else:
                starts.append(start)
                stops.append(stop)
        held: dict[int, memoryview] = {}

        def read_into(offset: int, buffers: Sequence[memoryview]) -> None:
            request = bisect.bisect_right(starts, offset) - 1
            if request not in held:
                held.clear()
                held[request] = self._download(key, starts[request], stops[request])
            offset -= starts[request]
            for buffer in buffers:
                buffer[:] = held[request][offset : offset + len(buffer)]
                offset += len(buffer)

        yield read_into

    def _download(self, key: str, start: int, stop: int) -> memoryview:
        if self._spool is None:
            return self._bucket.get_range(key, start, stop)
        return self._spool.through((key, start, stop), lambda: self._bucket.get_range(key, start, stop))

    def begin(self, attempt_id: str, *, overwrite: bool) -> Attempt:
        return RemoteAttempt(self._prefix, attempt_id, overwrite=overwrite)

    def join(self, ticket: str) -> Sink:
        return _RemoteSink(self._bucket, Prefix(self._bucket, self._prefix.key(self._prefix.root_of(ticket))))

    def remove(self) -> None:
        self._prefix.remove()

    def rename(self, name: str) -> None:
        """Object stores cannot rename: copy inside the store, the manifest last, and then remove."""
        target = Prefix(self._bucket, "/".join([*self._prefix.path.split("/")[:-1], name]))
        names = self._prefix.names()
        for batch in ([one for one in names if one != MANIFEST], [one for one in names if one == MANIFEST]):
            run_all(
                lambda one: self._bucket.copy(self._prefix.key(one), target.key(one)), batch, thread_count(remote=True)
            )
        self.remove()

    def sweep(self) -> None:
        for name in self.children():
            Prefix(self._bucket, self._prefix.key(name)).sweep()


class _RemoteSink(Sink):
    """A put is durable and atomic once it is answered, so there is nothing to finish."""

    def __init__(self, bucket: Bucket, root: Prefix) -> None:
        self._bucket = bucket
        self._root = root

    def write(self, key: str, pieces: Iterable[Bytes]) -> None:
        self._bucket.upload(self._root.key(key), pieces)

    def link(self, key: str, source: Storage, source_key: str) -> bool:
        if not isinstance(source, RemoteStorage) or source._bucket.__reduce__() != self._bucket.__reduce__():
            return False
        self._bucket.copy(source._prefix.key(source_key), self._root.key(key))
        return True

    def adopt(self, key: str, size: int, is_right: Callable[[Storage, str], bool]) -> bool:
        # Only verified bytes are put, and a put is atomic: an object that is there is right.
        try:
            return self._bucket.head(self._root.key(key))["size"] == size
        except FileNotFoundError:
            return False

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass
