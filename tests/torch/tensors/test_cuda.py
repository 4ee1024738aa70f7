"""Tensors on a GPU. Each test runs in processes of its own, so that no other test forks after CUDA has started."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen
from tests.torch.tensors.test_tensors import VIEWS, noise
from zckpt.torch.tensors.describe import DTYPES

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")


def test_any_view_of_any_dtype_goes_between_devices_bit_for_bit(tmp_path):
    def views(seed, device):
        made = {
            f"{name}.{kind}": view(noise(dtype, seed).to(device))
            for name, dtype in DTYPES.items()
            for kind, view in VIEWS.items()
        }
        torch.manual_seed(seed)
        lazy = [torch.randn(64, 64, dtype=torch.complex64).to(device).conj() for _ in range(2)]
        return made | {"conj": lazy[0], "neg": lazy[1].imag, "large": torch.randn(3001, 1001).to(device).T}

    def run(rank):
        zckpt.save(tmp_path / "c", views(0, "cuda"))
        for device in ("cuda", "cpu"):
            zckpt.load(tmp_path / "c", state := views(1, device))
            assert frozen(state) == frozen(views(0, "cpu"))

    on_ranks(1, run, backend=None)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_save_holds_the_work_queued_before_it_and_none_after(tmp_path, is_async):
    def run(rank):
        with torch.cuda.stream(torch.cuda.Stream()):
            weight = torch.zeros(1 << 24, device="cuda")
            for _ in range(500):
                weight += 1
            result = (zckpt.async_save if is_async else zckpt.save)(tmp_path / "c", {"w": weight})
            weight.fill_(-1)
            if is_async:
                result.result()
            zckpt.load(tmp_path / "c", {"w": weight})
            assert bool((weight == 500).all())

    on_ranks(1, run, backend=None)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["foreach", "fused"])
def test_fsdp2_on_nccl_resumes_with_its_dropout(tmp_path, options):
    size = min(2, torch.cuda.device_count())  # from two on, zckpt needs its gloo group beside NCCL's

    def run(rank):
        torch.cuda.set_device(rank)
        mesh = init_device_mesh("cuda", (size,))

        def build(seed):
            torch.manual_seed(seed)
            model = fully_shard(nn.Sequential(nn.Linear(8, 5), nn.Dropout(), nn.Linear(5, 1)).cuda(), mesh=mesh)
            return {"model": model, "optim": torch.optim.AdamW(model.parameters(), **options), "rng": zckpt.RngState()}

        def step(state):
            state["optim"].zero_grad()
            state["model"](torch.rand(4, 8, device="cuda")).sum().backward()
            state["optim"].step()
            return frozen([state["model"], state["optim"]])

        step(state := build(0))
        zckpt.save(tmp_path / "c", state)
        later = [step(state), step(state)]
        zckpt.load(tmp_path / "c", state := build(1))
        assert [step(state), step(state)] == later

    on_ranks(size, run, backend="nccl")
