"""Who takes charge of a block, and its way to the others, against a count of the elements in each block."""

import itertools
import math
from collections import Counter, defaultdict
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.plan.partitions import partitions, shapes
from zckpt.plan.boxes import slices, span_boxes, volume
from zckpt.plan.sharing import turns
from zckpt.plan.sharing.demand import infer_demand, may_share_chunks
from zckpt.plan.sharing.routes import route_of
from zckpt.plan.sharing.turns import TURN_BYTES, Grid, Need, Turn, plan_turns

BLOCK = 256 << 10


def demand_of(shape, regions):
    ranks_by_region = defaultdict(list)
    for rank, region in enumerate(regions):
        if region:
            ranks_by_region[region].append(rank)
    return infer_demand(shape, ranks_by_region)


def turns_by_rank(grid, regions, *, tensors=1, overhead=0):
    demand = demand_of(grid.shape, regions)
    return [
        plan_turns([Need(f"t{number}", grid, region, demand) for number in range(tensors) if region], rank, overhead)
        for rank, region in enumerate(regions)
    ]


@st.composite
def any_regions(draw):
    """With gaps and overlaps."""
    shape = draw(shapes)
    sides = [st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted) for size in shape]
    boxes = st.tuples(*[side.map(tuple) for side in sides])
    choices = draw(st.lists(st.sets(boxes, min_size=1, max_size=3), min_size=1, max_size=4))
    others = draw(st.lists(st.sampled_from([set(), *choices]), max_size=4))
    return shape, [tuple(sorted(region)) for region in choices + others]


@st.composite
def partitioned_regions(draw):
    partition = draw(partitions())
    owned = [*partition.boxes.items()]
    owned += [(box, ranks) for span, ranks in partition.spans.items() for box in span_boxes(span, partition.shape)]
    ranks = range(partition.world_size)
    return partition.shape, [tuple(sorted({box for box, by in owned if rank in by and volume(box)})) for rank in ranks]


def blocks_needed(grid, region):
    wanted = np.zeros(grid.shape, bool)
    for box in region:
        wanted[slices(box)] = True
    needed = set()
    for element in itertools.product(*map(range, grid.shape)):
        if wanted[element]:
            inside = np.ravel_multi_index(np.mod(element, grid.chunks), grid.chunks) if element else 0
            chunk = tuple(at // edge for at, edge in zip(element, grid.chunks, strict=True))
            needed.add((chunk, inside * grid.itemsize // grid.block))
    return needed


@given(any_regions() | partitioned_regions(), st.data())
def test_all_ranks_that_need_a_block_put_it_in_the_same_turn_of_one_of_them(case, data):
    shape, regions = case
    chunks = tuple(data.draw(st.integers(1, size)) for size in shape)
    grid = Grid(shape, chunks, 4, data.draw(st.sampled_from([16, 64, 4 * math.prod(chunks)])))
    with mock.patch.object(turns, "TURN_BYTES", data.draw(st.sampled_from([16, 100, 1000]))):
        planned = turns_by_rank(grid, regions, tensors=2, overhead=data.draw(st.sampled_from([0, 40])))

    readers = defaultdict(list)
    for rank, region in enumerate(regions):
        for block in blocks_needed(grid, region):
            readers[block].append(rank)
    every = {tuple(turn.shares): turn for own in planned for turn in own}
    found = []
    for turn in every.values():
        ranks = sorted(itertools.chain(*turn.circle))
        for path, chunk, start, stop in turn.shares:
            assert start % grid.block == 0
            found += [(path, (chunk, at // grid.block), ranks) for at in range(start, stop, grid.block)]
    shared = [(path, block, ranks) for path in ("t0", "t1") for block, ranks in readers.items() if len(ranks) > 1]
    assert sorted(found) == sorted(shared)
    assert may_share_chunks(demand_of(shape, regions), chunks) or not shared
    for rank, own in enumerate(planned):
        expected = [every[key] for key in sorted(every) if rank in itertools.chain(*every[key].circle)]
        assert [(turn.shares, turn.rank) for turn in own] == [(turn.shares, turn.rank) for turn in expected]


def mesh_regions(shape, cells, replicas):
    axes = [list(itertools.pairwise(range(0, size + 1, size // n))) for size, n in zip(shape, cells, strict=True)]
    return [(box,) for box in itertools.product(*axes)] * replicas


@pytest.mark.parametrize(("cells", "replicas"), [((1, 1), 8), ((4, 1), 4), ((1, 4), 1), ((2, 4), 3)])
def test_the_ranks_take_equal_shares_to_within_a_turn(cells, replicas):
    grid = Grid((4096, 1024), (1024, 1024), 4, BLOCK)
    planned = turns_by_rank(grid, mesh_regions(grid.shape, cells, replicas), tensors=13)
    loads = [
        sum(share.stop - share.start for turn in own if turn.rank == rank for share in turn.shares)
        for rank, own in enumerate(planned)
    ]
    assert sum(loads) == 13 * 4096 * 1024 * 4
    assert max(loads) - min(loads) <= TURN_BYTES


def test_a_mesh_of_16384_ranks_is_a_few_bytes_and_a_rank_looks_only_at_its_neighbours():
    grid = Grid((1 << 16, 1024), (1 << 14, 1024), 4, BLOCK)
    regions = mesh_regions(grid.shape, (4096, 1), 4)
    demand = demand_of(grid.shape, regions)
    assert len(msgspec.msgpack.encode(demand)) < 100
    with mock.patch.object(turns, "byte_ranges", wraps=turns.byte_ranges) as byte_ranges:
        (turn,) = plan_turns([Need("t", grid, regions[9], demand)], 9, 0)
    assert turn.circle == tuple(tuple(range(first, 16384, 4096)) for first in (8, 9, 10, 11))
    assert byte_ranges.call_count == 4


def every_turn(circle):
    return [Turn(circle, group, place) for group, ranks in enumerate(circle) for place in range(len(ranks))]


CIRCLES = {
    "replicas": (tuple(range(64)),),
    "37 replicas": (tuple(range(37)),),
    "columns": tuple((rank,) for rank in range(64)),
    "both": tuple(tuple(range(first, 64, 8)) for first in range(8)),
    "unequal": ((0, 9), tuple(range(10, 64)), (1, 2, 3)),
}


@pytest.mark.parametrize("name", CIRCLES)
def test_whoever_fetches_a_block_reaches_each_rank_once_in_few_hops_and_by_few_peers(name):
    ranks = sorted(itertools.chain(*CIRCLES[name]))
    peers = defaultdict(set)
    for turn in every_turn(CIRCLES[name]):
        routes = {rank: route_of(turn, rank) for rank in ranks}
        assert routes[turn.rank].source is None
        arrivals, front = Counter([turn.rank]), [turn.rank]
        for _ in range(9):
            hops = [(rank, target) for rank in front for target in routes[rank].targets]
            for rank, target in hops:
                assert routes[target].source == rank
                peers[rank].add(target)
                peers[target].add(rank)
            front = [target for _, target in hops]
            arrivals.update(front)
        assert arrivals == Counter(ranks)
    assert max(map(len, peers.values())) <= 11
