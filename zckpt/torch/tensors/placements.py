"""Which elements of a DTensor a rank holds."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from zckpt.plan.boxes import Box, Index
from zckpt.torch import internals

Intervals = list[tuple[int, int]]


def local_boxes(
    shape: Index, mesh: Index, coordinate: Sequence[int], placements: Sequence[Any]
) -> list[tuple[Box, Box]]:
    """Each box of the global tensor, with its place in the local one. Raises ValueError for other placements."""
    splits: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for parts, at, placement in zip(mesh, coordinate, placements, strict=True):
        factor = internals.split_factor(placement)
        if factor is not None or type(placement).__name__ == "Shard":
            splits[placement.dim].append((parts, at, factor or 1))
        elif not placement.is_replicate():
            raise ValueError(f"the placement {placement!r}")
    axes = []
    for size, own in zip(shape, splits, strict=True):
        intervals = [(0, size)]
        for parts, at, factor in _in_order(own):
            pieces = (_chunk(_chunk(intervals, factor, outer), parts, at) for outer in range(factor))
            intervals = _joined([interval for piece in pieces for interval in piece])
        intervals = intervals or [(size, size)]
        places = itertools.pairwise(itertools.accumulate((stop - start for start, stop in intervals), initial=0))
        axes.append(list(zip(intervals, places, strict=True)))
    return [(tuple(side[0] for side in sides), tuple(side[1] for side in sides)) for sides in itertools.product(*axes)]


def _in_order(splits: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """FSDP over tensor parallelism says "I split after the dimensions to my right" with a strided shard.

    For uneven sizes that is not what the strided shard means literally, so put the splits in their real order.
    """
    ordered: list[tuple[int, int, int]] = []
    for parts, at, factor in reversed(splits):
        products = [math.prod(one[0] for one in ordered[:count]) for count in range(len(ordered) + 1)]
        if factor not in products:
            return splits
        ordered.insert(products.index(factor), (parts, at, 1))
    return ordered


def _chunk(intervals: Intervals, parts: int, at: int) -> Intervals:
    """Piece `at` of what `torch.chunk` makes of the intervals laid end to end."""
    edge = -(-sum(stop - start for start, stop in intervals) // parts)
    low, high = at * edge, (at + 1) * edge
    found = []
    for start, stop in intervals:
        if max(low, 0) < min(high, stop - start):
            found.append((start + max(low, 0), min(start + high, stop)))
        low, high = low - (stop - start), high - (stop - start)
    return found


def _joined(intervals: Intervals) -> Intervals:
    joined: Intervals = []
    for start, stop in intervals:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined
