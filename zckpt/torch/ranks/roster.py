"""What the ranks tell one another through the job's store: that they are here, and whose fault a failure was.

torchrun keeps its store across restarts, so any key may be left from an earlier life of the job. Each set of
connections therefore has a session, a prefix that has never been used, which the ranks learn from a live rank 0.

| Key | Holds |
|---|---|
| `tickets` | A counter. Each rank draws a ticket from it when it wants a session |
| `welcome` | From rank 0: its own ticket, which numbers the session, and how many tickets it has seen drawn |
| `session/N/joined` | How many ranks are in the session |
| `session/N/arrived/RANK` | How many exchanges the rank has reached |
| `session/N/accused/RANK` | Whom the rank was waiting for when it gave up, and whether its time had run out |
| `session/N/verdict` | Why the session ended |
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import torch.distributed as dist


class Verdict(msgspec.Struct, frozen=True):
    """Why a session ended: the text of the error that all ranks raise."""

    text: str
    is_death: bool = False


class Culprit(NamedTuple):
    """The rank that the others were waiting for. If it is not dead, it is late."""

    rank: int
    is_dead: bool


class Roster:
    """One rank's view of these keys. It never blocks inside the store, whose one connection other threads share."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._session: dist.Store | None = None
        self._exchanges = 0

    def start_session(self, deadline: float) -> dist.Store | None:
        """Start a session with all ranks. None if some did not come in time."""
        self._session, self._exchanges = None, 0
        store = self._store
        ticket = store.add("tickets", 1)

        def welcome() -> None:
            if self._rank == 0:
                store.set("welcome", f"{ticket} {store.add('tickets', 0)}")

        def is_welcome() -> bool:
            # Unlike `get`, `compare_set` does not wait for a key that is absent.
            number, tickets_seen = map(int, store.compare_set("welcome", "", "0 0").split())
            if tickets_seen < ticket:  # written before this ticket was drawn, perhaps in an earlier life of the job
                return False
            self._session = dist.PrefixStore(f"session/{number}", store)
            return True

        welcome()
        if not _poll(is_welcome, deadline):
            return None
        session = self._session
        assert session is not None
        self.arrive()
        session.add("joined", 1)

        def is_full_or_ended() -> bool:
            if self.verdict() or session.add("joined", 0) == self._size:
                return True
            welcome()  # again, for the tickets that were drawn since
            return False

        if _poll(is_full_or_ended, deadline) and not self.verdict():
            return session
        return None

    def arrive(self) -> None:
        """Note that this rank has reached the next exchange."""
        assert self._session is not None
        self._exchanges += 1
        self._session.set(f"arrived/{self._rank}", str(self._exchanges))

    def verdict(self) -> Verdict | None:
        """Why the session ended, if it has."""
        text = self._read("verdict")
        return msgspec.json.decode(text, type=Verdict) if text else None

    def end(self, verdict: Verdict) -> Verdict:
        """End the session, and return its verdict. The first one stands, so that all ranks give the same."""
        if self._session:
            self._session.compare_set("verdict", "", msgspec.json.encode(verdict).decode())
        return self.verdict() or verdict

    def accuse(self, peer: int, *, is_late: bool) -> None:
        """Note whom this rank was waiting for, when its time ran out or the connection closed."""
        if self._session:
            self._session.set(f"accused/{self._rank}", f"{peer} {is_late:d}")

    def behind(self) -> list[int]:
        """The ranks that have not come as far as this one, and are not known to have waited for another."""
        if self._session is None:
            return [0]
        return [
            rank
            for rank in range(self._size)
            if int(self._read(f"arrived/{rank}") or 0) < self._exchanges and not self._read(f"accused/{rank}")
        ]

    def culprit(self, grace: float) -> Culprit:
        """Follow the accusations to a rank that makes none. A live one has `grace` seconds to make its own.

        That rank is dead if, on the way to it, connections closed but nobody's time ran out.
        """
        _poll(lambda: self.verdict() is not None, time.monotonic() + grace)
        rank = self._rank
        last_late: int | None = None
        visited = set()
        while rank not in visited:
            visited.add(rank)
            accusation = self._read(f"accused/{rank}")
            if accusation is None:
                return Culprit(rank, is_dead=last_late is None)
            rank, is_late = map(int, accusation.split())
            if is_late:
                last_late = rank
        # A circle: one rank gave up on another, which then found it gone.
        return Culprit(rank if last_late is None else last_late, is_dead=False)

    def _read(self, key: str) -> str | None:
        if self._session and self._session.check([key]):
            return self._session.get(key).decode()
        return None


def _poll(is_done: Callable[[], bool], deadline: float) -> bool:
    """Whether `is_done` came true in time."""
    delay = 0.001
    while not is_done():
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        time.sleep(min(delay, left))
        delay = min(1.5 * delay, 0.1)
    return True
