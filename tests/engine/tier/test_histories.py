"""What several jobs of one run, one after another or side by side, do to each other's steps. Each has one node."""

import shutil
import warnings

import pytest

import zckpt
from tests.engine.tier.jobs import folders_in, listed, require_checkpoint, state_of

pytestmark = pytest.mark.filterwarnings("ignore:Step 2 cannot be made whole")


@pytest.fixture
def manager(tmp_path):
    """A node's name, or None for a job without `local`."""

    def make(node, directory="run", **options):
        if node is not None:
            options |= {"local": tmp_path / node, "local_copies": 1}
        return zckpt.CheckpointManager(directory and tmp_path / directory, background=False, **options)

    return make


def save(run, *steps, plus=0):
    for step in steps:
        run.save(step, state_of(step + plus, 0, 1))
    run.wait()


def restored(run, **options):
    """The step, and the one that its values are those of."""
    state = state_of(0, 0, 1)
    step = run.restore(state, **options)
    run.wait()
    return step, state["step"]


def test_a_rollback_without_local_holds_for_the_nodes(manager):
    save(manager("a"), 1, 2, 3)
    manager(None).rollback(1)
    assert restored(manager("a")) == (1, 1)


def test_a_job_without_local_is_told_what_it_misses_and_its_saves_rule(manager):
    save(manager("a", durable_every=3), 1, 2, 3, 4, 5)
    without = manager(None)
    with pytest.warns(RuntimeWarning, match="saved up to step 5 on its nodes"):
        assert restored(without) == (3, 3)
    save(without, 4, plus=100)
    again = manager("a")
    assert restored(again) == (4, 104)
    save(again, 5, plus=100)
    assert again.steps() == [3, 4, 5]


def test_a_job_without_local_does_not_start_from_scratch_silently(manager):
    save(manager("a", durable_every=3), 1)
    with pytest.warns(RuntimeWarning, match="saved up to step 1 on its nodes"):
        assert restored(manager(None)) == (None, 0)


def test_an_evaluator_on_the_trainers_node_does_not_stop_it(manager, tmp_path):
    trainer = manager("a", durable_every=2)
    save(trainer, 1, 2)
    (tmp_path / "run" / "zckpt-ledger.json").unlink()  # so that the ledgers differ, as they do during any save
    with pytest.warns(RuntimeWarning, match="has no zckpt-ledger.json"):
        assert restored(manager("a")) == (2, 2)
    save(trainer, 3)
    assert listed(tmp_path / "a") == [1, 2, 3]


def test_an_evaluator_on_another_node_costs_the_trainer_no_step(manager):
    save(manager("a", durable_every=2), 1, 2, 3)
    with pytest.warns(RuntimeWarning, match="Step 3 cannot be made whole"):
        assert restored(manager("b")) == (2, 2)
    assert restored(manager("a")) == (3, 3)


def test_a_step_that_a_restore_gave_up_is_listed_until_the_next_save_and_never_deleted(manager, tmp_path):
    save(manager("a", durable_every=2), 1, 2, 3)
    run = manager("b")
    with pytest.warns(RuntimeWarning, match="Step 3 cannot be made whole"):
        assert restored(run) == (2, 2)
    assert (run.steps(), run._places.agreed_steps(), listed(tmp_path / "run")) == ([2], [2], [1, 2, 3])
    save(run, 3, plus=100)
    with warnings.catch_warnings(action="ignore"):
        assert restored(manager("a")) == (3, 103)
    (kept,) = (tmp_path / "a").glob("passed-over-*/step_00000003")
    require_checkpoint(kept, 3)
    assert listed(kept.parent) == [3]


def test_the_steps_of_the_half_of_a_split_cluster_that_does_not_rule_are_named_and_kept(manager, tmp_path):
    save(manager("a"), 1)
    shutil.copytree(tmp_path / "run", tmp_path / "before")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    save(manager("a", durable_every=100), 2, 9)
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "before").rename(tmp_path / "run")  # as if that job had not reached the directory
    save(manager("b"), 2, plus=100)
    rejoined = manager("a")
    with pytest.warns(RuntimeWarning) as caught:
        assert restored(rejoined) == (2, 102)
    assert any("Step 9 in" in str(one.message) for one in caught)
    save(rejoined, 3, plus=100)
    (aside,) = (tmp_path / "a").glob("other-run-*")
    require_checkpoint(aside / "step_00000009", 9)
    require_checkpoint(aside / "step_00000002", 2)


def test_a_node_that_was_merely_away_keeps_nothing_aside(manager, tmp_path):
    save(manager("a", keep=1), 1)
    save(manager("b", keep=1), 2)
    save(manager("b", keep=1), 3)
    save(manager("a", keep=1), 4)
    assert folders_in(tmp_path / "a") == ["step_00000004"]


def test_a_copy_of_the_directory_that_finds_the_originals_later_steps_is_warned(manager, tmp_path):
    save(manager("a"), 1)
    shutil.copytree(tmp_path / "run", tmp_path / "fork")
    save(manager("a"), 2)
    with pytest.warns(RuntimeWarning, match="give it a `local` of its own"):
        restored(manager("a", "fork"))


def test_the_last_step_reaches_the_directory_though_an_earlier_one_was_restored_since(manager, tmp_path):
    with manager("a", durable_every=2) as run:
        save(run, 1, 2, 3)
        assert restored(run, step=1) == (1, 1)
    require_checkpoint(tmp_path / "run" / "step_00000003", 3)


def test_a_rollback_to_a_step_that_is_not_whole_drops_nothing(manager, tmp_path):
    run = manager("a", None)
    save(run, 1, 2)
    shutil.rmtree(tmp_path / "a" / "step_00000001")
    with pytest.raises(zckpt.CorruptCheckpointError, match="step 1"):
        run.rollback(1)
    assert restored(run) == (2, 2)


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_to_the_directory_is_refused_as_local(manager, tmp_path, exists):
    if exists:
        (tmp_path / "run").mkdir()
    (tmp_path / "a").symlink_to("run")
    with pytest.raises(zckpt.CheckpointError, match="the directory or the mirror itself"):
        manager("a")


@pytest.mark.parametrize(("node", "directory"), [("run/local", "run"), ("disk", "disk/run")])
@pytest.mark.parametrize(("keep", "steps"), [(1, [3]), (None, [1, 2, 3])])
def test_either_folder_may_lie_inside_the_other(manager, node, directory, keep, steps):
    save(manager(node, directory, keep=keep), 1, 2, 3)
    run = manager(node, directory)
    assert (restored(run), run.steps()) == ((3, 3), steps)
