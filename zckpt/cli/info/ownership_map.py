"""A picture of one tensor: which ranks own what, and where the chunks' borders run.

Each axis is cut into cells at every border of a region or a chunk. If only one axis has several cells, they are drawn
as a strip. Otherwise the two axes with the most cells are drawn as a sheet. Each cell is labelled with its owners, so
the colours only repeat what the text says.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zckpt.cli.text import Line, Page, Span, first_and_last, numbers, paragraph
from zckpt.engine.reader.checkpoint import Region, regions_of
from zckpt.format.layouts import Layout
from zckpt.format.manifest import TensorInfo

# Light enough for black text, and seven, so that the columns of a mesh of 2^n ranks do not become stripes.
_COLOURS = tuple(f"color(16) on color({code})" for code in (117, 215, 114, 218, 186, 147, 80))
_ROOM_FOR_OWNERS = 9


class _Cell(NamedTuple):
    start: int
    stop: int


@dataclass(frozen=True)
class _Axis:
    """One axis of the tensor, cut into cells."""

    number: int
    cells: list[_Cell]
    chunk_length: int

    def is_chunk_border(self, at: int) -> bool:
        """Whether a chunk begins or ends at this index."""
        return at % self.chunk_length == 0 or at == self.cells[-1].stop

    def regions_over(self, cell: _Cell, regions: Sequence[Region]) -> list[Region]:
        """The regions that reach over a cell of this axis. None begins or ends inside one."""
        return [one for one in regions if 0 <= cell.start - one.offset[self.number] < one.shape[self.number]]


def ownership_map(info: TensorInfo, layout: Layout, page: Page, *, everything: bool) -> list[Line]:
    """A caption and the picture; nothing for an empty tensor. Without `everything`, a large one loses its middle."""
    regions = regions_of(layout)
    if not regions:
        return []
    axes = [_cut_axis(number, info, regions) for number in range(len(info.shape))]
    divided = sorted((axis for axis in axes if len(axis.cells) > 1), key=lambda axis: -len(axis.cells))
    drawing = _Drawing(regions, page, everything)
    if not divided:
        caption = "Owners of the one chunk."
        lines = drawing.single_cell()
    elif len(divided) == 1:
        caption = f"Owners along axis {divided[0].number}; {drawing.bar} is a chunk's border."
        lines = drawing.strip(divided[0])
    else:
        down, across = sorted(divided[:2], key=lambda axis: axis.number)
        caption = f"Owners, with axis {down.number} down and axis {across.number} across; lines are chunks' borders."
        if len(divided) > 2:
            caption += " A cell stands for all of the other axes."
        lines = drawing.sheet(down, across)
    return [*paragraph(caption, page, "dim"), *lines]


def _cut_axis(number: int, info: TensorInfo, regions: list[Region]) -> _Axis:
    length = info.shape[number]
    cuts = {*range(0, length, info.chunks[number]), length}
    cuts.update(region.offset[number] for region in regions)
    cuts.update(region.offset[number] + region.shape[number] for region in regions)
    cells = [_Cell(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]
    return _Axis(number, cells, info.chunks[number])


@dataclass(frozen=True)
class _Columns:
    """The columns of a sheet that are drawn, where None stands for those that are left out."""

    cells: Sequence[_Cell | None]
    width: int
    #: The owners in each row and column; none where either is left out.
    owners: list[list[list[int]]]

    def right_edges(self) -> list[int]:
        """Where each column ends. One that stands for several ends where the next begins."""
        edges = []
        for cell, following in itertools.pairwise([*self.cells, None]):
            if cell is not None:
                edges.append(cell.stop)
            elif following is not None:
                edges.append(following.start)
        return edges


class _Drawing:
    """Draws the owners of one tensor's regions on a page."""

    def __init__(self, regions: list[Region], page: Page, everything: bool) -> None:
        self._regions = regions
        self._page = page
        self._everything = everything
        self.bar = "│" if page.is_unicode else "|"

    def _label(self, owners: Sequence[int]) -> str:
        return f" {numbers(owners, self._page, _ROOM_FOR_OWNERS)} "

    def _cell(self, owners: Sequence[int], width: int) -> Span:
        if not owners:
            return self._page.ellipsis.center(width), "dim"
        return self._label(owners).center(width), _COLOURS[min(owners) % len(_COLOURS)]

    def _border(self, axis: _Axis, at: int) -> Span:
        return (self.bar, "dim") if axis.is_chunk_border(at) else " "

    def _widest_label(self) -> int:
        return max(len(self._label(owners)) for owners in {region.ranks for region in self._regions})

    def _cells_that_fit(self, margin: int, width: int) -> int:
        """In one line, after the margin with its index, when each is followed by a border."""
        return ((self._page.width or 80) - margin - 2) // (width + 1)

    def single_cell(self) -> list[Line]:
        """A tensor of one chunk and one region."""
        return [[(self.bar, "dim"), self._cell(self._regions[0].ranks, 0), (self.bar, "dim")]]

    def strip(self, axis: _Axis) -> list[Line]:
        """One axis, wrapped like a hex dump: each line begins with the index of its first element."""
        owners_at = {region.offset[axis.number]: region.ranks for region in self._regions}
        for previous, cell in itertools.pairwise(axis.cells):
            owners_at.setdefault(cell.start, owners_at[previous.start])  # where a region goes on into the next chunk

        width = self._widest_label()
        margin = len(str(axis.cells[-1].start))
        per_line = max(1, self._cells_that_fit(margin, width))
        if len(axis.cells) > per_line:
            per_line = 1 << (per_line.bit_length() - 1)  # a power of two, so that lines begin at round ranks
        rows = [axis.cells[start : start + per_line] for start in range(0, len(axis.cells), per_line)]

        lines: list[Line] = []
        for row in rows if self._everything else first_and_last(rows, 10, 3):
            if row is None:
                lines.append((self._page.ellipsis.rjust(margin), "dim"))
                continue
            line: list[Span] = [(f"{row[0].start:>{margin}} ", "dim"), self._border(axis, row[0].start)]
            for cell in row:
                line += [self._cell(owners_at[cell.start], width), self._border(axis, cell.stop)]
            lines.append(line)
        return lines

    def sheet(self, down: _Axis, across: _Axis) -> list[Line]:
        """Two axes. Rows and columns begin with the index of their first element."""
        margin = max(len(str(down.cells[-1].start)), len(self._page.ellipsis))
        rows = down.cells if self._everything else first_and_last(down.cells, 8, 2)
        regions_by_row = [down.regions_over(row, self._regions) if row else [] for row in rows]
        columns = self._fit_columns(across, regions_by_row, margin)
        right_edges = columns.right_edges()

        dash, cross = "─┼" if self._page.is_unicode else "-+"
        rule = " " * (margin + 1) + cross
        for edge in right_edges:
            rule += dash * columns.width + (cross if across.is_chunk_border(edge) else dash)
        titles = [str(cell.start) if cell else "" for cell in columns.cells]

        lines: list[Line] = [(" " * (margin + 2) + " ".join(title.ljust(columns.width) for title in titles), "dim")]
        for row, owners_in_row in zip(rows, columns.owners, strict=True):
            if row is None:
                lines.append((self._page.ellipsis.rjust(margin), "dim"))
                continue
            if down.is_chunk_border(row.start):
                lines.append((rule, "dim"))
            line: list[Span] = [(f"{row.start:>{margin}} ", "dim"), (self.bar, "dim")]
            for owners, edge in zip(owners_in_row, right_edges, strict=True):
                line += [self._cell(owners, columns.width), self._border(across, edge)]
            lines.append(line)
        return [*lines, (rule, "dim")]

    def _fit_columns(self, across: _Axis, regions_by_row: list[list[Region]], margin: int) -> _Columns:
        """Choose the columns and their width, which depend on each other.

        A cell that stands for other axes too may have more owners, and need more room, than any one region. Then the
        choice is made again with wider, and so fewer, columns.
        """
        width = max(len(str(across.cells[-1].start)), self._widest_label())
        while True:
            fitting = max(4, self._cells_that_fit(margin, width))
            cells = across.cells if self._everything else first_and_last(across.cells, fitting - 3, 2)
            owners = [[_owners_of(cell, across, regions) for cell in cells] for regions in regions_by_row]
            needed = max(len(self._label(ranks)) for row in owners for ranks in row)
            if needed <= width:
                return _Columns(cells, width, owners)
            width = needed


def _owners_of(cell: _Cell | None, axis: _Axis, regions: list[Region]) -> list[int]:
    if cell is None:
        return []
    return [rank for region in axis.regions_over(cell, regions) for rank in region.ranks]
