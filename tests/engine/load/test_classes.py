"""Dataclasses, named tuples and Enums, which need no registration. No torch."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import sys
from dataclasses import dataclass, field, make_dataclass
from typing import Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar

import numpy as np
import pytest

import zckpt
from tests.engine.load import test_matching
from tests.engine.load.test_matching import Box

load = test_matching.load
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Mode(enum.Enum):
    TRAIN = len  # a value that could not be saved
    TEST = 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Split(enum.StrEnum):
    A = "a"
    B = "b"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Bits(enum.IntFlag):
    ONE = 1


class Point(NamedTuple):
    x: int
    mode: Mode = Mode.TEST


@dataclass(frozen=True, slots=True)
class Layer:
    width: int
    mode: Mode = Mode.TEST


@dataclass(frozen=True, slots=True)
class Gated(Layer):
    gate: float = 0.0


@dataclass
class Config:
    dim: int = 8
    first: Layer = Layer(1)
    last: "Layer | None" = None
    layers: list[Layer] = field(default_factory=list)
    rates: dict[Split, Point] = field(default_factory=dict)
    seen: set[Level] = field(default_factory=set)
    only: Literal[Access.READ] | None = None

    def __post_init__(self):
        self.half = self.dim // 2

    @functools.cached_property
    def double(self):
        return 2 * self.dim


T = TypeVar("T")


@dataclass
class Stack(Generic[T]):
    top: T | None = None


@dataclass
class Tower(Stack[Layer]):
    pass


class Best(TypedDict):
    mode: Mode


@dataclass
class Site:
    stack: Stack[Layer] | None = None
    point: NewType("Origin", Point) | None = None
    best: Best | None = None


class Adam:
    @dataclass
    class Config:
        lr: float = 0.0


class SGD:
    @dataclass
    class Config:
        lr: float = 0.0


FULL = Config(
    32, Layer(2, Mode.TRAIN), Layer(3), [Layer(4), Gated(5, gate=0.5)], {Split.B: Point(1)}, {Level.HIGH}, Access.READ
)
PAIRS = {
    "enum": (Mode.TRAIN, Mode.TEST),
    "int enum": (Level.HIGH, Level.LOW),
    "str enum": (Split.B, Split.A),
    "flags": (Access.READ | Access.WRITE, Access.READ),
    "no flags": (Access(0), Access.READ),
    "unnamed bits": (Bits(5), Bits.ONE),
    "named tuple": (Point(3, Mode.TRAIN), Point(0)),
    "frozen": (Layer(3, Mode.TRAIN), Layer(0)),
    "annotated": (FULL, Config()),
    "generic": (Stack[Layer](Layer(1)), Stack[Layer]()),
    "generic base": (Tower(Layer(1)), Tower()),
    "indirect annotations": (Site(Stack(Layer(1)), Point(1), {"mode": Mode.TRAIN}), Site()),
    "namesakes": ([Config(2), SGD.Config(1), Adam.Config(2)], [SGD.Config(), Config(), Adam.Config()]),
    "longer list": ([Layer(1), Layer(2, Mode.TRAIN)], [Layer(0)]),
    "tuple": ((Level.LOW, Split.B), (Level.HIGH, Split.A)),
    "set": ({Mode.TRAIN}, {Mode.TEST}),
    "keys": ({Mode.TRAIN: 1, Mode.TEST: 2}, {Mode.TEST: 0}),
    "record keys": ({Layer(1): 1, (Point(2), 3): 2}, {Layer(0): 0, (Point(0), 0): 0}),
    "namespace": (argparse.Namespace(mode=Mode.TRAIN), argparse.Namespace(mode=Mode.TEST)),
    "deque": (collections.deque([Point(1), Point(2)], 3), collections.deque([Point(0)])),
}


@pytest.mark.parametrize("kind", PAIRS)
def test_a_value_comes_back_with_the_class_that_the_target_supplies(load, kind):
    saved, own = PAIRS[kind]
    load({"value": saved}, state := {"value": copy.deepcopy(own)})
    assert state["value"] == saved
    assert repr(state["value"]) == repr(saved)
    load({"box": Box(value=saved)}, state := {"box": Box(value=copy.deepcopy(own))})
    assert repr(state["box"].contents) == repr({"value": saved})


@pytest.mark.parametrize("kind", PAIRS)
def test_an_opened_state_can_be_saved_again_and_metadata_is_the_same(tmp_path, kind):
    saved, own = PAIRS[kind]
    zckpt.save(tmp_path / "a", {"value": saved}, metadata={"value": saved})
    opened = zckpt.open(tmp_path / "a")
    assert opened.metadata == opened.state
    zckpt.save(tmp_path / "b", opened.state)
    zckpt.load(tmp_path / "b", state := {"value": copy.deepcopy(own)})
    assert state["value"] == saved


def test_a_dataclass_is_changed_in_place_with_what_it_derives(load):
    config = Config()
    assert config.double == 16
    load({"config": FULL}, state := {"config": config})
    assert state["config"] is config
    assert (config.dim, config.half, config.double) == (32, 16, 64)
    assert Config.first == Layer(1)


def test_an_object_gets_a_new_dataclass_and_supplies_classes_by_its_attributes(load):
    class History(Box):
        best: Layer | None

    own = Config()
    load({"box": Box(config=FULL, best=Layer(2))}, state := {"box": History(config=own, best=None)})
    assert state["box"].contents == {"config": FULL, "best": Layer(2)}
    assert own == Config()


def test_one_dataclass_under_two_names_takes_two_values(load):
    load({"a": Config(2), "b": Config(4)}, state := dict.fromkeys("ab", Config()))
    assert state == {"a": Config(2), "b": Config(4)}


@pytest.mark.parametrize("frozen", [False, True])
def test_tensors_and_objects_inside_are_filled_in_place(load, tmp_path, frozen):
    run = make_dataclass("Run", ["w", "box", "by_mode", "step"], frozen=frozen)
    saved = run(np.ones(2), Box(w=np.ones(1)), {Mode.TRAIN: np.full(1, 7.0)}, 5)
    own = run(np.zeros(2), Box(w=np.zeros(1)), {Mode.TRAIN: np.zeros(1)}, 0)
    load({"run": saved}, state := {"run": own})
    assert (own.w.tolist(), own.box.loads, own.by_mode[Mode.TRAIN][0], state["run"].step) == ([1, 1], 1, 7, 5)
    assert state["run"].w is own.w
    assert list(zckpt.open(tmp_path / "c")) == ["run/w", "run/box/w", "run/by_mode/Mode.TRAIN"]
    with pytest.raises(zckpt.StateMismatchError, match=r"run/w: float64\[3\]"):
        load({"run": saved}, {"run": dataclasses.replace(own, w=np.zeros(3))})


def test_a_dict_with_tensors_and_a_dataclass_fill_each_other(load):
    run = make_dataclass("Run", ["w", "step"])
    load({"run": {"w": np.ones(1), "step": 5}}, {"run": (own := run(np.zeros(1), 0))})
    assert (own.w[0], own.step) == (1, 5)
    load({"run": own}, {"run": (plain := {"w": np.zeros(1)})})
    assert (plain["w"][0], plain["step"]) == (1, 5)


def test_tensors_under_labels_raise_no_doubts_in_an_object(load):
    def box(value):
        return Box(pair=Point(np.full(1, value)), by_level={Level.LOW: np.full(1, value)})

    assert load({"box": box(1)}, state := {"box": box(0)}).warnings == ()
    assert repr(state["box"].contents) == repr(box(1).contents)


def record(*fields, name="Options"):
    return make_dataclass(name, fields)(*range(len(fields)))


def holding(value, annotation):
    return make_dataclass("Outer", [("inner", annotation)])(value)


Fewer = enum.Enum("Mode", ["TEST"])
MISMATCHES = {
    "added": (record("a"), record("a", "b"), "value/b: missing"),
    "removed": (record("a", "b"), record("a"), "value/b: in the checkpoint"),
    "renamed": (record("a"), record("b"), "value/b: missing.*\n.*value/a: in the"),
    "tuple field": (Point(1), collections.namedtuple("Point", "x")(0), "value/mode: in the checkpoint"),
    "class": (record("a"), record("a", name="Other"), "has a .*Other, the checkpoint a .*Options"),
    "outer class": (Adam.Config(), SGD.Config(), "has a .*SGD.Config, the checkpoint a .*Adam.Config"),
    "kind": (Point(1), Layer(1), "has a .*Layer, the checkpoint a .*Point"),
    "enum": (Level.LOW, Split.A, "has a .*Split, the checkpoint a .*Level"),
    "neighbour": ({"a": Level.LOW, "b": Level.LOW}, {"a": Split.A, "b": Level.LOW}, "value/a: .*Split"),
    "member": (Mode.TRAIN, Fewer.TEST, "Mode has no member 'TRAIN'"),
    "flag": (Access.WRITE, enum.Flag("Access", ["READ"]).READ, "Access has no member 'WRITE'"),
    "member as key": ({Mode.TRAIN: 1}, {Fewer.TEST: 1}, "no member 'TRAIN'"),
    "member in set": ({Mode.TRAIN}, {Fewer.TEST}, "no member 'TRAIN'"),
    "class in list": ([Layer(1), Layer(2)], [record("a")], "value/1: the state has a .*Options"),
    "annotated class": (holding(Layer(1), Layer), holding(None, Config | None), "value/inner: .*Config, the"),
    "annotated field": (holding(record("a"), object), holding(None, type(record("a", "b"))), "inner/b: missing"),
}


@pytest.mark.parametrize("kind", MISMATCHES)
def test_a_changed_class_is_a_mismatch_and_nothing_changes(load, kind):
    saved, own, message = MISMATCHES[kind]
    before = repr(state := {"w": np.zeros(1), "value": copy.deepcopy(own)})
    with pytest.raises(zckpt.StateMismatchError, match=message):
        load({"w": np.ones(1), "value": saved}, state)
    assert repr(state) == before


@pytest.mark.parametrize("kind", ["class", "member", "member in set", "class in list", "annotated field"])
def test_without_strict_a_value_that_does_not_fit_stays(load, kind):
    saved, own, _ = MISMATCHES[kind]
    load({"value": saved}, state := {"value": copy.deepcopy(own)}, strict=False)
    assert state["value"] == own


def test_fields_can_be_excluded_and_included(load):
    load({"config": FULL}, state := {"config": Config()}, exclude="config/first")
    assert state["config"] == dataclasses.replace(FULL, first=Layer(1))
    load({"config": FULL}, state := {"config": Config()}, include="config/last")
    assert state["config"] == Config(last=Layer(3))
    load({"config": FULL}, state := {}, include="config/dim")
    assert state == {"config": {"dim": 32}}


def test_a_member_goes_by_its_name(load):
    renumbered = enum.IntEnum("Level", ["NONE", "LOW"])
    load({"level": Level.LOW}, state := {"level": renumbered.NONE})
    assert state["level"] is renumbered.LOW


def test_without_a_class_a_record_is_plain_data(load):
    load({"options": record("a", "b"), "points": [Point(1, 2)]}, state := {"options": None, "points": []})
    assert repr(state) == repr({"options": {"a": 0, "b": 1}, "points": [(1, 2)]})
    with pytest.warns(RuntimeWarning, match="'box/options' holds a .*Options.* plain data"):
        load({"box": Box(options=record("a"))}, {"box": Box(options=None)})
    with pytest.warns(RuntimeWarning, match="'outer/inner' holds a .*Options.* plain data"):
        load({"outer": holding(record("a"), object)}, {"outer": holding(None, object)})


def test_without_a_class_a_member_warns_once(load):
    with pytest.warns(RuntimeWarning, match="does not supply that class"):
        report = load({"modes": [Mode.TRAIN, Mode.TEST], "by": {Level.HIGH: Split.A}, "keys": {Layer(1)}}, state := {})
    assert len(report.warnings) == 4
    assert state["modes"][0] == zckpt.Opaque(f"python.enum:{__name__}.Mode", "TRAIN")
    assert repr(state["by"]) == repr({2: "a"})


def test_a_plain_value_still_replaces_a_dataclass_with_a_warning(load):
    with pytest.warns(RuntimeWarning, match="'config' is a Config in the state"):
        load({"config": {"dim": 1}}, state := {"config": Config()})
    assert state == {"config": {"dim": 1}}


def test_a_name_in_a_checkpoint_imports_and_replaces_nothing(load):
    load({"x": zckpt.Opaque("python.dataclass:this.Zen", {"a": 1})}, state := {})
    assert (state, "this" in sys.modules) == ({"x": {"a": 1}}, False)
    fields = vars(Config()) | {"__class__": 1, "__post_init__": 1}
    with pytest.raises(zckpt.StateMismatchError, match=r"(?s)__class__.*__post_init__"):
        load({"x": holding(zckpt.Opaque("python.dataclass:a.Config", fields), object)}, {"x": holding(None, Config)})


def test_a_registration_and_a_state_dict_come_first(tmp_path):
    registered = make_dataclass("Registered", ["a"])
    zckpt.register_type(registered, "classes.Registered", encode=lambda one: one.a, decode=registered)
    methods = {"state_dict": lambda self: {"b": 2}, "load_state_dict": print}
    zckpt.save(tmp_path / "c", {"r": registered(1), "s": make_dataclass("Stateful", ["a"], namespace=methods)(1)})
    assert zckpt.open(tmp_path / "c").state == {"r": registered(1), "s": {"b": 2}}


def test_what_a_field_cannot_hold_is_refused_by_name(tmp_path):
    loop = Config()
    loop.last = loop
    for value, message in [(Layer(print), "'config/width'"), (loop, "contains itself")]:
        with pytest.raises(zckpt.CheckpointError, match=message):
            zckpt.save(tmp_path / "c", {"config": value})
    with pytest.raises(zckpt.CheckpointError, match="PerRank is not a supported"):
        zckpt.save(tmp_path / "c", {}, metadata={"a": zckpt.PerRank(1)})
