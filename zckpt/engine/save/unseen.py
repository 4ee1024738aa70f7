"""Errors of background work. Each waits for its owner to raise it; one that is left at exit fails the process."""

import atexit
import contextlib
import ctypes
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable

from zckpt.engine.results import warn

_THREAD_NAME = "zckpt-background"


class UnseenErrors:
    """The errors of one owner's background work that nobody has been told of. An owner is, for example, a manager."""

    def add(self, error: BaseException) -> None:
        """Keep an error until it is raised or marked as seen."""
        _process.errors.append((self, error))
        _process.check_at_exit()

    def mark_seen(self, error: BaseException) -> None:
        """Forget an error that has reached the program in another way."""
        with contextlib.suppress(ValueError):
            _process.errors.remove((self, error))

    def raise_first(self) -> None:
        """Raise the oldest error, if there is one. The later ones were logged, and become notes on it."""
        errors = [error for owner, error in list(_process.errors) if owner is self]
        if not errors:
            return
        for error in errors:
            self.mark_seen(error)
        if len(errors) > 1:
            errors[0].add_note(f"{len(errors) - 1} more failed after this. The last: {errors[-1]}")
        raise errors[0]


def warn_without_raising(text: str) -> None:
    """Warn from housekeeping, which a filter that makes errors of warnings must not fail. It is logged too."""
    with contextlib.suppress(RuntimeWarning):
        warn(text)


def new_thread(work: Callable[[], None]) -> threading.Thread:
    """A thread for background work, which the process finishes before it exits. Pass it to `try_to_start`."""
    return threading.Thread(target=work, name=_THREAD_NAME, daemon=False)


def try_to_start(thread: threading.Thread) -> bool:
    """False where there is no background: threads have run out, or the interpreter is exiting and may not wait."""
    if not threading.main_thread().is_alive():
        return False
    _process.check_when_worker_ends()
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


class _Process:
    """The unseen errors of all owners, and the checks that turn them into exit status 1."""

    def __init__(self) -> None:
        self.errors: list[tuple[UnseenErrors, BaseException]] = []
        self._has_exit_check = False
        self._has_worker_check = False
        self._has_printed = False

    def check_at_exit(self) -> None:
        if not self._has_exit_check:
            self._has_exit_check = True
            atexit.register(_AfterExitHandlers())

    def check_when_worker_ends(self) -> None:
        """Before Python 3.12.4, a forked `multiprocessing` worker runs its finalizers but no exit handlers."""
        if not self._has_worker_check and multiprocessing.parent_process():
            self._has_worker_check = True
            multiprocessing.util.Finalize(None, self._end_worker, exitpriority=-sys.maxsize)  # the last of them

    def _end_worker(self) -> None:
        # A save that ends may start a copy to the mirror, so look again after each.
        while running := [thread for thread in threading.enumerate() if thread.name == _THREAD_NAME]:
            running[0].join()
        if self.errors:
            self.print_errors()
            sys.exit(1)

    def print_errors(self) -> None:
        if not self._has_printed:
            self._has_printed = True
            with contextlib.suppress(OSError, ValueError):  # the stream may be closed
                for _, error in self.errors:
                    traceback.print_exception(error)


class _AfterExitHandlers:
    """An exit handler that acts only once all the others have run, in whatever order they were registered.

    `atexit` first calls every handler, and then drops its references to them. That is when `__del__` runs.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if _process.errors:
            _process.print_errors()
            _exit_with_status_1()


def _exit_with_status_1() -> None:
    """Python ignores what an exit handler raises, and has no other way to change the status this late."""
    if multiprocessing.parent_process() is None:  # a forked worker never reaches the C library's `exit`
        # Let Python finish, which flushes the program's open files, and have the C library call `_exit(1)` then.
        with contextlib.suppress(OSError, AttributeError, TypeError):
            libc = ctypes.CDLL(None)
            if libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None) == 0:
                return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(1)


def _forget_parent() -> None:
    global _process
    _process = _Process()


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
