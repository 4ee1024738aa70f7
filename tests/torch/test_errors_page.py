"""Each message in docs/errors.md is provoked, and reads as it is quoted. Where the remedy is code, it works."""

import argparse
import os
import re

import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import zckpt
from tests.support.pages import ROOT, matches_quote
from tests.support.ranks import on_ranks, outcomes
from zckpt.storage.local import storage as local

PAGE = (ROOT / "docs/errors.md").read_text()
QUOTES = dict(re.findall(r"^### ([^\n]*)\n\n```text\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
CASES = {}


def case(heading):
    """Register a function that takes a folder, and returns the error of that section as Python prints it."""
    return lambda function: CASES.setdefault(heading, function)


def error_of(function, *args, **options):
    with pytest.raises(zckpt.CheckpointError) as caught:
        function(*args, **options)
    return f"{caught.type.__name__}: {caught.value}"


def error_on_two_ranks(job):
    raised = outcomes(2, job)[0]
    assert issubclass(raised.kind, zckpt.CheckpointError), raised.trace
    return f"{raised.kind.__name__}: {raised.message}"


def linear(device="cpu"):
    return {"model": nn.Linear(4, 3, device=device)}


def run_at_step_5(data):
    with zckpt.CheckpointManager(data / "run") as run:
        run.save(5, linear())
    return data / "run"


def damaged(data):
    zckpt.save(data / "ckpt", linear())
    (data / "ckpt/arrays/model/weight/c.0.0").write_bytes(bytes(48))
    return data / "ckpt"


@case("The path is taken")
def taken(data):
    zckpt.save(data / "ckpt", linear())
    zckpt.save(data / "ckpt", linear(), overwrite=True)
    return error_of(zckpt.save, data / "ckpt", linear())


@case("The run has a later step")
def later_step(data):
    with zckpt.CheckpointManager(run_at_step_5(data), background=False) as run:
        return error_of(run.save, 1, linear())


@case("A value cannot be saved")
def unsupported(data):
    state = {"tokenizer": object(), **linear()}
    zckpt.save(data / "remedy", state, exclude="tokenizer")
    return error_of(zckpt.save, data / "ckpt", state)


@case("Ranks hold different values")
def different_values(data):
    def job(rank):
        zckpt.save(data / "remedy", {"loss": rank + 0.5}, replicas="lowest")
        zckpt.save(data / "ckpt", {"loss": rank + 0.5})

    return error_on_two_ranks(job)


@case("Ranks name different paths")
def different_paths(data):
    return error_on_two_ranks(lambda rank: zckpt.save(data / f"ckpt-{rank}", {"step": 1}))


@case("Only some ranks call")
def only_rank_0(data):
    def job(rank):
        if rank == 0:
            zckpt.save(data / "ckpt", {"step": 1}, timeout=0.5)

    return error_on_two_ranks(job)


@case("A rank has died")
def died(data):
    def job(rank):
        zckpt.save(data / "first", {"step": 1})
        if rank == 1:
            os._exit(9)
        zckpt.save(data / "second", {"step": 2})

    return error_on_two_ranks(job)


@case("The storage is not shared")
def not_shared(data):
    def elsewhere(call):
        return lambda path, *args, **options: call(str(path).replace(str(data), f"{data}/own-disk"), *args, **options)

    def job(rank):
        if rank == 1:
            local._VISIBILITY_SECONDS = 0.1
            for name in ("stat", "lstat", "listdir", "open", "mkdir"):
                setattr(os, name, elsewhere(getattr(os, name)))
        zckpt.save(data / "ckpt", {"step": 1})

    (data / "own-disk").mkdir()
    return error_on_two_ranks(job)


@case("The place is read-only")
def read_only(data):
    return error_of(zckpt.save, "https://127.0.0.1/ckpt", linear())


@case("The path is a run's directory")
def run_directory(data):
    assert zckpt.open(run_at_step_5(data), step="latest").step == 5
    return error_of(zckpt.load, data / "run", linear())


@case("The number of ranks has changed")
def world_size(data):
    zckpt.save(data / "one", linear())
    zckpt.reshard(data / "one", data / "ckpt", world_size=2)
    zckpt.load(data / "ckpt", linear(), reshard=True)
    return error_of(zckpt.load, data / "ckpt", linear())


@case("A per-rank value does not reshard")
def per_rank(data):
    on_ranks(2, lambda rank: zckpt.save(data / "ckpt", {"loader": StatefulDataLoader(range(8))}))
    loader = StatefulDataLoader(range(8))
    assert zckpt.load(data / "ckpt", {"loader": zckpt.PerRank(loader, on_reshard="keep")}, reshard=True).kept
    return error_of(zckpt.load, data / "ckpt", {"loader": loader}, reshard=True)


@case("The state does not match")
def mismatch(data):
    def state(first, classes, dtype):
        layers = {first: nn.Linear(4, 4, bias=False), "head": nn.Linear(4, classes, bias=False)}
        return {"model": nn.ModuleDict({**layers, "norm": nn.RMSNorm(4, dtype=dtype)})}

    zckpt.save(data / "ckpt", state("encoder", 3, torch.float32))
    changed = state("body", 5, torch.bfloat16)
    zckpt.load(data / "ckpt", changed, rename={"encoder": "body"}, exclude="model/head", cast=True)
    zckpt.load(data / "ckpt", changed, rename={"encoder": "body"}, pad="model/head", cast=True)
    return error_of(zckpt.load, data / "ckpt", changed)


@case("The model is on the meta device")
def meta(data):
    zckpt.save(data / "ckpt", linear())
    zckpt.load(data / "ckpt", linear("meta"), device="cpu")
    return error_of(zckpt.load, data / "ckpt", linear("meta"))


@case("A torch.save file needs trust")
def pickled(data):
    torch.save({"model": linear()["model"].state_dict(), "args": argparse.Namespace(lr=0.1)}, data / "last.pt")
    zckpt.load(data / "last.pt", linear())
    return error_of(zckpt.load, data / "last.pt", {"args": None, **linear()})


@case("A file is damaged")
def damage(data):
    zckpt.load(damaged(data), linear(), exclude="model/weight")
    return error_of(zckpt.load, data / "ckpt", linear())


@case("The load stopped halfway")
def partial(data):
    return error_of(zckpt.load, damaged(data), linear(), verify="fast")


def half_of_a_local_run(data):
    """One of two nodes' folders, of a run that kept no second copies."""

    def job(rank):
        with zckpt.CheckpointManager(None, local=data / f"node{rank}", local_copies=1) as run:
            run.save(5, {"w": zckpt.Shard(torch.ones(2), shape=(4,), offset=(2 * rank,))})

    on_ranks(2, job)
    return data / "node0"


@case("Too few nodes")
def few_nodes(data):
    with pytest.warns(RuntimeWarning) as given, zckpt.CheckpointManager(data / "run", local=data / "node0") as run:
        run.save(5, linear())
    return f"RuntimeWarning: {given[0].message}"


@case("A step cannot be made whole")
def not_whole(data):
    with zckpt.CheckpointManager(None, local=half_of_a_local_run(data), local_copies=1) as run:
        return error_of(run.restore, {"w": torch.zeros(4)}, reshard=True)


@case("A node's step does not load")
def one_nodes_step(data):
    return error_of(zckpt.load, half_of_a_local_run(data) / "step_00000005", {"w": torch.zeros(4)}, reshard=True)


@case("The nodes hold another run")
def another_run(data):
    with zckpt.CheckpointManager(None, local=data / "node0", local_copies=1) as run:
        run.save(5, linear())
    with zckpt.CheckpointManager(data / "run", local=data / "node0", local_copies=1) as run:
        return error_of(run.restore, linear())


def test_every_section_has_a_case():
    assert list(CASES) == re.findall(r"^### (.*)", PAGE, re.MULTILINE)


@pytest.mark.parametrize("heading", CASES)
def test_the_message_is_as_quoted(heading, tmp_path):
    folder = tmp_path.resolve()
    message = CASES[heading](folder).replace(str(folder), "/data")
    assert matches_quote(message, QUOTES[heading]), message
