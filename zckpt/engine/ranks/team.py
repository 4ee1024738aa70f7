"""Ranks acting as one: each phase ends in a vote, and one rank's error is raised on all.

In a vote every rank works and sends rank 0 a *ballot*. If none has failed, rank 0 decides, and replies to all.

| Method | Every rank | Rank 0 | The caller gets |
|---|---|---|---|
| `each` | works | | its own result |
| `vote` | works, and sends a ballot | decides | the decision |
| `pool` | works, and sends what no lower rank has too | decides | the decision |
| `lead` | waits, however long | works | the decision |
| `prepare` | works, as part of the vote that follows | | its own result |

Whatever travels has a declared type, which is any that msgspec can decode: a Struct, `list[int]`, `bytes`. Where no
`decision` is declared, none travels: rank 0 gets its own result, and the others get None.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

import xxhash
from msgspec import Raw, msgpack

from zckpt.engine.ranks import votes
from zckpt.engine.ranks.communicator import Communicator
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.ranks.votes import Ballot, Failure, Pooled, Reply
from zckpt.errors import CheckpointError

B = TypeVar("B")
D = TypeVar("D")
T = TypeVar("T")

_BALLOT = msgpack.Decoder(Ballot)
_REPLY = msgpack.Decoder(Reply)
_HEARTBEAT = msgpack.encode(Reply(is_heartbeat=True))
_HEARTBEATS_PER_TIMEOUT = 4
_MAX_HEARTBEAT_SECONDS = 1.0


def always() -> bool:
    """For `keep_waiting`: the others wait for as long as rank 0's process runs."""
    return True


class Team:
    """One rank's part in a series of votes. All ranks must make the same calls in the same order."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.rank = communicator.rank
        self.size = communicator.size
        self._clean_up: Callable[[], None] = _nothing

    @contextlib.contextmanager
    def closing(self, close: Callable[[], None]) -> Iterator[None]:
        """Call `close` at the end. If a vote fails, rank 0 also calls it earlier, before the others hear of that."""
        self._clean_up = close
        try:
            yield
        finally:
            self._clean_up = _nothing
            close()

    def each(self, phase: str, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's result once it has succeeded on all."""
        result = self.prepare(phase, work)
        self.vote(phase, _nothing, _nothing, ballot=type(None))
        return result

    def prepare(self, phase: str, work: Callable[[], T]) -> T:
        """Run `work`, and return its result without waiting for other ranks. A vote on `phase` must come next.

        If `work` fails, its error is this rank's ballot in that vote, and is raised here.
        """
        with self._leaving_on_error():
            try:
                return work()
            except Exception as error:
                own = as_checkpoint_error(error, phase)
            self._exchange(Ballot(phase, self.communicator.timeout, Failure.of(own)), own, _nothing, None)
            raise own

    @overload
    def lead(self, phase: str, work: Callable[[], D], *, decision: type[D]) -> D: ...
    @overload
    def lead(self, phase: str, work: Callable[[], D]) -> D | None: ...
    def lead(self, phase: str, work: Callable[[], D], *, decision: Any = None) -> D | None:
        """Run `work` on rank 0 alone, once all ranks are here. It may take longer than their timeout.

        They still notice a rank 0 that dies or is stopped, since its heartbeats end.
        """
        return self._vote(phase, _nothing, lambda _: work(), type(None), decision, always)

    @overload
    def vote(
        self,
        phase: str,
        work: Callable[[], B],
        decide: Callable[[list[B]], D],
        *,
        ballot: type[B],
        decision: type[D],
        keep_waiting: Callable[[], bool] | None = None,
    ) -> D: ...
    @overload
    def vote(
        self,
        phase: str,
        work: Callable[[], B],
        decide: Callable[[list[B]], D],
        *,
        ballot: type[B],
        keep_waiting: Callable[[], bool] | None = None,
    ) -> D | None: ...
    def vote(
        self,
        phase: str,
        work: Callable[[], B],
        decide: Callable[[list[B]], D],
        *,
        ballot: type[B],
        decision: Any = None,
        keep_waiting: Callable[[], bool] | None = None,
    ) -> D | None:
        """Run `work` on every rank and, if none failed, `decide` on rank 0 with their results in the order of ranks.

        `decide` must end within the others' timeout, not counting the time in which `keep_waiting` returns True.
        That is asked on another thread, a few times per timeout.
        """
        return self._vote(phase, work, decide, ballot, decision, keep_waiting)

    @overload
    def pool(
        self,
        phase: str,
        work: Callable[[], Sequence[B]],
        decide: Callable[[list[Pooled[B]]], D],
        *,
        message: type[B],
        decision: type[D],
    ) -> D: ...
    @overload
    def pool(
        self, phase: str, work: Callable[[], Sequence[B]], decide: Callable[[list[Pooled[B]]], D], *, message: type[B]
    ) -> D | None: ...
    def pool(
        self,
        phase: str,
        work: Callable[[], Sequence[B]],
        decide: Callable[[list[Pooled[B]]], D],
        *,
        message: type[B],
        decision: Any = None,
    ) -> D | None:
        """A vote on messages that many ranks have in common. Each distinct one is sent, and decoded, once.

        `work` returns this rank's messages. `decide` gets the distinct ones, rank 0's first and in their order, and
        may take longer than the others' timeout. The ranks first send digests, and learn who sends which message.
        """
        own = self.prepare(phase, lambda: _by_digest(work()))
        holders: dict[bytes, list[int]] = {}

        def choose_senders(digests_by_rank: list[list[bytes]]) -> dict[bytes, int]:
            holders.update(votes.holders_by_digest(digests_by_rank))
            return {digest: ranks[0] for digest, ranks in holders.items()}

        senders = self.vote(phase, lambda: list(own), choose_senders, ballot=list[bytes], decision=dict[bytes, int])

        def send() -> dict[bytes, Raw]:
            return {digest: data for digest, data in own.items() if senders[digest] == self.rank}

        def receive(sent: list[dict[bytes, Raw]]) -> D:
            decode = msgpack.Decoder(message).decode
            return decide([Pooled(decode(sent[ranks[0]][digest]), ranks) for digest, ranks in holders.items()])

        return self._vote(phase, send, receive, dict[bytes, Raw], decision, always)

    def _vote(
        self,
        phase: str,
        work: Callable[[], B],
        decide: Callable[[list[B]], D | None],
        ballot: type[B],
        decision: type[D] | None,
        keep_waiting: Callable[[], bool] | None,
    ) -> D | None:
        message = self.prepare(phase, lambda: Raw(msgpack.encode(work())))
        kept: D | None = None

        def reply(ballots: list[Ballot]) -> Raw:
            nonlocal kept
            decoder = msgpack.Decoder(ballot)
            kept = decide([decoder.decode(one.message) for one in ballots])
            return votes.NOTHING if decision is None else Raw(msgpack.encode(kept))

        with self._leaving_on_error():
            answer = self._exchange(Ballot(phase, self.communicator.timeout, None, message), None, reply, keep_waiting)
            if decision is None:
                return kept
            return msgpack.decode(answer, type=decision)

    def _exchange(
        self,
        ballot: Ballot,
        own_error: CheckpointError | None,
        decide: Callable[[list[Ballot]], Raw | None],
        keep_waiting: Callable[[], bool] | None,
    ) -> Raw:
        """Send a ballot, and return the encoded decision or raise the failure."""
        phase = ballot.phase
        try:
            gathered = self.communicator.gather(msgpack.encode(ballot), phase)
            reply = Reply()
            if self.rank == 0:
                reply, error = self._decide(phase, list(map(_BALLOT.decode, gathered)), decide, keep_waiting)
                own_error = own_error or error
            reply = self._share(reply, phase)
        except CheckpointError as lost:
            if own_error is None or own_error is lost:
                raise
            raise CheckpointError(f"{lost} Before that, on rank {self.rank}: {own_error}") from own_error
        if reply.failure is None:
            return reply.message
        if own_error and Failure.of(own_error) == reply.failure:
            raise own_error  # which has the traceback
        raise reply.failure.error() from own_error

    def _decide(
        self,
        phase: str,
        ballots: list[Ballot],
        decide: Callable[[list[Ballot]], Raw | None],
        keep_waiting: Callable[[], bool] | None,
    ) -> tuple[Reply, CheckpointError | None]:
        """On rank 0: the reply, and the error behind it if it is a failure."""
        timeout = min(ballot.timeout for ballot in ballots)
        try:
            votes.count(phase, ballots)
            with self._heartbeats(phase, timeout, keep_waiting):
                return Reply(message=decide(ballots) or votes.NOTHING), None
        except Exception as raised:
            error = as_checkpoint_error(raised, phase)
        with self._heartbeats(phase, timeout, always):
            self._clean_up()
        return Reply(Failure.of(error)), error

    def _share(self, reply: Reply, phase: str) -> Reply:
        """Rank 0's reply, on every rank. Each heartbeat that comes before it starts the timeout anew."""
        while True:
            shared = _REPLY.decode(self.communicator.broadcast(msgpack.encode(reply), phase))
            if not shared.is_heartbeat:
                return shared

    @contextlib.contextmanager
    def _heartbeats(self, phase: str, timeout: float, keep_waiting: Callable[[], bool] | None) -> Iterator[None]:
        """On rank 0: lend the communicator to a thread that asks the others to wait. Quick work sends nothing."""
        if keep_waiting is None or self.size == 1:
            yield
            return
        done = threading.Event()
        interval = min(timeout / _HEARTBEATS_PER_TIMEOUT, _MAX_HEARTBEAT_SECONDS)

        def beat() -> None:
            with contextlib.suppress(CheckpointError):  # a rank is lost, and sending the reply will say so again
                while not done.wait(interval):
                    if keep_waiting():
                        self.communicator.broadcast(_HEARTBEAT, phase)

        thread = threading.Thread(target=beat, name="zckpt-lead", daemon=True)
        try:
            with contextlib.suppress(RuntimeError):  # early Python 3.12 starts no thread after the main one has ended
                thread.start()
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """All ranks know of a CheckpointError. Anything else, such as Ctrl-C, takes this rank out of the vote."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, CheckpointError):
                self.communicator.abandon()
            raise


def _nothing(*_: object) -> None:
    return None


def _by_digest(messages: Sequence[object]) -> dict[bytes, Raw]:
    return {xxhash.xxh3_128_digest(data): Raw(data) for data in map(msgpack.encode, messages)}
