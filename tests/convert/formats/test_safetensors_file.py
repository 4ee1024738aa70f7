import json

import numpy as np
import pytest

import zckpt
from tests.convert.samples import plain, random_array, saved
from zckpt.format.dtypes import UNPACKED


def write_raw(path, header, data):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [stop - start] if shape is None else shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}, {"$": "näme"}, {"zckpt": "mine"}])
def test_a_file_from_the_library_comes_back_byte_for_byte(tmp_path, metadata):
    library = pytest.importorskip("safetensors.numpy")
    tensors = {f"layer/{dtype}.w": random_array(dtype, (3, 5)) for dtype in ("uint8", "float16", "float64", "bool")}
    library.save_file(tensors | {"empty": np.zeros((0, 2))}, tmp_path / "in.safetensors", metadata)
    zckpt.convert(tmp_path / "in.safetensors", tmp_path / "ckpt")
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.safetensors")
    assert zckpt.open(tmp_path / "ckpt").metadata == (metadata or {})
    assert (tmp_path / "out.safetensors").read_bytes() == (tmp_path / "in.safetensors").read_bytes()


def test_the_library_reads_every_dtype_of_a_nested_state(tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    arrays = {dtype: random_array(dtype, (3, 5)) for dtype in UNPACKED if dtype != "complex128"}
    zckpt.save(tmp_path / "ckpt", {"model": arrays, "lr": 0.1}, packed=True)
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.safetensors")
    loaded = library.load_file(tmp_path / "out.safetensors")
    assert {name: (one.dtype, one.view(torch.uint8).numpy().tobytes()) for name, one in loaded.items()} == {
        f"model/{dtype}": (getattr(torch, dtype), array.tobytes()) for dtype, array in arrays.items()
    }


def test_float4_goes_to_and_from_the_library_in_pairs(tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    pairs = torch.arange(15, dtype=torch.uint8).reshape(3, 5)
    library.save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path / "in.safetensors")
    zckpt.convert(tmp_path / "in.safetensors", tmp_path / "ckpt")
    assert zckpt.open(tmp_path / "ckpt")["w"][...].view("uint8").tolist() == pairs.tolist()
    for to in ("safetensors", "torch", "dcp"):
        zckpt.convert(tmp_path / "ckpt", tmp_path / to, to=to)
        zckpt.load(tmp_path / to, state := {"w": torch.zeros_like(pairs).view(torch.float4_e2m1fn_x2)})
        assert torch.equal(state["w"].view(torch.uint8), pairs)
    assert (tmp_path / "safetensors").read_bytes() == (tmp_path / "in.safetensors").read_bytes()
    with pytest.raises(zckpt.CheckpointError, match="npz cannot hold 'w'"):
        zckpt.convert(tmp_path / "ckpt", tmp_path / "out.npz")
    write_raw(tmp_path / "odd.safetensors", {"w": entry(0, 3, [2, 3], "F4")}, bytes(3))
    with pytest.raises(zckpt.CheckpointError, match="in pairs along the last axis"):
        zckpt.convert(tmp_path / "odd.safetensors", tmp_path / "odd")


def test_a_note_that_another_tool_left_stale_changes_no_value(tmp_path, caplog):
    library = pytest.importorskip("safetensors.numpy")
    from safetensors import safe_open

    zckpt.save(tmp_path / "ckpt", {"m": {"a": (tied := np.ones(2)), "b": tied}})
    zckpt.convert(tmp_path / "ckpt", file := tmp_path / "out.safetensors")
    with safe_open(file, "np") as opened:
        metadata = opened.metadata()
    library.save_file({"m/a": tied, "m/b": tied * 2}, file, metadata)
    zckpt.convert(file, tmp_path / "untied")
    assert saved(tmp_path / "untied") == plain({"m": {"a": tied, "b": tied * 2}})
    library.save_file({"m/a": tied, "new": tied * 3}, file, metadata)
    zckpt.convert(file, tmp_path / "renamed")
    assert saved(tmp_path / "renamed") == plain({"m/a": tied, "new": tied * 3})
    assert "added to or removed" in caplog.text


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"a": entry(0, 5)}, "header describes"),
        ({"a": entry(0, 3)}, "header describes"),
        ({"a": entry(0, 3), "b": entry(2, 4)}, "overlap"),
        ({"a": entry(0, 4, [2**40, 2**40])}, "but has 4 bytes"),
        ({"a": entry(0, 4), "b": entry(4, 4, [0, 2**50, 2**50])}, "over the limit"),
        ({"a": entry(0, 4, [-2, -2])}, ">= 0"),
        ({"a": entry(0, 4), "__metadata__": {"n": 1}}, "Expected `str`"),
        (f'{{"a": {json.dumps(entry(0, 4))}, "a": {json.dumps(entry(0, 4))}}}', "twice"),
        ('{"a":' + "[" * 100_000, "RecursionError"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_malformed_header_is_refused(tmp_path, header, words):
    write_raw(tmp_path / "in.safetensors", header, bytes(4))
    with pytest.raises(zckpt.CorruptCheckpointError, match=words):
        zckpt.convert(tmp_path / "in.safetensors", tmp_path / "out")


def test_an_unknown_dtype_matters_only_inside_the_subtree(tmp_path):
    write_raw(tmp_path / "in.safetensors", {"q.w": entry(0, 2, [4], "F3"), "head.w": entry(2, 4)}, bytes(range(4)))
    with pytest.raises(zckpt.CheckpointError, match=r"'q\.w' has the dtype 'F3'"):
        zckpt.convert(tmp_path / "in.safetensors", tmp_path / "out")
    zckpt.convert(tmp_path / "in.safetensors", tmp_path / "out", subtree="head")
    assert saved(tmp_path / "out") == plain({"w": np.array([2, 3], "uint8")})
