"""The block exchange, over a transport that buffers nothing."""

import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from zckpt.engine.ranks import exchange
from zckpt.engine.ranks.exchange import Exchange, Hop

PATIENCE = 60


class Network:
    """A send is done only once its receive has begun."""

    def __init__(self):
        self.changed = threading.Condition()
        self.sends, self.receives = defaultdict(list), defaultdict(list)
        self.abandoned = []
        self.open_bytes, self.most_open_bytes = defaultdict(int), 0

    def communicator(self, rank):
        return SimpleNamespace(
            rank=rank,
            send=lambda data, peer: self._start(rank, self.sends, (rank, peer), data),
            receive=lambda into, peer: self._start(rank, self.receives, (peer, rank), into),
            abandon=lambda: self.abandoned.append(rank),
        )

    def _start(self, rank, side, link, memory):
        with self.changed:
            number = len(side[link])
            side[link].append(memory)
            self.open_bytes[rank] += len(memory)
            self.most_open_bytes = max(self.most_open_bytes, self.open_bytes[rank])

            def has_both_ends():
                return min(len(self.sends[link]), len(self.receives[link])) > number

            if has_both_ends():
                self.receives[link][number][:] = self.sends[link][number]
                self.changed.notify_all()

        def wait():
            with self.changed:
                assert self.changed.wait_for(has_both_ends, PATIENCE), "deadlock"
                self.open_bytes[rank] -= len(memory)

        return SimpleNamespace(wait=wait)


def journeys(size, count, seed):
    """Messages with their bytes and each rank's hop: random trees over some of the ranks."""
    chance = random.Random(seed)
    found = []
    for _ in range(count):
        data = chance.randbytes(chance.randint(1, 40))
        ranks = chance.sample(range(size), chance.randint(2, size))
        sources = {rank: chance.choice(ranks[:at]) if at else None for at, rank in enumerate(ranks)}
        targets = {rank: [other for other in ranks if sources[other] == rank] for rank in ranks}
        found.append((data, {rank: Hop(len(data), sources[rank], targets[rank]) for rank in ranks}))
    return found


def on_network(network, size, messages, play):
    def run(rank):
        own = [(data, hops[rank]) for data, hops in messages if rank in hops]
        return play(rank, network.communicator(rank), [data for data, _ in own], [hop for _, hop in own])

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("window", [1, 100, 10_000])
def test_every_rank_gets_its_messages_in_order_with_a_bounded_window_and_no_deadlock(monkeypatch, window):
    monkeypatch.setattr(exchange, "_WINDOW_BYTES", window)

    def play(rank, communicator, expected, hops):
        found = Exchange(communicator, hops, lambda number: memoryview(expected[number]))
        assert [(number, bytes(data)) for number, data in found] == list(enumerate(expected))

    network = Network()
    on_network(network, 6, journeys(6, 200, seed=window), play)
    assert not any(network.open_bytes.values())
    assert network.most_open_bytes <= 2 * (window + 40) * 5


@pytest.mark.parametrize("fault", ["produce raises", "wrong size", "caller aborts"])
def test_a_rank_that_fails_still_passes_messages_on_and_sends_zeros_for_its_own(monkeypatch, fault):
    monkeypatch.setattr(exchange, "_WINDOW_BYTES", 100)
    messages = journeys(4, 60, seed=0)

    def play(rank, communicator, expected, hops):
        if rank != 1:
            return [bytes(data) for _, data in Exchange(communicator, hops, lambda at: memoryview(expected[at]))]
        if fault == "caller aborts":
            return Exchange(communicator, hops, None).abort()
        with pytest.raises(ZeroDivisionError if fault == "produce raises" else ValueError):
            list(Exchange(communicator, hops, lambda _: 1 / 0 if fault == "produce raises" else memoryview(bytes(99))))

    network = Network()
    found = on_network(network, 4, messages, play)
    for rank in (0, 2, 3):
        assert found[rank] == [
            bytes(len(data)) if 1 in hops and hops[1].source is None else data
            for data, hops in messages
            if rank in hops
        ]
    assert network.abandoned == []


def test_a_rank_that_cannot_go_on_tells_the_others():
    network = Network()
    with pytest.raises(MemoryError):
        list(Exchange(network.communicator(1), [Hop(1 << 60, source=0)], None))
    assert network.abandoned == [1]
