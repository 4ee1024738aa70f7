"""Reading without the names that only POSIX has. `windows.py` takes them away; real Windows is not tested."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import zckpt
from tests.support import places

place = places.place

SAVED = {"w": np.arange(1_500_000, dtype=np.uint32).reshape(1500, 1000)}
SUMS = [int(one.sum(dtype=np.uint64)) for one in (SAVED["w"], SAVED["w"], SAVED["w"][:, ::2])]


def on_windows(folder, *arguments, **environment):
    command = [sys.executable, Path(__file__).with_name("windows.py"), *arguments]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | environment))


def test_reading_works_and_writing_says_that_it_does_not(tmp_path):
    zckpt.save(tmp_path / "plain", SAVED)
    zckpt.save(tmp_path / "packed", SAVED, packed=True, compression="lz4")
    for name in ("w.safetensors", "w.npz"):
        zckpt.convert(tmp_path / "plain", tmp_path / name)
    with zckpt.CheckpointManager(tmp_path / "run") as run:
        run.save(1, SAVED)
        run.save(2, SAVED)
    before = sorted(tmp_path.rglob("*"))
    found = on_windows(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    assert found["sums"] == [SUMS] * 4
    assert found["step"] == 2
    for line, (code, text) in found["commands"].items():
        assert code == 0, f"{line}: {text}"
    for text in found["refusals"]:
        assert text.startswith("UsageError")
        assert "on Windows it only reads" in text
    code, text = found["prune"]
    assert code != 0
    assert "Windows" in text


def test_a_verified_load_from_an_object_store_works(tmp_path, place):
    zckpt.save(place.url, SAVED, **place.options)
    assert on_windows(tmp_path, place.url, **place.server.environment) == SUMS
