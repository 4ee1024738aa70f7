"""Keeps the disk busy while the writing threads hash."""

import contextlib
import os
import threading
import time

from zckpt.storage.local import syscalls

_BATCH_BYTES = 32 << 20
# Behind a slow link a batch fills slowly, and all of it would be left for the end.
_BATCH_SECONDS = 0.1
_MOST_OPEN = 64


class Flusher:
    """Pushes written files to the disk, and through the disk's own cache, on a thread that may block.

    This only moves work earlier: the sink still syncs every file. But the kernel reports a failed write-back just
    once, so an error met here fails the save.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: A duplicate of each waiting file's descriptor, by its path.
        self._waiting: dict[str, int] = {}
        self._bytes = 0
        self._since = time.monotonic()
        self._idle = threading.Event()
        self._idle.set()
        self._error: OSError | None = None

    def add(self, fd: int, path: str, nbytes: int) -> None:
        """Hear that a file has grown."""
        with self._lock:
            if path not in self._waiting and len(self._waiting) < _MOST_OPEN:
                self._waiting[path] = os.dup(fd)
                is_queued = True
            else:
                is_queued = path in self._waiting
            self._bytes += nbytes
            if self._is_due() and self._idle.is_set():
                self._idle.clear()
                try:
                    threading.Thread(target=self._run, name="zckpt-flush").start()
                except RuntimeError:  # see `threads.run_all`
                    self._idle.set()
        if not is_queued:
            syscalls.start_writeback(fd, 0, 0)

    def _is_due(self) -> bool:
        return bool(self._waiting) and (self._bytes >= _BATCH_BYTES or time.monotonic() - self._since >= _BATCH_SECONDS)

    def _take(self) -> dict[str, int]:
        with self._lock:
            if not self._is_due() or self._error:
                self._idle.set()
                return {}
            batch, self._waiting, self._bytes = self._waiting, {}, 0
            self._since = time.monotonic()
            return batch

    def _run(self) -> None:
        while batch := self._take():
            for fd in batch.values():
                syscalls.start_writeback(fd, 0, 0)
            path = next(reversed(batch))
            try:
                syscalls.sync_file(batch[path])
            except OSError as error:
                self._fail(error, path)
            self._close(batch)

    def _close(self, files: dict[str, int]) -> None:
        for path, fd in files.items():
            try:
                os.close(fd)
            except OSError as error:  # NFS reports failed writes here
                self._fail(error, path)

    def _fail(self, error: OSError, path: str) -> None:
        error.filename = error.filename or path
        self._error = self._error or error

    def finish(self) -> None:
        """Stop, once nothing more is added, and raise what went wrong."""
        with self._lock:
            rest, self._waiting, self._bytes = self._waiting, {}, 0
        for fd in rest.values():
            syscalls.start_writeback(fd, 0, 0)
        self._close(rest)
        self._idle.wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.finish()
