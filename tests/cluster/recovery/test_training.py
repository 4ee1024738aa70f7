"""A DDP job's whole state comes back from the nodes: replicas, a new optimizer, generators and a loader's position."""

import warnings

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import zckpt
from tests.support.ranks import alone, on_ranks
from tests.torch.recovery.jobs import Cluster

WIDTH = 768


def new_model():
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Dropout(), torch.nn.Linear(WIDTH, WIDTH))


def new_state(seed):
    torch.manual_seed(seed)
    # Otherwise DDP regroups its buckets after a job's first step, and so adds the gradients in another order.
    model = DistributedDataParallel(new_model(), find_unused_parameters=True)
    data = torch.arange(60.0)[:, None].expand(-1, WIDTH) / 60
    loader = StatefulDataLoader(data, batch_size=2, sampler=DistributedSampler(data))
    return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "loader": loader, "rng": zckpt.RngState()}


def train(state, batches, steps):
    """Returns the losses, which depend on the weights, the moments, the dropout and the batches."""
    losses = []
    for _ in range(steps):
        loss = state["model"](next(batches)).square().mean()
        state["optim"].zero_grad()
        loss.backward()
        state["optim"].step()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with step 2 on three nodes, its weights, and each rank's losses in the two steps after it."""
    run = Cluster(tmp_path_factory.mktemp("trained"), has_directory=True)

    def job(rank):
        state = new_state(rank)
        batches = iter(state["loader"])
        train(state, batches, 2)
        with run.manager("abc"[rank]) as manager:
            manager.save(2, state)
        weights = {name: tensor.numpy().copy() for name, tensor in state["model"].module.state_dict().items()}
        return weights, train(state, batches, 2)

    weights, losses = zip(*on_ranks(3, job), strict=True)
    return run, weights[0], list(losses)


@pytest.mark.parametrize("share_reads", [False, True])
def test_training_goes_on_as_if_unbroken_with_a_new_node_and_moved_ranks(trained, tmp_path, share_reads):
    run = trained[0].copy_to(tmp_path)

    def job(rank):
        state = new_state(100 + rank)
        with warnings.catch_warnings(action="ignore"), run.manager("cxb"[rank]) as manager:
            assert manager.restore(state, share_reads=share_reads) == 2
            assert manager.report.tiers["directory"] == 0
            return train(state, iter(state["loader"]), 2)

    assert on_ranks(3, job) == trained[2]


def test_one_process_restores_a_meta_model_from_its_node_and_the_directory(trained, tmp_path):
    run = trained[0].copy_to(tmp_path)

    def job():
        with torch.device("meta"):
            model = new_model()
        with warnings.catch_warnings(action="ignore"), run.manager("b") as manager:
            assert manager.restore({"model": model}, reshard=True, include="model", device="cpu") == 2
        assert manager.report.tiers["local"] + manager.report.tiers["directory"] == manager.report.bytes
        return {name: tensor.numpy() for name, tensor in model.state_dict().items()}

    weights = alone(job)
    assert isinstance(weights, dict), weights
    torch.testing.assert_close(weights, trained[1], rtol=0, atol=0)
