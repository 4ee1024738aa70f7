"""The local tier's copies to a directory and a mirror that are slow, hung or down, and from nodes with damage."""

import contextlib
import shutil
import threading
import time
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pytest

import zckpt
from tests.cli.test_gather import flip
from tests.cluster.test_mirror import assert_holds, on_nodes, sending, state, wait_until, whole
from tests.support.places import Place
from tests.support.ranks import on_ranks
from zckpt.engine.run.steps.directory import Run
from zckpt.engine.run.tiered import durable
from zckpt.engine.run.tiered import places as tiered
from zckpt.engine.tools.transfer import Transfer
from zckpt.storage.local.storage import LocalStorage


@contextlib.contextmanager
def hung(name):
    """Chunks do not get into the folder of this name until the event is set."""
    real, answers = Transfer.write_verified, threading.Event()

    def write(self, *args):
        assert f"/{name}/" not in self.destination.url or answers.wait(100)
        real(self, *args)

    durable.PATIENCE_SECONDS = 0.3
    with sending(), mock.patch.object(Transfer, "write_verified", write):
        try:
            yield answers
        finally:
            answers.set()


def manager(tmp_path, rank, keep=2, **options):
    local = tmp_path / f"node{rank}"
    return zckpt.CheckpointManager(tmp_path / "shared", keep, local=local, background=False, **options)


@pytest.mark.parametrize("slow", ["shared", "mirror"])
def test_saves_go_on_while_a_copy_hangs_and_the_milestones_the_best_and_the_newest_follow_it(tmp_path, slow):
    def job(rank):
        run = manager(tmp_path, rank, keep_every=6, keep_best="loss", mirror=tmp_path / "mirror")
        with warnings.catch_warnings(record=True, action="always") as caught, hung(slow) as answers:
            for step in range(1, 11):
                run.save(step, state(step), metadata={"loss": abs(step - 7)})
            on_nodes_meanwhile = {path.name for path in (tmp_path / f"node{rank}").glob("step_*")}
            assert not list((tmp_path / slow).glob("step_*"))
            answers.set()
            run.wait()
        return {int(name[5:]) for name in on_nodes_meanwhile}, [str(one.message) for one in caught]

    (kept, said), _ = on_ranks(2, job)
    assert {1, 6, 7, 9, 10} <= kept
    assert len({3, 4, 5, 8} & kept) <= 2  # the other place may be at those
    assert sum(f"{slow} is slower than the saves" in text for text in said) == 1
    for place in ("shared", "mirror"):
        assert {6, 7, 10} <= set(zckpt.CheckpointManager(tmp_path / place).steps())
        for step in (6, 7, 10):
            np.testing.assert_array_equal(zckpt.open(tmp_path / place / f"step_{step:08d}")["w"][...], whole(step))


def test_a_slow_copy_costs_the_nodes_one_step_and_the_next_save_after_it_is_copied(tmp_path):
    def job(rank):
        def on_node():
            return sorted(int(path.name[5:]) for path in (tmp_path / f"node{rank}").glob("step_*"))

        with warnings.catch_warnings(action="ignore"), hung("shared") as answers:
            run = manager(tmp_path, rank, durable_every=3)
            for step in range(1, 10):
                run.save(step, state(step))
            assert on_node() == [3, 8, 9]
            answers.set()
            wait_until(lambda: "zckpt-background" not in [thread.name for thread in threading.enumerate()])
            run.save(10, state(10))
            assert on_node() == [9, 10]
            wait_until((tmp_path / "shared/step_00000010").exists)
            run.close()

    on_ranks(2, job)
    assert_holds(Place(str(tmp_path / "shared")), 3, 10)


def test_a_full_disk_makes_a_save_wait_for_a_hung_copy_but_not_for_good(tmp_path):
    def job(rank):
        def used():
            return sum(path.stat().st_size for path in (tmp_path / f"node{rank}").glob("step_*/arrays/*/c.*"))

        def free(storage):
            return int(capacity - used()) if "node" in storage.url else None

        durable.SHORTAGE_SECONDS = 0.5
        with warnings.catch_warnings(record=True, action="always") as caught, hung("shared") as answers:
            run = manager(tmp_path, rank)
            run.save(1, state(1))
            capacity = 2.5 * used()
            with mock.patch.object(LocalStorage, "free_bytes", free):
                for step in (2, 3, 4):
                    run.save(step, state(step))
            answers.set()
            with contextlib.suppress(zckpt.CheckpointError):  # the copy of step 1 has failed
                run.close()
        return any("waits for the copy of step 1" in str(one.message) for one in caught)

    assert on_ranks(2, job) == [True, False]
    assert 1 not in zckpt.CheckpointManager(tmp_path / "shared").steps()
    np.testing.assert_array_equal(zckpt.open(tmp_path / "shared/step_00000004")["w"][...], whole(4))


def test_a_jobs_first_save_does_not_wait_for_a_directory_that_cannot_be_listed(tmp_path, monkeypatch):
    answers, real = threading.Event(), Run.steps
    monkeypatch.setattr(tiered, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(Run, "steps", lambda *args, **options: answers.wait(30) and real(*args, **options))
    with manager(tmp_path, 0, local_copies=1) as run:
        started = time.monotonic()
        run.save(1, {"w": whole(1), "frozen": whole(99)})
        seconds = time.monotonic() - started
        answers.set()
    assert seconds < 30
    assert_holds(Place(str(tmp_path / "shared")), 1)


def test_a_milestone_that_an_outage_has_missed_is_copied_later_and_then_leaves_the_nodes(tmp_path):
    def job(rank):
        def fail(file):
            raise OSError("outage")

        with manager(tmp_path, rank, keep=1, keep_every=5) as run:
            with sending(fail), pytest.raises(zckpt.CheckpointError, match=r"Step 5 .* outage"):  # noqa: PT012
                run.save(5, state(5))
                run.wait()
            for step in (6, 7):
                run.save(step, state(step))
                run.wait()

    on_ranks(2, job)
    assert_holds(Place(str(tmp_path / "shared")), 5, 7)
    assert [path.name for path in (tmp_path / "node1").glob("step_*")] == ["step_00000007"]


def test_the_mirror_serves_when_the_nodes_and_the_directory_are_gone_and_both_catch_up(tmp_path):
    def job(rank, step, expected):
        with sending(), on_nodes(tmp_path, rank, Place(str(tmp_path / "shared")), mirror=tmp_path / "mirror") as run:
            loaded = state(0)
            assert run.restore(loaded) == expected
            np.testing.assert_array_equal(loaded["w"].local, state(expected or 0)["w"].local)
            run.save(step, state(step))

    on_ranks(2, job, 1, None)
    for name in ("node0", "node1", "shared"):
        shutil.rmtree(tmp_path / name)
    on_ranks(2, job, 2, 1)
    shutil.rmtree(tmp_path / "mirror")
    on_ranks(2, job, 3, 2)
    for name in ("shared", "mirror"):
        assert_holds(Place(str(tmp_path / name)), 2, 3)


@pytest.mark.parametrize("is_same_block", [False, True])
def test_a_file_that_is_damaged_on_all_its_nodes_is_copied_if_each_block_is_intact_on_one(tmp_path, is_same_block):
    values = np.random.default_rng(1).random((3, 100_000))

    def job(rank):
        own = zckpt.Shard(values[rank : rank + 1], shape=values.shape, offset=(rank, 0))
        run = manager(tmp_path, rank, durable_every=9, mirror=tmp_path / "mirror")
        run.save(1, {"w": own})
        copies = sorted(tmp_path.glob("node*/step_00000001/arrays/w/c.1.0"))
        assert len(copies) == 2
        if rank == 0:
            flip(copies[0], 0)
            flip(copies[1], 1 if is_same_block else 600_000)
        try:
            with warnings.catch_warnings(action="ignore"):
                run.close()
        except zckpt.CheckpointError as error:
            return str(error)

    errors = on_ranks(3, job)
    for name in ("shared", "mirror"):
        if is_same_block:
            assert all("not copied" in error and "arrays/w/c.1.0" in error for error in errors)
            assert not list((tmp_path / name).glob("*step_*"))
        else:
            assert errors == [None] * 3
            assert zckpt.verify(tmp_path / name / "step_00000001").ok
            np.testing.assert_array_equal(zckpt.open(tmp_path / name / "step_00000001")["w"][...], values)


def test_the_copies_memory_does_not_grow_with_the_step(tmp_path):
    def job(rank):
        rows = np.ones((1, 160 << 20), np.uint8)
        with sending():
            run = manager(tmp_path, rank, durable_every=9, local_copies=1, packed=True, mirror=tmp_path / "mirror")
            run.save(1, {"w": zckpt.Shard(rows, shape=(2, rows.size), offset=(rank, 0))})
            tracemalloc.start()
            run.close()
        return tracemalloc.get_traced_memory()[1]

    peaks = on_ranks(2, job)
    assert all(1 << 20 < peak < 128 << 20 for peak in peaks), peaks
    assert (tmp_path / "mirror/step_00000001").exists()
    shutil.rmtree(tmp_path)
