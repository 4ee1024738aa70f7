"""torchtitan's checkpoints in a program that knows nothing of torchtitan."""

import hashlib

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import zckpt
from tests.support.ranks import on_ranks


def plain_module(shapes):
    root = nn.Module()
    for name, shape in shapes.items():
        *path, last = name.split(".")
        owner = root
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = getattr(owner, step)
        owner.register_parameter(last, nn.Parameter(torch.zeros(shape)))
    return root


def digest(tensor):
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return hashlib.sha256(whole.detach().numpy().tobytes()).hexdigest()


def load(rank, step, expected, shapes, wrap):
    model = wrap(plain_module(shapes))
    params = dict(model.named_parameters())
    groups = [[name for name in params if ("norm" in name) == is_norm] for is_norm in (False, True)]
    optim = torch.optim.AdamW([{"params": [params[name] for name in names]} for names in groups])
    state = {"model": model, "optimizer": optim, "train_state": None, "lr_scheduler": None, "dataloader": None}

    zckpt.load(step, state, reshard=True)

    assert {name: digest(one) for name, one in params.items()} == expected["model"]
    moments = {f"state.{name}.{key}": digest(one) for name in params for key, one in optim.state[params[name]].items()}
    assert moments == {key: one for key, one in expected["optimizer"].items() if key.startswith("state.")}
    for names, group in zip(groups, optim.param_groups, strict=True):
        for option in ("lr", "betas", "weight_decay"):
            assert repr(group[option]) == expected["optimizer"][f"param_groups.{names[0]}.{option}"]
    assert (state["train_state"]["step"], state["lr_scheduler"]["last_epoch"]) == (4, 4)
    assert {"dp_rank_0", "dp_rank_1"} < set(state["dataloader"])


@pytest.mark.parametrize("saved_by", ["dcp", "dcp, and converted", "zckpt"])
def test_a_step_loads_into_a_plain_module_and_optimizer(unbroken, finished, tmp_path, saved_by):
    step, expected = unbroken[0] / "step-4", unbroken[1][0][4]
    shapes = {name: zckpt.open(step)[name].shape for name in expected["model"]}
    if saved_by == "zckpt":
        step = finished / "checkpoint/step-4"
    elif saved_by != "dcp":
        zckpt.convert(step, step := tmp_path / "converted")
        assert set(shapes) < set(zckpt.open(step).state)
    load(0, step, expected, shapes, lambda model: model)
    on_ranks(3, load, step, expected, shapes, fully_shard)
