"""Train under FSDP2 and tensor parallelism on one mesh, and resume on another. Runs on the CPU.

torchrun --standalone --nproc-per-node 4 examples/fsdp_tp.py
"""

import logging
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zckpt


def build(shape, seed):
    """A model and its optimizer on a mesh of (data-parallel, tensor-parallel) ranks."""
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 5), nn.Tanh())
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    model.set_force_sum_reduction_for_comms(True)  # gloo cannot average in torch 2.8
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=1e-2)}, mesh["dp"]


def train(state, mesh, steps):
    for step in steps:
        inputs = torch.randn(48, 16, generator=torch.Generator().manual_seed(step))
        inputs = inputs.chunk(mesh.size())[mesh.get_local_rank()]
        nn.functional.mse_loss(state["model"](inputs), inputs[:, :5].sin()).backward()
        state["optim"].step()
        state["optim"].zero_grad()


def gathered(state):
    """Every weight and moment, whole. Only the checks need this."""
    moments = state["optim"].state
    return [
        tensor.full_tensor()
        for param in state["model"].parameters()
        for tensor in (param.detach(), moments[param]["exp_avg"], moments[param]["exp_avg_sq"])
    ]


def main(path="checkpoints/fsdp_tp"):
    ranks = dist.get_world_size()
    if ranks not in (2, 4, 6, 8):
        sys.exit("Run this on 2, 4, 6 or 8 ranks.")
    before, after = (ranks // 2, 2), (1, ranks) if ranks > 2 else (2, 1)

    first, first_mesh = build(before, seed=0)
    train(first, first_mesh, range(5))
    zckpt.save(path, first, step=5, overwrite=True)

    second, second_mesh = build(after, seed=1)
    zckpt.load(path, second)  # with another number of ranks too, this would take reshard=True
    torch.testing.assert_close(gathered(second), gathered(first), rtol=0, atol=0)

    # Another mesh adds in another order, so later steps agree closely but not bit for bit.
    train(first, first_mesh, range(5, 10))
    train(second, second_mesh, range(5, 10))
    torch.testing.assert_close(gathered(second), gathered(first))
    if dist.get_rank() == 0:
        print(f"Saved on a {before} mesh and resumed on {after}: the same bits, and the next 5 steps agree.")


if __name__ == "__main__":
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)  # it finds the checks' gathering slow
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.destroy_process_group()
