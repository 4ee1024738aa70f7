"""Restores from the local tier in rarer straits: failing disks and ranks, object stores, and stopped repairs."""

import errno
import functools
import os
import shutil
import threading
import time
import warnings

import numpy as np
import pytest
import torch.distributed as dist

import zckpt
from tests.support.ranks import Died, Raised, on_ranks, outcomes
from tests.torch.recovery.jobs import BLOCK, SHAPES, Cluster, Outcome, assert_is, flip, state_of, total, values
from zckpt.engine.chunks import native
from zckpt.engine.tier.restoring import places, repair
from zckpt.format import digests
from zckpt.runtime import current_runtime
from zckpt.storage.local.storage import LocalStorage

CHUNK = "arrays/large/c.1.0"
PART = "index/00001.json"


def test_damage_to_a_copy_that_the_restore_did_not_read_is_repaired_too(cluster):
    run = cluster()
    (partner,) = set(run.holders(2, CHUNK)) - {"b"}
    flip(run.at(partner, 2) / CHUNK)
    run.restore("abcd")
    assert (run.at(partner, 2) / CHUNK).read_bytes() == (run.at("b", 2) / CHUNK).read_bytes()


def test_the_directory_serves_the_files_of_two_lost_nodes_and_then_of_all(cluster):
    run = cluster(has_directory=True)
    lost = run.holders(2, CHUNK)
    run.lose(lost)
    left = "".join(sorted(set("abcd") - set(lost)))
    found = run.restore(left)
    assert 0 < total(found, "directory") < sum(outcome.report.bytes for outcome in found) / 2
    run.lose(left)
    for outcome in run.restore("xyz"):
        assert outcome.step == 2
        assert outcome.report.tiers == {"local": 0, "peer": 0, "directory": outcome.report.bytes, "mirror": 0}
        assert "Step 2 cannot be made whole from the nodes" in outcome.warnings


def test_a_job_without_the_needed_nodes_changes_nothing_and_can_be_started_again_with_them(cluster):
    run = cluster()
    left = "".join(sorted(set("abcd") - set(run.holders(2, CHUNK))))
    for outcome in run.restore(left):
        assert isinstance(outcome.error, zckpt.CorruptCheckpointError)
        assert "step 2: " in str(outcome.error)
        assert "step 1: " in str(outcome.error)
        assert "start it again with them" in str(outcome.error)
    assert [outcome.step for outcome in run.restore("abcd")] == [2] * 4


def test_a_disk_that_fails_is_read_around_but_no_step_is_given_up_for_it(cluster):
    run = cluster()

    def failing_on(nodes):
        def patch(rank):
            real_open = LocalStorage.open

            def open_or_fail(storage, key, ranges):
                if key == CHUNK and storage.url in [str(run.at(node, 2)) for node in nodes]:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                return real_open(storage, key, ranges)

            LocalStorage.open = open_or_fail

        return patch

    for outcome in run.restore("abcd", before=failing_on("abcd")):
        assert type(outcome.error) is zckpt.CheckpointError
        assert "Input/output error" in str(outcome.error)
    for outcome in run.restore("abcd", before=failing_on("b")):
        assert outcome.step == 2
        assert f"{CHUNK} cannot be read (Input/output error)" in outcome.warnings


def test_a_repair_that_fails_gives_a_warning_and_leaves_nothing_behind(cluster):
    run = cluster()
    run.lose("b")

    def fill_the_disk(rank):
        LocalStorage.free_bytes = lambda storage: 1000

    found = run.restore("acd", before=fill_the_disk)
    assert [outcome.step for outcome in found] == [2] * 3
    assert any("could not be made whole" in one.warnings and "No space" in one.warnings for one in found)
    assert len(run.holders(2, PART)) == 1
    assert not list(run.root.glob("?/*repair*"))


def test_the_options_of_a_load_reach_blocks_on_other_nodes(cluster):
    run = cluster()
    run.lose("b")

    def derive(tensors):
        tensors["turned"] = tensors["large"].T

    def job(rank):
        shape = SHAPES["large"]
        state = {"turned": np.zeros(shape[::-1], np.float64), "renamed": np.zeros((20, 12), np.float32), "step": -1}
        # These two share memory, so one rank compares their saved values on its own, outside the planned reads.
        memory = np.zeros(shape, np.float32)
        overlapping = {"large": memory, "turned": memory.T} if rank == 1 else {"large": memory, "turned": memory.T + 0}
        options = {
            "rename": {"small": "renamed"},
            "cast": True,
            "pad": True,
            "exclude": ["step", "large", "bias", "own"],
        }
        with run.manager("xyacd"[rank]) as manager, warnings.catch_warnings(action="ignore"):
            assert manager.restore(state, True, derive=derive, **options) == 2
            assert manager.restore(overlapping, True, derive=derive, step=1, strict=False) == 1
        np.testing.assert_array_equal(state["turned"], values("large", 2).T)
        np.testing.assert_array_equal(state["renamed"][:12], values("small", 2))
        assert state["step"] == -1
        np.testing.assert_array_equal(overlapping["turned"], values("large", 1).T)

    on_ranks(5, job)


def test_a_rank_that_dies_while_it_serves_fails_the_others_and_costs_no_step(cluster):
    run = cluster()

    def job(rank):
        if rank == 2:
            places.digests_of = lambda *_: os._exit(3)
        run.manager("cdab"[rank], timeout=60).restore(state_of(0, rank, 4, axis=1))

    found = outcomes(4, job)
    assert found.pop(2) == Died(3)
    for outcome in found:
        assert isinstance(outcome, Raised)
        assert outcome.kind is zckpt.CheckpointError
        assert "rank 2" in outcome.message
    shutil.rmtree(run.root / "a")
    assert [outcome.step for outcome in run.restore("bcd")] == [2] * 3


def test_an_object_store_serves_as_the_directory_and_the_mirror_serves_what_that_lacks(s3, tmp_path):
    run, url, options = Cluster(tmp_path), s3.new_url(), s3.options

    def manager_of(node):
        return zckpt.CheckpointManager(url, local=tmp_path / node, mirror=tmp_path / "mirror", storage_options=options)

    def save(rank):
        with manager_of("abcd"[rank]) as manager:
            manager.save(2, state_of(2, rank, 4))

    def restore(rank):
        state = state_of(0, rank, 2)
        with warnings.catch_warnings(action="ignore"), manager_of(left[rank]) as manager:
            assert manager.restore(state, reshard=True) == 2
        assert_is(state, 2, rank, 2)
        return Outcome(report=manager.report)

    on_ranks(4, save)
    left = "".join(sorted(set("abcd") - set(run.holders(2, CHUNK))))
    (name,) = [name for name in s3.names(f"{url}/step_00000002") if name.endswith(CHUNK)]
    stored = s3.get(f"{url}/step_00000002/{name}")
    s3.put(f"{url}/step_00000002/{name}", b"x" + stored[1:])
    found = on_ranks(2, restore)
    assert total(found, "mirror") == BLOCK
    assert total(found, "directory") >= len(stored) - BLOCK


def test_inspecting_a_step_finds_what_a_restore_would_and_changes_nothing(cluster):
    run = cluster()
    for node in run.holders(2, CHUNK):
        flip(run.at(node, 2) / CHUNK)
    run.lose("b")

    def job(rank):
        with run.manager("acd"[rank]) as manager:
            inspect = functools.partial(manager._places.inspect, current_runtime())
            assert inspect(2, verify=False).step == 2
            assert inspect(1, verify=True).tensors["large"].shape == SHAPES["large"]
            with pytest.raises(zckpt.CorruptCheckpointError, match=CHUNK):
                inspect(2, verify=True)
            assert manager.steps() == [1, 2]

    on_ranks(3, job)
    assert len(run.holders(1, PART)) == 1


def test_a_repair_that_the_next_restore_cuts_short_is_finished_by_that_one(cluster):
    run = cluster()
    run.lose("b")

    def job(rank):
        real_is_intact, held_up = repair._Repair._is_intact, threading.Event()

        def wait_for_the_stop(self, file, chunks):
            while not (self._is_stopped or self._courier.was_left):
                held_up.set()
                time.sleep(0.01)
            return real_is_intact(self, file, chunks)

        with warnings.catch_warnings(record=True) as caught, run.manager("acd"[rank]) as manager:
            warnings.simplefilter("always")
            repair._Repair._is_intact = wait_for_the_stop
            manager.restore(state_of(0, rank, 3), reshard=True)
            assert held_up.wait(60)
            assert len(run.holders(2, PART)) == 1
            repair._Repair._is_intact = real_is_intact
            dist.barrier()
            manager.restore(state_of(0, rank, 3), reshard=True)
        assert not [one for one in caught if "could not" in str(one.message)]

    on_ranks(3, job)
    run.assert_whole_without_any_one("acd", 2)


def test_a_repair_of_a_file_that_steps_share_does_not_write_through_the_link(tmp_path):
    def save(rank):
        with run.manager("abc"[rank], incremental=True) as manager:
            for step in (1, 2):
                manager.save(step, state_of(2, rank, 3))

    run = Cluster(tmp_path)
    on_ranks(3, save)
    older, newer = run.at("b", 1) / CHUNK, run.at("b", 2) / CHUNK
    assert older.samefile(newer)
    right = newer.read_bytes()
    flip(newer)
    assert [outcome.step for outcome in run.restore("abc", saved_on=3)] == [2] * 3
    assert newer.read_bytes() == right
    assert not older.samefile(newer)


@pytest.mark.parametrize("holder", [0, 1])
def test_no_copy_is_taken_by_its_xxh3_because_another_copy_has_its_sha256(cluster, holder):
    """All ranks need all blocks, as under DDP. One copy is damaged in a way that XXH3 is made not to see."""
    run = cluster()
    damaged = run.at(run.holders(2, CHUNK)[holder], 2) / CHUNK
    right = damaged.read_bytes()[:BLOCK]
    flip(damaged)
    wrong = damaged.read_bytes()[:BLOCK]

    def job(rank):
        real = digests.xxh3_blocks
        collisions = {real(wrong, BLOCK)[0]: real(right, BLOCK)[0]}
        digests.xxh3_blocks = lambda data, block: [collisions.get(one, one) for one in real(data, block)]
        native.reader = None
        state = {"large": np.zeros(SHAPES["large"], np.float32)}
        with warnings.catch_warnings(action="ignore"), run.manager("abcd"[rank]) as manager:
            manager.restore(state, include="large")
        np.testing.assert_array_equal(state["large"], values("large", 2))

    on_ranks(4, job)


def test_a_repair_leaves_a_step_alone_that_another_job_has_saved_anew(cluster, tmp_path_factory):
    run, anew = cluster(), Cluster(tmp_path_factory.mktemp("anew")).save("abcd", [2], packed=True)
    flip(run.at("b", 2) / CHUNK)

    def save_anew_during_the_repair(rank):
        real_pieces = repair._Repair._pieces

        def pieces(self, reads):
            yield from real_pieces(self, reads)
            shutil.rmtree(run.at("b", 2))
            shutil.copytree(anew.at("b", 2), run.at("b", 2))

        repair._Repair._pieces = pieces

    found = run.restore("abcd", before=save_anew_during_the_repair)
    assert "Another job has saved a step of that number" in found[1].warnings
    assert not (run.at("b", 2) / CHUNK).exists()


@pytest.mark.parametrize("then", ["a rollback", "another manager's restore"])
def test_a_repair_is_not_cut_short_by(cluster, then):
    run = cluster()
    run.lose("b")

    def job(rank):
        real_mend_all = repair._Repair._mend_all

        def begin_late(self):
            time.sleep(1)
            real_mend_all(self)

        repair._Repair._mend_all = begin_late
        with warnings.catch_warnings(action="ignore"), run.manager("acd"[rank]) as manager:
            manager.restore(state_of(0, rank, 3), reshard=True, step=1)
            if then == "a rollback":
                manager.rollback(1)
            else:
                run.manager(f"other-{rank}").restore({})

    on_ranks(3, job)
    run.assert_whole_without_any_one("acd", 1)
