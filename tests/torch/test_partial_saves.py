"""`include` and `exclude` on saves of modules and optimizers."""

import pytest
import torch

import zckpt


def trained(seed, steps):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({"body": torch.nn.Linear(3, 3), "head": torch.nn.Linear(3, 2)})
    optim = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    for _ in range(steps):
        model["head"](model["body"](torch.randn(4, 3))).sum().backward()
        optim.step()
    return {"model": model, "optim": optim}


def of_layer(state, layer):
    return [(param, state["optim"].state.get(param, {})) for param in state["model"][layer].parameters()]


@pytest.mark.parametrize("options", [{"exclude": "model/body"}, {"include": "*head*"}])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_parameter_is_saved_or_left_out_with_its_optimizer_state(tmp_path, options, steps):
    saved, state = trained(0, steps), trained(1, 1)
    zckpt.save(tmp_path / "c", saved, **options)
    assert b"body.weight" not in (tmp_path / "c/manifest.json").read_bytes()
    with pytest.raises(zckpt.StateMismatchError, match=r"optim/state/body\.weight: missing"):
        zckpt.load(tmp_path / "c", state)
    zckpt.load(tmp_path / "c", state, **options)
    torch.testing.assert_close(of_layer(state, "head"), of_layer(saved, "head"), rtol=0, atol=0)
    torch.testing.assert_close(of_layer(state, "body"), of_layer(trained(1, 1), "body"), rtol=0, atol=0)


def test_an_optimizer_whose_state_was_left_out_does_not_load_as_a_new_one(tmp_path):
    zckpt.save(tmp_path / "c", trained(0, 1), exclude="optim/state/body")
    with pytest.raises(zckpt.StateMismatchError, match=r"optim/state/body\.weight: missing"):
        zckpt.load(tmp_path / "c", trained(1, 0))


def test_leaving_out_a_copy_of_the_model_keeps_the_optimizer_whole(tmp_path):
    saved, state = trained(0, 1), trained(1, 0)
    zckpt.save(tmp_path / "c", saved | {"ema": trained(2, 0)["model"]}, exclude="ema/body")
    zckpt.load(tmp_path / "c", state)
    torch.testing.assert_close(state["optim"].state_dict()["state"], saved["optim"].state_dict()["state"])
    assert state["optim"].param_groups[0]["lr"] == 0.1


def test_half_of_a_parameters_state_is_refused(tmp_path):
    with pytest.raises(zckpt.CheckpointError, match=r"Only a part of 'optim/state/body\.weight'"):
        zckpt.save(tmp_path / "c", trained(0, 1), exclude="*/exp_avg_sq")


def test_a_module_that_cannot_be_saved_may_be_excluded_but_is_not_dropped_unasked(tmp_path):
    state = {"models": dict(trained(0, 0)["model"].items())}
    state["models"]["body"].to("meta")
    with pytest.raises(zckpt.CheckpointError, match="is a meta tensor"):
        zckpt.save(tmp_path / "c", state, include="*/weight")
    zckpt.save(tmp_path / "c", state, exclude="models/body")
    assert list(zckpt.open(tmp_path / "c").state["models"]) == ["head"]
