"""Several ranks, of which some are late, missing, stuck or unlike the others."""

import os
import signal

from tests.cli.doctor.runs import needs_fork, reporter
from tests.torch.checkup.jobs import SHORT, job

pytestmark = needs_fork
# Rank 0 has two "accelerators", and rank 1 has one, all of them the CPU.
ACCELERATORS = """
import threading
from zckpt.torch.checkup import devices
current = threading.local()  # as torch's current device is

def load(path, *args, real=zckpt.load, **options):
    assert "/device-" not in path or current.is_chosen
    real(path, *args, **options)
zckpt.load = load

def accelerators(place, neighbours):
    current.is_chosen = True
    found = {index: devices.host() for index in range(place, 3, neighbours)}
    for index, device in found.items():
        device.name = f"made-up:{index}"
        if index == BROKEN:
            device.get = lambda tensor, get=device.get: get(tensor) | 1
    return list(found.values())
devices.accelerators = accelerators
"""


def test_every_device_is_checked_and_the_speed_is_that_of_one(tmp_path):
    found = reporter(job(2, tmp_path, fault=f"BROKEN = None{ACCELERATORS}"))
    assert "on 3 made-up devices" in found["devices"]["detail"]
    assert (found.status, found.report["speed"]["device"]) == (0, "made-up")


def test_a_second_device_that_changes_values_is_named_with_its_rank(tmp_path):
    found = reporter(job(2, tmp_path, fault=f"stop_after('devices')\nBROKEN = 2{ACCELERATORS}"))
    assert "On rank 0: On made-up:2, " in found.failure("devices")
    assert os.listdir(tmp_path) == []


def test_locks_that_other_machines_do_not_see_are_a_warning_though_the_machines_have_one_name(tmp_path):
    fault = """
from zckpt.torch.ranks import network
stop_after("lock")
network.stack_name = lambda: "loopback"
if RANK:
    network.machine_name, fcntl.flock = lambda: "another", lambda *_: None
"""
    found = reporter(job(2, tmp_path, fault=fault))
    assert (found.status, found.report["machines"], found.named("warning")) == (0, 2, ["lock"])
    assert "only within one machine" in found["lock"]["detail"]


def test_ranks_with_other_paths_are_refused(tmp_path):
    found = reporter(job(2, tmp_path / "run", fault="sys.argv[2] += str(RANK)"))
    assert "The ranks disagree on PATH" in found.failure("network")
    assert os.listdir(tmp_path) == []


def test_a_limit_that_only_one_rank_has_fails_all(tmp_path):
    fault = "stop_after('descriptors')\nif RANK: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    found = reporter(job(2, tmp_path, fault=fault))
    assert found.failure("descriptors").startswith("On rank 1: ")


def test_a_signal_to_all_ranks_leaves_nothing_and_only_one_speaks(tmp_path):
    fault = "zckpt.async_save = lambda *_, **__: (os.kill(SUPERVISOR, signal.SIGTERM), time.sleep(99))"
    runs = job(2, tmp_path / "new/run", fault=fault)
    assert reporter(runs).report["error"]["type"] == "Interrupted"
    assert (runs[1].status, runs[1].err) == (-signal.SIGTERM, "")
    assert os.listdir(tmp_path) == []


def test_without_rank_0_the_lowest_rank_that_came_reports(tmp_path):
    runs = job(4, tmp_path, *SHORT, ranks=[1, 3])
    assert "rank 0, rank 2 did not come" in reporter(runs).failure("ranks")
    assert [one.err for one in runs] == ["", ""]


def test_two_processes_with_one_rank_do_not_pass_for_two_ranks(tmp_path):
    quiet, speaking = sorted(job(2, tmp_path, *SHORT, ranks=[0, 0]), key=lambda one: one.out)
    assert "rank 1 did not come" in speaking.failure("ranks")
    assert (quiet.status, quiet.out) == (1, "")
    assert "Another process has come as rank 0" in quiet.err


def test_an_interface_that_one_rank_lacks_fails_the_network(tmp_path):
    found = reporter(job(2, tmp_path, fault="if RANK: os.environ['GLOO_SOCKET_IFNAME'] = 'absent0'"))
    assert "GLOO_SOCKET_IFNAME" in found.failure("network")
    assert found.named("ok") == ["ranks", "cleanup"]


def test_a_rank_that_starts_later_than_a_step_may_take_is_waited_for(tmp_path):
    found = reporter(job(2, tmp_path, fault="stop_after('network'); limit('ranks', 6); time.sleep(7 * RANK)"))
    assert (found.status, found.named("warning")) == (0, [])


def test_ranks_share_the_size_of_the_first_timed_save(tmp_path):
    fault = "from zckpt.cli.doctor import speed; speed._FIRST_ROWS, speed._ENOUGH_SECONDS = 500, 0"
    found = reporter(job(2, tmp_path, fault=fault))
    assert (found.status, found.report["speed"]["bytes"]) == (0, 2_000_000)


def test_a_slow_disk_is_not_taken_for_bad_memory(tmp_path):
    fault = """
from zckpt.cli.doctor import tensors
def save(self, real=tensors._RoundTrip.save):
    self._exam.timeout = 1
    time.sleep(5 * RANK)
    real(self)
tensors._RoundTrip.save = save
"""
    assert "raise --timeout" in reporter(job(2, tmp_path, fault=fault)).failure("tensors")
    assert os.listdir(tmp_path) == []


def test_a_rank_whose_storage_hangs_is_named(tmp_path):
    fault = """
from zckpt.cli.doctor import storage
def shared(exam, real=storage.shared):
    exam.timeout = 4
    return real(exam)
storage.shared = shared
if RANK:
    limit("shared", 2)
    os.fsync = lambda fd: time.sleep(1000)
"""
    found = reporter(job(2, tmp_path, fault=fault))
    assert found.failure("shared").startswith("On rank 1: There was no answer within 2 s.")
    assert os.listdir(tmp_path) == []


def test_when_rank_0_is_killed_another_explains_and_cleans_up(tmp_path):
    fault = "if not RANK: on_file('/arrays/wide', lambda: (os.kill(SUPERVISOR, signal.SIGKILL), time.sleep(99)))"
    first, second = job(2, tmp_path / "run", fault=fault)
    assert (first.status, second.status) == (-signal.SIGKILL, 1)
    assert "Rank 1 failed the check 'tensors'" in second.err
    assert os.listdir(tmp_path) == []


def test_ranks_pass_on_an_object_store(s3):
    url = s3.new_url()
    found = reporter(job(2, url, **s3.environment))
    assert (found.status, found.named("not_run"), found.named("warning")) == (0, ["devices"], [])
    assert s3.names(url) == []
