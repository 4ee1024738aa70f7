"""From what ranks hold to a layout, and back."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from zckpt.format.layouts import BoxLayout, FlatLayout, Layout, MeshLayout, OwnedBox, OwnedSpan
from zckpt.format.ranks import RankList, encode_ranks
from zckpt.plan.boxes import Box, Index, Span, box_at, cover_fault, index_at, shape_of, span_boxes, volume, whole

Interval: TypeAlias = tuple[int, int]

# Stands for every empty interval along an axis, wherever its rank says that it lies.
_EMPTY: Interval = (-1, -1)


def infer_layout(shape: Index, boxes: Mapping[Box, list[int]], spans: Mapping[Span, list[int]]) -> Layout:
    """The shortest layout for regions with these owners, each list ascending.

    That is a flat layout if all regions are spans, a mesh if they are the cells of one, and else a list of boxes.
    Raises ValueError unless the regions cover the shape exactly.
    """
    if not math.prod(shape):
        return _empty_layout(shape, boxes, spans)
    spans = {(start, stop): ranks for (start, stop), ranks in spans.items() if start < stop}
    if spans and not boxes:
        return _flat_layout(shape, spans)
    boxes = dict(boxes)
    for span, ranks in spans.items():
        for box in span_boxes(span, shape):
            boxes[box] = sorted({*ranks, *boxes.get(box, ())})
    return _as_mesh(shape, boxes) or _without_empty_boxes(shape, boxes)


def _empty_layout(shape: Index, boxes: Mapping[Box, list[int]], spans: Mapping[Span, list[int]]) -> MeshLayout:
    """A tensor without elements keeps its mesh if it has one, and is otherwise replicated on all that name it."""
    if not spans:
        mesh = _as_mesh(shape, boxes)
        if mesh is not None:
            return mesh
    owners = {rank for ranks in (*boxes.values(), *spans.values()) for rank in ranks}
    return whole_layout(shape, sorted(owners))


def _flat_layout(shape: Index, spans: Mapping[Span, list[int]]) -> FlatLayout:
    fault = cover_fault([(span,) for span in spans], (math.prod(shape),))
    if fault is not None:
        (place,), count = fault
        raise _cover_error(index_at(place, shape), count)
    regions = (OwnedSpan(start, stop - start, encode_ranks(spans[start, stop])) for start, stop in sorted(spans))
    return FlatLayout(shape, tuple(regions))


def _without_empty_boxes(shape: Index, boxes: Mapping[Box, list[int]]) -> Layout:
    """The layout of the boxes that hold elements, which may be a mesh after all."""
    boxes = {box: ranks for box, ranks in boxes.items() if volume(box)}
    fault = cover_fault(list(boxes), shape)
    if fault is not None:
        raise _cover_error(*fault)
    mesh = _as_mesh(shape, boxes)
    if mesh is not None:
        return mesh
    regions = []
    for box in sorted(boxes):
        offset = tuple(start for start, _ in box)
        regions.append(OwnedBox(offset, shape_of(box), encode_ranks(boxes[box])))
    return BoxLayout(shape, tuple(regions))


def _cover_error(element: Index, count: int) -> ValueError:
    if count:
        return ValueError(f"element {list(element)} lies in {count} regions that overlap")
    return ValueError(f"element {list(element)} lies in a gap that no rank holds")


def _as_mesh(shape: Index, boxes: Mapping[Box, list[int]]) -> MeshLayout | None:
    """The boxes as the cells of a mesh, if they are.

    Along each axis, the boxes' intervals must lie end to end. Each combination of intervals is then a cell, and all
    cells must have equally many owners. Ranks without rows become trailing cells of length zero.
    """
    owners = _merge_empty_boxes(shape, boxes)
    axes = [sorted({box[axis] for box in owners} - {_EMPTY}) for axis in range(len(shape))]
    if not all(map(_lie_end_to_end, axes, shape)):
        return None
    first_cell = tuple(intervals[0] for intervals in axes)
    replicas = len(owners.get(first_cell, ()))
    if not replicas:
        return None
    for axis, intervals in enumerate(axes):
        empty_neighbour = (*first_cell[:axis], _EMPTY, *first_cell[axis + 1 :])
        intervals += [_EMPTY] * (len(owners.get(empty_neighbour, ())) // replicas)
    if math.prod(map(len, axes)) * replicas != sum(map(len, owners.values())):
        return None
    # Each replica takes the next owner of each cell. Empty cells are the same box, and so draw on the same owners.
    unplaced = {box: iter(ranks) for box, ranks in owners.items()}
    cells = [unplaced.get(cell, iter(())) for cell in itertools.product(*axes)]
    ranks = [next(cell, -1) for _ in range(replicas) for cell in cells]
    if -1 in ranks:
        return None
    lengths = [[stop - start for start, stop in intervals] for intervals in axes]
    return mesh_layout(shape, lengths, replicas, ranks)


def _merge_empty_boxes(shape: Index, boxes: Mapping[Box, list[int]]) -> dict[Box, list[int]]:
    """The same owners, with `_EMPTY` for each empty interval along an axis that has elements."""
    owners: dict[Box, list[int]] = {}
    for box, ranks in boxes.items():
        if not volume(box):
            sides = zip(box, shape, strict=True)
            box = tuple(_EMPTY if size and start == stop else (start, stop) for (start, stop), size in sides)
        owners.setdefault(box, []).extend(ranks)
    for ranks in owners.values():
        ranks.sort()
    return owners


def _lie_end_to_end(intervals: list[Interval], size: int) -> bool:
    starts = [start for start, _ in intervals]
    stops = [stop for _, stop in intervals]
    return bool(intervals) and [0, *stops] == [*starts, size]


def mesh_layout(shape: Index, lengths: Iterable[Iterable[int]], replicas: int, ranks: Iterable[int]) -> MeshLayout:
    """A mesh from the lengths of its cells along each axis, and its ranks in C order of (replica, *cell)."""
    cuts = []
    for axis in lengths:
        cuts.append(tuple((length, len(list(same))) for length, same in itertools.groupby(axis)))
    return MeshLayout(shape, tuple(cuts), replicas, encode_ranks(ranks))


def whole_layout(shape: Index, ranks: Sequence[int]) -> MeshLayout:
    """The layout in which each of these ranks owns all of the tensor."""
    return mesh_layout(shape, [[size] for size in shape], len(ranks), ranks)


def intervals_of(layout: MeshLayout) -> list[list[Interval]]:
    """The (start, stop) of each cell along each axis."""
    lengths = [[length for length, count in axis for _ in range(count)] for axis in layout.cuts]
    return [list(itertools.pairwise(itertools.accumulate(axis, initial=0))) for axis in lengths]


class _Cuts:
    """Random access to the cells along one axis of a mesh, without expanding their (length, count) runs."""

    def __init__(self, runs: Sequence[tuple[int, int]]) -> None:
        self._lengths = [length for length, _ in runs]
        self._first_cells = list(itertools.accumulate((count for _, count in runs), initial=0))
        self._starts = list(itertools.accumulate((length * count for length, count in runs), initial=0))

    def __getitem__(self, cell: int) -> Interval:
        run = bisect.bisect_right(self._first_cells, cell) - 1
        start = self._starts[run] + (cell - self._first_cells[run]) * self._lengths[run]
        return start, start + self._lengths[run]


def boxes_of(layout: Layout, rank: int) -> list[Box]:
    """What one rank owns, as boxes. Those of a mesh may be empty."""
    if not isinstance(layout, MeshLayout):
        own = [region for region in layout.regions if rank in RankList(region.ranks)]
        return [box for region in own for box in _boxes(region, layout)]
    cells = layout.cells
    axes = [_Cuts(runs) for runs in layout.cuts]
    places = dict.fromkeys(place % math.prod(cells) for place in RankList(layout.ranks).positions(rank))
    return [tuple(cuts[cell] for cuts, cell in zip(axes, index_at(place, cells), strict=True)) for place in places]


def _boxes(region: OwnedBox | OwnedSpan, layout: Layout) -> list[Box]:
    if isinstance(region, OwnedBox):
        return [box_at(region.offset, region.shape)]
    return span_boxes((region.start, region.start + region.length), layout.shape)


def owned_boxes(layout: Layout) -> Iterator[tuple[Box, tuple[int, ...]]]:
    """Every box that is not empty, with its owners."""
    if isinstance(layout, MeshLayout):
        ranks = tuple(RankList(layout.ranks))
        cells = math.prod(layout.cells)
        for place, box in enumerate(itertools.product(*intervals_of(layout))):
            if volume(box):
                yield box, ranks[place::cells]
    else:
        for region in layout.regions:
            owners = tuple(RankList(region.ranks))
            yield from ((box, owners) for box in _boxes(region, layout) if volume(box))


def split_axes(layout: Layout) -> list[int]:
    """The axes along which owners divide the tensor."""
    if isinstance(layout, MeshLayout):
        return [axis for axis, cells in enumerate(layout.cells) if cells > 1]
    if isinstance(layout, FlatLayout):
        return [0] if layout.shape else []
    full = whole(layout.shape)
    boxes = [box_at(region.offset, region.shape) for region in layout.regions]
    return [axis for axis in range(len(full)) if any(box[axis] != full[axis] for box in boxes)]


def is_replicated(layout: Layout, world_size: int) -> bool:
    """Whether every rank owns all of the tensor."""
    return isinstance(layout, MeshLayout) and layout.replicas == world_size and not split_axes(layout)


def most_replicas(layout: Layout) -> int:
    """The most owners that any one region has."""
    if isinstance(layout, MeshLayout):
        return layout.replicas
    return max((RankList(region.ranks).length for region in layout.regions), default=1)
