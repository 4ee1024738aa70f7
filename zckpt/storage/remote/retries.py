"""Which failed requests are sent again, and for how long.

A store that throttles is worth minutes of waiting, while a wrong endpoint should fail in seconds. obstore has one limit
for both. So its clients get a short one, and `Retries` goes on where the store has asked for patience. Only a multipart
upload gets a patient client, since zckpt cannot repeat a single part; by then the endpoint has proved right.
"""

import contextlib
import logging
import random
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from zckpt.threads import is_cancelled

log = logging.getLogger("zckpt")

#: How long a request is repeated while the store throttles. It stays under the 5 minutes that credentials have left at
#: least, and under the 10 of an attempt's heartbeat and of NCCL's timeout, which other ranks wait by default.
PATIENCE_SECONDS = 270.0
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 15.0
# Failures that lie further apart than this belong to separate spells of throttling.
_CALM_SECONDS = 60.0
_QUICK_SECONDS = 15.0
# A spell that lasts longer is logged, or the job would seem to hang.
_SILENT_SECONDS = 10.0
# How often a pause looks whether it should end early.
_GLANCE_SECONDS = 0.1

_THROTTLED = re.compile(r"status code: (503|429)|<Code>SlowDown<")
# An overloaded store mixes these with its refusals. obstore has retried them, and reports only the last of its tries.
_FAILING = re.compile(r"status code: 50[024]|HTTP error: error sending")
# obstore does not retry a body that breaks off, a conditional put whose connection is reset, or the 400 by which S3
# reports a body that came too slowly. MinIO resets the connection on which it has refused a put.
_BROKEN = re.compile(
    r"response body|ConditionalRequestConflict|Connection reset|Broken pipe|in [\d.]+.?s - HTTP error: error sending"
    r"|<Code>RequestTimeout<"
)
_PAUSES_IF_BROKEN = (0.02, 0.2, 1.0, 4.0)


class Fault(NamedTuple):
    """What a failed request says about the next try. With no flag set, there is none."""

    #: The store has asked for patience.
    is_throttled: bool = False
    #: It may be overloaded, or may not be there at all.
    is_failing: bool = False
    #: The request was cut short, and is worth a few quick tries.
    is_broken: bool = False
    is_timeout: bool = False
    #: The pause that the store has asked for.
    retry_after: float = 0.0

    @staticmethod
    def of_obstore(error: Exception) -> "Fault":
        """obstore tells these apart only in its text."""
        text = str(error)
        return Fault(
            is_throttled=bool(_THROTTLED.search(text)),
            is_failing=bool(_FAILING.search(text)),
            is_broken=bool(_BROKEN.search(text)),
            is_timeout="TimedOut" in text,
        )


def retry_config(*, is_patient: bool) -> dict[str, Any]:
    """obstore's setting of that name, for users who give none."""
    if not is_patient:
        return {"retry_timeout": timedelta(seconds=_QUICK_SECONDS)}
    # With the default base of 2, obstore's random pauses hardly grow.
    backoff = {"base": 4, "max_backoff": timedelta(seconds=_LONGEST_PAUSE)}
    return {"max_retries": 10_000, "retry_timeout": timedelta(seconds=PATIENCE_SECONDS), "backoff": backoff}


class Health:
    """What the requests to one bucket have learned of it. Threads share it; a lost update only shifts a deadline."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.has_answered = False
        self.is_hurried = False
        #: When the first and the latest of the requests were sent that were throttled with no success between them.
        self._spell: tuple[float, float] | None = None
        self._logged_at: float | None = None

    def note_answer(self) -> None:
        """The store has served a request."""
        self.has_answered = True
        self._spell = None

    def note_throttled(self, sent: float) -> float:
        """The store has throttled a request that was sent at this time. Returns since when it has served none."""
        since, latest = self._spell or (sent, sent)
        if sent - latest > _CALM_SECONDS:
            since = sent
        self._spell = min(since, sent), time.monotonic()
        return since

    def log_waiting(self) -> None:
        """Say that requests are waiting, unless that was said within their patience."""
        now = time.monotonic()
        if self._logged_at is None or now - self._logged_at > PATIENCE_SECONDS:
            self._logged_at = now
            log.warning("%s is throttling or unavailable. Trying for up to %g s.", self._url, PATIENCE_SECONDS)

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """Within this block no request waits for throttling to end, on any thread."""
        self.is_hurried = True
        try:
            yield
        finally:
            self.is_hurried = False


class Retries:
    """The repeats of one request. Every request of zckpt's can be repeated."""

    def __init__(self, health: Health, *, is_patient: bool) -> None:
        self._health = health
        self._is_patient = is_patient
        self._started = self._sent = time.monotonic()
        self._pauses_if_broken = list(_PAUSES_IF_BROKEN)
        self._pause = _FIRST_PAUSE
        self._was_throttled = False

    def wait(self, fault: Fault, *, can_repeat: bool = True) -> bool:
        """Note a failure. Then pause before the next try, and return True; or return False if there is to be none."""
        is_throttled = self._is_throttling(fault)
        pause = self._pause_if_throttled(fault) if is_throttled else self._pause_if_broken(fault)
        if pause is None or not can_repeat:
            return False
        while pause > 0:
            if is_throttled and (self._health.is_hurried or is_cancelled()):
                return False
            time.sleep(min(pause, _GLANCE_SECONDS))
            pause -= _GLANCE_SECONDS
        self._sent = time.monotonic()
        return True

    def _is_throttling(self, fault: Fault) -> bool:
        """Once the store has asked for patience, any fault that may pass is taken as more of the same."""
        if fault.is_throttled:
            self._was_throttled = self._is_patient
            return True
        return self._was_throttled and (fault.is_failing or fault.is_broken)

    def _pause_if_broken(self, fault: Fault) -> float | None:
        has_answered = self._health.has_answered
        if fault.is_timeout and not has_answered:
            return None  # whatever listens there may be no store
        may_hide_throttling = self._is_patient and has_answered and fault.is_failing
        if (may_hide_throttling or fault.is_broken) and self._pauses_if_broken:
            return self._pauses_if_broken.pop(0)
        return None

    def _pause_if_throttled(self, fault: Fault) -> float | None:
        # The whole spell counts, or each request that follows one that gave up would wait as long again.
        since = min(self._started, self._health.note_throttled(self._sent))
        waited = time.monotonic() - since
        if not self._is_patient or waited + fault.retry_after >= PATIENCE_SECONDS:
            return None
        if waited + fault.retry_after >= _SILENT_SECONDS:
            self._health.log_waiting()
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        # Ranks seed alike, and the state of `random` is theirs.
        return fault.retry_after + random.SystemRandom().uniform(pause / 2, pause)
