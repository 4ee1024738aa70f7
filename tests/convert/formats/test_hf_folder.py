import json
import os
import shutil

import numpy as np
import pytest

import zckpt
from tests.convert.samples import plain, random_array, saved

INDEX = "model.safetensors.index.json"
STATE = {name: random_array("uint8", (size,), size) for name, size in {"a": 600, "b": 424, "c": 3000, "d": 1}.items()}


@pytest.fixture
def sharded(tmp_path):
    zckpt.save(tmp_path / "source", STATE)
    zckpt.convert(tmp_path / "source", tmp_path / "hf", to="hf", max_shard_size="1KiB")
    return tmp_path / "hf"


def test_shards_fill_up_to_the_limit(sharded):
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 3)]
    expected = {"metadata": {"total_size": 4025}, "weight_map": dict(zip("abcd", shards, strict=True))}
    assert json.loads((sharded / INDEX).read_text()) == expected


@pytest.mark.parametrize("name", ["", INDEX])
def test_a_folder_of_links_is_read_as_the_hub_caches_it(sharded, tmp_path, name):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(sharded.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(sharded / f"blob{number}"))
    zckpt.convert(snapshot / name, tmp_path / "out")
    assert saved(tmp_path / "out") == plain(STATE)


def test_files_that_are_not_weights_are_mentioned(sharded, tmp_path, caplog):
    (sharded / "config.json").write_text("{}")
    zckpt.convert(sharded, tmp_path / "out")
    assert caplog.messages == [f"Only the weights of {sharded} are converted, not 'config.json'."]


@pytest.mark.parametrize(
    ("name", "shard", "words"),
    [
        ("d", "../outside.safetensors", "does not lie inside"),
        ("d", "{tmp}/outside.safetensors", "does not lie inside"),
        ("d", "gone.safetensors", "which is missing"),
        ("b", "model-00002-of-00003.safetensors", "belongs in"),
        ("e", "model-00002-of-00003.safetensors", "'e', which the shards do not hold"),
    ],
)
def test_a_wrong_index_is_refused(sharded, tmp_path, name, shard, words):
    shutil.copy(sharded / "model-00003-of-00003.safetensors", tmp_path / "outside.safetensors")
    index = json.loads((sharded / INDEX).read_text())
    index["weight_map"][name] = shard.format(tmp=tmp_path)
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(zckpt.CorruptCheckpointError, match=words):
        zckpt.convert(sharded, tmp_path / "out")


def test_shards_without_their_index_are_refused(sharded, tmp_path):
    (sharded / INDEX).unlink()
    with pytest.raises(zckpt.CorruptCheckpointError, match="not their index"):
        zckpt.convert(sharded, tmp_path / "out")


def tiny_gpt2():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "n_positions": 8, "n_embd": 12, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def through_eight_ranks(source, tmp_path):
    zckpt.convert(source, tmp_path / "one", packed=True)
    zckpt.reshard(tmp_path / "one", tmp_path / "eight", world_size=8, rechunk=True)
    assert len(zckpt.open(tmp_path / "eight").regions("transformer.wte.weight")) == 8
    zckpt.convert(tmp_path / "eight", tmp_path / "out.safetensors")
    return tmp_path / "out.safetensors"


def bits(*files):
    from safetensors.numpy import load_file

    return {name: plain(array) for file in files for name, array in load_file(file).items()}


def test_a_sharded_model_goes_through_eight_ranks_bit_for_bit(tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    tiny_gpt2().save_pretrained(tmp_path / "hf", max_shard_size=4000)
    shards = list((tmp_path / "hf").glob("*.safetensors"))
    assert len(shards) > 1
    assert bits(through_eight_ranks(tmp_path / "hf", tmp_path)) == bits(*shards)


@pytest.mark.skipif(os.environ.get("ZCKPT_TEST_PRETRAINED") != "1", reason="set ZCKPT_TEST_PRETRAINED=1 to download")
def test_distilgpt2_goes_through_eight_ranks_bit_for_bit(tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    source = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    result = through_eight_ranks(source, tmp_path)
    is_equal = bits(result) == bits(source)  # pytest would take minutes to show a difference
    assert is_equal
    with safe_open(source, "np") as before, safe_open(result, "np") as after:
        assert before.metadata() == after.metadata()


def test_a_model_trained_under_fsdp2_loads_with_from_pretrained(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tests.support.ranks import on_ranks

    tokens, model = torch.arange(8).reshape(1, 8), tiny_gpt2().eval()
    untrained = model(tokens).logits

    def train(rank, model):
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.transformer.h[0])
        optim = torch.optim.AdamW(fully_shard(model).parameters(), lr=0.01)
        for _ in range(2):
            model(tokens + rank, labels=tokens).loss.backward()
            optim.step()
            optim.zero_grad()
        zckpt.save(tmp_path / "ckpt", {"model": model, "optim": optim}, step=2, packed=True)
        with torch.no_grad():
            return model(tokens).logits.numpy()

    trained = on_ranks(2, train, model)[0]
    assert not np.allclose(trained, untrained.detach().numpy())
    for folder, size in ((tmp_path / "single", None), (tmp_path / "sharded", "4KB")):
        model.config.save_pretrained(folder)
        zckpt.convert(tmp_path / "ckpt", folder, to="hf", subtree="model", max_shard_size=size)
        assert (folder / INDEX).exists() == bool(size)
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        with torch.no_grad():
            np.testing.assert_array_equal(loaded(tokens).logits.numpy(), trained)


def test_shards_that_the_index_does_not_list_are_mentioned(sharded, tmp_path, caplog):
    shutil.copy(sharded / "model-00003-of-00003.safetensors", sharded / "model-00004-of-00004.safetensors")
    zckpt.convert(sharded, tmp_path / "out")
    assert caplog.messages == [f"Only the weights of {sharded} are converted, not 'model-00004-of-00004.safetensors'."]


def test_shards_that_are_left_out_are_counted(sharded, tmp_path, caplog):
    zckpt.convert(sharded / INDEX, tmp_path / "all")
    assert "shards" not in caplog.text.replace(str(tmp_path), "")
    zckpt.convert(sharded / "model-00002-of-00003.safetensors", tmp_path / "one")
    assert "only 1 of a model's 3 shards" in caplog.text
    index = json.loads((sharded / INDEX).read_text())
    del index["weight_map"]["d"]
    (sharded / INDEX).write_text(json.dumps(index))
    zckpt.convert(sharded / INDEX, tmp_path / "two")
    assert "only 2 of a model's 3 shards" in caplog.text


def test_a_models_config_is_not_called_damaged(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(zckpt.CheckpointError, match="name the folder"):
        zckpt.convert(tmp_path / "config.json", tmp_path / "out")
