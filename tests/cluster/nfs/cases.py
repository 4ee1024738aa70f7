"""What one node does while another's caches are out of date. `tests/cluster/test_nfs.py` runs these in a guest.

In each case node B first looks, so that it caches what it sees. Then node A changes that.
"""

import logging
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import zckpt
from tests.cluster.nfs.guest import EXPORT
from tests.cluster.nfs.nodes import SHARED, as_ranks, mounted
from tests.support.disk import state_at, version_at, version_of, versions_in
from zckpt.storage import locate
from zckpt.storage.local import attempts, syscalls
from zckpt.storage.local.sink import LocalSink

ID = "0" * 32


class Views(NamedTuple):
    """One new folder, as two nodes and the server see it."""

    a: Path
    b: Path
    server: Path


@pytest.fixture
def nfs(tmp_path):
    (EXPORT / tmp_path.name).mkdir()
    with mounted("a") as a, mounted("b") as b:
        yield Views(a / tmp_path.name, b / tmp_path.name, EXPORT / tmp_path.name)


@pytest.fixture(autouse=True)
def _no_complaints(caplog):
    yield
    assert [one.message for one in caplog.get_records("call") if one.levelno >= logging.WARNING] == []


def tick():
    """The server tells changes apart by a clock that moves every 10 ms."""
    time.sleep(0.03)


def test_these_mounts_do_cache_and_do_keep_open_files(nfs):
    assert not (nfs.b / "new").exists()
    tick()
    (nfs.a / "new").mkdir()
    assert not (nfs.b / "new").exists()
    with open(nfs.a / "new/file", "w"):
        os.unlink(nfs.a / "new/file")
        assert [name[:4] for name in os.listdir(nfs.server / "new")] == [".nfs"]


def test_a_node_joins_an_attempt_in_a_new_parent_folder(nfs):
    joining = locate(nfs.b / "runs/first/ckpt")
    assert not (nfs.b / "runs").exists()
    attempt = locate(nfs.a / "runs/first/ckpt").begin(ID, overwrite=False)
    sink = joining.join(attempt.ticket)
    sink.write("packs/one", [b"from b"])
    sink.finish()
    assert (nfs.server / "runs/first" / attempt.ticket / "packs/one").read_bytes() == b"from b"
    attempt.abort()
    assert os.listdir(nfs.server / "runs/first") == []


def test_a_checkpoint_is_found_where_there_was_none(nfs):
    assert version_at(nfs.b / "runs/ckpt") is None
    zckpt.save(nfs.a / "runs/ckpt", state_at(1))
    assert version_at(nfs.b / "runs/ckpt") == 1


def test_an_overwritten_checkpoint_is_read_as_the_new_one(nfs):
    zckpt.save(nfs.a / "ckpt", state_at(1))
    assert version_at(nfs.b / "ckpt") == 1
    zckpt.save(nfs.a / "ckpt", state_at(2), overwrite=True)
    assert version_at(nfs.b / "ckpt") == 2
    zckpt.save(nfs.b / "ckpt", state_at(3), overwrite=True)
    assert version_at(nfs.a / "ckpt") == 3
    assert os.listdir(nfs.server) == ["ckpt"]


@pytest.mark.parametrize("moved", ["run", "run/ckpt"])
def test_a_checkpoint_that_was_moved_away_is_not_read_in_its_successors_place(nfs, moved):
    zckpt.save(nfs.a / "run/ckpt", state_at(1))
    assert version_at(nfs.b / "run/ckpt") == 1
    os.rename(nfs.a / moved, nfs.a / f"{moved}.old")
    zckpt.save(nfs.a / "run/ckpt", state_at(2))
    assert version_at(nfs.b / "run/ckpt") == 2


def test_a_link_is_followed_to_where_it_leads_now(nfs):
    for version in (1, 2):
        zckpt.save(nfs.a / f"v{version}", state_at(version))
        os.symlink(f"v{version}", nfs.a / "next")
        if version > 1:
            os.rename(nfs.a / "latest", nfs.a / "former")
        os.rename(nfs.a / "next", nfs.a / "latest")
        assert version_at(nfs.b / "latest") == version
        tick()


def test_a_file_that_was_seen_half_written_is_not_called_damaged(nfs):
    zckpt.save(nfs.a / "ckpt", state_at(1))
    chunk = "ckpt/arrays/bias/c.0"
    data = (nfs.a / chunk).read_bytes()
    (nfs.a / chunk).write_bytes(data[:1])
    assert (nfs.b / chunk).stat().st_size == 1
    tick()
    (nfs.a / chunk).write_bytes(data)
    zckpt.load(nfs.b / "ckpt", loaded := state_at(0), verify="fast")
    assert version_of(loaded) == 1


def test_a_file_that_a_copy_brought_late_is_found(nfs):
    zckpt.save(nfs.a / "whole", state_at(1))
    shutil.copytree(nfs.a / "whole", nfs.a / "ckpt", ignore=shutil.ignore_patterns("c.0"))
    assert not zckpt.verify(nfs.b / "ckpt").ok
    tick()
    shutil.copytree(nfs.a / "whole", nfs.a / "ckpt", dirs_exist_ok=True)
    assert version_at(nfs.b / "ckpt") == 1


def test_a_foreign_file_that_was_written_again_is_read_anew(nfs):
    for length in (3, 500):
        np.savez(nfs.a / "arrays.npz", w=np.arange(length))
        assert zckpt.open(nfs.b / "arrays.npz")["w"][...].tolist() == list(range(length))
        tick()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_commit_sees_the_checkpoint_that_came_meanwhile(nfs, overwrite):
    attempt = locate(nfs.b / "ckpt").begin(ID, overwrite=overwrite)
    assert not (nfs.b / "ckpt").exists()
    zckpt.save(nfs.a / "ckpt", state_at(1))
    if overwrite:
        attempt.commit(b"from b")
        assert (nfs.server / "ckpt/manifest.json").read_bytes() == b"from b"
    else:
        with pytest.raises(zckpt.CheckpointExistsError):
            attempt.commit(b"from b")
        attempt.abort()
        assert version_at(nfs.b / "ckpt") == 1
    assert os.listdir(nfs.server) == ["ckpt"]


@pytest.mark.parametrize("change", ["removed", "replaced", "moved"])
def test_a_reader_is_told_that_its_checkpoint_has_gone(nfs, change):
    zckpt.save(nfs.a / "ckpt", state_at(1))
    opened = zckpt.open(nfs.b / "ckpt")
    assert opened["model/w"][0] == 1
    if change == "removed":
        shutil.rmtree(nfs.a / "ckpt")
    elif change == "replaced":
        zckpt.save(nfs.a / "ckpt", state_at(2), overwrite=True)
    else:
        os.rename(nfs.a / "ckpt", nfs.a / "old")
        os.unlink(nfs.a / "old/arrays/bias/c.0")
    with pytest.raises(zckpt.CheckpointNotFoundError, match="removed or replaced"):
        opened["bias"][...]


def test_a_run_moves_between_nodes_and_rotates(nfs):
    runs = [zckpt.CheckpointManager(node / "runs/first", keep=2) for node in (nfs.a, nfs.b)]
    assert [run.restore(state_at(0)) for run in runs] == [None, None]
    for step in range(1, 5):
        writer, reader = runs[step % 2], runs[1 - step % 2]
        writer.save(step, state_at(step))
        writer.wait()
        assert reader.restore(loaded := state_at(0)) == version_of(loaded) == step
    assert versions_in(nfs.a / "runs/first") == [3, 4]
    assert len(os.listdir(nfs.server / "runs/first")) == 2


def test_a_dead_attempt_is_removed_whole(nfs):
    locate(nfs.a / "ckpt").begin(ID, overwrite=False).abort(keep_files=True)
    zckpt.save(nfs.b / "ckpt", state_at(1))
    assert os.listdir(nfs.server) == ["ckpt"]


@pytest.mark.parametrize("locks", ["shared", "local"])
def test_the_live_attempt_of_another_machine_is_left_alone(nfs, monkeypatch, locks):
    if locks == "local":  # as NFS 3 has them with `nolock`; NFS 4 ignores that option
        monkeypatch.setattr(syscalls, "try_lock", lambda _: True)
    attempt = locate(nfs.a / "ckpt").begin(ID, overwrite=False)
    monkeypatch.setattr(attempts, "_machine", lambda: b"node b")
    locate(nfs.b).sweep()
    attempt.commit(b"from a")
    assert (nfs.server / "ckpt/manifest.json").read_bytes() == b"from a"


def test_a_step_that_is_open_during_its_rotation_goes_with_the_next_save(nfs, caplog):
    with zckpt.CheckpointManager(nfs.a, keep=1) as run:
        run.save(1, state_at(1))
        run.wait()
        with open(nfs.a / "step_00000001/manifest.json", "rb"):
            run.save(2, state_at(2))
            run.wait()
            assert versions_in(nfs.b) == [2]
        caplog.clear()
        run.save(3, state_at(3))
    assert os.listdir(nfs.server) == ["step_00000003"]


def rows(rank, version):
    own = np.full((2, 3), 10 * version + rank)
    return own, {"w": zckpt.Shard(own, offset=(2 * rank, 0), shape=(4, 3))}


def test_ranks_on_two_nodes_save_overwrite_rotate_and_load(nfs, tmp_path):
    def expect(rank, version, load):
        """Each rank reads what the other wrote."""
        own, state = rows(1 - rank, 0)
        load(state)
        assert (own == 10 * version + 1 - rank).all()

    def job(rank):
        path = SHARED / "new/parent/ckpt"
        for version in (1, 2):
            zckpt.save(path, rows(rank, version)[1], overwrite=True)
            expect(rank, version, lambda state: zckpt.load(path, state))
        with zckpt.CheckpointManager(SHARED / "runs/first", keep=1) as run:
            assert run.restore(rows(rank, 0)[1]) is None
            for step in (1, 2, 3):
                run.save(step, rows(rank, step)[1])
                run.wait()
                expect(rank, step, run.restore)

    as_ranks([nfs.a, nfs.b], job, tmp_path / "store")
    assert os.listdir(nfs.server / "new/parent") == ["ckpt"]
    assert os.listdir(nfs.server / "runs/first") == ["step_00000003"]


def test_a_save_that_fails_on_one_rank_of_a_node_leaves_nothing(nfs, tmp_path):
    def fail(sink):
        raise OSError("the disk is gone")

    def job(rank):
        if rank == 1:
            LocalSink.finish = fail
        with pytest.raises(zckpt.CheckpointError, match="the disk is gone"):
            zckpt.save(SHARED / "ckpt", rows(rank, 1)[1])

    as_ranks([nfs.a, nfs.a], job, tmp_path / "store")
    assert os.listdir(nfs.server) == []
