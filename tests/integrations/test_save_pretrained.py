"""The right answers are the files of transformers' own `save_pretrained`, and what `from_pretrained` makes of ours."""

import copy
import importlib
import json
import logging
import os
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import core_model_loading as loading

import zckpt
from tests.support.ranks import on_ranks
from zckpt.integrations.transformers import save_pretrained

DECODER = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 3}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 67, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 67, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1}),
}


def build(kind, **changes):
    name, settings = MODELS[kind]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    return cls(cls.config_class(**settings | changes))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stock_files(model, folder):
    copy.deepcopy(model).save_pretrained(folder)
    return files_of(folder)


def assert_opens_as(folder, model):
    opened, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)


def fsdp(model, **options):
    for layer in model.modules():
        if type(layer).__name__.endswith(("DecoderLayer", "Block")) and "Moe" not in type(layer).__name__:
            fully_shard(layer, **options)
    return fully_shard(model, **options)


def tensor_parallel(model, mesh):
    for layer in model.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, mesh, plan)
    return model


def cut_along(model, axis, mesh):
    """Shard every parameter, as expert or tensor parallelism might."""
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            placed = distribute_tensor(param.detach(), mesh, [Shard(min(axis, param.ndim - 1))], src_data_rank=None)
            setattr(module, name, torch.nn.Parameter(placed))
    return model


def with_conversions(model):
    """As if `from_pretrained` had converted these weights in every way that only rearranges elements."""
    model._weight_conversions = [
        loading.WeightConverter("q_proj.weight", "q_proj.weight", [loading.PermuteForRope()]),
        loading.WeightConverter("o_proj.weight", "o_proj.weight", [loading.Transpose(0, 1)]),
        loading.WeightConverter("down_proj.weight", "down_proj.weight", [loading.Interleave(1)]),
        loading.WeightConverter("kv.weight", ["k_proj.weight", "v_proj.weight"], [loading.Chunk(0)]),
    ]
    return model


def after_forward(model):
    """FSDP2 leaves the root's parameters gathered."""
    model(torch.tensor([[1, 2]]))
    return model


def export_in_every_way(rank, root):
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    models = {
        "llama/plain": build("llama"),
        "llama/compiled ddp": torch.compile(torch.nn.parallel.DistributedDataParallel(build("llama"))),
        "llama/hsdp": fsdp(build("llama"), mesh=grid),
        "llama/after forward": after_forward(fsdp(build("llama"), mesh=line)),
        "llama/tp": tensor_parallel(build("llama"), line),
        "llama/fsdp over tp": fsdp(tensor_parallel(build("llama"), grid["inner"]), mesh=grid["outer"]),
        **{f"{kind}/fsdp": fsdp(build(kind), mesh=line) for kind in MODELS},
        **{f"mixtral/axis {axis}": cut_along(build("mixtral"), axis, line) for axis in (1, 2)},
    }
    for axis in (0, 1):
        models[f"converted/axis {axis}"] = cut_along(
            with_conversions(build("llama", tie_word_embeddings=False)), axis, line
        )
    for name, model in models.items():
        save_pretrained(model, root / name)
    save_pretrained(models["mixtral/fsdp"], root / "sharded", max_shard_size="20KB", dtype=torch.bfloat16)
    fsdp1 = FullyShardedDataParallel(build("llama"), device_id=torch.device("cpu"))
    save_pretrained(fsdp1, root / "fsdp1", max_shard_size="20KB")

    unequal = build("llama")
    unequal.model.norm.weight.data[0] += rank == 2
    with pytest.raises(zckpt.ReplicaMismatchError, match=r"'model.norm.weight' \(rank 0 and rank 2\)"):
        save_pretrained(unequal, root / "refused")
    with pytest.raises(zckpt.CheckpointError, match="not a PreTrainedModel"):
        save_pretrained(torch.nn.Linear(1, 1) if rank == 3 else unequal, root / "refused")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    on_ranks(4, export_in_every_way, root, timeout=600, group_timeout=500)
    return root


@pytest.mark.parametrize("kind", MODELS)
def test_the_files_are_byte_for_byte_those_of_transformers(exported, tmp_path, kind):
    expected = stock_files(build(kind), tmp_path)
    for folder in (exported / kind).iterdir():
        assert files_of(folder) == expected, folder.name
    assert_opens_as(exported / kind / "fsdp", build(kind))


@pytest.mark.parametrize("axis", [0, 1])
def test_conversions_that_rearrange_elements_are_reversed(exported, tmp_path, axis):
    expected = stock_files(with_conversions(build("llama", tie_word_embeddings=False)), tmp_path)
    assert "model.layers.0.self_attn.kv.weight" in load_file(tmp_path / "model.safetensors")
    assert files_of(exported / f"converted/axis {axis}") == expected


def test_memory_that_numpy_cannot_see_is_read_as_a_devices_is(tmp_path):
    model = with_conversions(build("llama", tie_word_embeddings=False))
    expected = stock_files(model, tmp_path / "stock")
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(torch._neg_view(-module.weight.detach()))
    assert model.lm_head.weight.is_neg()
    save_pretrained(model, tmp_path / "ours")
    assert files_of(tmp_path / "ours") == expected


def test_shards_and_a_cast(exported, tmp_path):
    model = build("mixtral").to(torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    ours, stock = (
        json.loads((one / "model.safetensors.index.json").read_text()) for one in (exported / "sharded", tmp_path)
    )
    assert ours["metadata"] == stock["metadata"]
    assert ours["weight_map"].keys() == stock["weight_map"].keys()
    assert len(set(ours["weight_map"].values())) == 4
    assert_opens_as(exported / "sharded", model)


def test_fsdp1_is_exported_and_counted_whole(exported):
    assert_opens_as(exported / "fsdp1", build("llama"))
    index = json.loads((exported / "fsdp1/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_parameters"] == build("llama").num_parameters()


def test_a_refusal_leaves_nothing(exported):
    assert [name for name in os.listdir(exported) if "refused" in name] == []


def test_a_cast_spares_what_from_pretrained_keeps_in_float32(tmp_path):
    model = build("t5")
    save_pretrained(model, tmp_path, dtype="float16")
    assert model.config.dtype is None
    model.save_pretrained(tmp_path / "stock")
    expected = type(model).from_pretrained(tmp_path / "stock", dtype=torch.float16)
    assert {param.dtype for param in expected.parameters()} == {torch.float16, torch.float32}
    assert_opens_as(tmp_path, expected)


def test_an_overflow_is_named(tmp_path, caplog):
    model = build("llama")
    model.model.norm.weight.data[3] = 1e6
    with caplog.at_level(logging.WARNING, "zckpt"):
        save_pretrained(model, tmp_path, dtype="float16")
    assert "inf or NaN in 'model.norm.weight'" in caplog.text


def test_a_tie_that_the_configuration_does_not_know_is_written_twice(tmp_path):
    model = build("llama", tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    save_pretrained(model, tmp_path)
    assert_opens_as(tmp_path, model)


def test_a_broken_tie_keeps_both_values(tmp_path):
    model = build("llama")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    save_pretrained(model, tmp_path)
    assert_opens_as(tmp_path, model)


class Doubling(loading.ConversionOps):
    def convert(self, input_dict, source_patterns, target_patterns, **kwargs):
        return {target_patterns[0]: 2 * next(iter(input_dict.values()))[0]}

    @property
    def reverse_op(self):
        return self


def test_a_conversion_that_computes_is_not_reversed(tmp_path, caplog):
    model = build("mixtral")
    model._weight_conversions = [loading.WeightConverter("half.weight", "q_proj.weight", [Doubling()])]
    with caplog.at_level(logging.WARNING, "zckpt"):
        save_pretrained(model, tmp_path)
    assert "written as the model has them" in caplog.text
    assert_opens_as(tmp_path, model)


def test_it_is_refused_if_from_pretrained_would_compute_again(tmp_path, monkeypatch):
    mapping = [loading.WeightConverter("q_proj.weight", "q_proj.weight", [Doubling()])]
    module = importlib.import_module("transformers.conversion_mapping")
    monkeypatch.setattr(module, "get_model_conversion_mapping", lambda *_, **__: mapping)
    with pytest.raises(zckpt.CheckpointError, match=r"would convert 'model.layers.0.self_attn.q_proj.weight' again"):
        save_pretrained(build("llama"), tmp_path)


def test_a_model_with_code_of_its_own_takes_it_along(tmp_path, monkeypatch):
    (tmp_path / "modeling_own.py").write_text(
        "import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n"
        "Own.register_for_auto_class('AutoModel')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("modeling_own").Own(build("llama").config)
    save_pretrained(model, tmp_path / "ours")
    assert files_of(tmp_path / "ours") == stock_files(model, tmp_path / "stock")
    del sys.modules["modeling_own"]


def test_peft_adapters_are_refused_until_they_are_merged(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for one in (model, model.get_base_model()):
        with pytest.raises(zckpt.CheckpointError, match="merge_and_unload"):
            save_pretrained(one, tmp_path)
    merged = model.merge_and_unload()
    save_pretrained(merged, tmp_path)
    assert_opens_as(tmp_path, merged)


def test_quantized_weights_are_refused_by_name(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model = build("llama", tie_word_embeddings=False)
    quantization.quantize_(model.model.layers[1].mlp, quantization.Int8WeightOnlyConfig())
    with pytest.raises(zckpt.CheckpointError, match=r"'model.layers.1.mlp.gate_proj.weight' is not a plain tensor"):
        save_pretrained(model, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"dtype": "float8_e4m3fn"}, "cannot build a model"),
        ({"max_shard_size": "big"}, "max_shard_size is 'big'"),
        ({"folder": __file__}, "is not a folder"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(zckpt.CheckpointError, match=message):
        save_pretrained(build("gpt2"), **{"folder": tmp_path} | arguments)
    assert not os.listdir(tmp_path)


def test_a_name_that_transformers_has_lost_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr(loading, "revert_weight_conversion")
    with pytest.raises(zckpt.CheckpointError, match="needs revert_weight_conversion of transformers"):
        save_pretrained(build("gpt2"), tmp_path)
