"""The store that gloo is given when it connects two ranks."""

import math
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist


class Meeting(dist.Store):
    """Each of the two ranks sets one key, with its address, and reads both. gloo connects only once both are there.

    The job's store would wait for a key with its one connection locked. That would stop all other edges of this rank,
    and could not be called off. This one polls.
    """

    def __init__(self, store: dist.Store, called_off: threading.Event, last_delay: float) -> None:
        super().__init__()
        self._store, self._called_off, self._last_delay = store, called_off, last_delay
        self._values: dict[str, bytes] = {}
        self._met_at: float | None = None
        #: When to stop waiting for the other rank, if no thread is free to call that off.
        self.deadline = math.inf

    def seconds_since(self) -> float:
        """Since both ranks were first seen to have the other's address. Until then, a delay is not the network's."""
        if self._met_at is None:
            receipts = [f"{key}/read" for key in list(self._values)]
            if len(receipts) < 2 or not self._store.check(receipts):
                return 0.0
            self._met_at = time.monotonic()
        return time.monotonic() - self._met_at

    def set(self, key: str, value: str | bytes) -> None:
        """Publish this rank's address."""
        self._values[key] = value.encode() if isinstance(value, str) else value
        self._store.set(key, value)  # type: ignore[arg-type, unused-ignore]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Return once the keys are set. The rank's own deadline applies, by way of `called_off`, and not gloo's."""
        for key in keys:
            self.get(key)

    def get(self, key: str) -> bytes:
        """A key's value, once it has one."""
        delay = self._last_delay / 100
        while key not in self._values:
            if self._store.check([key]):
                self._values[key] = self._store.get(key)
                self._store.set(f"{key}/read", "")
            elif self._called_off.wait(delay):
                raise RuntimeError("the session has ended")
            elif time.monotonic() > self.deadline:
                raise RuntimeError("it did not connect within the timeout")
            delay = min(1.5 * delay, self._last_delay)
        return self._values[key]
