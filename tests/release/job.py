"""A training job that uses only the interface of release 1.0, so that it runs on that package and on today's.

    job.py save FOLDER    trains, and saves in each of the WAYS
    job.py load FOLDER    loads each of those into a new state, and compares

The right answer is a `torch.save` file of the whole tensors, which `save` leaves in FOLDER.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import zckpt
from zckpt.torch import StorageWriter

STEP = 3
OPTIONS = {
    "plain": {},
    "packed": {"packed": True},
    "zstd": {"compression": "zstd"},
    "packed-lz4": {"packed": True, "compression": "lz4"},
}
WAYS = [*OPTIONS, "background", "dcp", f"run/step_{STEP:08}"]
NOTES = {"best": float("inf"), "seed": 2**70, "data": Path("/data"), "betas": (0.9, 0.99), "seen": {1, 2}}


def build(seed):
    """Rows that do not divide by the ranks, a tie, buffers, a chunk of several blocks, and unusual tensors."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(1001, 301), nn.BatchNorm1d(301), nn.Linear(301, 1001))
    model[2].weight = model[0].weight
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        model.set_force_sum_reduction_for_comms(True)  # gloo cannot average in torch 2.8
    optim = torch.optim.AdamW(model.parameters())
    sched = torch.optim.lr_scheduler.MultiStepLR(optim, [2])
    others = {
        "bfloat16": torch.randn(5, 3).bfloat16(),
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    }
    return {"model": model, "optim": optim, "sched": sched, "others": others, "rng": zckpt.RngState(), "notes": None}


def whole_tensors(state):
    """Every tensor of the state, under the name that a checkpoint gives it."""
    found = {f"model/{name}": tensor for name, tensor in state["model"].state_dict().items()}
    found.update({f"others/{name}": tensor for name, tensor in state["others"].items()})
    for name, param in state["model"].named_parameters():
        for key, tensor in state["optim"].state[param].items():
            found[f"optim/state/{name}/{key}"] = tensor
    for name, tensor in found.items():
        if isinstance(tensor, DTensor):
            found[name] = tensor.full_tensor()
    return found


def save(folder, rank, ranks):
    state = build(seed=0)
    for _ in range(STEP):
        state["model"](torch.randint(1001, (16,))).square().mean().backward()
        state["optim"].step()
        state["sched"].step()
        state["optim"].zero_grad()
    state.update(notes=NOTES, cursor=zckpt.PerRank(100 + rank))
    torch.manual_seed(100 + rank)

    for name, options in OPTIONS.items():
        zckpt.save(folder / name, state, step=STEP, **options)
    zckpt.async_save(folder / "background", state, step=STEP).result()
    dcp.save(state, storage_writer=StorageWriter(folder / "dcp", step=STEP))
    with zckpt.CheckpointManager(folder / "run") as run:
        run.save(STEP, state)

    expected = {"tensors": whole_tensors(state), "sched": state["sched"].state_dict(), "ranks": ranks}
    if rank == 0:
        torch.save(expected, folder / "expected.pt")


def load(folder, rank, ranks):
    expected = torch.load(folder / "expected.pt", weights_only=False)
    same_ranks = ranks == expected["ranks"]
    for way in WAYS:
        state = {**build(seed=1), "cursor": zckpt.PerRank(None, on_reshard="keep")}
        if way.startswith("run/"):
            with zckpt.CheckpointManager(folder / "run") as run:
                assert run.restore(state, reshard=not same_ranks) == STEP
        else:
            assert zckpt.load(folder / way, state, reshard=not same_ranks).step == STEP

        torch.testing.assert_close(whole_tensors(state), expected["tensors"], rtol=0, atol=0)
        assert state["sched"].state_dict() == expected["sched"]
        assert state["optim"].param_groups[0]["lr"] == expected["sched"]["_last_lr"][0]
        assert state["notes"] == NOTES
        if same_ranks:
            assert state["cursor"].value == 100 + rank
            assert torch.initial_seed() == 100 + rank
        if rank == 0:
            check_without_a_state(folder / way, expected["tensors"])
            print("loaded", way, flush=True)


def check_without_a_state(path, tensors):
    assert zckpt.verify(path).ok, path
    checkpoint = zckpt.open(path)
    for name, tensor in tensors.items():
        assert np.array_equal(checkpoint[name][...].astype("float64"), tensor.double().numpy()), (path, name)


def main(action, folder):
    assert zckpt.__file__.startswith(os.environ["PYTHONPATH"]), f"the wrong package: {zckpt.__file__}"
    run = {"save": save, "load": load}[action]
    if "RANK" not in os.environ:
        run(Path(folder), rank=0, ranks=1)
        return
    dist.init_process_group("gloo")
    run(Path(folder), dist.get_rank(), dist.get_world_size())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
