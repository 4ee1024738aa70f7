"""A temporary file, for bytes that must be rearranged before they can be read at random."""

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

from zckpt.convert.files.windows import Window
from zckpt.errors import CheckpointError
from zckpt.storage.local.files import DiskFile


class Spool(DiskFile):
    """It is made when first needed, and has no name, so nothing is left if the process is killed.

    `near` is a path on the disk to use, and need not exist. With None it lies in the system's temporary folder.
    """

    def __init__(self, near: str | None) -> None:
        self.url = "a temporary file"
        self.size = 0
        self._folder = near
        while self._folder and not os.path.isdir(self._folder):
            self._folder = os.path.dirname(self._folder)
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def append(self, pieces: Iterable[bytes | memoryview]) -> Window:
        """Write the pieces end to end, and return where they lie. Threads take turns."""
        with self._lock:
            with self._writing() as file:
                start = file.tell()
            length = 0
            for piece in pieces:  # outside `_writing`: an error in reading them is not the spool's
                with self._writing():
                    length += file.write(piece)
            self.size = start + length
        return Window(self, start, length)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[IO[bytes]]:
        """The file, for one thread. A failure such as a full disk is not taken for damage to the source."""
        try:
            yield self._opened()
            self._opened().flush()
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise CheckpointError(
                f"Cannot write a temporary file in {folder}: {error}. Fix that and try again."
            ) from error

    def descriptor(self) -> contextlib.AbstractContextManager[int]:
        """It stays open for as long as the spool lives."""
        return contextlib.nullcontext(self._opened().fileno())

    def _opened(self) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, _close, self._file)
        return self._file


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # bytes that a full disk refused are still in its buffer
        file.close()
