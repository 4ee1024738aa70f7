"""Choose a tensor's chunk shape, so that the grid follows its owners wherever a regular grid can."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from zckpt.format.layouts import FlatLayout, Layout, MeshLayout
from zckpt.plan.boxes import Index
from zckpt.plan.ownership import intervals_of, owned_boxes


@dataclass(frozen=True)
class ChunkSizes:
    """In bytes. Regions above `target` are cut; chunks that gather slivers lie between `small` and `mixed`."""

    target: int = 64 << 20
    mixed: int = 8 << 20
    small: int = 256 << 10


PLAIN = ChunkSizes()
# A compressed chunk is held in memory whole, and read whole for any part of it.
COMPRESSED = ChunkSizes(target=8 << 20)


def choose_chunks(layout: Layout, itemsize: int, sizes: ChunkSizes = PLAIN) -> Index:
    shape = layout.shape
    if not math.prod(shape):
        return tuple(max(size, 1) for size in shape)
    if isinstance(layout, FlatLayout) and len(layout.regions) > 1 and len(shape) > 1:
        region = math.prod(shape) * itemsize // len(layout.regions)
        return _cut_freely(shape, itemsize, min(sizes.mixed, max(sizes.small, region // 8)))
    axes = _intervals(layout)
    edges = [math.gcd(*(start for start, _ in axis)) or size for axis, size in zip(axes, shape, strict=True)]
    longest = [max(stop - start for start, stop in axis) for axis in axes]
    # Cuts with a small common divisor would shatter each region; a few chunks per region are no harm.
    irregular = [axis for axis, edge in enumerate(edges) if longest[axis] > edge]
    pieces = math.prod(-(-longest[axis] // edges[axis]) for axis in irregular)
    if not irregular or math.prod(edges) * itemsize >= sizes.small * (1 if pieces <= 64 else 16):
        free = [len(axis) == 1 for axis in axes]
        chunks = _cut_at_divisors(edges, free, itemsize, sizes.target)
        if math.prod(chunks) * itemsize <= 4 * sizes.target:
            return chunks
        return _cut_freely(edges, itemsize, sizes.mixed)
    for axis in irregular:
        edges[axis] = longest[axis]
    parts = min(8, max(1, math.prod(edges) * itemsize // sizes.small))
    edges[irregular[0]] = -(-edges[irregular[0]] // parts)
    if math.prod(edges) * itemsize > sizes.mixed:
        rest = math.prod(edges) // edges[irregular[0]] * itemsize
        edges[irregular[0]] = max(1, sizes.mixed // rest)
    return _cut_freely(edges, itemsize, sizes.mixed)


def _intervals(layout: Layout) -> list[set[tuple[int, int]]]:
    if isinstance(layout, MeshLayout):
        return [{(start, stop) for start, stop in axis if start < stop} for axis in intervals_of(layout)]
    boxes = [box for box, _ in owned_boxes(layout)]
    return [{box[axis] for box in boxes} for axis in range(len(layout.shape))]


def _cut_freely(edges: Iterable[int], itemsize: int, limit: int) -> Index:
    chunks = list(edges)
    return _cut_at_divisors(chunks, [True] * len(chunks), itemsize, limit)


def _cut_at_divisors(edges: list[int], free: list[bool], itemsize: int, limit: int) -> Index:
    """Shrink leading axes first, which keeps each chunk one run of its owner's memory. A free axis takes any edge."""
    chunks = list(edges)
    for axis, edge in enumerate(edges):
        size = math.prod(chunks) * itemsize
        if size <= limit:
            break
        most = max(1, limit // (size // edge))
        balanced = -(-edge // -(-edge // most))
        divisor = _largest_divisor(edge, most)
        if free[axis]:
            chunks[axis] = divisor if 2 * divisor > balanced else balanced
        elif size // edge * divisor >= limit // 32:
            chunks[axis] = divisor
        elif size <= 2 * limit:
            break
    return tuple(chunks)


def _largest_divisor(number: int, most: int) -> int:
    pairs = ((low, number // low) for low in range(1, math.isqrt(number) + 1) if number % low == 0)
    return max(divisor for pair in pairs for divisor in pair if divisor <= most)
