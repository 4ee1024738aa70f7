"""A tiny training job, and a pickle that shows whether it was run."""

import os

import pytest
import torch
from torch import nn

import zckpt


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def assert_runs_only_when_trusted(source, folder):
    """`source` holds a MakesFolder of `folder`."""
    with pytest.raises(zckpt.CheckpointError, match=r"mkdir.*trust_pickle=True"):
        zckpt.convert(source, source.with_name("out"))
    assert not folder.exists()
    zckpt.convert(source, source.with_name("out"), trust_pickle=True)
    assert folder.exists()


def new_job(seed, wrap=lambda model: model):
    """The groups list the parameters in another order than the model, and a buffer lies among them."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 7))
    model[0].register_buffer("count", torch.zeros(7))
    model = wrap(model)
    groups = [{"params": [one for one in reversed(list(model.parameters())) if one.ndim == axes]} for axes in (1, 2)]
    optim = torch.optim.AdamW([groups[0] | {"weight_decay": 0.0}, groups[1]], lr=0.05)
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.MultiStepLR(optim, [1, 4])}


def train(job, steps):
    """Every rank gets the same batch, so the world size does not change the result."""
    losses = []
    for step in steps:
        batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        (loss := job["model"](batch).square().mean()).backward()
        job["optim"].step()
        job["optim"].zero_grad()
        job["sched"].step()
        losses.append((loss.item(), job["sched"].get_last_lr()[0]))
    return losses


def state_dicts(job):
    return {key: value.state_dict() for key, value in job.items()}
