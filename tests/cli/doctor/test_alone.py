"""One rank without torch: each check of the storage passes, and fails."""

import os
import signal
from pathlib import Path

import pytest

import zckpt
from tests.cli.doctor.runs import alone, needs_fork
from tests.cli.files import contents
from tests.support.places import state

pytestmark = needs_fork
AFTER_RENAME = ["tensors", "devices", "speed"]
# Changes one value after a load has verified it, as bad memory would.
CHANGE_A_VALUE = """
def load(path, state, real=zckpt.load, **options):
    real(path, state, **options)
    if {where!r} in path:
        next(iter(state.values())).local[3, 5] = 7
zckpt.load = load
"""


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


@pytest.mark.parametrize(
    ("check", "fault", "words", "not_run"),
    [
        ("descriptors", "resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))", "ulimit -n", ["devices"]),
        ("write", "os.write = failing(errno.EDQUOT)", "quota raised", ["sync", "rename", "lock", *AFTER_RENAME]),
        ("sync", "os.fsync = failing(errno.EIO)", "Input/output error", ["rename", *AFTER_RENAME]),
        ("rename", "os.rename = failing(errno.ENOSYS)", "s3://", AFTER_RENAME),
        ("lock", "fcntl.flock = lambda *_: None", "granted the same lock", ["devices"]),
        ("tensors", CHANGE_A_VALUE.format(where="async_save"), "1 of 96,000 values", ["devices", "speed"]),
        ("speed", CHANGE_A_VALUE.format(where="/speed-"), "1 of 1,000,000 values", ["devices"]),
    ],
    ids=["descriptors", "write", "sync", "rename", "lock", "tensors", "speed"],
)
def test_a_check_fails_with_its_remedy_and_stops_only_those_that_need_it(check, fault, words, not_run):
    found = alone("new/run", fault=fault)
    assert words in found.failure(check)
    assert found.named("not_run") == not_run
    assert os.listdir() == []


def test_speed_is_measured_within_a_quarter_of_the_free_space():
    fault = "from zckpt.storage.local.storage import LocalStorage; LocalStorage.free_bytes = lambda self: 8_000_000"
    found = alone("run", fault=fault)
    assert (found.status, found.report["speed"]["bytes"]) == (0, 2_000_000)


def test_a_background_save_that_does_not_copy_the_state_is_found():
    fault = """
import types
zckpt.async_save = lambda *args, **options: types.SimpleNamespace(result=lambda: zckpt.save(*args, **options))
"""
    assert "wrong in a tensor from async_save" in alone("run", fault=fault).failure("tensors")


def test_no_locks_at_all_are_a_warning_since_saves_do_without():
    found = alone("run", fault="fcntl.flock = failing(errno.ENOLCK)", as_json=False)
    assert found.status == 0
    assert "warning  lock         The file system has no locks." in found.out
    assert "Remedy: Mount the file system with locks" in found.out
    assert found.out.endswith("with 1 warning.\n")


def test_what_cannot_be_removed_is_named():
    found = alone("run", fault="os.unlink = failing(errno.EIO)")
    (left,) = os.listdir("run")
    assert found.status == 1
    assert found["cleanup"]["status"] == "failed"
    assert found["cleanup"]["remedy"] == f"Delete {os.path.realpath('run')}/{left}."


def test_a_checkpoint_or_a_file_as_the_path_is_refused_and_stays_as_it_is():
    zckpt.save("run/step", state(1))
    Path("run/file").write_text("mine")
    before = contents("run"), os.stat("run/step").st_mtime_ns
    assert f"Give the folder that it lies in: {os.path.realpath('run')}" in alone("run/step").failure("write")
    assert "no part of it may be a file" in alone("run/file").failure("write")
    assert (contents("run"), os.stat("run/step").st_mtime_ns) == before


def test_a_crash_is_reported_with_its_last_words():
    fault = "on_file('/arrays/wide', lambda: (os.write(2, b'driver fault'), os.kill(os.getpid(), signal.SIGKILL)))"
    found = alone("run", fault=fault)
    assert "crashed (Killed). driver fault" in found.failure("tensors")
    assert os.listdir() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_in_the_middle_of_a_save_leaves_nothing(number):
    fault = f"on_file('/arrays/wide', lambda: (os.kill(SUPERVISOR, {number:d}), os.kill(os.getpid(), {number:d})))"
    found = alone("new/run", fault=fault)
    assert found.status == -number
    assert found.report["error"]["type"] == "Interrupted"
    assert "Nothing is left behind" in found.err
    assert os.listdir() == []


def test_an_object_store_passes_and_keeps_only_what_it_had(s3):
    url = s3.new_url()
    zckpt.save(f"{url}/step_1", state(1), storage_options=s3.options)
    before = s3.names(url)
    found = alone(url, **s3.environment)
    assert found.named("ok") == ["ranks", "descriptors", "write", "commit", "tensors", "speed", "cleanup"]
    assert s3.names(url) == before


def test_a_store_that_ignores_conditional_puts_gets_a_warning(s3, proxy):
    proxy.rule = lambda request: "strip" if request.method == "PUT" else None
    url = s3.new_url()
    found = alone(url, **proxy.address.environment)
    assert (found.status, found.named("warning")) == (0, ["commit"])
    assert "conditional puts" in found["commit"]["detail"]
    assert s3.names(url) == []


@pytest.mark.parametrize(("check", "key"), [("write", ""), ("commit", "manifest.json")])
def test_a_store_that_refuses_puts_fails_and_keeps_nothing(s3, proxy, check, key):
    proxy.inject("403", "PUT", key, times=100)
    url = s3.new_url()
    assert "keys" in alone(url, **proxy.address.environment).failure(check)
    assert s3.names(url) == []


def test_a_signal_leaves_nothing_in_an_object_store(s3):
    url = s3.new_url()
    found = alone(
        url, fault="zckpt.load = lambda *_, **__: (os.kill(SUPERVISOR, 15), time.sleep(99))", **s3.environment
    )
    assert found.status == -signal.SIGTERM
    assert s3.names(url) == []
