"""Which failed requests are sent again, and for how long.

A store that throttles is worth minutes of waiting, while a wrong endpoint should fail in seconds. obstore has one limit
for both. So its clients get a short one, and `Retries` goes on where the store has asked for patience. Only a multipart
upload gets a patient client, since zckpt cannot repeat a single part; by then the endpoint has proved right.
"""

import random
import re
import time
from datetime import timedelta
from typing import Any

#: How long a request is repeated while the store throttles. It stays under the 5 minutes that credentials have left at
#: least, and under the 10 of an attempt's heartbeat and of NCCL's timeout, which other ranks wait by default.
PATIENCE_SECONDS = 270.0
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 15.0
# Failures that lie further apart than this belong to separate spells of throttling.
_CALM_SECONDS = 60.0
_QUICK_SECONDS = 15.0

_THROTTLED = re.compile(r"status code: (503|429)|<Code>SlowDown<")
# obstore does not retry a body that breaks off, a conditional put whose connection is reset, or the 400 by which S3
# reports a body that came too slowly. MinIO resets the connection on which it has refused a put.
_BROKEN = re.compile(
    r"response body|ConditionalRequestConflict|Connection reset|Broken pipe|in [\d.]+.?s - HTTP error: error sending"
    r"|<Code>RequestTimeout<"
)
_PAUSES_IF_BROKEN = (0.02, 0.2, 1.0, 4.0)


def retry_config(*, is_patient: bool) -> dict[str, Any]:
    """obstore's setting of that name, for users who give none."""
    if not is_patient:
        return {"retry_timeout": timedelta(seconds=_QUICK_SECONDS)}
    # With the default base of 2, obstore's random pauses hardly grow.
    backoff = {"base": 4, "max_backoff": timedelta(seconds=_LONGEST_PAUSE)}
    return {"max_retries": 10_000, "retry_timeout": timedelta(seconds=PATIENCE_SECONDS), "backoff": backoff}


class Health:
    """What the requests to one bucket have learned of it. Threads share it; a lost update only shifts a deadline."""

    def __init__(self) -> None:
        self.has_answered = False
        #: When the first and the latest of the requests were sent that were throttled with no success between them.
        self._spell: tuple[float, float] | None = None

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


class Retries:
    """The repeats of one request. Every request of zckpt's can be repeated."""

    def __init__(self, health: Health, *, is_patient: bool) -> None:
        self._health = health
        self._is_patient = is_patient
        self._started = self._sent = time.monotonic()
        self._pauses_if_broken = list(_PAUSES_IF_BROKEN)
        self._pause = _FIRST_PAUSE

    def wait(self, error: Exception) -> bool:
        """Pause before the next try, and return True; or return False if there is to be none."""
        pause = self._pause_after(str(error))
        if pause is None:
            return False
        time.sleep(pause)
        self._sent = time.monotonic()
        return True

    def _pause_after(self, text: str) -> float | None:
        if _THROTTLED.search(text):
            return self._pause_if_throttled()
        if "TimedOut" in text and not self._health.has_answered:
            return None  # whatever listens there may be no store
        if _BROKEN.search(text) and self._pauses_if_broken:
            return self._pauses_if_broken.pop(0)
        return None

    def _pause_if_throttled(self) -> float | None:
        # The whole spell counts, or the clean-up after a save that gave up would wait as long again.
        since = min(self._started, self._health.note_throttled(self._sent))
        if not self._is_patient or time.monotonic() - since >= PATIENCE_SECONDS:
            return None
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        return random.SystemRandom().uniform(pause / 2, pause)  # ranks seed alike, and the state of `random` is theirs
