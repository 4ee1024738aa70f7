"""Fail each system call of a save in turn."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest

import zckpt
from tests.support.disk import (
    SYNCS,
    WRITES,
    Disk,
    FaultyDisk,
    skip_fsync,
    state_at,
    version_at,
    version_of,
    versions_in,
    without_exchange,
)
from zckpt.storage.local import sink as local_sink

# A crash and a full disk last from the call on; EIO strikes once.
FAULTS = ["crash", "ENOSPC", "EIO"]


@pytest.fixture(autouse=True)
def _in_a_fixed_order(monkeypatch):
    skip_fsync(monkeypatch)
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    monkeypatch.setattr(local_sink, "_SYNC_THREADS", 1, raising=False)


@pytest.fixture
def root(tmp_path):
    """In memory where that can be had, since these tests make and delete thousands of folders."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path) as folder:
        yield Path(folder).resolve() / "disk"


def each_failure(root, fault, prepare, act):
    """After each failure, yields whether `act` returned nevertheless."""
    names = set()
    descriptors = psutil.Process().num_fds()
    start = root.with_name("start")
    start.mkdir()
    prepare(start)
    for at in itertools.count():
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(start, root, symlinks=True)
        error = None
        with FaultyDisk(root, fault, at).watching() as disk:
            try:
                act(root)
            except zckpt.CheckpointError as raised:
                error = raised
        if disk.struck is None:
            break
        print("failed:", at, disk.struck.name, disk.struck.path)
        names.add(disk.struck.name)
        assert error is None or ("No space left" if fault == "ENOSPC" else "Input/output") in str(error)
        if disk.struck.name in (*WRITES, *SYNCS, "close") and "/data/" in disk.struck.path.removesuffix("/"):
            assert error or "trash" in disk.struck.path, "a file's error was swallowed"
        yield error is None
    assert error is None
    assert names >= {"open", "close", "mkdir", "rename"}
    assert names & set(WRITES)
    assert names & set(SYNCS)
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.parametrize(("fault", "packed"), [*((fault, False) for fault in FAULTS), ("ENOSPC", True)])
def test_a_failed_save_leaves_nothing_or_all(root, fault, packed):
    def act(root):
        zckpt.save(root / "new" / "ckpt", state_at(2), packed=packed)

    seen = set()
    for returned in each_failure(root, fault, lambda _: None, act):
        found = version_at(root / "new" / "ckpt")
        seen.add(found)
        assert found == 2 if returned else found is None or (fault == "crash" and found == 2)
        if fault != "crash" and not returned:
            # Only an attempt that may be the checkpoint after a power loss stays, until the disk can sync again.
            assert all(fault == "ENOSPC" and (left / "data/manifest.json").exists() for left in root.glob("new/*"))
        zckpt.save(root / "new" / "ckpt", state_at(3), overwrite=found is not None)
        assert version_at(root / "new" / "ckpt") == 3
        assert os.listdir(root / "new") == ["ckpt"]
    assert seen == {None, 2}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_failed_overwrite_leaves_the_old_or_the_new(root, monkeypatch, fault, can_exchange):
    if not can_exchange:
        without_exchange(monkeypatch)

    def prepare(root):
        zckpt.save(root / "ckpt", state_at(1))
        (root / "ckpt" / "notes.txt").write_text("mine")

    def act(root):
        zckpt.save(root / "ckpt", state_at(2), overwrite=True)

    seen = set()
    for returned in each_failure(root, fault, prepare, act):
        found = version_at(root / "ckpt")
        seen.add(found)
        assert found == 2 if returned else found == 1 or (fault == "crash" and found == 2)
        with pytest.raises(zckpt.CheckpointExistsError):
            zckpt.save(root / "ckpt", state_at(4))
        assert version_at(root / "ckpt") == found
        zckpt.save(root / "ckpt", state_at(3), overwrite=True)
        assert version_at(root / "ckpt") == 3
        assert (root / "ckpt" / "notes.txt").read_text() == "mine"
        assert os.listdir(root) == ["ckpt"]
    assert seen == {1, 2}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("keep", [1, 2])
def test_a_failed_rotation_keeps_the_newest(root, fault, keep):
    def save(root, *steps):
        with zckpt.CheckpointManager(root, keep) as run:
            for step in steps:
                run.save(step, state_at(step))

    seen = set()
    for returned in each_failure(root, fault, lambda root: save(root, 1, 2), lambda root: save(root, 3)):
        newest = versions_in(root)[-1]
        seen.add(newest)
        assert newest == 3 if returned else newest == 2 or (fault == "crash" and newest == 3)
        with zckpt.CheckpointManager(root, keep) as run:
            assert run.restore(state := state_at(-1)) == newest == version_of(state)
            run.save(4, state_at(4))
        assert sorted(os.listdir(root)) == [f"step_{step:08d}" for step in [newest, 4][-keep:]]
    assert seen == {2, 3}


def test_short_writes_are_continued(tmp_path):
    class Trickle(Disk):
        def handle(self, call, perform):
            return perform(call.args[0], memoryview(call.args[1])[:7]) if call.name == "write" else perform()

    with Trickle(tmp_path).watching():
        zckpt.save(tmp_path / "ckpt", state_at(1))
    assert version_at(tmp_path / "ckpt") == 1


def test_a_disk_that_accepts_no_bytes_is_an_error_and_not_a_hang(tmp_path):
    class Stuck(Disk):
        def handle(self, call, perform):
            return 0 if call.name in WRITES and "/data/" in call.path else perform()

    with Stuck(tmp_path).watching(), pytest.raises(zckpt.CheckpointError, match="accepted no bytes"):
        zckpt.save(tmp_path / "ckpt", state_at(1))
    assert os.listdir(tmp_path) == []
