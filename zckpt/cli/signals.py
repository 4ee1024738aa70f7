"""Turn Ctrl-C and its kin into an exception, so that whatever is being written is given up in good order."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

# `timeout` and job schedulers send one signal twice, and a repeat must not cut the clean-up short.
_PATIENCE_SECONDS = 3.0


_first: list[tuple[int, float]] = []


def _on_signal(number: int, _frame: object) -> None:
    if not _first:
        _first.append((number, time.monotonic()))
        raise KeyboardInterrupt
    if time.monotonic() - _first[0][1] > _PATIENCE_SECONDS:
        die(number)


def listen() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _on_signal)


def received() -> int | None:
    return _first[0][0] if _first else None


def check() -> None:
    """Python raises in the main thread only. The others call this, or they would finish their files first."""
    if received() is not None:
        raise KeyboardInterrupt


@contextlib.contextmanager
def leaving(what: str) -> Iterator[None]:
    """Say what an interruption of this block leaves behind."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(what)
        raise


def die(number: int) -> None:
    """End by the signal itself: a shell goes on with its loop after a mere status of 130."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
