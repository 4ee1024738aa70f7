"""Which bytes of a chunk a reader needs: the blocks that overlap its boxes, and no others."""

import math
from collections.abc import Iterable, Iterator

from zckpt.plan.boxes import Box, Index, Span, bounding_span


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
