"""Run blocking work on a bounded number of threads.

Threads live for one call. A standing pool would not survive `fork` (data loaders, dask), and
`ThreadPoolExecutor` refuses work once the main thread has ended, which a background save outlives.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from zckpt.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")


def local_ranks() -> int:
    """How many ranks share this machine, by torchrun's word."""
    setting = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(setting)) if setting.isdecimal() else 1


def thread_count(*, remote: bool = False) -> int:
    """How many threads one rank uses: `ZCKPT_THREADS`, or its share of the cores."""
    if setting := os.environ.get("ZCKPT_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise UsageError(f"ZCKPT_THREADS is {setting!r}. Set it to a positive whole number, or unset it.")
        return int(setting)
    if remote:
        return 8
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Even on one core, some threads hash while others wait for the disk.
    return min(8, max(4, cores // local_ranks()))


def run_all(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Return `work(item)` for each item. The first error stops the rest, and is raised once no thread is busy."""
    if threads == 1 or len(items) < 2:
        return [work(item) for item in items]
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    queue = enumerate(items)
    lock = threading.Lock()
    # Each thread lists itself before it takes work: Ctrl-C may cut `start` short, and makes `join` return early.
    busy: list[threading.Event] = []

    def drain() -> None:
        try:
            while not errors:
                with lock:
                    job = next(queue, None)
                if job is None:
                    return
                results[job[0]] = work(job[1])
        except BaseException as error:
            errors.append(error)

    def assist() -> None:
        busy.append(done := threading.Event())
        drain()
        done.set()

    started = []
    try:
        # Early Python 3.12 starts no thread after the main one has ended; the caller then works alone.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(threads, len(items)) - 1):
                (thread := threading.Thread(target=assist, name="zckpt-io")).start()
                started.append(thread)
        drain()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
    while waiting := [done for done in busy if not done.is_set()]:
        try:
            waiting[0].wait()
        except BaseException as interrupt:
            errors.insert(0, interrupt)
    for thread in started:
        thread.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(items))]
