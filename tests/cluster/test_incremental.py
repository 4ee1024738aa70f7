"""Incremental saves whose system calls fail in turn, whose ranks are killed, and which the last release reads."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.cluster.test_faults import _in_a_fixed_order, root  # noqa: F401
from tests.support.disk import SYNCS, WRITES, Disk, FaultyDisk
from tests.support.places import ENCODINGS
from tests.support.ranks import Died, Raised, on_ranks, outcomes
from tests.support.sharing import assert_holds, tuned

FROZEN = np.arange(5.0)


def save(folder, packed, *steps):
    with zckpt.CheckpointManager(folder, 1, incremental=True, packed=packed, background=False) as run:
        for step in steps:
            run.save(step, {"frozen": FROZEN, "trained": np.full(3, step)})
        return run.wait()


def whole_steps(folder):
    steps = zckpt.CheckpointManager(folder).steps()
    for step in steps:
        saved = zckpt.open(folder / f"step_{step:08d}")
        assert (saved["frozen"][...].tolist(), saved["trained"][...].tolist()) == (FROZEN.tolist(), [step] * 3)
        assert zckpt.verify(saved.path).problems == []
    return steps


@pytest.mark.filterwarnings("ignore:.*step_0000000:RuntimeWarning")
@pytest.mark.parametrize(("fault", "packed"), [("crash", False), ("EIO", False), ("EIO", True), ("ENOSPC", True)])
def test_a_fault_harms_no_step_and_a_failed_link_costs_only_the_saving(root, fault, packed):  # noqa: F811
    start = root.with_name("start")
    save(start, packed, 1, 2)
    struck = set()
    for at in itertools.count():
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(start, root)
        result = None
        with FaultyDisk(root, fault, at).watching() as disk:
            try:
                result = save(root, packed, 3)
            except zckpt.CheckpointError:
                assert disk.struck
        if disk.struck is None:
            break
        print("failed:", at, disk.struck.name, disk.struck.path)
        struck.add(disk.struck.name)
        newest = whole_steps(root)[-1]
        assert newest == 3 if result else newest == 2 or fault == "crash"
        if disk.struck.name in (*WRITES, *SYNCS) and "/data/" in disk.struck.path:
            assert result is None, "a file's error was swallowed"
        if (disk.struck.name, fault) == ("link", "EIO"):
            assert result is not None
        assert save(root, packed, 4).bytes_reused == FROZEN.nbytes or (packed and result)
        assert (os.listdir(root), whole_steps(root)) == (["step_00000004"], [4])
    assert result.bytes_reused == FROZEN.nbytes
    assert {"link", "fsync", "write", "rename"} <= struck


class _DiesAtALink(Disk):
    def handle(self, call, perform):
        result = perform()
        if call.name == "link":
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def _save_shards(rank, folder, packed, steps):
    with zckpt.CheckpointManager(folder, 2, incremental=True, packed=packed) as run:
        for step in steps:
            state = tuned(step)
            rows = np.split(state["frozen"]["large"], 2)[rank]
            state["frozen"]["large"] = zckpt.Shard(rows, shape=(400, 400), offset=(200 * rank, 0))
            run.save(step, state)
        return run.wait().bytes


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_while_it_links_fails_the_save_and_harms_no_step(tmp_path, packed, victim):
    def job(rank):
        _save_shards(rank, tmp_path, packed, [1, 2])
        with (_DiesAtALink if rank == victim else Disk)(tmp_path).watching():
            _save_shards(rank, tmp_path, packed, [3])

    found = outcomes(2, job)
    assert isinstance(found[victim], Died)
    assert isinstance(found[1 - victim], Raised)
    assert issubclass(found[1 - victim].kind, zckpt.CheckpointError)
    for step in (1, 2):
        assert_holds(tmp_path / f"step_{step:08d}", step)
    assert on_ranks(2, _save_shards, tmp_path, packed, [3]) == [tuned(3)["trained"].nbytes] * 2
    assert sorted(os.listdir(tmp_path)) == ["step_00000002", "step_00000003"]
    assert_holds(tmp_path / "step_00000003", 3)


def test_the_last_release_loads_and_verifies_what_is_left_of_incremental_runs(tmp_path):
    repository = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", "a14c026", "zckpt"], cwd=repository, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    shutil.copy(repository / "tests/support/sharing.py", tmp_path)
    for name, encoding in ENCODINGS.items():
        with zckpt.CheckpointManager(tmp_path / name, 1, incremental=True, **encoding) as run:
            for step in (1, 2, 3):
                run.save(step, tuned(step))
            assert run.wait().bytes_reused
    script = f"""
import sharing, zckpt
for name in {list(ENCODINGS)}:
    sharing.assert_holds(name + "/step_00000003", 3)
print(zckpt.__file__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).startswith(str(tmp_path))
