import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings

from tests.plan.partitions import chunk_sizes, partitions
from zckpt.format.ranks import RankList
from zckpt.plan.authorship import Placed, build_tables
from zckpt.plan.boxes import chunk_box, slices, volume
from zckpt.plan.grid import COMPRESSED, PLAIN, choose_chunks
from zckpt.plan.ownership import infer_layout, mesh_layout, whole_layout
from zckpt.plan.resplit import Target, resplit
from zckpt.plan.writes import plan_duties


def planned(layout, world_size, sizes=PLAIN):
    tables = build_tables([Placed("w", ("w",), "float32", layout)], sizes)
    return tables.tensors["w"], [plan_duties(tables, rank).get("w", []) for rank in range(world_size)]


def split(shape, mesh, axes):
    return resplit(whole_layout(shape, [0]), 1, Target.parse(math.prod(mesh), mesh, axes))


@settings(max_examples=300)
@given(partitions(), chunk_sizes)
def test_every_chunk_has_one_writer_who_gets_each_element_once(partition, sizes):
    info, duties = planned(partition.layout(), partition.world_size, sizes)
    written = Counter(duty.index for own in duties for duty in own if duty.writes)
    assert written == Counter(itertools.product(*map(range, info.grid)))
    for rank, own in enumerate(duties):
        for duty in own:
            have = partition.mask(rank).astype(int)
            if duty.writes:
                assert have[slices(extent := chunk_box(duty.index, info.chunks, info.shape))].any()
                for sliver in duty.slivers:
                    have[slices(sliver.box)] += 1
                assert (have[slices(extent)] == 1).all()
            else:
                assert all(have[slices(sliver.box)].all() for sliver in duty.slivers)


@settings(max_examples=200)
@given(partitions(), chunk_sizes)
def test_each_pair_of_ranks_sends_and_receives_in_the_same_order(partition, sizes):
    _, duties = planned(partition.layout(), partition.world_size, sizes)

    def traffic(rank, peer, writes):
        own = (duty for duty in duties[rank] if duty.writes == writes)
        return [(duty.index, sliver.box) for duty in own for sliver in duty.slivers if sliver.peer == peer]

    for sender, writer in itertools.product(range(partition.world_size), repeat=2):
        assert traffic(sender, writer, False) == traffic(writer, sender, True)


@pytest.mark.parametrize("sizes", [PLAIN, COMPRESSED])
@pytest.mark.parametrize("shape", [(50257, 768), (3, 7), (1000, 1), (128256, 8192), (8192, 28672), (40_000_003, 1)])
@pytest.mark.parametrize(("mesh", "axes"), [((4,), (0,)), ((7,), (0,)), ((2, 3), (None, 0)), ((2, 4), (0, 1))])
def test_torch_chunk_splits_send_nothing(shape, mesh, axes, sizes):
    info, duties = planned(split(shape, mesh, axes), math.prod(mesh), sizes)
    assert info.chunk_bytes <= 4 * sizes.target
    if shape[0] < 10**7 or sizes is PLAIN:  # a long region of prime length cannot be cut for compression
        assert not any(duty.slivers for own in duties for duty in own)


@pytest.mark.parametrize(
    ("shape", "ranks", "chunks"),
    [
        ((50257, 768), 4, (12565, 768)),
        ((50257, 768), 2, (1933, 768)),
        ((2, 768), 4, (1, 768)),
        ((2**30,), 1, (2**24,)),
        ((0, 3), 2, (1, 3)),
    ],
)
def test_the_grid_follows_the_ranks_and_large_regions_are_cut_at_divisors(shape, ranks, chunks):
    assert choose_chunks(split(shape, (ranks,), (0,)), 4) == chunks


@pytest.mark.parametrize("kind", ["array_split", "flat"])
def test_only_slivers_of_a_large_irregular_tensor_are_sent(kind):
    shape = (50257, 768)
    if kind == "flat":
        cuts = [0, 9_000_001, 20_000_003, 31_000_000, math.prod(shape)]
        layout = infer_layout(shape, {}, {span: [rank] for rank, span in enumerate(itertools.pairwise(cuts))})
    else:
        layout = mesh_layout(shape, [[12565, 12564, 12564, 12564], [768]], 1, range(4))
    info, duties = planned(layout, 4)
    sent = sum(volume(sliver.box) for own in duties for duty in own if duty.writes for sliver in duty.slivers)
    assert 0 < sent < 0.05 * math.prod(shape)
    assert math.prod(info.grid) <= 40


def bytes_by_writer(placed):
    tables = build_tables(placed, PLAIN)
    load = Counter()
    for info in tables.tensors.values():
        for rank in RankList(tables.writers[info.writers]):
            load[rank] += info.chunk_bytes
    return load


@pytest.mark.parametrize("mesh", [(8, 1), (4, 2)])
def test_replicas_share_the_writing(mesh):
    sizes = np.random.default_rng(0).integers(100, 4000, 200).tolist()
    layouts = [split((rows, 1024), mesh, (None, 0)) for rows in sizes]
    load = bytes_by_writer([Placed(str(at), (str(at),), "float32", one) for at, one in enumerate(layouts)])
    assert len(load) == 8
    assert max(load.values()) < 1.15 * min(load.values())


def test_scalars_do_not_scatter_over_a_thousand_parts():
    scalar = whole_layout((), range(1024))
    assert len(bytes_by_writer([Placed(str(at), (str(at),), "float32", scalar) for at in range(723)])) <= 4
