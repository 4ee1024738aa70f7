"""A ZeRO optimizer whose moments are slices of one flat buffer, saved on 4 ranks and resumed on 8. Runs on the CPU.

torchrun --standalone --nproc-per-node 4 examples/flat_zero.py save
torchrun --standalone --nproc-per-node 8 examples/flat_zero.py resume
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import zckpt

STEPS = 5


class FlatAdam:
    """Adam over all parameters laid end to end. Each rank keeps the moments of an equal slice, the last one padded."""

    def __init__(self, model):
        self.params = dict(model.named_parameters())
        self.total = sum(param.numel() for param in self.params.values())
        self.length = -(-self.total // dist.get_world_size())
        self.start = dist.get_rank() * self.length
        self.exp_avg, self.exp_avg_sq = torch.zeros(self.length), torch.zeros(self.length)

    def own_slice(self, tensors):
        padding = self.length * dist.get_world_size() - self.total
        return nn.functional.pad(parameters_to_vector(tensors), (0, padding))[self.start : self.start + self.length]

    @torch.no_grad()
    def step(self, count, lr=1e-2):
        for param in self.params.values():
            dist.all_reduce(param.grad)
        grad = self.own_slice(param.grad for param in self.params.values()) / dist.get_world_size()
        self.exp_avg.lerp_(grad, 0.1)
        self.exp_avg_sq.lerp_(grad**2, 0.001)
        change = self.exp_avg / (1 - 0.9**count) / ((self.exp_avg_sq / (1 - 0.999**count)).sqrt() + 1e-8)
        slices = [torch.empty(self.length) for _ in range(dist.get_world_size())]
        dist.all_gather(slices, self.own_slice(self.params.values()) - lr * change)
        vector_to_parameters(torch.cat(slices), self.params.values())

    def shards(self, flat):
        """For each parameter, the part of `flat` that belongs to it, which may be empty. Padding is left out.

        The checkpoint then holds each moment under its parameter's name and shape, whatever the number of ranks.
        """
        shards, offset = {}, 0
        for name, param in self.params.items():
            low = max(offset, self.start)
            high = max(low, min(offset + param.numel(), self.start + self.length))
            view = flat[low - self.start : high - self.start]
            shards[name] = zckpt.FlatShard(view, shape=param.shape, start=low - offset)
            offset += param.numel()
        return shards


def new_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(13, 37), nn.Tanh(), nn.Linear(37, 3))


def backward(model, step, rank=0, ranks=1):
    inputs = torch.randn(48, 13, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    model.zero_grad()
    nn.functional.mse_loss(model(inputs), inputs[:, :3].sin()).backward()


def check(model, optim, steps):
    """Compare with stock Adam in one process, never interrupted."""
    plain = new_model(seed=0)
    adam = torch.optim.Adam(plain.parameters(), lr=1e-2)
    for step in range(1, steps + 1):
        backward(plain, step)
        adam.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        wanted = optim.own_slice(adam.state[param][key] for param in plain.parameters())
        torch.testing.assert_close(getattr(optim, key), wanted, rtol=1e-3, atol=1e-7)


def main(action, path):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if 48 % ranks:
        raise SystemExit("Run this on a number of ranks that divides the batch of 48.")
    model = new_model(seed=0 if action == "save" else 1)
    optim = FlatAdam(model)
    moments = {"exp_avg": optim.shards(optim.exp_avg), "exp_avg_sq": optim.shards(optim.exp_avg_sq)}
    state = {"model": model, "optim": moments, "step": 0}

    if action == "resume":
        zckpt.load(path, state, reshard=True)  # fills the flat buffers through the views
    for _ in range(STEPS):
        state["step"] += 1
        backward(model, state["step"], rank, ranks)
        optim.step(state["step"])
    if action == "save":
        zckpt.save(path, state, step=state["step"], overwrite=True)

    check(model, optim, state["step"])
    dist.barrier()
    if rank == 0:
        print(f"Step {state['step']} on {ranks} ranks: weights and moments match stock Adam in one process.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["save", "resume"])
    parser.add_argument("path", nargs="?", default="checkpoints/flat_zero")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    main(arguments.action, arguments.path)
    dist.destroy_process_group()
