"""Whether this rank can write to the destination. Where rank 0 can read all files, no other rank has to."""

import contextlib
import threading
import time

from zckpt.engine.results import log
from zckpt.storage.base import Storage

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
        outcomes: list[str | None] = []

        def look() -> None:
            try:
                destination.join(ticket).close()
            except Exception as error:
                outcomes.append(str(error))
            else:
                outcomes.append(None)

        thread = threading.Thread(target=look, name="zckpt-reach", daemon=True)
        with contextlib.suppress(RuntimeError):  # see `threads.run_all`
            thread.start()
            thread.join(_ANSWER_SECONDS)
        problem = outcomes[0] if outcomes else f"no answer within {_ANSWER_SECONDS:g} s"
        if problem is not None:
            self.note_failure(destination, problem)
        return problem is None

    def note_failure(self, destination: Storage, problem: str) -> None:
        """Leave the next copies to the other ranks."""
        self._next_try = time.monotonic() + _PAUSE_SECONDS
        log.info("This rank cannot send to %s, so others send its files: %s", destination.url, problem)
