"""Optimizers in `torch.save` files, with parts that only a trusted pickle could give."""

import collections
import fractions

import pytest
import torch
from torch import nn

import zckpt


def stepped():
    model = nn.Linear(2, 2)
    optim = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optim.step()
    return {"model": model, "optim": optim}


def test_a_parameter_gets_all_of_its_state_or_none(tmp_path):
    saved = {key: value.state_dict() for key, value in stepped().items()}
    saved["optim"]["state"][0]["step"] = fractions.Fraction(1)
    torch.save(saved, tmp_path / "c.pt")
    model = nn.Linear(2, 2)
    optim = torch.optim.AdamW(model.parameters())
    report = zckpt.load(tmp_path / "c.pt", {"model": model, "optim": optim}, strict=False)
    assert list(report.mismatched) == ["optim/state/weight"]
    assert [param is model.bias for param in optim.state] == [True]


def test_an_unreadable_container_is_named_with_its_remedy(tmp_path):
    saved = {key: value.state_dict() for key, value in stepped().items()}
    saved["optim"]["state"] = collections.UserDict(saved["optim"]["state"])
    torch.save(saved, tmp_path / "c.pt")
    with pytest.raises(zckpt.StateMismatchError, match=r"optim: cannot be loaded.*trust_pickle"):
        zckpt.load(tmp_path / "c.pt", stepped())
