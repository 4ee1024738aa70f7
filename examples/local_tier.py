"""A job that saves every step on its nodes' own disks, loses a node, and goes on without it.

On a cluster, give --disks one folder, such as /nvme/run. On one machine, several folders stand for the nodes:

    export GLOO_SOCKET_IFNAME=lo
    RUN="torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    $RUN --nproc-per-node 4 examples/local_tier.py runs/shared --disks runs/a runs/b runs/c runs/d --kill-after 13
    rm -r runs/b
    $RUN --nproc-per-node 3 examples/local_tier.py runs/shared --disks runs/a runs/c runs/d

Shared storage has only step 10 by then. The second job goes on from step 13, and reads nothing from there.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zckpt

BATCH, WIDTH = 24, 32


def batch_for(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of a batch that depends on the step alone, and so is the same on any number of ranks."""
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    mine = inputs.chunk(dist.get_world_size())[dist.get_rank()]
    return mine, mine.flip(1).sin()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", help="on shared storage, if there is any")
    parser.add_argument("--disks", nargs="+", required=True, help="local folders, which the ranks take in turn")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--kill-after", type=int, help="the step after which a rank dies")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    local = options.disks[rank % len(options.disks)]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, WIDTH))
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    model.set_force_sum_reduction_for_comms(True)  # gloo cannot average in torch 2.8
    optim = torch.optim.AdamW(model.parameters(), lr=1e-2)
    state = {"model": model, "optim": optim}

    with zckpt.CheckpointManager(options.directory, keep=2, local=local, durable_every=10) as run:
        done = run.restore(state, reshard=True) or 0
        if rank == 0 and run.report:
            print(f"starting after step {done} on {size} ranks; rank 0 read {run.report.tiers}", flush=True)
        for step in range(done + 1, options.steps + 1):
            inputs, targets = batch_for(step)
            nn.functional.mse_loss(model(inputs), targets).backward()
            optim.step()
            optim.zero_grad()
            run.save(step, state)
            if step == options.kill_after:
                run.wait()  # only so that the example always resumes from the same step
                if rank == size - 1:
                    os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
