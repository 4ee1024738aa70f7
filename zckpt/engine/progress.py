"""How far a long job has come."""

import threading
from collections.abc import Callable

#: Hears of bytes done and bytes in all. It may be called from several threads.
Progress = Callable[[int, int], None]


class Meter:
    """Adds up work for a Progress."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total, self._progress = total, progress
        self._done = 0
        self._lock = threading.Lock()

    def add(self, nbytes: int) -> None:
        if self._progress:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)
