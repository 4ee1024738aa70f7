"""Which elements of a DTensor a rank holds.

Each dimension of the mesh splits one axis of the tensor, or none. So a rank holds some intervals of each axis, and its
boxes are all their combinations. Its local tensor is those intervals laid end to end.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from zckpt.plan.boxes import Box, Index, Span
from zckpt.torch import internals


class LocalBox(NamedTuple):
    """A box of the global tensor, and where it lies in the local one."""

    box: Box
    place: Box


class _Split(NamedTuple):
    """One dimension of the mesh cuts an axis into `parts`, of which this rank takes the one at `position`."""

    parts: int
    position: int
    #: A strided shard first cuts the axis into this many pieces, and then splits each.
    factor: int


def local_boxes(shape: Index, mesh: Index, coordinate: Sequence[int], placements: Sequence[Any]) -> list[LocalBox]:
    """The boxes of the rank at `coordinate`. Raises ValueError for a placement that does not say which they are."""
    splits: list[list[_Split]] = [[] for _ in shape]
    for parts, position, placement in zip(mesh, coordinate, placements, strict=True):
        factor = internals.split_factor(placement)
        if factor is not None or type(placement).__name__ == "Shard":
            splits[placement.dim].append(_Split(parts, position, factor or 1))
        elif not placement.is_replicate():
            raise ValueError(f"the placement {placement!r}")
    intervals = [_intervals(size, own) for size, own in zip(shape, splits, strict=True)]
    places = [_end_to_end(axis) for axis in intervals]
    return list(map(LocalBox, itertools.product(*intervals), itertools.product(*places)))


def local_shape(boxes: Sequence[LocalBox]) -> Index:
    """The shape of the local tensor that holds these boxes."""
    return tuple(stop for _, stop in boxes[-1].place) if boxes else (0,)


def split_axes(placements: Sequence[Any]) -> tuple[int | None, ...]:
    """The axis that each dimension of the mesh splits; None for one that replicates."""
    return tuple(getattr(placement, "dim", None) for placement in placements)


def _intervals(size: int, splits: list[_Split]) -> list[Span]:
    """What is left to this rank of an axis. If nothing is, one empty interval."""
    intervals = [(0, size)]
    for split in _in_order(splits):
        _require_defined(split, _length(intervals))
        taken = []
        for outer in range(split.factor):
            taken += _chunk(_chunk(intervals, split.factor, outer), split.parts, split.position)
        intervals = _joined(taken)
    return intervals or [(size, size)]


def _require_defined(split: _Split, length: int) -> None:
    """Refuse to guess: torch's two readings can give every rank the same shape, and other elements."""
    if split.factor == 1 or split.parts == 1 or internals.DEFINES_UNEVEN_STRIDED_SHARDS:
        return
    pieces = split.factor * split.parts
    if length % pieces:
        raise ValueError(f"a strided shard of {length} elements in {pieces} pieces, which needs torch 2.10 or later")


def _length(intervals: list[Span]) -> int:
    return sum(stop - start for start, stop in intervals)


def _end_to_end(intervals: list[Span]) -> list[Span]:
    ends = itertools.accumulate((stop - start for start, stop in intervals), initial=0)
    return list(itertools.pairwise(ends))


def _in_order(splits: list[_Split]) -> list[_Split]:
    """FSDP over tensor parallelism says "I split after the dimensions to my right" with a strided shard.

    For uneven sizes that is not what the strided shard means literally, so put the splits in their real order: each
    goes behind the earlier ones whose parts multiply to its factor. If there are none such, it is meant literally.
    """
    ordered: list[_Split] = []
    for split in reversed(splits):
        products = [math.prod(one.parts for one in ordered[:count]) for count in range(len(ordered) + 1)]
        if split.factor not in products:
            return splits
        ordered.insert(products.index(split.factor), split._replace(factor=1))
    return ordered


def _chunk(intervals: list[Span], parts: int, position: int) -> list[Span]:
    """One of the pieces that `torch.chunk` makes of the intervals laid end to end."""
    edge = -(-_length(intervals) // parts)
    low, high = position * edge, (position + 1) * edge
    found = []
    for (start, _), (local_start, local_stop) in zip(intervals, _end_to_end(intervals), strict=True):
        first, last = max(low, local_start), min(high, local_stop)
        if first < last:
            found.append((start + first - local_start, start + last - local_start))
    return found


def _joined(intervals: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in intervals:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined
