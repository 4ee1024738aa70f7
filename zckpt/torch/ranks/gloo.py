"""zckpt's own gloo connections beside the job's, so that checkpoints never interleave with training's collectives.

Votes go up and down a binary tree with rank 0 at its root, so they cost any rank three connections at most. Other
connections are made when two ranks first have bytes for each other (`edges`). After a failure all ranks raise the same
verdict (`blame`), and the next call connects anew.

Only sends and receives are used. A failure then has a peer to blame, and no tensor is left with one of gloo's worker
threads, which would abort the process by freeing it while the interpreter shuts down.
"""

import contextlib
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import msgpack

from zckpt.engine.ranks.communicator import InFlight
from zckpt.errors import CheckpointError
from zckpt.torch.ranks import blame
from zckpt.torch.ranks.blame import Incident
from zckpt.torch.ranks.channel import Channel
from zckpt.torch.ranks.edges import Edges, Task, Transfer, Verb
from zckpt.torch.ranks.errors import AbsentError, LateError, LostError, UnreachableError
from zckpt.torch.ranks.roster import Verdict

# A receiver must know the size beforehand. So a message begins with a frame of fixed size, which holds its length and
# its first bytes, and most messages end there.
_FRAME_BYTES = 1024
_LENGTH = struct.Struct("<Q")
_BY_RANK = msgpack.Decoder(dict[int, bytes])
_FIRST_TAG, _REST_TAG, _BLOCK_TAG = range(3)
# After a death the next call cannot succeed unless the network was at fault, so it does not wait for the timeout.
_REVIVAL_SECONDS = 5.0
# How long two ranks that are both ready may take to connect, before the network counts as closed between them.
_REACH_SECONDS = 15.0
# Each probe costs memory, and a rank may wait at every step for months. So the pause between two grows with their
# number, from the first of these to the second.
_PROBE_SECONDS, _MAX_PROBE_SECONDS = 1.0, 30.0
_PROBES_PER_SECOND_OF_PAUSE = 100


@dataclass
class _InFlight:
    wait: Callable[[], None]


class GlooCommunicator:
    """The `Communicator` of one call. It connects on first use, and after a failure raises that failure again."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self.rank, self.size, self.timeout = channel.rank, channel.size, timeout
        self.channel = channel
        self._parent = (self.rank - 1) // 2
        self._children = [child for child in (2 * self.rank + 1, 2 * self.rank + 2) if child < self.size]
        self._edges: Edges | None = None
        self._failure: CheckpointError | None = None
        #: Why the others ended the last session, if they did so without this rank.
        self._missed: str | None = None
        #: The verdict on the last session, until the rank that it takes for dead is back.
        self._death: Verdict | None = None
        #: Whom this rank is waiting for.
        self._awaited: Sequence[int] = []

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        """Each rank passes up its own bytes, and those of the ranks below it."""
        with self._exchange(phase) as edges:
            by_rank = {self.rank: data}
            for message in self._receive_from(edges, self._children, needs_all_ranks=True):
                by_rank.update(_BY_RANK.decode(message))
            if self.rank == 0:
                return [by_rank[rank] for rank in range(self.size)]
            self._send_to(edges, [self._parent], msgpack.encode(by_rank), needs_all_ranks=True)
            return []

    def broadcast(self, data: bytes, phase: str) -> bytes:
        """Down the tree. Ranks that have had their last answer may exit meanwhile."""
        with self._exchange(phase) as edges:
            if self.rank:
                (data,) = self._receive_from(edges, [self._parent], needs_all_ranks=False)
            self._send_to(edges, self._children, data, needs_all_ranks=False)
            return data

    def send(self, data: memoryview, peer: int) -> InFlight:
        """Start to send. This does not wait for the peer."""
        return self._transfer("send", data, peer)

    def receive(self, into: memoryview, peer: int) -> InFlight:
        """Start to receive. This does not wait for the peer."""
        return self._transfer("recv", into, peer)

    def abandon(self) -> None:
        """End the session with this rank as the reason, and hang up."""
        verdict = f"The call was interrupted on rank {self.rank}. Make it again on every rank."
        self._failure = self._failure or CheckpointError(verdict)
        with contextlib.suppress(RuntimeError):
            self.channel.roster.end(Verdict(verdict))
            self.channel.roster.give_up([])
        self.channel.disconnect()

    def _send_to(self, edges: Edges, peers: Sequence[int], data: bytes, *, needs_all_ranks: bool) -> None:
        message = bytearray(_LENGTH.pack(len(data))) + data
        first, rest = message[:_FRAME_BYTES].ljust(_FRAME_BYTES, b"\0"), message[_FRAME_BYTES:]
        transfers = [Transfer("send", first, peer, _FIRST_TAG) for peer in peers]
        if rest:
            transfers += [Transfer("send", rest, peer, _REST_TAG) for peer in peers]
        self._carry_out(edges, transfers, needs_all_ranks)

    def _receive_from(self, edges: Edges, peers: Sequence[int], *, needs_all_ranks: bool) -> list[bytes]:
        firsts = {peer: bytearray(_FRAME_BYTES) for peer in peers}
        transfers = [Transfer("recv", first, peer, _FIRST_TAG) for peer, first in firsts.items()]
        self._carry_out(edges, transfers, needs_all_ranks)
        ends = {peer: _LENGTH.size + _LENGTH.unpack_from(first)[0] for peer, first in firsts.items()}
        rests = {peer: bytearray(max(0, end - _FRAME_BYTES)) for peer, end in ends.items()}
        transfers = [Transfer("recv", rest, peer, _REST_TAG) for peer, rest in rests.items() if rest]
        self._carry_out(edges, transfers, needs_all_ranks)
        return [bytes(firsts[peer][_LENGTH.size : ends[peer]] + rests[peer]) for peer in peers]

    def _carry_out(self, edges: Edges, transfers: Sequence[Transfer], needs_all_ranks: bool) -> None:
        for transfer in transfers:
            edges.start(transfer, self.timeout)
        self._wait(edges, transfers, needs_all_ranks)

    def _transfer(self, verb: Verb, memory: memoryview, peer: int) -> InFlight:
        phase = "exchange blocks"
        with self._exchange(phase) as edges:
            transfer = edges.start(Transfer(verb, memory, peer, _BLOCK_TAG), self.timeout)

        def wait() -> None:
            with self._exchange(phase):
                self._wait(edges, [transfer], needs_all_ranks=True)

        return _InFlight(wait)

    def _wait(self, edges: Edges, transfers: Sequence[Transfer], needs_all_ranks: bool) -> None:
        """With `needs_all_ranks`, the end of any connection is a failure, and not only that of these transfers'."""
        transfers = [transfer for transfer in transfers if not transfer.is_done]
        if not transfers:
            return
        deadline = time.monotonic() + self.timeout
        self._awaited = [transfer.peer for transfer in transfers]

        def probe() -> Exception | None:
            return edges.probe(None if needs_all_ranks else [one.peer for one in transfers if not one.is_done])

        for peer in self._awaited:
            self._watch(edges, edges.connect(peer, self.timeout), deadline, probe)
        self._watch(edges, edges.finish(transfers, deadline), deadline, probe)
        self._awaited = []

    def _watch(self, edges: Edges, task: Task | None, deadline: float, probe: Callable[[], Exception | None]) -> None:
        """Wait for a task, unless the time runs out, another rank gives up, or two probes in a row find a fault.

        One is not enough: a rank that has sent its last bytes may exit before the task has seen them.
        """
        if task is None:
            return
        roster = self.channel.roster
        pause = min(_PROBE_SECONDS + edges.probes / _PROBES_PER_SECOND_OF_PAUSE, _MAX_PROBE_SECONDS)
        fault, next_probe = None, time.monotonic() + pause
        while not task.has_ended(max(0, min(roster.last_delay, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise LateError
            with contextlib.suppress(RuntimeError):  # the store may have ended with a rank 0 that is done
                if roster.has_failed():
                    raise LateError
            if time.monotonic() >= next_probe:
                earlier, fault, next_probe = fault, probe(), time.monotonic() + pause
                if earlier and fault:
                    raise fault
        task.check()

    def _connect(self) -> Edges:
        """Take over the channel's connections, or make new ones if it has none or their session has ended."""
        channel = self.channel
        verdict = channel.roster.verdict()
        if channel.edges and not verdict:
            return channel.edges
        patience = self.timeout
        if verdict and channel.edges:
            self._missed = verdict.text
        if verdict and verdict.is_death:
            self._death = verdict
            patience = min(patience, _REVIVAL_SECONDS)
        channel.disconnect()
        edges = channel.connect(time.monotonic() + patience)
        if edges is None:
            raise AbsentError
        self._missed = self._death = None
        self._connect_tree(edges)
        return edges

    def _connect_tree(self, edges: Edges) -> None:
        """All ranks have just met, so a connection that fails now is the network's fault."""
        neighbours = self._awaited = [self._parent, *self._children] if self.rank else self._children
        deadline = time.monotonic() + self.timeout
        hosts = {peer: self.channel.host_of(peer, deadline) for peer in neighbours}

        def probe() -> Exception | None:
            stuck = [peer for peer in neighbours if edges.connect(peer, self.timeout)]
            for peer in stuck:
                if edges.seconds_since_meeting(peer) > _REACH_SECONDS:
                    return LostError(peer, f"no connection within {_REACH_SECONDS:g} s")
            return None

        try:
            for task in [edges.connect(peer, self.timeout) for peer in neighbours]:
                self._watch(edges, task, deadline, probe)
        except LostError as error:
            raise UnreachableError(error.peer, hosts[error.peer], str(error)) from None
        self._awaited = []

    @contextlib.contextmanager
    def _exchange(self, phase: str) -> Iterator[Edges]:
        """Connect, and turn a failure into the verdict. RuntimeError is what the store raises."""
        if self._failure:
            raise self._failure
        try:
            self._edges = self._edges or self._connect()
            yield self._edges
        except (AbsentError, LateError, LostError, UnreachableError, OSError, RuntimeError) as error:
            text = self._explain(Incident(error.with_traceback(None), phase, self.timeout, self._awaited))
        else:
            return
        if self._missed and not self._death:
            text += f" This rank may be the late one, since the others had given up before it came: {self._missed}"
        self._edges, self._failure = None, CheckpointError(text)
        raise self._failure from None

    def _explain(self, incident: Incident) -> str:
        try:
            if isinstance(incident.error, RuntimeError):
                raise incident.error
            return blame.find_verdict(self.channel, incident, self._death).text
        except RuntimeError as error:
            self.channel.disconnect()
            verdict = blame.network_verdict(self.rank, incident)
            if verdict:
                return verdict.text
            cause = " ".join(str(error).partition("\n")[0].split())[:200]
            return (
                f"Lost rank 0, or the launcher's store, during '{incident.phase}'. Rank 0 may have left because "
                f"another rank failed: if it raised an error, that names the cause. Restart the job. ({cause})"
            )
