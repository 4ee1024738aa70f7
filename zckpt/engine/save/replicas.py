"""Prove that ranks which hold the same region of a tensor hold the same values."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.save.merge import REMEDY
from zckpt.engine.state.buffers import Piece, digest_of
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import ReplicaMismatchError
from zckpt.plan.boxes import Box, volume, within
from zckpt.threads import run_all, thread_count

_MAX_NAMED = 10


class PieceDigest(Struct, frozen=True, array_like=True, gc=False):
    """A quick hash of the elements that one rank holds in one box of a tensor."""

    name: str
    box: Box
    digest: bytes


def digest_pieces(
    tensors: Mapping[str, Tensor], names: Iterable[str], earlier: Iterable[PieceDigest] = ()
) -> list[PieceDigest]:
    """The digests of the pieces, other than empty ones, that this rank holds of these tensors, and `earlier` ones.

    They are sorted, so that ranks which hold the same send the same message.
    """
    jobs: list[tuple[str, str, Piece]] = []
    for name in names:
        tensor = tensors.get(name)
        if tensor and tensor.dtype:
            jobs += [(name, tensor.dtype, piece) for piece in tensor.pieces if volume(piece.box)]

    def digest(job: tuple[str, str, Piece]) -> PieceDigest:
        name, dtype, piece = job
        return PieceDigest(name, piece.box, digest_of(piece.buffer, within(piece.box, piece.box), dtype))

    return sorted([*run_all(digest, jobs, thread_count()), *earlier], key=lambda one: (one.name, one.box))


def require_equal(digests: Sequence[Pooled[list[PieceDigest]]]) -> None:
    """On rank 0: raise ReplicaMismatchError if two ranks have different digests for one box of a tensor."""
    first_seen: dict[tuple[str, Box], tuple[int, bytes]] = {}
    differences: dict[str, str] = {}
    for pooled in digests:
        rank = pooled.ranks[0]
        for piece in pooled.message:
            first_rank, expected = first_seen.setdefault((piece.name, piece.box), (rank, piece.digest))
            if piece.digest != expected:
                differences.setdefault(piece.name, f"{piece.name!r} (rank {first_rank} and rank {rank})")
    if differences:
        named = ", ".join(list(differences.values())[:_MAX_NAMED])
        if len(differences) > _MAX_NAMED:
            named += f" and {len(differences) - _MAX_NAMED} more"
        raise ReplicaMismatchError(f"Ranks hold different values under one name: {named}. {REMEDY}")
