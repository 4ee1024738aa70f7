"""What a trainer may leave out of its checkpoints."""

import pytest
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import zckpt
from zckpt.torch.adapters.partial import part_of, require_what_is_trained


def model():
    body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).requires_grad_(False)
    return nn.ModuleDict({"body": body.eval(), "head": checkpoint_wrapper(nn.Linear(2, 2))})


@pytest.mark.parametrize("part", [part_of("head.weight", None), part_of(None, "head.bias")], ids=["include", "exclude"])
def test_a_trained_parameter_cannot_be_left_out_and_is_named_without_wrappers(part):
    with pytest.raises(zckpt.CheckpointError, match=r"1 parameters that require grad, such as 'head\.bias'"):
        require_what_is_trained(part, model())


def test_leaving_out_running_statistics_warns_only_if_they_change(recwarn):
    require_what_is_trained(part_of(None, "body"), model())
    require_what_is_trained(part_of(None, "body.0"), model().train())
    assert not recwarn.list
    with pytest.warns(RuntimeWarning, match=r"'body\.1\.running_mean'"):
        require_what_is_trained(part_of(None, "body"), model().train())
