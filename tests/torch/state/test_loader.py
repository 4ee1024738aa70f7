"""A resumed StatefulDataLoader gives the same batches, and leaves dropout the same random numbers."""

import gc
import multiprocessing

import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import zckpt
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = list(range(12))
KINDS = {
    "shuffled": lambda seed: {"shuffle": True},
    "own generator": lambda seed: {"shuffle": True, "generator": torch.Generator().manual_seed(seed)},
    "distributed": lambda seed: {"sampler": DistributedSampler(DATA, 2, 1)},
    "stateful distributed": lambda seed: {"sampler": StatefulDistributedSampler(DATA, 2, 1)},
}
WORKERS = {"inline": {}, "workers": {"num_workers": 2}, "persistent": {"num_workers": 1, "persistent_workers": True}}


def build(kind, workers, seed):
    torch.manual_seed(seed)
    loader = StatefulDataLoader(
        DATA, batch_size=2 if "distributed" in kind else 4, **KINDS[kind](seed), **WORKERS[workers]
    )
    return {"rng": zckpt.RngState(), "loader": loader, "epoch": 0}


def events(state):
    """The usual loop, pausing wherever a script might save."""
    yield "start"
    while state["epoch"] < 3:
        if hasattr(sampler := state["loader"].sampler, "set_epoch"):
            sampler.set_epoch(state["epoch"])
        for batch in state["loader"]:
            yield batch.tolist(), torch.rand(()).item()
        state["epoch"] += 1
        yield "end of epoch"


def check_every_pause(folder, kind, workers, pauses):
    undisturbed = list(events(build(kind, workers, 0)))
    state, seen = build(kind, workers, 0), []
    for at, event in enumerate(events(state)):
        seen.append(event)
        if at in pauses:
            zckpt.save(folder / str(at), state)
    assert seen == undisturbed
    for at in pauses:
        state = build(kind, workers, 1)
        zckpt.load(folder / str(pauses[-1]), state)  # a load that no iterator used leaves no trace
        zckpt.load(folder / str(at), state)
        zckpt.save(folder / "again", state, overwrite=True)
        zckpt.load(folder / "again", state := build(kind, workers, 2))
        assert list(events(state))[1:] == seen[at + 1 :], f"after event {at}"


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_is_exact_before_within_and_after_an_epoch(tmp_path, kind):
    check_every_pause(tmp_path, kind, "inline", [0, 1, 3, 4, 6])


@pytest.mark.parametrize(("kind", "workers"), [("own generator", "workers"), ("stateful distributed", "persistent")])
def test_a_resume_is_exact_with_workers(tmp_path, kind, workers):
    def job(rank):
        gc.disable()  # a loader that the collector finds waits 5 s for its persistent workers
        try:
            check_every_pause(tmp_path, kind, workers, [0, 4, 5])
        finally:
            for worker in multiprocessing.active_children():  # persistent ones would outlive the suite
                worker.kill()

    on_ranks(1, job, backend=None)


def test_a_loader_is_per_rank_and_refused_on_another_number_of_ranks(tmp_path):
    def run(rank):
        state = build("shuffled", "inline", rank)
        loop = events(state)
        next(loop), next(loop)
        zckpt.save(tmp_path / "c", state)
        later = list(loop)
        zckpt.load(tmp_path / "c", state := build("shuffled", "inline", 5))
        assert list(events(state))[1:] == later
        return later

    first, second = on_ranks(2, run)
    assert first != second
    state = build("shuffled", "inline", 5)
    with pytest.raises(zckpt.WorldSizeMismatchError, match="'loader' has one value for each of 2 ranks"):
        zckpt.load(tmp_path / "c", state, reshard=True)
    report = zckpt.load(
        tmp_path / "c", state | {"loader": zckpt.PerRank(state["loader"], on_reshard="keep")}, reshard=True
    )
    assert report.kept == ("rng", "loader")
    assert list(events(state)) == list(events(build("shuffled", "inline", 5)))
    last = zckpt.PerRank(state["loader"], on_reshard=lambda saved: saved[-1])
    zckpt.load(tmp_path / "c", {"loader": last}, reshard=True)
    assert [batch.tolist() for batch in last.value] == [batch for batch, _ in second[:2]]
