import argparse
import dataclasses
import datetime
import enum
import functools
import json
import pathlib
import struct
import types
from collections import Counter, OrderedDict, defaultdict, deque

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zckpt
from zckpt.format import registry, values
from zckpt.format.dtypes import UNPACKED, numpy_dtype


def fingerprint(value):
    """Equal only for values of the same types and bits, in the same order."""
    if isinstance(value, float):
        inside = struct.pack("d", value)
    elif isinstance(value, np.generic | np.ndarray) and not isinstance(value, str):
        inside = value.dtype.name, value.shape, value.tobytes()
    elif isinstance(value, complex):
        inside = struct.pack("dd", value.real, value.imag)
    elif isinstance(value, dict):
        extras = getattr(value, "default_factory", None), getattr(value, "_metadata", None)
        inside = [(fingerprint(key), fingerprint(item)) for key, item in value.items()], extras
    elif isinstance(value, list | tuple | deque):
        inside = [fingerprint(item) for item in value], getattr(value, "maxlen", None)
    elif isinstance(value, set | frozenset):
        inside = sorted(repr(fingerprint(item)) for item in value)
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        inside = fingerprint(vars(value))
    else:
        inside = hex(value) if isinstance(value, int) else repr(value)
    return type(value), inside


def numpy_scalars(name):
    size = UNPACKED[name]
    bits = st.sampled_from([b"\0", b"\1"]) if name == "bool" else st.binary(min_size=size, max_size=size)
    return bits.map(lambda data: np.frombuffer(data, numpy_dtype(name))[0])


texts = st.text(st.characters(exclude_categories=()), max_size=5) | st.sampled_from(["$", "value", "\ud800"])
hashable = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers() | st.sampled_from([2**53 - 1, 2**53, -(2**53), 2**128]),
        st.floats(),
        st.complex_numbers(),
        texts,
        st.binary(max_size=5),
        st.sampled_from(list(UNPACKED)).flatmap(numpy_scalars),
        st.dates() | st.timedeltas() | st.datetimes().map(lambda moment: moment.replace(fold=0)),
        st.decimals(allow_nan=False),
        st.builds(range, st.integers(), st.integers()),
        st.sampled_from([pathlib.Path("a/b"), pathlib.PurePosixPath("/"), np.str_("s")]),
    ),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3),
    max_leaves=3,
)


def containers(inner):
    mappings = st.dictionaries(texts | hashable, inner, max_size=3)
    fields = st.dictionaries(st.sampled_from(["lr", "$", "a b"]), inner)
    return st.one_of(
        *[st.lists(inner, max_size=3).map(cls) for cls in (list, tuple, deque, functools.partial(deque, maxlen=4))],
        *[mappings.map(cls) for cls in (dict, OrderedDict, Counter, functools.partial(defaultdict, list))],
        *[fields.map(lambda found, cls=cls: cls(**found)) for cls in (argparse.Namespace, types.SimpleNamespace)],
        st.sets(hashable, max_size=3),
    )


leaves = hashable | st.binary(max_size=3).map(bytearray) | st.sampled_from([slice(1, None), np.dtype("uint8")])


@settings(max_examples=settings().max_examples * 3)
@given(st.recursive(leaves, containers, max_leaves=8))
def test_any_value_keeps_its_types_and_bits_through_strict_json(value):
    class Building(values.Decoder):
        def object(self, name, value):
            return registry.BY_NAME[name].decode(value)

    def exact(digits):
        assert abs(int(digits)) < 2**53
        return int(digits)

    text = msgspec.json.encode(values.encode(value))
    for node in (msgspec.json.decode(text), json.loads(text, parse_constant=pytest.fail, parse_int=exact)):
        assert fingerprint(Building().decode(node)) == fingerprint(value)


def saved_and_read(path, state):
    """As `load` and as `open` give it back."""
    zckpt.save(path, state)
    loaded = {}
    zckpt.load(path, loaded)
    return loaded, zckpt.open(path).state


def test_the_types_of_real_state_survive_a_save(tmp_path):
    module = OrderedDict(b=1, a=2)
    module._metadata = OrderedDict({"": {"version": 2}})
    state = {
        "keys": {0: "int", "0": "text", (1, 2): "tuple", None: "none", "$": "tag", 1.5: "float"},
        "milestones": Counter({30: 1, 80: 2}),
        "module": module,
        "floats": [float("inf"), float("-inf"), float("nan"), -float("nan"), -0.0, 1.0, 1e22, 5e-324],
        "generator": np.random.default_rng(0).bit_generator.state,
        "huge": 10**5000,
        "scalars": (np.float32(0.1), np.int64(3), np.bool_(True), np.float64(1), b"\xff", {1, "a"}),
        "args": argparse.Namespace(out=pathlib.Path("runs/a"), betas=(0.9, 0.95), dtype=np.dtype("float16")),
        "started": datetime.datetime(2020, 1, 2, 3, 4, tzinfo=datetime.UTC),
        "EarlyStopping{'monitor': 'l'}": {"wait": 0, "stopped": False},
    }
    for found in saved_and_read(tmp_path / "c", state):
        assert fingerprint(found) == fingerprint(state)


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


class Colour(enum.IntEnum):
    RED = 1


LOOP = []
LOOP.append(LOOP)
UNSUPPORTED = {
    "object": object(),
    "function": len,
    "subclass of int": type("Count", (int,), {})(1),
    "subclass of tuple": type("Pair", (tuple,), {})((1, 2)),
    "factory": defaultdict(lambda: 0),
    "key": {object(): 1},
    "dtype": np.dtype(">f4"),
    "scalar": np.datetime64("2020"),
    "array": np.array(["text"]),
    "loop": LOOP,
    "depth": nested(100),
}


@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_an_unsupported_value_is_refused_by_name_before_anything_is_written(tmp_path, kind):
    with pytest.raises(zckpt.CheckpointError, match="'outer/culprit"):
        zckpt.save(tmp_path / "c", {"outer": {"culprit": UNSUPPORTED[kind]}})
    assert list(tmp_path.iterdir()) == []


def test_the_deepest_value_that_can_be_saved_can_be_read(tmp_path):
    for found in saved_and_read(tmp_path / "c", {"deep": nested(62)}):
        assert found == {"deep": nested(62)}


@dataclasses.dataclass(frozen=True)
class Config:
    width: object


def register(decode=lambda fields: Config(**fields)):
    zckpt.register_type(Config, "tests.Config", encode=vars, decode=decode)


@pytest.fixture
def forget():
    def run():
        registry.BY_TYPE.pop(Config, None)
        registry.BY_NAME.pop("tests.Config", None)

    register()
    yield run
    run()


def test_a_registered_type_survives_as_a_value_a_key_and_around_a_tensor(tmp_path, forget):
    plain = {"value": Config(3), "keys": {Config((1, 2)): {Config(4)}}}
    loaded, opened = saved_and_read(tmp_path / "c", plain | {"tensor": Config(np.arange(3))})
    assert loaded.pop("tensor").width.tolist() == opened.pop("tensor").value["width"][...].tolist() == [0, 1, 2]
    assert loaded == opened == plain


def test_an_unknown_type_opens_as_opaque_and_is_saved_again_unchanged(tmp_path, forget):
    state = {"value": Config(3), "keys": {Config(1): {Config(4)}, Config(2): None}}
    zckpt.save(tmp_path / "first", state)
    forget()
    with pytest.raises(zckpt.CheckpointError, match=r"tests\.Config.*register_type"):
        zckpt.load(tmp_path / "first", {})
    opened = zckpt.open(tmp_path / "first").state
    assert opened["value"] == zckpt.Opaque("tests.Config", {"width": 3})
    zckpt.save(tmp_path / "second", opened)
    register()
    assert zckpt.open(tmp_path / "second").state == state


@pytest.mark.parametrize("state", [{"value": Config(3)}, {"keys": {Config(3): 1}}], ids=["value", "key"])
def test_a_failing_decode_is_not_taken_for_damage(tmp_path, forget, state):
    zckpt.save(tmp_path / "c", state)
    register(decode=lambda fields: fields["height"])
    for read in (lambda: zckpt.open(tmp_path / "c").state, lambda: zckpt.load(tmp_path / "c", {})):
        with pytest.raises(zckpt.CheckpointError, match=r"tests\.Config.*Check its decode") as caught:
            read()
        assert not isinstance(caught.value, zckpt.CorruptCheckpointError)


@pytest.mark.parametrize(
    ("cls", "name"), [(Colour, "tests.Config"), (Colour, "python.Colour"), (Colour, ""), (Colour.RED, "tests.Red")]
)
def test_a_bad_registration_is_refused(forget, cls, name):
    with pytest.raises(zckpt.CheckpointError):
        zckpt.register_type(cls, name, encode=int, decode=Colour)


LONG = {"$": "object", "type": "python.range", "value": [0, 2**50, 1]}


@pytest.mark.parametrize("name", sorted(name for name in registry.BY_NAME if name.startswith(("python.", "numpy."))))
def test_no_built_in_type_unpacks_a_long_range(name):
    with pytest.raises(ValueError, match="a key is not a"):
        values.Decoder().decode({"$": "set", "value": [{"$": "object", "type": name, "value": LONG}]})


def test_references_ignore_unknown_fields():
    tensor = {"$": "tensor", "name": "t"}
    node = {"a": {"$": "int", "value": "0x1", "later": {"$": "per_rank"}}, "b": {"$": "dict", "value": [[1, tensor]]}}
    assert list(values.references(node)) == [tensor]
