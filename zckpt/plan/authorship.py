"""Give every chunk one writer, and so turn a list of tensors into the manifest's tables.

1. A tensor's layout decides its grid of chunks (`grid.choose_chunks`).
2. The *candidates* for a chunk are the owners of the region that covers most of it: one rank, or several replicas.
3. Replicas take turns, so that all write about as much. Those of a tensor that each holds whole take turns chunk by
   chunk. For any other tensor one set of replicas writes all chunks, which keeps its list of writers short.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.layouts import Layout, MeshLayout
from zckpt.format.limits import MAX_CHUNKS, MAX_TENSORS
from zckpt.format.manifest import TensorInfo, grid_of, size_problem
from zckpt.format.names import array_paths
from zckpt.format.ranks import RankList, Runs, encode_ranks
from zckpt.plan.boxes import Index, chunk_box, chunks_touching, intersect, position, volume
from zckpt.plan.grid import ChunkSizes, choose_chunks
from zckpt.plan.ownership import intervals_of, owned_boxes

# What one more chunk costs a writer, and the most that a turn must add up to, in bytes of tensor data.
_CHUNK_COST = 16 << 10
_TURN_COST = 4 << 20

_Owners: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Placed:
    """A tensor with its owners."""

    name: str
    keys: tuple[str, ...]
    dtype: str
    layout: Layout
    library: str = "numpy"
    #: The name of the tensor whose array, and so whose whole record, this one shares.
    tie: str | None = None
    #: Whether the replicas may differ, so that the first must be the one that writes.
    lowest: bool = False
    #: These two go into the record as they are.
    order: Index = ()
    placements: tuple[int | None, ...] = ()


class Tables(Struct, frozen=True):
    """The manifest's members of the same names."""

    tensors: dict[str, TensorInfo]
    layouts: tuple[Layout, ...]
    writers: tuple[Runs, ...]


def build_tables(placed: Sequence[Placed], sizes: ChunkSizes) -> Tables:
    """The work follows the number of distinct layout objects, so give equal layouts as one object.

    Raises UnsupportedValueError for tensors that the format cannot hold.
    """
    if len(placed) > MAX_TENSORS:
        raise UnsupportedValueError(f"The state has more tensors than the limit of {MAX_TENSORS}. Stack some.")
    stored = [tensor for tensor in placed if tensor.tie is None]
    paths = array_paths([tensor.keys for tensor in stored])
    layouts, grids = _layouts_and_grids(stored, sizes)
    writers: dict[Runs, int] = {}
    infos = {}
    for tensor, path, grid, runs in zip(stored, paths, grids, _choose_writers(stored, grids), strict=True):
        infos[tensor.name] = TensorInfo(
            dtype=tensor.dtype,
            shape=tensor.layout.shape,
            path=path,
            chunks=grid.chunks,
            layout=grid.layout_number,
            writers=writers.setdefault(runs, len(writers)),
            library=tensor.library,
            order=tensor.order,
            placements=tensor.placements,
        )
    tensors = {tensor.name: infos[tensor.name if tensor.tie is None else tensor.tie] for tensor in placed}
    return Tables(tensors, layouts, tuple(writers))


class _ReplicaSet(NamedTuple):
    """Grids that agree on this have, in practice, the same replicas, and take turns with one another."""

    first_rank: int
    replicas: int


class _Grid:
    """One layout cut into chunks, with the candidates for each chunk in C order."""

    def __init__(self, tensor: Placed, layout_number: int, sizes: ChunkSizes) -> None:
        layout, itemsize = tensor.layout, ITEMSIZE[tensor.dtype]
        problem = size_problem(layout.shape, itemsize)
        if problem:
            raise UnsupportedValueError(f"{tensor.name!r} of shape {list(layout.shape)} {problem}. Reshape it.")
        self.layout_number = layout_number
        self.chunks = choose_chunks(layout, itemsize, sizes)
        self.chunk_cost = math.prod(self.chunks) * itemsize + _CHUNK_COST
        counts = grid_of(layout.shape, self.chunks)
        if math.prod(counts) > MAX_CHUNKS:
            raise UnsupportedValueError(
                f"A tensor of shape {list(layout.shape)} needs more chunks than the limit of {MAX_CHUNKS}. Split it."
            )
        self.candidates = _candidates(layout, self.chunks, counts)
        self.replicas = max(map(len, self.candidates), default=1)
        #: Whether all chunks lie in one region.
        self.is_whole = all(owners is self.candidates[0] for owners in self.candidates)
        self._writers: dict[int, Runs] = {}

    def writers(self, replica: int) -> Runs:
        """The writers if this replica writes every chunk."""
        if replica not in self._writers:
            self._writers[replica] = encode_ranks(owners[replica % len(owners)] for owners in self.candidates)
        return self._writers[replica]

    @property
    def replica_set(self) -> _ReplicaSet:
        """Whose turns this grid shares."""
        return _ReplicaSet(self.candidates[0][0], self.replicas)


def _layouts_and_grids(tensors: Sequence[Placed], sizes: ChunkSizes) -> tuple[tuple[Layout, ...], list[_Grid]]:
    """The table of distinct layouts, and each tensor's grid."""
    layouts: dict[Layout, int] = {}
    # Hashing a layout takes time in proportion to its regions, so each object is hashed once.
    number_by_id: dict[int, int] = {}
    distinct: dict[tuple[int, int], _Grid] = {}
    grids = []
    for tensor in tensors:
        if id(tensor.layout) not in number_by_id:
            number_by_id[id(tensor.layout)] = layouts.setdefault(tensor.layout, len(layouts))
        number = number_by_id[id(tensor.layout)]
        key = number, ITEMSIZE[tensor.dtype]
        if key not in distinct:
            distinct[key] = _Grid(tensor, number, sizes)
        grids.append(distinct[key])
    return tuple(layouts), grids


def _candidates(layout: Layout, chunks: Index, counts: Index) -> list[_Owners]:
    if not math.prod(counts):
        return []
    if isinstance(layout, MeshLayout) and _follows_mesh(layout, chunks):
        return _owners_of_cells(layout, chunks, counts)
    elements_held: defaultdict[int, Counter[_Owners]] = defaultdict(Counter)
    for box, owners in owned_boxes(layout):
        for index in chunks_touching(box, chunks):
            common = intersect(box, chunk_box(index, chunks, layout.shape))
            elements_held[position(index, counts)][owners] += 0 if common is None else volume(common)
    return [elements_held[place].most_common(1)[0][0] for place in range(math.prod(counts))]


def _follows_mesh(layout: MeshLayout, chunks: Index) -> bool:
    """Whether every chunk lies inside one cell."""
    for intervals, edge in zip(intervals_of(layout), chunks, strict=True):
        if any(start % edge for start, stop in intervals if start < stop):
            return False
    return True


def _owners_of_cells(layout: MeshLayout, chunks: Index, counts: Index) -> list[_Owners]:
    """For each chunk, the owners of its cell. The cell is found axis by axis, which is quick for many ranks."""
    cell_count = math.prod(layout.cells)
    ranks = tuple(RankList(layout.ranks))
    owners = [ranks[cell::cell_count] for cell in range(cell_count)]
    cells_by_axis = []
    for intervals, edge, count in zip(intervals_of(layout), chunks, counts, strict=True):
        stops = [stop for _, stop in intervals]
        cells_by_axis.append(np.searchsorted(stops, np.arange(count) * edge, side="right"))
    cells = np.arange(cell_count).reshape(layout.cells)[np.ix_(*cells_by_axis)]
    return [owners[cell] for cell in np.ravel(cells).tolist()]


def _choose_writers(tensors: Sequence[Placed], grids: Sequence[_Grid]) -> list[Runs]:
    totals: Counter[_ReplicaSet] = Counter()
    for tensor, grid in zip(tensors, grids, strict=True):
        if grid.replicas > 1 and not tensor.lowest:
            turns_needed = len(grid.candidates) if grid.is_whole else 1
            totals[grid.replica_set] += grid.chunk_cost * turns_needed
    turns_by_set = {replica_set: _Turns(replica_set.replicas, total) for replica_set, total in totals.items()}

    def writers_of(tensor: Placed, grid: _Grid) -> Runs:
        if grid.replicas == 1 or tensor.lowest:
            return grid.writers(0)
        turns = turns_by_set[grid.replica_set]
        if grid.is_whole:
            return encode_ranks(owners[turns.take(grid.chunk_cost)] for owners in grid.candidates)
        return grid.writers(turns.take(grid.chunk_cost))

    return list(map(writers_of, tensors, grids))


class _Turns:
    """Spreads work over replicas, to the least loaded first.

    A replica keeps its turn until it has a fair batch. Otherwise an optimizer's scalars would land in a thousand
    index parts, and every loading rank would read them all.
    """

    def __init__(self, replicas: int, total: int) -> None:
        self._batch = min(_TURN_COST, total // min(replicas, 4))
        #: A heap of (load, replica).
        self._loads = [(0, replica) for replica in range(replicas)]
        self._taken = 0

    def take(self, cost: int) -> int:
        """The replica that is to do work of this cost."""
        load, replica = self._loads[0]
        self._taken += cost
        if self._taken >= self._batch:
            heapq.heapreplace(self._loads, (load + self._taken, replica))
            self._taken = 0
        return replica
