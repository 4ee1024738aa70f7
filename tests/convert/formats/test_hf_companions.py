"""`config_from` and `drop_ties`. That `from_pretrained` opens the result is tested in tests/integrations."""

import json
import os

import numpy as np
import pytest

import zckpt

library = pytest.importorskip("safetensors.numpy")

CONFIG = {"torch_dtype": "float32", "text_config": {"model_type": "t", "dtype": "float32"}, "other": {"dtype": "int8"}}


@pytest.fixture
def folder(tmp_path):
    table = np.arange(6, dtype=np.float32)
    zckpt.save(tmp_path / "saved", {"embed": table, "norm": np.ones(2, np.float32), "head": table})
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "spiece.model", "pytorch_model.bin", "pytorch_model.bin.index.json", ".hidden.json"):
        (tmp_path / "base" / name).write_text(name)
    return tmp_path


def convert(folder, **options):
    zckpt.convert(folder / "saved", folder / "out", **{"to": "hf", "config_from": folder / "base"} | options)


def test_the_small_files_are_copied_and_the_old_weights_are_not(folder):
    convert(folder)
    names = ["config.json", "spiece.model", "tokenizer.json"]
    assert set(os.listdir(folder / "out")) == {*names, "model.safetensors"}
    assert all((folder / "out" / name).read_bytes() == (folder / "base" / name).read_bytes() for name in names)
    assert set(library.load_file(folder / "out/model.safetensors")) == {"embed", "norm", "head"}


def test_the_configuration_follows_a_cast(folder):
    convert(folder, dtype="float16")
    assert (folder / "out/config.json").read_text().split() == json.dumps(CONFIG, indent=2).replace("32", "16").split()


def test_the_configuration_never_names_8_bit_floats(folder):
    convert(folder, dtype="float8_e4m3fn")
    assert json.loads((folder / "out/config.json").read_text()) == CONFIG


@pytest.mark.parametrize("limit", [8, 1000])
def test_a_tie_is_stored_once_and_comes_back(folder, limit):
    convert(folder, drop_ties=True, max_shard_size=limit)
    assert {name for file in folder.glob("out/*.safetensors") for name in library.load_file(file)} == {"embed", "norm"}
    zckpt.convert(folder / "out", folder / "back")
    assert zckpt.open(folder / "back")["head"][...].tolist() == list(range(6))


def test_another_configuration_is_replaced_only_with_overwrite(folder):
    (folder / "out").mkdir()
    (folder / "out/config.json").write_text("{}")
    with pytest.raises(zckpt.CheckpointExistsError, match=r"config\.json is taken"):
        convert(folder)
    convert(folder, overwrite=True)
    assert json.loads((folder / "out/config.json").read_text()) == CONFIG


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (None, {}, "has no config.json"),
        ("[1", {}, "config.json"),
        ('{"tie_word_embeddings": false}', {"drop_ties": True}, "ties no weights"),
        ("{}", {"to": "npz"}, "config_from applies to the format hf"),
        ("{}", {"to": "npz", "config_from": None, "drop_ties": True}, "drop_ties applies to the format hf"),
    ],
)
def test_what_does_not_go_together_is_refused(folder, config, options, message):
    (folder / "base/config.json").unlink()
    if config:
        (folder / "base/config.json").write_text(config)
    with pytest.raises(zckpt.CheckpointError, match=message):
        convert(folder, **options)
    assert sorted(os.listdir(folder)) == ["base", "saved"]
