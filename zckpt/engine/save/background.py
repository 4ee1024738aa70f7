"""Saves in the foreground and in the background: one at a time in a process, and no error dropped."""

import atexit
import contextlib
import dataclasses
import logging
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Protocol

from zckpt.engine.ranks.team import Communicator, Team
from zckpt.engine.results import SaveResult, log
from zckpt.engine.save.protocol import Save, SaveRequest
from zckpt.engine.save.snapshot import Arena
from zckpt.engine.state.adapter import Runtime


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
        #: Set once the save and its future's callbacks are through. Before Python 3.13, a thread whose `join` is
        #: interrupted counts as ended, and the next save would overwrite the arena under it.
        self.idle = threading.Event()
        self.idle.set()
        #: Held by the thread that is talking to other ranks, or starting to.
        self.lock = threading.RLock()

    def is_busy(self) -> bool:
        return not self.idle.is_set() and self.thread is not threading.current_thread()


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


def is_busy() -> bool:
    return _own_lane().is_busy()


def settle() -> None:
    """Wait until no save is running."""
    lane = _own_lane()
    while lane.is_busy():
        lane.idle.wait()


def raise_unseen() -> None:
    """Wait for the background save, and raise its error unless someone has seen it."""
    settle()
    if (pending := _own_lane().pending) and not pending.is_seen:
        pending.result()


@contextlib.contextmanager
def _turn() -> Iterator[_Lane]:
    """The lane, once it is free. The wait is outside the lock, since a future's callback may save as well."""
    lane = _own_lane()
    while True:
        settle()
        with lane.lock:
            if not lane.is_busy():
                yield lane
                return


def release_memory() -> None:
    with _turn() as lane:
        lane.arena.release()


def _agreed(runtime: Runtime, communicator: Communicator, request: SaveRequest, started: float) -> Save:
    def precondition() -> None:
        raise_unseen()
        request.precondition()

    checked = dataclasses.replace(request, precondition=precondition)
    job = Save(Team(communicator), runtime.adapter(communicator.size), checked, started)
    job.agree()
    return job


def save(runtime: Runtime, communicator: Communicator, request: SaveRequest) -> SaveResult:
    started = time.perf_counter()
    with _turn():
        return _agreed(runtime, communicator, request, started).run()


def async_save(runtime: Runtime, communicator: Communicator, request: SaveRequest) -> Pending:
    started = time.perf_counter()
    with _turn() as lane:
        job = _agreed(runtime, communicator, request, started)
        job.snapshot(lane.arena)
        pending = Pending()
        pending.set_running_or_notify_cancel()  # other ranks count on this one, so it cannot be cancelled
        job.pause = time.perf_counter() - started
        if not _start(lane, job, pending):
            job.pause = None
            pending.set_result(job.run())
    return pending


def _start(lane: _Lane, job: Save, pending: Pending) -> bool:
    """False where there is no background: threads have run out, or the interpreter is exiting and would not wait."""
    if not threading.main_thread().is_alive():
        return False
    if lane.thread is None and multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _fail_at_exit, exitpriority=0)  # a forked child skips atexit
    idle = threading.Event()
    # Not a daemon: the interpreter finishes the save before it exits.
    lane.thread = threading.Thread(target=_finish, args=(job, pending, idle), name="zckpt-save", daemon=False)
    lane.pending, lane.idle = pending, idle
    try:
        lane.thread.start()
    except RuntimeError:
        lane.pending = None
        idle.set()
        return False
    return True


def _finish(job: Save, pending: Pending, idle: threading.Event) -> None:
    try:
        result = job.run()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        pending.set_exception(error)
        log.error("A background save failed: %s", error)
    else:
        pending.set_result(result)
    finally:
        idle.set()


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
