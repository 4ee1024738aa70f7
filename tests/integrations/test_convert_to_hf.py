import pytest
import torch
from safetensors.torch import load_file

import zckpt
from tests.integrations.test_save_pretrained import assert_opens_as, build


@pytest.mark.parametrize("kind", ["t5", "gpt2", "llama"])
def test_a_converted_checkpoint_has_the_tensors_of_transformers_own_file(tmp_path, kind):
    model = build(kind)
    model.save_pretrained(tmp_path / "base")
    zckpt.save(tmp_path / "saved", {"model": model})
    zckpt.convert(
        tmp_path / "saved", tmp_path / "out", to="hf", subtree="model", config_from=tmp_path / "base", drop_ties=True
    )
    ours, stock = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "base"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert_opens_as(tmp_path / "out", model)


@pytest.mark.parametrize("step", [1, -1])
def test_any_of_the_tied_names_will_do(tmp_path, step):
    model = build("t5")
    model.config.save_pretrained(tmp_path / "base")
    zckpt.save(tmp_path / "saved", dict(sorted(model.state_dict().items())[::step]))
    zckpt.convert(tmp_path / "saved", tmp_path / "out", to="hf", config_from=tmp_path / "base", drop_ties=True)
    assert_opens_as(tmp_path / "out", model)
