"""The bytes of an upload, handed to obstore as it asks for them."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from zckpt.format.digests import Bytes

T = TypeVar("T")

#: The size of the parts of a multipart upload, and the most that is sent with one put.
PART_BYTES = 8 << 20

_thread = threading.local()


class Feed(Iterator[bytes]):
    """Copies of the pieces, none longer than a part. The pieces' own memory is reused as soon as the next is taken."""

    def __init__(self, pieces: Iterable[Bytes]) -> None:
        self._pieces = pieces
        self._rest = _copies(pieces)
        self._read_ahead: deque[bytes] = deque()
        #: Whether obstore has taken any bytes.
        self._is_started = False
        #: What the producer of the pieces raised.
        self.failure: BaseException | None = None

    def whole_if_small(self) -> bytes | None:
        """All the bytes, if they fit in one part. Otherwise None, and iterating still gives them all."""
        size = 0
        for piece in self._rest:
            self._read_ahead.append(piece)
            size += len(piece)
            if size > PART_BYTES:
                return None
        data = b"".join(self._read_ahead)
        self._read_ahead.clear()
        return data

    def can_restart(self, error: Exception) -> bool:
        """Whether the upload may begin again after this error.

        Once bytes have gone, that needs pieces that can be made again, and the store's word that it dropped the
        request. After a lost answer the first pass might still land, and its bytes may differ from the second's.
        """
        if not self._is_started:
            return True
        return "<Code>RequestTimeout<" in str(error) and not isinstance(self._pieces, Iterator)

    def restart(self) -> None:
        """Go back to the first byte."""
        if self._is_started:
            self._rest.close()
            self._rest = _copies(self._pieces)
            self._read_ahead.clear()
            self._is_started = False

    def __next__(self) -> bytes:
        self._is_started = True
        if self._read_ahead:
            return self._read_ahead.popleft()
        _thread.is_feeding = True
        try:
            piece = next(self._rest, None)
        except BaseException as error:
            self.failure = error
            raise
        finally:
            _thread.is_feeding = False
        if piece is None:
            raise StopIteration
        return piece


def _copies(pieces: Iterable[Bytes]) -> Generator[bytes, None, None]:
    for piece in pieces:
        view = memoryview(piece)
        for at in range(0, len(view), PART_BYTES):
            yield bytes(view[at : at + PART_BYTES])


def outside_uploads(request: Callable[[], T]) -> T:
    """Make a request, on another thread if this one is feeding an upload.

    That happens in a copy from one store to another, and obstore panics if the feeding thread calls it again.
    """
    if not getattr(_thread, "is_feeding", False):
        return request()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="zckpt-io").start()
    return outcome.result()
