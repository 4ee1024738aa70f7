import math
import os
import shutil
import struct
from collections import OrderedDict
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zckpt
from tests.cli.files import flip
from zckpt.engine.tools import diff, scan
from zckpt.engine.tools.distance import distance
from zckpt.format.dtypes import UNPACKED, numpy_dtype
from zckpt.format.manifest import decode_manifest, encode_manifest

INF = {"$": "float", "value": "inf"}
OTHER_NAN = struct.unpack(">d", bytes.fromhex("7ff8000000000001"))[0]


@pytest.fixture
def between(cli):
    """The differences between two states by name, and their text."""

    def compare(a, b, status=1):
        zckpt.save("a", a, packed=True)
        zckpt.save("b", b, packed=True)
        data = cli("diff", "a", "b", "--json", status=status).json
        assert data["equal"] == (status == 0)
        return {one["name"]: one for one in data["differences"]}, cli("diff", "a", "b", status=status).out

    return compare


def test_equal_grids_are_compared_by_digest_without_reading_chunks(cli, small):
    zckpt.reshard("small", "eight", world_size=8)
    shutil.rmtree("small/arrays")
    data = cli("diff", "small", "eight", "--json").json
    assert data["equal_by_digest"] == data["tensors_compared"] == 3
    assert "unread" in cli("diff", "small", "eight").out


def test_only_chunks_with_other_digests_are_read(cli, small):
    small["model"]["weight"][5, 3] += 2
    zckpt.save("changed", small, step=7, metadata={"loss": 0.5})
    zckpt.reshard("changed", "other", world_size=4, rechunk=True)
    os.remove("other/arrays/model/weight/c.0.0")
    out = cli("diff", "small", "other", status=1).out
    assert "model/weight: 1 of 96 elements differs, by 2 at [5, 3]: 63 vs 65" in out
    assert "model/tied: 1 of 96" in out


def test_ranks_grids_packing_and_compression_are_no_difference(cli, small):
    zckpt.save("squeezed", small, step=7, metadata={"loss": 0.5}, packed=True, compression="zstd")
    zckpt.reshard("squeezed", "three", world_size=3, axis=-1, rechunk=True)
    for a, b in (("single", "squeezed"), ("small", "three")):
        data = cli("diff", a, b, "--json").json
        assert (data["equal"], data["equal_by_digest"]) == (True, 0)


def test_damage_is_an_error_and_not_a_difference(cli, small):
    flip("small/arrays/model/weight/c.1.0")
    assert cli("diff", "single", "small", "--json", status=1).json["error"]["type"] == "CorruptCheckpointError"


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_largest_difference_is_found_across_windows_and_grids(cli, monkeypatch, axis):
    for module in (scan, diff):
        monkeypatch.setattr(module, "WINDOW_BYTES", 100)
    monkeypatch.setattr("zckpt.engine.tools.distance.STEP", 5)
    a, b = np.random.default_rng(axis).integers(0, 9, (2, 7, 5, 6))
    for name, values, along in (("a", a, 1), ("b", b, axis)):
        zckpt.save(f"{name}1", {"x": values})
        zckpt.reshard(f"{name}1", name, world_size=3, axis=along, rechunk=True)
    [found] = cli("diff", "a", "b", "--json", status=1).json["differences"]
    index = np.unravel_index(abs(a - b).argmax(), a.shape)
    assert (found["count"], found["max_abs_diff"]) == ((a != b).sum(), abs(a - b).max())
    assert (found["index"], found["at"]) == (list(index), [a[index], b[index]])


def test_nan_equals_itself_and_is_infinitely_far_from_a_number(between):
    a = {"same": np.array([np.nan, np.inf, 1]), "lost": np.array([1.0, 2]), "sign": np.array([np.inf])}
    b = {"same": np.array([np.nan, np.inf, 3]), "lost": np.array([9, np.nan]), "sign": np.array([-np.inf])}
    found, out = between(a, b)
    assert (found["same"]["count"], found["same"]["max_abs_diff"]) == (1, 2)
    assert (found["lost"]["count"], found["lost"]["max_abs_diff"], found["lost"]["index"]) == (2, INF, [1])
    assert found["sign"]["max_abs_diff"] == INF
    assert "2 vs nan" in out


def test_the_sign_of_zero_and_the_bits_of_a_nan_are_differences_of_no_size(between):
    found, out = between({"x": np.array([0.0, np.nan, 1])}, {"x": np.array([-0.0, OTHER_NAN, 1])})
    assert (found["x"]["count"], found["x"]["max_abs_diff"]) == (2, 0)
    assert "only in bits" in out
    assert "0 vs -0" in out


def test_large_integers_neither_round_nor_wrap(between):
    a = {"near": np.array([2**62]), "far": np.array([-(2**63) + 1, -(2**63)]), "byte": np.array([0], np.uint8)}
    b = {"near": np.array([2**62 + 1]), "far": np.array([2**63 - 1] * 2), "byte": np.array([255], np.uint8)}
    found, _ = between(a, b)
    assert (found["near"]["max_abs_diff"], found["byte"]["max_abs_diff"]) == (1, 255)
    assert (found["far"]["max_abs_diff"], found["far"]["index"]) == ({"$": "int", "value": hex(2**64 - 1)}, [1])


def test_another_dtype_or_shape_is_a_difference_even_with_the_same_bytes(between):
    values = np.array([1, 1 + 2**-10], np.float32)
    a = {"cast": values, "zeros": np.zeros(4, np.float32), "view": np.ones(1, np.float32), "shape": np.zeros((2, 3))}
    b = {"cast": values.astype(ml_dtypes.bfloat16), "zeros": np.zeros(4, np.int32), "shape": np.zeros((3, 2))}
    found, out = between(a, b | {"view": a["view"].view(np.int32)})
    assert [found[name]["kind"] for name in a] == ["dtype", "dtype", "dtype", "shape"]
    assert (found["cast"]["max_abs_diff"], found["view"]["count"]) == (2**-10, 1)
    assert "zeros: float32 vs int32; the values are equal" in out
    assert "shape: float64[2, 3] vs float64[3, 2]" in out


def exact_gap(a, b):
    """None for equal values."""
    if a != a and b != b:
        return None
    if a == b:
        both_floats = isinstance(a, float) and isinstance(b, float)
        return 0 if both_floats and math.copysign(1, a) != math.copysign(1, b) else None
    return abs(Fraction(a) - Fraction(b)) if math.isfinite(a) and math.isfinite(b) else math.inf


REAL = sorted(name for name in UNPACKED if "complex" not in name)
EDGES = [0, 1, -1, 255, 2**32, -(2**32), 2**53, 2**53 + 1, 2**63 - 1, -(2**63), 2**63]


@given(st.permutations(REAL), st.lists(st.sampled_from(EDGES) | st.floats(width=32), min_size=1, max_size=8))
def test_distances_between_dtypes_agree_with_exact_arithmetic(names, numbers):
    with np.errstate(all="ignore"):
        wide = [
            np.array([one]) if "float" not in name else np.array([float(one)]) for name in names[:2] for one in numbers
        ]
        cast = [one.astype(numpy_dtype(names[at // len(numbers)])) for at, one in enumerate(wide)]
    a, b = np.concatenate(cast[: len(numbers)]), np.concatenate(cast[len(numbers) :])
    exact = [list(map(float if "float" in side.dtype.name else int, side)) for side in (a, b)]
    gaps = [gap for gap in map(exact_gap, *exact) if gap is not None]
    found = distance(a, b, ((0, len(numbers)),))
    assert (found.count if found else 0) == len(gaps)
    assert not gaps or found.largest == pytest.approx(float(max(gaps)), rel=1e-15, abs=0)


def test_complex_numbers_differ_by_the_magnitude_of_their_difference(between):
    a, b = np.array([1 + 1j, complex(np.nan, 1)]), np.array([4 + 5j, complex(np.nan, 2)])
    found, _ = between({"x": a, "y": np.array([3j], np.complex64)}, {"x": b, "y": np.array([4], np.int8)})
    assert (found["x"]["count"], found["x"]["max_abs_diff"], found["y"]["max_abs_diff"]) == (2, 5, 5)


@pytest.mark.parametrize(
    ("a", "b", "text"),
    [
        (1, 1.0, "1 vs 1.0"),
        (1, True, "1 vs True"),
        (0.0, -0.0, "0.0 vs -0.0"),
        (math.nan, OTHER_NAN, '"nan"'),
        (2**70, 2**70 + 1, "424 vs 1180591620717411303425"),
        (1 << 20000, (1 << 20000) + 1, "0 vs …00000000001"),
        ([1, 2], (1, 2), "[1, 2] vs (1, 2)"),
        (list(range(99)), [*range(98), 0], "98] vs …"),
        (None, {}, "None vs {}"),
        (Path("a"), Path("b"), "Path('a') vs python.Path('b')"),
        (np.float32(1), np.array(1, np.float32), "vs float32[]"),
    ],
    ids=range(11),
)
def test_plain_values_are_compared_with_their_types(between, a, b, text):
    found, out = between({"group": [{"x": a}]}, {"group": [{"x": b}]})
    assert [(name, one["kind"]) for name, one in found.items()] == [("group/0/x", "value")]
    assert text in out


def test_equal_values_are_equal_in_any_order_and_nan_is_one_of_them(between):
    items = {"nan": math.nan, "set": {"a", "b"}, 3: b"x", "t": np.ones(2), "rng": zckpt.RngState()}
    assert between({"x": items}, {"x": OrderedDict(reversed(items.items()))}, status=0)[0] == {}


def test_what_only_one_side_has_is_named_once(between):
    both = {"w": np.ones(2)}
    found, out = between({"m": both | {"head": np.ones(1)}, "opt": both, 1: 0}, {"m": both, "new": None, True: 0})
    kinds = {"m/head": "only_in_a", "opt": "only_in_a", "1": "only_in_a", "new": "only_in_b", "True": "only_in_b"}
    assert {name: one["kind"] for name, one in found.items()} == kinds
    assert "opt: only in A (1 tensor)" in out


def test_tensors_in_lists_of_other_lengths_are_still_compared(between):
    found, _ = between({"x": [np.ones(1)]}, {"x": [np.zeros(1), np.ones(1)]})
    assert {name: one["kind"] for name, one in found.items()} == {"x": "value", "x/0": "elements"}


def test_per_rank_values_and_their_tensors_are_compared(between):
    a, b = ({"own": zckpt.PerRank({"seen": at, "t": np.full(2, at), "same": 1})} for at in (1, 2))
    assert {name: one["kind"] for name, one in between(a, b)[0].items()} == {
        "own/0/seen": "value",
        "own/0/t": "elements",
    }


def test_per_rank_values_of_other_world_sizes_differ(cli):
    zckpt.save("a", {"own": zckpt.PerRank(1)})
    zckpt.reshard("a", "b", world_size=2)
    cli("diff", "a", "b")  # resharding keeps the values of the ranks that saved
    manifest = decode_manifest(Path("b/manifest.json").read_bytes(), "b")
    state = {"own": manifest.state["own"] | {"world_size": 2}}
    Path("b/manifest.json").write_bytes(encode_manifest(msgspec.structs.replace(manifest, state=state)))
    assert "own: values of 1 rank vs 2" in cli("diff", "a", "b", status=1).out


def test_the_step_and_the_metadata_are_compared(cli, small):
    zckpt.save("later", small, step=8, metadata={"loss": 0.4})
    found = cli("diff", "small", "later", "--json", status=1).json["differences"]
    assert [(one["section"], one["name"], one["b"]) for one in found] == [
        ("step", "step", 8),
        ("metadata", "loss", 0.4),
    ]


def test_many_tensors_make_a_table_and_the_largest_difference_is_named(between):
    a, b = ({f"t{at}": np.array([0, at * scale]) for at in range(1, 20)} for scale in (0, 1))
    out = between(a, b)[1]
    assert ["t7", "50%", "7"] in [line.split() for line in out.splitlines()]
    assert "largest: t19: 1 of 2 elements differs, by 19 at [1]: 0 vs 19" in out


def relative_change(a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.linalg.norm(b - a) / np.linalg.norm(a)


@pytest.fixture
def drifted():
    """The checkpoints `a` and `b`, of 4 ranks, and each tensor's relative change."""
    random = np.random.default_rng(0)
    a = {"h.1.weight": 1000, "h.2.weight": 1e-3, "h.10.weight": 1, "h.2.bias": 1, "frozen": 1}
    a = {name: random.normal(0, size, (8, 6)).astype(np.float32) for name, size in a.items()}
    b = {name: values.copy() for name, values in a.items()}
    b["h.1.weight"] += 1  # the most in absolute terms, and the least in relative ones
    b["h.2.weight"] *= 3
    b["h.10.weight"][0] += 0.1  # the other chunks have equal digests, and still count for the norm
    b["h.2.bias"] *= 1.5
    for name, model in (("a", a), ("b", b)):
        zckpt.save(f"{name}1", {"model": model, "lr": 0.1, "name": name}, step=ord(name))
        zckpt.reshard(f"{name}1", name, world_size=4, rechunk=True)
    return {f"model/{name}": relative_change(a[name], b[name]) for name in a if name != "frozen"}


def names_in(outcome):
    return [one["name"] for one in outcome.json["differences"]]


def test_sorting_by_change_lists_the_largest_relative_change_first(cli, drifted):
    expected = sorted(drifted, key=drifted.get, reverse=True)
    found = cli("diff", "a", "b", "--sort", "change", "--json", status=1)
    assert names_in(found) == ["step", "name", *expected]
    changes = {one["name"]: one["relative_change"] for one in found.json["differences"][2:]}
    assert changes == pytest.approx(drifted, rel=1e-12)
    rows = cli("diff", "a", "b", "--sort", "change", status=1).rows[1:5]
    assert [(row[0], row[-1]) for row in rows] == [(name, f"{drifted[name]:.3g}") for name in expected]
    assert cli("diff", "a", "b", "--sort", "name", status=1) == cli("diff", "a", "b", status=1)


def test_a_name_chooses_what_is_compared_and_read(cli, drifted):
    shutil.rmtree("b/arrays/model/h.1.weight")
    assert names_in(cli("diff", "a", "b", "model/h.2", "--json", status=1)) == ["model/h.2.weight", "model/h.2.bias"]
    assert names_in(cli("diff", "a", "b", "*.bias", "--json", status=1)) == ["model/h.2.bias"]
    assert names_in(cli("diff", "a", "b", "name", "--json", status=1)) == ["name"]
    for equal in ("lr", "model/frozen"):
        assert f"No differences in {equal!r}" in cli("diff", "a", "b", equal).out
    assert "Did you mean 'model/frozen'" in cli("diff", "a", "b", "model/frozn", status=2).err


def test_a_chosen_tensor_that_one_side_lacks_is_a_difference(cli):
    zckpt.save("a", {"model": {"w": np.ones(2)}, "ema": {"w": np.ones(2)}})
    zckpt.save("b", {"model": {"w": np.ones(2)}})
    for pattern in ("ema/w", "*/w", "ema"):
        assert names_in(cli("diff", "b", "a", pattern, "--json", status=1)) == ["ema"]
    cli("diff", "a", "b", "model")


def test_a_tolerance_lets_small_relative_changes_pass(cli, drifted):
    border = drifted["model/h.10.weight"]
    for tolerance in (border * 0.999, border * 1.001):
        found = cli("diff", "a", "b", "model", "--tolerance", tolerance, "--json", status=1)
        assert set(names_in(found)) == {name for name, change in drifted.items() if change > tolerance}
        assert found.json["within_tolerance"] == 4 - len(names_in(found))
    assert "4 tensors changed within the tolerance" in cli("diff", "a", "b", "model", "--tolerance", 3).out
    for wrong in ("-1", "nan", "inf"):
        cli("diff", "a", "b", "--tolerance", wrong, status=2)


def test_no_tolerance_covers_nan_integers_dtypes_or_a_change_from_zero(cli):
    pairs = {
        "nan": ([1.0, 2.0], [1.0, np.nan]),
        "inf": ([np.inf, 2.0], [-np.inf, 2.0]),
        "zero": ([0.0], [1e-30]),
        "count": ([10**6], [10**6 + 1]),
        "dtype": (np.ones(1), np.ones(1, np.float32)),
        "shape": ([1.0], [1.0, 1.0]),
        "passes/sign": ([0.0], [-0.0]),
        "passes/mask": ([-np.inf, 1.0], [-np.inf, 1.001]),
        "passes/huge": ([1e300, 1e300], [1e300, 1.001e300]),
        "passes/tiny": ([1e-300, 1e-300], [1e-300, 1.001e-300]),
    }
    for side, name in enumerate("ab"):
        zckpt.save(name, {key: np.asarray(pair[side]) for key, pair in pairs.items()}, packed=True)
    found = cli("diff", "a", "b", "--tolerance", 0.01, "--json", status=1).json["differences"]
    assert {one["name"]: one.get("relative_change") for one in found} == {
        **dict.fromkeys(["nan", "inf", "zero"], INF),
        "count": pytest.approx(1e-6),
        "dtype": 0,
        "shape": None,
    }
    assert cli("diff", "a", "b", "passes", "--tolerance", 1e-4, "--json", status=1).json["within_tolerance"] == 1
