"""Choose a tensor's chunk shape, so that the grid follows its owners wherever a regular grid can.

A chunk that lies inside one region is written by an owner, from its own memory. Any other needs slivers from other
ranks. The *aligned shape* is the largest whose chunks all lie inside regions: along each axis, the greatest common
divisor of the places where regions begin. The first case that applies decides:

| The tensor | Its chunks |
|---|---|
| Has no elements | Its own shape, with no edge below 1 |
| Is in many small pieces that all have the same owners | Small, but of many pieces each, since no sliver travels |
| Is split into flat ranges, and has several axes | About an eighth of a range, so that most lie inside one |
| Has an aligned shape that does not shatter its regions | The aligned shape, divided until it is small enough |
| Any other | A fraction of the largest region, so that most lie inside one |

An *edge* is a chunk's length along one axis.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from zckpt.format.layouts import FlatLayout, Layout, MeshLayout
from zckpt.plan.boxes import Index
from zckpt.plan.ownership import Interval, intervals_of, owned_boxes

# More pieces than this, of a tensor or of a region, are not each worth a small file.
_MANY_PIECES = 64
# Where chunks cannot follow regions, a region is cut into about this many. Only those at its ends need slivers.
_CHUNKS_PER_REGION = 8


@dataclass(frozen=True)
class ChunkSizes:
    """The sizes that chunks should have, in bytes."""

    #: The most for a chunk inside one region.
    target: int = 64 << 20
    #: The most for a chunk that gathers slivers, which its writer holds in memory.
    mixed: int = 8 << 20
    #: Below this, another file costs more than it saves.
    small: int = 256 << 10


PLAIN = ChunkSizes()
# A compressed chunk is held in memory whole, and read whole for any part of it.
COMPRESSED = ChunkSizes(target=8 << 20)


def choose_chunks(layout: Layout, itemsize: int, sizes: ChunkSizes = PLAIN) -> Index:
    """The chunk shape for a tensor, by the table above."""
    shape = layout.shape
    if not math.prod(shape):
        return tuple(max(size, 1) for size in shape)
    if _is_in_many_small_pieces(layout, itemsize, sizes) and _has_the_same_owners_throughout(layout):
        return _shrink(shape, itemsize, sizes.small)
    if isinstance(layout, FlatLayout) and len(layout.regions) > 1 and len(shape) > 1:
        return _for_flat_ranges(layout, itemsize, sizes)
    axes = _intervals(layout)
    aligned = [_aligned_edge(intervals, size) for intervals, size in zip(axes, shape, strict=True)]
    longest = [max(stop - start for start, stop in intervals) for intervals in axes]
    if _shatters(aligned, longest, itemsize, sizes):
        return _across_regions(aligned, longest, itemsize, sizes)
    return _inside_regions(aligned, [len(intervals) > 1 for intervals in axes], itemsize, sizes)


def _is_in_many_small_pieces(layout: Layout, itemsize: int, sizes: ChunkSizes) -> bool:
    pieces = math.prod(layout.cells) if isinstance(layout, MeshLayout) else len(layout.regions)
    return pieces > _MANY_PIECES and math.prod(layout.shape) * itemsize // pieces < sizes.small


def _has_the_same_owners_throughout(layout: Layout) -> bool:
    owners = (ranks for _, ranks in owned_boxes(layout))
    first = next(owners)
    return all(ranks == first for ranks in owners)


def _intervals(layout: Layout) -> list[set[Interval]]:
    """For each axis, the distinct intervals of the regions that have elements."""
    if isinstance(layout, MeshLayout):
        return [{(start, stop) for start, stop in axis if start < stop} for axis in intervals_of(layout)]
    boxes = [box for box, _ in owned_boxes(layout)]
    return [{box[axis] for box in boxes} for axis in range(len(layout.shape))]


def _aligned_edge(intervals: set[Interval], size: int) -> int:
    """The longest edge of which each interval's start is a multiple."""
    return math.gcd(*(start for start, _ in intervals)) or size


def _shatters(aligned: list[int], longest: list[int], itemsize: int, sizes: ChunkSizes) -> bool:
    """Whether the aligned shape cuts a region into chunks that are too small. Many must be larger than few."""
    per_region = math.prod(-(-length // edge) for length, edge in zip(longest, aligned, strict=True))
    if per_region == 1:
        return False
    least = sizes.small if per_region <= _MANY_PIECES else 16 * sizes.small
    return math.prod(aligned) * itemsize < least


def _for_flat_ranges(layout: FlatLayout, itemsize: int, sizes: ChunkSizes) -> Index:
    range_bytes = math.prod(layout.shape) * itemsize // len(layout.regions)
    limit = min(sizes.mixed, max(sizes.small, range_bytes // _CHUNKS_PER_REGION))
    return _shrink(layout.shape, itemsize, limit)


def _inside_regions(aligned: list[int], is_split: list[bool], itemsize: int, sizes: ChunkSizes) -> Index:
    """The aligned shape, divided. If it has no divisors to speak of, as with a large prime, alignment is given up."""
    chunks = _shrink(aligned, itemsize, sizes.target, keep_aligned=is_split)
    if math.prod(chunks) * itemsize <= 4 * sizes.target:
        return chunks
    return _shrink(aligned, itemsize, sizes.mixed)


def _across_regions(aligned: list[int], longest: list[int], itemsize: int, sizes: ChunkSizes) -> Index:
    """Begin with the size of the largest region, and cut that along the first axis that cannot be aligned."""
    axis = next(axis for axis, edge in enumerate(aligned) if longest[axis] > edge)
    edges = [max(edge, length) for edge, length in zip(aligned, longest, strict=True)]
    region_bytes = math.prod(edges) * itemsize
    layer_bytes = region_bytes // edges[axis]
    parts = min(_CHUNKS_PER_REGION, max(1, region_bytes // sizes.small))
    edges[axis] = min(-(-edges[axis] // parts), max(1, sizes.mixed // layer_bytes))
    return _shrink(edges, itemsize, sizes.mixed)


def _shrink(edges: Sequence[int], itemsize: int, limit: int, keep_aligned: Sequence[bool] = ()) -> Index:
    """Shorten edges until a chunk has at most `limit` bytes.

    Leading axes go first, which keeps each chunk one run of its owner's memory. An axis that must stay aligned takes
    only a divisor of its edge, so the result may stay above the limit.
    """
    chunks = list(edges)
    for axis, edge in enumerate(edges):
        size = math.prod(chunks) * itemsize
        if size <= limit:
            break
        layer_bytes = size // edge
        most = max(1, limit // layer_bytes)
        divisor = _largest_divisor(edge, most)
        if not (keep_aligned and keep_aligned[axis]):
            # A divisor needs no padding, so it wins unless it is much shorter than an even cut.
            parts = -(-edge // most)
            even = -(-edge // parts)
            chunks[axis] = divisor if 2 * divisor > even else even
        elif layer_bytes * divisor >= limit // 32:
            chunks[axis] = divisor
        elif size <= 2 * limit:
            break  # a little too large is better than tiny, or than cutting the next axis
    return tuple(chunks)


def _largest_divisor(number: int, most: int) -> int:
    """The largest divisor of `number` that is not above `most`."""
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    high = [number // divisor for divisor in low]
    return max(divisor for divisor in low + high if divisor <= most)
