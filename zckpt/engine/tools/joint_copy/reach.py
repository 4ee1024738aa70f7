"""Whether this rank can write to the destination. Where rank 0 can read all files, no other rank has to."""

import time

from zckpt.engine.results import log
from zckpt.storage.base import Storage
from zckpt.threads import run_within

# A firewall that drops packets makes a store's client try for minutes.
_ANSWER_SECONDS = 10.0
_PAUSE_SECONDS = 600.0


class Reach:
    """One rank's experience with a destination. After a failure it sits out for a while, so that copies do not wait."""

    def __init__(self) -> None:
        self._next_try = time.monotonic()

    def can_join(self, destination: Storage, ticket: str) -> bool:
        """Whether the attempt is found from here, and soon."""
        if time.monotonic() < self._next_try:
            return False
        try:
            run_within(lambda: destination.join(ticket).close(), _ANSWER_SECONDS)
        except Exception as error:
            self.note_failure(destination, str(error))
            return False
        return True

    def note_failure(self, destination: Storage, problem: str) -> None:
        """Leave the next copies to the other ranks."""
        self._next_try = time.monotonic() + _PAUSE_SECONDS
        log.info("This rank cannot send to %s, so others send its files: %s", destination.url, problem)
