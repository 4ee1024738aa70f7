"""The doctor on several ranks. The cases that wait for a timeout, or need namespaces, are in tests/cluster."""

import os
import signal

import pytest
import torch

from tests.cli.doctor.runs import needs_fork, reporter
from tests.torch.checkup.jobs import job
from zckpt.torch.checkup import devices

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


def test_three_ranks_pass_and_one_prints(tmp_path):
    runs = job(3, tmp_path / "run")
    found = reporter(runs)
    assert [(run.status, run.err) for run in runs] == [(0, "")] * 3
    assert found.named("not_run") == ["devices"]
    assert {"network", "shared", "lock", "tensors"} < set(found.named("ok"))
    report = found.report
    assert (report["world_size"], report["machines"], report["speed"]["bytes"]) == (3, 1, 12_000_000)
    assert os.listdir(tmp_path) == []


def test_every_device_is_checked_and_the_speed_is_that_of_one(tmp_path):
    found = reporter(job(2, tmp_path, fault=f"BROKEN = None{ACCELERATORS}"))
    assert "on 3 made-up devices" in found["devices"]["detail"]
    assert (found.status, found.report["speed"]["device"]) == (0, "made-up")


@pytest.mark.parametrize(("broken", "rank"), [(1, 1), (2, 0)])
def test_a_device_that_changes_values_is_named_with_its_rank(tmp_path, broken, rank):
    found = reporter(job(2, tmp_path, fault=f"BROKEN = {broken}{ACCELERATORS}"))
    assert f"On rank {rank}: On made-up:{broken}, " in found.failure("devices")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("count", "shares"), [(4, [[0, 2], [1, 3]]), (2, [[0], [1], [0]]), (1, [[0], [0]]), (0, [[], []])]
)
def test_the_ranks_of_a_machine_share_its_accelerators_out(monkeypatch, count, shares):
    chosen = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    found = [[device.name for device in devices.accelerators(place, len(shares))] for place in range(len(shares))]
    assert found == [[f"cuda:{index}" for index in share] for share in shares]
    assert chosen == [share[0] for share in shares if count > 1]


def test_locks_that_other_machines_do_not_see_are_a_warning_though_the_machines_have_one_name(tmp_path):
    fault = """
from zckpt.torch.ranks import network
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
    found = reporter(job(2, tmp_path, fault="if RANK: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"))
    assert found.failure("descriptors").startswith("On rank 1: ")


def test_a_signal_to_all_ranks_leaves_nothing_and_only_one_speaks(tmp_path):
    fault = "zckpt.async_save = lambda *_, **__: (os.kill(SUPERVISOR, signal.SIGTERM), time.sleep(99))"
    runs = job(2, tmp_path / "new/run", fault=fault)
    assert reporter(runs).report["error"]["type"] == "Interrupted"
    assert (runs[1].status, runs[1].err) == (-signal.SIGTERM, "")
    assert os.listdir(tmp_path) == []
