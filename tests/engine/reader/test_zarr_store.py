import asyncio
import json
import pickle

import numpy as np
import pytest
import xarray
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype

import zckpt
from tests.engine.readers import through_references
from tests.engine.samples import ENCODINGS, TENSORS, WEIGHT, assert_same_bits, flip, save_sample

CHUNK = "model/wte.weight/c.1.0"


@pytest.fixture(scope="module", params=ENCODINGS)
def ckpt(request, tmp_path_factory):
    return zckpt.open(save_sample(tmp_path_factory.mktemp("zarr") / "c", **ENCODINGS[request.param]))


def listed(keys):
    async def collect():
        return sorted([key async for key in keys])

    return asyncio.run(collect())


def get(store, key, byte_range=None):
    found = asyncio.run(store.get(key, default_buffer_prototype(), byte_range))
    return None if found is None else found.to_bytes()


def assert_holds_the_sample(group):
    arrays = {name: node for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)}
    assert set(arrays) == set(TENSORS)
    for name, array in arrays.items():
        assert_same_bits(array[...], TENSORS[name])


def test_the_group_holds_every_tensor_under_its_name_tied_ones_too(ckpt):
    assert_holds_the_sample(ckpt.zarr())
    assert_same_bits(ckpt.zarr()["model"]["head.weight"][2:5, ::3], WEIGHT[2:5, ::3])
    assert "values" not in ckpt.zarr()


def test_stock_zarr_reads_the_references_after_a_trip_through_json(ckpt, tmp_path):
    (tmp_path / "refs.json").write_text(json.dumps(ckpt.references()))
    assert_holds_the_sample(through_references(str(tmp_path / "refs.json")))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chunks", [None, {}], ids=["numpy", "dask"])
def test_xarray_opens_the_store_as_a_tree(ckpt, chunks):
    tree = xarray.open_datatree(ckpt.zarr().store, engine="zarr", chunks=chunks)
    assert "wte.weight" in repr(tree)
    for name, expected in TENSORS.items():
        assert_same_bits(tree[name].to_numpy(), expected)


def test_xarray_combines_tensors_of_one_shape_by_element_and_takes_none_for_coordinates(tmp_path):
    a, b = np.arange(18.0).reshape(2, 3, 3)
    state = {"w": a, "dim0_3": np.arange(5), "inner": {"w": b, "dim1_3": np.arange(3), "wide": np.ones((2, 7))}}
    zckpt.save(tmp_path / "one", state)
    zckpt.reshard(tmp_path / "one", tmp_path / "c", world_size=2, rechunk=True)
    tree = xarray.open_datatree(zckpt.open(tmp_path / "c").zarr().store, engine="zarr")
    assert np.array_equal(tree["w"] - tree["inner/w"], a - b)
    assert not any(node.coords for node in tree.subtree)
    assert "dimension_names" not in (tmp_path / "c/arrays/w/zarr.json").read_text()
    flip(tmp_path / "c/arrays/inner/wide/c.0.0", 0)
    with pytest.raises(zckpt.CorruptCheckpointError):
        tree["inner/wide"].load()


def test_a_pickled_group_reads_the_same(ckpt):
    group = pickle.loads(pickle.dumps(ckpt.zarr()))
    assert group.store == ckpt.zarr().store
    assert_same_bits(group["model/wte.weight"][...], WEIGHT)


def test_listings_sizes_and_existence_agree(ckpt):
    store = ckpt.zarr().store
    keys = listed(store.list())
    assert [*(f"arrays/{key}" for key in keys), "zarr.json"] == sorted(ckpt.references()["refs"])
    for prefix in ("model/", "model/h", "model/wte.weight/c.", "zarr", "nothing"):
        assert listed(store.list_prefix(prefix)) == [key for key in keys if key.startswith(prefix)]
    assert listed(store.list_dir("model/")) == ["half", "head.weight", "wte.weight", "zarr.json"]
    assert listed(store.list_dir("model/wte.weight")) == ["c.0.0", "c.1.0", "c.2.0", "zarr.json"]
    for key in ("zarr.json", "scalar/c", "flat/zarr.json", CHUNK):
        assert asyncio.run(store.exists(key))
        assert asyncio.run(store.getsize(key)) == len(get(store, key))
    for leaf in ("c.3.0", "c.1", "c.01.0", "c.-1.0", "c/1/0", ".zarray", "../../../manifest.json"):
        assert not asyncio.run(store.exists(f"model/wte.weight/{leaf}"))
        assert get(store, f"model/wte.weight/{leaf}") is None


def test_byte_ranges_give_those_bytes(ckpt):
    store, data = ckpt.zarr().store, WEIGHT[3:6].tobytes()
    requests = [
        (None, data),
        *[(RangeByteRequest(start, stop), data[start:stop]) for start, stop in [(0, 1), (15, 49), (7, 7), (110, 999)]],
        *[(OffsetByteRequest(start), data[start:]) for start in (33, 120, 999)],
        *[(SuffixByteRequest(length), data[max(0, 120 - length) :]) for length in (0, 9, 999)],
    ]
    found = asyncio.run(store.get_partial_values(default_buffer_prototype(), [(CHUNK, one) for one, _ in requests]))
    assert [buffer.to_bytes() for buffer in found] == [expected for _, expected in requests]
    assert get(store, "zarr.json", RangeByteRequest(2, 13)) == b"zarr_format"


def test_nothing_can_be_written(ckpt):
    group = ckpt.zarr()
    for write in (
        lambda: group["flat"].__setitem__(..., 1),
        lambda: group["flat"].__setitem__(..., 0),
        lambda: group.attrs.update(note=1),
        lambda: group.create_group("new"),
        lambda: group.__delitem__("flat"),
    ):
        with pytest.raises((ValueError, NotImplementedError)):
            write()
    assert zckpt.verify(ckpt.path).ok


@pytest.mark.parametrize("encoding", ["plain", "compressed"])
@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: flip(file, -1)], ids=["missing", "flipped"])
def test_a_damaged_chunk_raises_and_its_neighbours_still_read(tmp_path, encoding, harm):
    harm(save_sample(tmp_path / "c", **ENCODINGS[encoding]) / "arrays" / CHUNK)
    array = zckpt.open(tmp_path / "c").zarr()["model/wte.weight"]
    with pytest.raises(zckpt.CorruptCheckpointError, match=f"{CHUNK}, needed for 'model/wte.weight'"):
        array[...]
    assert_same_bits(array[:3], WEIGHT[:3])


def test_a_byte_range_checks_just_its_own_blocks(tmp_path):
    flip(save_sample(tmp_path / "c") / "arrays" / CHUNK, 47)
    store = zckpt.open(tmp_path / "c").zarr().store
    assert get(store, CHUNK, OffsetByteRequest(48)) == WEIGHT[3:6].tobytes()[48:]
    with pytest.raises(zckpt.CorruptCheckpointError):
        get(store, CHUNK, RangeByteRequest(30, 33))


def test_stock_zarr_notices_neither_a_missing_nor_a_damaged_chunk(tmp_path):
    folder = save_sample(tmp_path / "c") / "arrays/model/wte.weight"
    (folder / "c.1.0").unlink()
    flip(folder / "c.2.0", 3)
    found = zarr.open_array(folder, mode="r")[...]
    assert np.isnan(found[3:6]).all()
    assert found[6, 0] != WEIGHT[6, 0]


def test_a_name_leads_to_its_own_tensor_and_a_path_on_disk_works_where_no_name_took_it(tmp_path):
    names = ["a b", "a-20b", "block-10", "x", "x/y", "", "-empty", "__z"]
    zckpt.save(tmp_path / "c", {name: np.array(number) for number, name in enumerate(names)})
    group = zckpt.open(tmp_path / "c").zarr()
    found = {name: int(array[...]) for name, array in group.arrays()}
    assert found == {"a b": 0, "a-20b": 1, "block-10": 2, "x": 3, "x-2Fy-0": 4, "-empty-0": 5, "-empty": 6, "-5F_z": 7}
    assert group["block-2D10"][...] == 2


@pytest.mark.parametrize("encoding", ["plain", "packed-compressed"])
def test_a_checkpoint_in_an_object_store_reads_through_zarr(s3, encoding):
    url = save_sample(s3.new_url(), storage_options=s3.options, **ENCODINGS[encoding])
    ckpt = zckpt.open(url, storage_options=s3.options)
    assert_holds_the_sample(pickle.loads(pickle.dumps(ckpt.zarr())))
    file, offset, length = ckpt.references()["refs"][f"arrays/{CHUNK}"]
    assert offset + length <= len(s3.get(file))
    s3.delete(file)
    with pytest.raises(zckpt.CorruptCheckpointError, match="is missing"):
        ckpt.zarr()["model/wte.weight"][...]
