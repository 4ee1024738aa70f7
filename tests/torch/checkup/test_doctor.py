"""The doctor on several ranks. Their failures are in tests/cluster."""

import os

import pytest
import torch

from tests.cli.doctor.runs import needs_fork, reporter
from tests.torch.checkup.jobs import job
from zckpt.torch.checkup import devices

pytestmark = needs_fork


def test_three_ranks_pass_and_one_prints(tmp_path):
    runs = job(3, tmp_path / "run")
    found = reporter(runs)
    assert [(run.status, run.err) for run in runs] == [(0, "")] * 3
    assert found.named("not_run") == ["devices"]
    assert {"network", "shared", "lock", "tensors"} < set(found.named("ok"))
    report = found.report
    assert (report["world_size"], report["machines"], report["speed"]["bytes"]) == (3, 1, 12_000_000)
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
