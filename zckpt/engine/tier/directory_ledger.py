"""Writes the ledger to a run's directory on a thread, so that an outage there holds no local save up for long."""

import threading

from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.tier.ledger import Ledger, write_ledger
from zckpt.storage.base import Storage

#: How long a local save waits for the directory to take the ledger.
DIRECTORY_SECONDS = 5.0


class DirectoryLedger:
    """Used on rank 0. Versions are written in their order, and one that is overtaken while it waits is skipped."""

    def __init__(self, directory: Storage) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        #: The version to write next. A newer one takes its place.
        self._waiting: Ledger | None = None
        self._idle = threading.Event()
        self._idle.set()
        #: Of the last write.
        self._error: Exception | None = None
        #: From the warning of an outage until all versions have been written.
        self.is_down = False

    def start(self, ledger: Ledger) -> None:
        """Begin to write."""
        with self._lock:
            self._waiting = ledger
            if not self._idle.is_set():
                return
            self._idle.clear()
        try:
            threading.Thread(target=self._write, name="zckpt-ledger", daemon=True).start()
        except RuntimeError:  # see `threads.run_all`
            self._write()

    def wait(self) -> None:
        """Wait a little, unless the directory is known to be down. Warn if it is newly so."""
        if self.is_down or (self._idle.wait(DIRECTORY_SECONDS) and self._error is None):
            return
        self.is_down = True
        problem = self._error or f"no answer within {DIRECTORY_SECONDS:g} s"
        warn_without_raising(f"Cannot write to {self._directory.url}: {problem}. Saves go on to the nodes' disks.")

    def require(self) -> None:
        """Wait however long it takes, and raise the error."""
        self._idle.wait()
        if self._error is not None:
            raise self._error

    def _write(self) -> None:
        while True:
            with self._lock:
                ledger, self._waiting = self._waiting, None
                if ledger is None:
                    self.is_down = self.is_down and self._error is not None
                    self._idle.set()
                    return
            try:
                write_ledger(self._directory, ledger)
            except Exception as error:
                self._error = error
            else:
                self._error = None
