"""Give every chunk one writer, and so turn a list of tensors into the manifest's tables."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.layouts import Layout, MeshLayout
from zckpt.format.limits import MAX_CHUNKS, MAX_TENSORS
from zckpt.format.manifest import TensorInfo, grid_of
from zckpt.format.names import array_paths
from zckpt.format.ranks import RankList, Runs, encode_ranks
from zckpt.plan.boxes import Index, chunk_box, chunks_touching, intersect, position, volume
from zckpt.plan.grid import ChunkSizes, choose_chunks
from zckpt.plan.ownership import intervals_of, owned_boxes

# What one more chunk costs a writer, in bytes of tensor data.
_CHUNK_COST = 16 << 10
_TURN_COST = 4 << 20


@dataclass(frozen=True)
class Placed:
    """A tensor with its owners. `tie` names the tensor whose array it shares; `lowest` picks the first replica."""

    name: str
    keys: tuple[str, ...]
    dtype: str
    layout: Layout
    library: str = "numpy"
    tie: str | None = None
    lowest: bool = False


class Tables(Struct, frozen=True):
    tensors: dict[str, TensorInfo]
    layouts: tuple[Layout, ...]
    writers: tuple[Runs, ...]


class _Grid:
    """One layout cut into chunks, with the owners that hold most of each."""

    def __init__(self, layout: Layout, itemsize: int, sizes: ChunkSizes) -> None:
        self.chunks = choose_chunks(layout, itemsize, sizes)
        self.cost = math.prod(self.chunks) * itemsize + _CHUNK_COST
        grid = grid_of(layout.shape, self.chunks)
        if math.prod(grid) > MAX_CHUNKS:
            raise UnsupportedValueError(
                f"A tensor of shape {list(layout.shape)} needs more chunks than the limit of {MAX_CHUNKS}. Split it."
            )
        self.candidates = _candidates(layout, self.chunks, grid)
        self.replicas = max(map(len, self.candidates), default=1)
        self.is_whole = bool(self.candidates) and all(one is self.candidates[0] for one in self.candidates)
        self._writers: dict[int, Runs] = {}

    def writers(self, replica: int) -> Runs:
        if replica not in self._writers:
            self._writers[replica] = encode_ranks(owners[replica % len(owners)] for owners in self.candidates)
        return self._writers[replica]

    @property
    def team(self) -> tuple[int, int]:
        """Grids with the same team have, in practice, the same replicas, and take turns with one another."""
        return self.candidates[0][0], self.replicas


def _candidates(layout: Layout, chunks: Index, grid: Index) -> list[tuple[int, ...]]:
    if not math.prod(grid):
        return []
    if isinstance(layout, MeshLayout):
        axes = intervals_of(layout)
        if all(
            start % edge == 0 for axis, edge in zip(axes, chunks, strict=True) for start, stop in axis if start < stop
        ):
            ranks, cells = tuple(RankList(layout.ranks)), math.prod(layout.cells)
            owners = [ranks[cell::cells] for cell in range(cells)]
            cell_of = [
                np.searchsorted([stop for _, stop in axis], np.arange(count) * edge, side="right")
                for axis, edge, count in zip(axes, chunks, grid, strict=True)
            ]
            places = np.arange(cells).reshape(layout.cells)[np.ix_(*cell_of)]
            return [owners[place] for place in np.ravel(places).tolist()]
    held: defaultdict[int, Counter[tuple[int, ...]]] = defaultdict(Counter)
    for box, ranks in owned_boxes(layout):
        for index in chunks_touching(box, chunks):
            common = intersect(box, chunk_box(index, chunks, layout.shape))
            held[position(index, grid)][ranks] += 0 if common is None else volume(common)
    return [held[place].most_common(1)[0][0] for place in range(math.prod(grid))]


class _Turns:
    """Spreads work over replicas, to the least loaded first.

    A replica keeps its turn until it has a fair batch. Otherwise an optimizer's scalars would land in a thousand
    index parts, and every loading rank would read them all.
    """

    def __init__(self, replicas: int, total: int) -> None:
        self._batch = min(_TURN_COST, total // min(replicas, 4))
        self._loads = [(0, replica) for replica in range(replicas)]
        self._taken = 0

    def take(self, cost: int) -> int:
        load, replica = self._loads[0]
        self._taken += cost
        if self._taken >= self._batch:
            heapq.heapreplace(self._loads, (load + self._taken, replica))
            self._taken = 0
        return replica


def build_tables(placed: Sequence[Placed], sizes: ChunkSizes) -> Tables:
    """The work follows the number of distinct layout objects, so give equal layouts as one object."""
    if len(placed) > MAX_TENSORS:
        raise UnsupportedValueError(f"The state has more tensors than the limit of {MAX_TENSORS}. Stack some.")
    stored = [tensor for tensor in placed if tensor.tie is None]
    layouts: dict[Layout, int] = {}
    numbers: dict[int, int] = {}
    known: dict[tuple[int, int], _Grid] = {}
    grids = []
    totals: Counter[tuple[int, int]] = Counter()
    for tensor in stored:
        if id(tensor.layout) not in numbers:
            numbers[id(tensor.layout)] = layouts.setdefault(tensor.layout, len(layouts))
        key = numbers[id(tensor.layout)], ITEMSIZE[tensor.dtype]
        if key not in known:
            known[key] = _Grid(tensor.layout, key[1], sizes)
        grids.append(grid := known[key])
        if grid.replicas > 1 and not tensor.lowest:
            totals[grid.team] += grid.cost * (len(grid.candidates) if grid.is_whole else 1)

    turns = {team: _Turns(team[1], total) for team, total in totals.items()}
    writers: dict[Runs, int] = {}
    infos = {}
    for tensor, grid, path in zip(stored, grids, array_paths([tensor.keys for tensor in stored]), strict=True):
        if grid.replicas == 1 or tensor.lowest:
            runs = grid.writers(0)
        elif grid.is_whole:
            runs = encode_ranks(owners[turns[grid.team].take(grid.cost)] for owners in grid.candidates)
        else:
            runs = grid.writers(turns[grid.team].take(grid.cost))
        infos[tensor.name] = TensorInfo(
            tensor.dtype,
            tensor.layout.shape,
            path,
            grid.chunks,
            numbers[id(tensor.layout)],
            writers.setdefault(runs, len(writers)),
            tensor.library,
        )
    tensors = {tensor.name: infos[tensor.name if tensor.tie is None else tensor.tie] for tensor in placed}
    return Tables(tensors, tuple(layouts), tuple(writers))
