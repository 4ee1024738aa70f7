"""Training that resumes from a checkpoint takes the very steps of training that was never interrupted."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import zckpt
from tests.gpu.device import DEVICE, IS_CUDA, RANKS, assert_busy, finished, keep_busy, on_devices
from tests.torch.exact import frozen


def network():
    return nn.Sequential(nn.Linear(8, 5), nn.Dropout(), nn.Linear(5, 3))


def sharded(**options):
    return fully_shard(network().to(DEVICE), mesh=init_device_mesh(DEVICE, (RANKS,)), **options)


def offloaded():
    return sharded(offload_policy=CPUOffloadPolicy(pin_memory=IS_CUDA))


def replicated():
    return nn.parallel.DistributedDataParallel(network().to(DEVICE))


# A capturable optimizer keeps its step on the GPU. torch has none for the CPU.
SETUPS = {
    "FSDP2, foreach": (sharded, {"foreach": True}),
    "FSDP2, fused": (sharded, {"fused": True}),
    "FSDP2, fused and capturable": (sharded, {"fused": True, "capturable": IS_CUDA}),
    "FSDP2, offloaded to the CPU": (offloaded, {}),
    "DDP, capturable": (replicated, {"capturable": IS_CUDA}),
}


def step(state):
    state["optim"].zero_grad()
    state["model"](torch.rand(4, 8, device=DEVICE)).square().sum().backward()
    state["optim"].step()


def two_more_steps(state):
    step(state)
    step(state)
    return frozen([state["model"], state["optim"]])


@pytest.mark.parametrize("setup", SETUPS)
def test_a_setup_resumes_with_its_dropout(tmp_path, setup):
    def build(seed):
        make_model, options = SETUPS[setup]
        torch.manual_seed(seed)
        model = make_model()
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), **options), "rng": zckpt.RngState()}

    def run(rank):
        for save in (zckpt.save, zckpt.async_save):
            path = tmp_path / save.__name__
            step(state := build(rank))
            keep_busy()
            step(state)  # whose kernels may still be queued
            result = save(path, state, packed=True)
            expected = two_more_steps(state)
            finished(result)
            zckpt.load(path, state := build(10 + rank))
            assert two_more_steps(state) == expected, save.__name__

    on_devices(RANKS, run)


def captured(work):
    """On a GPU, a CUDA graph of the work, which goes on using the addresses that its tensors have now."""
    if not IS_CUDA:
        work()
        return work
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # which allocates the optimizer's state
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def test_a_captured_optimizer_step_goes_on_from_the_loaded_state(tmp_path):
    def run(rank):
        model = network().to(DEVICE)
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optim = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1, device=DEVICE), capturable=IS_CUDA)
        state, replay = {"model": model, "optim": optim}, captured(optim.step)

        def addresses():
            held = [optim.param_groups[0]["lr"], *(one for own in optim.state.values() for one in own.values())]
            return [tensor.data_ptr() for tensor in held]

        before = addresses()
        replay()
        keep_busy()
        replay()
        assert_busy()
        zckpt.save(tmp_path / "c", state)
        replay()
        expected = frozen(state)
        optim.param_groups[0]["lr"].fill_(0.5)
        replay()
        zckpt.load(tmp_path / "c", state)
        assert addresses() == before
        replay()
        assert frozen(state) == expected

    on_devices(1, run, group=False)


def test_rows_are_loaded_as_columns_as_replicas_and_into_a_meta_model(tmp_path):
    def run(rank):
        mesh = init_device_mesh(DEVICE, (RANKS,))
        torch.manual_seed(0)
        whole, model = torch.randn(2501, 1001).to(DEVICE), sharded()
        zckpt.save(tmp_path / "c", {"w": distribute_tensor(whole, mesh, [Shard(0)]), "model": model})
        for placement in (Shard(1), Replicate()):
            target = distribute_tensor(torch.zeros_like(whole), mesh, [placement])
            zckpt.load(tmp_path / "c", {"w": target})
            assert torch.equal(target.full_tensor(), whole)
        with torch.device("meta"):
            empty = network()
        zckpt.load(tmp_path / "c", {"model": fully_shard(empty, mesh=mesh)}, device=DEVICE)
        assert frozen(empty) == frozen(model)

    on_devices(RANKS, run)
