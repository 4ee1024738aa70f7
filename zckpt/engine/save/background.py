"""Starts saves, in the foreground or in the background.

A process runs one save at a time, because all saves share one arena for their snapshots and one connection to the
other ranks. So a save first waits for its *turn*.

The exception is a *nested* save: one that a signal handler, a `state_dict` method or a log handler starts on a thread
that is inside a save already. It cannot wait for that one, so it runs at once, in the foreground, without the arena.
"""

import contextlib
import dataclasses
import os
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from typing import cast

from zckpt.engine.ranks.communicator import Communicator, Solo
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import SaveResult, log
from zckpt.engine.save.protocol import Save, SaveRequest
from zckpt.engine.save.snapshot import Arena
from zckpt.engine.save.unseen import UnseenErrors, new_thread, try_to_start
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import UsageError

#: The owner of the saves that no manager started. Each manager has its own.
_PLAIN_CALLS = UnseenErrors()


def save(
    runtime: Runtime, communicator: Communicator, request: SaveRequest, errors: UnseenErrors = _PLAIN_CALLS
) -> SaveResult:
    """Save, and return once it is committed. An earlier error that is left in `errors` is raised instead."""
    started = time.perf_counter()
    with _turn(communicator) as watched:
        return _agree(runtime, watched, request, errors, started).run()


def async_save(
    runtime: Runtime, communicator: Communicator, request: SaveRequest, errors: UnseenErrors = _PLAIN_CALLS
) -> Future[SaveResult]:
    """Like `save`, but return once the state is copied. A later error is kept in `errors` until it has been seen."""
    pending = _Pending(errors)
    if _this_thread.save is not None:
        pending.set_result(save(runtime, communicator, request, errors))
        return pending
    started = time.perf_counter()
    with _turn(communicator) as watched:
        job = _agree(runtime, watched, request, errors, started)
        job.snapshot(_lane.arena)
        job.pause = time.perf_counter() - started
        if not _start_thread(job, watched, pending):
            job.pause = None
            pending.set_result(job.run())
    return pending


def wait_until_idle() -> None:
    """Wait until no background save is running. Inside a save, this returns at once."""
    while _this_thread.save is None and _lane.is_busy():
        _lane.idle.wait()


def release_memory() -> None:
    """Free the arena, once no save needs it. Inside a save, this does nothing."""
    if _this_thread.save is None:
        with _turn(Solo()):
            _lane.arena.release()


class _Pending(Future[SaveResult]):
    """A future whose error counts as seen once somebody has asked for it."""

    def __init__(self, errors: UnseenErrors) -> None:
        super().__init__()
        self._errors = errors
        self.set_running_or_notify_cancel()  # other ranks count on this one, so it cannot be cancelled

    def fail(self, error: BaseException) -> None:
        self._errors.add(error)
        self.set_exception(error)

    def result(self, timeout: float | None = None) -> SaveResult:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error is not None:
            self._errors.mark_seen(error)
        return error


class _Lane:
    """What the saves of one process share."""

    def __init__(self) -> None:
        self.arena = Arena()
        #: Held by the caller whose turn it is.
        self.lock = threading.RLock()
        #: Of the last background save.
        self.thread: threading.Thread | None = None
        #: Set once that save and its future's callbacks are through. Joining the thread would not do: before
        #: Python 3.13 a thread whose `join` is interrupted counts as ended, and its arena would be overwritten.
        self.idle = threading.Event()
        self.idle.set()

    def is_busy(self) -> bool:
        """False for the future's callbacks, which run on the save's thread and may save in their turn."""
        if self.idle.is_set() or self.thread is threading.current_thread():
            return False
        return self.thread in threading.enumerate()  # Ctrl-C may have come before it was started


class _WatchedCommunicator:
    """A save's communicator, which notes when the save begins to talk to the other ranks."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self.has_talked = False

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        self.has_talked = True
        return self._communicator.gather(data, phase)

    def __getattr__(self, name: str) -> object:
        return getattr(self._communicator, name)


class _ThreadState(threading.local):
    #: The save that this thread is inside.
    save: _WatchedCommunicator | None = None


@contextlib.contextmanager
def _inside(watched: _WatchedCommunicator) -> Iterator[None]:
    outer = _this_thread.save
    try:
        _this_thread.save = watched
        yield
    finally:
        _this_thread.save = outer


@contextlib.contextmanager
def _turn(communicator: Communicator) -> Iterator[_WatchedCommunicator]:
    """Wait for the save before, unless this one is nested in it."""
    watched = _WatchedCommunicator(communicator)
    outer = _this_thread.save
    if outer is not None:
        # While the outer save calls `state_dict` methods, the ranks are in step. Later, each is somewhere else.
        if outer.has_talked and communicator.size > 1:
            raise UsageError(
                "This save was started inside another, as by a signal handler, so the ranks cannot join it. Set a "
                "flag in the handler and save from the training loop, or use CheckpointManager(save_on_sigterm=True)."
            )
        with _inside(watched):
            yield watched
        return
    while True:
        # The wait is outside the lock, since a future's callback may need that to save.
        wait_until_idle()
        with _lane.lock, _inside(watched):
            if not _lane.is_busy():  # else another thread, or a signal handler, was quicker
                yield watched
                return


def _agree(
    runtime: Runtime, watched: _WatchedCommunicator, request: SaveRequest, errors: UnseenErrors, started: float
) -> Save:
    def precondition() -> None:
        errors.raise_first()  # as part of the vote, so that no rank goes on alone
        request.precondition()

    team = Team(cast(Communicator, watched))
    job = Save(team, runtime.adapter(team.size), dataclasses.replace(request, precondition=precondition), started)
    job.agree()
    return job


def _start_thread(job: Save, watched: _WatchedCommunicator, pending: _Pending) -> bool:
    idle = threading.Event()

    def finish() -> None:
        try:
            with _inside(watched):
                result = job.run()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # which would keep the snapshot alive
            pending.fail(error)
            log.error("A background save failed: %s", error)
        else:
            pending.set_result(result)
        finally:
            idle.set()

    _lane.thread = new_thread(finish)
    _lane.idle = idle
    if try_to_start(_lane.thread):
        return True
    idle.set()
    return False


def _forget_parent() -> None:
    """A forked child has neither the parent's thread nor its arena."""
    global _lane, _this_thread
    _lane = _Lane()
    _this_thread = _ThreadState()


_lane = _Lane()
_this_thread = _ThreadState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
