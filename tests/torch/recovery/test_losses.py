"""A restore after nodes were lost, moved or damaged, and the repair that follows it."""

import os
import warnings

import numpy as np
import pytest

import zckpt
from tests.support.places import ENCODINGS
from tests.support.ranks import on_ranks
from tests.torch.recovery.jobs import BLOCK, SHAPES, flip, state_of, total, values
from zckpt.engine.chunks import native

CHUNK = "arrays/large/c.1.0"
PART = "index/00001.json"


def test_on_the_same_nodes_each_rank_reads_its_shards_from_its_own_and_nothing_is_said(cluster):
    for outcome in cluster().restore("abcd"):
        assert (outcome.step, outcome.warnings) == (2, "")
        assert outcome.report.tiers["local"] >= values("large", 2).nbytes // 4
        assert sum(outcome.report.tiers.values()) == outcome.report.bytes


@pytest.mark.parametrize(
    ("encoding", "job", "axis", "share_reads"),
    [(encoding, "dca", 0, None) for encoding in ENCODINGS]
    + [("plain", "ccdaee", 0, None), ("packed", "acdd", 1, True)],
)
def test_a_lost_node_is_read_around_and_its_copies_are_made_again(cluster, encoding, job, axis, share_reads):
    run = cluster(encoding)
    run.lose("b")
    found = run.restore(job, axis, share_reads=share_reads)
    for outcome in found:
        assert outcome.step == 2
        assert "Step 2 has lost copies" in outcome.warnings
        assert outcome.warnings in "\n".join(outcome.report.warnings)
        assert share_reads or sum(outcome.report.tiers.values()) == outcome.report.bytes
    assert total(found, "peer") > 0
    run.assert_whole_without_any_one("".join(set(job)), 2)
    assert [len(run.holders(2, f"index/0000{writer}.json")) for writer in range(4)] == [2] * 4


def test_two_copies_that_are_damaged_in_different_blocks_make_one(cluster):
    run = cluster()
    first, second = run.holders(2, CHUNK)
    flip(run.at(first, 2) / CHUNK, BLOCK)
    os.truncate(run.at(second, 2) / CHUNK, 3 * BLOCK + 5)
    flip(run.at(first, 2) / PART, 20)
    flip(run.at("a", 2) / "manifest.json", 200)
    (run.at(second, 2) / "manifest.json").unlink()
    for outcome in run.restore("bacd" if first == "a" else "abcd"):
        assert outcome.step == 2
        for said in (f"{CHUNK} is damaged", f"{PART} is damaged", "manifest.json is damaged", "json is missing"):
            assert said in outcome.warnings
    run.assert_whole_without_any_one("abcd", 2)


def test_the_directory_serves_just_the_block_that_no_node_has(cluster):
    run = cluster(has_directory=True)
    for node in run.holders(2, CHUNK):
        flip(run.at(node, 2) / CHUNK, 2 * BLOCK)
    found = run.restore("abcd")
    assert [outcome.step for outcome in found] == [2] * 4
    assert total(found, "directory") == BLOCK
    run.assert_whole_without_any_one("abcd", 2)


def test_a_step_that_cannot_be_made_whole_is_passed_over_with_a_warning_and_can_be_saved_again(cluster):
    run = cluster()
    for node in run.holders(2, CHUNK):
        flip(run.at(node, 2) / CHUNK, BLOCK)
    for outcome in run.restore("abcd", step=2):
        assert isinstance(outcome.error, zckpt.CorruptCheckpointError)
    for outcome in run.restore("abcd"):
        assert outcome.step == 1
        assert "Step 2 cannot be made whole from the nodes, so step 1 on the nodes was restored" in outcome.warnings
        assert f"no intact copy of {CHUNK}, needed for 'large'" in outcome.warnings

    def go_on(rank):
        with warnings.catch_warnings(action="ignore"), run.manager("abcd"[rank]) as manager:
            manager.restore(state_of(0, rank, 4))
            manager.save(2, state_of(2, rank, 4))

    on_ranks(4, go_on)
    assert [(outcome.step, outcome.warnings) for outcome in run.restore("dcba")] == [(2, "")] * 4


@pytest.mark.skipif(native.reader is None, reason="the C code is not built")
def test_blocks_on_this_node_go_through_the_native_reader(cluster):
    run = cluster()

    def job(rank):
        taken, real_take = [], native.NativeReader.take

        def take(reader, reads, digest, *, copy):
            left = real_take(reader, reads, digest, copy=copy)
            if copy:
                taken.extend(read.stop - read.start for read, file in reads if (read, file) not in left)
            return left

        native.NativeReader.take, native._FEWEST_BYTES = take, 0
        with run.manager("abcd"[rank]) as manager:
            manager.restore({"large": np.zeros(SHAPES["large"], np.float32)}, include="large")
        assert sum(taken) == manager.report.tiers["local"] == manager.report.tiers["peer"]

    on_ranks(4, job)
