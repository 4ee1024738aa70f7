"""The one dtype whose element is two numbers. The right numbers come from ml_dtypes."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zarr

import zckpt

NAME = "float4_e2m1fn_x2"


def pairs(*rows):
    bits = np.array(rows, "float32").astype(ml_dtypes.float4_e2m1fn).view("uint8")
    return (bits[:, 0::2] | bits[:, 1::2] << 4).view([(NAME, "u1")])


def features(path):
    return json.loads(Path(path, "manifest.json").read_bytes())["required_features"]


@pytest.fixture
def saved():
    state = {"w": pairs([0.5, -3, 1, 4], [0, 1.5, 2, -0.5]), "rest": {"b": np.ones(2, "float32")}}
    zckpt.save("a", state)
    return state


def test_only_a_checkpoint_with_the_dtype_requires_the_feature(saved):
    zckpt.reshard("a", "resharded", world_size=2, rechunk=True)
    zckpt.convert("a", "without", subtree="rest")
    assert [features(path) for path in ("a", "resharded", "without")] == [[NAME], [NAME], []]


def test_numpy_keeps_the_dtype_and_zarr_gets_the_bytes(saved):
    read = zckpt.open("a")["w"][...]
    assert (read.dtype, read.tobytes()) == (saved["w"].dtype, saved["w"].tobytes())
    array = zarr.open_array("a/arrays/w", mode="r")
    assert (array[...].tolist(), dict(array.attrs)) == (saved["w"].view("uint8").tolist(), {"zckpt_dtype": NAME})


def test_stats_know_every_number(cli):
    numbers = np.arange(16, dtype="uint8").view(ml_dtypes.float4_e2m1fn).astype(float)
    zckpt.save("all", {str(at): pairs([number, 1]) for at, number in enumerate(numbers)})
    found = cli("stats", "all", "--json").json["tensors"]
    for at, number in enumerate(numbers):
        moments = {"mean": np.mean([number, 1]), "std": np.std([number, 1]), "norm": np.hypot(number, 1)}
        assert found[str(at)] == pytest.approx(
            {"min": min(number, 1), "max": max(number, 1), "nan": 0, "inf": 0} | moments
        )


def test_diff_names_the_number_in_its_pair(cli, saved):
    zckpt.save("b", saved | {"w": pairs([0.5, -3, 1, 4], [0, 6, 2, -0.5])})
    assert f"{NAME}[2, 2]" in cli("info", "b").out
    out = " ".join(cli("diff", "a", "b", status=1).out.split())
    assert all(part in out for part in ("1 of 8", "4.5", "[1, 0, 1]")), out
    zckpt.save("bytes", saved | {"w": saved["w"].view("uint8")})
    assert f"{NAME}[2, 2] vs uint8[2, 2]" in cli("diff", "a", "bytes", status=1).out


def test_it_is_never_cast(cli, saved):
    cli("convert", "a", "half", "--dtype", "float16")
    assert [array.dtype for array in zckpt.open("half").values()] == [saved["w"].dtype, "float16"]
    with pytest.raises(zckpt.CheckpointError):
        zckpt.convert("a", "packed", dtype=NAME)
    with pytest.raises(zckpt.StateMismatchError, match=rf"w: float32\[2, 2\] in the state, {NAME}"):
        zckpt.load("a", {"w": np.zeros((2, 2), "float32")}, cast=True)
