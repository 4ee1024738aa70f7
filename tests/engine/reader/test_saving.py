"""Lazy arrays in the state of a save."""

import tracemalloc

import numpy as np
import pytest

import zckpt
from tests.engine.samples import ENCODINGS, TENSORS, assert_same_bits, flip, save_sample


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lazy_arrays_are_saved_bit_for_bit_and_stay_tied(tmp_path, encoding):
    old = zckpt.open(save_sample(tmp_path / "old", **ENCODINGS[encoding]))
    zckpt.save(tmp_path / "new", {"kept": dict(old), "added": np.arange(2)}, packed=True)
    new = zckpt.open(tmp_path / "new").state["kept"]
    for name, expected in TENSORS.items():
        assert_same_bits(np.asarray(new[name]), expected)
    assert new["model/head.weight"].path == new["model/wte.weight"].path


def test_equal_names_in_two_checkpoints_are_not_tied(tmp_path):
    for number in range(2):
        zckpt.save(tmp_path / str(number), {"w": np.full(3, number)})
    zckpt.async_save(tmp_path / "both", {n: zckpt.open(tmp_path / n)["w"] for n in "01"}).result()
    assert [lazy[0] for lazy in zckpt.open(tmp_path / "both").values()] == [0, 1]


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_lazy_array_is_never_in_memory_whole(tmp_path, monkeypatch, compression):
    values = np.arange(16 << 20, dtype=np.int32).reshape(4096, 4096)
    zckpt.save(tmp_path / "old", {"x": values}, compression=compression)
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    tracemalloc.start()
    try:
        zckpt.save(tmp_path / "new", zckpt.open(tmp_path / "old").state)
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()
    assert np.array_equal(zckpt.open(tmp_path / "new")["x"], values)


def test_a_checkpoint_can_be_replaced_by_an_edit_of_itself(tmp_path):
    values = np.asfortranarray(np.arange(6).reshape(2, 3))
    zckpt.save(tmp_path / "c", {"old": values, "dropped": np.ones(2)})
    zckpt.save(tmp_path / "c", {"new": zckpt.open(tmp_path / "c")["old"]}, overwrite=True)
    state = zckpt.open(tmp_path / "c").state
    zckpt.load(tmp_path / "c", state)  # to a load, a lazy array is a placeholder
    assert list(state) == ["new"]
    assert np.array_equal(state["new"], values)
    assert state["new"].flags.f_contiguous


def test_per_rank_values_are_refused_with_a_remedy_that_works(tmp_path):
    zckpt.save(tmp_path / "old", {"own": zckpt.PerRank(np.arange(2))})
    state = zckpt.open(tmp_path / "old").state
    with pytest.raises(zckpt.CheckpointError, match=r"'own' .* zckpt.PerRank\(values\[0\]\)"):
        zckpt.save(tmp_path / "new", state)
    zckpt.save(tmp_path / "new", {"own": zckpt.PerRank(state["own"][0])})
    assert list(zckpt.open(tmp_path / "new").state["own"][0]) == [0, 1]


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_damage_in_the_old_checkpoint_fails_the_save(tmp_path, compression):
    zckpt.save(tmp_path / "old", {"x": np.zeros(4)}, compression=compression)
    flip(tmp_path / "old/arrays/x/c.0")
    with pytest.raises(zckpt.CorruptCheckpointError, match="needed for 'x'"):
        zckpt.save(tmp_path / "new", zckpt.open(tmp_path / "old").state)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_another_formats_checksum_is_checked_though_the_tensor_is_read_in_windows(tmp_path):
    np.savez(tmp_path / "old.npz", x=np.arange(1 << 20))
    zckpt.save(tmp_path / "good", zckpt.open(tmp_path / "old.npz").state)
    assert np.array_equal(zckpt.open(tmp_path / "good")["x"], np.arange(1 << 20))
    flip(tmp_path / "old.npz", 5 << 20)
    with pytest.raises(zckpt.CorruptCheckpointError):
        zckpt.save(tmp_path / "bad", zckpt.open(tmp_path / "old.npz").state)
