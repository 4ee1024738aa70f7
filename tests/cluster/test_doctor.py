"""The doctor where a cluster is broken: ranks that are missing, stuck or cut off, and disks that are not shared."""

import os
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from tests.cli.doctor.runs import Run, alone, needs_fork, program, reporter, run, words
from tests.torch.checkup.jobs import job

pytestmark = needs_fork
# Ranks get three times as long to come, which is enough on a busy machine.
SHORT = ("--timeout", 4)


@pytest.fixture
def isolated():
    """Runs a shell script with mounts and a network of its own, in which only loopback is up."""
    start = ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c"]
    try:
        subprocess.run([*start, "ip link set lo up && mount -t tmpfs none /tmp"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("namespaces cannot be made here")
    return lambda script, **variables: run([*start, f"ip link set lo up; {script}"], **variables)


def doctor(path, *flags):
    return shlex.join([sys.executable, "-m", "zckpt", *words(path, "--json", *flags)])


def srun(isolated, folder, commands):
    """Start each command as srun would. Rank 0 then serves the store."""
    script = ""
    for rank, command in enumerate(commands):
        file = folder / str(rank)
        script += f"(SLURM_PROCID={rank} {command} >{file}.out 2>{file}.err; echo $? >{file}.status) &\n"
    isolated(f"{script}wait", SLURM_STEP_NUM_TASKS=len(commands), MASTER_ADDR="127.0.0.1", MASTER_PORT=29500)
    texts = [[(folder / f"{rank}.{kind}").read_text() for kind in ("status", "out", "err")] for rank in range(2)]
    return [Run(int(status), out, err) for status, out, err in texts]


@pytest.mark.parametrize("fault", ["", "if RANK: os.fsync = failing(errno.EIO)"], ids=["healthy", "broken"])
def test_under_torchrun_the_report_is_whole_and_no_rank_is_killed(isolated, tmp_path, fault):
    (tmp_path / "main.py").write_text(program(fault))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    module = [str(tmp_path / "main.py")] if fault else ["-m", "zckpt"]
    found = isolated(shlex.join([*torchrun, *module, *words(tmp_path / "run", "--json")]))
    if fault:
        assert "On rank 1: " in found.failure("shared")
        assert "SIGTERM)" not in found.err
    else:
        assert (found.status, found.report["world_size"], found.named("not_run")) == (0, 2, ["devices"])
    assert os.listdir(tmp_path) == ["main.py"]


def test_storage_that_is_not_shared_is_found_and_no_machine_keeps_anything(isolated, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    path = disk / "new/run"
    # Rank 1's machine has folders of these names already, and they must stay.
    own_disk = (
        f"mount -t tmpfs none {disk}; mkdir -p {path}; {doctor(path)}; s=$?; find {disk} >{tmp_path}/left; exit $s"
    )
    found = reporter(srun(isolated, tmp_path, [doctor(path), shlex.join(["unshare", "--mount", "sh", "-c", own_disk])]))
    assert "not shared" in found.failure("shared")
    assert found.named("not_run") == ["lock", "tensors", "devices", "speed"]
    assert os.listdir(disk) == []
    assert (tmp_path / "left").read_text().split() == [str(disk), str(path.parent), str(path)]


@pytest.mark.parametrize(
    ("options", "check", "remedy"),
    [("ro", "write", "for writing"), ("size=256k", "tensors", "Free ")],
    ids=["ro", "full"],
)
def test_a_disk_that_is_read_only_or_full_fails(isolated, tmp_path, options, check, remedy):
    found = isolated(
        f"mount -t tmpfs -o {options} none {tmp_path}; {doctor(tmp_path)}; s=$?; ls -A {tmp_path}; exit $s"
    )
    assert remedy in found.failure(check)


def test_a_rank_on_another_network_is_named_and_says_what_it_cannot_reach(isolated, tmp_path):
    command = doctor(tmp_path / "run", *SHORT)
    first, second = srun(isolated, tmp_path, [command, f"unshare --net {command}"])
    assert "rank 1 did not come to 127.0.0.1:29500" in first.failure("ranks")
    assert (second.status, second.out) == (1, "")
    assert second.err.startswith(
        "error: Rank 1 failed the check 'ranks'. Cannot meet the other ranks at 127.0.0.1:29500"
    )
    assert not (tmp_path / "run").exists()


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
    found = reporter(job(2, tmp_path, fault="limit('ranks', 6); time.sleep(7 * RANK)"))
    assert (found.status, found.named("warning")) == (0, [])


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


def test_many_ranks_begin_with_a_small_save(tmp_path):
    found = reporter(job(8, tmp_path, fault="import zckpt.cli.doctor.speed as speed; speed._ENOUGH_SECONDS = 0"))
    assert (found.status, found.report["speed"]["bytes"]) == (0, 16_000_000)


def test_a_mount_that_does_not_answer_a_lookup_is_an_error_and_no_hang(tmp_path):
    found = alone(tmp_path, "--timeout", 1, fault="zckpt.storage.refresh = lambda path: time.sleep(1000)")
    assert found.status == 1
    assert "no answer within 1 s. Check the mount" in found.report["error"]["message"]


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


def test_an_endpoint_that_never_answers_is_no_hang(s3):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = s3.environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        assert "no answer within 2 s" in alone(s3.new_url(), fault="limit('write', 2)", **variables).failure("write")
