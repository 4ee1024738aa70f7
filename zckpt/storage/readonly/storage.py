"""A `Storage` over files that can only be read."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from zckpt.errors import UsageError
from zckpt.format.names import MANIFEST, part_key
from zckpt.storage.base import Attempt, File, Listing, ReadInto, Sink, Storage, WrongSizeError, looks_like_a_manifest
from zckpt.storage.remote.files import range_reader
from zckpt.storage.remote.spool import Spool

# A manifest shows what it is within these bytes, and none is shorter.
_MANIFEST_HEAD_BYTES = 128


class Tree(ABC):
    """All files of a web server or of a zip, by their paths from its top. Failures are OSError, as in `Storage`."""

    #: Of the top. It holds no credentials.
    url: str
    remote: bool

    def join(self, path: str, name: str) -> str:
        """The path of a name, or of several with slashes between them, inside a folder."""
        return f"{path}/{name}".removeprefix("/")

    @abstractmethod
    def listing(self, path: str) -> Listing:
        """The names directly inside a folder, sorted; none if they cannot be known."""

    @abstractmethod
    def file(self, path: str) -> File:
        """One version of a file."""

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes:
        """A whole file. Raises WrongSizeError if it is longer than `limit`."""

    @abstractmethod
    def read_range(self, path: str, start: int, stop: int) -> memoryview:
        """Some bytes of a file. Raises WrongSizeError if it ends before `stop`."""


class ReadOnlyStorage(Storage):
    """A folder in a tree. `Storage` describes the methods; those that would change something raise UsageError."""

    def __init__(self, tree: Tree, path: str, spool: Spool | None = None) -> None:
        self._tree = tree
        self._path = path
        self._spool = spool
        self.url = f"{tree.url}/{path}".removesuffix("/")
        self.remote = tree.remote

    def child(self, name: str) -> "ReadOnlyStorage":
        return ReadOnlyStorage(self._tree, self._tree.join(self._path, name))

    def parent(self) -> "ReadOnlyStorage":
        return ReadOnlyStorage(self._tree, self._path.rpartition("/")[0])

    def listing(self) -> Listing:
        return self._tree.listing(self._path)

    def children(self) -> list[str]:
        return self.listing().folders

    def as_file(self) -> File:
        return self._tree.file(self._path)

    def holds_checkpoint(self) -> bool:
        """A server gives no listing, so this asks for the manifest, and for the first index part, by name."""
        with contextlib.suppress(FileNotFoundError, WrongSizeError):
            head = self._download(MANIFEST, 0, _MANIFEST_HEAD_BYTES)
            if looks_like_a_manifest(bytes(head)):
                return True
        with contextlib.suppress(FileNotFoundError):
            return self.size(part_key(0)) > 0
        return False

    @contextlib.contextmanager
    def spooled(self) -> Iterator["ReadOnlyStorage"]:
        if not self.remote:
            yield self
            return
        with contextlib.closing(Spool()) as spool:
            yield ReadOnlyStorage(self._tree, self._path, spool)

    def read(self, key: str, limit: int) -> bytes:
        return self._tree.read(self._tree.join(self._path, key), limit)

    def size(self, key: str) -> int:
        return self.child(key).as_file().size

    def open(self, key: str, ranges: Sequence[tuple[int, int]]) -> contextlib.AbstractContextManager[ReadInto]:
        return contextlib.nullcontext(range_reader(functools.partial(self._download, key), ranges))

    def _download(self, key: str, start: int, stop: int) -> memoryview:
        download = functools.partial(self._tree.read_range, self._tree.join(self._path, key), start, stop)
        if self._spool is None:
            return download()
        return self._spool.get((key, start, stop), download)

    def put(self, key: str, data: bytes) -> None:
        raise read_only_error(self.url)

    def begin(self, attempt_id: str, *, overwrite: bool) -> Attempt:
        raise read_only_error(self.url)

    def join(self, ticket: str) -> Sink:
        raise read_only_error(self.url)

    def remove(self) -> None:
        raise read_only_error(self.url)

    def rename(self, name: str) -> None:
        raise read_only_error(self.url)

    def sweep(self) -> None:
        raise read_only_error(self.url)

    def unfinished(self) -> list[str]:
        return []


def read_only_error(place: str) -> UsageError:
    """For a place that was to be written, or to serve as a run's directory."""
    return UsageError(
        f"{place} is read-only: load, open, verify and copy read one checkpoint from there, but nothing is written "
        "there, and no run is kept or listed. Use a folder or an object store, and publish the finished checkpoint."
    )
