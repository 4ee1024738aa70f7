"""A tensor's demand: which ranks want which of its elements in a load.

Unlike a layout, a demand may have gaps and overlaps. Where it has none it is mostly a mesh, which takes a few numbers
however many ranks there are.
"""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
from msgspec import Struct

from zckpt.format.layouts import MeshLayout
from zckpt.format.ranks import RankList, Runs, encode_ranks
from zckpt.plan.boxes import Box, Index, position
from zckpt.plan.ownership import infer_layout, intervals_of

#: All that one rank wants of a tensor. The boxes lie inside the tensor, and none is empty.
Region: TypeAlias = tuple[Box, ...]
#: The ranks that want the same region, ascending. A rank is in at most one group of a demand.
Group: TypeAlias = tuple[int, ...]


class Regions(Struct, frozen=True, tag_field="kind", tag="regions"):
    """Any regions, each with the ranks that want it."""

    regions: tuple[tuple[Region, Runs], ...]


Demand: TypeAlias = MeshLayout | Regions


def infer_demand(shape: Index, ranks_by_region: Mapping[Region, list[int]]) -> Demand:
    """The shortest demand for these regions. Each list of ranks is ascending."""
    if all(len(region) == 1 for region in ranks_by_region):
        with contextlib.suppress(ValueError):  # they have a gap or an overlap
            layout = infer_layout(shape, {box: ranks for (box,), ranks in ranks_by_region.items()}, {})
            if isinstance(layout, MeshLayout):
                return layout
    return Regions(tuple((region, encode_ranks(ranks)) for region, ranks in ranks_by_region.items()))


def may_share_chunks(demand: Demand, chunks: Index) -> bool:
    """False if it is plain that no two ranks want the same chunk, as in a load on the layout that was saved."""
    if not isinstance(demand, MeshLayout) or demand.replicas > 1:
        return True
    return any(start % edge for axis, edge in zip(intervals_of(demand), chunks, strict=True) for start, _ in axis)


class MeshSearch:
    """Finds the cells of a mesh by bisection. A group's number is that of its cell."""

    def __init__(self, mesh: MeshLayout) -> None:
        self._cells = mesh.cells
        self._ranks = RankList(mesh.ranks)
        self._intervals = intervals_of(mesh)
        self._stops = [[stop for _, stop in axis] for axis in self._intervals]

    def overlapping(self, box: Box) -> Iterator[tuple[Box, int]]:
        """Each wanted box that overlaps this one, which lies inside the tensor, with the number of its group."""
        along_axes = [
            range(bisect.bisect_right(stops, start), bisect.bisect_left(stops, stop) + 1)
            for stops, (start, stop) in zip(self._stops, box, strict=True)
        ]
        for cell in itertools.product(*along_axes):
            yield tuple([axis[at] for axis, at in zip(self._intervals, cell, strict=True)]), position(cell, self._cells)

    def group(self, number: int) -> Group:
        """The ranks of a group."""
        return tuple([self._ranks[place] for place in range(number, self._ranks.length, math.prod(self._cells))])


class RegionSearch:
    """As `MeshSearch`, for any regions. It bisects along the first axis, and compares what is left in numpy."""

    def __init__(self, demand: Regions) -> None:
        self._regions = demand.regions
        self._boxes = sorted((box, number) for number, (region, _) in enumerate(demand.regions) for box in region)
        # A scalar has no axes, and is always a mesh.
        self._edges = np.array([box for box, _ in self._boxes], np.int64)
        self._first_rows = [box[0][0] for box, _ in self._boxes]
        #: The last row that any box up to each one reaches.
        self._reach = list(itertools.accumulate((box[0][1] for box, _ in self._boxes), max))

    def overlapping(self, box: Box) -> Iterator[tuple[Box, int]]:
        """Each wanted box that overlaps this one, with the number of its group."""
        first, last = bisect.bisect_right(self._reach, box[0][0]), bisect.bisect_left(self._first_rows, box[0][1])
        starts, stops = np.array(box, np.int64).T
        edges = self._edges[first:last]
        overlaps = ((edges[..., 0] < stops) & (edges[..., 1] > starts)).all(axis=1)
        return (self._boxes[first + found] for found in np.flatnonzero(overlaps))

    def group(self, number: int) -> Group:
        """The ranks of a group."""
        return tuple(RankList(self._regions[number][1]))


def search_of(demand: Demand) -> MeshSearch | RegionSearch:
    """The means to find who wants some of a box, without a loop over all ranks."""
    return MeshSearch(demand) if isinstance(demand, MeshLayout) else RegionSearch(demand)
