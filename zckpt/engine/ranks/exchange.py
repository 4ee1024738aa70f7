"""The block exchange: move many messages between ranks, with a bounded window of memory.

A message begins on one rank, and may be passed on by those that receive it. Each rank lists its hops, which are its
parts in the messages' journeys. Sizes and routes come from a plan, so nothing travels but the bytes themselves.

All ranks must list the messages in one global order. Starting a transfer never blocks, and they wait for transfers
in that order, so the earliest message that is still under way always has all of its ranks at it: there is no deadlock.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zckpt.engine.ranks.communicator import Communicator, InFlight
from zckpt.errors import CheckpointError

# The bounds on what a rank begins ahead of its caller, and again on what it is still sending behind the caller.
_WINDOW_BYTES = 16 << 20
_WINDOW_HOPS = 128


class Hop(NamedTuple):
    """One rank's part in the journey of one message."""

    nbytes: int
    #: The rank that it comes from; None if it begins here.
    source: int | None
    #: The ranks that it goes on to.
    targets: Sequence[int] = ()


@dataclass
class _Message:
    number: int
    hop: Hop
    data: memoryview | None = None
    arrival: InFlight | None = None
    departures: list[InFlight] = field(default_factory=list)


class _Window:
    """A queue of messages that knows when it is full."""

    def __init__(self) -> None:
        self._messages: deque[_Message] = deque()
        self._nbytes = 0

    def __bool__(self) -> bool:
        return bool(self._messages)

    @property
    def is_full(self) -> bool:
        return self._nbytes >= _WINDOW_BYTES or len(self._messages) >= _WINDOW_HOPS

    def add(self, message: _Message) -> None:
        self._messages.append(message)
        self._nbytes += message.hop.nbytes

    def take_oldest(self) -> _Message:
        message = self._messages.popleft()
        self._nbytes -= message.hop.nbytes
        return message


class Exchange:
    """Iterating yields the number and the bytes of each hop, in order. The bytes must not be written to.

    `produce` is called, in order, with the number of each hop that begins here. Other ranks wait for this one, so
    iterate to the end or call `abort`. If `produce` fails, the exchange aborts and then raises that error.

    A rank that has aborted sends zeros in place of its own messages. So a vote must follow, in which it fails.
    """

    def __init__(self, communicator: Communicator, hops: Sequence[Hop], produce: Callable[[int], memoryview]) -> None:
        self._communicator, self._hops, self._produce = communicator, hops, produce
        self._is_aborted = False
        self._failure: Exception | None = None
        #: The messages that have been begun, and whose sending has not.
        self._unsent: deque[_Message] = deque()
        self._messages = self._run()

    def __iter__(self) -> Iterator[tuple[int, memoryview]]:
        return self._messages

    def abort(self) -> None:
        """Play the rest of the exchange for the sake of the other ranks, producing and keeping nothing."""
        self._is_aborted = True
        for _ in self._messages:
            pass

    def _run(self) -> Iterator[tuple[int, memoryview]]:
        try:
            yield from self._move_messages()
        except Exception as error:
            # The other ranks know of the communicator's own errors. After a MemoryError, say, they would go on waiting.
            if not isinstance(error, CheckpointError):
                self._communicator.abandon()
            raise
        if self._failure:
            raise self._failure

    def _move_messages(self) -> Iterator[tuple[int, memoryview]]:
        upcoming = deque(enumerate(self._hops))
        ahead, behind = _Window(), _Window()
        while upcoming or ahead:
            while upcoming and not ahead.is_full:
                ahead.add(self._begin(*upcoming.popleft()))
            message = ahead.take_oldest()
            if message.arrival:
                message.arrival.wait()
                message.arrival = None
                self._send_what_is_ready()
            if message.departures:
                behind.add(message)
            if not self._is_aborted:
                assert message.data is not None
                yield message.number, message.data
            while behind.is_full:
                _wait_until_sent(behind.take_oldest())
        while behind:
            _wait_until_sent(behind.take_oldest())

    def _begin(self, number: int, hop: Hop) -> _Message:
        message = _Message(number, hop)
        if hop.source is not None:
            message.data = np.empty(hop.nbytes, np.uint8).data
            message.arrival = self._communicator.receive(message.data, hop.source)
        if hop.source is None or hop.targets:
            self._unsent.append(message)
            self._send_what_is_ready()
        return message

    def _send_what_is_ready(self) -> None:
        """Sends keep their order, so none overtakes a message that has yet to arrive here."""
        while self._unsent and self._unsent[0].arrival is None:
            message = self._unsent.popleft()
            if message.data is None:
                message.data = self._own_bytes(message)
            message.departures = [self._communicator.send(message.data, peer) for peer in message.hop.targets]

    def _own_bytes(self, message: _Message) -> memoryview:
        if not self._is_aborted:
            try:
                data = self._produce(message.number)
                if data.nbytes != message.hop.nbytes:
                    raise ValueError(f"a message has {data.nbytes} bytes, where {message.hop.nbytes} were planned")
                return data
            except Exception as error:
                self._is_aborted, self._failure = True, error
        return np.zeros(message.hop.nbytes, np.uint8).data


def _wait_until_sent(message: _Message) -> None:
    for departure in message.departures:
        departure.wait()
