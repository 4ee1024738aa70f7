"""Saves in the foreground and in the background: one at a time in a process, and no error dropped."""

import atexit
import contextlib
import dataclasses
import logging
import os
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from typing import Protocol

from zckpt.engine.adapter import Runtime
from zckpt.engine.results import SaveResult, log
from zckpt.engine.save import Save, SaveRequest
from zckpt.engine.snapshot import Arena
from zckpt.engine.team import Communicator, Team


class Pending(Future[SaveResult]):
    """A future that knows whether anyone has looked at its error."""

    is_seen = False

    def result(self, timeout: float | None = None) -> SaveResult:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


class _Lane:
    """The process's background save."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.arena = Arena()
        self.thread: threading.Thread | None = None
        self.pending: Pending | None = None
        #: Held by the thread that is talking to other ranks, or starting to.
        self.lock = threading.RLock()


class _Fallible(Protocol):
    def raise_unseen(self) -> None: ...


_lane = _Lane()
#: Other background work whose errors must not be lost at exit.
EXIT_CHECKS: set[_Fallible] = set()


def _own_lane() -> _Lane:
    global _lane
    if _lane.pid != os.getpid():  # a forked child inherits the parent's save, but not its thread
        _lane = _Lane()
    return _lane


def settle() -> None:
    """Wait until no save is running."""
    thread = _own_lane().thread
    if thread is not None and thread is not threading.current_thread():
        thread.join()


def raise_unseen() -> None:
    """Wait for the background save, and raise its error unless someone has seen it."""
    settle()
    if (pending := _own_lane().pending) and not pending.is_seen:
        pending.result()


def release_memory() -> None:
    settle()
    _own_lane().arena.release()


def _agreed(runtime: Runtime, communicator: Communicator, request: SaveRequest, started: float) -> Save:
    def precondition() -> None:
        raise_unseen()
        request.precondition()

    settle()
    checked = dataclasses.replace(request, precondition=precondition)
    job = Save(Team(communicator), runtime.adapter(communicator.size), checked, started)
    job.agree()
    return job


def save(runtime: Runtime, communicator: Communicator, request: SaveRequest) -> SaveResult:
    started = time.perf_counter()
    with _own_lane().lock:
        return _agreed(runtime, communicator, request, started).run()


def async_save(runtime: Runtime, communicator: Communicator, request: SaveRequest) -> Pending:
    started = time.perf_counter()
    lane = _own_lane()
    with lane.lock:
        job = _agreed(runtime, communicator, request, started)
        job.snapshot(lane.arena)
        pending = Pending()
        pending.set_running_or_notify_cancel()  # other ranks count on this one, so it cannot be cancelled
        job.pause = time.perf_counter() - started
        # Not a daemon: the interpreter finishes the save before it exits.
        thread = threading.Thread(target=_finish, args=(job, pending), name="zckpt-save", daemon=False)
        thread.start()
        lane.thread, lane.pending = thread, pending
    return pending


def _finish(job: Save, pending: Pending) -> None:
    try:
        result = job.run()
    except BaseException as error:
        log.error("A background save failed: %s", error)
        traceback.clear_frames(error.__traceback__)
        pending.set_exception(error)
    else:
        pending.set_result(result)


@atexit.register
def _fail_at_exit() -> None:
    try:
        raise_unseen()
        for work in list(EXIT_CHECKS):
            work.raise_unseen()
    except Exception:
        # Python ignores what an exit handler raises, and a job whose last save failed must not report success.
        traceback.print_exc()
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
