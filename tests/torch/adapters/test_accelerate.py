"""The recipe in docs/integrations.md, on two ranks."""

import importlib.util
import os

import pytest
import torch
from torch import nn

import zckpt
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")


def new_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))


def test_prepared_objects_resume_bit_identically(tmp_path):
    def job(rank):
        # Accelerate finds the group running, and so never uses the port.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)

        def prepare(seed):
            model = new_model(seed)
            optim = torch.optim.AdamW(model.parameters(), lr=0.1)
            model, optim, sched = accelerator.prepare(model, optim, torch.optim.lr_scheduler.StepLR(optim, 4, 0.5))
            assert isinstance(model, nn.parallel.DistributedDataParallel)
            torch.manual_seed(10 * seed + rank)
            return {"model": model, "optim": optim, "sched": sched, "rng": zckpt.RngState()}

        def train(state):
            for _ in range(3):
                accelerator.backward(state["model"](torch.randn(8, 4)).square().mean())
                state["optim"].step()
                state["sched"].step()
                state["optim"].zero_grad()
            return [param.tolist() for param in state["model"].parameters()], state["sched"].get_last_lr()

        state = prepare(0)
        at_save = train(state)
        zckpt.save(tmp_path / "c", state)
        wanted = train(state)
        state = prepare(1)
        zckpt.load(tmp_path / "c", state)
        assert train(state) == wanted
        return at_save[0]

    weights = on_ranks(2, job)[0]
    bare = new_model(2)
    zckpt.load(tmp_path / "c", {"model": bare}, reshard=True)
    assert [param.tolist() for param in bare.parameters()] == weights
