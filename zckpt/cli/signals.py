"""Turn Ctrl-C, SIGTERM and SIGHUP into KeyboardInterrupt, so that whatever is being written is cleaned up."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

# A second signal ends the process at once, but only after this long: `timeout` and job schedulers send one twice.
_GRACE_SECONDS = 3.0
# Windows has no SIGHUP.
_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Arrival(NamedTuple):
    number: int
    time: float


_first: _Arrival | None = None


def _on_signal(number: int, _frame: object) -> None:
    global _first
    if _first is None:
        _first = _Arrival(number, time.monotonic())
        raise KeyboardInterrupt
    if time.monotonic() - _first.time > _GRACE_SECONDS:
        die(number)


def listen() -> None:
    """Install the handler, except for a signal that the parent process has us ignore, as nohup does."""
    for number in _STOPPING:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _on_signal)


def ignore() -> None:
    """Let no signal stop this process any more. For work that ends by itself, and soon."""
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)


def received() -> int | None:
    """The number of the first signal that came, if any did."""
    return None if _first is None else _first.number


def check() -> None:
    """Raise KeyboardInterrupt if a signal came. For worker threads, since Python raises it only in the main one."""
    if received() is not None:
        raise KeyboardInterrupt


@contextlib.contextmanager
def leaving(what: str) -> Iterator[None]:
    """If this block is interrupted, tell the user `what` it leaves behind."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(what)
        raise


def die(number: int) -> None:
    """End by the signal itself: a shell goes on with its loop after a mere status of 130."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
