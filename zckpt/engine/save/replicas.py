"""Prove that ranks which hold the same region of a tensor hold the same values."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from zckpt.engine.save.merge import REMEDY
from zckpt.engine.state.buffers import digest_of
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import ReplicaMismatchError
from zckpt.plan.boxes import Box, volume, within
from zckpt.threads import run_all, thread_count

_DIGESTS = msgspec.msgpack.Decoder(list[tuple[str, Box, bytes]])


def first_ranks(blobs_by_rank: Iterable[Sequence[bytes]]) -> dict[bytes, int]:
    """Each distinct blob of a pool, with the lowest rank that has it."""
    first: dict[bytes, int] = {}
    for rank, blobs in enumerate(blobs_by_rank):
        for blob in blobs:
            first.setdefault(blob, rank)
    return first


def replica_digests(tensors: Mapping[str, Tensor], names: Iterable[str]) -> bytes:
    pieces = [
        (name, box, buffer, tensor.dtype)
        for name in names
        if (tensor := tensors.get(name)) and tensor.dtype
        for box, buffer in tensor.pieces
        if volume(box)
    ]
    digests = run_all(
        lambda one: (one[0], one[1], digest_of(one[2], within(one[1], one[1]), one[3])), pieces, thread_count()
    )
    return msgspec.msgpack.encode(digests)


def compare_replicas(digests_by_rank: Sequence[Sequence[bytes]]) -> None:
    seen: dict[tuple[str, Box], tuple[int, bytes]] = {}
    different: dict[str, str] = {}
    for blob, rank in first_ranks(digests_by_rank).items():
        for name, box, digest in _DIGESTS.decode(blob):
            other, expected = seen.setdefault((name, box), (rank, digest))
            if digest != expected:
                different.setdefault(name, f"{name!r} (rank {other} and rank {rank})")
    if different:
        more = f" and {len(different) - 10} more" if len(different) > 10 else ""
        raise ReplicaMismatchError(
            f"Ranks hold different values under one name: {', '.join(list(different.values())[:10])}{more}. {REMEDY}"
        )
