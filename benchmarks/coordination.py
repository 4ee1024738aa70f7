"""A SIMULATION: what ranks pay to connect, vote and give up, counted while the real communicator runs for each.

The ranks take turns in one process. gloo's sockets are queues, and the store answers as if every rank had already
come, so what ranks ask again while they wait is not counted.
"""

import contextlib
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from msgspec import json, msgpack

from benchmarks.harness import table
from zckpt import threads
from zckpt.engine.ranks.votes import Ballot, Reply
from zckpt.torch.ranks import edges, internals, network
from zckpt.torch.ranks.channel import Channel
from zckpt.torch.ranks.gloo import GlooCommunicator
from zckpt.torch.ranks.meeting import Meeting
from zckpt.torch.ranks.roster import Address, Verdict

LOOPBACK = "127.0.0.1"
PHASE = "write"


class _Store(dist.Store):
    """Counts requests, and the bytes of their keys and values, for the rank whose turn it is."""

    def __init__(self, size: int, record: bytes) -> None:
        super().__init__()
        self.rank = 0
        self.requests: Counter[int] = Counter()
        self.bytes: Counter[int] = Counter()
        self._values: dict[str, bytes] = {}
        #: What ranks that have not had their turn would have written, by a part of the key.
        self._foreseen = {
            "/welcome": f"1 {size}".encode(),
            "/full": b"1",
            "/address/": json.encode(Address(LOOPBACK, network.stack_name())),
            "/edge/": record,
        }

    def _count(self, key: str, *values: bytes) -> None:
        self.requests[self.rank] += 1
        self.bytes[self.rank] += len(key) + sum(map(len, values))

    def _value(self, key: str) -> bytes | None:
        return next((value for part, value in self._foreseen.items() if part in key), self._values.get(key))

    def set(self, key: str, value: bytes) -> None:
        self._count(key, value)
        self._values[key] = value

    def append(self, key: str, value: bytes) -> None:
        self._count(key, value)

    def get(self, key: str) -> bytes:
        self._count(key, self._value(key))
        return self._value(key)

    def check(self, keys: list[str]) -> bool:
        self._count(keys[0], b"\1")
        return self._value(keys[0]) is not None

    def add(self, key: str, amount: int) -> int:
        self._count(key, bytes(16))
        self._values[key] = str(int(self._values.get(key, 0)) + amount).encode()
        return int(self._value(key))

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        self._values.setdefault(key, value)
        self._count(key, value, self._value(key))
        return self._value(key)


class _Wires:
    """Stands in for gloo, and counts each rank's connections and messages."""

    def __init__(self, record: bytes) -> None:
        self.connections: Counter[int] = Counter()
        self.messages: Counter[int] = Counter()
        self._record = record
        self._queues: dict[tuple[int, int, int], deque[torch.Tensor]] = defaultdict(deque)

    def connect(self, rank: int, peer: int, meeting: Meeting) -> Any:
        """As gloo does, publish one record and read the peer's."""
        self.connections[rank] += 1
        meeting.set(f"0/{rank > peer:d}", self._record)
        meeting.get(f"0/{peer > rank:d}")

        def send(tensors: list[torch.Tensor], _: int, tag: int) -> Any:
            self.messages[rank] += 1
            self._queues[rank, peer, tag].append(tensors[0])
            return SimpleNamespace(wait=lambda _: None)

        def recv(tensors: list[torch.Tensor], _: int, tag: int) -> Any:
            self.messages[rank] += 1
            return SimpleNamespace(wait=lambda _: tensors[0].copy_(self._queues[peer, rank, tag].popleft()))

        return SimpleNamespace(send=send, recv=recv)


class _Done:
    """A task that needs no thread."""

    def __init__(self, work: Any) -> None:
        work()

    def has_ended(self, patience: float = 0.0) -> bool:
        return True

    def check(self) -> None:
        pass


def _gloo_record() -> bytes:
    """What the real gloo writes to the store for one end of a connection."""
    written, called_off = [], threading.Event()
    called_off.set()
    store = SimpleNamespace(set=lambda key, value: written.append(value), check=lambda keys: False)
    meeting = Meeting(store, called_off, 0.0)
    with contextlib.suppress(RuntimeError):
        internals.gloo_pair(meeting, 0, internals.gloo_device(LOOPBACK), timedelta(seconds=1))
    (record,) = written
    return record


@contextlib.contextmanager
def _without_network(wires: _Wires) -> Iterator[None]:
    def make_group(own: edges.Edges, edge: Any, timeout: float) -> None:
        edge.group = wires.connect(own._rank, edge.peer, edge.meeting)

    machine, stack = network.machine_name(), network.stack_name()
    with (
        mock.patch.object(edges.Edges, "_make_group", make_group),
        mock.patch.multiple(edges, Task=_Done, _require_descriptors=lambda count: None),
        mock.patch.multiple(network, machine_name=lambda: machine, stack_name=lambda: stack),
        mock.patch.multiple(network, choose_address=lambda *_, **__: LOOPBACK),
        mock.patch.multiple(internals, gloo_device=lambda address: None),
        mock.patch.multiple(threads, note_neighbours=lambda **_: None),
    ):
        yield


def _time_out(channels: list[Channel], store: _Store) -> None:
    """The last rank is late. Those above it wait for their children, and all others for their parents."""
    size = len(channels)
    awaited = {rank: [(rank - 1) // 2] for rank in range(size - 1)}
    above = size - 1
    while above:
        above = (above - 1) // 2
        awaited[above] = [child for child in (2 * above + 1, 2 * above + 2) if child < size]
    for store.rank, peers in awaited.items():
        channels[store.rank].roster.give_up(peers)
    store.rank = 0
    late = channels[0].roster.late_ranks(awaited[0], grace=0)
    assert late == [size - 1]
    channels[0].roster.end(Verdict("x" * 200))  # about as long as the real text
    for store.rank in awaited:
        assert channels[store.rank].roster.verdict()


def _row(size: int) -> list[object]:
    record = _gloo_record()
    store, wires = _Store(size, record), _Wires(record)
    ballot, reply = msgpack.encode(Ballot(PHASE, 600.0)), msgpack.encode(Reply())
    with _without_network(wires):
        channels = [Channel(dist.PrefixStore("zckpt/main", store), rank, size) for rank in range(size)]
        ranks = [GlooCommunicator(channel, 600.0) for channel in channels]
        for store.rank in reversed(range(size)):
            gathered = ranks[store.rank].gather(ballot, PHASE)
        assert gathered == [ballot] * size
        for store.rank in range(size):
            assert ranks[store.rank].broadcast(b"" if store.rank else reply, PHASE) == reply
        requests, connecting = max(store.requests.values()), store.bytes.total()
        _time_out(channels, store)
    most = [max(wires.connections.values()), max(wires.messages.values()), requests]
    return [f"{size:,}", *most, f"{connecting / 1e6:.2f}", f"{(store.bytes.total() - connecting) / 1e6:.2f}"]


def coordination_table(sizes: tuple[int, ...]) -> str:
    """The most that any rank pays, and the store's traffic for all ranks together."""
    header = [
        "Ranks",
        "Connections per rank",
        "Messages per rank and vote",
        "Store requests per rank",
        "Store traffic to connect, MB",
        "Store traffic after a timeout, MB",
    ]
    return table(header, [_row(size) for size in sizes])
