"""The recipes of docs/deriving.md, against models that were trained the other way from the start."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import zckpt
from tests.support.pages import recipes
from tests.support.ranks import on_ranks

WIDTH, EXPERTS = 6, 4
RECIPES = recipes("deriving.md")


def both(saved):
    RECIPES["split_qkv"](saved)
    RECIPES["stack_experts"](saved)
    for name in [name for name in saved if name.endswith("out.weight")]:
        saved[name] = saved[name].T


def linear(bias=False):
    return nn.Linear(WIDTH, WIDTH, bias=bias)


class Old(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.ModuleDict({"qkv": nn.Linear(WIDTH, 3 * WIDTH), "out": linear()})
        self.experts = nn.ModuleList(nn.ModuleDict({f"w{n}": linear() for n in (1, 2, 3)}) for _ in range(EXPERTS))

    def forward(self, x):
        q, k, v = self.attn.qkv(x).chunk(3, dim=-1)
        x = (q * k.tanh() + v) @ self.attn.out.weight
        return sum(one.w2(one.w1(x).tanh() * one.w3(x)) for one in self.experts)


class New(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.ModuleDict({"q": linear(True), "k": linear(True), "v": linear(True), "out": linear()})
        shapes = {"gate_up_proj": (EXPERTS, 2 * WIDTH, WIDTH), "down_proj": (EXPERTS, WIDTH, WIDTH)}
        self.experts = nn.ParameterDict({name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()})

    def forward(self, x):
        x = self.attn.out(self.attn.q(x) * self.attn.k(x).tanh() + self.attn.v(x))
        gate, up = (x @ self.experts.gate_up_proj.mT).chunk(2, dim=-1)
        return ((gate.tanh() * up) @ self.experts.down_proj.mT).sum(0)


def train(model, optim, steps):
    losses = []
    for step in steps:
        optim.zero_grad()
        loss = model(torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(step)).double()).square().mean()
        loss.backward()
        optim.step()
        losses.append(loss.item())
    return losses


def job(cls, make=torch.optim.AdamW, shard=False):
    torch.manual_seed(0)
    model = fully_shard(cls().double()) if shard else cls().double()
    return {"model": model, "optim": make(model.parameters(), lr=0.01)}


def test_a_sharded_model_of_another_form_trains_on_as_the_old_one_does(tmp_path):
    old = job(Old)
    train(*old.values(), range(3))
    zckpt.save(tmp_path / "c", old | {"ema": copy.deepcopy(old["model"])})
    zckpt.convert(tmp_path / "c", tmp_path / "c.pt")
    zckpt.convert(tmp_path / "c", tmp_path / "derived", derive=both)
    total = sum(array.nbytes for name, array in zckpt.open(tmp_path / "c").items() if not name.startswith("ema"))
    expected = train(*old.values(), range(3, 6))

    def resume(rank):
        results = []
        for name, recipe in (("c.pt", both), ("c", both), ("derived", None)):
            new = job(New, shard=True)
            report = zckpt.load(tmp_path / name, new, derive=recipe, reshard=True)
            results.append((report.bytes, train(*new.values(), range(3, 6))))
        return results

    results = on_ranks(3, resume)
    for _, losses in results[0]:
        assert losses == pytest.approx(expected, rel=1e-9)
    assert sum(own[0][0] for own in results) < 1.05 * total


def test_moments_that_cannot_follow_stop_only_a_load_that_asks_for_them(tmp_path):
    factored, uneven, rival = job(Old, torch.optim.Adafactor), job(Old), job(Old)
    for state in (factored, uneven, rival):
        train(*state.values(), range(2))
    uneven["optim"].state[uneven["model"].experts[1].w2.weight]["step"] += 1
    zckpt.save(tmp_path / "factored", factored)
    zckpt.save(tmp_path / "uneven", uneven)
    zckpt.save(tmp_path / "rival", rival | {"other": Old()})
    torch.save({name: one.state_dict() for name, one in rival.items()}, tmp_path / "numbered")

    def model_only(saved):
        own = {name: saved.pop(name) for name in list(saved) if name.startswith("model/")}
        both(own)
        return saved | own

    for name, reason in {
        "factored": "has not the shape of its parameter",
        "uneven": "the 'step' of 'experts.down_proj' would come from values that differ",
        "rival": "may be those of 'model' or 'other'",
        "numbered": "does not say which saved tensor its parameter 0 is",
    }.items():
        new = job(New, torch.optim.Adafactor if name == "factored" else torch.optim.AdamW)
        with pytest.raises(zckpt.StateMismatchError, match=re.escape(reason)):
            zckpt.load(tmp_path / name, new, derive=model_only)
        with pytest.raises(zckpt.CheckpointError, match=re.escape(reason)):
            zckpt.convert(tmp_path / name, tmp_path / "out", derive=model_only)
        assert not new["model"].experts.down_proj.any()
        zckpt.load(tmp_path / name, new, derive=model_only, include="model")
        assert new["model"].experts.down_proj.all()
        assert not new["optim"].state


def test_a_history_of_all_parameters_does_not_follow_a_change_to_one(tmp_path):
    model = nn.Sequential(linear(), linear())
    optim = torch.optim.LBFGS(model.parameters(), max_iter=2)
    model(torch.ones(WIDTH)).sum().backward()
    optim.step(lambda: 1.0)
    zckpt.save(tmp_path / "c", state := {"model": model, "optim": optim})
    zckpt.load(tmp_path / "c", state, derive=dict)
    with pytest.raises(zckpt.StateMismatchError, match="one state for all parameters"):
        zckpt.load(tmp_path / "c", state, derive=lambda saved: saved | {"model/1.weight": saved["model/1.weight"].T})


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_methods_and_functions_mean_what_torchs_do(tmp_path):
    def recipe(saved):
        w = saved["w"]
        return {
            "matrix": w.squeeze().t(),
            "one_axis": torch.squeeze(w, -1).squeeze(0).squeeze(0),
            "conv": torch.unsqueeze(torch.t(w[0, ..., 0]), -1).unsqueeze(1),
            "half": w[:, : w.size(1) // 2, : w.size()[2] - 1],
            "parts": torch.stack(w.split([1, 3], 1)[1].unbind(2), -1).transpose(0, -1),
        }

    torch.save(saved := {"w": torch.rand(1, 4, 3, 1)}, tmp_path / "in.pt")
    zckpt.load(tmp_path / "in.pt", state := {}, derive=recipe)
    torch.testing.assert_close(state, recipe(saved), rtol=0, atol=0)


def test_an_optimizer_of_two_modules_is_not_taken_for_that_of_their_copies(tmp_path):
    body, head = nn.Sequential(linear(True)), linear()
    optim = torch.optim.AdamW([*body.parameters(), *head.parameters()])
    head(body(torch.rand(WIDTH))).sum().backward()
    optim.step()
    state = {"ema_body": copy.deepcopy(body), "ema_head": copy.deepcopy(head), "body": body, "head": head}
    zckpt.save(tmp_path / "c", state := state | {"optim": optim})
    with pytest.raises(zckpt.StateMismatchError, match="does not treat alike"):
        zckpt.load(tmp_path / "c", state, derive=lambda saved: saved | {"head/weight": saved["head/weight"].T})
