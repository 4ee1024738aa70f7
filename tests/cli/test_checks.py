import os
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
    assert cli("stats", "four", "--json").json["tensors"] == {
        "x": {"min": -2, "max": 3, "nan": 3, "inf": 2},
        "tied": {"min": -2, "max": 3, "nan": 3, "inf": 2},
        "y": {"min": None, "max": None, "nan": 2, "inf": 0},
        "z": {"min": None, "max": None, "nan": 0, "inf": 0},
        "s": {"min": 2, "max": 2, "nan": 0, "inf": 0},
    }
    shown = cli("stats", "four")
    assert ["x", "-2", "3", "3", "2"] in shown.rows
    assert "NaN or inf in 3 of 5 tensors" in shown.out
    assert list(cli("stats", "four", "y", "--json").json["tensors"]) == ["y"]


def test_stats_know_every_dtype(cli):
    state = {name: np.array([4, 1, 2], np.float32).astype(numpy_dtype(name)) for name in UNPACKED}
    state |= {f"{name} nan": np.array([np.nan, 2]).astype(numpy_dtype(name)) for name in UNPACKED if "float" in name}
    zckpt.save("all", state, packed=True)
    for name, found in cli("stats", "all", "--json").json["tensors"].items():
        expected = (2, 2, 1) if name.endswith("nan") else (1, 1 if name == "bool" else 4, 0)
        assert (found["min"], found["max"], found["nan"]) == expected, name


def test_stats_of_large_integers_are_exact(cli):
    zckpt.save("big", {"x": np.array([2**64 - 1, 5], np.uint64)})
    assert ["x", "5", str(2**64 - 1), "0", "0"] in cli("stats", "big").rows
    assert cli("stats", "big", "--json").json["tensors"]["x"]["max"] == {"$": "int", "value": hex(2**64 - 1)}


def test_stats_never_come_from_damaged_bytes(cli, small):
    flip("small/arrays/model/weight/c.1.0")
    assert cli("stats", "small", "--json", status=1).json["error"]["type"] == "CorruptCheckpointError"


@pytest.mark.parametrize("command", [("stats", "a"), ("diff", "a", "b"), ("diff", "a", "columns")])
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
