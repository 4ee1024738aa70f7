"""Ranks acting as one: each phase ends in a vote, and one rank's error is raised on all."""

import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import msgspec
import xxhash

from zckpt import errors
from zckpt.errors import CheckpointError


class InFlight(Protocol):
    def wait(self) -> None: ...


class Communicator(Protocol):
    """Moves bytes between ranks. A rank that is dead or late makes any call raise a CheckpointError that names it."""

    rank: int
    size: int

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        """Every rank's bytes on rank 0; nothing on the others."""

    def broadcast(self, data: bytes, phase: str) -> bytes:
        """Rank 0's bytes."""

    def send(self, data: memoryview, peer: int) -> InFlight: ...

    def receive(self, into: memoryview, peer: int) -> InFlight: ...

    def abandon(self) -> None:
        """Leave in the middle of a protocol, so that the others fail now instead of at the timeout."""


class Solo:
    rank = 0
    size = 1

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        return [data]

    def broadcast(self, data: bytes, phase: str) -> bytes:
        return data

    def send(self, data: memoryview, peer: int) -> InFlight:
        raise CheckpointError(f"There is no rank {peer} to exchange with.")

    receive = send

    def abandon(self) -> None:
        pass


class _Failure(msgspec.Struct, array_like=True):
    kind: str
    message: str


class _Ballot(msgspec.Struct, array_like=True):
    phase: str
    failure: _Failure | None
    payload: Any


_BALLOT = msgspec.msgpack.Decoder(_Ballot)


def rank_names(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return ", ".join(f"rank {rank}" for rank in listed[:8]) + more


def as_checkpoint_error(error: Exception, phase: str) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, OSError):
        text = f"Storage failed during '{phase}': {error}. Fix that and try again; no committed checkpoint was harmed."
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1:]
        place = "".join(f" (at {os.path.basename(one.filename)}:{one.lineno})" for one in frame)
        text = f"{type(error).__name__} during '{phase}': {error}{place}"
    wrapped = CheckpointError(text)
    wrapped.__cause__ = error
    return wrapped


class Team:
    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.rank = communicator.rank
        self.size = communicator.size
        #: Runs on rank 0 before the others hear of a failure.
        self.on_failure: Callable[[], None] = lambda: None

    def vote(self, phase: str, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None) -> Any:
        """Run `work` on every rank and, if none failed, `decide` on rank 0 with their results. All get its result.

        Results travel as MessagePack, so tuples arrive as lists.
        """
        try:
            return self._vote(phase, work, decide)
        except BaseException as error:
            if not isinstance(error, CheckpointError):
                self.communicator.abandon()
            self.on_failure()
            raise

    def _vote(self, phase: str, work: Callable[[], Any], decide: Callable[[list[Any]], Any]) -> Any:
        ballot, own = _cast(phase, work)
        try:
            ballots = self.communicator.gather(ballot, phase)
            verdict = b""
            if self.rank == 0:
                verdict, error = _cast(phase, lambda: decide(self._count(phase, ballots)))
                if error:
                    self.on_failure()
                own = own or error
            outcome = _BALLOT.decode(self.communicator.broadcast(verdict, phase))
        except CheckpointError as lost:
            if own is None or own is lost:
                raise
            raise CheckpointError(f"{lost} Before that, on rank {self.rank}: {own}") from own
        if outcome.failure is None:
            return outcome.payload
        if own and _failure(own) == outcome.failure:
            raise own
        raise _rebuild(outcome.failure) from own

    def _count(self, phase: str, raw: list[bytes]) -> list[Any]:
        ballots = [_BALLOT.decode(data) for data in raw]
        if strays := [rank for rank, ballot in enumerate(ballots) if ballot.phase != phase]:
            raise CheckpointError(
                f"Rank 0 is at '{phase}', but {rank_names(strays)} at '{ballots[strays[0]].phase}'. "
                "Every rank must make the same zckpt calls in the same order."
            )
        failures = {rank: ballot.failure for rank, ballot in enumerate(ballots) if ballot.failure}
        if not failures:
            return [ballot.payload for ballot in ballots]
        first = min(failures.values(), key=lambda failure: failure.kind != errors.PartialLoadError.__name__)
        same = [rank for rank, failure in failures.items() if failure == first]
        if len(same) == self.size:
            raise _rebuild(first)
        others = f" (Also failed: {rank_names(failures.keys() - set(same))}.)" if len(same) < len(failures) else ""
        raise _rebuild(_Failure(first.kind, f"On {rank_names(same)}: {first.message}{others}"))

    def pool(
        self,
        phase: str,
        work: Callable[[], tuple[Sequence[bytes], Any]],
        decide: Callable[[list[list[bytes]], list[Any]], Any],
    ) -> Any:
        """A vote on blobs that most ranks have in common: each distinct one is sent once.

        `work` returns blobs and a small extra. `decide` gets each rank's blobs, equal ones as one object, and extras.
        """
        mine: list[bytes] = []
        offers: list[Any] = []

        def offer() -> Any:
            blobs, extra = work()
            mine.extend(blobs)
            return [xxhash.xxh3_128_digest(blob) for blob in blobs], extra

        def choose(ballots: list[Any]) -> list[tuple[int, int]]:
            offers.extend(ballots)
            senders: dict[bytes, tuple[int, int]] = {}
            for rank, (digests, _) in enumerate(ballots):
                for place, digest in enumerate(digests):
                    senders.setdefault(digest, (rank, place))
            return list(senders.values())

        def assemble(ballots: list[Any]) -> Any:
            bodies = {offers[rank][0][place]: blob for rank, sent in enumerate(ballots) for place, blob in sent}
            return decide([[bodies[digest] for digest in digests] for digests, _ in offers], [one[1] for one in offers])

        senders = self.vote(phase, offer, choose)
        return self.vote(phase, lambda: [(at, mine[at]) for rank, at in senders if rank == self.rank], assemble)


def first_ranks(blobs_by_rank: Iterable[Sequence[bytes]]) -> dict[bytes, int]:
    """Each distinct blob of a pool, with the lowest rank that has it."""
    first: dict[bytes, int] = {}
    for rank, blobs in enumerate(blobs_by_rank):
        for blob in blobs:
            first.setdefault(blob, rank)
    return first


def sendable(text: str) -> str:
    """Without the surrogates that stand for a path's stray bytes, which MessagePack refuses."""
    return text.encode(errors="backslashreplace").decode()


def require_same(what: str, values: Sequence[Any]) -> None:
    """Raise unless every rank's value is rank 0's."""
    if strays := [rank for rank, value in enumerate(values) if value != values[0]]:
        raise errors.UsageError(
            f"The ranks disagree on {what}: rank 0 has {values[0]!r}, but {rank_names(strays)} "
            f"{'has' if len(strays) == 1 else 'differ, the first with'} {values[strays[0]]!r}. Pass the same on all."
        )


def _cast(phase: str, work: Callable[[], Any]) -> tuple[bytes, CheckpointError | None]:
    try:
        return msgspec.msgpack.encode(_Ballot(phase, None, work())), None
    except Exception as raised:
        error = as_checkpoint_error(raised, phase)
        return msgspec.msgpack.encode(_Ballot(phase, _failure(error), None)), error


def _failure(error: CheckpointError) -> _Failure:
    return _Failure(type(error).__name__, sendable(str(error)))


def _rebuild(failure: _Failure) -> CheckpointError:
    kind: type[CheckpointError] = getattr(errors, failure.kind, CheckpointError)
    return kind(failure.message)
