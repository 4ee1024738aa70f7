"""A picture of one tensor: which ranks own what, and where the chunks' borders run.

The tensor is cut at every border of a region or a chunk. Each cell is labelled with its owners, so the colours
only repeat what the text says.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from zckpt.cli.text import Line, Page, Span, ends, numbers, paragraph
from zckpt.format.layouts import Layout
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Box
from zckpt.plan.ownership import owned_boxes

# Light enough for black text, and seven, so that the columns of a mesh of 2^n ranks do not become stripes.
_COLOURS = tuple(f"color(16) on color({code})" for code in (117, 215, 114, 218, 186, 147, 80))
_HEAD, _TAIL = 10, 3

_Region = tuple[Box, tuple[int, ...]]


@dataclass(frozen=True)
class _Axis:
    number: int
    #: The (start, stop) of each cell.
    cells: list[tuple[int, int]]
    chunk: int

    def is_border(self, at: int) -> bool:
        return at % self.chunk == 0 or at == self.cells[-1][1]


def ownership_map(info: TensorInfo, layout: Layout, page: Page, *, everything: bool) -> list[Line]:
    regions = list(owned_boxes(layout))
    if not regions:
        return []
    axes = []
    for at, (length, chunk) in enumerate(zip(info.shape, info.chunks, strict=True)):
        cuts = {length, *range(0, length, chunk), *(edge for box, _ in regions for edge in box[at])}
        axes.append(_Axis(at, list(itertools.pairwise(sorted(cuts))), chunk))
    varying = sorted((axis for axis in axes if len(axis.cells) > 1), key=lambda axis: -len(axis.cells))
    drawing = _Drawing(regions, page, everything)
    if len(varying) < 2:
        where = f"along axis {varying[0].number}" if varying else "of the one chunk"
        lines = drawing.strip(varying[0]) if varying else [[drawing.bar, drawing.cell(regions[0][1], 0), drawing.bar]]
        caption = f"Owners {where}" + (f"; {drawing.bar[0]} is a chunk's border." if varying else ".")
    else:
        down, across = sorted(varying[:2], key=lambda axis: axis.number)
        lines = drawing.sheet(down, across)
        caption = f"Owners, with axis {down.number} down and axis {across.number} across; lines are chunks' borders."
        if len(varying) > 2:
            caption += " A cell stands for all of the other axes."
    return [*paragraph(caption, page, "dim"), *lines]


def _overlapping(regions: Sequence[_Region], axis: _Axis, cell: tuple[int, int]) -> list[_Region]:
    return [one for one in regions if one[0][axis.number][0] <= cell[0] < one[0][axis.number][1]]


class _Drawing:
    def __init__(self, regions: list[_Region], page: Page, everything: bool) -> None:
        self._regions, self._page, self._everything = regions, page, everything
        self._width = page.width or 80
        self.bar = ("│" if page.is_unicode else "|", "dim")

    def _label(self, owners: Sequence[int]) -> str:
        return numbers(owners, self._page, 9)

    def cell(self, owners: Sequence[int], width: int) -> Span:
        return f" {self._label(owners)} ".center(width), _COLOURS[min(owners) % len(_COLOURS)]

    def _border(self, axis: _Axis, at: int) -> Span:
        return self.bar if axis.is_border(at) else " "

    def strip(self, axis: _Axis) -> list[Line]:
        """One axis, wrapped like a hex dump: each line begins with the index of its first element."""
        starts = {box[axis.number][0]: owners for box, owners in self._regions}
        width = max(len(self._label(owners)) for owners in set(starts.values())) + 2
        cells, owners = [], starts[0]
        for start, stop in axis.cells:
            cells.append((start, stop, owners := starts.get(start, owners)))
        margin = len(str(axis.cells[-1][0]))
        fitting = max(1, (self._width - margin - 2) // (width + 1))
        each = fitting if len(cells) <= fitting else 1 << (fitting.bit_length() - 1)
        rows = [cells[at : at + each] for at in range(0, len(cells), each)]
        lines: list[Line] = []
        for row in rows if self._everything else ends(rows, _HEAD, _TAIL):
            if row is None:
                lines.append((self._page.ellipsis.rjust(margin), "dim"))
                continue
            line: list[Span] = [(f"{row[0][0]:>{margin}} ", "dim"), self._border(axis, row[0][0])]
            for _, stop, owners in row:
                line += [self.cell(owners, width), self._border(axis, stop)]
            lines.append(line)
        return lines

    def sheet(self, down: _Axis, across: _Axis) -> list[Line]:
        """Two axes. Rows and columns begin with the index of their first element."""
        margin = max(len(str(down.cells[-1][0])), len(self._page.ellipsis))
        width = max(len(str(across.cells[-1][0])), *(len(self._label(owners)) + 2 for _, owners in self._regions))
        rows = list(down.cells) if self._everything else ends(down.cells, _HEAD - 2, _TAIL - 1)
        bands = [_overlapping(self._regions, down, row) if row else [] for row in rows]
        while True:  # a cell that spans other axes may have more owners, and need more room, than any one region
            fitting = max(4, (self._width - margin - 2) // (width + 1))
            columns = list(across.cells) if self._everything else ends(across.cells, fitting - 3, 2)
            owners = [
                [
                    [rank for _, own in _overlapping(band, across, cell) for rank in own] if cell else []
                    for cell in columns
                ]
                for band in bands
            ]
            if (needed := max(len(self._label(ranks)) + 2 for row in owners for ranks in row)) <= width:
                break
            width = needed
        stops = [(column or after or (0, 0))[bool(column)] for column, after in itertools.pairwise([*columns, None])]
        titles = " ".join(str(column[0] if column else "").ljust(width) for column in columns)
        dash, cross = "─┼" if self._page.is_unicode else "-+"
        rule = cross + "".join(dash * width + (cross if across.is_border(stop) else dash) for stop in stops)
        lines: list[Line] = [(" " * (margin + 2) + titles, "dim")]
        border: Line = (" " * (margin + 1) + rule, "dim")
        for row, ranks in zip(rows, owners, strict=True):
            if row is None:
                lines.append((self._page.ellipsis.rjust(margin), "dim"))
                continue
            if down.is_border(row[0]):
                lines.append(border)
            line: list[Span] = [(f"{row[0]:>{margin}} ", "dim"), self.bar]
            for own, stop in zip(ranks, stops, strict=True):
                gap = (self._page.ellipsis.center(width), "dim")
                line += [self.cell(own, width) if own else gap, self._border(across, stop)]
            lines.append(line)
        return [*lines, border]
