"""When a run saves: at its intervals, and after a SIGTERM."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from zckpt.engine.ranks.team import Team, require_same
from zckpt.engine.run.retention import require_count
from zckpt.engine.save.protocol import check_step
from zckpt.errors import UsageError


class Schedule:
    def __init__(self, every_steps: int | None, every_seconds: float | None, hears_sigterm: bool) -> None:
        require_count("every_steps", every_steps)
        if every_seconds is not None and not (isinstance(every_seconds, int | float) and every_seconds > 0):
            raise UsageError(f"every_seconds is {every_seconds!r}. It must be more than zero, or None.")
        if hears_sigterm and threading.current_thread() is not threading.main_thread():
            raise UsageError("save_on_sigterm needs the main thread, where Python handles signals. Create it there.")
        self._every_steps, self._every_seconds, self._hears_sigterm = every_steps, every_seconds, hears_sigterm
        self.has_interval = bool(every_steps or every_seconds)
        #: Whether this rank has had a SIGTERM that no save has answered.
        self.is_signalled = False
        self._since = time.monotonic()
        self._old_handler: Any = None
        if hears_sigterm:
            self._old_handler = signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL

    def _on_sigterm(self, *_: object) -> None:
        self.is_signalled = True

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def decide(self, step: int, team: Callable[[], Team]) -> tuple[bool, bool]:
        """Whether a save is due, and whether it is the last. Clocks and signals differ by rank, so those are agreed."""
        is_due = check_step(step) % self._every_steps == 0 if self._every_steps else self._every_seconds is None
        if self._every_seconds is None and not self._hears_sigterm:
            return is_due, False

        def count(ballots: list[Any]) -> tuple[bool, bool]:
            require_same("the step", [own for own, _ in ballots])
            is_time = self._every_seconds is not None and time.monotonic() - self._since >= self._every_seconds
            return is_due or is_time, any(signalled for _, signalled in ballots)

        agreed = team().vote("decide to save", lambda: (check_step(step), self.is_signalled), count)
        return agreed[0], agreed[1]

    def give_sigterm_back(self) -> None:
        if self._old_handler is not None:
            signal.signal(signal.SIGTERM, self._old_handler)
            self._old_handler = None
