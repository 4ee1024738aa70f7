"""The ranks tell one another which regions of which tensors they want.

An *item* is one stored array in one of a load's readings, whose blocks are shared out separately. Items are numbered by
reading, and then in the manifest's order.

Each rank sorts its items into batches with one shape and region. It sends the batches, which are the same on most
ranks and so travel once, and one region for each. Rank 0's work grows with ranks times batches, as in a save.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from zckpt.engine.ranks.team import Team
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.saved.state import Wanted
from zckpt.format.manifest import Manifest, TensorInfo
from zckpt.plan.boxes import Box, Index, intersect, whole
from zckpt.plan.sharing.demand import Demand, Region, infer_demand, may_share_chunks
from zckpt.plan.sharing.turns import Grid, Need


class _Batches(Struct, tag=True, array_like=True):
    items: list[list[int]]


class _Regions(Struct, tag=True, array_like=True):
    """One for each of the rank's batches."""

    regions: list[Region]


_MESSAGE: Any = _Batches | _Regions
#: Each demand with its items. Those of which every chunk goes to just one rank are left out.
_Decision: TypeAlias = list[tuple[Demand, list[int]]]


def pool_needs(team: Team, phase: str, manifest: Manifest, readings: Sequence[Wanted]) -> list[list[Need]]:
    """For each reading, the arrays that this rank may share blocks of with others, in the manifest's order."""
    arrays = list(manifest.arrays().values())
    infos = arrays * len(readings)
    own = team.prepare(phase, lambda: _own_regions(manifest, arrays, readings))
    decide = functools.partial(_decide, infos)
    decision = team.pool(phase, lambda: _messages(infos, own), decide, message=_MESSAGE, decision=_Decision)
    demands = {item: demand for demand, items in decision for item in items}
    needs: list[list[Need]] = [[] for _ in readings]
    for item, region in own.items():
        if region and item in demands:
            info = infos[item]
            grid = Grid(info.shape, info.chunks, info.itemsize, manifest.block_of(info))
            needs[item // len(arrays)].append(Need(info.path, grid, region, demands[item]))
    return needs


def _own_regions(manifest: Manifest, arrays: list[TensorInfo], readings: Sequence[Wanted]) -> dict[int, Region]:
    """By item, ascending. Tied names are one item, and a rank that has no rows of a tensor lists an empty region."""
    number_of = {info.path: number for number, info in enumerate(arrays)}
    region_of = functools.cache(_region_inside)
    regions: dict[int, Region] = {}
    for reading, wanted in enumerate(readings):
        for name, pieces in wanted:
            info = manifest.tensors[name]
            item = reading * len(arrays) + number_of[info.path]
            regions[item] = region_of(info.shape, *regions.get(item, ()), *[piece.box for piece in pieces])
    return {item: regions[item] for item in sorted(regions)}


def _region_inside(shape: Index, *boxes: Box) -> Region:
    """A padded target's boxes reach past the tensor."""
    extent = whole(shape)
    inside = {intersect(box, extent) for box in boxes}
    return tuple(sorted(box for box in inside if box is not None))


def _messages(infos: list[TensorInfo], own: Mapping[int, Region]) -> list[_Batches | _Regions]:
    batches: defaultdict[tuple[Index, Region], list[int]] = defaultdict(list)
    for item, region in own.items():
        batches[infos[item].shape, region].append(item)
    return [_Batches(list(batches.values())), _Regions([region for _, region in batches])]


def _decide(infos: list[TensorInfo], pooled: list[Pooled[_Batches | _Regions]]) -> _Decision:
    regions_of = {
        rank: one.message.regions for one in pooled if isinstance(one.message, _Regions) for rank in one.ranks
    }
    decision: _Decision = []
    for places, items in _items_by_places(pooled).items():
        ranks_by_region: defaultdict[Region, list[int]] = defaultdict(list)
        for rank, batch in sorted((rank, batch) for message, batch in places for rank in pooled[message].ranks):
            ranks_by_region[regions_of[rank][batch]].append(rank)
        ranks_by_region.pop((), None)
        if ranks_by_region:
            demand = infer_demand(infos[items[0]].shape, ranks_by_region)
            may_share = functools.cache(functools.partial(may_share_chunks, demand))
            decision.append((demand, [item for item in items if may_share(infos[item].chunks)]))
    return [(demand, items) for demand, items in decision if items]


def _items_by_places(pooled: list[Pooled[_Batches | _Regions]]) -> dict[tuple[tuple[int, int], ...], list[int]]:
    """Items that all ranks have put into the same batches have one demand. A place is a message, and a batch in it."""
    places_of: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for message, one in enumerate(pooled):
        if isinstance(one.message, _Batches):
            for batch, items in enumerate(one.message.items):
                place = message, batch
                for item in items:
                    places_of[item].append(place)
    by_places = defaultdict(list)
    for item, places in places_of.items():
        by_places[tuple(places)].append(item)
    return by_places
