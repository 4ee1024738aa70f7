"""How a state is matched with a checkpoint, and the options for those that differ. No torch."""

import argparse
import collections
import copy
import cProfile
import dataclasses
import pathlib
import random
from types import SimpleNamespace

import numpy as np
import pytest

import zckpt
from zckpt.engine.load.selection import Patterns, Selection
from zckpt.engine.state.buffers import HostBuffer
from zckpt.engine.state.tensors import Tensor


class Box:
    """An object with `state_dict` and `load_state_dict`."""

    def __init__(self, **contents):
        self.contents, self.loads = contents, 0

    def state_dict(self):
        return self.contents

    def load_state_dict(self, contents):
        self.contents, self.loads = contents, self.loads + 1


@pytest.fixture
def load(tmp_path):
    """Saves the first state, and loads it into the second."""

    def run(saved, state, **options):
        zckpt.save(tmp_path / "c", saved, overwrite=True)
        return zckpt.load(tmp_path / "c", state, **options)

    return run


def net(fill, head=3, **more):
    return {"body.w": np.full((2, 2), fill, "f4"), "head.w": np.full((head, 2), fill, "f4"), **more}


VALUES = {
    "keys": {1: "int", (2, "a"): "tuple", None: "none", "$": "tag", "EarlyStopping{'monitor': 'l'}": 1, "a/b": 2},
    "containers": [(1, [2]), {3}, frozenset({4}), collections.OrderedDict(b=1, a=2), collections.Counter({30: 1})],
    "floats": [float("inf"), float("nan"), -0.0, 1.0, 1, True],
    "pcg": np.random.PCG64(1).state,
    "others": [b"\xff", np.float32(0.1), np.int8(-1), pathlib.Path("a/b"), argparse.Namespace(lr=0.1), 1j],
}


@pytest.mark.parametrize("blank", [dict, lambda: dict.fromkeys(VALUES), lambda: {key: {} for key in VALUES}])
def test_plain_values_keep_their_types(load, blank):
    load(VALUES, state := blank())
    assert repr(state) == repr(VALUES)


def test_an_object_gets_the_saved_types_and_structure(load):
    box = Box(milestones=collections.Counter({5: 1}), stale=1, history=np.zeros(1), empty=collections.Counter())
    load(
        {"box": Box(milestones=collections.Counter({2: 2}), history=np.arange(3), new=np.ones(2), empty={})},
        {"box": box},
    )
    expected = {"milestones": collections.Counter({2: 2}), "history": np.arange(3), "new": np.ones(2), "empty": {}}
    assert repr(box.contents) == repr(expected)


def test_arrays_and_containers_are_filled_in_place(load):
    array, inner, listed = np.zeros(2), {"step": 0, "stale": 1}, [np.zeros(1), 0]
    state = {"a": array, "inner": inner, "listed": listed}
    load({"a": np.ones(2), "inner": {"step": 5, "new": 2}, "listed": [np.ones(1), 7]}, state)
    assert (state["a"] is array, state["inner"] is inner, state["listed"] is listed) == (True, True, True)
    assert (array.tolist(), inner, listed[0].tolist(), listed[1]) == ([1, 1], {"step": 5, "new": 2}, [1], 7)


def test_a_failed_load_leaves_the_live_containers_of_an_object_alone(load):
    box = Box(counts={"a": 1})
    with pytest.raises(zckpt.StateMismatchError):
        load({"box": Box(counts={"b": 2}), "w": np.ones(2)}, {"box": box, "w": np.zeros(3)})
    assert (box.contents, box.loads) == ({"counts": {"a": 1}}, 0)


def test_strict_lists_every_mismatch_at_once_and_changes_nothing(load):
    saved = {"net": net(1, gone=np.ones(1), half=np.ones(1, "f2"), kind=3), "step": 5, "box": 1, "list": [np.ones(1)]}
    state = {
        "net": net(0, head=4, new=np.zeros(1), half=np.zeros(1, "f4"), kind=np.zeros(1)),
        "step": 0,
        "epoch": 0,
        "box": Box(a=1),
        "list": [np.zeros(1), np.zeros(1)],
    }
    before = repr(state)
    with pytest.raises(zckpt.StateMismatchError) as raised:
        load(saved, state)
    assert repr(state) == before
    assert "net/head.w: float32[4, 2] in the state, float32[3, 2] in the checkpoint" in str(raised.value)
    report = load(saved, state, strict=False)
    assert set(report.mismatched) == {"net/head.w", "net/half", "net/kind", "box", "list"}
    assert (set(report.missing), report.unexpected) == ({"net/new", "epoch"}, ("net/gone",))
    for name in (*report.mismatched, *report.missing, *report.unexpected):
        assert f"  {name}: " in str(raised.value)
    assert (state["step"], state["net"]["body.w"].sum(), state["net"]["head.w"].sum()) == (5, 4, 0)
    assert state["box"].loads == 0


def test_a_top_level_entry_may_be_left_out_but_not_one_of_several_tensors(load):
    assert load({"net": net(1), "optim": Box(m=np.ones(1))}, {"net": net(0)}).skipped == ("optim",)
    with pytest.raises(zckpt.StateMismatchError, match=r"head\.w: in the checkpoint, but not in the state"):
        load(net(1), {"body.w": np.zeros((2, 2), "f4")})


@pytest.mark.parametrize(
    "options",
    [{"include": "net/body.*"}, {"include": ["net/body"]}, {"exclude": ["net/head", "step", "box"]}],
    ids=str,
)
def test_include_and_exclude_leave_the_rest_as_it_is(load, options):
    state = {"net": net(0, head=5), "step": 0, "box": Box(a=0)}
    report = load({"net": net(1), "step": 5, "box": Box(a=1)}, state, **options)
    assert (state["net"]["body.w"].sum(), state["net"]["head.w"].sum(), state["step"], state["box"].loads) == (
        4,
        0,
        0,
        0,
    )
    assert {"net/head.w", "step"} <= set(report.skipped)
    assert report.bytes == 16


def test_a_selection_reaches_into_objects_and_placeholders(load):
    state = {"box": Box(a=0, b=0), "net": None, "other": None}
    load({"box": Box(a=1, b=1, c=1), "net": net(1), "other": net(1)}, state, include=["box/a", "net/head.w"])
    assert (state["box"].contents, list(state["net"]), state["other"]) == ({"a": 1, "b": 0}, ["head.w"], None)


def test_an_include_that_matches_nothing_is_refused(load):
    with pytest.raises(zckpt.StateMismatchError, match=r"net/bdoy.*matches nothing"):
        load({"net": net(1)}, {"net": net(0)}, include=["net/bdoy", "net/head"])


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("m", "m/a.w", True),
        ("m/h.1", "m/h.1.w", True),
        ("m/h.1", "m/h.10.w", False),
        ("m/h.?", "m/h.1.w", True),
        ("*.bias", "m/h.bias", True),
        ("*.bias", "m/h.bias_k", False),
        ("cb/Stop[1]", "cb/Stop[1]/best", True),
    ],
)
def test_patterns_match_a_name_and_all_below_it(pattern, name, matches):
    assert (name in Patterns("include", pattern)) is matches


@pytest.mark.parametrize(
    ("rename", "name", "new"),
    [
        ({"fc": "head"}, "m/fc.w", "m/head.w"),
        ({"fc": "head"}, "m/fc2.w", "m/fc2.w"),
        ({"h.1": "x", "h": "y"}, "m/h.1.h.10", "m/x.y.10"),
        ({"module.": ""}, "m/module.submodule.w", "m/submodule.w"),
        ({"m/": "m/net."}, "m/w", "m/net.w"),
        ({".gamma": ".weight"}, "m/gamma.gamma", "m/gamma.weight"),
        ({"a": "b", "b": "a"}, "a/b.a", "b/a.b"),
    ],
)
def test_rename_replaces_whole_components(rename, name, new):
    assert Selection(rename=rename).rename(name) == new


@pytest.mark.parametrize(
    "rename", [{"old": "net", "fc": "head"}, lambda name: name.replace("old", "net").replace("fc", "head")]
)
@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: [one]], ids=["dict", "list"])
def test_rename_moves_saved_entries(load, rename, wrap):
    own = {"head.w": np.zeros(2), 3: np.zeros(1)}
    load({"old": wrap({"fc.w": np.ones(2), 3: np.full(1, 3.0)})}, {"net": wrap(own)}, rename=rename)
    assert (own["head.w"].tolist(), own[3].tolist()) == ([1, 1], [3])


def test_rename_onto_a_taken_name_is_refused(load):
    with pytest.raises(zckpt.StateMismatchError, match="is taken"):
        load({"net": net(1)}, {"net": net(0)}, rename={"head": "body"})


@pytest.mark.parametrize(
    "options", [{"include": 3}, {"rename": ["a"]}, {"rename": {"": "a"}}, {"verify": "none"}], ids=str
)
def test_senseless_options_are_refused(load, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load({"a": 1}, {"a": 0}, **options)


def test_a_cast_is_opt_in_by_name(load):
    saved, state = {"a": np.array([0.1, 70000]), "b": np.ones(1)}, {"a": np.zeros(2, "f2"), "b": np.zeros(1, "f2")}
    report = load(saved, state, cast="a", strict=False)
    assert (report.cast, report.mismatched) == (("a",), ("b",))
    assert (state["a"].tolist(), state["b"].tolist()) == ([np.float16(0.1), np.inf], [0])
    with pytest.raises(zckpt.StateMismatchError, match="complex128"):
        load({"a": np.array([1j])}, {"a": np.zeros(1)}, cast=True)


@pytest.mark.parametrize("shape", [(5, 2), (2, 2), (2, 4), (0, 2)])
def test_pad_loads_the_overlap_and_leaves_the_rest(load, shape):
    saved, array = np.arange(6).reshape(3, 2), np.full(shape, -1)
    expected = array.copy()
    expected[:3, :2] = saved[: shape[0], : shape[1]]
    assert load({"w": saved}, {"w": array}, pad="w").padded == ("w",)
    assert array.tolist() == expected.tolist()


def test_a_dry_run_reports_the_same_without_reading_or_changing_anything(tmp_path):
    zckpt.save(tmp_path / "c", {"net": net(1), "box": Box(a=np.ones(3)), "step": 5})
    state = {"net": net(0, head=4), "box": Box(), "step": 0}
    wet = zckpt.load(tmp_path / "c", copy.deepcopy(state), pad=True)
    for chunk in (tmp_path / "c").rglob("c.*"):
        chunk.unlink()
    before = repr(state)
    dry = zckpt.load(tmp_path / "c", state, pad=True, dry_run=True)
    assert dataclasses.replace(dry, seconds=0) == dataclasses.replace(wet, seconds=0)
    assert (repr(state), state["box"].loads) == (before, 0)


def test_ties_come_back_tied_or_fill_both(load):
    tied = dict.fromkeys("ab", np.arange(2.0))
    load(tied, fresh := {})
    assert fresh["a"] is fresh["b"]
    load(tied, apart := {"a": np.zeros(2), "b": np.zeros(2)})
    assert (apart["a"].tolist(), apart["b"].tolist(), apart["a"] is apart["b"]) == ([0, 1], [0, 1], False)


def test_a_tie_in_the_state_needs_equal_values_or_just_one(load):
    state = dict.fromkeys("ab", np.zeros(2))
    with pytest.raises(zckpt.StateMismatchError, match="'a' and 'b' are one tensor"):
        load({"a": np.ones(2), "b": np.full(2, 2.0)}, state)
    assert state["a"].tolist() == [0, 0]
    for saved in ({"a": np.ones(2), "b": np.ones(2)}, {"b": np.full(2, 3.0)}):
        assert load(saved, state).missing == ()
        assert state["a"].tolist() == saved["b"].tolist()


def test_an_object_whose_blank_arrays_are_one_gets_two(load):
    box = Box(**dict.fromkeys("ab", np.zeros(1)))
    load({"box": Box(a=np.ones(1), b=np.full(1, 2.0))}, {"box": box})
    assert (box.contents["a"].tolist(), box.contents["b"].tolist()) == ([1], [2])


def test_what_a_namespace_holds_is_loaded_in_place(load):
    array, box = np.zeros(2), Box(a=0)
    state = {"run": SimpleNamespace(w=array, box=box, step=0)}
    load({"run": SimpleNamespace(w=np.ones(2), box=Box(a=1), step=5)}, state)
    assert (state["run"].w is array, state["run"].box is box, state["run"].step) == (True, True, 5)
    assert (array.tolist(), box.contents) == ([1, 1], {"a": 1})


def test_a_registered_type_is_rebuilt_and_an_unknown_one_is_refused_by_name(load):
    @dataclasses.dataclass
    class Config:
        width: int

    zckpt.register_type(Config, "matching.Config", encode=vars, decode=lambda fields: Config(**fields))
    load({"config": Config(3)}, state := {"config": None})
    assert state == {"config": Config(3)}
    with pytest.raises(TypeError, match=r"'config'.*matching\.Other.*register_type"):
        load({"config": zckpt.Opaque("matching.Other", 1)}, state)


def test_a_read_only_target_is_refused_by_name(load):
    with pytest.raises(TypeError, match="'w' is read-only"):
        load({"w": np.ones(3)}, {"w": np.broadcast_to(np.zeros(1), 3)})


def test_a_description_with_its_own_buffer_stays_in_the_state(load):
    source, target = np.arange(3, dtype="u1"), np.zeros(3, "u1")
    described = Tensor.whole("uint8", (3,), HostBuffer(target))
    load({"w": Tensor.whole("uint8", (3,), HostBuffer(source))}, state := {"w": described})
    assert (state["w"] is described, target.tolist()) == (True, [0, 1, 2])


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_generators_resume(load, make):
    saved, other = make(1), make(2)
    load({"generator": saved}, {"generator": other})
    assert other.random() == saved.random()


class Drawing(Box):
    def state_dict(self):
        return {"draw": 0 * random.random() * np.random.rand()}

    def load_state_dict(self, contents):
        self.state_dict()


def test_global_generators_are_restored_last_and_never_disturbed(tmp_path):
    def draws(seed=None):
        if seed:
            random.seed(seed), np.random.seed(seed)
        return random.random(), np.random.rand()

    expected = draws(1) and draws()
    state = {"rng": zckpt.RngState(), "drawing": Drawing()}
    draws(1)
    zckpt.save(tmp_path / "c", state)
    with pytest.raises(zckpt.StateMismatchError):
        zckpt.load(tmp_path / "c", state | {"absent": 0})
    assert draws() == expected
    zckpt.load(tmp_path / "c", state)
    assert draws() == expected


@pytest.mark.parametrize("saved", [3, {"python": 1}, zckpt.PerRank(3)], ids=str)
def test_rng_state_refuses_what_is_not_one(load, saved):
    with pytest.raises(zckpt.StateMismatchError, match="rng: the state has an RngState"):
        load({"rng": saved}, {"rng": zckpt.RngState()})


def test_an_object_that_fails_to_load_makes_a_partial_load(load):
    class Broken(Box):
        def load_state_dict(self, contents):
            raise KeyError("no such thing")

    with pytest.raises(zckpt.PartialLoadError, match="no such thing"):
        load({"box": Box(a=1)}, {"box": Broken(a=0)})


def test_the_work_grows_in_step_with_the_number_of_entries(tmp_path):
    def calls(count):
        names = [f"n{at}" for at in range(count)]
        zckpt.save(tmp_path / str(count), {"plain": dict.fromkeys(names, 1), "old": dict.fromkeys(names, 1)})
        state = {"plain": {f"other{at}": 0 for at in range(count)}, "new": dict.fromkeys(names, 0)}
        with cProfile.Profile() as profile:
            exclude = [f"new/{name}" for name in names]
            zckpt.load(tmp_path / str(count), state, exclude=exclude, rename={"old": "new"} | {n: n for n in names})
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(800) < 5 * calls(200)
