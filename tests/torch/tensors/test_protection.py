"""torch wraps read-only memory as if it could be written. A load refuses it, where a write would kill the process."""

import sys

import numpy as np
import pytest
import torch

import zckpt
from zckpt.torch.tensors.protection import Protections

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which memory is read-only"),
    pytest.mark.filterwarnings("ignore:The given NumPy array is not writable"),
]


def mapped_zeros(path, shape, mode):
    np.save(path, np.zeros(shape, np.float32))
    return torch.from_numpy(np.load(path, mmap_mode=mode))


@pytest.mark.parametrize(("rows", "is_transposed"), [(4, False), (4, True), (1100, False)])
def test_a_read_only_mapping_is_refused_before_anything_changes(tmp_path, rows, is_transposed):
    frozen = mapped_zeros(tmp_path / "frozen.npy", (rows, 1000), "r")
    state = {"first": torch.from_numpy(np.zeros(3, np.float32)), "w": frozen.T if is_transposed else frozen}
    zckpt.save(tmp_path / "saved", {name: value + 1 for name, value in state.items()})
    with pytest.raises(TypeError, match="'w' is read-only"):
        zckpt.load(tmp_path / "saved", state)
    assert not state["first"].any()


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_read_only_mapping_can_be_saved_and_a_writable_one_filled(tmp_path, mode):
    zckpt.save(tmp_path / "saved", {"w": mapped_zeros(tmp_path / "frozen.npy", (4, 1000), "r")})
    target = mapped_zeros(tmp_path / "target.npy", (4, 1000), mode).fill_(1)
    zckpt.load(tmp_path / "saved", {"w": target})
    assert not target.any()


def test_addresses_are_writable_again_once_their_mapping_is_gone(tmp_path):
    frozen, protections = mapped_zeros(tmp_path / "frozen.npy", (4, 1000), "r"), Protections()
    addresses = frozen.data_ptr(), frozen.data_ptr() + frozen.nbytes
    assert not protections.allow_writing(addresses)
    del frozen
    assert protections.allow_writing(addresses)
