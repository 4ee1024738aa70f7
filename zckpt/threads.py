"""Run blocking work on a bounded number of threads.

Threads live for one call. A standing pool would not survive `fork` (data loaders, dask), and
`ThreadPoolExecutor` refuses work once the main thread has ended, which a background save outlives.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from zckpt.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class _Neighbours:
    """The most ranks that any of this process's groups has counted, itself included. Zero before one has."""

    on_machine: int = 0
    #: Fewer than on the machine if the launcher binds ranks to cores, as srun may.
    on_cores: int = 0


_counted = _Neighbours()


def note_neighbours(*, on_machine: int, on_cores: int) -> None:
    """Record how many ranks of a group share this machine, and how many may run on just the cores that this one may."""
    _counted.on_machine = max(_counted.on_machine, on_machine)
    _counted.on_cores = max(_counted.on_cores, on_cores)


def local_ranks() -> int:
    """How many ranks share this machine. They count that at their first vote. torchrun says it too; srun does not."""
    return max(1, _counted.on_machine, _launched_ranks())


def _launched_ranks() -> int:
    setting = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(setting) if setting.isdecimal() else 0


def thread_count(*, remote: bool = False) -> int:
    """How many threads one rank uses: `ZCKPT_THREADS`, or its share of the cores."""
    setting = os.environ.get("ZCKPT_THREADS")
    if setting:
        if not setting.isdecimal() or int(setting) < 1:
            raise UsageError(f"ZCKPT_THREADS is {setting!r}. Set it to a positive whole number, or unset it.")
        return int(setting)
    if remote:
        return 8
    # Even on one core, some threads hash while others wait for the disk.
    return min(8, max(4, len(own_cores()) // _ranks_on_cores()))


def _ranks_on_cores() -> int:
    if _launched_ranks() > _counted.on_machine:  # some were not counted, as when a subgroup saves
        return _launched_ranks()
    return max(1, _counted.on_cores)


def own_cores() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def run_all(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Return `work(item)` for each item, using this thread and up to `threads - 1` more.

    The first error stops the rest, and is raised once no thread is busy. That holds for Ctrl-C too, so no thread
    touches the caller's memory or files after this has ended.
    """
    if threads == 1 or len(items) < 2:
        return [work(item) for item in items]
    queue = _WorkQueue(work, items)
    started = []
    try:
        # Early Python 3.12 starts no thread after the main one has ended; the caller then works alone.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(threads, len(items)) - 1):
                thread = threading.Thread(target=queue.assist, name="zckpt-io")
                thread.start()
                started.append(thread)
        queue.drain()
    except BaseException as interrupt:
        queue.errors.insert(0, interrupt)
    queue.wait()
    for thread in started:
        thread.join()
    if queue.errors:
        raise queue.errors[0]
    return [queue.results[position] for position in range(len(items))]


def run_within(work: Callable[[], R], seconds: float) -> R:
    """Return `work()`, or raise TimeoutError and leave it running. For a look at storage that may hang."""
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="zckpt-look", daemon=True).start()
    except RuntimeError:  # see `run_all`
        run()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()


def is_cancelled() -> bool:
    """Whether this thread works for a `run_all` that has failed or was interrupted. A long wait should end then."""
    queue = _serving.queue
    while queue is not None and not queue.errors:
        queue = queue.outer
    return queue is not None


class _Serving(threading.local):
    """The innermost `run_all` that a thread works for."""

    queue: "_WorkQueue[Any, Any] | None" = None


_serving = _Serving()


class _WorkQueue(Generic[T, R]):
    """The items of one `run_all`, and what became of them."""

    def __init__(self, work: Callable[[T], R], items: Sequence[T]) -> None:
        self._work = work
        self._items = enumerate(items)
        self._lock = threading.Lock()
        # Each thread lists an event before it takes work: Ctrl-C may cut `start` short, and makes `join` return early.
        self._finished: list[threading.Event] = []
        self.results: dict[int, R] = {}
        self.errors: list[BaseException] = []
        self.outer = _serving.queue

    def drain(self) -> None:
        """Work until no item is left, or one has failed."""
        before = _serving.queue
        try:
            _serving.queue = self
            while not self.errors:
                with self._lock:
                    taken = next(self._items, None)
                if taken is None:
                    return
                position, item = taken
                self.results[position] = self._work(item)
        except BaseException as error:
            self.errors.append(error)
        finally:
            _serving.queue = before

    def assist(self) -> None:
        """As `drain`, on a thread that `wait` waits for."""
        finished = threading.Event()
        self._finished.append(finished)
        self.drain()
        finished.set()

    def wait(self) -> None:
        """Return once no thread is busy. An interrupt meanwhile becomes the first error."""
        while busy := [finished for finished in self._finished if not finished.is_set()]:
            try:
                busy[0].wait()
            except BaseException as interrupt:
                self.errors.insert(0, interrupt)
