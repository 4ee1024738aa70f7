"""Fetch a rank's parcels ahead of the exchange.

The exchange looks only a few parcels ahead. If ranks fetched when it asks, few of them would do so at any one time.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Protocol, Self, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


#: A parcel, or anything else that stands for a message.
P = TypeVar("P", bound=_Sized)


class Prefetch(Generic[P]):
    """Keeps about `window` bytes of parcels ready or on their way. No thread is busy after the `with` block."""

    def __init__(self, parcels: Iterable[P], fetch: Callable[[P], memoryview], *, window: int, threads: int) -> None:
        self._upcoming, self._fetch, self._room = deque(parcels), fetch, window
        self._pool = ThreadPoolExecutor(threads, "zckpt-io")
        #: The size of each parcel that has been begun, and the call that waits for its bytes.
        self._begun: deque[tuple[int, Callable[[], memoryview]]] = deque()

    def __enter__(self) -> Self:
        self._fill_window()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def take(self) -> memoryview:
        """The next parcel's bytes. An error is raised in the turn of the parcel that it is about."""
        nbytes, wait = self._begun.popleft()
        data = wait()
        self._room += nbytes
        self._fill_window()
        return data

    def _fill_window(self) -> None:
        while self._upcoming and self._room > 0:
            parcel = self._upcoming.popleft()
            self._room -= parcel.nbytes
            self._begun.append((parcel.nbytes, self._begin(parcel)))

    def _begin(self, parcel: P) -> Callable[[], memoryview]:
        try:
            return self._pool.submit(self._fetch, parcel).result
        except RuntimeError:  # a pool refuses work once the main thread has ended
            return functools.partial(self._fetch, parcel)
