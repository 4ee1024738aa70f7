"""Optimizers of another class, the kinds of tensor in their state, and schedulers over groups that have moved."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import lr_scheduler as schedules

import zckpt
from tests.engine.load import test_matching
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen
from tests.torch.parallel import mesh_of
from tests.torch.state.test_optimizers import OPTIMIZERS, grouped, job, train

load = test_matching.load
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def matrices(make):
    return lambda params: make([param for param in params if param.ndim == 2])


ALGORITHMS = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "AdamW", "RMSprop", "Rprop", "momentum"]
if "Muon" in OPTIMIZERS:
    ALGORITHMS.append("Muon")


@pytest.mark.parametrize("saved_name", ALGORITHMS)
def test_another_algorithms_state_is_refused_unless_it_can_serve(tmp_path, saved_name):
    zckpt.save(tmp_path / "c", job(0, matrices(OPTIMIZERS[saved_name]), 1))
    for name in ALGORITHMS:
        state = job(1, matrices(OPTIMIZERS[name]))
        if (saved_name, name) == ("NAdam", "AdamW"):
            with pytest.warns(RuntimeWarning, match="AdamW, and gets the state of a .*NAdam"):
                zckpt.load(tmp_path / "c", state)
            train(state, 1)
        elif name != saved_name:
            before = frozen(state)
            with pytest.raises(zckpt.StateMismatchError, match="optim: "):
                zckpt.load(tmp_path / "c", state)
            assert frozen(state) == before


def test_a_state_without_a_class_is_refused_too(load):
    saved = job(0, optim.Adam, 1)
    with pytest.raises(zckpt.StateMismatchError, match=r"Adamax in the state.*no \['exp_inf'\]"):
        load({key: one.state_dict() for key, one in saved.items()}, job(1, optim.Adamax))


def test_parameters_that_were_numbered_by_address_go_by_position(load):
    saved, state = job(0, steps=1), job(1)
    old = saved["optim"].state_dict()
    old["state"] = {140_000 - 8 * number: value for number, value in old["state"].items()}
    old["param_groups"][0]["params"] = [140_000 - 8 * number for number in old["param_groups"][0]["params"]]
    load(saved | {"optim": old}, state)
    assert train(state, 1) == train(saved, 1)


def test_an_optimizer_that_had_no_state_must_still_have_had_the_options(load):
    with pytest.raises(zckpt.StateMismatchError, match=r"no \['momentum_decay'\]"):
        load(job(0, optim.Adam), job(1, optim.NAdam))


def test_the_same_class_is_refused_a_state_that_a_hook_has_renamed(load):
    def rename(_, state):
        state["state"] = {at: {f"my_{key}": one for key, one in own.items()} for at, own in state["state"].items()}

    saved = job(0, steps=1)
    saved["optim"].register_state_dict_post_hook(rename)
    with pytest.raises(zckpt.StateMismatchError, match=r"no \['exp_avg', 'exp_avg_sq', 'step'\]"):
        load(saved, job(1))


def test_casting_a_parameter_casts_its_moments_in_torchs_optimizers(load):
    saved, expected, state = job(0, steps=1), *(job(1, wrap=nn.Module.bfloat16) for _ in range(2))
    for key, one in saved.items():
        expected[key].load_state_dict(copy.deepcopy(one.state_dict()))
    load(saved, state, cast="model")
    assert train(state, 2) == train(expected, 2)


def test_a_tensor_that_all_parameters_share_stays_shared(load):
    saved, state = job(0, Remembering), job(1, Remembering)
    counter = torch.tensor(3)
    for param in saved["model"].parameters():
        saved["optim"].state[param] = {"count": counter}
    load(saved, state)
    assert [one.item() for one in {own["count"] for own in state["optim"].state.values()}] == [3]


def test_each_of_several_schedulers_in_one_object_is_checked(load):
    class Both(Wrapped):
        def __init__(self, *schedulers):
            self.state_dict = lambda: [one.state_dict() for one in schedulers]
            self.load_state_dict = lambda saved: [one.load_state_dict(saved[at]) for at, one in enumerate(schedulers)]

    def build(*groups):
        parts = [grouped(0, (0.1, "body"), (0.2, "head")), grouped(0, *groups)]
        return {"parts": parts, "sched": Both(*(SCHEDULERS["chain"](one["optim"]) for one in parts))}

    with pytest.raises(zckpt.StateMismatchError, match="sched: a scheduler for groups"):
        load(build((0.3, "body"), (0.4, "head")), build((0.4, "head"), (0.3, "body")))


def test_lbfgs_needs_its_parameters_in_their_order(load):
    with pytest.raises(zckpt.StateMismatchError, match="in that order"):
        load(job(0, OPTIMIZERS["LBFGS"], 1), job(1, lambda params: optim.LBFGS([*params][::-1])))


def test_moments_that_a_hook_narrows_are_cast_back_as_torch_does(load):
    def narrow(_, state):
        state["state"] = {at: own | {"exp_avg": own["exp_avg"].half()} for at, own in state["state"].items()}

    saved, expected, state = job(0, steps=1), job(1), job(1)
    for one in (saved, expected, state):
        one["optim"].register_state_dict_post_hook(narrow)
    expected["optim"].load_state_dict(saved["optim"].state_dict())
    load(saved, state)
    assert frozen(list(state["optim"].state.values())) == frozen(list(expected["optim"].state.values()))


@pytest.mark.parametrize("saved_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_moments_lie_in_memory_as_their_parameter_does(load, saved_format):
    def build(memory_format):
        conv = nn.Conv2d(2, 3, 2).to(memory_format=memory_format)
        return {"model": conv, "optim": optim.AdamW(conv.parameters(), fused=True)}

    saved, state = build(saved_format), build(torch.channels_last)
    saved["model"](torch.randn(1, 2, 3, 3)).sum().backward()
    saved["optim"].step()
    load(saved, state)
    assert state["optim"].state[state["model"].weight]["exp_avg"].stride() == state["model"].weight.stride()
    load(saved, plain := {})
    assert plain["optim"]["state"]["weight"]["exp_avg"].stride() == saved["model"].weight.stride()


class Remembering(optim.Optimizer):
    """Has a plain square matrix, a replicated one, a sum over rows, and a list of sharded gradients."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for param in self.param_groups[0]["params"]:
            whole = param.grad.full_tensor()
            self.state[param] = {
                "plain": whole @ whole.T,
                "replicated": DTensor.from_local(whole, param.device_mesh, [Replicate()]),
                "rows": param.grad.sum(1),
                "history": [param.grad.clone(), whole.sum(0)],
            }


def test_optimizer_state_comes_back_as_the_kind_of_tensor_that_was_saved(tmp_path):
    def run(rank):
        def build():
            layer = fully_shard(nn.Linear(4, 4, bias=False), mesh=mesh_of(size))
            return {"model": layer, "optim": Remembering(layer.parameters())}

        torch.manual_seed(0)
        saved, state = build(), build()
        saved["model"](torch.randn(2, 4)).square().sum().backward()
        saved["optim"].step()
        zckpt.save(tmp_path / str(size), saved)
        for _ in range(2):
            zckpt.load(tmp_path / str(size), state)
            assert frozen(state) == frozen(saved)

    for size in (1, 2):
        on_ranks(size, run)


class Wrapped:
    def __init__(self, inner):
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


SCHEDULERS = {
    "sequence": lambda one: schedules.SequentialLR(one, [schedules.LinearLR(one), schedules.StepLR(one, 2)], [3]),
    "chain": lambda one: schedules.ChainedScheduler([schedules.CosineAnnealingLR(one, 5)]),
    "wrapped": lambda one: Wrapped(schedules.LambdaLR(one, lambda step: 1)),
}


@pytest.mark.parametrize("rate", [float, np.float32, torch.tensor], ids=lambda rate: rate.__name__)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_no_scheduler_is_loaded_over_groups_that_have_moved(tmp_path, name, rate):
    def build(*groups):
        state = grouped(0, *((rate(lr), layer) for lr, layer in groups))
        return state | {"sched": SCHEDULERS[name](state["optim"])}

    zckpt.save(tmp_path / "c", build((0.1, "body"), (0.2, "head")))
    moved = [[(0.2, "head"), (0.1, "body")], [(9.0, "head"), (9.0, "body")], [(0.1, "body")]]
    for groups, keys in itertools.product(moved, [("model", "optim", "sched"), ("sched",)]):
        state = build(*groups)
        if len(keys) > 1 or groups[0][0] != 9:  # without the optimizer, only the rates can tell
            with pytest.raises(zckpt.StateMismatchError, match="sched: a scheduler for groups"):
                zckpt.load(tmp_path / "c", {key: state[key] for key in keys})
    zckpt.load(tmp_path / "c", build((0.2, "body"), (0.1, "head")))


def test_groups_that_a_scheduler_treats_alike_may_move(load):
    saved, state = grouped(0, (0.1, "body"), (0.2, "head")), grouped(1, (0.2, "head"), (0.1, "body"))
    for one in (saved, state):
        one["sched"] = schedules.ReduceLROnPlateau(one["optim"], patience=0)
    train(saved, 2)
    load(saved, state)
    train(state, 2), train(saved, 2)
    assert frozen(state["model"]) == frozen(saved["model"])


def test_a_scheduler_loads_without_the_empty_attributes_of_its_callables(load):
    saved, state = job(0), job(1)
    for one in (saved, state):
        inner = schedules.LambdaLR(one["optim"], functools.partial(pow, 0.5))
        one["sched"] = schedules.ChainedScheduler([inner])
    train(saved, 2)
    contents = saved["sched"].state_dict()
    assert contents["_schedulers"][0].pop("lr_lambdas") == [{}]
    load(saved | {"sched": contents}, state)
    assert train(state, 2) == train(saved, 2)


@pytest.mark.parametrize("wrap", [lambda one: one, Wrapped], ids=["direct", "wrapped"])
def test_an_enabled_scaler_refuses_the_state_of_a_disabled_one(load, wrap):
    state = {"w": torch.zeros(1), "scaler": wrap(torch.amp.GradScaler("cpu"))}
    with pytest.raises(zckpt.StateMismatchError, match="scaler: an enabled GradScaler"):
        load({"w": torch.ones(1), "scaler": torch.amp.GradScaler("cpu", enabled=False)}, state)
    assert state["w"] == 0
