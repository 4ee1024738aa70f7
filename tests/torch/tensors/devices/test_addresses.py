"""Devices whose tensors have no addresses, or ones that mean something else."""

from types import SimpleNamespace

import pytest
import torch

import zckpt
from tests.support.ranks import on_ranks
from zckpt.torch.tensors.devices.addresses import address_of, has_own_memory


def test_lazy_tensors_as_xla_has_are_refused_by_name_and_device(tmp_path):
    zckpt.save(tmp_path / "c", {"w": torch.ones(2), "model": torch.nn.Linear(2, 2)})

    def run(rank):
        from torch._lazy import ts_backend

        ts_backend.init()
        for call, path in ((zckpt.save, tmp_path / "new"), (zckpt.load, tmp_path / "c")):
            with pytest.raises(TypeError, match=r"'w' is a tensor on the device 'lazy'.*copy on the CPU"):
                call(path, {"w": torch.zeros(2, device="lazy")})
            with pytest.raises(TypeError, match=r"'model.weight' is a tensor on the device 'lazy'"):
                call(path, {"model": torch.nn.Linear(2, 2).to("lazy")})

    on_ranks(1, run, backend=None)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("kind", ["mps"])
def test_only_the_accelerator_and_torchs_own_devices_are_taken(gpu):
    kinds = ["cpu", "cuda", "xpu", "mps", "xla", "lazy", "meta", "hpu"]
    assert [kind for kind in kinds if has_own_memory(torch.device(kind))] == ["cpu", "cuda", "xpu", "mps"]


def test_tensors_whose_handles_lie_side_by_side_are_not_taken_for_one():
    def on_mps(handle, offset):
        return SimpleNamespace(
            is_cpu=False,
            device=torch.device("mps", 0),
            data_ptr=lambda: handle + 4 * offset,
            untyped_storage=lambda: SimpleNamespace(data_ptr=lambda: handle),
            storage_offset=lambda: offset,
            element_size=lambda: 4,
        )

    view, base, neighbour = on_mps(1024, 64), on_mps(1024, 0), on_mps(1280, 0)
    assert view.data_ptr() == neighbour.data_ptr()
    assert address_of(view)[0] != address_of(neighbour)[0]
    assert address_of(view) == (address_of(base)[0], 256)
