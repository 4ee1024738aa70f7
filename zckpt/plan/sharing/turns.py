"""Give each block that several ranks need to one of them.

The ranks that need a block are its *circle*. A circle's blocks are cut, in the order of the checkpoint, into *turns* of
a few MiB, and its ranks take these in rotation. Every rank of a circle needs all of the circle's blocks, so each comes
to the same turns from the demands alone, and looks only at the regions near its own.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from zckpt.plan.boxes import Box, Index, bounding_span, chunk_box, cut_by_chunks, intersect, shifted, span_boxes, within
from zckpt.plan.reads import byte_ranges
from zckpt.plan.sharing.demand import Demand, Group, Region, search_of

# One request to a store, one message between ranks, and enough blocks for all lanes of a vector SHA-256.
TURN_BYTES = 4 << 20

#: The ranks that need a block: their groups, in ascending order.
Circle: TypeAlias = tuple[Group, ...]


class Grid(NamedTuple):
    """How a tensor is stored."""

    shape: Index
    chunks: Index
    itemsize: int
    #: The bytes that one digest answers for.
    block: int


class Need(NamedTuple):
    """What this rank wants of one stored tensor, and what all ranks do."""

    path: str
    grid: Grid
    region: Region
    demand: Demand


class Share(NamedTuple):
    """A range of whole blocks in a chunk's bytes. For a compressed chunk, it is all of the inflated bytes."""

    path: str
    chunk: Index
    start: int
    stop: int


@dataclass(eq=False)
class Turn:
    """Blocks that all ranks of a circle need, and that one of them is in charge of."""

    circle: Circle
    #: Where that rank is in the circle: its group, and its place in the group.
    group: int
    place: int
    shares: list[Share] = field(default_factory=list)

    @property
    def rank(self) -> int:
        """The rank in charge."""
        return self.circle[self.group][self.place]


def plan_turns(needs: Sequence[Need], rank: int, overhead: int) -> list[Turn]:
    """The turns of all circles that this rank is in. Blocks that it alone needs are in none.

    Needs must come in an order that all ranks share, and the turns then do too. A share counts for at least `overhead`
    bytes, which is what a request or an opened file costs.
    """
    dealer_of = functools.cache(_Dealer)
    # A model has thousands of tensors but few geometries, and each is worked out once. Demands are told apart by
    # identity, since one may be long.
    known: dict[tuple[int, Grid], list[_Stretch]] = {}
    turns: list[Turn] = []
    for need in needs:
        key = id(need.demand), need.grid
        if key not in known:
            known[key] = list(_shared_stretches(need, rank, dealer_of))
        for chunk, start, stop, dealer in known[key]:
            turns += dealer.deal(Share(need.path, chunk, start, stop), need.grid.block, overhead)
    return turns


class _Dealer:
    """Cuts one circle's blocks into turns."""

    def __init__(self, circle: Circle) -> None:
        self._circle = circle
        seats = ((group, place) for group, ranks in enumerate(circle) for place in range(len(ranks)))
        self._seats = itertools.cycle(seats)
        self._shares: list[Share] = []
        self._room = 0

    def deal(self, blocks: Share, block: int, overhead: int) -> list[Turn]:
        """Add blocks to the last turn until it is full, and so on. Returns the turns that this has begun."""
        begun = []
        start = blocks.start
        while start < blocks.stop:
            if self._room <= 0:
                begun.append(Turn(self._circle, *next(self._seats)))
                self._shares, self._room = begun[-1].shares, TURN_BYTES
            stop = min(blocks.stop, start + -(-self._room // block) * block)
            self._shares.append(Share(blocks.path, blocks.chunk, start, stop))
            self._room -= max(stop - start, overhead)
            start = stop
        return begun


class _Stretch(NamedTuple):
    """A range of whole blocks of a chunk that have one circle."""

    chunk: Index
    start: int
    stop: int
    dealer: _Dealer


def _shared_stretches(need: Need, rank: int, dealer_of: Callable[[Circle], _Dealer]) -> Iterator[_Stretch]:
    """The blocks that this rank needs and another does too, in the order of their chunks and bytes."""
    grid, search = need.grid, search_of(need.demand)
    group_of = functools.cache(search.group)
    around = functools.cache(functools.partial(_around_blocks, grid))
    ranges_of = functools.cache(functools.partial(_ranges_with_groups, grid))

    @functools.cache
    def dealer_for(groups: frozenset[int]) -> _Dealer | None:
        circle = tuple(sorted(map(group_of, groups)))
        if circle == ((rank,),) or not any(rank in group for group in circle):
            return None
        return dealer_of(circle)

    own_parts: defaultdict[Index, list[Box]] = defaultdict(list)
    for box in need.region:
        for chunk, part in cut_by_chunks(box, grid.chunks, grid.shape):
            own_parts[chunk].append(part)
    for chunk in sorted(own_parts):
        extent = chunk_box(chunk, grid.chunks, grid.shape)
        near = _common(shifted(around(tuple([within(part, extent) for part in own_parts[chunk]])), extent), extent)
        wanted = tuple([(within(_common(box, near), extent), group) for box, group in search.overlapping(near)])
        for start, stop, groups in ranges_of(wanted):
            dealer = dealer_for(groups)
            if dealer:
                yield _Stretch(chunk, start, stop, dealer)


def _common(first: Box, second: Box) -> Box:
    common = intersect(first, second)
    assert common is not None
    return common


def _around_blocks(grid: Grid, boxes: Sequence[Box]) -> Box:
    """A box that holds all blocks that these touch. All boxes are measured in the chunk."""
    starts, stops = zip(*[bounding_span(box, grid.chunks) for box in boxes], strict=True)
    per_block = grid.block // grid.itemsize
    span = min(starts) // per_block * per_block, min(math.prod(grid.chunks), -(-max(stops) // per_block) * per_block)
    sides_by_axis = zip(*span_boxes(span, grid.chunks), strict=True)
    return tuple([(min(start for start, _ in sides), max(stop for _, stop in sides)) for sides in sides_by_axis])


def _ranges_with_groups(grid: Grid, wanted: Sequence[tuple[Box, int]]) -> list[tuple[int, int, frozenset[int]]]:
    """Cut a chunk's bytes wherever the groups that need them change. `wanted` has boxes, measured in the chunk."""
    boxes_by_group: defaultdict[int, list[Box]] = defaultdict(list)
    for box, group in wanted:
        boxes_by_group[group].append(box)
    uncut = math.prod(grid.chunks) * grid.itemsize + grid.block
    # The groups that begin or cease to need bytes at each offset.
    changes: defaultdict[int, set[int]] = defaultdict(set)
    for group, boxes in boxes_by_group.items():
        for start, stop in byte_ranges(boxes, grid.chunks, grid.itemsize, grid.block, uncut):
            changes[start] ^= {group}
            changes[stop] ^= {group}
    ranges = []
    groups: frozenset[int] = frozenset()
    for start, stop in itertools.pairwise(sorted(changes)):
        groups ^= changes[start]
        ranges.append((start, stop, groups))
    return ranges
