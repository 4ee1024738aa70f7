"""One rank's gloo connections for one session: a group of two for each rank that it talks to, made on first use.

A group of all ranks would connect every pair. gloo's own lazy mode is no way out: with it, starting a transfer with a
dead rank blocks for five timeouts, and nothing can interrupt that.

gloo's calls block, and a wait that times out closes its connection. So connecting and waiting happen on short-lived
threads, and the caller stays free to hear of a failure elsewhere, or of Ctrl-C. It also probes the connections,
because a wait does not notice a death in the middle of its own transfer.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from zckpt.torch.ranks import internals
from zckpt.torch.ranks.errors import LostError
from zckpt.torch.ranks.meeting import Meeting

Verb = Literal["send", "recv"]

# Nothing is ever sent with this tag.
_PROBE_TAG = 99
# gloo's own timeouts end this much later than the caller's, who must tell the store why before a connection closes.
_MARGIN_SECONDS = 60.0
# gloo aborts the process if it cannot accept a connection, so one is made only while this many descriptors are free.
_SPARE_DESCRIPTORS = 8
_EXIT_SECONDS = 1.0


@dataclass(eq=False)
class Transfer:
    """A send or a receive. It has gloo's `work` once its edge is connected, and until it is done."""

    verb: Verb
    memory: bytearray | memoryview | None
    peer: int
    tag: int
    work: Any = None
    is_done: bool = False


@dataclass(eq=False)
class _Edge:
    peer: int
    meeting: Meeting
    group: Any = None
    #: Transfers that were started before the group was there.
    queued: list[Transfer] = field(default_factory=list)


class Task:
    """Blocking work on a thread of its own."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._ended = threading.Event()
        self._failure: Exception | None = None
        try:
            threading.Thread(target=self._run, args=(work,), name="zckpt-gloo", daemon=True).start()
        except RuntimeError:  # early Python 3.12 starts no thread after the main one has ended
            self._run(work)

    def has_ended(self, patience: float = 0.0) -> bool:
        """Whether it ends within this many seconds."""
        return self._ended.wait(patience)

    def check(self) -> None:
        """Raise what the work has raised, if anything."""
        if self._failure:
            raise self._failure

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            error.__context__ = None
            self._failure = error.with_traceback(None)  # the frames hold on to the connections
        finally:
            self._ended.set()


class Edges:
    """A rank's connections. They share one listening socket and one of gloo's I/O threads."""

    def __init__(self, session: dist.Store, rank: int, address: str, last_delay: float) -> None:
        self._session, self._rank, self._last_delay = session, rank, last_delay
        _require_descriptors(_SPARE_DESCRIPTORS)
        try:
            self._device = internals.gloo_device(address)
        except RuntimeError as error:
            raise OSError(f"gloo cannot listen on {address}: {error}. Check GLOO_SOCKET_IFNAME") from None
        self._edges: dict[int, _Edge] = {}
        #: The edges that are not known to be connected, by peer.
        self._connecting: dict[int, Task] = {}
        self._waiter: Task | None = None
        #: Keeps an edge's transfers in order while its group arrives.
        self._lock = threading.Lock()
        self._closed = threading.Event()
        #: How many probes have been made. gloo keeps some bytes of each until the connection ends.
        self.probes = 0

    def connect(self, peer: int, timeout: float) -> Task | None:
        """Begin to connect, which the peer must do too. Returns the task, or None if that is known to be done."""
        if peer not in self._edges:
            _require_descriptors(_SPARE_DESCRIPTORS + sum(not one.has_ended() for one in self._connecting.values()))
            low, high = sorted((self._rank, peer))
            store = dist.PrefixStore(f"edge/{low}-{high}", self._session)
            edge = self._edges[peer] = _Edge(peer, Meeting(store, self._closed, self._last_delay))
            caller = threading.current_thread()

            def make_group() -> None:
                if threading.current_thread() is caller:  # the task got no thread of its own
                    edge.meeting.deadline = time.monotonic() + timeout
                self._make_group(edge, timeout)

            self._connecting[peer] = Task(make_group)
        task = self._connecting.get(peer)
        if task and task.has_ended():
            task.check()
            del self._connecting[peer]
            return None
        return task

    def seconds_since_meeting(self, peer: int) -> float:
        """For how long both ranks have been ready to connect."""
        return self._edges[peer].meeting.seconds_since()

    def start(self, transfer: Transfer, timeout: float) -> Transfer:
        """Start a transfer without waiting for its peer."""
        self.connect(transfer.peer, timeout)
        edge = self._edges[transfer.peer]
        with self._lock:
            if edge.group is None:
                edge.queued.append(transfer)
            else:
                self._launch(edge, transfer)
        return transfer

    def finish(self, transfers: Sequence[Transfer], deadline: float) -> Task:
        """A task that waits for transfers whose edges are connected."""

        def wait() -> None:
            for transfer in transfers:
                try:
                    transfer.work.wait(timedelta(seconds=max(0, deadline - time.monotonic()) + _MARGIN_SECONDS))
                except RuntimeError as error:
                    raise LostError(transfer.peer, error) from None
                finally:
                    transfer.work = None
                transfer.memory, transfer.is_done = None, True

        self._waiter = Task(wait)
        return self._waiter

    def probe(self, peers: Sequence[int] | None) -> LostError | None:
        """The first of these connections, or of all, that has ended. Starting a receive on it is what fails."""
        self.probes += 1
        for edge in self._edges.values():
            if edge.group is not None and (peers is None or edge.peer in peers):
                try:
                    self._receive_nothing(edge)
                except RuntimeError as error:
                    return LostError(edge.peer, error)
        return None

    def close(self) -> None:
        """Hang up. gloo touches no transfer's memory afterwards."""
        with self._lock:
            self._closed.set()
        for edge in self._edges.values():
            self._hang_up(edge)
        # A thread that came back from gloo while the interpreter shuts down would abort the process.
        deadline = time.monotonic() + _EXIT_SECONDS
        for task in filter(None, [self._waiter, *self._connecting.values()]):
            task.has_ended(max(0, deadline - time.monotonic()))
        self._device = None

    def _make_group(self, edge: _Edge, timeout: float) -> None:
        try:
            limit = timedelta(seconds=timeout + _MARGIN_SECONDS)
            group = internals.gloo_pair(edge.meeting, int(self._rank > edge.peer), self._device, limit)
        except RuntimeError as error:
            raise LostError(edge.peer, error) from None
        with self._lock:
            if not self._closed.is_set():
                edge.group = group
                while edge.queued:
                    self._launch(edge, edge.queued.pop(0))

    def _launch(self, edge: _Edge, transfer: Transfer) -> None:
        tensor = torch.frombuffer(transfer.memory, dtype=torch.uint8)
        try:
            transfer.work = getattr(edge.group, transfer.verb)([tensor], int(edge.peer > self._rank), transfer.tag)
        except RuntimeError as error:
            raise LostError(edge.peer, error) from None

    def _receive_nothing(self, edge: _Edge) -> Any:
        nowhere = torch.frombuffer(bytearray(1), dtype=torch.uint8)
        return edge.group.recv([nowhere], int(edge.peer > self._rank), _PROBE_TAG)

    def _hang_up(self, edge: _Edge) -> None:
        """Open transfers keep a group alive. A wait that times out closes its socket all the same."""
        if edge.group is not None:
            with contextlib.suppress(RuntimeError):
                self._receive_nothing(edge).wait(timedelta(milliseconds=1))
        edge.group = None


def _require_descriptors(count: int) -> None:
    """Raise OSError unless this many more files can be opened."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
