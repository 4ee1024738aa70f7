"""How far a long job has come."""

import threading
from collections.abc import Callable

#: Is called with the bytes done so far and the bytes in all, possibly from several threads.
Progress = Callable[[int, int], None]


class Meter:
    """Adds up the bytes that several threads finish, and reports each new sum to a `Progress`, if there is one."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total = total
        self._progress = progress
        self._done = 0
        self._lock = threading.Lock()

    def add(self, nbytes: int) -> None:
        """Count `nbytes` more as done. What the callback raises is passed on, which is how a job is interrupted."""
        if self._progress:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)
