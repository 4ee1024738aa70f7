"""Requests to an object store, through obstore, with its errors as OSError."""

import contextlib
import errno
import os
import re
import secrets
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import obstore
from obstore import exceptions
from obstore.store import ObjectStore, S3Store, from_url

from zckpt.errors import CheckpointError, UsageError
from zckpt.format.digests import Bytes
from zckpt.storage.base import WrongSizeError
from zckpt.storage.remote.config import describe, store_arguments
from zckpt.threads import run_all, thread_count

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

T = TypeVar("T")

PART_BYTES = 8 << 20
# A request may take this long, and one second more for each `_SLOWEST_RATE` bytes.
_BASE_SECONDS = 30
_SLOWEST_RATE = 128 << 10
# obstore retries 5xx answers, but not a body that breaks off, nor a conditional put whose connection is reset; and
# MinIO resets the one on which it has refused a put. Every request here can be repeated.
_TRANSIENT = re.compile(
    r"response body|ConditionalRequestConflict|Connection reset|Broken pipe|in [\d.]+.?s - HTTP error: error sending"
)
_PAUSES = (0.02, 0.2, 1.0, 4.0)

_first_user: int | None = None
_thread = threading.local()


class Stored(NamedTuple):
    data: bytes
    meta: "ObjectMeta"


class Bucket:
    """Keys are whole paths inside the bucket."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url
        self.options = dict(options)
        #: Whether the store honours conditional puts; None until it has been probed.
        self.is_conditional: bool | None = None
        self._scheme = url.partition(":")[0]
        self._stores: dict[int, ObjectStore] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.url, self.options)

    def _store(self, size: int) -> ObjectStore:
        """A client whose timeout suits a request of `size` bytes."""
        size = max(PART_BYTES, 1 << (size - 1).bit_length())
        with self._lock:
            if size not in self._stores:
                try:
                    arguments = store_arguments(self._scheme, self.options)
                    timeout = timedelta(seconds=_BASE_SECONDS + size // _SLOWEST_RATE)
                    arguments["client_options"].setdefault("timeout", timeout)
                    if self._scheme == "s3":  # from_url rejects the setting aws_endpoint_url_s3
                        self._stores[size] = S3Store(self.url.removeprefix("s3://"), **arguments)
                    else:
                        self._stores[size] = from_url(self.url, **arguments)
                except BaseException as error:
                    if not (isinstance(error, Exception) or _is_panic(error)):
                        raise
                    raise self._unusable(describe(error, self._scheme, self.options)) from None
            return self._stores[size]

    def _unusable(self, cause: str) -> UsageError:
        return UsageError(f"Cannot use {self.url}: {cause.rstrip('.')}. Check storage_options and the environment.")

    def _request(
        self, key: str, send: Callable[[ObjectStore], T], size: int = 0, may_repeat: Callable[[], bool] = lambda: True
    ) -> T:
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():
            raise CheckpointError(
                f"This process was forked after its parent used an object store, and a request to {self.url} would "
                "hang. Start it with the 'spawn' or 'forkserver' method."
            )
        store, pauses = self._store(size), list(_PAUSES)
        while True:
            try:
                return _apart(send, store) if getattr(_thread, "is_uploading", False) else send(store)
            except (exceptions.BaseError, FileNotFoundError) as error:
                failure: Exception = self._translated(error, key)
                if pauses and _TRANSIENT.search(str(error)) and may_repeat():
                    time.sleep(pauses.pop(0))
                    continue
            except BaseException as error:
                if not _is_panic(error):
                    raise
                failure = self._unusable(
                    f"the client failed ({describe(error, self._scheme, self.options)}), as it does when a key, a "
                    "token or the endpoint holds a line break or is malformed"
                )
            raise failure  # outside the handler, so that no traceback shows the original and its secrets

    def _translated(self, error: Exception, key: str) -> OSError:
        text, url = str(error), f"{self.url}/{key}"
        if re.search("<Code>(NoSuchBucket|ContainerNotFound)<", text):
            return OSError(errno.EIO, "The bucket does not exist", self.url)
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such object", url)
        if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
            return FileExistsError(errno.EEXIST, "The object exists or has changed", url)
        if re.search("status code: 416|<Code>InvalidRange<", text):
            return WrongSizeError("it ends before the bytes that were asked for")
        code = errno.EACCES if re.search("status code: 40[13]", text) else errno.EIO
        return OSError(code, describe(error, self._scheme, self.options), url)

    def head(self, key: str) -> "ObjectMeta":
        return self._request(key, lambda store: obstore.head(store, key))

    def get(self, key: str, limit: int) -> Stored:
        def send(store: ObjectStore, most: int) -> Stored | int:
            answer = obstore.get(store, key)
            meta = answer.meta
            return meta["size"] if meta["size"] > min(most, limit) else Stored(answer.bytes().to_bytes(), meta)

        size = PART_BYTES
        while isinstance(found := self._request(key, lambda store: send(store, size), size), int):
            if (size := found) > limit:
                raise WrongSizeError(f"it has {size} bytes, and may have {limit} at most")
        return found

    def find(self, key: str, limit: int) -> Stored | None:
        try:
            return self.get(key, limit)
        except FileNotFoundError:
            return None

    def get_range(self, key: str, start: int, stop: int) -> memoryview:
        data = self._request(key, lambda store: obstore.get_range(store, key, start=start, end=stop), stop - start)
        if len(data) != stop - start:  # a range past the end comes back short, without an error
            raise WrongSizeError(f"it has {start + len(data)} bytes, and should have at least {stop}")
        return memoryview(data)

    def put(self, key: str, data: bytes, mode: "PutMode" = "overwrite") -> None:
        self._request(key, lambda store: obstore.put(store, key, data, mode=mode, use_multipart=False), len(data))

    def put_if(self, key: str, data: bytes, expected: Stored | None) -> bool:
        """Put, if the object is still as it was read, or still absent. Returns whether it now holds `data`."""
        mode: Any = "create"
        if expected:
            mode = {name: value for name, value in expected.meta.items() if name in ("e_tag", "version") and value}
        try:
            self.put(key, data, "overwrite" if self.is_conditional is False else mode)
        except NotImplementedError:  # the client was told that this store has no conditional puts
            self._give_up_conditions()
            self.put(key, data)
        except OSError as error:
            # The put may have been stored and its answer lost. A retry then collides with it.
            with contextlib.suppress(FileNotFoundError, WrongSizeError):
                if self.get(key, len(data)).data == data:
                    return True
            if not isinstance(error, FileExistsError | FileNotFoundError):
                raise
            return False
        return True

    def probe(self, key: str) -> None:
        """Learn, once, whether conditional puts are honoured, by creating a small object that exists."""
        if self.is_conditional is None and (found := self.find(key, 1024)):
            try:
                self.put(key, found.data, "create")
            except FileExistsError:
                self.is_conditional = True
            else:
                self._give_up_conditions()

    def _give_up_conditions(self) -> None:
        self.is_conditional = False
        warnings.warn(
            f"The store at {self.url} ignores conditional puts. If two jobs save to one path at once, both may "
            "succeed and the later one stands. Give each job its own path.",
            RuntimeWarning,
            stacklevel=1,
        )

    def upload(self, key: str, pieces: Iterable[Bytes]) -> None:
        """One put for a small object, a multipart upload for a large one. The object appears whole or not at all."""
        feed = _Feed(pieces)
        if (small := feed.if_small()) is not None:
            self.put(key, small)
            return
        label = {"zckptupload": secrets.token_hex(16)}

        def send(store: ObjectStore) -> None:
            obstore.put(store, key, feed, attributes=label, chunk_size=PART_BYTES, max_concurrency=2)

        try:
            self._request(key, send, may_repeat=lambda: not feed.is_started)
        except Exception as error:
            if feed.failure:  # obstore would wrap what the producer raised
                raise feed.failure from feed.failure.__cause__
            # Completing an upload twice fails, so a lost answer looks like a failure.
            if not (isinstance(error, OSError) and self._bears(key, label)):
                raise

    def _bears(self, key: str, label: dict[str, str]) -> bool:
        with contextlib.suppress(OSError):
            found = self._request(key, lambda store: obstore.get(store, key, options={"head": True}).attributes)
            return label.items() <= found.items()
        return False

    def copy(self, source: str, target: str, size: int) -> None:
        self._request(source, lambda store: obstore.copy(store, source, target), size)

    def delete(self, keys: Sequence[str]) -> None:
        def delete_batch(batch: Sequence[str]) -> None:
            try:
                self._request(batch[0], lambda store: obstore.delete(store, list(batch)))
            except FileNotFoundError:  # Google and Azure object to a missing key, and obstore stops there
                for key in batch if len(batch) > 1 else ():
                    delete_batch([key])

        run_all(delete_batch, [keys[at : at + 256] for at in range(0, len(keys), 256)], thread_count(remote=True))

    def objects(self, prefix: str) -> "dict[str, ObjectMeta]":
        """Everything below a prefix, named from it."""
        found = self._request(prefix, lambda store: obstore.list(store, prefix or None).collect())
        return {name: meta for meta in found if (name := _below(prefix, meta["path"]))}

    def listing(self, prefix: str) -> tuple[list[str], list[str]]:
        """The names of the folders and of the objects directly below a prefix."""
        found = self._request(prefix, lambda store: obstore.list_with_delimiter(store, prefix or None))
        folders = [name for path in found["common_prefixes"] if (name := _below(prefix, path))]
        return folders, [name for meta in found["objects"] if (name := _below(prefix, meta["path"]))]


def _below(prefix: str, path: str) -> str:
    """Empty for the object that a web console makes to stand for the folder itself."""
    return path[len(prefix) :].strip("/")


def _is_panic(error: BaseException) -> bool:
    """A Rust panic is no Exception, so it would pass by the code that tells the other ranks."""
    return type(error).__name__ == "PanicException"


class _Feed(Iterator[bytes]):
    """Copies of the pieces, none longer than a part, for obstore to draw on."""

    def __init__(self, pieces: Iterable[Bytes]) -> None:
        views = (memoryview(piece) for piece in pieces)
        self._rest = (bytes(view[at : at + PART_BYTES]) for view in views for at in range(0, len(view), PART_BYTES))
        self._ahead: deque[bytes] = deque()
        self.is_started = False
        self.failure: BaseException | None = None

    def if_small(self) -> bytes | None:
        size = 0
        for piece in self._rest:
            self._ahead.append(piece)
            if (size := size + len(piece)) > PART_BYTES:
                return None
        data = b"".join(self._ahead)
        self._ahead.clear()
        return data

    def __next__(self) -> bytes:
        self.is_started = _thread.is_uploading = True
        try:
            piece = self._ahead.popleft() if self._ahead else next(self._rest, None)
        except BaseException as error:
            self.failure = error
            raise
        finally:
            _thread.is_uploading = False
        if piece is None:
            raise StopIteration
        return piece


def _apart(send: Callable[[ObjectStore], T], store: ObjectStore) -> T:
    """Send from another thread. obstore panics if the one that feeds an upload makes a request, as a copy does."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(send(store))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="zckpt-io").start()
    return outcome.result()
