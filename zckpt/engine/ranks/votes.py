"""The messages of a vote, and how rank 0 counts them. `team` sends them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from zckpt import errors
from zckpt.engine.ranks.failures import rank_names, sendable
from zckpt.errors import CheckpointError

M = TypeVar("M")

NOTHING = Raw(msgspec.msgpack.encode(None))


class Failure(Struct, frozen=True, array_like=True):
    """A CheckpointError on its way to other ranks."""

    kind: str
    message: str

    @staticmethod
    def of(error: CheckpointError) -> "Failure":
        """The error's class and text."""
        return Failure(type(error).__name__, sendable(str(error)))

    def error(self) -> CheckpointError:
        """An error of the same class, with the same text."""
        kind: type[CheckpointError] = getattr(errors, self.kind, CheckpointError)
        return kind(self.message)


class Ballot(Struct, frozen=True, array_like=True):
    """What each rank sends to rank 0: the result of its work, or why it has none."""

    phase: str
    #: How many seconds this rank waits for a reply.
    timeout: float
    failure: Failure | None = None
    #: Left encoded, since a rank that is at another phase sends another type.
    message: Raw = NOTHING


class Reply(Struct, frozen=True, array_like=True):
    """What rank 0 sends to all: its decision, a failure, or a heartbeat that asks them to go on waiting."""

    failure: Failure | None = None
    message: Raw = NOTHING
    is_heartbeat: bool = False


def count(phase: str, ballots: Sequence[Ballot]) -> None:
    """Raise the error that all ranks are to raise, unless all are at this phase and none has failed."""
    elsewhere = [rank for rank, ballot in enumerate(ballots) if ballot.phase != phase]
    if elsewhere:
        raise CheckpointError(
            f"Rank 0 is at '{phase}', but {rank_names(elsewhere)} at '{ballots[elsewhere[0]].phase}'. "
            "Every rank must make the same zckpt calls in the same order."
        )
    failures = {rank: ballot.failure for rank, ballot in enumerate(ballots) if ballot.failure}
    if not failures:
        return
    # That a state has been left half loaded matters more than anything else that went wrong.
    partial = [failure for failure in failures.values() if failure.kind == errors.PartialLoadError.__name__]
    chosen = next(iter(partial or failures.values()))
    same = {rank for rank, failure in failures.items() if failure == chosen}
    if len(same) == len(ballots):
        raise chosen.error()
    message = f"On {rank_names(same)}: {chosen.message}"
    if len(same) < len(failures):
        message += f" (Also failed: {rank_names(failures.keys() - same)}.)"
    raise Failure(chosen.kind, message).error()


@dataclass(frozen=True)
class Pooled(Generic[M]):
    """One distinct message of a pool."""

    message: M
    #: The ranks that have it, ascending.
    ranks: list[int]


def holders_by_digest(digests_by_rank: Sequence[Sequence[bytes]]) -> dict[bytes, list[int]]:
    """The ranks that offer each digest, in the order in which the digests first appear."""
    holders: dict[bytes, list[int]] = {}
    for rank, digests in enumerate(digests_by_rank):
        for digest in digests:
            holders.setdefault(digest, []).append(rank)
    return holders
