"""Where DeepSpeed's flat tensors have the elements of each parameter, and a tensor that is read from such pieces."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zckpt.convert.formats.torch_file import part_of
from zckpt.convert.state.contents import Stored
from zckpt.engine.state.buffers import Buffer
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import (
    Box,
    Index,
    bounding_span,
    intersect,
    shape_of,
    slices,
    span_boxes,
    volume,
    within,
)


class Run(NamedTuple):
    """The `length` elements of a parameter from `start` on, which lie at `offset` in the flat tensor of `rank`."""

    start: int
    length: int
    rank: int
    offset: int


class Layout(NamedTuple):
    """How the ranks' flat tensors of one group or sub-group hold its parameters."""

    #: The runs of each parameter, in order.
    runs: list[list[Run]]
    #: The length of each rank's flat tensor with its padding.
    part_length: int
    #: The elements of all ranks together that come before the padding at the end, if they are laid end to end.
    used_length: int | None


def end_to_end(shapes: Sequence[Index], gaps: Sequence[int], ranks: int) -> Layout:
    """ZeRO-1 and -2 put the parameters in a row, each followed by its gap, and cut that into equal parts.

    The row is padded so that the parts have an even length.
    """
    sizes = list(map(math.prod, shapes))
    used = sum(sizes) + sum(gaps)
    part = 2 * -(-used // (2 * ranks))
    runs = []
    begin = 0
    for size, gap in zip(sizes, gaps, strict=True):
        own = []
        start = 0
        while start < size:
            rank, offset = divmod(begin + start, part)
            own.append(Run(start, min(size - start, part - offset), rank, offset))
            start += own[-1].length
        runs.append(own)
        begin += size + gap
    return Layout(runs, part, used)


def side_by_side(shapes: Sequence[Index], ranks: int) -> Layout:
    """ZeRO-3 pads each parameter and cuts it into equal parts. A rank has its parts in a row."""
    runs = []
    offset = 0
    for size in map(math.prod, shapes):
        part = -(-size // ranks)
        starts = range(0, size, max(part, 1))
        runs.append([Run(start, min(part, size - start), rank, offset) for rank, start in enumerate(starts)])
        offset += part
    return Layout(runs, offset, None)


def joined(shape: Index, runs: Sequence[Run], flats: Sequence[Stored]) -> Stored:
    """The tensor whose runs lie in `flats`, which has one contiguous tensor for each rank."""
    buffer = _Joined(shape, runs, flats)
    return Stored(flats[0].dtype, shape, buffer, "torch", check=buffer.check)


class _Joined(Buffer):
    def __init__(self, shape: Index, runs: Sequence[Run], flats: Sequence[Stored]) -> None:
        self._shape, self._runs, self._flats = shape, runs, flats

    def read(self, box: Box, out: Array) -> None:
        for part, in_part, in_box in self._parts(box):
            part.buffer.read(in_part, out[slices(in_box)])

    def check(self, boxes: Sequence[Box]) -> None:
        """As `Stored.check`."""
        for box in boxes:
            for part, in_part, _ in self._parts(box):
                if part.check:
                    part.check([in_part])

    def _parts(self, box: Box) -> Iterator[tuple[Stored, Box, Box]]:
        """Each box-shaped part of a run that meets `box`, with their common elements as measured from either."""
        if not volume(box):
            return
        begin, end = bounding_span(box, self._shape)
        first = bisect.bisect_right(self._runs, begin, key=lambda run: run.start) - 1
        stop = bisect.bisect_left(self._runs, end, key=lambda run: run.start)
        for run in self._runs[first:stop]:
            offset = run.offset
            for held in span_boxes((run.start, run.start + run.length), self._shape):
                common = intersect(held, box)
                if common is not None:
                    part = part_of(self._flats[run.rank], offset, shape_of(held))
                    yield part, within(common, held), within(common, box)
                offset += volume(held)
