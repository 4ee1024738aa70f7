"""What the ranks tell one another through the job's store: that they are here, and whose fault a failure was.

torchrun keeps its store across restarts, so any key may be left from an earlier life of the job. Each set of
connections therefore has a session, a prefix that has never been used, which the ranks learn from a live rank 0.
"""

import time
from collections.abc import Callable

import msgspec
import torch.distributed as dist


class Verdict(msgspec.Struct, frozen=True):
    text: str
    is_death: bool = False


class Roster:
    """Never blocks inside the store, since the job's other threads share its one connection."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._session: dist.Store | None = None
        self._exchanges = 0

    def convene(self, deadline: float) -> dist.Store | None:
        """Start a session with all ranks. None if some did not come in time."""
        self._session, self._exchanges = None, 0
        store = self._store
        ticket = store.add("tickets", 1)

        def is_welcome() -> bool:
            # A welcome that counts this ticket was written after the ticket was drawn, and so is not stale.
            number, tickets = map(int, store.compare_set("welcome", "", "0 0").split())
            if tickets >= ticket:
                self._session = dist.PrefixStore(f"session/{number}", store)
            return tickets >= ticket

        def welcome() -> None:
            if self._rank == 0:
                store.set("welcome", f"{ticket} {store.add('tickets', 0)}")

        welcome()
        if not _poll(is_welcome, deadline):
            return None
        session = self._session
        assert session is not None
        self.arrive()
        session.add("joined", 1)

        def is_settled() -> bool:
            if self.verdict() or session.add("joined", 0) == self._size:
                return True
            welcome()
            return False

        return session if _poll(is_settled, deadline) and not self.verdict() else None

    def arrive(self) -> None:
        """Note that this rank has reached the next exchange."""
        assert self._session is not None
        self._exchanges += 1
        self._session.set(f"arrived/{self._rank}", str(self._exchanges))

    def verdict(self) -> Verdict | None:
        """Why the session ended, if it has."""
        return msgspec.json.decode(text, type=Verdict) if (text := self._read("verdict")) else None

    def end(self, verdict: Verdict) -> Verdict:
        """The first verdict stands, so that all ranks give the same."""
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

    def culprit(self, grace: float) -> tuple[int, bool]:
        """Follow the accusations to a rank that makes none. A live one has `grace` seconds to make its own.

        Also says whether that rank died: on the way to it, connections closed but nobody's time ran out.
        """
        _poll(lambda: self.verdict() is not None, time.monotonic() + grace)
        rank, late = self._rank, None
        visited = set()
        while rank not in visited:
            visited.add(rank)
            if (accusation := self._read(f"accused/{rank}")) is None:
                return rank, late is None
            rank, is_late = map(int, accusation.split())
            late = rank if is_late else late
        return rank if late is None else late, False  # a circle: one gave up on another, who then found it gone

    def _read(self, key: str) -> str | None:
        return self._session.get(key).decode() if self._session and self._session.check([key]) else None


def _poll(is_done: Callable[[], bool], deadline: float) -> bool:
    delay = 0.001
    while not is_done():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(delay, left))
        delay = min(1.5 * delay, 0.1)
    return True
