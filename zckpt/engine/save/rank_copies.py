"""Find the buffers that differ by rank, and store each rank's own. `format.rank_copies` defines the result.

This happens before the plan is made. A rank whose value is not the lowest rank's adds it to its captured state under
the name of a copy, and from there on it is a tensor like any other: in the plan, its cache, and the snapshot.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.save.replicas import digest_pieces
from zckpt.engine.state.capture import Captured
from zckpt.errors import UnsupportedValueError
from zckpt.format.rank_copies import PREFIX, Held, RankCopies, choose
from zckpt.format.ranks import encode_ranks
from zckpt.plan.boxes import Index


class Fingerprint(Struct, frozen=True, array_like=True, gc=False):
    """Equal for tensors with the same value."""

    dtype: str | None
    shape: Index
    digest: bytes


class Difference(Struct, frozen=True):
    """What rank 0 has found for a name whose value differs between ranks."""

    copies: RankCopies
    #: The lowest rank's value, which is stored under the name itself.
    lowest: Fingerprint


def fingerprints(captured: Captured) -> dict[str, Fingerprint]:
    """This rank's tensors that keep rank copies. One that does so under any of its names does so under all."""
    tensors, ties = captured.tensors, captured.ties
    marked = [name for name, tensor in tensors.items() if tensor.keeps_rank_copies and not tensor.is_distributed]
    first_names = {ties.get(name, name) for name in marked}
    digests = {piece.name: piece.digest for piece in digest_pieces(tensors, first_names)}
    found = {}
    for name, tensor in tensors.items():
        first_name = ties.get(name, name)
        if first_name in first_names:
            found[name] = Fingerprint(tensor.dtype, tensor.shape, digests.get(first_name, b""))
    return found


def find_differences(pooled: Sequence[Pooled[dict[str, Fingerprint]]], world_size: int) -> dict[str, Difference]:
    """On rank 0: the names under which ranks hold different values, from every rank's `fingerprints`."""
    ranks_by_value: defaultdict[str, dict[Fingerprint, list[int]]] = defaultdict(dict)
    for same in pooled:  # in the order of their lowest ranks, and so are the values of each name
        for name, value in same.message.items():
            ranks_by_value[name].setdefault(value, []).extend(same.ranks)
    differences = {}
    for name, values in ranks_by_value.items():
        if len(values) > 1:
            lowest, *others = map(sorted, values.values())
            held = [Held(name, encode_ranks(lowest))]
            held += [Held(f"{PREFIX}/{name}/{ranks[0]}", encode_ranks(ranks)) for ranks in others]
            differences[name] = Difference(RankCopies(world_size, tuple(held)), next(iter(values)))
    return differences


def with_copies(captured: Captured, differences: Mapping[str, Difference], rank: int, world_size: int) -> Captured:
    """This rank's captured state, with the copies that it holds."""
    tensors, keys, ties = dict(captured.tensors), dict(captured.keys), dict(captured.ties)
    links = {name: difference.copies for name, difference in differences.items()}
    copy_of: dict[str, str] = {}
    for name, difference in differences.items():
        choice = choose(links, name, rank, world_size)
        if choice.has_unusable_copies:  # this rank does not hold the name
            continue
        tensor = tensors[name] = dataclasses.replace(tensors[name], lowest=True, keeps_rank_copies=True)
        if choice.tensor == name:
            continue
        copy = copy_of[name] = choice.tensor
        if copy in tensors or copy in captured.per_rank:
            raise UnsupportedValueError(f"The name {copy!r} is needed for a rank's copy of {name!r}. Rename it.")
        tensors[copy] = tensor
        keys[copy] = (PREFIX, *keys[name], copy.rpartition("/")[2])
        if (tensor.dtype, tensor.shape) != (difference.lowest.dtype, difference.lowest.shape):
            del tensors[name], keys[name]  # this rank cannot count as an owner of the lowest rank's
    for name, first_name in captured.ties.items():
        if name in copy_of and first_name in copy_of:
            ties[copy_of[name]] = copy_of[first_name]
        if name not in tensors or first_name not in tensors:
            del ties[name]
    return dataclasses.replace(captured, tensors=tensors, keys=keys, ties=ties)
