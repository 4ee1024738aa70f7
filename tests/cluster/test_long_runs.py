"""The manager and background saves on real ranks, under torchrun, and under the soak's kills."""

import contextlib
import gc
import importlib.util
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import zckpt
from tests.support.disk import WRITES, skip_fsync
from tests.support.ranks import on_ranks
from tests.support.torchrun import with_forked_ranks
from tests.torch.ranks.test_rank_faults import Trap, assert_holds, error_of, no_space, state_of, whole

ROOT = Path(__file__).parents[2]
# The demo's way to run torchrun, which by itself would listen on every interface.
TORCHRUN = "import runpy, sys; sys.exit(runpy.run_path('examples/demo.py')['torchrun'](*sys.argv[1:]))"


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, ROOT / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_training_goes_on_beside_background_saves_which_hold_the_earlier_values(tmp_path):
    def job(rank):
        state = state_of(rank, 3, 0, slivers=True) | {"own": zckpt.PerRank([rank]), "same": torch.zeros(50)}
        with zckpt.CheckpointManager(tmp_path, None) as run:
            for step in range(4):
                run.save(step, state)
                state["w"].local += 1
                state["own"].value.append(step)
                dist.all_reduce(ones := torch.ones(50))
                state["same"] += ones
        for step in range(4):
            assert run.restore(state, step=step) == step
            assert (state["own"].value, state["same"].tolist()) == ([rank, *range(step)], [3 * step] * 50)

    on_ranks(3, job)
    for step in range(4):
        assert_holds(tmp_path / f"step_{step:08d}", step)


def test_a_background_failure_on_one_rank_is_raised_on_all_at_the_next_save_or_wait(tmp_path):
    def job(rank):
        state = state_of(rank, 2, 1)
        with zckpt.CheckpointManager(tmp_path) as run:
            for then in (run.wait, lambda: run.save(2, state)):
                with Trap(tmp_path, WRITES if rank else (), no_space).watching():
                    run.save(1, state)
                    assert re.match("On rank 1: .*No space left", str(error_of(then)))
            run.save(1, state)

    on_ranks(2, job)
    assert os.listdir(tmp_path) == ["step_00000001"]


def test_a_save_in_flight_outlives_destroy_process_group(tmp_path):
    def job(rank):
        destroyed = threading.Event()
        with Trap(tmp_path, WRITES, lambda perform: destroyed.wait() and perform()).watching():
            with zckpt.CheckpointManager(tmp_path) as run:
                run.save(1, state_of(rank, 2, 1, slivers=True))
                dist.destroy_process_group()
                gc.collect()
                destroyed.set()
            return run.steps()

    assert on_ranks(2, job) == [[1], [1]]
    assert_holds(tmp_path / "step_00000001", 1)


def test_a_sigterm_to_one_rank_makes_all_save_the_same_step_and_stop(tmp_path):
    def job(rank):
        with zckpt.CheckpointManager(tmp_path, every_steps=4, save_on_sigterm=True) as run:
            for step in range(1, 100):
                if (rank, step) == (2, 5):
                    signal.raise_signal(signal.SIGTERM)
                run.save(step, state_of(rank, 3, step))
                if run.should_stop:
                    return run.steps()

    assert on_ranks(3, job) == [[4, 5]] * 3
    assert_holds(tmp_path / "step_00000005", 5)


def test_ranks_whose_clocks_differ_save_the_same_steps(tmp_path):
    def job(rank):
        with zckpt.CheckpointManager(tmp_path, every_seconds=1e6) as run:
            saved = []
            for step in range(1, 5):
                run._schedule._since -= 2e6 * (step == 2 + rank)
                saved.append(run.save(step, state_of(rank, 2, step)))
            return saved

    assert on_ranks(2, job) == [[False, True, False, False]] * 2


def test_damage_that_only_one_rank_meets_makes_all_fall_back_and_only_rank_0_logs(tmp_path):
    def job(rank):
        logging.getLogger("zckpt").setLevel(logging.INFO)
        logging.getLogger("zckpt").addHandler(handler := logging.Handler())
        handler.emit = (records := []).append
        with zckpt.CheckpointManager(tmp_path) as run, warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            for step in (1, 2):
                run.save(step, state_of(rank, 2, step))
            run.wait()
            if rank == 0:
                (tmp_path / "step_00000002/arrays/w/c.1.0").unlink()
            step = run.restore(state := state_of(rank, 2, 0))
            np.testing.assert_array_equal(state["w"].local, np.split(whole(1), 2)[rank])
            lines = [record.msg.split()[0] for record in records if record.levelno == logging.INFO]
            return step, run.steps(), ["c.1.0" in str(one.message) for one in heard], lines

    assert on_ranks(2, job) == [(1, [1], [True], ["saved", "saved", "loaded"]), (1, [1], [True], [])]


def test_the_other_ranks_wait_past_their_timeout_for_whatever_rank_0_does_alone(tmp_path):
    local, mirror, timeout = tmp_path / "local", tmp_path / "mirror", 1.0

    def job(rank):
        @contextlib.contextmanager
        def slow(call, ending):
            """On rank 0, the first `os.<call>` of a path with this ending outlasts the timeout."""
            real, delays = getattr(os, call), [1.2 * timeout] if rank == 0 else []

            def delayed(path, *args, **options):
                if delays and str(path).endswith(ending):
                    time.sleep(delays.pop())
                return real(path, *args, **options)

            dist.barrier()
            with mock.patch.object(os, call, delayed):
                yield
            assert not delays

        def manager(**options):
            return zckpt.CheckpointManager(local, 1, mirror=mirror, background=False, **options)

        skip_fsync(pytest.MonkeyPatch())
        warnings.simplefilter("ignore")
        with manager() as run:  # which also connects the ranks
            run.save(1, state_of(rank, 2, 1))
        run = manager(timeout=timeout)
        with slow("open", "local/step_00000002/arrays/w/c.0.0"):  # rotation waits for the copy to the mirror
            run.save(2, state_of(rank, 2, 2))
            run.save(3, state_of(rank, 2, 3))
        with slow("open", "local/step_00000004/arrays/w/c.0.0"):  # and so does `wait`
            run.save(4, state_of(rank, 2, 4))
            run.wait()
        for step in (5, 6):
            zckpt.save(local / f"step_{step:08d}", state_of(rank, 2, step))
        with slow("rename", "local/step_00000006"):
            run.rollback(5)
        with slow("open", "local/step_00000005/arrays/w/c.0.0"):  # verified, before step 4 goes
            run.save(6, state_of(rank, 2, 6))
        run.wait()
        if rank == 0:
            (local / "step_00000006/arrays/w/c.1.0").unlink()
        with slow("scandir", "mirror"), slow("rename", "local/step_00000006"):  # the listing, and setting aside
            return run.restore(state_of(rank, 2, 0)), run.report.path

    assert on_ranks(2, job) == [(6, str(mirror / "step_00000006"))] * 2


def test_ranks_may_save_from_a_state_dict_but_not_once_the_outer_save_is_under_way(tmp_path):
    def job(rank):
        def save_inner(name):
            return zckpt.async_save(tmp_path / name, state_of(rank, 2, 2)).result().step

        class Table:
            load_state_dict = None

            def state_dict(self):
                return {"step": save_inner("inner")}

        refusals = []
        logging.getLogger("zckpt").setLevel(logging.DEBUG)
        logging.getLogger("zckpt").addHandler(handler := logging.Handler())
        handler.emit = lambda record: refusals.append(str(error_of(lambda: save_inner("late"))))
        zckpt.async_save(tmp_path / "outer", state_of(rank, 2, 1) | {"table": Table()}).result()
        assert refusals
        assert all("inside another" in text for text in refusals)

    on_ranks(2, job)
    assert sorted(os.listdir(tmp_path)) == ["inner", "outer"]
    assert_holds(tmp_path / "outer", 1)
    assert_holds(tmp_path / "inner", 2)


def test_memory_threads_and_descriptors_stay_flat_over_200_saves(tmp_path):
    def job(rank):
        skip_fsync(pytest.MonkeyPatch())
        state, process, figures = state_of(rank, 2, 1, slivers=True), psutil.Process(), []
        with zckpt.CheckpointManager(tmp_path, 2, keep_best="loss", every_seconds=1e-9) as run:
            for step in range(220):
                run.save(step, state, metadata={"loss": -step})
                if step % 100 == 19:
                    run.wait()
                    for thread in threading.enumerate():
                        if thread.name.startswith("zckpt"):
                            thread.join()
                    gc.collect()
                    counts = process.num_threads(), process.num_fds(), sys.getallocatedblocks()
                    figures.append((process.memory_info().rss, *counts))
        return figures

    for first, _, last in on_ranks(2, job, timeout=280):
        memory, threads, descriptors, objects = np.subtract(last, first)
        assert memory < 16 << 20  # a rank's state is 0.25 MB, so 200 leaked copies would be 50 MB
        assert threads <= 1  # one that has been joined may take a moment to go
        assert descriptors == 0
        assert objects < 1000
    assert len(os.listdir(tmp_path)) == 2


def test_a_short_soak_finds_no_loss_mix_or_hang(tmp_path):
    report = python("benchmarks/soak.py", "--kills", 12, "--seed", 1, "--directory", tmp_path)
    assert re.search(r"12 kills over [1-9]\d* steps .*: no loss, mix or hang", report)


def test_the_soak_notices_a_lost_or_mixed_checkpoint(tmp_path):
    soak = script("benchmarks/soak.py")
    trainer, progress = soak.Trainer(0, 1), soak.Progress(soak.multiprocessing)
    zckpt.save(tmp_path / "run/step_00000001", trainer.state, step=trainer.train())
    assert soak.inspect(tmp_path, progress, soak.Reference()) == (1, [])
    progress.in_run.value = 2
    with pytest.raises(soak.SoakError, match="step 2 was lost"):
        soak.inspect(tmp_path, progress, soak.Reference())
    stale, step = trainer.table[0].clone(), trainer.train()
    trainer.table[0] = stale
    zckpt.save(tmp_path / "run/step_00000002", trainer.state, step=step)
    with pytest.raises(soak.SoakError, match="does not hold the values"):
        soak.inspect(tmp_path, progress, soak.Reference())


def test_the_elastic_example_is_killed_comes_back_and_continues_on_more_ranks(tmp_path):
    example = ["examples/elastic.py", tmp_path / "run"]
    output = python("-c", TORCHRUN, 2, "--max-restarts=1", *example, "--steps=20", "--kill-at=13")
    output += python(*with_forked_ranks(TORCHRUN), 3, *example, "--steps=28")
    assert re.findall(r"after step (\d+) on (\d) ranks", output) == [("0", "2"), ("10", "2"), ("20", "3")]
    assert zckpt.CheckpointManager(tmp_path / "run").steps() == [20, 25, 28]

    def undisturbed(rank):
        elastic = script(example[0])
        elastic.join_the_job = lambda _: None
        os.environ["TORCHELASTIC_RESTART_COUNT"], sys.argv[1:] = "0", [str(tmp_path / "alone"), "--steps=28"]
        elastic.main()

    on_ranks(1, undisturbed)
    found, expected = (zckpt.open(tmp_path / name / "step_00000028") for name in ("run", "alone"))
    for name in expected:
        np.testing.assert_allclose(found[name][...], expected[name][...], atol=1e-4)
