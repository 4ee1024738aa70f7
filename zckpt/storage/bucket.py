"""Requests to an object store, through obstore, with its errors as OSError."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import obstore
from obstore import exceptions
from obstore.store import ObjectStore, from_url

from zckpt.errors import CheckpointError, UsageError
from zckpt.format.digests import Bytes
from zckpt.storage.base import WrongSizeError

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

PART_BYTES = 8 << 20
# A request may take this long, and one second more for each `_SLOWEST_RATE` bytes.
_BASE_SECONDS = 30
_SLOWEST_RATE = 128 << 10

_first_user: int | None = None


class Bucket:
    """Keys are whole paths inside the bucket."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url
        self.options = dict(options)
        #: Whether the store honours conditional puts; None until it has been probed.
        self.is_conditional: bool | None = None
        self._stores: dict[int, ObjectStore] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.url, self.options)

    def _store(self, size: int = 0) -> ObjectStore:
        """A client whose timeout suits a request of `size` bytes."""
        size = max(PART_BYTES, 1 << (size - 1).bit_length())
        if size not in self._stores:
            client = {"timeout": timedelta(seconds=_BASE_SECONDS + size // _SLOWEST_RATE)}
            client |= self._inherited() | dict(self.options.get("client_options") or {})
            options: dict[str, Any] = self.options | {"client_options": client}
            try:
                self._stores[size] = from_url(self.url, **options)
            except (exceptions.BaseError, TypeError, ValueError) as error:
                raise UsageError(f"Cannot use {self.url} with these storage_options: {_brief(error)}") from error
        return self._stores[size]

    def _inherited(self) -> dict[str, Any]:
        """Client options replace those from the environment. Plain HTTP is allowed where an endpoint asks for it."""
        settings = {**os.environ, **self.options, **(self.options.get("config") or {})}
        prefix = {"s3": "aws", "gs": "google", "az": "azure"}[self.url[:2]]
        own = {
            key.lower(): value
            for key, value in settings.items()
            if key not in os.environ or key.lower().startswith(prefix)
        }
        plain = any("endpoint" in key and str(value).startswith("http://") for key, value in own.items())
        return {"allow_http": True} if plain else {}

    @contextlib.contextmanager
    def _request(self, key: str) -> Iterator[None]:
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():
            raise CheckpointError(
                f"This process was forked after its parent used an object store, and a request to {self.url} would "
                "hang. Start it with the 'spawn' or 'forkserver' method."
            )
        try:
            yield
        except (FileNotFoundError, exceptions.NotFoundError) as error:
            if "NoSuchBucket" in str(error):
                raise OSError(errno.EIO, "The bucket does not exist", self.url) from error
            raise FileNotFoundError(errno.ENOENT, "No such object", f"{self.url}/{key}") from error
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError) as error:
            raise FileExistsError(errno.EEXIST, "The object exists or has changed", f"{self.url}/{key}") from error
        except exceptions.BaseError as error:
            if "InvalidRange" in str(error) or "416 Range" in str(error):
                raise WrongSizeError("it ends before the bytes that were asked for") from error
            raise OSError(errno.EIO, _brief(error), f"{self.url}/{key}") from error

    def head(self, key: str) -> "ObjectMeta":
        with self._request(key):
            return obstore.head(self._store(), key)

    def get(self, key: str, limit: int) -> bytes:
        with self._request(key):
            answer = obstore.get(self._store(), key)
            if (size := answer.meta["size"]) > limit:
                raise WrongSizeError(f"it has {size} bytes, and may have {limit} at most")
            if size > PART_BYTES:
                answer = obstore.get(self._store(size), key)
            return answer.bytes().to_bytes()

    def get_range(self, key: str, start: int, stop: int) -> memoryview:
        with self._request(key):
            data = memoryview(obstore.get_range(self._store(stop - start), key, start=start, end=stop))
        if len(data) != stop - start:  # a range past the end comes back short, without an error
            raise WrongSizeError(f"it has {start + len(data)} bytes, and should have at least {stop}")
        return data

    def put(self, key: str, data: bytes, mode: "PutMode" = "overwrite") -> None:
        with self._request(key):
            obstore.put(self._store(len(data)), key, data, mode=mode, use_multipart=False)

    def upload(self, key: str, pieces: Iterable[Bytes]) -> None:
        """One put for a small object, a multipart upload for a large one. The object appears whole or not at all."""
        parts = _regroup(pieces)
        first = list(itertools.islice(parts, 2))
        if len(first) < 2:
            self.put(key, b"".join(first))
            return
        failures: list[BaseException] = []

        def stream() -> Iterator[bytes]:
            try:
                while first:
                    yield first.pop(0)
                yield from parts
            except BaseException as error:
                failures.append(error)
                raise

        try:
            with self._request(key):
                obstore.put(self._store(), key, stream(), chunk_size=PART_BYTES, max_concurrency=2)
        finally:
            if failures:  # obstore would wrap what the producer raised
                raise failures[0]

    def copy(self, source: str, target: str) -> None:
        size = self.head(source)["size"]
        with self._request(source):
            obstore.copy(self._store(size), source, target)

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), 1000):
            with contextlib.suppress(FileNotFoundError), self._request(keys[start]):
                obstore.delete(self._store(), list(keys[start : start + 1000]))

    def objects(self, prefix: str) -> "list[ObjectMeta]":
        """Everything below a prefix."""
        with self._request(prefix):
            return list(obstore.list(self._store(), prefix or None).collect())

    def listing(self, prefix: str) -> tuple[list[str], list[str]]:
        """The names of the folders and of the objects directly below a prefix."""
        with self._request(prefix):
            found = obstore.list_with_delimiter(self._store(), prefix or None)
        folders, files = found["common_prefixes"], [meta["path"] for meta in found["objects"]]
        return [path.rpartition("/")[2] for path in folders], [path.rpartition("/")[2] for path in files]


def _regroup(pieces: Iterable[Bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    size = 0
    for piece in pieces:
        held.append(bytes(piece))
        size += len(piece)
        if size >= PART_BYTES:
            part, held, size = b"".join(held), [], 0
            yield part
    if held:
        yield b"".join(held)


def _brief(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:600]
