"""Buffers that differ by rank, and the members that format 1.1 adds to a tensor's record."""

import dataclasses

import numpy as np
import pytest

import zckpt
from tests.engine.samples import Forgery, assert_same_bits, on_threads, save_on_threads
from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.reader.lazy import LazyArray
from zckpt.engine.save import merge
from zckpt.engine.save.protocol import Save, SaveRequest
from zckpt.engine.save.snapshot import Arena
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.tensors import describe_array
from zckpt.engine.tools import rewrite
from zckpt.format.rank_copies import choose
from zckpt.storage import locate


def described(array, **more):
    return dataclasses.replace(describe_array(np.asarray(array), "x"), **more)


def buffer(array):
    return described(array, lowest=True, keeps_rank_copies=True)


def manifest_of(path):
    return Source.open(locate(path)).manifest


def read(path, name, rank, world_size):
    source = Source.open(locate(path))
    choice = choose(source.manifest.rank_copies, name, rank, world_size)
    return LazyArray(source, choice.tensor)[...], choice.has_unusable_copies


def assert_each_gets_its_own(path, name, by_rank):
    """A rank that did not hold the name has None."""
    lowest = next(own for own in by_rank if own is not None)
    assert zckpt.verify(path).ok
    assert_same_bits(zckpt.open(path)[name][...], lowest)
    for rank, own in enumerate(by_rank):
        found, is_unusable = read(path, name, rank, len(by_rank))
        assert_same_bits(found, lowest if own is None else own)
        assert is_unusable == (own is None)
        found, is_unusable = read(path, name, rank, len(by_rank) + 1)
        assert_same_bits(found, lowest)
        assert is_unusable


VALUES = {
    "pairs": [np.arange(20.0) + rank % 2 for rank in range(4)],
    "shapes": [np.arange(size) for size in (2, 0, 5, 2)],
    "dtypes": [np.zeros(2, dtype) for dtype in ("int32", "int32", "float32", "int32")],
    "stage": [None, np.array(1.0), None, np.array(-1.0)],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def state(rank):
        own = {name: buffer(values[rank]) for name, values in VALUES.items() if values[rank] is not None}
        ties = {"tied": described(VALUES["pairs"][rank]), "tied_shapes": buffer(VALUES["shapes"][rank])}
        columns = described(np.ones((2, 3)), order=(1, 0) if rank else (), placements=(None, 1))
        return own | ties | {"same": buffer(np.ones(3)), "columns": columns}

    return save_on_threads(tmp_path_factory.mktemp("copies") / "c", [state(rank) for rank in range(4)])


def assert_has_everything(path):
    for name, by_rank in (VALUES | {"tied": VALUES["pairs"], "tied_shapes": VALUES["shapes"]}).items():
        assert_each_gets_its_own(path, name, by_rank)
    columns = manifest_of(path).tensors["columns"]
    assert (columns.order, columns.placements) == ((1, 0), (None, 1))


def test_each_distinct_value_is_stored_once(saved):
    assert_has_everything(saved)
    manifest = manifest_of(saved)
    assert manifest.format_version == "1.1"
    assert set(manifest.state_tensors()) == {*VALUES, "tied", "tied_shapes", "same", "columns"}
    assert set(manifest.rank_copies) == {*VALUES, "tied", "tied_shapes"}
    assert len(manifest.rank_copies["pairs"].held) == 2
    assert manifest.tensors["zckpt.rank_copies/tied/1"] == manifest.tensors["zckpt.rank_copies/pairs/1"]


REWRITES = {
    "copy": zckpt.copy,
    "pack": lambda src, dst: rewrite.repack(Source.open(locate(src)), locate(dst), packed=True),
    "reshard": lambda src, dst: zckpt.reshard(src, dst, world_size=3),
    "rechunk": lambda src, dst: zckpt.reshard(src, dst, world_size=2, axis=0, rechunk=True),
}


@pytest.mark.parametrize("how", REWRITES)
def test_a_rewrite_keeps_the_copies_the_order_and_the_placements(saved, tmp_path, how):
    REWRITES[how](saved, tmp_path / "new")
    assert_has_everything(tmp_path / "new")


@pytest.mark.parametrize("how", REWRITES)
def test_a_rewrite_keeps_a_class_and_does_not_claim_a_later_version(tmp_path, how):
    zckpt.save(tmp_path / "c", {"w": np.ones(4), "optim": {1: 2}})
    forgery = Forgery(tmp_path / "c")
    forgery.manifest["format_version"] = "1.0"
    forgery.manifest["state"]["optim"]["class"] = "a.Adam"
    forgery.write()
    REWRITES[how](tmp_path / "c", tmp_path / "new")
    manifest = manifest_of(tmp_path / "new")
    assert (manifest.format_version, manifest.state["optim"]["class"]) == ("1.0", "a.Adam")


@pytest.mark.parametrize(("classes", "label"), [("aa", {"class": "a"}), ("ab", {})])
def test_stages_keep_a_class_only_if_they_agree_on_it(classes, label):
    nodes = [{"$": "dict", "class": name, "value": [[stage, 0]]} for stage, name in enumerate(classes)]
    nodes.append({"$": "dict", "value": [[2, 0]]})
    subtrees = [Pooled(merge.Subtree({"optim": node}, []), [rank]) for rank, node in enumerate(nodes)]
    expected = {"$": "dict", **label, "value": [[0, 0], [1, 0], [2, 0]]}
    assert merge.merge_trees(subtrees, lowest=False) == {"optim": expected}


def test_background_saves_follow_the_values_as_they_part_and_meet_again(tmp_path):
    rounds = [(0, 0, 0), (0, 0, 0), (0, 1, 1), (2, 3, 3), (0, 0, 1), (4, 4, 4), (5, 6, 6)]

    def run(team):
        arena, array = Arena(), np.zeros(9)
        for step, values in enumerate(rounds):
            array.fill(values[team.rank])
            job = Save(team, Adapter(3), SaveRequest(path=tmp_path / str(step), state={"b": buffer(array)}), 0.0)
            job.agree()
            job.snapshot(arena)
            array.fill(-1)
            job.run()

    on_threads(3, run)
    for step, values in enumerate(rounds):
        assert [read(tmp_path / str(step), "b", rank, 3)[0][0] for rank in range(3)] == list(values)
        assert (b"rank_copies" in (tmp_path / f"{step}/manifest.json").read_bytes()) == (len(set(values)) > 1)


def test_asking_for_the_lowest_ranks_value_stores_no_copies(tmp_path):
    save_on_threads(tmp_path / "c", [{"b": buffer([rank])} for rank in range(2)], replicas="lowest")
    assert list(manifest_of(tmp_path / "c").tensors) == ["b"]


def test_a_difference_that_the_copies_would_not_cover_is_refused(tmp_path):
    states = [{"b": described([0], lowest=True)}, {"b": buffer([1])}, {"b": buffer([2])}]
    with pytest.raises(zckpt.ReplicaMismatchError, match="'b'"):
        save_on_threads(tmp_path / "c", states)


FAULTS = {
    "not a permutation": lambda tree: tree["tensors"]["columns"].update(order=[1, 1]),
    "not one of its axes": lambda tree: tree["tensors"]["columns"].update(placements=[2]),
    "list that tensor first": lambda tree: tree["rank_copies"]["pairs"]["held"].reverse(),
    "then only copies": lambda tree: tree["rank_copies"]["pairs"]["held"][1].update(tensor="shapes"),
    "not in the table": lambda tree: tree["tensors"].pop("zckpt.rank_copies/stage/3"),
    "share out 3 ranks": lambda tree: tree["rank_copies"]["stage"].update(world_size=3),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_reader_checks_the_new_members(saved, tmp_path, cause):
    forgery = Forgery(saved)
    FAULTS[cause](forgery.manifest)
    forgery.path = tmp_path
    forgery.write_manifest()
    with pytest.raises(zckpt.CorruptCheckpointError, match=cause):
        zckpt.open(tmp_path)
