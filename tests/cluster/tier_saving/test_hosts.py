"""Four hosts of two ranks, each with its own name, address, boot id, and RAM disk at the same path."""

import contextlib
import ctypes
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import zckpt
from tests.cluster.test_networks import NEW_HOST_NAME, NEW_NETWORK, NEW_USER, end_with_parent, ip, unshare
from tests.engine.tier.jobs import error_of, state_of
from tests.support.ranks import Raised, alone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="namespaces are Linux's")

HOSTS, PER_HOST, KEEP = 4, 2, 2
NEW_MOUNTS, BIND = 0x00020000, 4096
DISK = "size=8m"
FORK = multiprocessing.get_context("fork")


def mount(source, target, kind, flags, options):
    if ctypes.CDLL(None, use_errno=True).mount(source.encode(), bytes(target), kind.encode(), flags, options.encode()):
        raise OSError(ctypes.get_errno(), "mount")


def train(rank, size, disk):
    """Another program takes the last byte of two disks, the first of which is rank 0's."""
    with zckpt.CheckpointManager(None, KEEP, local=disk / "run", background=False) as run:
        for step in (1, 2, 3):
            run.save(step, state_of(step, rank, size))
        if rank in (0, 3):
            with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
                while True:
                    filler.write(bytes(4096))
            assert shutil.disk_usage(disk).free == 0
        dist.barrier()
        for step in (4, 5):
            run.save(step, state_of(step, rank, size))
        dist.barrier()
        if rank in (0, 3):
            (disk / "filler").unlink()
        return run.steps()


def resume(rank, size, disk):
    state = state_of(0, rank, size)
    with zckpt.CheckpointManager(None, KEEP, local=disk / "run") as run, warnings.catch_warnings(action="ignore"):
        step = run.restore(state, reshard=True)
    np.testing.assert_array_equal(state["w"].local, state_of(step, rank, size)["w"].local)
    return step


def rank_main(job, rank, size, folder, results):
    try:
        store = dist.FileStore(str(folder / job.__name__), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        results.put((job.__name__, job(rank, size, folder / "disk")))
        dist.barrier()
    except BaseException:
        results.put((job.__name__, traceback.format_exc(limit=-2)))


def host(number, folder, results, switch):
    unshare(NEW_MOUNTS | NEW_HOST_NAME | NEW_NETWORK)
    switch.send("ready for a cable")
    switch.recv()
    ip("link set lo up", f"address add 10.0.0.{number + 1}/24 dev wired0", "link set wired0 up")
    os.environ["GLOO_SOCKET_IFNAME"] = "wired0"
    socket.sethostname(f"host{number}")
    (folder / f"boot{number}").write_text(f"boot {number}")
    mount(str(folder / f"boot{number}"), Path("/proc/sys/kernel/random/boot_id"), "", BIND, "")
    mount("none", folder / "disk", "tmpfs", 0, DISK)
    for job, lost in ((train, 0), (resume, 1)):
        if number < lost:
            return
        ranks = range((number - lost) * PER_HOST, (number - lost + 1) * PER_HOST)
        for process in [start(rank_main, job, rank, (HOSTS - lost) * PER_HOST, folder, results) for rank in ranks]:
            process.join()


def start(*call):
    process = FORK.Process(target=end_with_parent, args=call)
    process.start()
    return process


def enter_namespaces():
    user, group = os.getuid(), os.getgid()
    unshare(NEW_USER | NEW_MOUNTS | NEW_NETWORK)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")


def cluster(folder):
    """Each rank's outcome in each job. None if namespaces cannot be made here."""
    (folder / "disk").mkdir()
    try:
        enter_namespaces()
        mount("none", folder / "disk", "tmpfs", 0, DISK)
        ip("link add name switch type bridge", "link set switch up", "link add name test0 type veth peer name test1")
    except (OSError, subprocess.CalledProcessError):
        return None
    results, found, hosts = FORK.SimpleQueue(), [], []
    for number in range(HOSTS):
        line, far_end = FORK.Pipe()
        hosts.append(start(host, number, folder, results, far_end))
        line.recv()
        ip(f"link add name port{number} type veth peer name wired0 netns {hosts[-1].pid}")
        ip(f"link set port{number} master switch up")
        line.send("plugged in")
    for process in hosts:
        process.join()
    while not results.empty():
        found.append(results.get())
    return found


def test_disks_without_a_free_byte_rotate_and_the_job_outlasts_its_first_host(tmp_path):
    found = alone(cluster, tmp_path)
    if found is None:
        pytest.skip("namespaces cannot be made here")
    assert not isinstance(found, Raised), found.trace
    assert not [outcome for _, outcome in found if isinstance(outcome, str)][:1]
    assert found == [("train", [4, 5])] * 8 + [("resume", 5)] * 6


def test_a_second_mount_of_the_directory_is_refused_as_local(tmp_path):
    def job():
        for name in ("run", "local"):
            (tmp_path / name).mkdir()
        try:
            enter_namespaces()
            mount(str(tmp_path / "run"), tmp_path / "local", "", BIND, "")
        except OSError:
            return None
        return error_of(lambda: zckpt.CheckpointManager(tmp_path / "run", local=tmp_path / "local"))

    error = alone(job)
    if error is None:
        pytest.skip("namespaces cannot be made here")
    assert "the directory or the mirror itself" in error
