"""Host memory is pinned in slabs, only for device tensors, and a refusal costs nothing but speed."""

import os

import pytest
import torch

import zckpt
from tests.torch.exact import frozen
from tests.torch.tensors.devices.test_queues import saved
from zckpt.engine.save import background
from zckpt.torch.tensors.devices import pinning

SLAB = 64 << 10


@pytest.fixture
def state(gpu, monkeypatch):
    """Tensors that lie across the boundaries of slabs: 6.1 slabs on the device, and 16 on the host."""
    monkeypatch.setattr(pinning, "SLAB_BYTES", SLAB)
    torch.manual_seed(0)
    return {
        "first": gpu.put(torch.randn(25_008)),
        "host": torch.randn(SLAB * 4),
        "strided": gpu.put(torch.randn(100, 250, dtype=torch.float64).T),
        "last": gpu.put(torch.randn(25_008)),
    }


def device_bytes(state):
    return sum(tensor.nbytes for name, tensor in state.items() if name != "host")


def test_a_snapshot_pins_slabs_once_for_device_tensors_alone_and_no_copy_spans_two(tmp_path, gpu, state):
    for name in ("first", "second"):
        zckpt.async_save(tmp_path / name, state).result()
        assert list(gpu.runtime.ranges.values()) == [SLAB] * 6 + [device_bytes(state) - 6 * SLAB]
        assert frozen(saved(tmp_path / name)) == frozen(state)
    assert gpu.crossed == {True: 2 * device_bytes(state), False: 0}
    background.release_memory()
    assert not gpu.runtime.ranges


@pytest.mark.parametrize("slabs", [0, 2])
def test_a_refusal_gives_one_warning_and_no_error_in_the_next_kernel(tmp_path, gpu, state, slabs):
    gpu.runtime.limit = slabs * SLAB
    expected = frozen(state)
    with pytest.warns(RuntimeWarning, match=r"could not pin .* \(out of memory\).* pageable") as caught:  # noqa: PT031
        zckpt.async_save(tmp_path / "async", state).result()
        gpu.launch(lambda: None)
        assert (gpu.runtime.refusals, gpu.crossed[True]) == (1, slabs * SLAB)
        zckpt.save(tmp_path / "sync", state)
        for name in ("async", "sync"):
            for tensor in state.values():
                gpu.launch(tensor.zero_ if gpu.holds(tensor) else lambda: None)
            zckpt.load(tmp_path / name, state)
            assert frozen(state) == expected
    assert len(caught) == 1


@pytest.mark.parametrize("kind", ["xpu", "mps"])
def test_other_devices_do_not_call_cuda(tmp_path, gpu, state):
    zckpt.async_save(tmp_path / "c", state).result()
    assert not gpu.runtime.ranges
    assert frozen(saved(tmp_path / "c")) == frozen(state)


def test_a_forked_child_drops_the_memory_without_calling_cuda(tmp_path, gpu, state, monkeypatch):
    zckpt.async_save(tmp_path / "c", state).result()
    background.wait_until_idle()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        background.release_memory()
    assert len(gpu.runtime.ranges) == 7
    gpu.runtime.ranges.clear()
