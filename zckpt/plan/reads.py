"""Which bytes of a chunk a reader needs: the blocks that overlap its boxes, and no others."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from zckpt.plan.boxes import Box, Index, Span, bounding_span, cut_by_chunks, padded_chunk_box, volume, within


class Overlap(NamedTuple):
    """The elements that one of a reader's boxes has in common with a chunk."""

    #: Which box.
    number: int
    #: The elements, and all of the box; both measured in the chunk.
    wanted: Box
    box: Box
    #: The elements, measured in the box.
    place: Box
    #: The chunk's bytes from the first element to the last, and whether all of them are wanted.
    start: int
    stop: int
    is_run: bool


class Stretch(NamedTuple):
    """A range of whole blocks in a chunk's bytes, with the overlaps that reach into it."""

    chunk: Index
    start: int
    stop: int
    overlaps: Sequence[Overlap]


def plan_stretches(
    boxes: Sequence[Box], shape: Index, chunks: Index, itemsize: int, block: int, window: int
) -> list[Stretch]:
    """What to read for these boxes of a tensor. A box may reach past the shape, as a padded target does."""
    stretches = []
    for index, overlaps in _overlaps_by_chunk(boxes, shape, chunks, itemsize).items():
        ranges = byte_ranges([overlap.wanted for overlap in overlaps], chunks, itemsize, block, window)
        for (start, stop), reaching in zip(ranges, _overlaps_by_range(overlaps, ranges), strict=True):
            stretches.append(Stretch(index, start, stop, reaching))
    return stretches


def _overlaps_by_chunk(boxes: Sequence[Box], shape: Index, chunks: Index, itemsize: int) -> dict[Index, list[Overlap]]:
    by_chunk: defaultdict[Index, list[Overlap]] = defaultdict(list)
    for number, box in enumerate(boxes):
        for index, common in cut_by_chunks(box, chunks, shape):
            extent = padded_chunk_box(index, chunks)
            wanted = within(common, extent)
            start, stop = bounding_span(wanted, chunks)
            overlap = Overlap(
                number,
                wanted,
                box=within(box, extent),
                place=within(common, box),
                start=start * itemsize,
                stop=stop * itemsize,
                is_run=stop - start == volume(wanted),
            )
            by_chunk[index].append(overlap)
    return by_chunk


def _overlaps_by_range(overlaps: list[Overlap], ranges: list[Span]) -> list[list[Overlap]]:
    """For each of some ascending ranges of bytes, the overlaps that reach into it."""
    if len(ranges) == 1:
        return [overlaps]
    starts, stops = zip(*ranges, strict=True)
    by_range: list[list[Overlap]] = [[] for _ in ranges]
    for overlap in overlaps:
        for number in range(bisect.bisect_right(stops, overlap.start), bisect.bisect_left(starts, overlap.stop)):
            by_range[number].append(overlap)
    return by_range


def byte_ranges(boxes: Iterable[Box], chunks: Index, itemsize: int, block: int, window: int) -> list[Span]:
    """Ranges of whole blocks, none longer than `window`, that hold the boxes. Boxes are measured in the chunk."""
    size = math.prod(chunks) * itemsize
    if size <= block:
        return [(0, size)]
    spans = sorted(span for box in boxes for span in _dense_spans(box, chunks, block // itemsize))
    merged: list[Span] = []
    for first, last in spans:
        # From elements to bytes, and outwards to whole blocks.
        start = first * itemsize // block * block
        stop = min(size, -(-last * itemsize // block) * block)
        if merged and start <= merged[-1][1]:
            start, earlier_stop = merged.pop()
            stop = max(stop, earlier_stop)
        merged.append((start, stop))
    step = max(block, window // block * block)
    return [(at, min(at + step, stop)) for start, stop in merged for at in range(start, stop, step)]


def _dense_spans(box: Box, shape: Index, block: int) -> Iterator[Span]:
    """Spans that hold the box, and inside which it leaves no gap as long as a block.

    A box with such a gap is taken apart along its first axis that has more than one element.
    """
    axis = next((axis for axis, (start, stop) in enumerate(box) if stop - start > 1), None)
    if axis is None or _widest_gap(box[axis:], shape[axis:]) < block:
        yield bounding_span(box, shape)
        return
    for at in range(*box[axis]):
        yield from _dense_spans((*box[:axis], (at, at + 1), *box[axis + 1 :]), shape, block)


def _widest_gap(box: Box, shape: Index) -> int:
    """The most elements that lie between two neighbouring elements of the box."""
    if not box:
        return 0
    (first_row, end_row), row = box[0], box[1:]
    inside_a_row = _widest_gap(row, shape[1:])
    if end_row - first_row == 1:
        return inside_a_row
    start, stop = bounding_span(row, shape[1:])
    between_rows = math.prod(shape[1:]) - (stop - start)
    return max(inside_a_row, between_rows)
