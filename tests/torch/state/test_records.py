"""Dataclasses around torch's objects, on several ranks, and in the tools."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import zckpt
from tests.engine.load.test_classes import Layer, Level, Mode, Point, record
from tests.support.ranks import on_ranks
from zckpt.cli.process import run


@dataclass(slots=True)
class Run:
    model: object
    optim: object
    sched: object
    step: int = 0


class Triple(NamedTuple):
    model: object
    optim: object
    sched: object


def build(cls, seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2)
    optim = torch.optim.AdamW(model.parameters())
    return cls(model, optim, torch.optim.lr_scheduler.StepLR(optim, 1))


def train(one):
    one.model(torch.ones(3)).square().sum().backward()
    one.optim.step()
    one.sched.step()
    one.optim.zero_grad()
    return one.model.weight.tolist()


@pytest.mark.parametrize("cls", [Run, Triple])
def test_training_inside_a_record_resumes(tmp_path, cls):
    saved, resumed = build(cls, 0), build(cls, 1)
    train(saved)
    zckpt.save(tmp_path / "c", {"run": saved})
    zckpt.load(tmp_path / "c", {"run": resumed})
    assert "run/optim/state/weight/exp_avg" in zckpt.open(tmp_path / "c")
    assert train(resumed) == train(saved)


def test_a_dataclass_is_put_back_when_a_module_refuses(tmp_path):
    zckpt.save(tmp_path / "c", {"run": Run(None, None, {"a": torch.ones(1), "b": 1}, 5), "model": build(Run, 0).model})
    own, model = Run(None, None, {"a": torch.zeros(1), "b": 0}), build(Run, 1).model
    model.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(zckpt.StateMismatchError, match="ZeroDivisionError"):
        zckpt.load(tmp_path / "c", {"run": own, "model": model})
    assert own == Run(None, None, {"a": torch.zeros(1), "b": 0})


def on_each_rank(rank, path):
    with pytest.raises(zckpt.ReplicaMismatchError, match="'layer/width' differs"):
        zckpt.save(path, {"layer": Layer(rank)})

    def state(value):
        shard = zckpt.Shard(torch.full((1,), value + rank), shape=(2,), offset=(rank,))
        return {"run": Run({f"stage{rank}": torch.tensor(value)}, shard, None, zckpt.PerRank(Layer(value * rank)))}

    zckpt.save(path, state(7))
    zckpt.load(path, loaded := state(0))
    return loaded["run"].model[f"stage{rank}"].item(), loaded["run"].optim.local.item(), loaded["run"].step.value


def test_replicas_are_compared_and_stages_are_merged_by_field(tmp_path):
    assert on_ranks(2, on_each_rank, tmp_path / "c") == [(7, 7, Layer(0)), (7, 8, Layer(7))]


def test_info_and_convert_show_them_plainly(tmp_path, capsys):
    state = {"layer": Layer(3), "by": {Level.LOW: Point(1)}, "run": Run(torch.ones(1), None, None, 4)}
    zckpt.save(tmp_path / "c", state, metadata={"mode": Mode.TRAIN})
    assert run(["info", str(tmp_path / "c")]) == 0
    shown = capsys.readouterr().out
    for text in ("Layer(width=3, mode=Mode.TEST)", "{Level.LOW: Point(x=1,", "mode=Mode.TRAIN", "run/step"):
        assert text in shown
    zckpt.convert(tmp_path / "c", tmp_path / "c.pt")
    plain = torch.load(tmp_path / "c.pt")
    assert (plain["layer"], plain["by"]) == ({"width": 3, "mode": "TEST"}, {1: (1, "TEST")})
    zckpt.convert(tmp_path / "c", tmp_path / "c.safetensors")
    zckpt.load(tmp_path / "c.safetensors", loaded := {"layer": Layer(0)})
    assert loaded == {"layer": Layer(3)}


def test_a_trusted_pickle_loads_into_the_classes_of_the_state(tmp_path):
    torch.save({"layer": Layer(3, Mode.TEST)}, tmp_path / "c.pt")
    zckpt.load(tmp_path / "c.pt", state := {"layer": Layer(0, Mode.TRAIN)}, trust_pickle=True)
    assert state == {"layer": Layer(3, Mode.TEST)}


def test_rename_reaches_the_fields(tmp_path):
    zckpt.save(tmp_path / "c", {"options": record("z", "a")})
    zckpt.load(tmp_path / "c", state := {"options": record("b", "z")}, rename={"a": "b"})
    assert vars(state["options"]) == {"b": 1, "z": 0}
