"""zckpt's own gloo group beside the job's, so that checkpoints never interleave with training's collectives.

Only sends and receives are used. A failure then has a peer to blame, and no tensor is left with one of gloo's worker
threads, which would abort the process by freeing it while the interpreter shuts down.
"""

import contextlib
import math
import struct
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zckpt.engine.ranks.communicator import InFlight
from zckpt.engine.ranks.failures import rank_names
from zckpt.errors import CheckpointError
from zckpt.torch import internals
from zckpt.torch.ranks.roster import Roster, Verdict

# Most messages fit the first frame; a longer one is followed by the rest.
_FRAME = 1024
_LENGTH = struct.Struct("<Q")
# How long a rank that hung up has to say why, before it counts as dead.
_GRACE_SECONDS = 2.0
# After a death the next call cannot succeed unless the network was at fault, so it does not wait for the timeout.
_REVIVAL_SECONDS = 5.0
_FIRST, _REST, _SLIVER = range(3)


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
    """For one call. It connects on first use."""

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
        self._peer, self._deadline = 0, math.inf

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        with self._exchange(phase):
            self._channel.roster.arrive()
            if self.rank == 0:
                return [data, *self._receive_from(range(1, self.size))]
            self._send_to(range(1), data)
            return []

    def broadcast(self, data: bytes, phase: str) -> bytes:
        """Down a binary tree."""
        with self._exchange(phase, awaited=0 if self.rank else None):
            if self.rank:
                parent = (self.rank - 1) // 2
                (data,) = self._receive_from(range(parent, parent + 1))
            self._send_to(range(2 * self.rank + 1, min(2 * self.rank + 3, self.size)), data)
            return data

    def send(self, data: memoryview, peer: int) -> InFlight:
        return self._transfer("send", data, peer)

    def receive(self, into: memoryview, peer: int) -> InFlight:
        return self._transfer("recv", into, peer)

    def abandon(self) -> None:
        verdict = f"The call was interrupted on rank {self.rank}. Make it again on every rank."
        self._failure = self._failure or CheckpointError(verdict)
        with contextlib.suppress(RuntimeError):
            self._channel.roster.end(Verdict(verdict))
        self._channel.disconnect()

    def _send_to(self, peers: range, data: bytes) -> None:
        message = bytearray(_LENGTH.pack(len(data))) + data
        frames = [(message[:_FRAME].ljust(_FRAME, b"\0"), _FIRST), (message[_FRAME:], _REST)]
        self._wait([self._post("send", frame, peer, tag) for peer in peers for frame, tag in frames if frame])

    def _receive_from(self, peers: range) -> list[bytes]:
        firsts = [bytearray(_FRAME) for _ in peers]
        self._wait([self._post("recv", frame, peer, _FIRST) for peer, frame in zip(peers, firsts, strict=True)])
        ends = [_LENGTH.size + _LENGTH.unpack_from(first)[0] for first in firsts]
        rests = [bytearray(max(0, end - _FRAME)) for end in ends]
        self._wait([self._post("recv", frame, peer, _REST) for peer, frame in zip(peers, rests, strict=True) if frame])
        return [bytes(first[_LENGTH.size : end] + rest) for first, end, rest in zip(firsts, ends, rests, strict=True)]

    def _transfer(self, verb: str, memory: memoryview, peer: int) -> InFlight:
        phase = "exchange slivers"
        with self._exchange(phase):
            work = self._post(verb, memory, peer, _SLIVER)

        def wait() -> None:
            with self._exchange(phase):
                self._wait([work])

        return _InFlight(wait)

    def _post(self, verb: str, memory: bytearray | memoryview, peer: int, tag: int) -> _Work:
        self._peer, self._deadline = peer, math.inf
        work = _Work(getattr(self._channel.gloo, verb)([torch.frombuffer(memory, dtype=torch.uint8)], peer, tag), peer)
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
        channel = self._channel
        verdict = channel.roster.verdict()
        if channel.gloo is None or verdict:
            self._missed = verdict.text if verdict and channel.gloo is not None else None
            self._death = verdict if verdict and verdict.is_death else None
            channel.disconnect()
            self._deadline = time.monotonic() + min(self.timeout, _REVIVAL_SECONDS if self._death else math.inf)
            if (session := channel.roster.convene(self._deadline)) is None:
                raise RuntimeError("not all ranks came")
            store = dist.PrefixStore("gloo", session)
            channel.gloo = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=self.timeout))
        self._is_connected, self._missed, self._death = True, None, None

    @contextlib.contextmanager
    def _exchange(self, phase: str, awaited: int | None = None) -> Iterator[None]:
        """`awaited` is the rank whose answer the peer merely passes on."""
        if self._failure:
            raise self._failure
        try:
            if not self._is_connected:
                self._connect()
            yield
        except RuntimeError as error:
            cause = " ".join(str(error).partition("\n")[0].split())[:200]
            error.__traceback__ = None  # its frames hold on to the connections
        else:
            return
        try:
            verdict = self._inquire(phase, awaited, cause)
        except RuntimeError:
            self._channel.disconnect()
            verdict = f"Lost rank 0, or the launcher's store, during '{phase}'. Restart the job. ({cause})"
        if self._missed and not self._death:
            verdict += f" This rank may be the late one, since the others had given up before it came: {self._missed}"
        self._failure = CheckpointError(verdict)
        raise self._failure from None

    def _inquire(self, phase: str, awaited: int | None, cause: str) -> str:
        """gloo says little about a failure, and a closed connection may just be a rank that gave up on a third."""
        roster, is_late = self._channel.roster, time.monotonic() >= self._deadline
        roster.accuse(awaited if is_late and awaited is not None else self._peer, is_late=is_late)
        self._channel.disconnect()
        if verdict := roster.verdict() or self._death:
            return roster.end(verdict).text
        culprits, is_death = roster.behind() if is_late else [], False
        if not culprits:
            culprit, is_death = roster.culprit(min(_GRACE_SECONDS, self.timeout / 4 if is_late else self.timeout))
            culprits = [culprit]
        what = (
            f"died or was cut off during '{phase}'. Restart the job"
            if is_death
            else f"did not get through '{phase}' within {self.timeout:g} s. Check that every rank is alive and makes "
            "the same zckpt calls; if storage is just slow, pass a longer timeout"
        )
        return roster.end(Verdict(f"Gave up on {rank_names(culprits)}, which {what}. ({cause})", is_death)).text
