"""The work grows in step with the number of pieces. It is measured in function calls, and not in time."""

import itertools
import math
import sys
import threading

import numpy as np
import pytest

import zckpt
from tests.engine.samples import save_on_threads
from tests.support.disk import skip_fsync
from zckpt.engine.chunks import reads
from zckpt.plan import grid


def calls_made(action):
    """On this thread, and on those that it starts."""
    calls = itertools.count()

    def trace(*_):
        next(calls)

    before, before_on_threads = sys.gettrace(), threading.gettrace()
    sys.settrace(trace)
    threading.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
        threading.settrace(before_on_threads)
    return next(calls)


def uneven(size, count, seed):
    cuts = np.random.default_rng(seed).integers(-1, 2, count - 1) + np.arange(1, count) * (size // count)
    return list(itertools.pairwise([0, *cuts.tolist(), size]))


def rows(array, count, seed):
    cuts = uneven(len(array), count, seed)
    offsets = [(start, 0)[: array.ndim] for start, _ in cuts]
    return zckpt.Shard([array[start:stop] for start, stop in cuts], shape=array.shape, offset=offsets)


def tiles(array, count, seed):
    cells = list(itertools.product(*(uneven(size, math.isqrt(count), seed) for size in array.shape)))
    pieces = [array[slice(*down), slice(*across)] for down, across in cells]
    return zckpt.Shard(pieces, shape=array.shape, offset=[(down[0], across[0]) for down, across in cells])


def ranges(array, count, seed):
    cuts = uneven(array.size, count, seed)
    pieces = [array.reshape(-1)[start:stop] for start, stop in cuts]
    return zckpt.FlatShard(pieces, shape=array.shape, start=[start for start, _ in cuts])


def work(folder, split, shape, count):
    values = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    loaded = np.zeros_like(values)
    path = folder / "c"
    actions = {
        "save": lambda: zckpt.save(path, {"w": split(values, count, seed=0)}, packed=True),
        "load": lambda: zckpt.load(path, {"w": split(loaded, count, seed=1)}),
        "regions": lambda: zckpt.open(path).regions("w"),
        "read_rank": lambda: zckpt.open(path).read_rank(0),
        "reshard": lambda: zckpt.reshard(path, folder / "r", world_size=3, rechunk=True),
        "verify": lambda: zckpt.verify(path),
    }
    counts = {name: calls_made(action) for name, action in actions.items()}
    np.testing.assert_array_equal(loaded, values)
    return counts


@pytest.mark.parametrize(
    ("split", "shape_for", "is_one_chunk"),
    [
        (rows, lambda count: (4 * count,), True),
        (rows, lambda count: (4 * count, 3), False),
        (tiles, lambda count: (4 * math.isqrt(count),) * 2, False),
        (ranges, lambda count: (4 * count,), False),
        (ranges, lambda count: (count, 5), True),
    ],
    ids=["vector", "rows", "tiles", "flat vector", "flat matrix"],
)
def test_four_times_the_pieces_are_about_four_times_the_work(tmp_path, monkeypatch, split, shape_for, is_one_chunk):
    skip_fsync(monkeypatch)
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    if not is_one_chunk:  # as where the pieces are spread over ranks
        monkeypatch.setattr(grid, "_MANY_PIECES", 10**6)
    few, many = (work(tmp_path / str(count), split, shape_for(count), count) for count in (81, 324))
    assert (zckpt.open(tmp_path / "324/c")["w"].chunks == shape_for(324)) == is_one_chunk
    assert {name: many[name] / few[name] for name in few if many[name] > 4.6 * few[name]} == {}


def test_four_times_the_slivers_are_about_four_times_the_work(tmp_path, monkeypatch):
    skip_fsync(monkeypatch)
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    monkeypatch.setattr(grid, "PLAIN", grid.ChunkSizes(small=64))

    def save(count):
        values = np.arange(12 * count, dtype=np.int32).reshape(-1, 3)
        both = rows(values, count, seed=0)
        shards = [zckpt.Shard(both.local[rank::2], shape=values.shape, offset=both.offset[rank::2]) for rank in (0, 1)]
        path = tmp_path / str(count)
        calls = calls_made(lambda: save_on_threads(path, [{"w": shard} for shard in shards], packed=True))
        saved = zckpt.open(path)["w"]
        np.testing.assert_array_equal(saved[...], values)
        assert 4 < saved.chunks[0] < 40  # so that there are many chunks, and both ranks have pieces of most
        return calls

    assert save(400) < 4.6 * save(100)


@pytest.mark.parametrize(("split", "other"), [(rows, tiles), (tiles, ranges), (ranges, rows)])
def test_the_pieces_of_a_chunk_of_several_steps_land_in_their_places(tmp_path, monkeypatch, split, other):
    monkeypatch.setattr(grid, "PLAIN", grid.ChunkSizes(small=4 << 20))
    monkeypatch.setattr(reads, "BATCH_BYTES", 1 << 20)
    values = np.arange(700 * 1000, dtype=np.int32).reshape(700, 1000)
    zckpt.save(tmp_path, {"w": split(values, 100, seed=0)})
    assert zckpt.open(tmp_path)["w"].chunks == values.shape
    loaded = np.zeros_like(values)
    zckpt.load(tmp_path, {"w": other(loaded, 81, seed=1)})
    np.testing.assert_array_equal(loaded, values)
