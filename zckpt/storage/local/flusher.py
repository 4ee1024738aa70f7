"""Keeps the disk busy while the writing threads hash."""

import contextlib
import threading
import time

from zckpt.storage.descriptors import Descriptor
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
        self._waiting: dict[str, Descriptor] = {}
        #: The paths whose pages are given back once they are on the disk.
        self._uncached: set[str] = set()
        self._bytes = 0
        self._since = time.monotonic()
        self._idle = threading.Event()
        self._idle.set()
        self._error: OSError | None = None

    def add(self, file: Descriptor, path: str, nbytes: int) -> None:
        """Note that a file has grown by `nbytes`."""
        with self._lock:
            if path not in self._waiting and len(self._waiting) < _MOST_OPEN:
                self._waiting[path] = file.duplicate()
            is_queued = path in self._waiting
            self._bytes += nbytes
            if self._is_due() and self._idle.is_set():
                self._start()
        if not is_queued:
            syscalls.start_writeback(file.fd, 0, 0)

    def keep_out_of_cache(self, path: str) -> None:
        """For a file that nobody is about to read. Its pages then serve the next writes, and push nothing else out."""
        self._uncached.add(path)

    def _start(self) -> None:
        self._idle.clear()
        try:
            threading.Thread(target=self._run, name="zckpt-flush").start()
        except RuntimeError:  # see `threads.run_all`
            self._idle.set()

    def _is_due(self) -> bool:
        if not self._waiting:
            return False
        return self._bytes >= _BATCH_BYTES or time.monotonic() - self._since >= _BATCH_SECONDS

    def _take_batch(self) -> dict[str, Descriptor]:
        """Empty the queue. The caller holds the lock."""
        batch, self._waiting = self._waiting, {}
        self._bytes = 0
        self._since = time.monotonic()
        return batch

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._error or not self._is_due():
                    self._idle.set()
                    return
                batch = self._take_batch()
            for file in batch.values():
                syscalls.start_writeback(file.fd, 0, 0)
            # Syncing the last file also empties the disk's cache of the others.
            last = next(reversed(batch))
            try:
                syscalls.sync_file(batch[last].fd)
            except OSError as error:
                self._fail(error, last)
            for path, file in batch.items():
                if path in self._uncached:
                    syscalls.drop_from_cache(file.fd)
            self._close(batch)

    def _close(self, files: dict[str, Descriptor]) -> None:
        for path, file in files.items():
            try:
                file.close()
            except OSError as error:  # NFS reports failed writes here
                self._fail(error, path)

    def _fail(self, error: OSError, path: str) -> None:
        error.filename = error.filename or path
        self._error = self._error or error

    def finish(self) -> None:
        """Stop, once nothing more is added, and raise what went wrong."""
        with self._lock:
            rest = self._take_batch()
        for file in rest.values():
            syscalls.start_writeback(file.fd, 0, 0)
        self._close(rest)
        self._idle.wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop, whatever went wrong."""
        with contextlib.suppress(OSError):
            self.finish()
