"""A checkpoint under a prefix of an object store."""

import contextlib
import errno
import functools
import itertools
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from zckpt.errors import UsageError
from zckpt.format.digests import Bytes
from zckpt.format.names import MANIFEST
from zckpt.storage.base import Attempt, File, Listing, ReadInto, Repeatable, Sink, Storage
from zckpt.storage.remote.bucket import Bucket
from zckpt.storage.remote.commit import RemoteAttempt
from zckpt.storage.remote.feed import PART_BYTES
from zckpt.storage.remote.files import RemoteFile, range_reader
from zckpt.storage.remote.roots import CONTROL_FOLDER, Prefix
from zckpt.storage.remote.spool import Spool
from zckpt.threads import run_all, thread_count

log = logging.getLogger("zckpt")

# The most that S3 copies in one request.
_COPY_BYTES = 5 << 30
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_SIGNATURE = re.compile(r"[?&](sig|x-amz-\w+|x-goog-\w+)=", re.IGNORECASE)
# Control characters and lone surrogates.
_UNSENDABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class RemoteStorage(Storage):
    """A prefix in a bucket. `Storage` describes the methods."""

    remote = True

    def __init__(self, bucket: Bucket, prefix: str, spool: Spool | None = None) -> None:
        self._bucket = bucket
        self._prefix = Prefix(bucket, prefix)
        self._spool = spool
        self.url = self._prefix.url

    @staticmethod
    def at(url: str, options: Mapping[str, Any]) -> "RemoteStorage":
        """The storage for a URL. Raises UsageError if that is unusable; no request is sent."""
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        bucket, *segments = rest.split("/")
        names = bucket.split("@", 1) if scheme == "az" else [bucket]  # Azure has container@account
        if not all(map(_BUCKET.fullmatch, names)) or _SIGNATURE.search(rest):
            # Without the URL, which may hold a secret.
            raise UsageError(
                f"The {scheme}:// URL names no bucket, or holds credentials. Write it as {scheme}://bucket/path, and "
                "give keys in storage_options or the environment."
            )
        if {".", ".."} & set(segments) or _UNSENDABLE.search(rest):
            raise UsageError(f"{url!r} is not a usable URL. Write it without '.', '..' and control characters.")
        if not isinstance(options, Mapping):
            raise UsageError(f"storage_options is a {type(options).__name__}. Pass a dict.")
        return RemoteStorage(Bucket(f"{scheme}://{bucket}", options), "/".join(filter(None, segments)))

    @contextlib.contextmanager
    def spooled(self) -> Iterator["RemoteStorage"]:
        with contextlib.closing(Spool()) as spool:
            yield RemoteStorage(self._bucket, self._prefix.path, spool)

    def child(self, name: str) -> "RemoteStorage":
        return RemoteStorage(self._bucket, self._prefix.key(name))

    def parent(self) -> "RemoteStorage":
        return RemoteStorage(self._bucket, self._prefix.path.rpartition("/")[0])

    def listing(self) -> Listing:
        folders, files = self._bucket.listing(self._prefix.path)
        return Listing(sorted(folders), sorted(files))

    def as_file(self) -> File:
        if not self._prefix.path:
            raise FileNotFoundError(errno.ENOENT, "A bucket is no object", self.url)
        known = self._bucket.head(self._prefix.path)
        download = functools.partial(self._bucket.get_range_of, self._prefix.path, known=known)
        return RemoteFile(self.url, known["size"], known["e_tag"], download)

    def children(self) -> list[str]:
        return self.listing().folders

    def holds_checkpoint(self) -> bool:
        return self._prefix.holds_checkpoint()

    def is_occupied(self) -> bool:
        folders, files = self._bucket.listing(self._prefix.path)
        return bool(folders or files) and CONTROL_FOLDER not in folders

    def read(self, key: str, limit: int) -> bytes:
        return self._bucket.get(self._prefix.key(key), limit).data

    def size(self, key: str) -> int:
        return self._bucket.head(self._prefix.key(key))["size"]

    def open(self, key: str, ranges: Sequence[tuple[int, int]]) -> contextlib.AbstractContextManager[ReadInto]:
        return contextlib.nullcontext(range_reader(functools.partial(self._download, self._prefix.key(key)), ranges))

    def _download(self, key: str, start: int, stop: int) -> memoryview:
        if self._spool is None:
            return self._bucket.get_range(key, start, stop)
        return self._spool.get((key, start, stop), lambda: self._bucket.get_range(key, start, stop))

    def put(self, key: str, data: bytes) -> None:
        self._bucket.put(self._prefix.key(key), data)

    def begin(self, attempt_id: str, *, overwrite: bool) -> Attempt:
        return RemoteAttempt(self._prefix, attempt_id, overwrite=overwrite)

    def join(self, ticket: str) -> Sink:
        holder, _, root = ticket.partition(" ")
        marker = self._prefix.marker(root)
        if marker is None or not marker.is_held_by(holder):
            raise FileNotFoundError(errno.ENOENT, "No such attempt", self.url)
        return _RemoteSink(RemoteStorage(self._bucket, self._prefix.key(root)))

    def remove(self) -> None:
        self._prefix.remove()

    def rename(self, name: str) -> None:
        """Object stores cannot rename: copy inside the store, the manifest last, and then remove."""
        target = Prefix(self._bucket, "/".join([*self._prefix.path.split("/")[:-1], name]))
        if any(self._bucket.listing(target.path)):
            raise FileExistsError(errno.EEXIST, "The path is taken", target.url)
        sizes = self._prefix.contents().sizes

        def copy(one: str) -> None:
            self._bucket.copy(self._prefix.key(one), target.key(one), sizes[one])

        run_all(copy, [one for one in sizes if one != MANIFEST], thread_count(remote=True))
        if MANIFEST in sizes:
            copy(MANIFEST)
        self.remove()

    def sweep(self) -> None:
        def sweep_child(name: str) -> None:
            try:
                Prefix(self._bucket, self._prefix.key(name)).sweep()
            except OSError as error:  # keys that may only read can still restore
                log.warning("Could not clean up under %s/%s: %s", self.url, name, error)

        run_all(sweep_child, self.children(), thread_count(remote=True))

    def unfinished(self) -> list[str]:
        def is_unfinished(name: str) -> bool:
            return CONTROL_FOLDER in self.child(name).children() and not self.child(name).holds_checkpoint()

        names = self.children()
        return list(itertools.compress(names, run_all(is_unfinished, names, thread_count(remote=True))))


class _RemoteSink(Sink):
    """A put is durable and atomic once it is answered, so there is nothing to finish."""

    def __init__(self, root: RemoteStorage) -> None:
        self._root = root
        self._bucket = root._bucket
        self._prefix = root._prefix
        #: The size of each object that an interrupted run left; listed at the first need.
        self._left_over: dict[str, int] | None = None
        #: The keys of copies that failed without a clear refusal. The store may still carry those out.
        self._in_doubt: set[str] = set()
        self._lock = threading.Lock()

    def write(self, key: str, pieces: Iterable[Bytes]) -> None:
        if key in self._in_doubt:
            raise OSError(
                errno.EIO,
                "The store may still copy the base's object here, and that is damaged or cannot be read. Save again, "
                "without that base",
                f"{self._root.url}/{key}",
            )
        self._bucket.upload(self._prefix.key(key), pieces)

    def link(self, key: str, source: Storage, source_key: str) -> bool:
        if not isinstance(source, RemoteStorage) or not self._bucket.is_same_as(source._bucket):
            return False
        if self._in_doubt:
            return False  # other copies would take as long to fail
        size = source.size(source_key)
        if size > _COPY_BYTES:
            return False
        origin = source._prefix.key(source_key)
        try:
            self._bucket.copy(origin, self._prefix.key(key), size)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            # A gateway gives up on a long copy, which lands later. So the key must never get any other bytes.
            self._in_doubt.add(key)
            self._relay(origin, key, size)
        return True

    def _relay(self, origin: str, key: str, size: int) -> None:
        """Copy an object through this process."""

        def pieces() -> Iterator[memoryview]:
            for start in range(0, size, PART_BYTES):
                yield self._bucket.get_range(origin, start, min(start + PART_BYTES, size))

        self._bucket.upload(self._prefix.key(key), Repeatable(pieces))

    def reuse(self, key: str, source: Storage, source_key: str, is_right: Callable[[Storage, str], bool]) -> bool:
        return self.link(key, source, source_key) and is_right(self._root, key)

    def adopt(self, key: str, size: int, is_right: Callable[[Storage, str], bool]) -> bool:
        with self._lock:
            if self._left_over is None:
                self._left_over = {name: meta["size"] for name, meta in self._bucket.objects(self._prefix.path).items()}
        return self._left_over.get(key) == size and is_right(self._root, key)

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass
