import argparse
import math
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zckpt
from tests.engine.samples import (
    BOXES,
    ENCODINGS,
    FLAT,
    TENSORS,
    WEIGHT,
    assert_same_bits,
    save_on_threads,
    save_sample,
)
from tests.plan.test_indexing import any_index
from zckpt.storage.local.storage import LocalStorage

SHAPE, CHUNKS, BLOCK = (9, 7, 11), (5, 4, 11), 32
CUBE = np.arange(math.prod(SHAPE), dtype="int32").reshape(SHAPE)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_sample(tmp_path_factory.mktemp("open") / "sample")


@pytest.fixture
def ckpt(path):
    return zckpt.open(path)


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("cubes"), {}
    for name, (block, options) in {
        "small blocks": (BLOCK, {}),
        "blocks of several rows": (7 * BLOCK, {}),
        "compressed": (BLOCK, ENCODINGS["packed-compressed"]),
    }.items():
        whole = save_on_threads(folder / f"whole {name}", [{"t": CUBE}], block_size=block, **options)
        zckpt.reshard(whole, folder / name, world_size=4, mesh=(2, 2), axis=(0, 1), rechunk=True)
        found[name] = zckpt.open(folder / name)["t"], None if options else block
    return found


@settings(max_examples=settings().max_examples * 4)
@given(any_index(SHAPE), st.sampled_from(["small blocks", "blocks of several rows", "compressed"]))
def test_indexing_gives_what_numpy_gives_from_just_the_blocks_that_hold_it(cubes, index, kind):
    array, block = cubes[kind]
    try:
        expected = CUBE[index]
    except IndexError:
        with pytest.raises(IndexError):
            array[index]
        return
    with mock.patch.object(LocalStorage, "open", autospec=True, side_effect=LocalStorage.open) as opened:
        found = array[index]
    assert type(found) is type(expected)
    assert_same_bits(found, expected)
    assert found.flags.c_contiguous
    if block and expected.size:
        assert array.chunks == CHUNKS
        needed = set()
        for point in np.argwhere(np.isin(CUBE, expected)):
            chunk, inside = divmod(point, CHUNKS)
            needed.add(("arrays/t/c.{}.{}.{}".format(*chunk), np.ravel_multi_index(inside, CHUNKS) * 4 // block))
        ranges = [(key, span) for (_, key, spans), _ in opened.call_args_list for span in spans]
        read = [(key, at // block) for key, (start, stop) in ranges for at in range(start, stop, block)]
        assert sorted(read) == sorted(needed)


@pytest.mark.parametrize("index", [np.s_[::1000, ::1000], np.s_[:, ::2047], (np.arange(2048),) * 2], ids=range(3))
def test_a_sparse_index_takes_little_memory(tmp_path, index):
    values = np.arange(2048 * 2048, dtype="int32").reshape(2048, 2048)
    zckpt.save(tmp_path / "c", {"t": values})
    array = zckpt.open(tmp_path / "c")["t"]
    tracemalloc.start()
    try:
        found, peak = array[index], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same_bits(found, values[index])
    assert peak < values.nbytes / 3


def test_opening_reads_the_manifest_and_a_slice_only_its_own_part_and_chunk(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "c")
    kept = {"manifest.json", "index/00001.json", "arrays/model/wte.weight/c.1.0"}
    for file in [file for file in copy.rglob("*") if file.is_file()]:
        if str(file.relative_to(copy)) not in kept:
            file.unlink()
    assert_same_bits(zckpt.open(copy)["model/wte.weight"][3:6], WEIGHT[3:6])


def test_a_checkpoint_is_a_mapping_of_lazy_arrays(ckpt, path):
    assert (ckpt.world_size, ckpt.step, ckpt.metadata, ckpt.format_version) == (3, 7, {"loss": 0.5}, "1.1")
    assert sorted(ckpt) == sorted(TENSORS)
    assert len(ckpt) == len(TENSORS)
    assert ("flat" in ckpt, "values" in ckpt, ckpt.get("values")) == (True, False, None)
    for name, array in ckpt.items():
        for attribute in ("shape", "dtype", "ndim", "size", "nbytes"):
            assert getattr(array, attribute) == getattr(TENSORS[name], attribute)
        assert (path / array.path / "zarr.json").is_file()
        assert_same_bits(np.asarray(array), TENSORS[name])


def test_a_lazy_array_behaves_as_numpy_expects(ckpt):
    weight = ckpt["model/wte.weight"]
    assert_same_bits(np.asarray(weight, "float64"), WEIGHT.astype("float64"))
    assert_same_bits(np.stack(list(weight)), WEIGHT)
    assert (len(weight), np.sum(weight), ckpt["scalar"][()], bool(ckpt["scalar"])) == (7, WEIGHT.sum(), 2.5, True)
    assert list(ckpt["empty"]) == []
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(weight, copy=False)
    with pytest.raises(TypeError, match="no axes"):
        len(ckpt["scalar"])


def test_changing_a_result_does_not_change_the_next(ckpt):
    ckpt["flat"][...].fill(0)
    assert_same_bits(ckpt["flat"][...], FLAT)


def test_the_state_has_values_lazy_tensors_and_per_rank_sequences(ckpt):
    state = ckpt.state
    assert type(state["model"]) is OrderedDict
    assert_same_bits(state["model"]["head.weight"], WEIGHT)
    assert state["values"][1] == (2**70, 0.0, b"x")
    assert [own["position"] for own in state["own"]] == [0, 10, 20]
    assert [own["seen"][0] for own in state["own"][::-2]] == [2, 0]
    with pytest.raises(IndexError):
        state["own"][3]


class Holder:
    def __init__(self, inside):
        self.inside = inside


def test_a_registered_object_with_tensors_at_any_depth_stays_opaque_and_a_namespace_does_not(tmp_path):
    zckpt.register_type(Holder, "tests.Holder", encode=lambda holder: holder.inside, decode=Holder)
    state = {"with": Holder(Holder(FLAT)), "without": Holder(3), "space": argparse.Namespace(t=WEIGHT)}
    zckpt.save(tmp_path / "c", state)
    found = zckpt.open(tmp_path / "c").state
    assert (found["with"].type, found["without"].inside) == ("tests.Holder", 3)
    assert_same_bits(found["with"].value.value, FLAT)
    assert_same_bits(found["space"].t, WEIGHT)


def test_regions_name_the_owners_of_every_kind_of_layout(ckpt):
    def regions(name):
        return [(region.offset, region.shape, region.ranks) for region in ckpt.regions(name)]

    assert regions("model/wte.weight") == [((0, 0), (3, 10), (0,)), ((3, 0), (3, 10), (1,)), ((6, 0), (1, 10), (2,))]
    assert regions("boxes") == [((0, 0), (2, 4), (0,)), ((2, 0), (2, 2), (1,)), ((2, 2), (2, 2), (2,))]
    assert regions("flat")[1:4] == [((0, 5), (1, 1), (1,)), ((1, 0), (2, 6), (1,)), ((3, 0), (1, 1), (1,))]
    assert (regions("scalar"), regions("empty")) == ([((), (), (0, 1, 2))], [])
    with pytest.raises(KeyError, match="no tensor 'values'"):
        ckpt.regions("values")


def test_read_rank_gives_what_that_rank_saved(ckpt):
    found = ckpt.read_rank(1)
    expected = {name: array for name, array in TENSORS.items() if name not in ("own/0/seen", "own/2/seen")}
    expected |= {"model/wte.weight": WEIGHT[3:6], "model/head.weight": WEIGHT[3:6]}
    expected |= {"flat": FLAT.reshape(-1)[5:19], "boxes": BOXES[2:, :2]}
    assert set(found) == set(expected)
    for name, array in expected.items():
        assert type(found[name]) is np.ndarray
        assert_same_bits(found[name], array)


def test_read_rank_gives_several_regions_as_a_list(tmp_path):
    states = [
        {
            "t": zckpt.Shard(
                [FLAT[rank : rank + 1], FLAT[rank + 2 :][:1]], shape=(4, 6), offset=[(rank, 0), (rank + 2, 0)]
            )
        }
        for rank in range(2)
    ]
    found = zckpt.open(save_on_threads(tmp_path / "c", states)).read_rank(1)["t"]
    assert type(found) is list
    assert_same_bits(np.concatenate(found), FLAT[1::2])


@pytest.mark.parametrize("size", [1, 2, 5])
def test_read_rank_for_another_world_size_agrees_with_reshard(ckpt, path, tmp_path, size):
    zckpt.reshard(path, tmp_path / "c", world_size=size)
    ranks = [ckpt.read_rank(rank, world_size=size) for rank in range(size)]
    for name in ("model/wte.weight", "flat", "boxes"):
        assert_same_bits(np.concatenate([own[name] for own in ranks]), TENSORS[name])
    for rank, own in enumerate(ranks):
        assert_same_bits(own["model/half"], TENSORS["model/half"])
        offline = zckpt.open(tmp_path / "c").read_rank(rank)
        assert set(own) == set(offline)
        for name in own:
            assert_same_bits(own[name], offline[name])


@pytest.mark.parametrize(("rank", "size"), [(3, None), (-1, None), (2, 2), (0, 0), (0, 3.0), (0, 2**40)])
def test_read_rank_refuses_a_rank_or_size_out_of_range(ckpt, rank, size):
    with pytest.raises(zckpt.CheckpointError, match=r"no rank|world_size"):
        ckpt.read_rank(rank, world_size=size)


def test_reprs_say_what_is_there(ckpt, path):
    assert repr(ckpt) == f"<zckpt.Checkpoint '{path}': 10 tensors, 410 B, world_size=3, step=7>"
    assert repr(ckpt["model/half"]) == "<zckpt.LazyArray 'model/half' bfloat16[5]>"


@pytest.mark.parametrize(
    ("name", "hint"), [("model/wte.wieght", "model/wte.weight"), ("own", "own/0/seen"), ("values", ".state"), (3, "3")]
)
def test_a_wrong_name_gets_a_hint(ckpt, name, hint):
    with pytest.raises(KeyError) as caught:
        ckpt[name]
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert f"has no tensor {name!r}" in str(error)
        assert hint in str(error)


def test_pickles_are_small_and_read_the_same(ckpt):
    again, array, state = pickle.loads(data := pickle.dumps((ckpt, ckpt["flat"], ckpt.state)))
    assert len(data) < 2000
    assert_same_bits(again["boxes"], BOXES)
    assert_same_bits(array, FLAT)
    assert state["own"][2]["position"] == 20


def test_a_replaced_checkpoint_is_never_read_in_place_of_the_opened_one(tmp_path):
    zckpt.save(tmp_path / "c", {"t": FLAT})
    cold, warm = zckpt.open(tmp_path / "c")["t"], zckpt.open(tmp_path / "c")["t"]
    assert warm[0, 1] == 1
    zckpt.save(tmp_path / "c", {"t": FLAT + 1}, overwrite=True)
    for read in (lambda: cold[0], lambda: warm[0], lambda: pickle.loads(pickle.dumps(cold))):
        with pytest.raises(zckpt.CheckpointNotFoundError, match="replaced"):
            read()


DASK = """
import sys
import dask, dask.array as da, numpy as np, zckpt

if __name__ == "__main__":
    ckpt = zckpt.open(sys.argv[1])
    weight, half = ckpt["model/wte.weight"], ckpt["model/half"]
    sums = [
        da.from_array(weight, chunks=weight.chunks)[1:].sum(),
        abs(da.from_array(half).astype("float32")).sum(),
        abs(da.from_zarr(ckpt.zarr()["model/half"]).astype("float32")).sum(),
    ]
    print(*dask.compute(*sums, scheduler="processes", num_workers=1), "torch" in sys.modules)
"""


def test_dask_computes_on_lazy_and_zarr_arrays_in_other_processes(path, tmp_path):
    (tmp_path / "job.py").write_text(DASK)
    printed = subprocess.check_output([sys.executable, tmp_path / "job.py", path], text=True)
    assert printed.split() == [str(WEIGHT[1:].sum()), "6.0", "6.0", "False"]
