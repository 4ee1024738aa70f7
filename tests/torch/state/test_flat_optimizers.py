import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import zckpt


def job(seed, groups):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    params = dict(model.named_parameters())
    listed = [{"params": [(name, params[name]) for name in names], "lr": lr} for names, lr in groups]
    return {"model": model, "optim": torch.optim.AdamW(listed)}


def step(state):
    state["optim"].zero_grad()
    state["model"](torch.ones(3)).sum().backward()
    state["optim"].step()
    return [one.tolist() for one in state["model"].parameters()]


@pytest.fixture
def saved(tmp_path):
    state = job(0, [(["0.weight"], 0.1), (["1.weight"], 0.1), (["0.bias", "1.bias"], 0.3)])
    step(state)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    zckpt.save(tmp_path / "ckpt", state | {"optim": get_optimizer_state_dict(*state.values(), options=options)})
    return state


def test_a_flat_state_serves_any_grouping_of_parameters_with_equal_options(tmp_path, saved):
    resumed = job(1, [(["1.bias"], 1.0), (["1.weight", "0.weight"], 1.0), (["0.bias"], 1.0)])
    zckpt.load(tmp_path / "ckpt", resumed)
    assert [step(resumed), step(resumed)] == [step(saved), step(saved)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_rates_that_are_tensors_are_compared_by_value(tmp_path):
    def groups(*rates):
        return zip([["0.weight", "1.weight"], ["0.bias", "1.bias"]], map(torch.tensor, rates), strict=True)

    saved, resumed = job(0, groups(0.1, 0.3)), job(1, groups(1.0, 1.0))
    step(saved)
    flat = get_optimizer_state_dict(*saved.values(), options=StateDictOptions(flatten_optimizer_state_dict=True))
    dcp.save(saved | {"optim": flat}, checkpoint_id=tmp_path)
    zckpt.load(tmp_path, resumed)
    assert [step(resumed), step(resumed)] == [step(saved), step(saved)]


def test_a_group_of_parameters_with_different_saved_options_is_refused(tmp_path, saved):
    with pytest.raises(zckpt.StateMismatchError, match="saved with different options"):
        zckpt.load(tmp_path / "ckpt", job(1, [(["0.weight", "1.weight", "0.bias", "1.bias"], 1.0)]))
