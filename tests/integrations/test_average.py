"""`zckpt average` on real training runs. The right answers are means of what the frameworks themselves report."""

import pytest
import torch
from torch import nn

import zckpt
from tests.integrations import deepspeed_jobs as jobs
from tests.integrations.test_torchao import BATCH, dequantized, quantized, train, without_compiling
from tests.support.ranks import on_ranks
from zckpt.cli.process import run


def average(*words):
    return run(["average", *map(str, words)])


def mean_of(tensors):
    return torch.stack([one.double() for one in tensors]).mean(0).to(tensors[0].dtype)


@pytest.fixture(autouse=True)
def _eager(monkeypatch):
    monkeypatch.setattr(torch, "compile", without_compiling)


def save_two_steps(folder, state):
    """Gives the model's weight and bias at each."""
    history = []
    for step in range(2):
        zckpt.save(folder / str(step), train(state, [step], BATCH))
        history.append([dequantized(param) for param in state["model"].parameters()])
    return history


@pytest.mark.parametrize("kind", ["int8", "float8", "nf4", "float8 training"])
def test_torchaos_frozen_weights_are_kept_and_its_float_weights_are_averaged(kind, tmp_path):
    history = save_two_steps(tmp_path, quantized(kind, 0))
    assert average(tmp_path / "mean", tmp_path / "0", tmp_path / "1") == 0
    zckpt.load(tmp_path / "mean", state := quantized(kind, 1))
    assert not torch.equal(history[0][1], history[1][1])
    for param, terms in zip(state["model"].parameters(), zip(*history, strict=True), strict=True):
        assert torch.equal(dequantized(param), mean_of(terms))


def test_torchaos_trained_codes_are_refused_or_come_from_the_last_step_with_their_scales(tmp_path, capsys):
    history = save_two_steps(tmp_path, quantized("int8 training", 0))
    paths = tmp_path / "mean", tmp_path / "0", tmp_path / "1"
    assert average(*paths) == 1
    assert "--from-last 'model/0.weight'" in " ".join(capsys.readouterr().err.split())
    assert average(*paths, "--from-last", "model/0.weight") == 0
    zckpt.load(tmp_path / "mean", state := quantized("int8 training", 1))
    assert torch.equal(dequantized(state["model"][0].weight), history[1][0])


def test_deepspeed_engines_of_other_stages_and_rank_counts_average_into_one_that_trains_on(tmp_path):
    def first_step(rank):
        jobs.start()
        engine = jobs.engine_for(3, "bfloat16")
        jobs.train(engine, 1)
        zckpt.save(tmp_path / "1", {"engine": engine})
        torch.save(jobs.state_of(engine), tmp_path / f"{rank}.pt")

    def second_step_and_average(rank):
        jobs.start()
        engine, resumed = (jobs.engine_for(2, "bfloat16", seed=seed) for seed in (1, 2))
        zckpt.load(tmp_path / "1", {"engine": engine}, reshard=True)
        jobs.train(engine, 1)
        zckpt.save(tmp_path / "2", {"engine": engine})
        assert average(tmp_path / "mean", tmp_path / "1", tmp_path / "2") == 0
        zckpt.load(tmp_path / "mean", {"engine": resumed})
        first, last = torch.load(tmp_path / "0.pt"), jobs.state_of(engine)
        means = {name: mean_of([first[name], last[name]]) for name in last if not name.endswith(jobs.MOMENTS)}
        jobs.assert_same(jobs.state_of(resumed), last | means)
        assert resumed.global_steps == 2
        jobs.train(resumed, 1)

    on_ranks(2, first_step)
    on_ranks(1, second_step_and_average)


def test_a_data_parallel_run_that_changed_its_size_averages_with_its_ties_and_buffers(tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        model.register_buffer("own", torch.zeros(2))
        return model

    def train_steps(rank, steps):
        model = build()
        parallel = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        state = {"model": parallel, "optim": torch.optim.Adam(model.parameters())}
        for step in steps:
            torch.manual_seed(10 * step + rank)
            state["model"](torch.randn(8, 4)).square().sum().backward()
            state["optim"].step()
            model.own.normal_()
            zckpt.save(tmp_path / str(step), state)
            torch.save(model.state_dict(), tmp_path / f"{step}-{rank}.pt")

    def expected(steps, rank):
        held = [torch.load(tmp_path / f"{step}-{rank}.pt") for step in steps]
        means = {name: mean_of([one[name] for one in held]) for name in held[0]}
        return means | {"1.num_batches_tracked": held[-1]["1.num_batches_tracked"]}

    def check(rank):
        """A save keeps only the lowest rank's running statistics, but every rank's `own`."""
        same = expected([1, 2], 0) | {"own": expected([1, 2], rank)["own"]}
        for name, wanted in {"same": same, "mixed": expected([0, 1, 2], 0)}.items():
            zckpt.load(tmp_path / name, {"model": (model := build())})
            torch.testing.assert_close(dict(model.state_dict()), wanted, rtol=0, atol=0)

    on_ranks(3, lambda rank: train_steps(rank, [0]))
    on_ranks(2, lambda rank: train_steps(rank, [1, 2]))
    assert not torch.equal(*(expected([1, 2], rank)["own"] for rank in range(2)))
    assert average(tmp_path / "same", tmp_path / "1", tmp_path / "2") == 0
    assert average(tmp_path / "mixed", tmp_path / "0", tmp_path / "1", tmp_path / "2") == 0
    on_ranks(2, check)
    for name in ("same", "mixed"):
        assert run(["verify", "--strict", str(tmp_path / name)]) == 0
