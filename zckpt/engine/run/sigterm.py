"""Hears SIGTERM for the managers that save on it.

All listeners share one handler, so each hears the signal, and they may be closed in any order. The child of a fork
gets the program's own handler back: a loader's worker or a daemon process must still die when it is told to.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeAlias

from zckpt.errors import UsageError

_Handler: TypeAlias = Callable[[int, FrameType | None], object] | int

#: Oldest first.
_listeners: list["SigtermListener"] = []
#: What the last listener to close had taken SIGTERM over from.
_programs_handler: _Handler = signal.SIG_DFL


class SigtermListener:
    """Takes SIGTERM over from the program until `close`."""

    def __init__(self) -> None:
        if not _is_main_thread():
            raise UsageError("save_on_sigterm needs the main thread, where Python handles signals. Create it there.")
        #: Whether this process has had a SIGTERM for which this manager has not saved.
        self.is_signalled = False
        #: Whether this manager, or another that listened with it, has saved for a SIGTERM.
        self._is_answered = False
        self._is_closed = False
        self._previous: _Handler = signal.SIG_DFL
        self._listen()

    def poll(self) -> bool:
        """Whether a save is due. A forked child that asks has taken the manager over, and listens from then on."""
        if self not in _listeners and not self._is_closed and _is_main_thread():
            self._listen()
        return self.is_signalled

    def mark_answered(self) -> None:
        """The last checkpoint is saved, and the program knows that it should stop."""
        self.is_signalled = False
        for listener in _listeners:
            listener._is_answered = True

    def close(self) -> None:
        """Give SIGTERM back."""
        self._is_closed = True
        if self in _listeners:
            self._stop_listening()

    def pass_on(self) -> None:
        """After `close`: deliver a SIGTERM that no save has answered."""
        if self.is_signalled and not self._is_answered:
            self.is_signalled = False
            signal.raise_signal(signal.SIGTERM)

    def _listen(self) -> None:
        _listeners.append(self)
        # None stands for a handler that was set from C, and cannot be set again.
        self._previous = signal.signal(signal.SIGTERM, _on_sigterm) or signal.SIG_DFL

    def _stop_listening(self) -> None:
        later = _listeners[_listeners.index(self) + 1 :]
        if not later:
            self._give_back()
        elif later[0]._previous is _on_sigterm:
            later[0]._previous = self._previous
        _listeners.remove(self)

    def _give_back(self) -> None:
        """A handler that the program has set since stays. Where ours cannot be taken out, it passes signals on."""
        global _programs_handler
        if self._previous is not _on_sigterm:
            _programs_handler = self._previous
        if _is_installed() and _is_main_thread():
            signal.signal(signal.SIGTERM, self._previous)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    for listener in _listeners:
        listener.is_signalled = True
    # A framework that took SIGTERM over for a while may have put this handler back after the last listener closed.
    if not _listeners and _is_installed():
        signal.signal(signal.SIGTERM, _programs_handler)
        signal.raise_signal(signal.SIGTERM)


def _is_installed() -> bool:
    return signal.getsignal(signal.SIGTERM) is _on_sigterm


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Fork(threading.local):
    """Blocks SIGTERM during a fork. One that reached the child before its handler was put back would be lost."""

    _must_unblock = False

    def before(self) -> None:
        if _listeners:
            blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            self._must_unblock = signal.SIGTERM not in blocked_before

    def after_in_parent(self) -> None:
        self._unblock()

    def after_in_child(self) -> None:
        try:
            for listener in reversed(_listeners):
                listener.is_signalled = False
                listener._give_back()
            _listeners.clear()
        finally:
            self._unblock()

    def _unblock(self) -> None:
        if self._must_unblock:
            self._must_unblock = False
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


if hasattr(os, "register_at_fork"):
    _fork = _Fork()
    os.register_at_fork(before=_fork.before, after_in_parent=_fork.after_in_parent, after_in_child=_fork.after_in_child)
