import logging
import os
import re
import shutil
import signal
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.engine.run.runs import Full, Unreadable, damage, fill
from tests.support.disk import Disk, state_at, version_of, versions_in
from zckpt import CheckpointManager
from zckpt.engine.save import background


def restored(run, **options):
    step = run.restore(state := state_at(-1), **options)
    assert version_of(state) == (-1 if step is None else step)
    return step


@pytest.mark.parametrize("in_background", [True, False])
@pytest.mark.parametrize(("keep", "most"), [(1, 2), (2, 2), (3, 3), (None, 6)])
def test_the_budget_holds_at_every_moment_and_counts_the_save_under_way(tmp_path, in_background, keep, most):
    counts = []

    class Census(Disk):
        def handle(self, call, perform):
            counts.append(len(os.listdir(tmp_path)))
            return perform()

    fill(tmp_path, 1, keep=keep)
    with Census(tmp_path).watching():
        fill(tmp_path, 2, 3, 4, 5, 6, keep=keep, background=in_background)
    # For a moment after its commit, a checkpoint's empty working folder is still there.
    assert max(counts) == most + 1
    assert versions_in(tmp_path) == [1, 2, 3, 4, 5, 6][-(keep or 6) :]


@pytest.mark.parametrize(("keep", "during"), [(1, [3]), (2, [3]), (3, [2, 3])])
def test_the_oldest_goes_before_a_byte_is_written_and_the_newest_never(tmp_path, keep, during):
    fill(tmp_path, 1, 2, 3, keep=keep)
    with Full(tmp_path).watching(), pytest.raises(zckpt.CheckpointError, match="No space left"):
        fill(tmp_path, 4, keep=keep)
    assert versions_in(tmp_path) == during
    assert len(os.listdir(tmp_path)) == len(during)


def test_a_state_that_is_refused_costs_no_checkpoint(tmp_path):
    fill(tmp_path, 1, 2, keep=2)
    with CheckpointManager(tmp_path, 2) as run, pytest.raises(zckpt.CheckpointError, match="'f'"):
        run.save(3, {"f": object()})
    assert versions_in(tmp_path) == [1, 2]


def test_keep_every_keeps_multiples_besides_the_budget(tmp_path):
    fill(tmp_path, *range(1, 12), keep=2, keep_every=4)
    assert versions_in(tmp_path) == [4, 8, 10, 11]


@pytest.mark.parametrize(("best", "kept"), [("min", 3), ("max", 1)])
def test_keep_best_goes_by_the_metadata_across_restarts(tmp_path, best, kept):
    losses = {1: 9.0, 2: float("nan"), 3: np.float32(0.5), 4: None, 5: 2, 6: 1.0}
    for step, loss in losses.items():
        with CheckpointManager(tmp_path, 1, keep_best="loss", best=best) as run:
            run.save(step, state_at(step), metadata={} if loss is None else {"loss": loss})
    assert versions_in(tmp_path) == [kept, 6]


def test_a_metric_that_is_no_number_is_refused_but_an_old_one_does_not_stop_the_run(tmp_path):
    zckpt.save(tmp_path / "step_00000001", state_at(1), metadata={"loss": "low"})
    with CheckpointManager(tmp_path, 1, keep_best="loss") as run:
        with pytest.raises(ValueError, match="keep_best needs a number"):
            run.save(2, state_at(2), metadata={"loss": "lower"})
        run.save(2, state_at(2), metadata={"loss": 1})
    assert versions_in(tmp_path) == [2]


def test_every_steps_skips_the_others_unless_forced(tmp_path):
    assert fill(tmp_path, *range(1, 8), every_steps=3) == [3, 6]
    with CheckpointManager(tmp_path, every_steps=3) as run:
        assert run.save(7, state_at(7), force=True)
    assert versions_in(tmp_path) == [3, 6, 7]


def test_every_seconds_counts_from_the_last_save_and_either_interval_will_do(tmp_path, monkeypatch):
    real, skipped = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])
    with CheckpointManager(tmp_path, None, every_seconds=25_000, every_steps=7) as run:
        for step in range(1, 12):
            skipped[0] += 10_000
            run.save(step, state_at(step))
    assert versions_in(tmp_path) == [3, 6, 7, 10]


@pytest.mark.parametrize(
    "options",
    [{"keep": 0}, {"keep": True}, {"keep_every": -1}, {"best": "low"}, {"every_steps": 1.5}, {"every_seconds": 0}],
)
def test_senseless_options_are_refused_by_name(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CheckpointManager(tmp_path, **options)


@pytest.mark.parametrize("step", [-1, 1.0, "1", None, True, 2**63])
def test_a_step_must_be_a_whole_number(tmp_path, step):
    with CheckpointManager(tmp_path) as run, pytest.raises(ValueError, match="step is"):
        run.save(step, state_at(1))
    assert os.listdir(tmp_path) == []


def test_steps_are_ordered_as_numbers_and_strays_are_left_alone(tmp_path):
    for name in ("logs", "step_7", "step_00000001"):
        (tmp_path / name).mkdir()
    (tmp_path / "step_00000001" / "notes").touch()
    (tmp_path / "step_00000002").touch()
    with CheckpointManager(tmp_path, 2) as run:
        for step in (5, np.int64(99_999_999), 100_000_000):
            run.save(step, state_at(int(step)))
        assert (restored(run), run.steps()) == (100_000_000, [99_999_999, 100_000_000])
    assert len(os.listdir(tmp_path)) == 6


def test_an_old_step_is_refused_so_that_two_histories_never_mix(tmp_path):
    fill(tmp_path, 5)
    with CheckpointManager(tmp_path) as run:
        for step in (4, 5):
            with pytest.raises(zckpt.CheckpointExistsError, match=r"already has step 5.*restore"):
                run.save(step, state_at(0))
        run.save(6, state_at(6))
        with pytest.raises(zckpt.CheckpointExistsError, match="already has step 6"):
            run.save(6, state_at(0))
        run.save(7, state_at(7))
        run.wait()
        zckpt.save(tmp_path / "step_00000009", state_at(9))
        run.save(8, state_at(8))
        with pytest.raises(zckpt.CheckpointExistsError, match="already has step 9"):
            run.wait()
    assert versions_in(tmp_path) == [5, 6, 7, 9]


def test_the_step_just_restored_or_just_saved_on_schedule_is_not_saved_again(tmp_path, caplog):
    fill(tmp_path, 2)
    with CheckpointManager(tmp_path) as run:
        assert not run.save(restored(run), state_at(0))
        assert "step 2 is not saved again" in caplog.text
    with CheckpointManager(tmp_path, every_steps=2) as run:
        assert [run.save(4, state_at(4)), run.save(4, state_at(0))] == [True, False]
        assert not run.save(4, state_at(0), force=True)
    assert versions_in(tmp_path) == [2, 4]


@pytest.mark.parametrize("force", [False, True])
def test_a_step_whose_save_failed_can_be_saved_again(tmp_path, force):
    with CheckpointManager(tmp_path, every_steps=2) as run:
        with Full(tmp_path).watching():
            run.save(2, state_at(2))
            with pytest.raises(zckpt.CheckpointError, match="No space left"):
                run.save(2, state_at(2), force=True) if force else run.wait()
        assert run.wait() is None
        assert run.save(2, state_at(2))
        assert run.wait().step == 2
    assert versions_in(tmp_path) == [2]


def test_the_pause_of_a_later_save_does_not_touch_the_storage(tmp_path):
    threads = set()

    class Witness(Disk):
        def handle(self, call, perform):
            threads.add(threading.current_thread())
            return perform()

    with CheckpointManager(tmp_path, 1) as run:
        run.save(1, state_at(1))
        with Witness(tmp_path).watching():
            run.save(2, state_at(2))
            run.wait()
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(("signalled_at", "steps"), [(3, [2, 3]), (2, [2])])
def test_sigterm_makes_the_next_save_durable_and_sets_should_stop(tmp_path, sigterms, signalled_at, steps):
    with CheckpointManager(tmp_path, every_steps=2, save_on_sigterm=True) as run:
        run.save(2, state_at(2))
        assert not run.should_stop
        signal.raise_signal(signal.SIGTERM)
        run.save(signalled_at, state_at(signalled_at))
        assert run.should_stop
        assert versions_in(tmp_path) == steps
        assert not run.save(5, state_at(5))
    assert sigterms == []
    signal.raise_signal(signal.SIGTERM)
    assert sigterms == ["SIGTERM"]


def test_a_sigterm_that_no_save_answered_is_passed_on(tmp_path, sigterms):
    with CheckpointManager(tmp_path, save_on_sigterm=True):
        signal.raise_signal(signal.SIGTERM)
        assert sigterms == []
    assert sigterms == ["SIGTERM"]


def test_an_earlier_failure_is_raised_only_after_the_save_on_sigterm(tmp_path, sigterms):
    with CheckpointManager(tmp_path, save_on_sigterm=True) as run:
        with Full(tmp_path).watching():
            run.save(1, state_at(1))
            background.wait_until_idle()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(zckpt.CheckpointError, match="No space left"):
            run.save(2, state_at(2))
        assert run.should_stop
    assert versions_in(tmp_path) == [2]


@pytest.mark.parametrize(("leaving", "raised"), [(KeyError(), KeyError), (SystemExit(0), zckpt.CheckpointError)])
def test_a_failed_save_shows_however_the_block_is_left(tmp_path, leaving, raised):
    def train():
        with Full(tmp_path).watching(), CheckpointManager(tmp_path) as run:
            run.save(1, state_at(1))
            raise leaving

    with pytest.raises(raised, match="No space left"):
        train()


def test_rollback_renames_later_steps_and_lets_them_be_saved_again(tmp_path):
    with CheckpointManager(tmp_path) as run:
        for step in (1, 2, 3):
            run.save(step, state_at(step))
        with pytest.raises(zckpt.CheckpointNotFoundError, match=r"no step 7. It has \[1, 2, 3\]"):
            run.rollback(7)
        assert restored(run, step=2) == 2
        run.rollback(1)
        assert (run.steps(), restored(run)) == ([1], 1)
        assert run.save(2, state_at(2))
    aside = sorted(tmp_path.glob("*.rolled-back-*"))
    assert [zckpt.open(path).step for path in aside] == [2, 3]


def test_a_new_run_restores_nothing_and_creates_nothing(tmp_path):
    with CheckpointManager(tmp_path / "new") as run:
        assert (restored(run), run.steps(), run.wait()) == (None, [], None)
    assert os.listdir(tmp_path) == []


def purge(folder):
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        file.unlink()


DAMAGES = {
    "chunk": lambda folder: damage(folder.parent, int(folder.name[5:])),
    "manifest": lambda folder: damage(folder.parent, int(folder.name[5:]), "manifest.json"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "no index": lambda folder: shutil.rmtree(folder / "index"),
    "purged": purge,
}


@pytest.mark.parametrize("kind", DAMAGES)
def test_a_damaged_newest_is_set_aside_and_neither_blocks_its_step_nor_counts(tmp_path, kind):
    fill(tmp_path, 1, 2)
    DAMAGES[kind](tmp_path / "step_00000002")
    with CheckpointManager(tmp_path, 2) as run:
        with pytest.warns(RuntimeWarning, match="step_00000002 is damaged, so .*step_00000001 was restored") as heard:
            assert restored(run) == 1
        assert heard[0].filename == __file__
        assert run.save(2, state_at(2))
        assert (restored(run), run.steps()) == (2, [1, 2])
    assert len(list(tmp_path.glob("step_00000002.corrupt-*"))) == 1


@pytest.mark.parametrize("kind", [*DAMAGES, "foreign", "set aside"])
def test_a_run_in_which_nothing_loads_never_starts_from_scratch(tmp_path, kind):
    fill(tmp_path, 1, 2)
    for folder in list(tmp_path.iterdir()):
        if kind == "foreign":
            shutil.rmtree(folder)
            (folder / "model").mkdir(parents=True)
        elif kind == "set aside":
            folder.rename(f"{folder}.corrupt-0123abcd")
        else:
            DAMAGES[kind](folder)
    before = sorted(os.listdir(tmp_path))
    for _restart in range(2):
        with pytest.raises(zckpt.CorruptCheckpointError, match="from scratch"):
            restored(CheckpointManager(tmp_path))
        assert sorted(os.listdir(tmp_path)) == before


def test_a_checkpoint_is_not_taken_for_an_empty_run(tmp_path):
    fill(tmp_path, 1)
    with pytest.raises(ValueError, match="directory above"):
        restored(CheckpointManager(tmp_path / "step_00000001"))


def test_neither_a_mismatch_nor_a_read_error_is_a_reason_to_fall_back(tmp_path):
    fill(tmp_path, 1)
    zckpt.save(tmp_path / "step_00000002", state_at(2) | {"bias": np.zeros(9)})
    run = CheckpointManager(tmp_path)
    with pytest.raises(zckpt.StateMismatchError):
        restored(run)
    fill(tmp_path, 3)
    with Unreadable(tmp_path, 3).watching(), pytest.raises(zckpt.CheckpointError, match="Input/output"):
        restored(run)
    assert run.steps() == [1, 2, 3]


@pytest.mark.parametrize("restore_the_rest", [False, True])
def test_rotation_does_not_give_up_a_good_checkpoint_for_one_it_has_not_checked(tmp_path, restore_the_rest):
    fill(tmp_path, 1, 2)
    damage(tmp_path, 2)
    run = CheckpointManager(tmp_path, 2, background=False)
    if restore_the_rest:
        assert run.restore(state_at(0), exclude="bias") == 2
    with pytest.warns(RuntimeWarning, match="aside"), Full(tmp_path).watching(), pytest.raises(zckpt.CheckpointError):
        run.save(3, state_at(3))
    assert restored(run) == 1


def test_a_save_that_cannot_fit_fails_early_and_counts_what_rotation_frees(tmp_path, monkeypatch):
    def save(step, size):
        with CheckpointManager(tmp_path, 2) as run:
            run.save(step, {"w": np.zeros(size, np.uint8)})

    def usage(_):
        used = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
        return types.SimpleNamespace(total=2_500_000, free=2_500_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for step in (1, 2, 3):
        save(step, 1_000_000)
    with pytest.raises(zckpt.CheckpointError, match=r"needs 2,0\d\d,\d\d\d bytes.* Free \d"):
        save(4, 2_000_000)
    with pytest.raises(zckpt.CheckpointError, match=r"needs 1,0\d\d,\d\d\d bytes"):
        zckpt.save(tmp_path / "extra", {"w": np.zeros(1_000_000, np.uint8)})
    assert sorted(os.listdir(tmp_path)) == ["step_00000002", "step_00000003"]


def test_a_reader_that_rotation_overtakes_gets_a_clear_error(tmp_path):
    fill(tmp_path, 1)
    reader = zckpt.open(tmp_path / "step_00000001")
    np.testing.assert_array_equal(reader["bias"][...], [1, 1, 1])
    fill(tmp_path, 2, keep=1)
    with pytest.raises(zckpt.CheckpointNotFoundError, match="was removed"):
        reader["model/w"][...]


def test_rotation_follows_no_link_out_of_the_run(tmp_path):
    fill(tmp_path / "outside", 1)
    fill(tmp_path / "run", 2)
    (tmp_path / "run" / "step_00000001").symlink_to(tmp_path / "outside" / "step_00000001")
    (tmp_path / "run" / "step_00000002" / "link").symlink_to(tmp_path / "outside")
    fill(tmp_path / "run", 3, keep=1)
    assert os.listdir(tmp_path / "run") == ["step_00000003"]
    assert versions_in(tmp_path / "outside") == [1]


def test_each_save_and_load_logs_one_line_with_the_figures_of_its_result(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "zckpt"), CheckpointManager(tmp_path) as run:
        run.save(1, state_at(1))
        saved = run.wait()
        restored(run)
    loaded = run.report
    assert saved.bytes == loaded.bytes == 6 * 8 + 3 * 4
    assert 0 < saved.pause < saved.seconds
    assert caplog.messages == [
        f"saved {saved.path}: 60 bytes in {saved.seconds:.3f} s, pause {saved.pause:.3f} s",
        f"loaded {saved.path} on 1 ranks (saved on 1): 60 bytes on this rank in {loaded.seconds:.3f} s",
    ]


def test_each_manager_raises_its_own_errors_and_no_others(tmp_path):
    failing, other = CheckpointManager(tmp_path / "a"), CheckpointManager(tmp_path / "b")
    with Full(tmp_path).watching():
        failing.save(1, state_at(1))
        plain = zckpt.async_save(tmp_path / "plain", state_at(1))
        background.wait_until_idle()
    with other:
        assert other.save(1, state_at(1))
    assert "No space left" in str(plain.exception())
    zckpt.save(tmp_path / "plain", state_at(1))
    with pytest.raises(zckpt.CheckpointError, match="No space left"):
        failing.close()
    assert (failing.steps(), versions_in(tmp_path / "b")) == ([], [1])


RECIPES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/long-runs.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_each_recipe_of_the_manual_runs_by_itself(tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    logger = logging.getLogger("zckpt")
    level = logger.level
    try:
        exec(recipe, {})
    finally:
        logger.setLevel(level)
