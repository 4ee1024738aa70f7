"""A job that is killed, comes back by itself, and later continues on another number of ranks.

    export GLOO_SOCKET_IFNAME=lo
    RUN="torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --max-restarts 3"
    $RUN --nproc-per-node 2 examples/elastic.py runs/elastic --steps 20 --kill-at 13
    $RUN --nproc-per-node 3 examples/elastic.py runs/elastic --steps 30

The last rank sends itself a SIGKILL at step 13. torchrun starts all ranks again, and they go on from step 10.
"""

import argparse
import logging
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zckpt

BATCH, WIDTH = 24, 32


def join_the_job(restarts: int) -> None:
    # torchrun keeps its store across restarts, where gloo may find the addresses of the dead ranks.
    # zckpt's own connections need no such care.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(f"life-{restarts}", store), rank=rank, world_size=size)


def batch_for(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of a batch that depends on the step alone, and so is the same on any number of ranks."""
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    mine = inputs.chunk(dist.get_world_size())[dist.get_rank()]
    return mine, mine.flip(1).sin()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--kill-at", type=int, help="the step at which a rank dies, in the job's first life")
    options = parser.parse_args()

    join_the_job(restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    rank, size = dist.get_rank(), dist.get_world_size()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("zckpt").setLevel(logging.INFO)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, WIDTH))
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    model.set_force_sum_reduction_for_comms(True)  # gloo cannot average in torch 2.8
    optim = torch.optim.AdamW(model.parameters(), lr=1e-2)
    state = {"model": model, "optim": optim}

    with zckpt.CheckpointManager(options.directory, keep=3, every_steps=5, save_on_sigterm=True) as run:
        done = run.restore(state, reshard=True) or 0
        if rank == 0:
            print(f"starting after step {done} on {size} ranks", flush=True)
        for step in range(done + 1, options.steps + 1):
            if step == options.kill_at and restarts == 0:
                run.wait()  # only so that the example always resumes from the same step
                if rank == size - 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            inputs, targets = batch_for(step)
            nn.functional.mse_loss(model(inputs), targets).backward()
            optim.step()
            optim.zero_grad()
            run.save(step, state, force=step == options.steps)
            if run.should_stop:
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
