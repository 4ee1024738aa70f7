import contextlib

import numpy as np
import pytest

import zckpt
from tests.convert.samples import hide_last_member, plain, random_array, saved, training_state
from zckpt.convert.files.inputs import InputFile
from zckpt.convert.formats import npz
from zckpt.convert.request import ReadOptions
from zckpt.convert.state import contents
from zckpt.format.dtypes import EXTENDED, carrier, numpy_dtype


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_order_of_axes_and_bytes_is_read(tmp_path, monkeypatch, save):
    monkeypatch.setattr(contents, "_SLAB_ELEMENTS", 9)
    arrays = {
        "plain": random_array("float32", (50, 70)),
        "fortran": np.asfortranarray(random_array("int16", (3, 4, 5))),
        "big": np.arange(12).reshape(3, 4).astype(">i4"),
        "both": np.asfortranarray((np.arange(12).reshape(3, 4) * (1 + 2j)).astype(">c16")),
        "scalar": np.array(2.5, ">f8"),
    }
    save(tmp_path / "in.npz", **arrays, words=np.array(["a", "bc"]))
    expected = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in arrays.items()}
    zckpt.convert(tmp_path / "in.npz", tmp_path / "ckpt")
    assert saved(tmp_path / "ckpt") == plain(expected | {"words": ["a", "bc"]})
    zckpt.convert(tmp_path / "in.npz", tmp_path / "out.npz")
    assert plain(dict(np.load(tmp_path / "out.npz"))) == plain(expected)


def test_numpy_reads_an_export_and_sees_only_its_tensors(tmp_path):
    zckpt.save(tmp_path / "ckpt", state := training_state())
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.npz")
    loaded = dict(np.load(tmp_path / "out.npz"))
    assert list(loaded) == list(zckpt.open(tmp_path / "ckpt"))
    assert plain(loaded["model/head"]) == plain(state["model"]["head"])


def test_plain_values_too_long_for_a_comment_come_back(tmp_path):
    zckpt.save(tmp_path / "ckpt", state := {"w": np.ones(2), "log": "x" * 70_000})
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.npz")
    zckpt.convert(tmp_path / "out.npz", tmp_path / "back")
    assert saved(tmp_path / "back") == plain(state)


@pytest.mark.parametrize("dtype", EXTENDED)
def test_every_value_of_a_type_that_numpy_lacks_is_kept_as_float32(tmp_path, caplog, dtype):
    every = np.arange(256 ** EXTENDED[dtype]).astype(carrier(dtype)).view(numpy_dtype(dtype))
    zckpt.save(tmp_path / "ckpt", {"w": every})
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.npz")
    zckpt.convert(tmp_path / "out.npz", tmp_path / "back")
    back = zckpt.open(tmp_path / "back")["w"][...]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["w"], every.astype("float32"), strict=True)
        is_number = ~np.isnan(every)
        assert plain(back[is_number]) == plain(every[is_number])
        assert np.isnan(back[~is_number]).all()
    assert f"npz has no {dtype}" in caplog.text


def test_a_void_array_is_refused(tmp_path):
    np.savez(tmp_path / "in.npz", w=random_array("bfloat16", (2,)))
    with pytest.raises(zckpt.CheckpointError, match="save it as float32"):
        zckpt.convert(tmp_path / "in.npz", tmp_path / "out")


def test_an_object_array_needs_trust(tmp_path):
    np.savez(tmp_path / "in.npz", config={"lr": 0.1})
    with pytest.raises(zckpt.CheckpointError, match="trust_pickle"):
        zckpt.convert(tmp_path / "in.npz", tmp_path / "out")
    zckpt.convert(tmp_path / "in.npz", tmp_path / "out", trust_pickle=True)
    assert zckpt.open(tmp_path / "out").state == {"config": {"lr": 0.1}}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_directory_that_hides_a_member_is_refused(tmp_path, save):
    save(tmp_path / "in.npz", a=np.ones(2), b=np.ones(3))
    hide_last_member(tmp_path / "in.npz")
    assert list(np.load(tmp_path / "in.npz")) == ["a"], "numpy itself does not notice"
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"does not list the member 'b\.npy'"):
        zckpt.convert(tmp_path / "in.npz", tmp_path / "out")


def test_no_damage_to_the_directory_changes_the_state_silently(tmp_path, caplog):
    zckpt.save(tmp_path / "ckpt", state := {"a": np.ones(2), "n": {"b": np.arange(3)}})
    zckpt.convert(tmp_path / "ckpt", file := tmp_path / "in.npz")
    data, options = file.read_bytes(), ReadOptions(trust_pickle=False, spool_near=None)
    for at in range(data.index(b"PK\x01\x02"), data.index(b"zckpt:") + len("zckpt:")):
        for byte in (0, data[at] ^ 0x40):
            file.write_bytes(data[:at] + bytes([byte]) + data[at + 1 :])
            caplog.clear()
            with contextlib.suppress(zckpt.CheckpointError):
                found = npz.read(InputFile(str(file)), options).state
                assert caplog.messages or (list(found), list(found["n"])) == (list(state), ["b"]), (at, byte)
