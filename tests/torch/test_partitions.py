"""Any partition, on real ranks, loads into any other."""

import itertools
import math

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import zckpt
from tests.plan.partitions import partitions, shapes
from tests.support.ranks import on_ranks
from zckpt.engine.chunks import source
from zckpt.engine.save import planning, slivers
from zckpt.plan import grid
from zckpt.plan.boxes import slices


def truth(shape, seed):
    return np.random.default_rng(seed).integers(1, 2**31, shape, dtype=np.int32)


def wrapped(partition, rank, values):
    """What a rank holds of `values`, and a copy of each piece."""
    if partition.spans:
        spans = [span for span, ranks in partition.spans.items() if rank in ranks]
        pieces = [values.reshape(-1)[start:stop].copy() for start, stop in spans]
        return zckpt.FlatShard(pieces, shape=values.shape, start=[start for start, _ in spans])
    boxes = [box for box, ranks in partition.boxes.items() if rank in ranks]
    pieces = [np.array(values[slices(box)], order="F") for box in boxes]
    return zckpt.Shard(pieces, shape=values.shape, offset=[[start for start, _ in box] for box in boxes])


@pytest.fixture(scope="module")
def pairs():
    found = []

    @settings(max_examples=120)
    @given(shapes.flatmap(lambda shape: st.tuples(partitions([4], shape), partitions([3], shape))))
    def collect(pair):
        found.append(pair)

    collect()
    return found


@pytest.mark.parametrize("options", [{}, {"packed": True}, {"compression": "lz4"}], ids=str)
def test_random_partitions_are_plain_zarr_and_load_into_others(tmp_path, pairs, options):
    def save(rank):
        grid.PLAIN = grid.COMPRESSED = grid.ChunkSizes(256, 128, 16) if options else grid.PLAIN
        slivers._WINDOW_BYTES = 200
        state = {str(at): wrapped(old, rank, truth(old.shape, at)) for at, (old, _) in enumerate(pairs)}
        return zckpt.save(tmp_path / "c", state, **options).bytes_exchanged

    def load(rank):
        state = {str(at): wrapped(new, rank, np.zeros(new.shape, np.int32)) for at, (_, new) in enumerate(pairs)}
        zckpt.load(tmp_path / "c", state, reshard=True)
        for at, (_, new) in enumerate(pairs):
            expected = wrapped(new, rank, truth(new.shape, at))
            assert all(map(np.array_equal, state[str(at)].local, expected.local))

    assert on_ranks(4, save)[0] > 0
    on_ranks(3, load)
    assert zckpt.verify(tmp_path / "c").problems == []
    group = zckpt.open(tmp_path / "c").zarr() if options.get("packed") else zarr.open_group(tmp_path / "c/arrays")
    for at, (old, _) in enumerate(pairs):
        assert np.array_equal(group[str(at)][...], truth(old.shape, at))


def test_slivers_of_large_float8_tensors_travel_as_bytes(tmp_path):
    shape = (3001, 1001)
    bits = torch.from_numpy(np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8))

    def pieces(rank, size, values):
        rows = np.array_split(np.arange(shape[0]), size)[rank]
        start, stop = (math.prod(shape) * edge // size for edge in (rank, rank + 1))
        typed = values.view(torch.float8_e4m3fn)
        return {
            "rows": zckpt.Shard(typed[rows[0] : rows[-1] + 1].clone(), shape=shape, offset=(rows[0], 0)),
            "flat": zckpt.FlatShard(typed.view(-1)[start:stop].clone(), shape=shape, start=start),
        }

    def load(rank):
        state = pieces(rank, 2, torch.zeros_like(bits))
        zckpt.load(tmp_path / "c", state, reshard=True, verify="fast")
        for name, expected in pieces(rank, 2, bits).items():
            assert torch.equal(state[name].local.view(torch.uint8), expected.local.view(torch.uint8))

    result = on_ranks(3, lambda rank: zckpt.save(tmp_path / "c", pieces(rank, 3, bits)))[0]
    assert 0 < result.bytes_exchanged < result.bytes / 5
    on_ranks(2, load)


def test_sixteen_ranks_load_on_twelve_from_just_the_parts_that_they_need(tmp_path):
    values = truth((960, 700), 0)

    def rows(rank, size, array):
        return {"w": zckpt.Shard(np.split(array, size)[rank], shape=array.shape, offset=(rank * 960 // size, 0))}

    def load(rank):
        parts, original = [], source.Source.part_bytes
        source.Source.part_bytes = lambda self, writer, name: parts.append(writer) or original(self, writer, name)
        state = rows(rank, 12, np.zeros_like(values))
        zckpt.load(tmp_path / "c", state, reshard=True)
        assert np.array_equal(state["w"].local, rows(rank, 12, values)["w"].local)
        return sorted(parts)

    on_ranks(16, lambda rank: zckpt.save(tmp_path / "c", rows(rank, 16, values), packed=True))
    assert on_ranks(12, load) == [sorted({row // 60 for row in range(80 * rank, 80 * rank + 80)}) for rank in range(12)]


def test_a_plan_is_reused_until_the_structure_changes_on_any_rank(tmp_path):
    def job(rank):
        made, original = [], planning.make_plan
        planning.make_plan = lambda *args, **options: made.append(step) or original(*args, **options)
        for step, (cut, extra) in enumerate([(4, 0), (4, 0), (5, 0), (4, 0), (4, 1), (4, 1)]):
            values = truth((10,), step)
            start, stop = list(itertools.pairwise([0, cut, 10]))[rank]
            state = {"w": zckpt.FlatShard(values[start:stop], shape=(10,), start=start), "step": step}
            zckpt.save(tmp_path / str(step), state | ({"own": values} if extra and rank else {}))
            saved = zckpt.open(tmp_path / str(step))
            assert saved.state["step"] == step
            assert [np.array_equal(array[...], values) for array in saved.values()] == [True] * (1 + extra)
        return made

    assert on_ranks(2, job)[0] == [0, 2, 4]
