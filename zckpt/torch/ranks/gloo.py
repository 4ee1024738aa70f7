"""zckpt's own gloo group beside the job's, so that checkpoints never interleave with training's collectives.

Only sends and receives are used. A failure then has a peer to blame, and no tensor is left with one of gloo's worker
threads, which would abort the process by freeing it while the interpreter shuts down.

gloo says little about a failure, and a closed connection may just be a rank that gave up on a third. So a rank whose
transfer fails notes in the `Roster` whom it was waiting for, and closes its connections, which makes the others fail
and do the same. The first to work out who is at fault records a verdict, and all raise it. The next call reconnects.
"""

import contextlib
import math
import struct
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from zckpt.engine.ranks.communicator import InFlight
from zckpt.engine.ranks.failures import rank_names
from zckpt.errors import CheckpointError
from zckpt.torch import internals
from zckpt.torch.ranks.roster import Roster, Verdict

# A receiver must know the size beforehand. So a message begins with a frame of fixed size, which holds its length and
# its first bytes, and most messages end there.
_FRAME_BYTES = 1024
_LENGTH = struct.Struct("<Q")
# How long a rank that hung up has to say why, before it counts as dead.
_GRACE_SECONDS = 2.0
# After a death the next call cannot succeed unless the network was at fault, so it does not wait for the timeout.
_REVIVAL_SECONDS = 5.0
_FIRST_TAG, _REST_TAG, _SLIVER_TAG = range(3)


@dataclass(eq=False)
class _Work:
    """The one reference to a gloo transfer, so that it can be dropped."""

    handle: Any
    peer: int


@dataclass
class _InFlight:
    wait: Callable[[], None]


class _Channel:
    """The connections of one group for one purpose. After a failure they are made anew."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        store = dist.PrefixStore(f"zckpt/{name}", internals.group_store(group))
        self.roster = Roster(store, group.rank(), group.size())
        self.gloo: Any = None
        self.works: set[_Work] = set()

    def disconnect(self) -> None:
        """Closing the sockets is what tells the other ranks, and open transfers keep them open."""
        while self.works:
            self.works.pop().handle = None
        self.gloo = None


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, _Channel]] = weakref.WeakKeyDictionary()


class GlooCommunicator:
    """The `Communicator` of one call. It connects on first use, and after a failure raises that failure again."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta, channel: str) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.timeout = timeout.total_seconds()
        channels = _channels.setdefault(group, {})
        if channel not in channels:
            channels[channel] = _Channel(group, channel)
        self._channel = channels[channel]
        self._is_connected = False
        self._failure: CheckpointError | None = None
        #: Why the others ended the last session, if they did so without this rank.
        self._missed: str | None = None
        #: The verdict on the last session, until the rank that it takes for dead is back.
        self._death: Verdict | None = None
        #: Whom this rank is waiting for, and until when.
        self._peer = 0
        self._deadline = math.inf

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        """Each rank sends straight to rank 0."""
        with self._exchange(phase):
            self._channel.roster.arrive()
            if self.rank == 0:
                return [data, *self._receive_from(range(1, self.size))]
            self._send_to([0], data)
            return []

    def broadcast(self, data: bytes, phase: str) -> bytes:
        """Down a binary tree."""
        with self._exchange(phase, awaited=0 if self.rank else None):
            if self.rank:
                parent = (self.rank - 1) // 2
                (data,) = self._receive_from([parent])
            children = [2 * self.rank + 1, 2 * self.rank + 2]
            self._send_to([child for child in children if child < self.size], data)
            return data

    def send(self, data: memoryview, peer: int) -> InFlight:
        """Start to send a sliver."""
        return self._transfer("send", data, peer)

    def receive(self, into: memoryview, peer: int) -> InFlight:
        """Start to receive a sliver."""
        return self._transfer("recv", into, peer)

    def abandon(self) -> None:
        """End the session with this rank as the reason, and hang up."""
        verdict = f"The call was interrupted on rank {self.rank}. Make it again on every rank."
        self._failure = self._failure or CheckpointError(verdict)
        with contextlib.suppress(RuntimeError):
            self._channel.roster.end(Verdict(verdict))
        self._channel.disconnect()

    def _send_to(self, peers: Sequence[int], data: bytes) -> None:
        message = bytearray(_LENGTH.pack(len(data))) + data
        first, rest = message[:_FRAME_BYTES].ljust(_FRAME_BYTES, b"\0"), message[_FRAME_BYTES:]
        works = []
        for peer in peers:
            works.append(self._start("send", first, peer, _FIRST_TAG))
            if rest:
                works.append(self._start("send", rest, peer, _REST_TAG))
        self._wait(works)

    def _receive_from(self, peers: Sequence[int]) -> list[bytes]:
        firsts = {peer: bytearray(_FRAME_BYTES) for peer in peers}
        self._wait([self._start("recv", first, peer, _FIRST_TAG) for peer, first in firsts.items()])
        ends = {peer: _LENGTH.size + _LENGTH.unpack_from(first)[0] for peer, first in firsts.items()}
        rests = {peer: bytearray(max(0, end - _FRAME_BYTES)) for peer, end in ends.items()}
        self._wait([self._start("recv", rest, peer, _REST_TAG) for peer, rest in rests.items() if rest])
        return [bytes(firsts[peer][_LENGTH.size : ends[peer]] + rests[peer]) for peer in peers]

    def _transfer(self, verb: Literal["send", "recv"], memory: memoryview, peer: int) -> InFlight:
        phase = "exchange slivers"
        with self._exchange(phase):
            work = self._start(verb, memory, peer, _SLIVER_TAG)

        def wait() -> None:
            with self._exchange(phase):
                self._wait([work])

        return _InFlight(wait)

    def _start(self, verb: Literal["send", "recv"], memory: bytearray | memoryview, peer: int, tag: int) -> _Work:
        self._peer, self._deadline = peer, math.inf
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        work = _Work(getattr(self._channel.gloo, verb)([tensor], peer, tag), peer)
        self._channel.works.add(work)
        return work

    def _wait(self, works: list[_Work]) -> None:
        self._deadline = time.monotonic() + self.timeout
        for work in works:
            self._peer = work.peer
            # gloo rounds down to milliseconds, and must not give up before the deadline.
            work.handle.wait(timedelta(seconds=max(0, self._deadline - time.monotonic()) + 0.01))
            work.handle = None
            self._channel.works.remove(work)

    def _connect(self) -> None:
        """Take over the channel's connections, or make new ones if it has none or their session has ended."""
        channel = self._channel
        verdict = channel.roster.verdict()
        if channel.gloo is None or verdict:
            patience = self.timeout
            if verdict and channel.gloo is not None:
                self._missed = verdict.text
            if verdict and verdict.is_death:
                self._death = verdict
                patience = min(patience, _REVIVAL_SECONDS)
            channel.disconnect()
            self._deadline = time.monotonic() + patience
            session = channel.roster.start_session(self._deadline)
            if session is None:
                raise RuntimeError("not all ranks came")
            store = dist.PrefixStore("gloo", session)
            channel.gloo = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=self.timeout))
        self._is_connected = True
        self._missed = self._death = None

    @contextlib.contextmanager
    def _exchange(self, phase: str, awaited: int | None = None) -> Iterator[None]:
        """Connect, and turn gloo's errors into the verdict. `awaited` is the rank whose answer the peer passes on."""
        if self._failure:
            raise self._failure
        try:
            if not self._is_connected:
                self._connect()
            yield
        except RuntimeError as error:
            first_line = str(error).partition("\n")[0]
            cause = " ".join(first_line.split())[:200]
            error.__traceback__ = None  # its frames hold on to the connections
        else:
            return
        try:
            text = self._find_verdict(phase, awaited, cause).text
        except RuntimeError:
            self._channel.disconnect()
            text = f"Lost rank 0, or the launcher's store, during '{phase}'. Restart the job. ({cause})"
        if self._missed and not self._death:
            text += f" This rank may be the late one, since the others had given up before it came: {self._missed}"
        self._failure = CheckpointError(text)
        raise self._failure from None

    def _find_verdict(self, phase: str, awaited: int | None, cause: str) -> Verdict:
        """Leave the session, and agree with the other ranks on who is at fault."""
        roster = self._channel.roster
        is_late = time.monotonic() >= self._deadline
        roster.accuse(awaited if is_late and awaited is not None else self._peer, is_late=is_late)
        self._channel.disconnect()
        return roster.end(roster.verdict() or self._death or self._own_verdict(phase, cause, is_late=is_late))

    def _own_verdict(self, phase: str, cause: str, *, is_late: bool) -> Verdict:
        roster = self._channel.roster
        culprits = roster.behind() if is_late else []
        if not culprits:
            patience = self.timeout / 4 if is_late else self.timeout
            culprit = roster.culprit(min(_GRACE_SECONDS, patience))
            if culprit.is_dead:
                text = f"Gave up on rank {culprit.rank}, which died or was cut off during '{phase}'. Restart the job."
                return Verdict(f"{text} ({cause})", is_death=True)
            culprits = [culprit.rank]
        return Verdict(
            f"Gave up on {rank_names(culprits)}, which did not get through '{phase}' within {self.timeout:g} s. Check "
            "that every rank is alive and makes the same zckpt calls; if storage is just slow, pass a longer "
            f"timeout. ({cause})"
        )
