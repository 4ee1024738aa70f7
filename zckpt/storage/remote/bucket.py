"""Requests to an object store, through obstore, with its errors as OSError."""

import contextlib
import errno
import os
import secrets
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import obstore
from obstore import exceptions
from obstore.store import ObjectStore, S3Store, from_url

from zckpt.errors import CheckpointError, UsageError
from zckpt.format.digests import Bytes
from zckpt.storage.base import FileChangedError, Listing, WrongSizeError
from zckpt.storage.remote.config import store_arguments
from zckpt.storage.remote.failures import describe, is_panic, translated
from zckpt.storage.remote.feed import PART_BYTES, Feed, outside_uploads
from zckpt.storage.remote.retries import Fault, Health, Retries, retry_config
from zckpt.threads import run_all, thread_count

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

T = TypeVar("T")

# A request may take this long, and one second more for each `_SLOWEST_RATE` bytes.
_BASE_SECONDS = 30
_SLOWEST_RATE = 128 << 10
_DELETE_BATCH = 256

#: The process that sent the first request. obstore's threads live there, and a forked child has none of them.
_client_pid: int | None = None


class Stored(NamedTuple):
    """An object, as it was read."""

    data: bytes
    meta: "ObjectMeta"


class Bucket:
    """One bucket or container. Keys are whole paths inside it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url
        self.options = dict(options)
        #: Whether the store honours conditional puts; None until it has been probed.
        self.is_conditional: bool | None = None
        self._scheme = url.partition(":")[0]
        self._stores: dict[tuple[int, bool], ObjectStore] = {}
        self.health = Health(url)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.url, self.options)

    def is_same_as(self, other: "Bucket") -> bool:
        """Whether both are one bucket, reached in the same way, so that the store can copy between them."""
        return (self.url, self.options) == (other.url, other.options)

    def _store(self, size: int, is_multipart: bool) -> ObjectStore:
        """A client whose timeout suits a request of `size` bytes. There is one for each power of two."""
        kind = max(PART_BYTES, 1 << (size - 1).bit_length()), is_multipart
        with self._lock:
            if kind not in self._stores:
                try:
                    self._stores[kind] = self._new_store(*kind)
                except BaseException as error:
                    if not (isinstance(error, Exception) or is_panic(error)):
                        raise
                    raise self._unusable(describe(error, self._scheme, self.options)) from None
            return self._stores[kind]

    def _new_store(self, size: int, is_multipart: bool) -> ObjectStore:
        arguments = store_arguments(self._scheme, self.options)
        arguments["client_options"].setdefault("timeout", timedelta(seconds=_BASE_SECONDS + size // _SLOWEST_RATE))
        arguments["retry_config"] = arguments["retry_config"] or retry_config(is_patient=is_multipart)
        if self._scheme == "s3":  # from_url rejects the setting aws_endpoint_url_s3
            return S3Store(self.url.removeprefix("s3://"), **arguments)
        return from_url(self.url, **arguments)

    def _unusable(self, cause: str) -> UsageError:
        return UsageError(f"Cannot use {self.url}: {cause.rstrip('.')}. Check storage_options and the environment.")

    def _request(self, key: str, send: Callable[[ObjectStore], T], size: int = 0, feed: Feed | None = None) -> T:
        """Call `send`, which moves about `size` bytes or uploads `feed`, and again after a failure that may pass."""
        _refuse_after_fork(self.url)
        store = self._store(size, is_multipart=feed is not None)
        retries = Retries(self.health, is_patient=not self.options.get("retry_config"))
        while True:
            try:
                answer = outside_uploads(lambda: send(store))
                self.health.note_answer()
                return answer
            except (exceptions.BaseError, FileNotFoundError) as error:
                failure: Exception = translated(error, self.url, key, self.options)
                if isinstance(failure, FileNotFoundError | FileExistsError):
                    self.health.note_answer()
                if retries.wait(Fault.of_obstore(error), can_repeat=feed is None or feed.can_restart(error)):
                    continue
            except BaseException as error:
                if not is_panic(error):
                    raise
                failure = self._unusable(
                    f"the client failed ({describe(error, self._scheme, self.options)}), as it does when a key, a "
                    "token or the endpoint holds a line break or is malformed"
                )
            raise failure  # outside the handler, so that no traceback shows the original and its secrets

    def head(self, key: str) -> "ObjectMeta":
        """An object's size, version and time."""
        return self._request(key, lambda store: obstore.head(store, key))

    def get(self, key: str, limit: int) -> Stored:
        """A whole object. Raises WrongSizeError, without downloading it, if it is longer than `limit`."""
        expected = PART_BYTES

        def download_or_measure(store: ObjectStore) -> Stored | int:
            answer = obstore.get(store, key)
            meta = answer.meta
            if meta["size"] > min(expected, limit):
                return meta["size"]
            return Stored(answer.bytes().to_bytes(), meta)

        # An object that is larger than expected is asked for again, with a timeout that suits its size.
        while True:
            found = self._request(key, download_or_measure, expected)
            if isinstance(found, Stored):
                return found
            if found > limit:
                raise WrongSizeError(f"it has {found} bytes, and may have {limit} at most")
            expected = found

    def find(self, key: str, limit: int) -> Stored | None:
        """As `get`, but None for a missing object."""
        try:
            return self.get(key, limit)
        except FileNotFoundError:
            return None

    def get_range(self, key: str, start: int, stop: int) -> memoryview:
        """Some bytes of an object. Raises WrongSizeError if it ends before `stop`."""
        data = self._request(key, lambda store: obstore.get_range(store, key, start=start, end=stop), stop - start)
        if len(data) != stop - start:  # a range past the end comes back short, without an error
            raise WrongSizeError(f"it has {start + len(data)} bytes, and should have at least {stop}")
        return memoryview(data)

    def get_range_of(self, key: str, start: int, stop: int, known: "ObjectMeta") -> memoryview:
        """As `get_range`, but raises FileChangedError unless the object is still the one that `known` describes."""

        def download(store: ObjectStore) -> memoryview:
            answer = obstore.get(store, key, options={"range": (start, stop)})
            # Not by If-Match, which some stores and caches ignore.
            if (answer.meta["e_tag"], answer.meta["size"]) != (known["e_tag"], known["size"]):
                raise FileChangedError(f"{self.url}/{key}")
            return memoryview(answer.bytes())

        return self._request(key, download, stop - start)

    def put(self, key: str, data: bytes, mode: "PutMode" = "overwrite") -> None:
        """Store an object with one request."""
        self._request(key, lambda store: obstore.put(store, key, data, mode=mode, use_multipart=False), len(data))

    def put_if(self, key: str, data: bytes, expected: Stored | None) -> bool:
        """Put, if the object is still as it was read, or still absent. Returns whether it now holds `data`."""
        mode: Any = "create"
        if expected:
            mode = {name: value for name, value in expected.meta.items() if name in ("e_tag", "version") and value}
        if self.is_conditional is False:
            mode = "overwrite"
        try:
            self._put_conditionally(key, data, mode)
        except OSError as error:
            # The put may have been stored and its answer lost. A retry then collides with it.
            with contextlib.suppress(FileNotFoundError, WrongSizeError):
                if self.get(key, len(data)).data == data:
                    return True
            if not isinstance(error, FileExistsError | FileNotFoundError):
                raise
            return False
        return True

    def _put_conditionally(self, key: str, data: bytes, mode: "PutMode") -> None:
        """Put without the condition if the store answers 501 to it, or the client was told that it takes none."""
        try:
            self.put(key, data, mode)
            return
        except NotImplementedError:
            pass
        except OSError as error:
            if error.errno != errno.ENOSYS or mode == "overwrite":
                raise
        self.put(key, data)
        self._give_up_conditions()

    def probe(self, key: str) -> None:
        """Learn, once, whether conditional puts are honoured, by creating a small object that exists."""
        if self.is_conditional is not None:
            return
        found = self.find(key, 1024)
        if found is None:
            return
        try:
            self._put_conditionally(key, found.data, "create")
        except FileExistsError:
            self.is_conditional = True
        else:
            self._give_up_conditions()

    def _give_up_conditions(self) -> None:
        if self.is_conditional is False:
            return
        self.is_conditional = False
        warnings.warn(
            f"The store at {self.url} ignores conditional puts, or refuses them. If two jobs save to one path at once, "
            "both may succeed and the later one stands. Give each job its own path.",
            RuntimeWarning,
            stacklevel=1,
        )

    def upload(self, key: str, pieces: Iterable[Bytes]) -> None:
        """One put for a small object, a multipart upload for a large one. The object appears whole or not at all."""
        feed = Feed(pieces)
        small = feed.whole_if_small()
        if small is not None:
            self.put(key, small)
            return
        label: dict[str, str] = {}

        def send(store: ObjectStore) -> None:
            feed.restart()
            label["zckptupload"] = secrets.token_hex(16)  # a new one for each pass, whose bytes may differ
            obstore.put(store, key, feed, attributes=label, chunk_size=PART_BYTES, max_concurrency=2)

        try:
            self._request(key, send, feed=feed)
        except Exception as error:
            if feed.failure:  # obstore would wrap what the producer raised
                raise feed.failure from feed.failure.__cause__
            # Completing an upload twice fails, so a lost answer looks like a failure.
            if not (isinstance(error, OSError) and self._has_label(key, label)):
                raise

    def _has_label(self, key: str, label: dict[str, str]) -> bool:
        """Whether the object is there, and comes from the upload that had this label."""
        with contextlib.suppress(OSError):
            found = self._request(key, lambda store: obstore.get(store, key, options={"head": True}).attributes)
            return label.items() <= found.items()
        return False

    def copy(self, source: str, target: str, size: int) -> None:
        """Have the store copy an object of `size` bytes."""
        self._request(source, lambda store: obstore.copy(store, source, target), size)

    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects, whether they exist or not."""

        def delete_batch(batch: Sequence[str]) -> None:
            try:
                self._request(batch[0], lambda store: obstore.delete(store, list(batch)))
            except FileNotFoundError:  # Google and Azure object to a missing key, and obstore stops there
                if len(batch) > 1:
                    for key in batch:
                        delete_batch([key])

        batches = [keys[at : at + _DELETE_BATCH] for at in range(0, len(keys), _DELETE_BATCH)]
        run_all(delete_batch, batches, thread_count(remote=True))

    def objects(self, prefix: str) -> "dict[str, ObjectMeta]":
        """Everything below a prefix, named from it."""
        found = self._request(prefix, lambda store: obstore.list(store, prefix or None).collect())
        named = {_name_below(prefix, meta["path"]): meta for meta in found}
        named.pop("", None)
        return named

    def listing(self, prefix: str) -> Listing:
        """The names of the folders and of the objects directly below a prefix."""
        found = self._request(prefix, lambda store: obstore.list_with_delimiter(store, prefix or None))
        folders = [_name_below(prefix, path) for path in found["common_prefixes"]]
        files = [_name_below(prefix, meta["path"]) for meta in found["objects"]]
        return Listing([name for name in folders if name], [name for name in files if name])


def _name_below(prefix: str, path: str) -> str:
    """A path, seen from a prefix. Empty for the object that a web console makes to stand for the folder itself."""
    return path[len(prefix) :].strip("/")


def _refuse_after_fork(url: str) -> None:
    global _client_pid
    _client_pid = _client_pid or os.getpid()
    if _client_pid != os.getpid():
        raise CheckpointError(
            f"This process was forked after its parent used an object store, and a request to {url} would "
            "hang. Start it with the 'spawn' or 'forkserver' method."
        )
