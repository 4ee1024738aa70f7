"""Which bytes of a chunk a reader needs: the blocks that overlap its boxes, and no others."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from zckpt.plan.boxes import (
    Box,
    Index,
    Span,
    bounding_span,
    chunks_touching,
    intersect,
    padded_chunk_box,
    volume,
    within,
)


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
    by_chunk: defaultdict[Index, list[Overlap]] = defaultdict(list)
    for number, box in enumerate(boxes):
        inside = tuple([(start, min(stop, size)) for (start, stop), size in zip(box, shape, strict=True)])
        for index in chunks_touching(inside, chunks):
            extent = padded_chunk_box(index, chunks)
            if (common := intersect(inside, extent)) is not None:
                first, last = bounding_span(wanted := within(common, extent), chunks)
                span = first * itemsize, last * itemsize, last - first == volume(wanted)
                by_chunk[index].append(Overlap(number, wanted, within(box, extent), within(common, box), *span))
    return [
        Stretch(index, start, stop, [one for one in overlaps if one.start < stop and start < one.stop])
        for index, overlaps in by_chunk.items()
        for start, stop in byte_ranges([one.wanted for one in overlaps], chunks, itemsize, block, window)
    ]


def byte_ranges(boxes: Iterable[Box], chunks: Index, itemsize: int, block: int, window: int) -> list[Span]:
    """Ranges of whole blocks, none longer than `window`, that hold the boxes. Boxes are measured in the chunk."""
    size = math.prod(chunks) * itemsize
    if size <= block:
        return [(0, size)]
    spans = sorted(span for box in boxes for span in _dense_spans(box, chunks, block // itemsize))
    merged: list[list[int]] = []
    for start, stop in spans:
        start, stop = start * itemsize // block * block, min(size, -(-stop * itemsize // block) * block)
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    step = max(block, window // block * block)
    return [(at, min(at + step, stop)) for start, stop in merged for at in range(start, stop, step)]


def _dense_spans(box: Box, shape: Index, block: int) -> Iterator[Span]:
    """Spans that hold the box, and inside which it leaves no gap as long as a block."""
    for axis, (start, stop) in enumerate(box):
        if stop - start > 1 and _widest_gap(box[axis:], shape[axis:]) >= block:
            for at in range(start, stop):
                yield from _dense_spans((*box[:axis], (at, at + 1), *box[axis + 1 :]), shape, block)
            return
        if stop - start > 1:
            break
    yield bounding_span(box, shape)


def _widest_gap(box: Box, shape: Index) -> int:
    """The most elements that lie between two neighbouring elements of the box."""
    start, stop = bounding_span(box[1:], shape[1:])
    inner = _widest_gap(box[1:], shape[1:]) if len(box) > 1 else 0
    outer = math.prod(shape[1:]) - (stop - start) if box[0][1] - box[0][0] > 1 else 0
    return max(inner, outer)
