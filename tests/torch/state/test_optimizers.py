import copy
import cProfile

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim import lr_scheduler as schedules

import zckpt
from tests.engine.load import test_matching
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen
from tests.torch.parallel import mesh_of

load = test_matching.load


class Net(nn.Module):
    def __init__(self, seed, classes=3, head="head"):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.unused, self.head_name = nn.Linear(4, 5), nn.Linear(1, 1), head
        self.add_module(head, nn.Linear(5, classes))

    def forward(self, x):
        return getattr(self, self.head_name)(self.body(x).tanh())


def job(seed, make=optim.AdamW, steps=0, wrap=lambda net: net, **options):
    model = wrap(Net(seed, **options))
    state = {"optim": make(model.parameters()), "model": model}
    train(state, steps)
    return state


def train(state, steps):
    def closure():
        state["optim"].zero_grad()
        x = torch.linspace(-1, 1, 8).view(2, 4).to(next(state["model"].parameters()).dtype)
        (loss := state["model"](x).square().sum()).backward()
        return loss

    for _ in range(steps):
        state["optim"].step(closure)
        if sched := state.get("sched"):
            sched.step(*[1.0] * isinstance(sched, schedules.ReduceLROnPlateau))
    return frozen(state)


class Overriding(optim.AdamW):
    epoch = 0

    def state_dict(self):
        return super().state_dict() | {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]
        super().load_state_dict(state)


OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam"]},
    **{name: getattr(optim, name) for name in ["AdamW", "RAdam", "RMSprop", "Rprop", "SGD"]},
    "momentum": lambda params: optim.SGD(params, momentum=0.9),
    "fused": lambda params: optim.Adam(params, fused=True, amsgrad=True),
    "tensor rate": lambda params: optim.Adam(params, lr=torch.tensor(0.01)),
    "LBFGS": lambda params: optim.LBFGS(params, lr=0.01, max_iter=2),
    "override": Overriding,
}
if hasattr(optim, "Muon"):  # since torch 2.9
    OPTIMIZERS["Muon"] = lambda params: optim.Muon([param for param in params if param.ndim == 2])


@pytest.mark.parametrize(("saved_steps", "own_steps"), [(2, 0), (2, 3), (0, 1)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes_exactly_whatever_state_it_had(load, name, saved_steps, own_steps):
    saved, state = job(0, OPTIMIZERS[name], saved_steps), job(1, OPTIMIZERS[name], own_steps)
    saved["optim"].epoch = 7
    before = frozen(saved), frozen([param.grad for param in saved["model"].parameters()])
    load(saved, state)
    assert (frozen(saved), frozen([param.grad for param in saved["model"].parameters()])) == before
    assert frozen(state) == frozen(saved)
    assert train(state, 2) == train(saved, 2)


def test_a_parameter_that_had_no_gradient_has_no_state_after_a_load(load):
    state = job(1)
    state["model"].unused(torch.ones(1)).backward()
    state["optim"].step()
    assert state["model"].unused.weight in state["optim"].state
    load(job(0, steps=1), state)
    assert state["model"].unused.weight not in state["optim"].state


SCHEDULERS = {
    "steps": lambda one: schedules.MultiStepLR(one, [1, 4]),
    "lambda": lambda one: schedules.LambdaLR(one, lambda step: 1 / (1 + step)),
    "cycle": lambda one: schedules.OneCycleLR(one, 0.1, total_steps=10),
    "cyclic": lambda one: schedules.CyclicLR(one, 0.01, 0.1, 2),
    "plateau": lambda one: schedules.ReduceLROnPlateau(one, patience=2),
    "sequence": lambda one: schedules.SequentialLR(
        one, [schedules.LinearLR(one), schedules.CosineAnnealingWarmRestarts(one, 2)], [3]
    ),
}


@pytest.mark.parametrize("kind", ["AdamW", "tensor rate"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes_exactly(load, name, kind):
    saved, state = (job(seed, OPTIMIZERS[kind]) for seed in range(2))
    saved["sched"], state["sched"] = SCHEDULERS[name](saved["optim"]), SCHEDULERS[name](state["optim"])
    train(saved, 2)
    group = state["optim"].param_groups[0]
    load(saved, state)
    assert state["optim"].param_groups[0] is group
    assert train(state, 4) == train(saved, 4)


@pytest.mark.parametrize("is_chained", [False, True])
def test_swalr_resumes_with_the_saved_strategy_which_is_stored_by_name(tmp_path, is_chained):
    saved, state = job(0), job(1)
    for one, strategy in ((saved, "linear"), (state, "cos")):
        one["sched"] = optim.swa_utils.SWALR(one["optim"], 0.1, anneal_strategy=strategy)
        if is_chained:
            one["sched"] = schedules.ChainedScheduler([one["sched"]])
    train(saved, 2)
    zckpt.save(tmp_path / "c", saved)
    stored = zckpt.open(tmp_path / "c").state["sched"]
    assert (stored["_schedulers"][0] if is_chained else stored)["_anneal_strategy"] == "linear"
    zckpt.load(tmp_path / "c", state)
    assert train(state, 4) == train(saved, 4)


@pytest.mark.parametrize("make", [optim.AdamW, Overriding])
@pytest.mark.parametrize("own_steps", [0, 1])
def test_moments_keep_their_dtype_unless_a_cast_is_asked_for(load, make, own_steps):
    saved, state = job(0, make, 1, nn.Module.bfloat16), job(1, make, own_steps, nn.Module.bfloat16)
    for own in saved["optim"].state.values():
        own["exp_avg"] = own["exp_avg"].float() + 1e-5
    load(saved, state)
    assert frozen(state) == frozen(saved)
    report = load(saved, state, cast="optim")
    assert set(report.cast) == {f"optim/state/{a}.{b}/exp_avg" for a in ("body", "head") for b in ("weight", "bias")}
    own, other = (one["optim"].state[one["model"].body.bias] for one in (state, saved))
    assert frozen(own) == frozen(other | {"exp_avg": other["exp_avg"].bfloat16()})


def grouped(seed, *groups):
    model = Net(seed)
    listed = [
        {"params": [p for name in names for p in getattr(model, name).parameters()], "lr": lr} for lr, *names in groups
    ]
    return {"model": model, "optim": optim.Adam(listed)}


def test_groups_are_matched_by_their_parameters_not_their_place(load):
    saved, state = (
        grouped(0, (0.1, "body"), (0.2, "head", "unused")),
        grouped(1, (9, "head"), (9, "unused"), (9, "body")),
    )
    train(saved, 1)
    load(saved, state)
    assert [group["lr"] for group in state["optim"].param_groups] == [0.2, 0.2, 0.1]
    train(state, 1), train(saved, 1)
    assert frozen(state["model"]) == frozen(saved["model"])


def test_groups_that_were_saved_with_different_options_are_not_merged(load):
    with pytest.raises(zckpt.StateMismatchError, match=r"optim/param_groups/0: one group holds \['body.weight', 'head"):
        load(grouped(0, (0.1, "body"), (0.2, "head")), grouped(1, (9, "body", "head")))


def test_a_scheduler_is_not_loaded_over_groups_in_another_order(load):
    saved, state = grouped(0, (0.1, "body"), (0.2, "head")), grouped(1, (0.2, "head"), (0.1, "body"))
    for one in (saved, state):
        one["sched"] = SCHEDULERS["lambda"](one["optim"])
    with pytest.raises(zckpt.StateMismatchError, match=r"sched: .*\[0.2, 0.1\] in the state, \[0.1, 0.2\]"):
        load(saved, state)


def test_another_kind_of_optimizer_is_refused_before_anything_changes(load):
    before = frozen(state := job(1))
    with pytest.raises(zckpt.StateMismatchError, match=r"optim: an optimizer with \['betas'\].*\['momentum'\]"):
        load(job(0, OPTIMIZERS["momentum"], 1), state)
    assert frozen(state) == before


def moments(state, layer):
    return frozen([state["optim"].state.get(param) for param in getattr(state["model"], layer).parameters()])


@pytest.mark.parametrize("own_steps", [0, 1])
@pytest.mark.parametrize(
    "options", [{"exclude": "model/head"}, {"strict": False}, {"include": ["*/body", "*/unused"]}], ids=str
)
def test_a_new_head_keeps_its_own_weights_and_moments(load, options, own_steps):
    saved, state = job(0, steps=2), job(1, steps=own_steps, classes=7)
    with pytest.raises(zckpt.StateMismatchError, match=r"(?s)state/head.weight: for a .*\[7, 5\].*model/head.bias"):
        load(saved, state)
    head = frozen(state["model"].head), moments(state, "head")
    report = load(saved, state, **options)
    assert (frozen(state["model"].head), moments(state, "head")) == head
    assert (frozen(state["model"].body), moments(state, "body")) == (
        frozen(saved["model"].body),
        moments(saved, "body"),
    )
    assert {"model/head.weight", "optim/state/head.weight"} <= {*report.skipped, *report.mismatched}
    train(state, 1)


def test_a_layer_with_another_name_is_reported_renamed_or_excluded(load):
    saved, state = job(0, steps=2, head="fc"), job(1)
    report = load(saved, state, strict=False, dry_run=True)
    for names, layer in ((report.missing, "head"), (report.unexpected, "fc")):
        assert set(names) == {f"{top}/{layer}.{one}" for top in ("model", "optim/state") for one in ("weight", "bias")}
    assert frozen(state) == frozen(job(1))
    load(saved, state, exclude=["model/fc", "model/head"])
    assert moments(state, "head") == frozen([None, None])
    load(saved, state, rename={"fc": "head"})
    assert moments(state, "head") == moments(saved, "fc")


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
@pytest.mark.parametrize("classes", [2, 6])
def test_padding_a_parameter_pads_its_moments_with_zeros(load, name, classes):
    saved, state = job(0, OPTIMIZERS[name], 2), job(1, OPTIMIZERS[name], classes=classes)
    expected = state["model"].head.weight.detach().clone()
    expected[:3] = saved["model"].head.weight.detach()[:classes]
    report = load(saved, state, pad="model/head")
    assert frozen(state["model"].head.weight) == frozen(expected)
    key = "exp_avg" if name == "AdamW" else "row_var"
    own, old = (one["optim"].state[one["model"].head.weight][key] for one in (state, saved))
    assert (len(own), own[:3].tolist(), own[3:].count_nonzero()) == (classes, old[:classes].tolist(), 0)
    assert f"optim/state/head.weight/{key}" in report.padded
    train(state, 1)


def test_one_kind_of_moment_can_be_selected(load):
    saved, state = job(0, steps=2), job(1, steps=1)
    own = state["optim"].state[state["model"].body.bias]
    expected = frozen(own | {"exp_avg": saved["optim"].state[saved["model"].body.bias]["exp_avg"]})
    load(saved, state, include="optim/state/*/exp_avg")
    assert frozen(state["optim"].state[state["model"].body.bias]) == expected


def test_without_a_model_parameters_go_by_position_and_shapes_are_still_checked(load):
    saved, state = job(0, steps=1), job(1)
    load({"optim": saved["optim"]}, {"optim": state["optim"]})
    assert frozen(state["optim"]) == frozen(saved["optim"])
    with pytest.raises(zckpt.StateMismatchError, match=r"optim/state/4: for a parameter of shape \[7, 5\]"):
        load({"optim": saved["optim"]}, {"optim": job(1, classes=7)["optim"]})
    with pytest.raises(zckpt.StateMismatchError, match="pass the model in the same state"):
        load(saved, {"optim": state["optim"]})


def test_torchs_own_state_dicts_load_into_the_objects(load):
    saved, state = job(0, steps=2), job(1)
    load({key: one.state_dict() for key, one in saved.items()}, state)
    assert train(state, 1) == train(saved, 1)


def test_one_optimizer_may_serve_several_modules_and_loose_parameters(load):
    def build(seed):
        torch.manual_seed(seed)
        state = {"a": nn.Linear(2, 2), "b": [nn.Linear(2, 2)], "scale": nn.Parameter(torch.rand(()))}
        params = [*state["a"].parameters(), *state["b"][0].parameters(), state["scale"]]
        return state | {"optim": optim.NAdam(params[:: -1 if seed else 1])}, params

    (saved, old), (state, new) = build(0), build(1)
    (saved["b"][0](saved["a"](torch.ones(2))).sum() * saved["scale"]).backward()
    saved["optim"].step()
    load(saved, state)
    assert frozen([(one, state["optim"].state[one]) for one in new]) == frozen(
        [(one, saved["optim"].state[one]) for one in old]
    )


def test_hooks_see_the_state_and_a_wrapper_keeps_its_own(load):
    class Lookahead(optim.Optimizer):
        def __init__(self, inner, slow):
            self.optimizer, self.slow = inner, slow

        def state_dict(self):
            return {"slow": self.slow}

        def load_state_dict(self, state):
            self.slow = state["slow"]

    saved, state, seen = job(0, steps=1), job(1), []
    state["optim"].register_load_state_dict_post_hook(lambda one: seen.append(len(one.state)))
    load(saved | {"outer": Lookahead(saved["optim"], 5)}, state | {"outer": (outer := Lookahead(state["optim"], 0))})
    assert (seen, outer.slow) == ([4], 5)


def test_the_state_of_a_sharded_parameter_is_sharded_like_it(tmp_path):
    def build(rows, start):
        weight = nn.Parameter(torch.arange(12.0).view(6, 2)[start : start + rows].clone())
        return {"w": zckpt.Shard(weight, shape=(6, 2), offset=(start, 0)), "optim": optim.Adam([weight])}, weight

    def stepped(state, weight):
        weight.square().sum().backward()
        state["optim"].step()
        return state

    on_ranks(2, lambda rank: zckpt.save(tmp_path / "c", stepped(*build(3, 3 * rank))))
    state, _ = build(6, 0)
    zckpt.load(tmp_path / "c", state, reshard=True)
    assert frozen(state["optim"]) == frozen(stepped(*build(6, 0))["optim"])


def fsdp1(net):
    return FullyShardedDataParallel(net, device_id=torch.device("cpu"))


def test_other_optimizers_resume_when_sharded(tmp_path):
    def run(rank):
        fsdp2 = lambda net: fully_shard(net, mesh=mesh_of(2))  # noqa: E731
        for at, (name, wrap) in enumerate([("NAdam", fsdp2), ("fused", fsdp2), ("NAdam", fsdp1), ("Adagrad", fsdp1)]):
            saved, state = job(0, OPTIMIZERS[name], 2, wrap), job(1, OPTIMIZERS[name], 0, wrap)
            zckpt.save(tmp_path / str(at), saved)
            zckpt.load(tmp_path / str(at), state)
            assert train(state, 2) == train(saved, 2), name

    on_ranks(2, run)


def test_a_flat_parameter_takes_only_what_it_can_hold(tmp_path):
    saved = job(0, steps=2)
    zckpt.save(tmp_path / "even", saved)
    uneven = copy.deepcopy(saved)
    uneven["optim"].state[uneven["model"].head.bias]["step"] += 1
    zckpt.save(tmp_path / "uneven", uneven)

    def run(rank):
        state = job(1, steps=1, wrap=fsdp1)
        for own in state["optim"].state.values():
            own["exp_avg"].fill_(5)
        zckpt.load(tmp_path / "even", state, reshard=True)
        zckpt.save(tmp_path / "again", state)
        with pytest.raises(zckpt.StateMismatchError, match=r"head.bias/step' are one tensor in the state, but differ"):
            zckpt.load(tmp_path / "uneven", state, reshard=True)

    on_ranks(2, run)
    even, again = zckpt.open(tmp_path / "even"), zckpt.open(tmp_path / "again")
    assert again["optim/state/unused.weight/exp_avg"][...].tolist() == [[0]]
    assert all(again[name][...].tobytes() == even[name][...].tobytes() for name in even)


def test_the_work_grows_in_step_with_the_number_of_parameters(tmp_path):
    def calls(count):
        def build():
            model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(count))
            return {
                "model": model,
                "all": optim.Adam(model.parameters()),
                "each": [optim.SGD([p]) for p in model.parameters()],
            }

        saved, state = build(), build()
        sum(saved["model"].parameters()).backward()
        saved["all"].step()
        with cProfile.Profile() as profile:
            zckpt.save(tmp_path / str(count), saved, packed=True)
            zckpt.load(tmp_path / str(count), state)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(400) < 4.2 * calls(100)
