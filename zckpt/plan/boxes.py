"""Boxes and spans, the two kinds of region.

`-(-a // b)`, here and in the rest of the package, is division that rounds up.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType
from typing import TypeAlias

Index: TypeAlias = tuple[int, ...]
# A (start, stop) pair for each axis.
Box: TypeAlias = tuple[tuple[int, int], ...]
# A (start, stop) range of elements in C order.
Span: TypeAlias = tuple[int, int]


def whole(shape: Sequence[int]) -> Box:
    """The box of all elements."""
    return tuple([(0, size) for size in shape])


def box_at(offset: Sequence[int], shape: Sequence[int]) -> Box:
    """The box of a shape whose first corner lies at `offset`."""
    return tuple([(start, start + size) for start, size in zip(offset, shape, strict=True)])


def shape_of(box: Box) -> Index:
    """The length of each side."""
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    """The number of elements."""
    return math.prod([stop - start for start, stop in box])


def intersect(first: Box, second: Box) -> Box | None:
    """The common elements, or None where there are none. The box of a scalar is empty as a tuple, yet not None."""
    common = []
    for (start, stop), (other_start, other_stop) in zip(first, second, strict=True):
        start, stop = max(start, other_start), min(stop, other_stop)
        if start >= stop:
            return None
        common.append((start, stop))
    return tuple(common)


def within(box: Box, outer: Box) -> Box:
    """`box`, measured from the first corner of `outer`."""
    return tuple([(start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, outer, strict=True)])


def shifted(box: Box, outer: Box) -> Box:
    """The reverse of `within`."""
    return tuple([(start + origin, stop + origin) for (start, stop), (origin, _) in zip(box, outer, strict=True)])


def slices(box: Box) -> tuple[slice | EllipsisType, ...]:
    """An index that gives a view, also of an array without axes."""
    return (*[slice(start, stop) for start, stop in box], ...)


def position(index: Iterable[int], shape: Sequence[int]) -> int:
    """Where an index comes in C order."""
    found = 0
    for at, size in zip(index, shape, strict=True):
        found = found * size + at
    return found


def index_at(place: int, shape: Sequence[int]) -> Index:
    """The reverse of `position`."""
    index = []
    for size in reversed(shape):
        place, at = divmod(place, size)
        index.append(at)
    return tuple(reversed(index))


def bounding_span(box: Box, shape: Sequence[int]) -> Span:
    """From the first element of a box that is not empty to its last."""
    return position([start for start, _ in box], shape), position([stop - 1 for _, stop in box], shape) + 1


def as_span(box: Box, shape: Sequence[int]) -> Span | None:
    """The box as a span, if its elements are consecutive."""
    start, stop = bounding_span(box, shape)
    if stop - start != volume(box):
        return None
    return start, stop


def span_boxes(span: Span, shape: Sequence[int]) -> list[Box]:
    """A span as at most `2 * axes - 1` boxes of consecutive elements, in order.

    They are the end of one row, some whole rows, and the start of another. The partial rows are cut likewise.
    """
    start, stop = span
    if start >= stop:
        return []
    if not shape:
        return [()]
    row_shape = shape[1:]
    row_size = math.prod(row_shape)
    first_whole_row = -(-start // row_size)
    last_row = stop // row_size

    def inside(row: int, begin: int, end: int) -> list[Box]:
        in_row = begin - row * row_size, end - row * row_size
        return [((row, row + 1), *box) for box in span_boxes(in_row, row_shape)]

    if first_whole_row > last_row:
        return inside(last_row, start, stop)
    boxes = inside(first_whole_row - 1, start, first_whole_row * row_size)
    if first_whole_row < last_row:
        boxes.append(((first_whole_row, last_row), *whole(row_shape)))
    return boxes + inside(last_row, last_row * row_size, stop)


def slabs(shape: Sequence[int], elements: int) -> Iterator[Box]:
    """Cut an array into boxes of consecutive elements, in order, none of more than `elements`."""
    if not all(shape):
        return
    if math.prod(shape) <= elements:
        yield whole(shape)
        return
    rows = elements // math.prod(shape[1:])
    if rows:
        for start in range(0, shape[0], rows):
            yield ((start, min(start + rows, shape[0])), *whole(shape[1:]))
    else:
        for row in range(shape[0]):
            for box in slabs(shape[1:], elements):
                yield ((row, row + 1), *box)


def chunks_touching(box: Box, chunks: Sequence[int]) -> Iterable[Index]:
    """The indices of the chunks, of the shape `chunks`, that hold some of a box; in C order."""
    if any(start >= stop for start, stop in box):
        return ()
    return itertools.product(
        *[range(start // edge, -(-stop // edge)) for (start, stop), edge in zip(box, chunks, strict=True)]
    )


def padded_chunk_box(index: Index, chunks: Sequence[int]) -> Box:
    """A chunk as it is stored: an edge chunk reaches past its tensor."""
    return tuple([(at * edge, (at + 1) * edge) for at, edge in zip(index, chunks, strict=True)])


def chunk_box(index: Index, chunks: Sequence[int], shape: Sequence[int]) -> Box:
    """The elements of a tensor that a chunk holds; an edge chunk's padding is left out."""
    return tuple([(at * edge, min((at + 1) * edge, size)) for at, edge, size in zip(index, chunks, shape, strict=True)])


def cut_by_chunks(box: Box, chunks: Sequence[int], shape: Sequence[int]) -> Iterator[tuple[Index, Box]]:
    """Each chunk that holds some of a box, and the elements that it holds. What lies past the shape is left out."""
    inside = intersect(box, whole(shape))
    if inside is None:
        return
    for index in chunks_touching(inside, chunks):
        common = intersect(inside, padded_chunk_box(index, chunks))
        assert common is not None
        yield index, common


def cover_fault(boxes: Sequence[Box], shape: Sequence[int]) -> tuple[Index, int] | None:
    """The first element that the boxes do not cover exactly once, and how often they do; None if there is none.

    Differencing a box along every axis leaves +1 or -1 at each corner. Boxes tile a shape just if their corners
    cancel to the shape's own, which takes linear time instead of a comparison of all pairs.
    """
    boxes = [box for box in boxes if volume(box)]
    cut_axes = [axis for axis, size in enumerate(shape) if any(box[axis] != (0, size) for box in boxes)]
    # A corner's sign flips with each axis along which it is the box's stop, and not its start.
    signs = [(-1) ** sum(stops) for stops in itertools.product((0, 1), repeat=len(cut_axes))]
    corners: Counter[Index] = Counter()

    def add(box: Box, weight: int) -> None:
        for corner, sign in zip(itertools.product(*[box[axis] for axis in cut_axes]), signs, strict=True):
            corners[corner] += weight * sign

    for box in boxes:
        add(box, 1)
    if all(shape):
        add(whole(shape), -1)
    first = min((corner for corner, excess in corners.items() if excess), default=None)
    if first is None:
        return None
    coordinates = dict(zip(cut_axes, first, strict=True))
    element = tuple(coordinates.get(axis, 0) for axis in range(len(shape)))
    return element, corners[first] + 1
