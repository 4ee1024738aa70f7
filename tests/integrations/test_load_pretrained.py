"""`load_pretrained`. The right answer is that of transformers' own `from_pretrained`."""

import json
import os
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers import AutoModelForSequenceClassification as Classifier
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk, Interleave, Transpose, WeightConverter

import zckpt
from tests.support.minio import BUCKET
from tests.support.ranks import on_ranks
from zckpt.integrations.transformers import load_pretrained, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TOKENS = torch.tensor([[5, 9, 2, 17, 30, 11]])
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(**options):
    return transformers.LlamaConfig(**SIZES, **options)


def mixtral():
    """With more than ten experts, whose names do not sort as their numbers do."""
    return transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=11)


def write(folder, config, auto=AutoModelForCausalLM, change=None, **options):
    """A model's folder, with random values in every parameter. `change` edits the file's tensors."""
    torch.manual_seed(0)
    model = auto.from_config(config)
    for param in model.parameters():
        nn.init.normal_(param, std=0.3)
    model.save_pretrained(folder, **options)
    if change:
        tensors = load_file(folder / "model.safetensors")
        save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def on_meta(folder, auto=AutoModelForCausalLM, dtype=torch.float32, **options):
    config = AutoConfig.from_pretrained(folder, **options)
    with torch.device("meta"):
        return auto.from_config(config, dtype=dtype).eval()


def sharded(model):
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module)
    return fully_shard(model)


def tensors_of(model):
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for name, tensor in named}


def assert_same(model, expected):
    torch.testing.assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)


def is_on_meta(model):
    return all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def weight_bytes(folder):
    return sum(os.path.getsize(path) for path in folder.glob("*.safetensors"))


HUB_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": AutoModelForCausalLM,
    "openai-community/gpt2": AutoModelForCausalLM,
    "google-t5/t5-small": AutoModelForSeq2SeqLM,
}


def logits_of(model):
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **inputs).logits


@pytest.mark.timeout(900)
def test_models_go_from_the_hub_into_fsdp2_and_back_out_no_larger(tmp_path):
    def run(rank):
        warnings.simplefilter("error", RuntimeWarning)
        found = {}
        for name, auto in HUB_MODELS.items():
            model = sharded(on_meta(name, auto, AutoConfig.from_pretrained(name).dtype or torch.float32))
            report = load_pretrained(model, name)
            save_pretrained(model, tmp_path / name)
            found[name] = logits_of(model), model.generation_config.to_diff_dict(), report.bytes
        return found

    ranks = on_ranks(3, run, timeout=800, group_timeout=600)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as on the ranks, so that sums are taken in the same order
    for name, auto in HUB_MODELS.items():
        expected = auto.from_pretrained(name)
        expected_logits = logits_of(expected)
        original = os.path.getsize(transformers.utils.cached_file(name, "model.safetensors"))
        for logits, generation, nbytes in (found[name] for found in ranks):
            assert torch.equal(logits, expected_logits)
            assert generation == expected.generation_config.to_diff_dict()
            assert nbytes < 0.35 * original
        assert weight_bytes(tmp_path / name) <= original
        assert_same(auto.from_pretrained(tmp_path / name), expected)
    torch.set_num_threads(threads)


@pytest.mark.timeout(600)
def test_flan_t5_loads_once_its_head_is_untied_as_the_error_says():
    name = "google/flan-t5-small"
    model = on_meta(name, AutoModelForSeq2SeqLM)
    with pytest.raises(zckpt.StateMismatchError, match=r"'lm_head\.weight' are one tensor") as caught:
        load_pretrained(model, name)
    exec(str(caught.value).partition("as in: ")[2], {"model": model, "torch": torch})
    load_pretrained(model, name)
    assert_same(model, AutoModelForSeq2SeqLM.from_pretrained(name))


def test_sharded_models_get_stacked_experts_and_one_new_head(tmp_path):
    experts = write(tmp_path / "mixtral", mixtral(), max_shard_size="20KB")
    dense = write(tmp_path / "llama", llama(tie_word_embeddings=True))

    def run(rank):
        model = sharded(on_meta(experts))
        report = load_pretrained(model, experts)
        expected = AutoModelForCausalLM.from_pretrained(experts)
        assert_same(model, expected)
        assert torch.equal(logits_of(model), logits_of(expected))
        assert report.bytes < 0.6 * weight_bytes(experts)

        model, plan = on_meta(dense), {"up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(model.model.layers[0].mlp, init_device_mesh("cpu", (2,)), plan)
        load_pretrained(model, dense)
        assert_same(model, AutoModelForCausalLM.from_pretrained(dense))

        heads = []
        for shard in (sharded, lambda model: model):
            torch.manual_seed(rank)
            model = shard(on_meta(dense, Classifier, num_labels=101))
            with pytest.warns(RuntimeWarning, match="lacks 'score.weight'. They are newly initialized"):
                assert load_pretrained(model, dense).missing == ("model/score.weight",)
            heads.append(tensors_of(model)["score.weight"].detach())

        model = AutoModelForCausalLM.from_config(llama(tie_word_embeddings=True))
        model.model.rotary_emb.inv_freq.zero_()
        load_pretrained(nn.parallel.DistributedDataParallel(model), dense)
        assert_same(model, AutoModelForCausalLM.from_pretrained(dense))
        return heads

    first, *others = [head for heads in on_ranks(2, run) for head in heads]
    assert all(torch.equal(head, first) for head in others)
    assert len(first.unique(dim=0)) == 101
    assert first.std().item() == pytest.approx(llama().initializer_range, rel=0.1)


def losses_of(model, optim):
    losses = []
    for _ in range(3):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optim.step()
        optim.zero_grad()
        losses.append(loss.item())
    return losses


def test_training_pipeline_stages_a_larger_vocabulary_and_fsdp1(tmp_path):
    tied = write(tmp_path / "tied", llama(tie_word_embeddings=True))
    unequal = write(tmp_path / "unequal", llama(tie_word_embeddings=True), change=with_head(1))

    def run(rank):
        warnings.simplefilter("error", RuntimeWarning)
        model, expected = sharded(on_meta(tied)), sharded(AutoModelForCausalLM.from_pretrained(tied))
        optim = torch.optim.AdamW(model.parameters())
        with pytest.raises(zckpt.StateMismatchError, match="before you shard the model"):
            load_pretrained(model, unequal)
        load_pretrained(model, tied)
        assert losses_of(model, optim) == losses_of(expected, torch.optim.AdamW(expected.parameters()))

        whole = tensors_of(AutoModelForCausalLM.from_pretrained(tied))
        stage = on_meta(tied)
        stage.model.layers[1 - rank] = None
        if rank == 0:
            stage.model.norm = stage.lm_head = None
        else:
            stage.model.embed_tokens = None
        load_pretrained(stage, tied)
        assert all(torch.equal(tensor, whole[name]) for name, tensor in tensors_of(stage).items())

        model = sharded(on_meta(tied, vocab_size=64))
        with pytest.warns(RuntimeWarning, match="pad=True"):
            report = load_pretrained(model, tied, ignore_mismatched_sizes=True)
        zckpt.load(report.path, {"model": model}, include=report.mismatched, pad=True, cast=True)
        old, new = tensors_of(model)["lm_head.weight"].split(37)
        assert torch.equal(old, whole["lm_head.weight"])
        assert 0 < new.abs().max() < 0.1

        model = FullyShardedDataParallel(AutoModelForCausalLM.from_pretrained(tied), device_id=torch.device("cpu"))
        with pytest.raises(zckpt.CheckpointError, match="inside FSDP1"):
            load_pretrained(model, tied)

    on_ranks(2, run)


def test_a_tie_that_the_model_has_lost_is_named(tmp_path):
    model = on_meta(write(tmp_path, llama(tie_word_embeddings=True)))
    model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
    with pytest.warns(RuntimeWarning, match="will drift apart in training"):
        load_pretrained(model, tmp_path)
    assert_same(model, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_weights_that_from_pretrained_keeps_in_float32_are_named(tmp_path):
    write(tmp_path, transformers.T5Config(vocab_size=37, d_model=8, d_ff=8, num_layers=1), AutoModelForSeq2SeqLM)
    with pytest.warns(RuntimeWarning, match=r"wo\.weight' in float16, which from_pretrained would keep in float32"):
        load_pretrained(on_meta(tmp_path, AutoModelForSeq2SeqLM, torch.float16), tmp_path)
    model = on_meta(tmp_path, AutoModelForSeq2SeqLM, torch.float16)
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[-1].DenseReluDense.wo.float()
    load_pretrained(model, tmp_path)
    assert_same(model, AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=torch.float16))


def test_peft_adapters_are_refused_in_the_model_and_named_in_the_source(tmp_path):
    peft = pytest.importorskip("peft")
    write(tmp_path, llama())
    model = peft.get_peft_model(AutoModelForCausalLM.from_config(llama()), peft.LoraConfig(target_modules=["q_proj"]))
    for one in (model, model.get_base_model()):
        with pytest.raises(zckpt.CheckpointError, match="add the adapters then"):
            load_pretrained(one, tmp_path)
    model.save_pretrained(tmp_path)
    with pytest.warns(RuntimeWarning, match="also has a PEFT adapter"):
        load_pretrained(on_meta(tmp_path), tmp_path)


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def adding(name, make):
    return lambda tensors: tensors | {name: make(tensors)}


def with_head(offset):
    return adding("lm_head.weight", lambda tensors: tensors["model.embed_tokens.weight"] + offset)


@pytest.mark.parametrize(
    ("config", "saved_as", "loaded_as", "change"),
    [
        (llama(tie_word_embeddings=True), AutoModel, AutoModelForCausalLM, None),
        (llama(tie_word_embeddings=True), AutoModelForCausalLM, AutoModel, None),
        (llama(tie_word_embeddings=True), None, None, renaming("model.embed_tokens", "lm_head")),
        (llama(tie_word_embeddings=True), None, None, with_head(0)),
        (llama(), None, None, adding("model.layers.0.self_attn.rotary_emb.inv_freq", lambda _: torch.ones(2))),
        (llama(), None, None, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()}),
        (transformers.BertConfig(**SIZES), AutoModel, AutoModel, renaming("LayerNorm.weight", "LayerNorm.gamma")),
    ],
    ids=["add-prefix", "drop-prefix", "head-only", "both-ties", "obsolete", "dtype", "legacy"],
)
def test_a_file_loads_as_with_from_pretrained(tmp_path, config, saved_as, loaded_as, change):
    write(tmp_path, config, saved_as or AutoModelForCausalLM, change)
    auto = loaded_as or AutoModelForCausalLM
    model = on_meta(tmp_path, auto)
    params = list(model.parameters())
    load_pretrained(model, tmp_path)
    assert_same(model, auto.from_pretrained(tmp_path, dtype=torch.float32))
    assert list(map(id, model.parameters())) == list(map(id, params))


def test_wrappers_a_subfolder_and_the_generation_config(tmp_path):
    write(tmp_path / "inner", llama())
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(tmp_path / "inner")
    model = on_meta(tmp_path / "inner")
    layer = model.model.layers[0]
    model.model.layers[0] = checkpoint_wrapper(layer)
    load_pretrained(torch.compile(model), tmp_path, subfolder="inner")
    model.model.layers[0] = layer
    assert_same(model, AutoModelForCausalLM.from_pretrained(tmp_path / "inner"))
    assert model.generation_config.max_new_tokens == 7


def test_a_folder_in_an_object_store_and_one_of_torch_files(tmp_path, s3):
    expected = AutoModelForCausalLM.from_pretrained(write(tmp_path, llama(tie_word_embeddings=True)))
    (tmp_path / "model.safetensors").unlink()
    torch.save(expected.state_dict(), tmp_path / "pytorch_model.bin")
    for name in ("config.json", "pytorch_model.bin"):
        s3.request("PUT", f"/{BUCKET}/pretrained/{name}", body=(tmp_path / name).read_bytes())
    for source in (f"s3://{BUCKET}/pretrained", tmp_path / "pytorch_model.bin"):
        load_pretrained(model := on_meta(tmp_path), source, storage_options=s3.options)
        assert_same(model, expected)


def test_a_training_checkpoint_is_a_source_too(tmp_path):
    expected = AutoModelForCausalLM.from_pretrained(write(tmp_path / "hf", mixtral()))
    optim = torch.optim.AdamW(expected.parameters())
    expected(TOKENS, labels=TOKENS).loss.backward()
    optim.step()
    zckpt.save(tmp_path / "step", {"model": expected, "optim": optim, "step": 1})
    load_pretrained(model := on_meta(tmp_path / "hf"), tmp_path / "step")
    assert_same(model, expected)


def test_a_head_of_another_size_is_refused_or_on_request_initialized(tmp_path):
    write(tmp_path, llama(num_labels=2), Classifier)
    model = on_meta(tmp_path, Classifier, num_labels=3)
    with pytest.raises(zckpt.StateMismatchError, match=r"score.weight: \[3, 16\] in the model, \[2, 16\]"):
        load_pretrained(model, tmp_path)
    with pytest.warns(RuntimeWarning, match="'score.weight' in another shape"):
        load_pretrained(model, tmp_path, ignore_mismatched_sizes=True)
    assert 0 < model.score.weight.abs().max() < 0.1


def test_weights_that_the_model_has_no_place_for_are_named(tmp_path):
    write(tmp_path, llama())
    with pytest.warns(RuntimeWarning, match="has 'lm_head.weight', for which LlamaModel has no place"):
        assert load_pretrained(on_meta(tmp_path, AutoModel), tmp_path).unexpected == ("model/lm_head.weight",)


def quantized_config(folder, model):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))


def truncated(folder, model):
    os.truncate(folder / "model.safetensors", weight_bytes(folder) - 1)


def unknown_buffer(folder, model):
    model.model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)


@pytest.mark.parametrize(
    ("change", "spoil", "text"),
    [
        (with_head(1), None, "one tensor in the state, but differ"),
        (renaming("model.", "other."), None, "does not hold the weights of this LlamaForCausalLM"),
        (adding("model.norm.weight", lambda _: torch.ones(16, dtype=torch.int8)), None, "seems to be quantized"),
        (None, quantized_config, "quantized with awq"),
        (None, truncated, "model.safetensors"),
        (None, unknown_buffer, "'model.table' are on the meta device and not in the checkpoint"),
    ],
    ids=["unequal-ties", "another-model", "integers", "quantized", "truncated", "unknown-buffer"],
)
def test_what_would_be_wrong_is_refused_and_the_model_stays_on_meta(tmp_path, change, spoil, text):
    model = on_meta(write(tmp_path, llama(tie_word_embeddings=True), change=change))
    if spoil:
        spoil(tmp_path, model)
    with pytest.raises(zckpt.CheckpointError, match=text):
        load_pretrained(model, tmp_path)
    assert is_on_meta(model)


def test_splits_and_transpositions_are_followed_and_other_conversions_refused(tmp_path):
    def fuse(tensors):
        for mlp in ("model.layers.0.mlp.", "model.layers.1.mlp."):
            parts = [tensors.pop(f"{mlp}{name}_proj.weight") for name in ("gate", "up")]
            tensors[f"{mlp}fused.weight"] = torch.cat(parts).T.contiguous()
        return tensors

    def model_class(name, operations):
        rule = WeightConverter("fused.weight", ["gate_proj.weight", "up_proj.weight"], operations)
        register_checkpoint_conversion_mapping(name, [rule], overwrite=True)
        return type(name, (transformers.LlamaForCausalLM,), {})

    write(tmp_path, llama(), change=fuse)
    followed = model_class("FusedLlama", [Transpose(), Chunk()])
    with torch.device("meta"):
        model, refused = followed(llama()), model_class("InterleavedLlama", [Interleave(), Chunk()])(llama())
    load_pretrained(model, tmp_path)
    assert_same(model, followed.from_pretrained(tmp_path))
    with pytest.raises(zckpt.CheckpointError, match=r"layers\.0\.mlp\.gate_proj\.weight.* by Interleave and Chunk"):
        load_pretrained(refused, tmp_path)


def test_the_model_of_a_saved_deepspeed_engine_is_found(tmp_path):
    saved, model = (AutoModelForCausalLM.from_config(llama()) for _ in range(2))
    zckpt.save(tmp_path / "step", {"engine": {"model": saved, "global_steps": 3}})
    load_pretrained(model, tmp_path / "step")
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_the_placeholders_of_zero_3_are_not_taken_for_other_sizes(tmp_path):
    model = AutoModelForCausalLM.from_config(llama())
    for param in model.parameters():
        param.ds_shape, param.data = param.shape, torch.empty(0)
    with pytest.raises(zckpt.CheckpointError, match="ZeRO-3"):
        load_pretrained(model, write(tmp_path, llama()), ignore_mismatched_sizes=True)
