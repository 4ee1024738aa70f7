"""When a run saves: at its intervals, and after a SIGTERM."""

import time
from collections.abc import Callable

import msgspec

from zckpt.engine.ranks.failures import require_same
from zckpt.engine.ranks.team import Team
from zckpt.engine.run.sigterm import SigtermListener
from zckpt.engine.run.steps.retention import require_count
from zckpt.engine.save.request import check_step
from zckpt.errors import UsageError


class Due(msgspec.Struct, frozen=True):
    """The reasons to save a step, which are the same on all ranks."""

    #: An interval has passed, or none was set.
    on_schedule: bool
    #: Some rank has had a SIGTERM, so this save is the last.
    on_sigterm: bool


class _Ballot(msgspec.Struct, frozen=True):
    step: int
    is_signalled: bool


class Schedule:
    """A manager's intervals, and its ear for SIGTERM."""

    def __init__(self, every_steps: int | None, every_seconds: float | None, save_on_sigterm: bool) -> None:
        require_count("every_steps", every_steps)
        if every_seconds is not None and not (isinstance(every_seconds, int | float) and every_seconds > 0):
            raise UsageError(f"every_seconds is {every_seconds!r}. It must be more than zero, or None.")
        self._every_steps = every_steps
        self._every_seconds = every_seconds
        self._since = time.monotonic()
        self.has_interval = every_steps is not None or every_seconds is not None
        self.sigterm = SigtermListener() if save_on_sigterm else None

    def restart_clock(self) -> None:
        """Count `every_seconds` from now."""
        self._since = time.monotonic()

    def decide(self, step: int, get_team: Callable[[], Team]) -> Due:
        """Whether to save this step. Clocks and signals differ by rank, so where they matter the ranks vote."""
        if self._every_seconds is None and self.sigterm is None:
            return Due(on_schedule=self._is_on_schedule(step), on_sigterm=False)

        def ballot() -> _Ballot:
            return _Ballot(check_step(step), is_signalled=self.sigterm is not None and self.sigterm.poll())

        def decide(ballots: list[_Ballot]) -> Due:
            require_same("the step", [one.step for one in ballots])
            return Due(on_schedule=self._is_on_schedule(step), on_sigterm=any(one.is_signalled for one in ballots))

        return get_team().vote("decide to save", ballot, decide, ballot=_Ballot, decision=Due)

    def _is_on_schedule(self, step: int) -> bool:
        if not self.has_interval:
            return True
        if self._every_steps is not None and check_step(step) % self._every_steps == 0:
            return True
        return self._every_seconds is not None and time.monotonic() - self._since >= self._every_seconds
