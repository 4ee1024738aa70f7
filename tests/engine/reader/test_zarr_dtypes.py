import importlib.metadata
import json
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr
from zarr.dtype import data_type_registry

import zckpt
from tests.engine.samples import HALF, assert_same_bits
from zckpt.engine.reader import zarr_dtypes
from zckpt.format.dtypes import EXTENDED, numpy_dtype

GROUP = "zarr.data_type"


@pytest.fixture(autouse=True)
def registered():
    zckpt.register_zarr_dtypes()


def entry_points():
    declared = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]["entry-points"]
    return [importlib.metadata.EntryPoint(name, value, GROUP) for name, value in declared[GROUP].items()]


def test_each_type_has_an_entry_point_that_gives_its_class():
    assert sorted(entry.load()._zarr_v3_name for entry in entry_points()) == sorted(EXTENDED)


def test_a_type_that_zarr_has_already_is_kept(monkeypatch):
    class Theirs(zarr_dtypes.BFloat16, name="bfloat16"):
        pass

    monkeypatch.setitem(data_type_registry.contents, "bfloat16", Theirs)
    monkeypatch.delitem(data_type_registry.contents, "float8_e5m2")
    zckpt.register_zarr_dtypes()
    assert data_type_registry.get("bfloat16") is zarr_dtypes.DATA_TYPES.bfloat16 is Theirs
    assert data_type_registry.get("float8_e5m2").__name__ == "Float8E5M2"


@pytest.mark.skipif(tuple(map(int, zarr.__version__.split(".")[:2])) < (3, 4), reason="this zarr loads no plug-ins")
def test_a_new_zarr_finds_the_types_by_itself(tmp_path):
    zckpt.save(tmp_path / "c", {"half": HALF})
    script = "import zarr; print(zarr.open_array('c/arrays/half', mode='r')[:].tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == HALF.tolist()


@pytest.mark.parametrize("name", EXTENDED)
def test_what_zarr_writes_with_a_type_tensorstore_reads(tmp_path, name):
    values = np.array([0.5, 4, np.nan, np.nan]).astype(numpy_dtype(name))
    array = zarr.create_array(tmp_path, shape=(4,), chunks=(2,), dtype=values.dtype, fill_value=np.nan)
    array[:2] = values[:2]
    peer = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}"}).result()
    assert_same_bits(peer[:2].read().result(), values[:2])
    assert np.isnan(peer[2:].read().result()).all()
    assert_same_bits(pickle.loads(pickle.dumps(array))[:], values)


@pytest.mark.parametrize(
    ("text", "value"), [(1.5, 1.5), (2, 2.0), ("Infinity", np.inf), ("-Infinity", -np.inf), ("0x3fc0", 1.5)]
)
def test_fill_values_take_every_form_of_the_zarr_specification(text, value):
    dtype = zarr_dtypes.BFloat16()
    scalar = dtype.from_json_scalar(text, zarr_format=3)
    assert scalar == value
    assert dtype.to_json_scalar(scalar, zarr_format=3) == (1.5 if text == "0x3fc0" else text)


def test_what_cannot_be_represented_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not a value of bfloat16"):
        zarr_dtypes.BFloat16().from_json_scalar("0x3f", zarr_format=3)
    with pytest.raises(ValueError, match="format 2 has no bfloat16"):
        zarr.create_array({}, shape=(1,), dtype=HALF.dtype, zarr_format=2)
    zckpt.save(tmp_path / "c", {"half": HALF})
    document = tmp_path / "c/arrays/half/zarr.json"
    document.write_text(document.read_text().replace("little", "big"))
    with pytest.raises(ValueError, match="big-endian"):
        zarr.open_array(document.parent, mode="r")[:]


def test_other_types_are_left_to_zarr():
    for dtype in ("float16", "uint8", "uint16"):
        assert zarr.create_array({}, shape=(1,), dtype=dtype, zarr_format=2).dtype == dtype
