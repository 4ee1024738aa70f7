import torch
from transformers import MixtralConfig, MixtralForCausalLM

import zckpt
from tests.support.pages import recipes


def test_the_documented_recipe_stacks_the_experts_of_mixtrals_own_files(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=32, num_hidden_layers=2, num_local_experts=12, **sizes)
    MixtralForCausalLM(config).save_pretrained(tmp_path)
    assert "model.layers.1.block_sparse_moe.experts.11.w3.weight" in zckpt.open(tmp_path)

    model = MixtralForCausalLM(config)
    stack_experts = recipes("deriving.md")["stack_experts"]
    zckpt.load(tmp_path, {"model": model}, derive=stack_experts, rename={"block_sparse_moe": "mlp"})
    expected = MixtralForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
