"""Indexes that are crafted to make a false shape look true."""

import tracemalloc

import numpy as np
import pytest

import zckpt
from tests.engine.samples import Forgery
from zckpt.engine.chunks.source import Source
from zckpt.plan.boxes import whole
from zckpt.storage import locate

CHUNK = 1 << 18


def forgery_of(path, names="w", **options):
    zckpt.save(path, {name: np.ones(CHUNK, np.uint8) for name in names}, **options)
    return Forgery(path)


def relist(forgery, name, entries):
    forgery.parts[0]["arrays"][f"arrays/{name}"] = entries


def only_the_last_chunk_is_listed(path):
    forgery = forgery_of(path, packed=True)
    (entry,) = forgery.entries("w")
    forgery.claim("w", [CHUNK << 24], [CHUNK])
    relist(forgery, "w", [entry | {"chunk": [(1 << 24) - 1]}])
    return forgery


def chunks_share_their_bytes(path):
    forgery = forgery_of(path, packed=True)
    (entry,) = forgery.entries("w")
    forgery.claim("w", [2000 * CHUNK], [CHUNK])
    relist(forgery, "w", [entry | {"chunk": [at]} for at in range(2000)])
    return forgery


def files_are_missing(path):
    forgery = forgery_of(path, packed=True)
    (entry,) = forgery.entries("w")
    forgery.claim("w", [2000 * CHUNK], [CHUNK])
    relist(forgery, "w", [entry | {"chunk": [at], "file": f"packs/{at}.bin"} for at in range(2000)])
    return forgery


def frames_are_too_short(path):
    forgery = forgery_of(path, compression="zstd")
    forgery.claim("w", [256 << 20], [256 << 20])
    return forgery


def assert_refused_in_little_memory(action):
    tracemalloc.start()
    try:
        with pytest.raises(zckpt.CorruptCheckpointError):
            action()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "craft", [only_the_last_chunk_is_listed, chunks_share_their_bytes, files_are_missing, frames_are_too_short]
)
def test_a_crafted_index_is_refused_before_the_allocation(tmp_path, craft):
    craft(tmp_path).write()
    info = Source.open(locate(tmp_path)).manifest.tensors["w"]
    boxes = [whole(info.shape)]
    assert_refused_in_little_memory(lambda: Source.open(locate(tmp_path)).require_backing("w", boxes, info.nbytes))
    assert_refused_in_little_memory(lambda: Source.open(locate(tmp_path)).require_plausible("w"))
    assert_refused_in_little_memory(lambda: zckpt.load(tmp_path, {}))


def test_tensors_may_not_share_their_bytes_either(tmp_path):
    forgery = forgery_of(tmp_path, "ab", packed=True)
    relist(forgery, "b", forgery.entries("a"))
    forgery.write()
    with pytest.raises(zckpt.CorruptCheckpointError, match="overlap"):
        zckpt.load(tmp_path, {})


@pytest.mark.parametrize(("tensors", "size"), [(1, 1 << 24), (20, 4000)])
def test_a_load_in_place_plans_little_for_chunks_that_are_not_listed(tmp_path, tensors, size):
    names = [f"w{number}" for number in range(tensors)]
    forgery = forgery_of(tmp_path, names, packed=True)
    for name in names:
        forgery.claim(name, [size], [1])
    forgery.write()
    state = {name: np.empty(size, np.uint8) for name in names}
    assert_refused_in_little_memory(lambda: zckpt.load(tmp_path, state))


def test_a_large_tensor_stays_plausible_while_any_of_it_is_intact(tmp_path):
    values = np.zeros(18 << 20, np.uint8)
    pieces = zckpt.Shard(np.split(values, 3), shape=values.shape, offset=[(0,), (6 << 20,), (12 << 20,)])
    zckpt.save(tmp_path, {"w": pieces}, compression="zstd")
    for lost in ("c.0", "c.2"):
        (tmp_path / "arrays/w" / lost).unlink()
    Source.open(locate(tmp_path)).require_plausible("w")
