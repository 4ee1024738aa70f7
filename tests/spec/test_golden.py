"""Checkpoints of every format stay readable. If one of these fails, mend the package, never the golden checkpoint."""

import hashlib
import random
from collections.abc import Sequence

import numpy as np
import pytest

import zckpt
from spec.conformance import package_adapter, run
from spec.conformance.cases import (
    CASES,
    Access,
    Config,
    Custom,
    Level,
    Mode,
    Point,
    labelled_objects,
    seed_generators,
    sharded_subclass_tensor,
    training,
    training_objects,
)
from spec.conformance.neutral import tensor_form, value_form
from tests.support.ranks import on_ranks
from zckpt.format import registry

EXPECTED = {name: run.read_json(run.GOLDEN / f"{name}.json") for name in CASES}
WITH_OWN_TESTS = ("training", "class", "rng", "absent", "labels", "library-labels")


def blank(saved):
    """A state with the structure of a saved one, and none of its values."""
    if isinstance(saved, zckpt.LazyArray):
        return np.frombuffer(bytearray(b"\x55" * saved.nbytes), saved.dtype).reshape(saved.shape)
    if type(saved) is dict:
        return {key: blank(item) for key, item in saved.items()}
    if isinstance(saved, Sequence) and type(saved).__module__.startswith("zckpt."):
        return zckpt.PerRank(None, on_reshard=list)
    return None


def entries_of(expected):
    """The tensors that are entries of the state, which rank copies are not."""
    return {name: tensor for name, tensor in expected["tensors"].items() if not name.startswith("zckpt.rank_copies/")}


def assert_holds(state, expected):
    tensors = {}

    def describe(value, keys):
        if isinstance(value, zckpt.PerRank):
            return ["per_rank", [value_form(own, describe, (*keys, rank)) for rank, own in enumerate(value.value)]]
        if isinstance(value, Custom):
            return ["object", value.type, value_form(value.value, describe, keys)]
        tensors[name := "/".join(map(str, keys))] = tensor_form(np.asarray(value))
        return ["tensor", name]

    wanted = run.Check("state", {}, [{"state": expected["values"]["state"]}], set())
    assert run.fault(wanted, {"state": value_form(state, describe)}) is None
    assert tensors == entries_of(expected)


@pytest.mark.parametrize("name", CASES)
def test_it_opens_and_verifies(name):
    assert set(zckpt.open(run.GOLDEN / name)) == entries_of(EXPECTED[name]).keys()
    for check in run.valid_checks(name, run.GOLDEN / name, EXPECTED[name]):
        assert run.fault(check, package_adapter.answer(**check.request)) is None


@pytest.mark.filterwarnings("ignore:Each rank saved its own values")
@pytest.mark.parametrize("verify", ["full", "fast"])
@pytest.mark.parametrize("name", [name for name in CASES if name not in WITH_OWN_TESTS])
def test_it_loads_whole(name, verify, monkeypatch):
    if name == "values":
        pytest.importorskip("torch")
        own = registry.Registration("myproject.Config", vars, lambda value: Custom("myproject.Config", value))
        monkeypatch.setitem(registry.BY_NAME, own.name, own)
    state = blank(zckpt.open(run.GOLDEN / name).state)
    report = zckpt.load(run.GOLDEN / name, state, reshard=True, verify=verify)
    assert report.step == EXPECTED[name]["values"]["step"]
    assert_holds(state, EXPECTED[name])


@pytest.mark.parametrize("name", ["training", "class"])
def test_a_fresh_module_and_optimizer_load(name):
    pytest.importorskip("torch")
    objects = training_objects(seed=1, steps=0)
    objects["optim"].param_groups[0]["lr"] = 5.0
    zckpt.load(run.GOLDEN / name, objects, reshard=True)
    state = training(objects)
    # A later torch may have more options.
    (saved,) = zckpt.open(run.GOLDEN / name).state["optim"]["param_groups"]
    state["optim"]["param_groups"] = [{key: state["optim"]["param_groups"][0][key] for key in saved}]
    assert_holds(state, EXPECTED[name])


def test_a_rank_without_a_value_counts_as_none_in_a_merge():
    state = {"cursor": zckpt.PerRank(None, on_reshard=list)}
    zckpt.load(run.GOLDEN / "absent", state, reshard=True)
    assert state["cursor"].value == [None, None, 7]


def test_labelled_objects_load_into_their_classes():
    config = Config(Point(0, 0), np.zeros(2, "float32"))
    state = {"config": config, "members": [Mode.FAST, Level.LOW], "flags": [Access.READ, Access.READ]}
    zckpt.load(run.GOLDEN / "labels", state)
    assert repr(state) == repr(labelled_objects())


@pytest.mark.filterwarnings("ignore:.*(was a secret|does not supply that class)")
def test_the_objects_of_libraries_load_without_them():
    zckpt.load(run.GOLDEN / "library-labels", state := {})
    assert (state["settings"]["lr"], state["model"]) == (0.1, {"width": 8})
    assert state["run"] == {"a": [1], "b": "${a}", "c": "???"}


def load_own_shard(rank):
    state = sharded_subclass_tensor()
    shard = state["weight"]._local_tensor
    shard.codes.zero_()
    shard.scale.zero_()
    zckpt.load(run.GOLDEN / "subclass-shards", state)
    return shard.codes.tolist(), shard.scale.tolist()


def test_each_rank_gets_its_shard_of_a_subclass():
    pytest.importorskip("torch")
    assert on_ranks(2, load_own_shard) == [([[1, 2], [3, 4]], [5.0]), ([[11, 12]], [6.0])]


def test_new_arrays_get_the_saved_order_in_memory():
    zckpt.load(run.GOLDEN / "order", state := {})
    assert {name: array.strides for name, array in state.items()} == {
        name: array.strides for name, array in CASES["order"].state().items()
    }


def test_the_generators_resume():
    torch = pytest.importorskip("torch")

    def draw():
        return random.random(), np.random.random(), torch.rand(1).item()

    seed_generators()
    first = draw()
    zckpt.load(run.GOLDEN / "rng", {"rng": zckpt.RngState()})
    assert draw() == first


@pytest.mark.parametrize("leftover", ["example", "example.json"])
def test_the_generator_never_replaces_a_case(leftover, tmp_path):
    from spec.conformance.generate import generate

    (tmp_path / leftover).write_text("kept")
    with pytest.raises(SystemExit, match="never replaced"):
        generate("example", tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_the_generator_does_not_write_a_lost_case_in_a_newer_format(tmp_path):
    from spec.conformance.generate import generate

    with pytest.raises(SystemExit, match=r"is of format 1\.0"):
        generate("example", tmp_path)
    assert not list(tmp_path.iterdir())


def digest_of_goldens(version):
    names = {name for name, case in CASES.items() if case.version == version}
    digest = hashlib.sha256()
    for file in sorted(one.relative_to(run.GOLDEN).as_posix() for one in run.GOLDEN.rglob("*") if one.is_file()):
        if file.partition("/")[0].removesuffix(".json") in names:
            digest.update(file.encode() + hashlib.sha256((run.GOLDEN / file).read_bytes()).digest())
    return digest.hexdigest()


def test_the_goldens_of_format_1_0_keep_every_byte():
    assert digest_of_goldens("1.0") == "8f70ffdfdee00350666721e58b0e6695970d3c8a9cf546d758c97c2a3d7e68f6"


def test_the_goldens_of_format_1_1_keep_every_byte():
    assert digest_of_goldens("1.1") == "098664a3d9b287505b99985e43d4da71944550740a17912c72b23377b42deddc"
