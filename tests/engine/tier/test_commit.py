"""Every state in which a kill or a loss of power could leave the nodes' folders."""

import fcntl
import itertools
import os
import shutil
import threading

import pytest

import zckpt
from tests.engine.tier.jobs import files_in, ledger_of, require_step, state_of
from tests.support.ranks import on_ranks
from zckpt.storage.local import syscalls

pytest.importorskip("torch")

NODES = 3


def version_of(status):
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def record_each_rename(root):
    """Keep all nodes' folders as they are after each rename, which is how anything comes into sight or leaves it.

    A file that has not been synced is left out.
    """
    rename, local_lock = os.rename, threading.Lock()

    def sync_file(fd):
        (root / "synced" / version_of(os.fstat(fd))).touch()

    def rename_and_record(source, target):
        with local_lock, open(root / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            rename(source, target)
            if os.path.dirname(os.path.dirname(target)) != str(root / "nodes"):
                return
            moment = root / "moments" / f"{len(os.listdir(root / 'moments')):03d}"
            moment.mkdir()
            (moment / "acknowledged").write_text(max(os.listdir(root / "acknowledged"), default="0"))
            for top in (root / "nodes").glob("*/[!.]*"):
                for path in files_in(top).values() if top.is_dir() else [top]:
                    if (root / "synced" / version_of(path.stat())).exists():
                        kept = moment / path.relative_to(root / "nodes")
                        kept.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy(path, kept)

    os.rename, syscalls.sync_file = rename_and_record, sync_file


def test_at_any_moment_the_last_acknowledged_step_outlasts_the_loss_of_any_node(tmp_path):
    for name in ("synced", "moments", "acknowledged"):
        (tmp_path / name).mkdir()

    def job(rank):
        record_each_rename(tmp_path)
        with zckpt.CheckpointManager(None, keep=1, local=tmp_path / "nodes" / str(rank), background=False) as run:
            for step in (1, 2):
                run.save(step, state_of(step, rank, NODES))
                (tmp_path / "acknowledged" / str(step)).touch()

    on_ranks(NODES, job)
    outcomes = set()
    for moment in sorted((tmp_path / "moments").iterdir()):
        acknowledged = int((moment / "acknowledged").read_text())
        for survivors in itertools.combinations([moment / str(node) for node in range(NODES)], NODES - 1):
            ledgers = [ledger_of(node) for node in survivors if (node / "zckpt-ledger.json").exists()]
            ruling = max(ledgers, key=lambda one: (one["epoch"], one["sequence"]), default={"steps": []})
            newest = max((entry["step"] for entry in ruling["steps"]), default=0)
            assert newest >= acknowledged
            if newest:
                require_step(newest, survivors, tmp_path / "laid")
            outcomes.add((acknowledged, newest))
    assert outcomes == {(0, 0), (0, 1), (1, 1), (1, 2)}
