"""Saves to several nodes, with faults, kills and a directory."""

import errno
import os
import signal
import warnings

import numpy as np
import pytest

import zckpt
from tests.engine.tier.jobs import (
    error_of,
    files_in,
    folders_in,
    ledger_of,
    listed,
    names,
    require_checkpoint,
    require_step,
    state_of,
)
from tests.support.ranks import Died, on_ranks, outcomes
from zckpt.engine.tier import files
from zckpt.storage.local import sink
from zckpt.storage.local.storage import LocalStorage

pytest.importorskip("torch")


def test_the_directory_gets_every_nth_save_the_milestones_the_best_and_the_last(tmp_path):
    def job(rank):
        options = {"durable_every": 4, "keep_every": 3, "keep_best": "loss", "mirror": tmp_path / "mirror"}
        seen = set()
        with zckpt.CheckpointManager(tmp_path / "run", keep=2, local=tmp_path / str(rank), **options) as run:
            for step in range(1, 8):
                run.save(step, state_of(step, rank, 2), metadata={"loss": step})
                run.wait()
                seen.update(folders_in(tmp_path / "run"))
        return sorted(seen)

    assert on_ranks(2, job)[0] == names(1, 3, 4, 6)
    assert folders_in(tmp_path / "0") == folders_in(tmp_path / "1") == names(1, 6, 7)
    for place in ("run", "mirror"):
        assert folders_in(tmp_path / place) == names(1, 3, 6, 7)
        require_checkpoint(tmp_path / place / "step_00000007", 7)


def test_a_fault_on_one_node_fails_the_save_on_all_and_harms_nothing(tmp_path):
    def job(rank):
        files._MESSAGE_BYTES = 800  # so that a rank fails while it still has some to send
        run = zckpt.CheckpointManager(None, keep=3, local=tmp_path / str(rank), background=False)
        run.save(1, state_of(1, rank, 3))
        run.save(2, state_of(2, rank, 3))
        errors = {}

        def fail(name, *patch):
            with pytest.MonkeyPatch.context() as monkeypatch:
                if rank == 2:
                    monkeypatch.setattr(*patch)
                errors[name] = error_of(lambda: run.save(3, state_of(3, rank, 3)))
            assert run.steps() == [1, 2] or name == "ledger"
            assert set(names(1, 2)) <= set(folders_in(tmp_path / str(rank)))

        def no_space(*_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def flipped(reader, nbytes, take=files._Reader.take):
            data = take(reader, nbytes)
            data[-1] ^= 1
            return data

        fail("foreseen", LocalStorage, "free_bytes", lambda _: -(10**6))
        fail("own files", sink, "write_fully", no_space)
        fail("copies", files._Writer, "add", no_space)
        fail("transit", files._Reader, "take", flipped)
        fail("ledger", LocalStorage, "put", no_space)
        run.save(3, state_of(33, rank, 3))
        return errors

    errors, *others = on_ranks(3, job)
    assert others == [errors] * 2
    assert f"{tmp_path}/2 (rank 2) is too full" in errors["foreseen"]
    for name in ("own files", "copies", "ledger"):
        assert f"{tmp_path}/2 (rank 2) is full" in errors[name]
    assert "from rank 2 is not what that rank wrote" in errors["transit"]
    nodes = [tmp_path / str(rank) for rank in range(3)]
    assert [(listed(node), folders_in(node)) for node in nodes] == [([1, 2, 3], names(1, 2, 3))] * 3
    require_step(3, nodes, tmp_path / "laid", saved_at=33)


def test_old_steps_go_before_a_save_if_one_node_has_no_room_for_another(tmp_path):
    def job(rank):
        local = tmp_path / str(rank)

        def used():
            return sum(path.stat().st_size for path in files_in(local).values())

        with zckpt.CheckpointManager(None, keep=2, local=local, background=False) as run:
            run.save(1, state_of(1, rank, 2))
            capacity = 2.5 * used()
            if rank == 1:
                LocalStorage.free_bytes = lambda _: int(capacity - used())
            for step in (2, 3, 4):
                run.save(step, state_of(step, rank, 2))
            return run.steps()

    assert on_ranks(2, job) == [[3, 4]] * 2
    require_step(3, [tmp_path / "1"], tmp_path / "laid")


def test_ranks_that_share_one_folder_are_warned_that_there_is_no_second_copy(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "1").symlink_to("0")

    def job(rank):
        run = zckpt.CheckpointManager(None, local=tmp_path / str(rank))
        with run, pytest.warns(RuntimeWarning, match="too few nodes for local_copies=2"):
            run.save(1, state_of(1, rank, 2))
        with zckpt.CheckpointManager(None, local=tmp_path / str(rank), durable_every=1 + rank) as run:
            return error_of(lambda: run.save(2, state_of(2, rank, 2)))

    assert "The ranks disagree on local_copies, durable_every" in on_ranks(2, job)[0]
    require_step(1, [tmp_path / "0"], tmp_path / "laid")


def test_a_node_that_missed_a_rollback_gives_up_its_steps(tmp_path):
    def job(rank):
        def manager(nodes):
            return zckpt.CheckpointManager(tmp_path / "run", local=tmp_path / nodes[rank])

        with manager("ab") as run:
            for step in (1, 2, 3):
                run.save(step, state_of(step, rank, 2))
        with manager("ac") as run:
            assert "has no step 7" in error_of(lambda: run.rollback(7))
            run.rollback(1)
            assert run.steps() == [1]
            run.save(2, state_of(22, rank, 2))
        with manager("ba") as run, warnings.catch_warnings(action="ignore"):
            assert "already has step 2" in error_of(lambda: run.save(2, state_of(2, rank, 2)))
            state = state_of(0, rank, 2)
            assert (run.restore(state), state["step"]) == (2, 22)
            run.save(3, state_of(33, rank, 2))

    on_ranks(2, job)
    require_step(3, [tmp_path / "b"], tmp_path / "laid", saved_at=33)
    require_checkpoint(tmp_path / "run" / "step_00000002", 22)
    assert sum("rolled-back" in name for name in folders_in(tmp_path / "run")) == 2


def test_a_rank_that_is_killed_while_it_receives_copies_costs_only_that_save(tmp_path):
    def killed(rank):
        run = zckpt.CheckpointManager(None, keep=1, local=tmp_path / str(rank), background=False)
        run.save(1, state_of(1, rank, 2))
        if rank == 1:
            files._Writer._end_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        return error_of(lambda: run.save(2, state_of(2, rank, 2)))

    def resumed(rank):
        with zckpt.CheckpointManager(None, keep=1, local=tmp_path / str(1 - rank)) as run:
            state = state_of(0, rank, 2)
            assert run.restore(state) == state["step"] == 1
            run.save(2, state_of(22, rank, 2))

    error, death = outcomes(2, killed)
    assert "rank 1" in error.lower()
    assert death == Died(-signal.SIGKILL)
    assert len(folders_in(tmp_path / "1")) == 2  # the step, and the attempt
    on_ranks(2, resumed)
    assert folders_in(tmp_path / "0") == folders_in(tmp_path / "1") == names(2)
    require_step(2, [tmp_path / "1"], tmp_path / "laid", saved_at=22)


def test_a_rank_that_is_killed_while_a_restore_updates_the_ledgers_is_named_to_the_others(tmp_path):
    def job(rank):
        with zckpt.CheckpointManager(None, local=tmp_path / "ab"[rank]) as run:
            run.save(1, state_of(1, rank, 2))
        if rank == 1:
            LocalStorage.put = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        run = zckpt.CheckpointManager(None, local=tmp_path / "ac"[rank])
        with pytest.warns(RuntimeWarning, match="nodes could not be updated. Gave up on rank 1"):
            assert run.restore(state_of(0, rank, 2)) == 1
        return error_of(lambda: run.save(2, state_of(2, rank, 2)))

    error, death = outcomes(2, job)
    assert death == Died(-signal.SIGKILL)
    assert "rank 1" in error.lower()


def test_a_manager_that_is_closed_after_its_group_warns_that_the_last_step_was_not_copied(tmp_path):
    def job(rank):
        import torch.distributed as dist

        run = zckpt.CheckpointManager(tmp_path / "run", local=tmp_path / str(rank), durable_every=5)
        run.save(1, state_of(1, rank, 2))
        run.wait()
        dist.destroy_process_group()
        with warnings.catch_warnings(record=True, action="always") as caught:
            run.close()
        return any("Step 1 is on the nodes only" in str(one.message) for one in caught)

    assert on_ranks(2, job) == [True, False]


def test_a_bucket_serves_as_the_directory_and_after_the_loss_of_all_nodes(tmp_path, s3):
    url, options = s3.new_url(), s3.options

    def job(rank):
        def manager(nodes):
            local = tmp_path / nodes[rank]
            return zckpt.CheckpointManager(url, local=local, durable_every=2, storage_options=options)

        with manager("ab") as run:
            for step in (1, 2, 3):
                run.save(step, state_of(step, rank, 2))
        with manager("cd") as run, warnings.catch_warnings(action="ignore"):
            state = state_of(0, rank, 2)
            assert run.restore(state) == state["step"] == 3
            np.testing.assert_array_equal(state["w"].local, state_of(3, rank, 2)["w"].local)
            run.save(4, state_of(4, rank, 2))

    on_ranks(2, job)
    assert ledger_of(tmp_path / "a")["run"] == ledger_of(tmp_path / "c")["run"]


def test_ranks_that_differ_in_keep_and_incremental_save_a_whole_step_and_those_that_differ_in_local_fail(tmp_path):
    def job(rank):
        options = {"keep": 1 + rank, "incremental": bool(rank), "background": False}
        with zckpt.CheckpointManager(None, local=tmp_path / str(rank), **options) as run:
            for step in (1, 2, 3):
                run.save(step, state_of(step, rank, 2))
        local = tmp_path / "only-one" if rank else None
        run = zckpt.CheckpointManager(tmp_path / "run", local=local, background=False, timeout=30)
        return error_of(lambda: run.save(1, state_of(1, rank, 2)))

    first, second = on_ranks(2, job)
    assert first == second
    assert "Every rank must make the same zckpt calls" in first
    for node in "01":
        assert folders_in(tmp_path / node) == names(3)
        require_step(3, [tmp_path / node], tmp_path / "laid")
