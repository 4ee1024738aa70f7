"""Tensors cross between a real device and storage bit for bit, and in the order of the caller's stream."""

import warnings

import pytest
import torch

import zckpt
from tests.gpu.device import DEVICE, RANKS, assert_busy, finished, keep_busy, needs_cuda, on_devices, on_new_stream
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen
from tests.torch.tensors.devices import sharded
from tests.torch.tensors.test_tensors import VIEWS, noise
from zckpt.torch.tensors.describe import DTYPES
from zckpt.torch.tensors.devices import pinning

SAVES = {"sync": zckpt.save, "async": zckpt.async_save}


def to(device, tensor):
    """By its bytes, since a device has no kernels for some dtypes."""
    return tensor.view(torch.uint8).to(device, copy=True).view(tensor.dtype)


def bases(seed, device):
    """Contiguous tensors, each with the view of it that is saved and loaded."""
    made = {f"{name}.{kind}": (noise(DTYPES[name], seed), view) for name in DTYPES for kind, view in VIEWS.items()}
    torch.manual_seed(seed)
    made["conj"] = torch.randn(64, 64, dtype=torch.complex64), torch.conj
    made["neg"] = torch.randn(64, 64, dtype=torch.complex64), lambda base: base.conj().imag
    made["rows"] = torch.randn(3301, 1001), lambda base: base
    made["columns"] = torch.randn(3301, 1001), lambda base: base.T
    return {name: (to(device, base), view) for name, (base, view) in made.items()}


def views(made):
    return {name: view(base) for name, (base, view) in made.items()}


def test_any_view_of_any_dtype_goes_both_ways_bit_for_bit(tmp_path):
    def run(rank):
        expected = frozen(views(bases(0, "cpu")))
        for (name, save), device in zip(SAVES.items(), (DEVICE, "cpu"), strict=True):
            finished(save(tmp_path / name, views(bases(0, DEVICE)), packed=True))
            zckpt.load(tmp_path / name, views(loaded := bases(1, device)))
            found = frozen({key: view(to("cpu", base)) for key, (base, view) in loaded.items()})
            assert not [key for key in expected[1] if found[1][key] != expected[1][key]], name

    on_devices(1, run, group=False)


def test_saves_and_loads_follow_the_kernels_that_are_still_queued(tmp_path):
    def check(path, save, weight, before):
        weight.zero_()
        keep_busy()
        weight += 5
        assert_busy()
        result = save(path, {"w": weight})
        with on_new_stream():  # which would overtake any copy that is still queued
            weight.fill_(-1)
        finished(result)
        torch.get_device_module(DEVICE).synchronize()

        keep_busy()
        before.copy_(weight)
        assert_busy()
        zckpt.load(path, {"w": weight})
        with on_new_stream():
            assert bool((weight == 5).all())
        assert bool((before == -1).all())

    def run(rank):
        with on_new_stream():
            weight, before = torch.ones(2, 5 << 20, device=DEVICE)
            # The first use of a kernel, or of pinned memory, may wait for the whole device.
            before.copy_(weight.zero_().add_(1))
            for round_ in range(2):
                for name, save in SAVES.items():
                    check(tmp_path / f"{name}{round_}", save, weight, before)

    on_devices(1, run, group=False)


def test_a_save_waits_for_a_queued_copy_to_the_host(tmp_path):
    def run(rank):
        source = torch.full((1 << 20,), 7.0, device=DEVICE)
        offloaded = torch.zeros(1 << 20, pin_memory=source.is_cuda)
        keep_busy()
        offloaded.copy_(source, non_blocking=True)
        assert_busy()
        zckpt.save(tmp_path / "c", {"w": offloaded})

    on_devices(1, run, group=False)
    assert (zckpt.open(tmp_path / "c")["w"][...] == 7).all()


@pytest.mark.parametrize("slabs", [100, 2], ids=["pinned", "refused"])
def test_a_snapshot_spans_slabs_whether_or_not_the_driver_pins_them(tmp_path, slabs):
    def run(rank):
        pinning.SLAB_BYTES = 1 << 20
        state = {name: torch.randn(700_001, device=DEVICE) for name in "ab"}
        is_cuda = state["a"].is_cuda
        if is_cuda:
            refuse_after(slabs)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            zckpt.async_save(tmp_path / "c", state).result()
        assert sum("could not pin" in str(one.message) for one in caught) == (is_cuda and slabs == 2)
        loaded = {name: torch.ones_like(tensor) for name, tensor in state.items()}  # a kernel, which must not fail
        with warnings.catch_warnings(action="ignore"):
            zckpt.load(tmp_path / "c", loaded)
        assert frozen(loaded) == frozen(state)

    on_devices(1, run, group=False)


def refuse_after(slabs):
    """Have the real driver fail, and keep its error: each later call registers the first range again."""
    runtime = torch.cuda.cudart()
    register, calls = runtime.cudaHostRegister, []

    def failing(address, size, flags):
        calls.append((address, size, flags))
        return register(*calls[0]) if len(calls) > slabs else register(address, size, flags)

    runtime.cudaHostRegister = failing


def test_two_ranks_exchange_slivers_and_blocks_without_a_collective_of_the_job(tmp_path):
    """So they may share one GPU, which NCCL would refuse at its first use."""

    def run(rank):
        for packed in (False, True):
            sharded.save_twice_and_reshard(tmp_path / f"{packed}", rank, lambda one: one.to(DEVICE), {"packed": packed})

    on_devices(2, run)


@needs_cuda
def test_a_rank_on_the_second_gpu_leaves_the_first_alone_and_needs_little_of_its_own(tmp_path):
    def run(rank):
        torch.cuda.set_device(RANKS - 1)
        state = {name: torch.randn(4096, 4096, device="cuda").T for name in "abcd"}
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        for name, save in SAVES.items():
            finished(save(tmp_path / name, state))
            zckpt.load(tmp_path / name, state)
        assert torch.cuda.max_memory_allocated() - before <= 64 << 20
        assert RANKS == 1 or not torch._C._cuda_hasPrimaryContext(0)

    on_ranks(1, run, backend=None)
