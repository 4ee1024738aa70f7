"""The ranks tell one another which regions of which tensors they want.

Each rank sorts its tensors into batches with one shape and region. It sends the batches, which are the same on most
ranks and so travel once, and one region for each. Rank 0's work grows with ranks times batches, as in a save.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from zckpt.engine.ranks.team import Team
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.saved.state import Wanted
from zckpt.format.manifest import Manifest, TensorInfo
from zckpt.plan.boxes import Index, intersect, whole
from zckpt.plan.sharing.demand import Demand, Region, infer_demand
from zckpt.plan.sharing.turns import Grid, Need


class _Item(NamedTuple):
    """One stored tensor in one of a load's readings. The blocks of each reading are shared out on their own."""

    reading: int
    #: Its place among the manifest's arrays.
    array: int


class _Batches(Struct, tag=True, array_like=True):
    items: list[list[_Item]]


class _Regions(Struct, tag=True, array_like=True):
    """One for each of the rank's batches."""

    regions: list[Region]


_Decision: TypeAlias = list[tuple[Demand, list[_Item]]]
_MESSAGE: Any = _Batches | _Regions


def pool_needs(team: Team, phase: str, manifest: Manifest, readings: Sequence[Wanted]) -> list[list[Need]]:
    """For each reading, what this rank and all others want of each tensor that it reads, in the manifest's order."""
    arrays = list(manifest.arrays().values())
    own = team.prepare(phase, lambda: _own_regions(manifest, arrays, readings))
    decision = team.pool(
        phase,
        lambda: _messages(arrays, own),
        lambda pooled: _decide(arrays, pooled),
        message=_MESSAGE,
        decision=_Decision,
    )
    demands = {item: demand for demand, items in decision for item in items}
    needs: list[list[Need]] = [[] for _ in readings]
    for item, region in own.items():
        if region:
            info = arrays[item.array]
            grid = Grid(info.shape, info.chunks, info.itemsize, manifest.block_of(info))
            needs[item.reading].append(Need(info.path, grid, region, demands[item]))
    return needs


def _own_regions(manifest: Manifest, arrays: list[TensorInfo], readings: Sequence[Wanted]) -> dict[_Item, Region]:
    """In ascending order. Tied names are one item, and a rank that has no rows of a tensor lists an empty region."""
    number_of = {info.path: number for number, info in enumerate(arrays)}
    boxes: defaultdict[_Item, set[Any]] = defaultdict(set)
    for reading, wanted in enumerate(readings):
        for name, pieces in wanted:
            info = manifest.tensors[name]
            extent = whole(info.shape)
            boxes[_Item(reading, number_of[info.path])].update([intersect(piece.box, extent) for piece in pieces])
    return {item: tuple(sorted(boxes[item] - {None})) for item in sorted(boxes)}


def _messages(arrays: list[TensorInfo], own: Mapping[_Item, Region]) -> list[_Batches | _Regions]:
    batches: defaultdict[tuple[Index, Region], list[_Item]] = defaultdict(list)
    for item, region in own.items():
        batches[arrays[item.array].shape, region].append(item)
    return [_Batches(list(batches.values())), _Regions([region for _, region in batches])]


def _decide(arrays: list[TensorInfo], pooled: list[Pooled[_Batches | _Regions]]) -> _Decision:
    """Items that all ranks have put into the same batches have one demand, which is worked out once."""
    regions_of: dict[int, list[Region]] = {}
    # For each item: the messages that list it, each with the item's batch there.
    listings: defaultdict[_Item, list[tuple[int, int]]] = defaultdict(list)
    for number, one in enumerate(pooled):
        if isinstance(one.message, _Regions):
            regions_of.update(dict.fromkeys(one.ranks, one.message.regions))
            continue
        for batch, items in enumerate(one.message.items):
            for item in items:
                listings[item].append((number, batch))
    alike: defaultdict[tuple[tuple[int, int], ...], list[_Item]] = defaultdict(list)
    for item, listing in listings.items():
        alike[tuple(listing)].append(item)

    decision: _Decision = []
    for places, items in alike.items():
        ranks_by_region: defaultdict[Region, list[int]] = defaultdict(list)
        for rank, batch in sorted((rank, batch) for number, batch in places for rank in pooled[number].ranks):
            ranks_by_region[regions_of[rank][batch]].append(rank)
        ranks_by_region.pop((), None)
        if ranks_by_region:
            decision.append((infer_demand(arrays[items[0].array].shape, ranks_by_region), items))
    return decision
