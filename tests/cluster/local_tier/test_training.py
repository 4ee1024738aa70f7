"""Real FSDP2 training on four nodes, each with a private folder. The right answer is torch's own gathered state."""

import os
import shutil
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zckpt
from tests.support.ranks import Died, on_ranks, outcomes

#: The ranks on each of the nodes.
LAYOUTS = {"one rank a node": (1, 1, 1, 1), "one or two": (2, 1, 2, 1), "two ranks a node": (2, 2, 2, 2)}
LAST, DURABLE_EVERY = 5, 3


class Training:
    def __init__(self, seed):
        torch.manual_seed(seed)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.model = nn.Sequential(nn.Linear(19, 67), nn.LayerNorm(67), nn.GELU(), nn.Linear(67, 19))
        for module in (self.model[0], self.model):
            fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optim, 0.9)
        self.state = {"model": self.model, "optim": self.optim, "schedule": self.schedule}

    def train(self, step):
        inputs = torch.randn(4, 19, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
        (self.model(inputs) - inputs.flip(1).sin()).square().mean().backward()
        self.optim.step()
        self.optim.zero_grad()
        self.schedule.step()

    def gathered(self):
        weights, optim = get_state_dict(self.model, self.optim, options=StateDictOptions(full_state_dict=True))
        tensors = weights | {f"{name}/{key}": one for name, own in optim["state"].items() for key, one in own.items()}
        found = {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
        return found | {"groups": repr(optim["param_groups"]), "schedule": self.schedule.state_dict()}


def manager(root, nodes, has_directory):
    """`nodes` has the node of each rank."""
    local = root / f"node{nodes[dist.get_rank()]}"
    if has_directory:
        return zckpt.CheckpointManager(root / "shared", local=local, durable_every=DURABLE_EVERY)
    return zckpt.CheckpointManager(None, local=local)


def train_until_killed(rank, root, nodes, has_directory):
    """Leaves the state after each step in `root/N.pt`, and as an ordinary checkpoint."""
    training, run = Training(seed=0), manager(root, nodes, has_directory)
    assert run.restore(training.state) is None
    for step in range(1, LAST + 1):
        training.train(step)
        zckpt.save(root / f"ordinary{step}", training.state)
        run.save(step, training.state)
        gathered = training.gathered()
        if rank == 0:
            torch.save(gathered, root / f"{step}.pt")
    run.wait()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(rank, root, nodes, has_directory):
    """Returns the step, the bytes by tier, and the warnings."""
    training, ordinary = Training(seed=1), Training(seed=2)
    with manager(root, nodes, has_directory) as run, warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        done = run.restore(training.state, reshard=True)
        assert training.gathered() == torch.load(root / f"{done}.pt")
        zckpt.load(root / f"ordinary{done}", ordinary.state, reshard=True)
        for step in (done + 1, done + 2):
            training.train(step)
            ordinary.train(step)
            run.save(step, training.state)
            assert training.gathered() == ordinary.gathered()
    return done, run.report.tiers, [str(one.message) for one in heard]


def killed_run(root, layout, has_directory):
    """Returns the node of each rank."""
    nodes = [node for node, ranks in enumerate(layout) for _ in range(ranks)]
    found = outcomes(len(nodes), train_until_killed, root, nodes, has_directory, timeout=400)
    assert Died(-signal.SIGKILL) in found, found[0].trace
    return nodes


def bytes_from(tier, results):
    return sum(tiers.get(tier, 0) for _, tiers, _ in results)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_training_loses_any_one_node_and_resumes_on_the_rest_without_shared_storage(tmp_path, layout):
    nodes = killed_run(tmp_path / "killed", layout, False)
    for lost in range(len(layout)):
        root = shutil.copytree(tmp_path / "killed", tmp_path / f"without{lost}")
        shutil.rmtree(root / f"node{lost}")
        rest = [node for node in reversed(nodes) if node != lost]
        results = on_ranks(len(rest), resume, root, rest, False, timeout=400)
        assert {step for step, _, _ in results} == {LAST}
        assert bytes_from("peer", results) > 0


def test_training_with_a_directory_reads_nothing_from_it_after_one_loss(tmp_path):
    nodes = killed_run(tmp_path, LAYOUTS["one or two"], True)
    shutil.rmtree(tmp_path / "node0")
    rest = [node for node in nodes if node != 0]
    results = on_ranks(len(rest), resume, tmp_path, rest, True, timeout=400)
    assert {step for step, _, _ in results} == {LAST}
    assert bytes_from("directory", results) == 0
    assert zckpt.verify(tmp_path / f"shared/step_{LAST + 2:08d}").ok  # the last step of a job that ends


def test_training_whose_nodes_are_all_gone_resumes_from_the_directory_and_says_what_was_lost(tmp_path):
    nodes = killed_run(tmp_path, LAYOUTS["one rank a node"], True)
    for node in nodes:
        shutil.rmtree(tmp_path / f"node{node}")
    results = on_ranks(3, resume, tmp_path, [4, 5, 6], True, timeout=400)
    assert {step for step, _, _ in results} == {DURABLE_EVERY}
    assert bytes_from("local", results) == bytes_from("peer", results) == 0 < bytes_from("directory", results)
    assert any(f"step {LAST}" in text.lower() for text in results[0][2])


def test_training_that_loses_too_many_nodes_does_not_start_from_scratch(tmp_path):
    killed_run(tmp_path, LAYOUTS["one rank a node"], False)
    for outcome in outcomes(2, resume, tmp_path, [0, 4], False, timeout=400):
        assert outcome.kind is zckpt.CorruptCheckpointError
