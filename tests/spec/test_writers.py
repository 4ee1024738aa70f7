"""`zckpt verify --strict` names what broken writers do, and passes what the package and the guide's writer do."""

import argparse
import itertools
import json
import math
import re

import ml_dtypes
import numpy as np
import pytest
import zarr

import zckpt
from spec.conformance import run
from spec.conformance.cases import dtypes, names, ramp
from tests.engine.samples import ENCODINGS, Forgery, assert_same_bits, save_sample
from tests.spec import guided_writer
from tests.spec.schemas import validate_checkpoint
from tests.spec.test_prose import table
from zckpt.cli.process import run as run_command
from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.rewrite import repack
from zckpt.engine.tools.strict import verify_strictly
from zckpt.engine.tools.strict.rules import Rule
from zckpt.storage import locate

BROKEN = run.read_json(run.HERE / "broken-writers.json")


def problems(path, options=None):
    return verify_strictly(locate(path, options)).problems


def test_the_page_the_suite_and_the_command_have_the_same_rules():
    assert [row[0] for row in table("table: rules")] == list(Rule)
    assert {case["rule"] for case in BROKEN.values()} == set(Rule)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_writer_is_told_its_rule_and_no_other(name, tmp_path):
    path, rule = run.derive(BROKEN[name], tmp_path / name), BROKEN[name]["rule"]
    assert zckpt.verify(path).ok == (rule != "readable")
    assert {problem.split()[0] for problem in problems(path)} == {f"[{rule}]"}


def test_the_command_prints_the_rule_as_the_page_shows_it(tmp_path, capsys):
    path = str(run.derive(BROKEN["padding-not-zero"], tmp_path / "c"))
    assert run_command(["verify", "--strict", path]) == 1
    shown = (run.HERE.parent / "rules.md").read_text().split("```text\n")[1].partition("\n")[0]
    assert " ".join(capsys.readouterr().out.split()).startswith(f"{shown} Not conforming: ")
    assert run_command(["verify", "--strict", "--json", path]) == 1
    assert json.loads(capsys.readouterr().out)["rules"] == ["padding"]
    assert run_command(["verify", "--strict", "--quick", path]) == 2


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (BROKEN["digest-in-capitals"]["edits"][0], "digests of 'model/w' are not in lower-case hex"),
        ({"file": "manifest.json", "find": "0.001", "put": '{"$":"default_dict","value":[]}'}, "'factory' .* missing"),
    ],
)
def test_a_writer_is_told_what_it_spelled_wrongly(edit, cause, tmp_path):
    (problem,) = problems(run.derive({"base": "example", "edits": [edit], "reseal": True}, tmp_path / "c"))
    assert re.search(cause, problem)


def test_the_command_says_what_it_let_pass_in_a_later_version(capsys):
    assert run_command(["verify", "--strict", str(run.GOLDEN / "newer-minor")]) == 0
    assert "later than 1.1" in capsys.readouterr().out


def test_a_rule_that_is_broken_everywhere_is_summed_up(tmp_path):
    zckpt.save(tmp_path / "c", {"zeros": [0.0] * 50})
    forgery = Forgery(tmp_path / "c")
    forgery.manifest["state"]["zeros"] = [-0.0] * 50
    forgery.write()
    found = problems(tmp_path / "c")
    assert (len(found), found[-1]) == (21, "[plain-numbers] This rule is broken in 30 more places.")


def test_each_byte_of_padding_is_looked_at_and_no_other(tmp_path, monkeypatch):
    """A chunk that overhangs on all three axes, read in windows that cut its rows anywhere."""
    monkeypatch.setattr("zckpt.engine.chunks.reads.WINDOW", 32)
    monkeypatch.setattr(guided_writer, "_sync", lambda path: None)
    guided_writer.write(tmp_path / "c", {"t": np.zeros((5, 4, 5), "int16")}, edge=3)
    forgery = Forgery(tmp_path / "c")
    entries = forgery.entries("t")
    for place in itertools.product(range(3), repeat=3):
        whole = np.zeros((6, 6, 6), "int16")
        whole[3:, 3:, 3:][place] = 256
        entries[-1].update(guided_writer._write_chunk(tmp_path / "c", "arrays/t0", whole, [3, 3, 3], (1, 1, 1)))
        forgery.write()
        assert bool(problems(tmp_path / "c")) == (not whole[:5, :4, :5].any()), place


@pytest.mark.parametrize("edge", [2, 100])
def test_a_writer_that_follows_the_guide_conforms(edge, tmp_path):
    tensors = {"w": ramp(5, 3), "scalar": np.array(2.5), "empty": np.zeros((0, 3), "int8"), "__é/": ramp(3, 3, 3)}
    tensors |= {"flags": np.array([True]), "z": ramp(3, dtype="complex64"), "half": ramp(3, dtype=ml_dtypes.bfloat16)}
    values = {"lr": 1.0, "odd": [-0.0, math.inf, math.nan, -(2**53), None], "keys": {1: "a", "$": "b"}}
    guided_writer.write(tmp_path / "c", {"model": tensors, **values}, edge)
    validate_checkpoint(tmp_path / "c")
    assert problems(tmp_path / "c") == []
    zckpt.load(tmp_path / "c", state := {})
    for name, loaded in state.pop("model").items():
        assert_same_bits(loaded, tensors.pop(name))
    assert (tensors, repr(state)) == ({}, repr(values))
    assert_same_bits(zarr.open_array(tmp_path / "c/arrays/t0", mode="r")[...], ramp(5, 3))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_saves_and_what_is_made_from_them_conform(encoding, tmp_path):
    options = ENCODINGS[encoding]
    saved = save_sample(tmp_path / "saved", **options)
    save_sample(tmp_path / "incremental", base=saved, **options)
    zckpt.reshard(saved, tmp_path / "resharded", world_size=2)
    zckpt.reshard(saved, tmp_path / "rechunked", world_size=4, rechunk=True)
    repack(Source.open(locate(saved)), locate(tmp_path / "repacked"), packed=not options.get("packed"))
    zckpt.convert(saved, tmp_path / "converted", to="zckpt", **options)
    assert [problems(path) for path in tmp_path.iterdir()] == [[]] * 6


def test_odd_names_and_every_dtype_conform(tmp_path):
    zckpt.save(tmp_path / "c", {"names": names(), "dtypes": dtypes()}, compression="lz4", packed=True)
    assert problems(tmp_path / "c") == []


def test_a_conversion_from_another_format_conforms(tmp_path):
    np.savez(tmp_path / "a.npz", W=ramp(3), w=ramp(2), __x=ramp(0))
    zckpt.convert(tmp_path / "a.npz", tmp_path / "c", to="zckpt")
    assert problems(tmp_path / "c") == []


@pytest.mark.parametrize(("dtype", "compression"), [("uint8", "zstd"), ("int32", "lz4")])
def test_equal_bytes_in_a_frame_of_another_kind_are_not_reused(dtype, compression, tmp_path):
    weight = ramp(1 << 16, dtype="int32")
    zckpt.save(tmp_path / "base", {"w": weight}, compression="zstd")
    zckpt.save(tmp_path / "c", {"w": weight.view(dtype)}, compression=compression, base=tmp_path / "base")
    assert problems(tmp_path / "c") == []


def test_a_per_rank_tensor_that_is_tied_may_be_split_by_a_reshard(tmp_path):
    weight = ramp(4, 2)
    zckpt.save(tmp_path / "one", {"w": weight, "own": zckpt.PerRank(weight)})
    zckpt.reshard(tmp_path / "one", tmp_path / "two", world_size=2)
    assert problems(tmp_path / "two") == []


def test_a_checkpoint_that_replaced_another_on_an_object_store_conforms(minio):
    url = minio.new_url()
    for packed in (False, True):
        zckpt.save(url, {"w": ramp(5, 3)}, packed=packed, overwrite=True, storage_options=minio.options)
        assert problems(url, minio.options) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("python.date", "2021-02-30"), ("python.range", [0, 1, 0]), ("numpy.dtype", "O"), ("torch.device", "cuda:x")],
)
def test_a_plain_verify_finds_a_value_that_no_load_could_rebuild(name, value, tmp_path):
    zckpt.save(tmp_path / "c", {"x": zckpt.Opaque(name, value), "own": zckpt.PerRank(zckpt.Opaque(name, value))})
    in_part, in_manifest = zckpt.verify(tmp_path / "c").problems
    assert f"00000.json is malformed: {value!r} is not the value of a {name}" in in_part
    assert f"manifest.json is malformed: {value!r} is not the value of a {name}" in in_manifest


def test_a_namespace_with_a_field_called_self_verifies_and_loads(tmp_path):
    arguments = argparse.Namespace()
    arguments.self = 1
    zckpt.save(tmp_path / "c", {"arguments": arguments})
    assert problems(tmp_path / "c") == []
    assert zckpt.open(tmp_path / "c").state == {"arguments": arguments}


def test_a_load_explains_a_tensor_to_which_no_node_refers(tmp_path):
    path = run.derive(run.read_json(run.HERE / "tolerated.json")["tensor-without-a-node"], tmp_path / "c")
    with pytest.raises(zckpt.StateMismatchError, match=r"lists the tensors 'model/w', but .* zckpt\.open"):
        zckpt.load(path, {"model": {"w": np.zeros((5, 3), "int16")}}, reshard=True)
    with pytest.warns(RuntimeWarning, match="lists the tensors 'model/w'"):
        zckpt.load(path, {"model": {"w": np.zeros((5, 3), "int16")}}, reshard=True, strict=False)
    assert_same_bits(zckpt.open(path)["model/w"], ramp(5, 3, dtype="int16"))
