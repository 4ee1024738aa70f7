import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.cli.files import flip


def test_reshard_links_the_chunks_unless_it_rechunks(cli, small):
    assert cli("reshard", "small", "two", "--world-size", 2, "--json").json["world_size"] == 2
    assert os.path.samefile("small/arrays/model/weight/c.1.0", "two/arrays/model/weight/c.1.0")
    assert np.array_equal(zckpt.open("two").read_rank(1)["model/weight"], small["model"]["weight"][4:])
    assert "pass --overwrite" in cli("reshard", "small", "two", "--world-size", 2, status=1).err
    cli("reshard", "small", "two", "--world-size", 2, "--axis", -1, "--rechunk", "--overwrite")
    assert zckpt.open("two")["model/weight"].chunks == (8, 6)
    cli("diff", "small", "two")


def test_reshard_takes_a_mesh(cli, small):
    cli("reshard", "small", "mesh", "--world-size", 6, "--mesh", "2,3", "--axis", "none,1")
    assert zckpt.open("mesh").regions("model/weight")[1] == zckpt.Region((0, 4), (8, 4), (1, 4))


@pytest.mark.parametrize("flags", ["--mesh 2,2", "--mesh two", "--axis x", "--axis 0,1", "--world-size 0"])
def test_a_target_that_makes_no_sense_is_wrong_usage(cli, small, flags):
    cli("reshard", "small", "new", "--world-size", 6, *flags.split(), status=2)
    assert sorted(os.listdir()) == ["single", "small"]


def test_copy_replaces_another_checkpoint_only_if_told_to(cli, small):
    cli("copy", "small", "twin")
    assert Path("twin/manifest.json").read_bytes() == Path("small/manifest.json").read_bytes()
    assert cli("copy", "single", "twin", "--json", status=1).json["error"]["type"] == "CheckpointExistsError"
    cli("copy", "single", "twin", "--overwrite")
    assert zckpt.open("twin").world_size == 1


def test_copy_takes_files_from_a_base_and_never_links_to_its_source(cli, small):
    cli("copy", "small", "first")
    cli("copy", "small", "second", "--base", "first")
    first, second, source = (Path(name, "arrays/model/weight/c.1.0") for name in ("first", "second", "small"))
    assert (second.samefile(first), second.samefile(source)) == (True, False)
    assert zckpt.verify("second").ok


def test_copy_refuses_damage_and_leaves_nothing(cli, small):
    flip("small/arrays/model/weight/c.1.0")
    assert "weight/c.1.0" in cli("copy", "small", "twin", status=1).err
    assert sorted(os.listdir()) == ["single", "small"]


def test_convert_packs_compresses_and_undoes_both(cli, small):
    cli("convert", "small", "packed", "--packed", "--compression", "zstd")
    cli("convert", "packed", "kept")
    cli("convert", "packed", "plain", "--plain", "--compression", "none")
    found = [cli("info", name, "--json").json for name in ("packed", "kept", "plain")]
    assert [(one["packed"], one["compression"]) for one in found] == [(True, "zstd"), (True, "zstd"), (False, None)]
    cli("diff", "small", "plain")


def test_convert_takes_a_subtree_and_a_dtype(cli, small):
    cli("convert", "small", "out", "--to", "npz", "--subtree", "model", "--dtype", "float16")
    with np.load("out") as arrays:
        assert arrays["weight"].dtype == np.float16
        assert np.array_equal(arrays["weight"], small["model"]["weight"])
    refusal = cli("convert", "small", "out", "--to", "npz", "--subtree", "model", status=1).err
    assert "pass --overwrite to" in refusal
    cli("convert", "small", "out", "--to", "npz", "--subtree", "model", "--overwrite")


def test_convert_shards_a_hugging_face_folder(cli, small):
    cli("convert", "small", "hf", "--to", "hf", "--subtree", "model", "--max-shard-size", "0.4KB")
    assert len(list(Path("hf").glob("*.safetensors"))) > 1


def test_convert_reads_pickles_only_if_told_to(cli):
    with zipfile.ZipFile("objects.npz", "w") as archive, archive.open("note.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|O", "fortran_order": False, "shape": ()})
        pickle.dump(np.array({"a": 1}, object), member)
    refusal = cli("convert", "objects.npz", "new", "--json", status=1)
    assert "--trust-pickle" in refusal.err
    cli("convert", "objects.npz", "new", "--trust-pickle")
    assert zckpt.open("new").state == {"note": {"a": 1}}


def test_an_object_store_is_configured_by_the_environment(cli, small, s3, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    run = s3.new_url()
    cli("copy", "small", f"{run}/step_00000001")
    cli("reshard", f"{run}/step_00000001", f"{run}/step_00000002", "--world-size", 2)
    s3.put(f"{run}/step_00000003/.zckpt/roots/plain", b"0" * 32)
    listed = cli("ls", run, "--json").json
    assert ([one["world_size"] for one in listed["checkpoints"]], listed["unfinished"]) == ([4, 2], ["step_00000003"])
    assert cli("prune", run, "--keep", 1, "--json").json["removed"] == [1]
    assert s3.names(f"{run}/step_00000001") == []
    cli("verify", f"{run}/step_00000002")
    cli("diff", "single", f"{run}/step_00000002")
