"""What the ranks tell one another through the job's store: that they are here, and whose fault a failure was.

torchrun keeps its store across restarts, so any key may be left from an earlier life of the job. Each set of
connections therefore has a session, a prefix that has never been used, which the ranks learn from a live rank 0.

A rank reads and writes a fixed number of small keys when a session starts, and again if it fails. Otherwise it only
looks whether the session has failed: once in a call, and now and then in a long wait. A failure's judge reads more.

| Key | Holds |
|---|---|
| `tickets` | A counter. Each rank draws a ticket from it when it wants a session |
| `welcome` | From rank 0: its own ticket, which numbers the session, and how many tickets it has seen drawn |
| `session/N/joined`, `names`, `full` | How many ranks are in the session, which, and whether that is all |
| `session/N/place/PLACE` | How many ranks share a machine, a set of cores or a network stack |
| `session/N/landmark` | The address of some rank, if one has any but loopback |
| `session/N/address/RANK` | Where the rank listens |
| `session/N/edge/LOW-HIGH/` | gloo's two records for the connection between these ranks, and a receipt for each |
| `session/N/failed` | How many ranks have given up. The first is the judge |
| `session/N/awaited/RANK` | Whom the rank was waiting for when it gave up |
| `session/N/verdict` | Why the session ended |
"""

import time
from collections.abc import Callable, Sequence

import msgspec
import torch.distributed as dist

# Ranks that wait ask the store less and less often: in the end this many times a second between them all, but
# each at least as often as the second of these delays says.
_POLLS_PER_SECOND = 4000
_MIN_LAST_DELAY, _MAX_LAST_DELAY = 0.1, 2.0


class Verdict(msgspec.Struct, frozen=True):
    """Why a session ended: the text of the error that all ranks raise."""

    text: str
    is_death: bool = False


class Address(msgspec.Struct, frozen=True, array_like=True):
    """Where a rank listens."""

    host: str
    #: A loopback address leads to the rank only from the same `network.stack_name()`.
    stack: str


class Roster:
    """One rank's view of these keys. It never blocks inside the store, whose one connection other threads share."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._session: dist.Store | None = None
        #: The longest time between two looks at the store.
        self.last_delay = min(max(size / _POLLS_PER_SECOND, _MIN_LAST_DELAY), _MAX_LAST_DELAY)

    def start_session(self, places: Sequence[str], landmark: str | None, deadline: float) -> dist.Store | None:
        """None if some ranks did not come in time. Each is counted in its `places`, and may offer a landmark."""
        self._session = None
        store = self._store
        ticket = store.add("tickets", 1)

        def is_welcome() -> bool:
            # Unlike `get`, `compare_set` does not wait for a key that is absent.
            number, tickets_seen = map(int, store.compare_set("welcome", "", "0 0").split())
            if tickets_seen < ticket:  # written before this ticket was drawn, perhaps in an earlier life of the job
                return False
            self._session = dist.PrefixStore(f"session/{number}", store)
            return True

        def is_full_or_failed() -> bool:
            # Rank 0 counts the tickets first, so it welcomes none that was drawn after this session had failed.
            tickets = store.add("tickets", 0) if self._rank == 0 else 0
            if self.has_failed() or self._has("full"):
                return True
            if self._rank == 0:
                store.set("welcome", f"{ticket} {tickets}")
            return False

        if self._rank == 0:
            store.set("welcome", f"{ticket} {store.add('tickets', 0)}")
        if not self.poll(is_welcome, deadline):
            return None
        self._join(places, landmark)
        if self.poll(is_full_or_failed, deadline) and not self.has_failed():
            return self._session
        return None

    def _join(self, places: Sequence[str], landmark: str | None) -> None:
        assert self._session is not None
        for place in places:
            self._session.add(f"place/{place}", 1)
        if landmark:
            self._session.compare_set("landmark", "", landmark)
        self._session.append("names", f"{self._rank} ")  # type: ignore[attr-defined, unused-ignore]
        if self._session.add("joined", 1) == self._size:
            self._session.set("full", "1")

    def ranks_in(self, place: str) -> int:
        """How many ranks have joined with this place."""
        return self._count(f"place/{place}")

    def landmark(self) -> str | None:
        """The first address that a rank offered."""
        return self._read("landmark")

    def absent(self) -> list[int]:
        """The ranks that have not joined. Without a welcome, that is rank 0 as far as this rank can tell."""
        if self._session is None:
            return [0]
        present = set(map(int, (self._read("names") or "").split()))
        return [rank for rank in range(self._size) if rank not in present]

    def publish(self, address: Address) -> None:
        """Say where this rank listens."""
        assert self._session is not None
        self._session.set(f"address/{self._rank}", msgspec.json.encode(address).decode())

    def address_of(self, peer: int, deadline: float) -> Address | None:
        """Where a rank listens. None if the time runs out, or the session fails, before it has said so."""
        key = f"address/{peer}"
        self.poll(lambda: self._has(key) or self.has_failed(), deadline)
        text = self._read(key)
        return msgspec.json.decode(text, type=Address) if text else None

    def has_failed(self) -> bool:
        """Whether any rank has given up."""
        return self._has("failed")  # adding zero would be a write, which in a FileStore every rank must read

    def give_up(self, awaited: Sequence[int]) -> int:
        """Note whom this rank was waiting for. Returns how many ranks have given up before it."""
        if self._session is None:
            return 0
        self._session.set(f"awaited/{self._rank}", msgspec.json.encode(awaited).decode())
        return self._session.add("failed", 1) - 1

    def late_ranks(self, awaited: Sequence[int], grace: float) -> list[int]:
        """The ranks that held up this one, which was waiting for `awaited`, or that held up rank 0.

        Ranks that were waiting have `grace` seconds to say so. In a circle, the first ranks are taken to be late.
        """
        deadline = time.monotonic() + grace
        late = self._follow(awaited, deadline)
        late |= self._follow(self._awaited_by(0) or [], deadline)
        return sorted(late or awaited)

    def _follow(self, awaited: Sequence[int], deadline: float) -> set[int]:
        """Follow who was waiting for whom, from these ranks to those that were waiting for nobody, or do not say."""
        late, silent, seen = set(), set(awaited), set(awaited)

        def have_all_spoken() -> bool:
            unread = list(silent)
            while unread:
                rank = unread.pop()
                peers = self._awaited_by(rank)
                if peers is None:
                    continue
                if not peers:
                    late.add(rank)
                new = set(peers) - seen
                silent.remove(rank)
                silent.update(new)
                seen.update(new)
                unread.extend(new)
            return not silent

        self.poll(have_all_spoken, deadline)
        return late | silent

    def _awaited_by(self, rank: int) -> list[int] | None:
        text = self._read(f"awaited/{rank}")
        return None if text is None else msgspec.json.decode(text, type=list[int])

    def verdict(self) -> Verdict | None:
        """Why the session ended, if that is known."""
        text = self._read("verdict")
        return msgspec.json.decode(text, type=Verdict) if text else None

    def end(self, verdict: Verdict) -> Verdict:
        """End the session, and return its verdict. The first one stands, so that all ranks give the same."""
        if self._session is None:
            return verdict
        standing = self._session.compare_set("verdict", "", msgspec.json.encode(verdict).decode())
        return msgspec.json.decode(standing, type=Verdict)

    def poll(self, is_done: Callable[[], bool], deadline: float) -> bool:
        """Whether `is_done` came true in time."""
        delay = self.last_delay / 100
        while not is_done():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            time.sleep(min(delay, left))
            delay = min(1.5 * delay, self.last_delay)
        return True

    def _count(self, key: str) -> int:
        return self._session.add(key, 0) if self._session else 0

    def _has(self, key: str) -> bool:
        return self._session is not None and self._session.check([key])

    def _read(self, key: str) -> str | None:
        if self._session and self._has(key):
            return self._session.get(key).decode()
        return None
