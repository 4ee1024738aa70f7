"""A manager's saves: the checks before each, and the errors after it. `places` adds what happens around them."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import Future

from zckpt.engine.ranks.communicator import Communicator
from zckpt.engine.results import SaveResult
from zckpt.engine.run.places import Places
from zckpt.engine.run.steps.retention import Retention
from zckpt.engine.save import background
from zckpt.engine.save.request import SaveRequest, check_step
from zckpt.engine.save.unseen import UnseenErrors
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import UsageError


class Saver:
    """Saves steps into one run. Each save first raises an earlier one's error, and checks the step and the metric."""

    def __init__(self, places: Places, retention: Retention) -> None:
        self._places = places
        self._retention = retention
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
        self._places.meet()
        try:
            step = check_step(request.step)
        except UsageError:
            # Raise it again inside the save's first vote, so that all ranks hear of it.
            return dataclasses.replace(request, precondition=lambda: _require_step(request.step))

        def precondition() -> None:
            if isinstance(request.metadata, Mapping):
                self._retention.score(request.metadata)

        checked = dataclasses.replace(request, precondition=precondition)
        return self._places.prepare(checked, step, previous_step, is_last=is_last)


def _require_step(step: object) -> None:
    check_step(step)
