"""Ranks on hosts of their own, which are network namespaces with no way out. Each host is called localhost.

A host has two interfaces: `wired0` leads to the other hosts, and `cut0`, which is listed first, leads nowhere.
"""

import ctypes
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import zckpt
from tests.support.ranks import Raised, alone, join_fake_group

HOSTS = 3
NEW_USER, NEW_NETWORK, NEW_HOST_NAME = 0x10000000, 0x40000000, 0x04000000
# A rank that waited for this would fail the test by its own time limit.
TIMEOUT = 3600
SETTINGS = {
    "nothing set": {},
    "gloo's list": {"GLOO_SOCKET_IFNAME": "wired0,cut0", "NCCL_SOCKET_IFNAME": "cut"},
    "nccl's prefix": {"NCCL_SOCKET_IFNAME": "wi"},
    "nccl's exclusion": {"NCCL_SOCKET_IFNAME": "^docker"},
    "loopback": {"GLOO_SOCKET_IFNAME": "lo"},
    "no such interface": {"GLOO_SOCKET_IFNAME": "eth7"},
    "a network that leads nowhere": {"NCCL_SOCKET_IFNAME": "=cut0"},
    "mended": {"GLOO_SOCKET_IFNAME": "wired0"},
}
FAILING = ["loopback", "no such interface", "a network that leads nowhere"]


def unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), "unshare")


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def save_and_load(rank, path):
    """None, or the text of the error."""
    state = {"w": zckpt.Shard(np.full(4, rank + 1.0), shape=(4 * HOSTS,), offset=(4 * rank,))}
    try:
        zckpt.save(path, state, timeout=TIMEOUT)
    except zckpt.CheckpointError as error:
        return str(error)
    whole = {"w": np.zeros(4 * HOSTS)}
    zckpt.load(path, whole, timeout=TIMEOUT)
    np.testing.assert_array_equal(whole["w"], np.repeat(np.arange(HOSTS) + 1.0, 4))
    return None


def try_all_settings(rank, folder):
    # As with a MASTER_ADDR that is the first host's name: that host resolves it to loopback.
    store = dist.TCPStore("10.0.0.1" if rank else "localhost", 29500, HOSTS, is_master=rank == 0)
    join_fake_group(store, rank, HOSTS)
    found = {}
    for number, (name, setting) in enumerate(SETTINGS.items()):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.pop(variable, None)
        os.environ.update(setting)
        environment = dict(os.environ)
        found[name] = save_and_load(rank, folder / str(number))
        assert dict(os.environ) == environment
        store.set(f"done/{number}/{rank}", "")
        store.wait([f"done/{number}/{other}" for other in range(HOSTS)])
        if found[name] is None:  # else the same group must recover
            dist.destroy_process_group()
            join_fake_group(dist.PrefixStore(name, store), rank, HOSTS)
    return found


def host(rank, folder, switch):
    unshare(NEW_NETWORK | NEW_HOST_NAME)
    socket.sethostname("localhost")
    ip("link set lo up", "link add name cut0 type veth peer name stub0", "link set stub0 up")
    ip(f"address add 10.9.0.{rank + 1}/24 dev cut0", "link set cut0 up")
    switch.send("ready for a cable")
    switch.recv()
    ip(f"address add 10.0.0.{rank + 1}/24 dev wired0", "link set wired0 up")
    try:
        switch.send(try_all_settings(rank, folder))
    except Exception:
        switch.send(traceback.format_exc())
    switch.recv()  # the store ends with rank 0


def cluster(folder):
    """Be the switch, and start the hosts. None if namespaces cannot be made here."""
    user, group = os.getuid(), os.getgid()
    try:
        unshare(NEW_USER | NEW_NETWORK)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
        ip("link add name switch type bridge", "link set switch up", "link add name test0 type veth peer name test1")
    except (OSError, subprocess.CalledProcessError):
        return None
    context, lines = multiprocessing.get_context("fork"), []
    for rank in range(HOSTS):
        line, far_end = context.Pipe()
        process = context.Process(target=end_with_parent, args=(host, rank, folder, far_end))
        process.start()
        far_end.close()
        line.recv()
        ip(f"link add name port{rank} type veth peer name wired0 netns {process.pid}")
        ip(f"link set port{rank} master switch up")
        line.send("plugged in")
        lines.append(line)
    return [line.recv() for line in lines]


def end_with_parent(function, *args):
    ctypes.CDLL(None).prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL
    function(*args)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each setting, each rank's error or None."""
    found = alone(cluster, tmp_path_factory.mktemp("hosts")) if sys.platform == "linux" and shutil.which("ip") else None
    if found is None:
        pytest.skip("network namespaces cannot be made here")
    assert not isinstance(found, Raised), found.trace
    assert all(isinstance(one, dict) for one in found), found
    return {name: [one[name] for one in found] for name in SETTINGS}


@pytest.mark.parametrize("setting", [name for name in SETTINGS if name not in FAILING])
def test_hosts_whose_names_resolve_to_loopback_save_and_load(results, setting):
    assert results[setting] == [None] * HOSTS


@pytest.mark.parametrize(
    ("setting", "cause"), list(zip(FAILING, ["a loopback address", "no address on 'eth7'", "at 10.9.0."], strict=True))
)
def test_hosts_that_cannot_reach_one_another_all_fail_with_the_remedy_before_the_timeout(results, setting, cause):
    (error,) = set(results[setting])
    assert cause in error
    assert "GLOO_SOCKET_IFNAME" in error
