"""From what ranks hold to a layout, and back."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from zckpt.format.layouts import BoxLayout, FlatLayout, Layout, MeshLayout, OwnedBox, OwnedSpan
from zckpt.format.ranks import RankList, encode_ranks
from zckpt.plan.boxes import Box, Index, Span, box_at, cover_fault, index_at, shape_of, span_boxes, volume, whole

Interval: TypeAlias = tuple[int, int]


def infer_layout(shape: Index, boxes: Mapping[Box, list[int]], spans: Mapping[Span, list[int]]) -> Layout:
    """The shortest layout for regions with these owners, each list ascending.

    Raises ValueError unless the regions cover the shape exactly.
    """
    size = math.prod(shape)
    if not size:
        owners = sorted({rank for ranks in (*boxes.values(), *spans.values()) for rank in ranks})
        return (None if spans else _as_mesh(shape, boxes)) or whole_layout(shape, owners)
    spans = {span: ranks for span, ranks in spans.items() if span[0] < span[1]}
    if spans and not boxes:
        fault = cover_fault([(span,) for span in spans], (size,))
        _refuse(fault and (index_at(fault[0][0], shape), fault[1]))
        regions = (OwnedSpan(start, stop - start, encode_ranks(spans[start, stop])) for start, stop in sorted(spans))
        return FlatLayout(shape, tuple(regions))
    if spans:
        boxes = dict(boxes)
        for span, ranks in spans.items():
            for box in span_boxes(span, shape):
                boxes[box] = sorted({*ranks, *boxes.get(box, ())})
    if mesh := _as_mesh(shape, boxes):
        return mesh
    boxes = {box: ranks for box, ranks in boxes.items() if volume(box)}
    _refuse(cover_fault(list(boxes), shape))
    return _as_mesh(shape, boxes) or BoxLayout(
        shape,
        tuple(
            OwnedBox(tuple(start for start, _ in box), shape_of(box), encode_ranks(boxes[box])) for box in sorted(boxes)
        ),
    )


def _refuse(fault: tuple[Index, int] | None) -> None:
    if fault:
        element, count = fault
        what = f"lies in {count} regions that overlap" if count else "lies in a gap that no rank holds"
        raise ValueError(f"element {list(element)} {what}")


def _as_mesh(shape: Index, boxes: Mapping[Box, list[int]]) -> MeshLayout | None:
    """The boxes as the cells of a mesh, if they are. Ranks without rows become trailing cells of length zero."""
    nothing = (-1, -1)
    owners: dict[Box, list[int]] = {}
    for box, ranks in boxes.items():
        if not volume(box):
            box = tuple(
                nothing if size and start == stop else (start, stop)
                for (start, stop), size in zip(box, shape, strict=True)
            )
            ranks = sorted(owners.get(box, []) + ranks)
        owners[box] = ranks
    axes = [sorted({box[axis] for box in owners} - {nothing}) for axis in range(len(shape))]
    for intervals, size in zip(axes, shape, strict=True):
        if [0, *(stop for _, stop in intervals)] != [*(start for start, _ in intervals), size] or not intervals:
            return None
    first = tuple(intervals[0] for intervals in axes)
    if not (replicas := len(owners.get(first, ()))):
        return None
    for axis, intervals in enumerate(axes):
        intervals += [nothing] * (len(owners.get((*first[:axis], nothing, *first[axis + 1 :]), ())) // replicas)
    if math.prod(map(len, axes)) * replicas != sum(map(len, owners.values())):
        return None
    queues = {box: iter(ranks) for box, ranks in owners.items()}
    cells = [queues.get(cell, iter(())) for cell in itertools.product(*axes)]
    order = [next(cell, -1) for _ in range(replicas) for cell in cells]
    if -1 in order:
        return None
    return mesh_layout(shape, [[stop - start for start, stop in axis] for axis in axes], replicas, order)


def mesh_layout(shape: Index, lengths: Iterable[Iterable[int]], replicas: int, ranks: Iterable[int]) -> MeshLayout:
    cuts = tuple(tuple((length, len(list(same))) for length, same in itertools.groupby(axis)) for axis in lengths)
    return MeshLayout(shape, cuts, replicas, encode_ranks(ranks))


def whole_layout(shape: Index, ranks: Sequence[int]) -> MeshLayout:
    return mesh_layout(shape, [[size] for size in shape], len(ranks), ranks)


def intervals_of(layout: MeshLayout) -> list[list[Interval]]:
    """The (start, stop) of each cell along each axis."""
    lengths = [[length for length, count in axis for _ in range(count)] for axis in layout.cuts]
    return [list(itertools.pairwise(itertools.accumulate(axis, initial=0))) for axis in lengths]


def _interval(cuts: Sequence[tuple[int, int]], cell: int) -> Interval:
    start = 0
    for length, count in cuts:
        if cell < count:
            break
        start, cell = start + length * count, cell - count
    return start + cell * length, start + (cell + 1) * length


def boxes_of(layout: Layout, rank: int) -> list[Box]:
    """What one rank owns, as boxes. Those of a mesh may be empty."""
    if isinstance(layout, MeshLayout):
        cells = layout.cells
        places = dict.fromkeys(place % math.prod(cells) for place in RankList(layout.ranks).positions(rank))
        return [tuple(map(_interval, layout.cuts, index_at(place, cells))) for place in places]
    return [box for region in layout.regions if rank in RankList(region.ranks) for box in _boxes(region, layout)]


def _boxes(region: OwnedBox | OwnedSpan, layout: Layout) -> list[Box]:
    if isinstance(region, OwnedBox):
        return [box_at(region.offset, region.shape)]
    return span_boxes((region.start, region.start + region.length), layout.shape)


def owned_boxes(layout: Layout) -> Iterator[tuple[Box, tuple[int, ...]]]:
    """Every box that is not empty, with its owners."""
    if isinstance(layout, MeshLayout):
        ranks, cells = tuple(RankList(layout.ranks)), math.prod(layout.cells)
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
    if isinstance(layout, MeshLayout):
        return layout.replicas
    return max((RankList(region.ranks).length for region in layout.regions), default=1)
