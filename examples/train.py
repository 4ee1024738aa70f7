"""Train a small GPT on Python's own documentation under FSDP2, and resume from the newest checkpoint.

torchrun --standalone --nproc-per-node 4 examples/train.py --steps 100
torchrun --standalone --nproc-per-node 3 examples/train.py --steps 200 --reshard
"""

import argparse
import os
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

import zckpt

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 32, 48
TEXT = torch.tensor(list("\n".join(topics.values()).encode()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.05)
        )

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Predicts the next byte, and returns its loss."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, text):
        logits = self.head(self.norm(self.blocks(self.embed(text[:, :-1]) + self.position)))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def batch(step):
    """The text depends on the step alone, so that a run sees the same data on any number of ranks."""
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return TEXT[starts + torch.arange(CONTEXT + 1)]


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def report(model, step, device, note=""):
    """Print the loss on one fixed batch."""
    with torch.no_grad():
        loss = model.eval()(batch(0).to(device))
    model.reshard()  # FSDP2 keeps the root's parameters gathered after a forward pass
    model.train()
    say(f"step {step:4}   loss {loss:.4f}   {note}".rstrip())


def train(args, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model, mesh = GPT(), init_device_mesh(device, (ranks,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
        module.set_force_sum_reduction_for_comms(True)  # gloo cannot average in torch 2.8
    optim = torch.optim.AdamW(model.parameters(), lr=5e-3)
    sched = torch.optim.lr_scheduler.LinearLR(optim, start_factor=0.1, total_iters=10)
    torch.manual_seed(1 + rank)  # for dropout

    state = {"model": model, "optim": optim, "sched": sched, "rng": zckpt.RngState()}
    with zckpt.CheckpointManager(args.directory, keep=3) as run:
        start = run.restore(state, reshard=args.reshard) or 0
        report(model, start, device, f"{'resumed' if start else 'started'} on {ranks} ranks")
        for step in range(start + 1, args.steps + 1):
            model(batch(step)[rank::ranks].to(device)).backward()
            optim.step()
            sched.step()
            optim.zero_grad()
            if step % args.save_every == 0 or step == args.steps:
                run.save(step, state)
                report(model, step, device, "saved")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--directory", default="checkpoints/gpt", help="where the run's checkpoints are")
    parser.add_argument("--steps", type=int, default=100, help="the step to stop at")
    parser.add_argument("--save-every", type=int, default=25)
    parser.add_argument("--reshard", action="store_true", help="resume from another number of ranks")
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    status = 0
    try:
        train(args, device)
    except zckpt.WorldSizeMismatchError as error:  # raised on every rank, so one of them can speak for all
        say(f"{type(error).__name__}: {error}")
        status = 2
    dist.barrier()
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
