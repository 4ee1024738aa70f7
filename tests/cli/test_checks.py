import os
import statistics
import tracemalloc

import numpy as np
import pytest

import zckpt
from tests.cli.files import flip
from zckpt.engine.tools import diff, scan
from zckpt.format.dtypes import UNPACKED, numpy_dtype


def test_verify_lists_every_problem_and_quick_finds_all_but_changed_bytes(cli, small):
    assert cli("verify", "small").out.startswith("OK")
    flip("small/arrays/model/weight/c.1.0")
    assert cli("verify", "small", "--quick", "--json").json["ok"]
    os.remove("small/arrays/model/weight/c.2.0")
    os.truncate("small/arrays/model/bias/c.0", 3)
    assert len(cli("verify", "small", "--quick", "--json", status=1).json["problems"]) == 2
    out = cli("verify", "small", status=1).out
    assert all(part in out for part in ("weight/c.1.0", "weight/c.2.0", "bias/c.0", "3 problems"))


def test_stats_count_nan_and_inf_and_leave_them_out_of_the_range(cli):
    values = np.array([np.nan, -np.inf, 3, np.inf, -2, 0, 1, np.nan, np.nan])
    zckpt.save("one", {"x": values, "y": np.full(2, np.nan), "z": np.zeros((0, 2)), "tied": values, "s": np.array(2)})
    zckpt.reshard("one", "four", world_size=4, rechunk=True)  # the last chunk is padded
    moments = {"mean": pytest.approx(0.5), "std": pytest.approx(np.std([3, -2, 0, 1])), "norm": pytest.approx(14**0.5)}
    nothing = dict.fromkeys(["min", "max", "mean", "std", "norm"])
    assert cli("stats", "four", "--json").json["tensors"] == {
        "x": {"min": -2, "max": 3, "nan": 3, "inf": 2, **moments},
        "tied": {"min": -2, "max": 3, "nan": 3, "inf": 2, **moments},
        "y": {"nan": 2, "inf": 0, **nothing},
        "z": {"nan": 0, "inf": 0, **nothing},
        "s": {"min": 2, "max": 2, "nan": 0, "inf": 0, "mean": 2, "std": 0, "norm": 2},
    }
    shown = cli("stats", "four")
    assert ["x", "-2", "3", "3", "2", "0.5", "1.8", "3.74"] in shown.rows
    assert "NaN or inf in 3 of 5 tensors" in shown.out
    assert list(cli("stats", "four", "y", "--json").json["tensors"]) == ["y"]


def test_stats_know_every_dtype(cli):
    state = {name: np.array([4, 1, 2], np.float32).astype(numpy_dtype(name)) for name in UNPACKED}
    state |= {f"{name} nan": np.array([np.nan, 2]).astype(numpy_dtype(name)) for name in UNPACKED if "float" in name}
    zckpt.save("all", state, packed=True)
    for name, found in cli("stats", "all", "--json").json["tensors"].items():
        expected = (2, 2, 1) if name.endswith("nan") else (1, 1 if name == "bool" else 4, 0)
        assert (found["min"], found["max"], found["nan"]) == expected, name


@pytest.mark.parametrize("dtype", UNPACKED)
def test_mean_deviation_and_norm_are_numpys_in_float64(cli, monkeypatch, dtype):
    monkeypatch.setattr("zckpt.engine.tools.stats.STEP", 50)
    real, imaginary = np.random.default_rng(0).uniform(0, np.linspace(1, 100, 31)[:, None], (2, 31, 17))
    values = (real + 1j * imaginary if "complex" in dtype else real.round()).astype(numpy_dtype(dtype))
    zckpt.save("one", {"x": values}, packed=True)
    zckpt.reshard("one", "three", world_size=3, rechunk=True)
    wide = np.abs(values.astype(np.complex128)) if "complex" in dtype else values.astype(np.float64)
    wide = wide[np.isfinite(wide)]
    found = cli("stats", "three", "--json").json["tensors"]["x"]
    expected = [wide.mean(), wide.std(), np.linalg.norm(wide)]
    assert [found["mean"], found["std"], found["norm"]] == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize(
    ("offset", "scale"), [(1e9, 1), (0, 1e200), (0, 1e-200), (0, 1e-310), (0, 4e307), (0.1, 0)], ids=str
)
def test_the_deviation_survives_a_large_mean_and_extreme_sizes(cli, monkeypatch, offset, scale):
    monkeypatch.setattr("zckpt.engine.tools.stats.STEP", 3)
    values = offset + scale * np.array([-4, -4, -3.9, 4, 3.5, 4, 0.3, 1, -1, 2])
    zckpt.save("c", {"x": values})
    found = cli("stats", "c", "--json").json["tensors"]["x"]
    exact = [statistics.mean(values.tolist()), statistics.pstdev(values.tolist())]  # these work in fractions
    assert [found["mean"], found["std"]] == pytest.approx(exact, rel=1e-7 if offset else 1e-11, abs=0)


def test_stats_of_large_integers_are_exact(cli):
    zckpt.save("big", {"x": np.array([2**64 - 1, 5], np.uint64)})
    assert ["x", "5", str(2**64 - 1), "0", "0"] == cli("stats", "big").rows[1][:5]
    assert cli("stats", "big", "--json").json["tensors"]["x"]["max"] == {"$": "int", "value": hex(2**64 - 1)}


def test_stats_never_come_from_damaged_bytes(cli, small):
    flip("small/arrays/model/weight/c.1.0")
    assert cli("stats", "small", "--json", status=1).json["error"]["type"] == "CorruptCheckpointError"


@pytest.mark.parametrize("command", [("stats", "a"), ("diff", "a", "b"), ("diff", "a", "columns", "--sort", "change")])
def test_memory_does_not_grow_with_a_tensor(cli, monkeypatch, command):
    values = np.zeros((4096, 2048), np.float32)
    zckpt.save("a", {"x": values})
    zckpt.save("b", {"x": values + 1})
    zckpt.reshard("b", "columns", world_size=2, axis=1, rechunk=True)
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    for module in (scan, diff):
        monkeypatch.setattr(module, "WINDOW_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        cli(*command, status=int(command[0] == "diff"))
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 3
    finally:
        tracemalloc.stop()
