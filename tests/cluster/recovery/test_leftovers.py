"""What a restore must not take for the run's steps, and when it must not take the run for a new one."""

import shutil
import warnings

import numpy as np
import pytest

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.recovery.jobs import Cluster, flip, state_of, values
from zckpt.cli.process import run as run_command
from zckpt.engine.tier.ledger import LEDGER


def test_a_node_that_rejoins_with_a_rolled_back_step_gives_nothing_of_it(cluster):
    run = cluster()

    def save_another_step_2(rank):
        with run.manager("acd"[rank]) as manager:
            manager.rollback(1)
            manager.save(2, state_of(7, rank, 3))

    on_ranks(3, save_another_step_2)
    run.lose("a")

    def restore(rank):
        state = state_of(0, rank, 3)
        with run.manager("bcd"[rank]) as manager, pytest.warns(RuntimeWarning):
            assert manager.restore(state) == 2
        assert state["step"] == 7
        assert (state["large"].local == state_of(7, rank, 3)["large"].local).all()

    on_ranks(3, restore)
    run.assert_whole_without_any_one("bcd", 2)


def test_another_runs_step_of_the_same_number_is_neither_read_nor_filled_up(cluster, saved):
    run, other = cluster(), saved("packed", False)
    shutil.rmtree(run.at("b", 2))
    shutil.copytree(other.at("b", 2), run.at("b", 2))
    for outcome in run.restore("abcd"):
        assert outcome.step == 2
        assert "has lost copies" in outcome.warnings
    assert not (run.at("b", 2) / "packs").exists()
    (kept,) = run.root.glob("b/step_00000002.other-*")
    assert (kept / "manifest.json").read_bytes() == (other.at("b", 2) / "manifest.json").read_bytes()
    run.assert_whole_without_any_one("abcd", 2)


@pytest.mark.parametrize("loss", ["steps", "ledgers", "steps, and the ledgers are damaged"])
def test_a_run_that_has_saved_does_not_start_from_scratch(cluster, loss):
    run = cluster()
    for node in "ab":
        if "steps" in loss:
            shutil.rmtree(run.at(node, 1))
            shutil.rmtree(run.at(node, 2))
        if loss == "ledgers":
            (run.root / node / LEDGER).unlink()
        if "damaged" in loss:
            flip(run.root / node / LEDGER, 120)
    for outcome in run.restore("ab"):
        assert isinstance(outcome.error, zckpt.CorruptCheckpointError)


def test_a_new_run_is_warned_only_if_no_directory_could_tell_it_from_a_lost_one(tmp_path):
    for outcome in Cluster(tmp_path).restore("ab"):
        assert (outcome.step, outcome.error) == (None, None)
        assert "a run that has lost all of its nodes looks the same" in outcome.warnings
    for outcome in Cluster(tmp_path, has_directory=True).restore("ab"):
        assert (outcome.step, outcome.error, outcome.warnings) == (None, None, "")


def test_a_directory_that_is_down_does_not_stop_a_restore_from_the_nodes(cluster):
    run = cluster(has_directory=True).save("abcd", [3])
    shutil.rmtree(run.root / "shared")
    (run.root / "shared").write_text("not a folder")
    for outcome in run.restore("dcba", may_fail_later=True):
        assert outcome.step == 3
        assert "not copied to" in str(outcome.error)  # from `wait`
        assert "could not be listed" in outcome.warnings
    for node in "abcd":
        shutil.rmtree(run.at(node, 3))
    for outcome in run.restore("abcd"):
        assert type(outcome.error) is zckpt.CheckpointError
        assert "Step 3 cannot be made whole from the nodes alone" in str(outcome.error)


def test_a_step_that_was_passed_over_because_nodes_were_left_out_can_still_be_gathered(cluster):
    run = cluster(has_directory=True)
    shutil.rmtree(run.root / "shared" / "step_00000002")
    left = "".join(sorted(set("abcd") - set(run.holders(2, "index/00001.json"))))

    def go_on(job, restored, steps):
        def one_rank(rank):
            with warnings.catch_warnings(action="ignore"), run.manager(job[rank], keep=1) as manager:
                assert manager.restore(state_of(0, rank, len(job)), reshard=True) == restored
                for step in steps:
                    manager.save(step, state_of(7, rank, len(job)))

        on_ranks(len(job), one_rank)

    go_on(left, 1, [2])
    go_on("abcd", 2, [3, 4])
    assert run_command(["gather", *map(str, run.root.glob("?/passed-over-*")), str(run.root / "out")]) == 0
    np.testing.assert_array_equal(zckpt.open(run.root / "out").state["large"], values("large", 2))


def test_steps_that_were_only_on_lost_nodes_are_not_listed_after_a_restore(tmp_path):
    run = Cluster(tmp_path, has_directory=True).save("ab", [1, 2, 3], durable_every=2)

    def job(rank):
        with warnings.catch_warnings(action="ignore"), run.manager("xy"[rank]) as manager:
            assert manager.restore(state_of(0, rank, 2)) == 3
            assert manager.steps() == [2, 3]

    on_ranks(2, job)
