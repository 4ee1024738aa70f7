"""A manager's saves: the checks before each, rotation around it, the copy to the mirror, and its errors."""

import contextlib
import dataclasses
from collections.abc import Mapping
from concurrent.futures import Future

from zckpt.engine.ranks.communicator import Communicator
from zckpt.engine.results import SaveResult
from zckpt.engine.run.directory import Run, step_name
from zckpt.engine.run.mirror import Mirror
from zckpt.engine.run.retention import Retention
from zckpt.engine.run.rotation import Rotation
from zckpt.engine.save import background
from zckpt.engine.save.request import SaveRequest, check_step
from zckpt.engine.save.unseen import UnseenErrors
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import CheckpointExistsError, UsageError
from zckpt.storage.base import Storage


class Saver:
    """Saves steps into one run. It adds these to the protocol of a plain save:

    | When | Where | What |
    |---|---|---|
    | Before the state is read | Every rank | Raise an earlier save's or copy's error; check the step and the metric |
    | While the caller waits | Rank 0 | Refuse a step that is not the newest |
    | Before files are taken from a base | Rank 0 | Choose the newest step for that, if the run is incremental |
    | Before the first byte is written | Rank 0 | Rotate, to make room |
    | After the commit | Rank 0 | Rotate again, and start the copy to the mirror |
    """

    def __init__(self, run: Run, mirror: Mirror | None, retention: Retention) -> None:
        self._run = run
        self._mirror = mirror
        self._retention = retention
        self._rotation = Rotation(run, retention, mirror.wait_for if mirror else None)
        self._errors = UnseenErrors()
        self._last_save: Future[SaveResult] | None = None
        #: The step of the last save that was started, until `wait` finds that it failed.
        self.last_step: int | None = None

    def save(
        self, runtime: Runtime, communicator: Communicator, request: SaveRequest, *, wait: bool, is_last: bool
    ) -> None:
        """Save `request.step` in the run. If this save `is_last` before the job ends, no failed copy stops it."""
        previous_step, self.last_step = self.last_step, None
        request = self._with_hooks(request, previous_step, is_last)
        if wait:
            self._last_save = None
            future: Future[SaveResult] = Future()
            future.set_result(background.save(runtime, communicator, request, self._errors))
        else:
            future = background.async_save(runtime, communicator, request, self._errors)
        self._last_save = future
        self.last_step = check_step(request.step)

    def wait(self) -> SaveResult | None:
        """Wait for the last save, and raise its error if that is still unseen. None if it failed, or there was none."""
        background.wait_until_idle()
        future = self._last_save
        try:
            self._errors.raise_first()
        finally:
            if future is not None and future.done() and future.exception() is not None:
                self._last_save = self.last_step = None  # so that the step may be tried again
        if self._last_save is None or not self._last_save.done():  # it never ends in the child of a fork
            return None
        return self._last_save.result()

    def _with_hooks(self, request: SaveRequest, previous_step: int | None, is_last: bool) -> SaveRequest:
        try:
            step = check_step(request.step)
        except UsageError:
            # Raise it again inside the save's first vote, so that all ranks hear of it.
            return dataclasses.replace(request, precondition=lambda: _require_step(request.step))

        def precondition() -> None:
            if isinstance(request.metadata, Mapping):
                self._retention.score(request.metadata)
            if self._mirror and not is_last:
                self._mirror.errors.raise_first()

        def check_destination() -> None:
            if previous_step is not None and step > previous_step:
                return  # while the steps ascend, the listing is left to `make_room`, and stays out of the pause
            _require_newest(self._run, step)
            if self._mirror:
                with contextlib.suppress(OSError):  # a mirror that is down does not stop a save
                    _require_newest(self._mirror.run, step)

        def choose_base() -> str | None:
            base = self._run.base_for(step)
            return None if base is None else step_name(base)

        def make_room(destination: Storage, need: int) -> None:
            _require_newest(self._run, step)
            self._rotation.make_room(destination, need)

        def after_commit() -> None:
            self._rotation.after_commit(step)
            if self._mirror:
                self._mirror.start(step)

        return dataclasses.replace(
            request,
            path=self._run.at(step),
            base=self._run.directory if self._run.is_incremental else None,
            choose_base=choose_base,
            precondition=precondition,
            check_destination=check_destination,
            make_room=make_room,
            after_commit=after_commit,
        )


def _require_step(step: object) -> None:
    check_step(step)


def _require_newest(run: Run, step: int) -> None:
    in_the_way = run.steps(start=step)
    if in_the_way:
        raise CheckpointExistsError(
            f"Cannot save step {step}: {run.directory.url} already has step {in_the_way[-1]}. To continue that "
            "run call restore() first; to go back call rollback(step); for a new run use a new directory."
        )
