"""What rotation spares, and what it does when it cannot remove. `test_model` mixes all of these at random."""

import errno
import os
import shutil
import types

import numpy as np
import pytest

import zckpt
from tests.engine.run.runs import Full, Pinned, Unreadable, damage, fill
from tests.engine.run.test_manager import restored
from tests.support.disk import Disk, state_at, version_at, versions_in
from zckpt import CheckpointManager


def save_with_losses(run, losses):
    for step, loss in losses.items():
        run.save(step, state_at(step), metadata={"loss": loss})
    run.wait()


@pytest.mark.parametrize("restarts", [False, True])
def test_a_damaged_step_does_not_win_keep_best(tmp_path, restarts):
    run = CheckpointManager(tmp_path, 3, keep_best="loss")
    save_with_losses(run, {1: 0.10, 2: 0.11, 3: 0.9})
    damage(tmp_path, 1)
    if restarts:
        run = CheckpointManager(tmp_path, 3, keep_best="loss")
    with pytest.warns(RuntimeWarning, match="aside as step_00000001.corrupt"):
        save_with_losses(run, {4: 0.9, 5: 0.9, 6: 0.9})
    assert run.steps() == [2, 4, 5, 6]


def test_a_best_step_that_cannot_be_read_stays_and_so_does_the_next_best(tmp_path):
    save_with_losses(CheckpointManager(tmp_path, None), {1: 0.1, 2: 0.2, 3: 0.9})
    run = CheckpointManager(tmp_path, 1, keep_best="loss")
    with Unreadable(tmp_path, 1).watching(), pytest.warns(RuntimeWarning, match="step_00000001 stays.*Input/output"):
        save_with_losses(run, {4: 0.9})
    assert versions_in(tmp_path) == [1, 2, 4]
    save_with_losses(run, {5: 0.9})
    assert versions_in(tmp_path) == [1, 5]


def test_a_step_that_was_replaced_is_scored_anew(tmp_path):
    run = CheckpointManager(tmp_path, 2, keep_best="loss")
    save_with_losses(run, {1: 0.5, 2: None})
    zckpt.save(tmp_path / "step_00000002", state_at(2), metadata={"loss": 0.125}, overwrite=True)
    save_with_losses(run, {3: 0.9, 4: 0.9})
    assert versions_in(tmp_path) == [2, 3, 4]


def test_what_this_manager_wrote_or_verified_is_not_read_again(tmp_path):
    read = []

    class Witness(Disk):
        def handle(self, call, perform):
            if call.name == "open" and call.path.endswith("bias/c.0") and "/data/" not in call.path:
                read.append(call.path.split("/")[-4])
            return perform()

    save_with_losses(CheckpointManager(tmp_path, None), {1: 0.1, 2: 0.9, 3: 0.9})
    with Witness(tmp_path).watching():
        save_with_losses(CheckpointManager(tmp_path, 2, keep_best="loss"), {4: 0.9, 5: 0.9, 6: 0.9})
    assert sorted(read) == ["step_00000001", "step_00000003"]


@pytest.mark.parametrize("kind", ["link", "chain", "each file", "inner folder"])
def test_a_failed_save_leaves_what_the_newest_step_links_to(tmp_path, kind):
    fill(tmp_path, 1)
    old, newest = tmp_path / "step_00000001", tmp_path / "step_00000003"
    if kind == "link":
        newest.symlink_to(old.name)
    elif kind == "chain":
        (tmp_path / "step_00000002").symlink_to(old)
        newest.symlink_to("step_00000002")
    elif kind == "each file":
        shutil.copytree(old, newest, copy_function=os.symlink)
    else:
        shutil.copytree(old, newest, ignore=shutil.ignore_patterns("arrays"))
        (newest / "arrays").symlink_to(f"../{old.name}/arrays")
    with Full(tmp_path).watching(), pytest.raises(zckpt.CheckpointError, match="No space left"):
        fill(tmp_path, 4, keep=1)
    assert version_at(newest) == 1
    fill(tmp_path, 4, keep=1)
    assert os.listdir(tmp_path) == ["step_00000004"]


def test_a_multiple_of_keep_every_keeps_what_its_files_link_to(tmp_path):
    fill(tmp_path, 1, 3)
    shutil.copytree(tmp_path / "step_00000001", tmp_path / "step_00000002", copy_function=os.symlink)
    fill(tmp_path, 5, keep=1, keep_every=2)
    assert (CheckpointManager(tmp_path).steps(), version_at(tmp_path / "step_00000002")) == ([1, 2, 5], 1)


def test_rollback_does_not_rename_what_a_step_that_stays_links_to(tmp_path):
    fill(tmp_path, 2)
    (tmp_path / "step_00000001").symlink_to("step_00000002")
    with pytest.raises(ValueError, match="step_00000001 has a symbolic link to step 2"):
        CheckpointManager(tmp_path).rollback(1)
    assert version_at(tmp_path / "step_00000001") == 2


@pytest.mark.parametrize("code", [errno.EXDEV, errno.EPERM, errno.EROFS, errno.EBUSY])
def test_a_step_that_cannot_be_removed_is_one_warning_and_spares_no_other(tmp_path, code):
    fill(tmp_path, 1, 2)
    with CheckpointManager(tmp_path, 2, background=False) as run:
        with Pinned(tmp_path, 1, code).watching(), pytest.warns(RuntimeWarning, match="01 could not be rem") as heard:
            save_with_losses(run, {3: None, 4: None, 5: None})
        assert (len(heard), versions_in(tmp_path)) == (1, [1, 4, 5])
        run.save(6, state_at(6))
    assert versions_in(tmp_path) == [5, 6]


def test_a_damaged_step_that_cannot_be_set_aside_does_not_stop_the_run(tmp_path):
    fill(tmp_path, 1, 2)
    damage(tmp_path, 2)
    with Pinned(tmp_path, 2).watching(), pytest.warns(RuntimeWarning, match="could not be"):
        fill(tmp_path, 3, keep=1)
    assert restored(CheckpointManager(tmp_path)) == 3


def test_a_step_that_cannot_be_removed_is_named_once_there_is_no_room(tmp_path, monkeypatch):
    def usage(_):
        used = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
        return types.SimpleNamespace(total=2_500_000, free=2_500_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    run, state = CheckpointManager(tmp_path, 2, background=False), {"w": np.zeros(1_000_000, np.uint8)}
    run.save(1, state)
    run.save(2, state)
    with Pinned(tmp_path, 1).watching(), pytest.warns(RuntimeWarning):  # noqa: PT031
        for _attempt in range(2):
            with pytest.raises(zckpt.CheckpointError, match=r"No space .*step_00000001 could not be removed"):
                run.save(3, state)
    assert run.steps() == [1, 2]
    run.save(3, state)
    assert run.steps() == [2, 3]


@pytest.mark.parametrize("linked", ["arrays/bias", "arrays/bias/c.0"])
def test_a_multiple_of_keep_every_keeps_what_one_of_its_tensors_links_to(tmp_path, linked):
    fill(tmp_path, 1, 3)
    old, milestone = tmp_path / "step_00000001", tmp_path / "step_00000002"
    shutil.copytree(old, milestone)
    (milestone / linked).rename(tmp_path / "duplicate")
    (milestone / linked).symlink_to(old / linked)
    fill(tmp_path, 5, keep=1, keep_every=2)
    assert version_at(milestone) == 1


@pytest.mark.parametrize(("metric", "complaints"), [("loss", 0), ("los", 1), (None, 0)])
def test_a_metric_that_no_step_has_is_named_once(tmp_path, caplog, metric, complaints):
    with CheckpointManager(tmp_path, 1, keep_best=metric) as run:
        save_with_losses(run, {1: 0.1, 2: 0.5, 3: 0.5, 4: 0.5})
    assert caplog.text.count(f"has a number under {metric!r}") == complaints
