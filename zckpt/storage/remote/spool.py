"""A bounded local copy of downloads, so that the two passes of a verified load fetch each byte once."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable

from zckpt.errors import UsageError
from zckpt.threads import local_ranks


def _bound() -> int:
    if setting := os.environ.get("ZCKPT_SPOOL_BYTES"):
        if not setting.isdecimal():
            raise UsageError(f"ZCKPT_SPOOL_BYTES is {setting!r}. Set it to a number of bytes, or unset it.")
        return int(setting)
    return shutil.disk_usage(tempfile.gettempdir()).free // (2 * local_ranks())


class Spool:
    """What does not fit, or cannot be written, is downloaded again. The reader checks digests either way."""

    def __init__(self) -> None:
        self._room = 0
        self._used = 0
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._lock = threading.Lock()
        with contextlib.suppress(OSError):
            room = _bound()
            # It has no name, so that a killed process leaves nothing.
            self._file = tempfile.TemporaryFile(prefix="zckpt-spool-", buffering=0)  # noqa: SIM115
            self._room = room

    def through(self, what: Hashable, download: Callable[[], memoryview]) -> memoryview:
        if place := self._places.get(what):
            with contextlib.suppress(OSError):
                if len(kept := os.pread(self._file.fileno(), *place)) == place[0]:
                    return memoryview(kept)
        data = download()
        with self._lock:
            offset = self._used
            if offset + len(data) > self._room:
                return data
            self._used += len(data)
        with contextlib.suppress(OSError):
            if os.pwrite(self._file.fileno(), data, offset) == len(data):
                self._places[what] = len(data), offset
        return data

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
