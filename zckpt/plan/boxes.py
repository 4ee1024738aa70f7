"""Boxes and spans, the two kinds of region."""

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
    return tuple([(0, size) for size in shape])


def box_at(offset: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple([(start, start + size) for start, size in zip(offset, shape, strict=True)])


def shape_of(box: Box) -> Index:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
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
    return (start, stop) if stop - start == volume(box) else None


def span_boxes(span: Span, shape: Sequence[int]) -> list[Box]:
    """A span as at most `2 * axes - 1` boxes of consecutive elements, in order."""
    start, stop = span
    if start >= stop:
        return []
    if not shape:
        return [()]
    row, rest = math.prod(shape[1:]), shape[1:]
    first, last = -(-start // row), stop // row

    def inside(at: int, begin: int, end: int) -> list[Box]:
        return [((at, at + 1), *box) for box in span_boxes((begin - at * row, end - at * row), rest)]

    if first > last:
        return inside(last, start, stop)
    middle = [((first, last), *whole(rest))] if first < last else []
    return inside(first - 1, start, first * row) + middle + inside(last, last * row, stop)


def slabs(shape: Sequence[int], elements: int) -> Iterator[Box]:
    """Cut an array into boxes of consecutive elements, in order, none of more than `elements`."""
    if math.prod(shape) <= elements:
        yield from [whole(shape)] if all(shape) else []
    elif (rows := elements // math.prod(shape[1:])) > 0:
        for start in range(0, shape[0], rows):
            yield ((start, min(start + rows, shape[0])), *whole(shape[1:]))
    else:
        for at in range(shape[0]):
            yield from (((at, at + 1), *box) for box in slabs(shape[1:], elements))


def chunks_touching(box: Box, chunks: Sequence[int]) -> Iterable[Index]:
    if any(start >= stop for start, stop in box):
        return ()
    return itertools.product(
        *[range(start // edge, -(-stop // edge)) for (start, stop), edge in zip(box, chunks, strict=True)]
    )


def padded_chunk_box(index: Index, chunks: Sequence[int]) -> Box:
    return tuple([(at * edge, (at + 1) * edge) for at, edge in zip(index, chunks, strict=True)])


def chunk_box(index: Index, chunks: Sequence[int], shape: Sequence[int]) -> Box:
    """The elements of a tensor that a chunk holds; an edge chunk's padding is left out."""
    return tuple([(at * edge, min((at + 1) * edge, size)) for at, edge, size in zip(index, chunks, shape, strict=True)])


def cover_fault(boxes: Sequence[Box], shape: Sequence[int]) -> tuple[Index, int] | None:
    """The first element that the boxes do not cover exactly once, and how often they do; None if there is none.

    Differencing a box along every axis leaves +1 or -1 at each corner. Boxes tile a shape just if their corners
    cancel to the shape's own, which takes linear time instead of a comparison of all pairs.
    """
    boxes = [box for box in boxes if volume(box)]
    axes = [axis for axis, size in enumerate(shape) if any(box[axis] != (0, size) for box in boxes)]
    signs = [(-1) ** sum(ends) for ends in itertools.product((0, 1), repeat=len(axes))]
    corners: Counter[Index] = Counter()
    for weight, group in ((1, boxes), (-1, [whole(shape)] if all(shape) else [])):
        for box in group:
            for corner, sign in zip(itertools.product(*[box[axis] for axis in axes]), signs, strict=True):
                corners[corner] += weight * sign
    faults = [corner for corner, count in corners.items() if count]
    if not faults:
        return None
    first = dict(zip(axes, min(faults), strict=True))
    return tuple(first.get(axis, 0) for axis in range(len(shape))), corners[min(faults)] + 1
