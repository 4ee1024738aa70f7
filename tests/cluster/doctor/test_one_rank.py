"""One rank without torch: each check fails in turn, in a folder and on an object store."""

import os
import signal
import socket

import pytest

import zckpt
from tests.cli.doctor.runs import alone, needs_fork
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


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


def test_a_crash_is_reported_with_its_last_words():
    fault = "on_file('/arrays/wide', lambda: (os.write(2, b'driver fault'), os.kill(os.getpid(), signal.SIGKILL)))"
    found = alone("run", fault=fault)
    assert "crashed (Killed). driver fault" in found.failure("tensors")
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


def test_a_mount_that_does_not_answer_a_lookup_is_an_error_and_no_hang(tmp_path):
    found = alone(tmp_path, "--timeout", 1, fault="zckpt.storage.refresh = lambda path: time.sleep(1000)")
    assert found.status == 1
    assert "no answer within 1 s. Check the mount" in found.report["error"]["message"]


def test_storage_that_never_answers_is_a_failure_and_no_hang(tmp_path):
    found = alone(tmp_path, fault="limit('sync', 2); os.fsync = lambda fd: time.sleep(1000)")
    assert "no answer within 2 s" in found.failure("sync")
    assert found.named("not_run") == ["rename", "lock", "tensors", "devices", "speed"]
    assert os.listdir(tmp_path) == []


def test_a_process_that_freezes_is_given_up_on(tmp_path):
    fault = """
import zckpt.cli.doctor.exam
zckpt.cli.doctor.exam.MARGIN_SECONDS = 1
limit("sync", 2)
os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGSTOP)
"""
    found = alone(tmp_path, fault=fault)
    assert "no answer" in found.failure("sync")
    assert os.listdir(tmp_path) == []


def test_an_endpoint_that_never_answers_is_no_hang(s3):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = s3.environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        assert "no answer within 2 s" in alone(s3.new_url(), fault="limit('write', 2)", **variables).failure("write")


def test_tasks_of_srun_that_cannot_meet_fail_and_only_one_prints():
    fault = "time.sleep = lambda seconds: None"
    first, second = (alone("run", fault=fault, SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS=2) for rank in range(2))
    assert "Export MASTER_ADDR" in first.failure("ranks")
    assert first.named("ok") == ["cleanup"]
    assert (second.status, second.out, second.err) == (1, "", "")
    assert os.listdir() == []


def test_a_batch_script_without_srun_is_told_that_only_one_task_was_checked():
    found = alone("run", SLURM_PROCID=0, SLURM_NTASKS=8)
    assert (found.status, found.named("warning")) == (0, ["ranks"])
    assert "8 tasks" in found["ranks"]["detail"]
    assert "with srun" in found["ranks"]["remedy"]


def test_several_ranks_need_torch():
    found = alone("run", RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=29500)
    assert "Install torch" in found.failure("ranks")
