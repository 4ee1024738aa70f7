"""Under torchrun, and as srun starts it, in namespaces whose disks and networks may be cut off."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.cli.doctor.runs import WITHOUT_TORCH, Run, needs_fork, program, reporter, run, words
from tests.torch.checkup.jobs import SHORT

pytestmark = needs_fork
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]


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


def test_under_torchrun_a_healthy_job_passes(isolated, tmp_path):
    found = isolated(shlex.join([*TORCHRUN, "-m", "zckpt", *words(tmp_path / "run", "--json")]))
    assert (found.status, found.report["world_size"], found.named("not_run")) == (0, 2, ["devices"])
    assert os.listdir(tmp_path) == []


def test_under_torchrun_the_report_of_a_failure_is_whole_and_no_rank_is_killed(isolated, tmp_path):
    (tmp_path / "main.py").write_text(program("if RANK: os.fsync = failing(errno.EIO)"))
    found = isolated(shlex.join([*TORCHRUN, str(tmp_path / "main.py"), *words(tmp_path / "run", "--json")]))
    assert "On rank 1: " in found.failure("shared")
    assert "SIGTERM)" not in found.err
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
    command = shlex.join([sys.executable, "-c", WITHOUT_TORCH + program(), *words(tmp_path, "--json")])
    found = isolated(f"mount -t tmpfs -o {options} none {tmp_path}; {command}; s=$?; ls -A {tmp_path}; exit $s")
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
