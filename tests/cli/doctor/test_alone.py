"""One rank without torch: what is in PATH stays as it is. The failures of each check are in tests/cluster."""

import os
import signal
from pathlib import Path

import pytest

import zckpt
from tests.cli.doctor.runs import alone, needs_fork
from tests.cli.files import contents
from tests.support.places import state

pytestmark = needs_fork


def test_a_healthy_folder_passes_and_its_checkpoints_are_not_touched():
    zckpt.save("run/step_00000001", state(1))
    Path("run/.zckpt-trash-" + "0" * 32).mkdir()  # which a save into `run` would sweep
    before = contents("run"), sorted(os.listdir("run"))
    found = alone("run", "--megabytes", 9)
    assert (found.status, found.err) == (0, "")
    assert found.named("ok") == [
        "ranks",
        "descriptors",
        "write",
        "sync",
        "rename",
        "lock",
        "tensors",
        "speed",
        "cleanup",
    ]
    assert found.named("not_run") == ["devices"]
    report = found.report
    assert (report["path"], report["ok"], report["world_size"]) == (os.path.realpath("run"), True, 1)
    assert report["speed"]["bytes"] in (4_000_000, 8_000_000)  # the first, if that save was slow
    assert all(report["speed"][f"{kind}_seconds"] > 0 for kind in ("save", "load", "pause"))
    assert (contents("run"), sorted(os.listdir("run"))) == before


def test_only_the_folders_that_were_made_for_it_are_removed():
    os.mkdir("empty")
    found = alone("empty/new/deeper", as_json=False)
    assert found.status == 0
    assert found.out.splitlines()[-1] == f"OK: zckpt works at {os.path.realpath('empty/new/deeper')} on 1 rank."
    assert os.listdir("empty") == []


def test_a_checkpoint_or_a_file_as_the_path_is_refused_and_stays_as_it_is():
    zckpt.save("run/step", state(1))
    Path("run/file").write_text("mine")
    before = contents("run"), os.stat("run/step").st_mtime_ns
    assert f"Give the folder that it lies in: {os.path.realpath('run')}" in alone("run/step").failure("write")
    assert "no part of it may be a file" in alone("run/file").failure("write")
    assert (contents("run"), os.stat("run/step").st_mtime_ns) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_in_the_middle_of_a_save_leaves_nothing(number):
    fault = f"on_file('/arrays/wide', lambda: (os.kill(SUPERVISOR, {number:d}), os.kill(os.getpid(), {number:d})))"
    found = alone("new/run", fault=fault)
    assert found.status == -number
    assert found.report["error"]["type"] == "Interrupted"
    assert "Nothing is left behind" in found.err
    assert os.listdir() == []
