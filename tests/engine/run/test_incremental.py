"""Runs whose steps share files, and their mirrors."""

import contextlib
import os
import shutil
import signal
import time

import pytest

import zckpt
from tests.engine.samples import flip
from tests.support.disk import Disk
from tests.support.places import each_encoding
from tests.support.sharing import assert_holds, chunk_files, shared_bytes, tuned
from zckpt import CheckpointManager
from zckpt.storage.local.storage import LocalStorage

FROZEN = sum(array.nbytes for array in tuned(0)["frozen"].values())
LARGE = "arrays/frozen/large/c.0.0"


def fill(directory, *steps, **options):
    with CheckpointManager(directory, incremental=True, **options) as run:
        for step in steps:
            run.save(step, tuned(step))
        return run.wait()


def at(directory, step):
    return directory / f"step_{step:08d}"


@each_encoding
@pytest.mark.parametrize("keep", [1, 3])
def test_rotation_leaves_whole_steps_that_took_most_from_the_one_before(tmp_path, encoding, keep):
    result = fill(tmp_path, *range(5), keep=keep, **encoding)
    assert result.base == str(at(tmp_path, 3))
    assert result.bytes < result.bytes_reused / 50
    assert sorted(os.listdir(tmp_path)) == [at(tmp_path, step).name for step in range(5 - keep, 5)]
    for step in range(5 - keep, 5):
        assert_holds(at(tmp_path, step), step)


def test_steps_share_nothing_unless_asked(tmp_path):
    with CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror") as run:
        for step in range(2):
            run.save(step, tuned(step))
    assert shared_bytes(tmp_path) == 0


def test_a_new_job_begins_from_the_newest_step_and_after_a_rollback_from_that(tmp_path, caplog):
    fill(tmp_path, 1, 2, keep=None)
    with CheckpointManager(tmp_path, None, incremental=True) as run:
        run.save(3, tuned(3))
        assert run.wait().base == str(at(tmp_path, 2))
        run.rollback(1)
        run.save(2, tuned(2))
        assert (run.wait().base, run.wait().bytes_reused) == (str(at(tmp_path, 1)), FROZEN)
    assert not caplog.records


def test_links_that_come_and_go_do_not_make_rotation_read_a_step_again(tmp_path):
    read = []

    class Watch(Disk):
        def handle(self, call, perform):
            if call.name == "open" and call.path.endswith(LARGE) and "/data/" not in call.path:
                read.append(call.path)
            return perform()

    with Watch(tmp_path).watching():
        fill(tmp_path, *range(5), keep=2)
    assert read == []


def test_the_space_check_counts_only_new_bytes_and_no_shared_ones_as_freed(tmp_path, monkeypatch):
    fill(tmp_path, 1, 2, keep=2)
    monkeypatch.setattr(LocalStorage, "free_bytes", lambda _: FROZEN // 4)
    fill(tmp_path, 3, keep=2)
    changed = tuned(4) | {"frozen": {name: -array for name, array in tuned(4)["frozen"].items()}}
    with (
        pytest.raises(zckpt.CheckpointError, match="No space"),
        CheckpointManager(tmp_path, 2, incremental=True) as run,
    ):
        run.save(4, changed)
    assert sorted(os.listdir(tmp_path)) == ["step_00000002", "step_00000003"]


def test_restore_says_that_damage_to_a_shared_file_hits_every_step_and_one_repair_mends_all(tmp_path):
    fill(tmp_path, 1, 2, 3)
    intact = (at(tmp_path, 1) / LARGE).read_bytes()
    flip(at(tmp_path, 1) / LARGE)
    with pytest.raises(zckpt.CorruptCheckpointError, match="Damage to a shared file hits every step that shares it"):
        CheckpointManager(tmp_path).restore(tuned(0))
    (at(tmp_path, 3) / LARGE).write_bytes(intact)
    for step in (1, 2, 3):
        assert_holds(at(tmp_path, step), step)


def test_restore_does_not_blame_sharing_in_an_ordinary_run(tmp_path):
    fill(tmp_path, 1)
    flip(at(tmp_path, 1) / LARGE)
    with pytest.raises(zckpt.CorruptCheckpointError) as caught:
        CheckpointManager(tmp_path).restore(tuned(0))
    assert "shared" not in str(caught.value).replace(str(tmp_path), "")


def test_the_next_save_mends_a_run_whose_shared_file_is_damaged(tmp_path):
    with CheckpointManager(tmp_path, incremental=True, background=False) as run:
        for step in range(4):
            if step == 3:
                flip(at(tmp_path, 2) / LARGE)
            with pytest.warns(RuntimeWarning, match="damaged") if step == 3 else contextlib.nullcontext():
                run.save(step, tuned(step))
    assert_holds(at(tmp_path, 3), 3)


@each_encoding
def test_the_mirror_shares_among_its_own_steps_but_nothing_with_the_run(tmp_path, encoding):
    result = fill(tmp_path / "run", *range(4), mirror=tmp_path / "mirror", keep=2, **encoding)
    inodes = [{file.stat().st_ino for file in chunk_files(tmp_path / name)} for name in ("run", "mirror")]
    assert set.isdisjoint(*inodes)
    shutil.rmtree(tmp_path / "run")
    assert shared_bytes(at(tmp_path / "mirror", 3)) == result.bytes_reused
    for step in (2, 3):
        assert_holds(at(tmp_path / "mirror", step), step)


def test_restore_turns_to_the_mirror_when_a_shared_file_is_damaged(tmp_path):
    fill(tmp_path / "run", 1, 2, mirror=tmp_path / "mirror")
    flip(at(tmp_path / "run", 1) / LARGE)
    run = CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror", incremental=True)
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert run.restore(tuned(0)) == 2
    assert run.report.path == str(at(tmp_path / "mirror", 2))


class _Killer(Disk):
    def __init__(self, root, name, count):
        super().__init__(root)
        self._name, self._left = name, count

    def handle(self, call, perform):
        result = perform()
        self._left -= call.name == self._name
        if not self._left:
            os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)
        return result


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("call", "count"), [("link", 1), ("link", 3), ("write", 2), ("rename", 2), ("rename", 3), ("unlink", 2)]
)
def test_a_killed_save_harms_no_step_and_the_next_job_goes_on_sharing(tmp_path, packed, call, count):
    fill(tmp_path, 1, 2, 3, keep=2, packed=packed)
    child = os.fork()
    if not child:
        try:
            with _Killer(tmp_path, call, count).watching():
                fill(tmp_path, 4, keep=2, packed=packed)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    steps = CheckpointManager(tmp_path).steps()
    assert 3 in steps
    for step in steps:
        assert_holds(at(tmp_path, step), step)
    assert fill(tmp_path, 5, keep=2, packed=packed).bytes_reused == FROZEN
    assert sorted(os.listdir(tmp_path)) == [at(tmp_path, step).name for step in (steps[-1], 5)]
    assert_holds(at(tmp_path, 5), 5)
