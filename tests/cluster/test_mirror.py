"""The background copy in which every rank sends its own files: to a mirror, and from the nodes to the directory."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import zckpt
from tests.cli.test_gather import files
from tests.support import places
from tests.support.disk import skip_fsync
from tests.support.minio import Endpoint
from tests.support.places import Place, on_both
from tests.support.ranks import Died, on_ranks, outcomes
from zckpt.cli.process import run as run_command
from zckpt.engine.run.steps.directory import Run
from zckpt.engine.tools.joint_copy import reach
from zckpt.engine.tools.transfer import Transfer
from zckpt.storage import locate
from zckpt.storage.local import storage as local_storage

place = places.place


def whole(seed):
    return np.random.default_rng(seed).random((6, 10_000))


def state(seed):
    rows = 6 // dist.get_world_size()
    first = rows * dist.get_rank()
    return {
        name: zckpt.Shard(value[first : first + rows].copy(), shape=value.shape, offset=(first, 0))
        for name, value in {"w": whole(seed), "frozen": whole(99)}.items()
    }


def assert_holds(directory, *steps):
    assert zckpt.CheckpointManager(directory.url, **directory.options).steps() == list(steps)
    for step in steps:
        url = (directory / f"step_{step:08d}").url
        assert zckpt.verify(url, **directory.options).problems == []
        checkpoint = zckpt.open(url, **directory.options)
        np.testing.assert_array_equal(checkpoint["w"][...], whole(step))
        np.testing.assert_array_equal(checkpoint["frozen"][...], whole(99))


@contextlib.contextmanager
def sending(before=lambda file: None):
    """Lists the chunk files that this rank reads and sends in a copy."""
    real, sent = Transfer.write_verified, []

    def watched(self, file, *args):
        before(file)
        real(self, file, *args)
        sent.append(file.removeprefix("arrays/"))

    skip_fsync(pytest.MonkeyPatch())
    with mock.patch.object(Transfer, "write_verified", watched):
        yield sent


def files_of(*writers):
    return sorted(f"{name}/c.{writer}.0" for name in ("frozen", "w") for writer in writers)


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@on_both
def test_each_rank_mirrors_its_own_files_and_then_only_those_that_changed(place, tmp_path):
    def job(rank):
        options = {"mirror": place.url, "incremental": True, **place.options}
        with sending() as sent, zckpt.CheckpointManager(tmp_path, 2, **options) as run:
            for step in (1, 2, 3):
                run.save(step, state(step))
        return sorted(sent)

    assert on_ranks(3, job) == [[*files_of(rank), f"w/c.{rank}.0", f"w/c.{rank}.0"] for rank in range(3)]
    assert_holds(place, 2, 3)


def test_rank_0_makes_up_for_ranks_that_cannot_reach_the_store_or_may_not_write(place, proxy, tmp_path):
    proxy.inject("403", "PUT", times=99)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        servers = [place.server, proxy.address, Endpoint(silent.getsockname()[1])]

        def job(rank):
            reach._ANSWER_SECONDS = 1 if rank == 2 else 60
            options = {"mirror": place.url, "storage_options": servers[rank].options}
            with sending() as sent, zckpt.CheckpointManager(tmp_path, **options) as run:
                for step in (1, 2):
                    run.save(step, state(step))
            return sorted(sent)

        assert on_ranks(3, job) == [sorted(2 * files_of(0, 1, 2)), [], []]
    assert_holds(place, 1, 2)
    assert proxy.seen("PUT", "step_00000001")
    assert not [request for request in proxy.requests if "step_00000002" in request.path]


def test_a_mirror_on_rank_0s_own_disk_is_whole_even_if_another_disk_has_the_same_attempt(tmp_path):
    def save(rank, step, interrupt):
        def fail(file):
            if interrupt:
                raise OSError("interrupted")

        local_storage._VISIBILITY_SECONDS = 0.1
        with sending(fail), zckpt.CheckpointManager(tmp_path / "run", mirror=tmp_path / "disk0") as run:
            # As if the same path led to another disk on each rank's node.
            run._places._mirror.run.at = Run(locate(tmp_path / f"disk{rank}")).at
            run.restore(state(0))
            run.save(step, state(step))

    def job(rank):
        with pytest.raises(zckpt.CheckpointError, match=r"Step 1 was saved, but not mirrored.*interrupted"):
            save(rank, 1, interrupt=True)
        if rank == 0:
            shutil.copytree(tmp_path / "disk0", tmp_path / "disk1")
        dist.barrier()
        with mock.patch.object(logging.getLogger("zckpt"), "warning") as warning:
            save(rank, 2, interrupt=False)
        return "are not all in" in str(warning.call_args_list)

    assert on_ranks(2, job) == [True, False]
    assert_holds(Place(str(tmp_path / "disk0")), 1, 2)


def test_one_ranks_slow_link_outlasts_the_timeout_and_holds_up_only_rotation(tmp_path):
    def job(rank):
        may_send = threading.Event()
        with sending(lambda _: rank == 0 or may_send.wait(60)) as sent:
            options = {"mirror": tmp_path / "mirror", "background": False}
            with zckpt.CheckpointManager(tmp_path / "run", 2, timeout=2, **options) as run:
                zckpt.save(tmp_path / "connect", {})
                run.save(1, state(1))
                run.save(2, state(2))
                assert not list((tmp_path / "mirror").glob("step_*"))
                threading.Timer(2.5, may_send.set).start()
                run.save(3, state(3))
                assert (tmp_path / "mirror/step_00000001").exists()
        return sorted(sent)

    assert on_ranks(2, job) == [sorted(3 * files_of(rank)) for rank in range(2)]
    assert_holds(Place(str(tmp_path / "mirror")), 2, 3)


@on_both
def test_rank_0_finishes_the_copy_of_a_rank_that_dies(place, tmp_path):
    def job(rank):
        def die(file):
            if rank == 1:
                wait_until((tmp_path / "saved").exists)
                os.kill(os.getpid(), signal.SIGKILL)

        with sending(die):
            zckpt.CheckpointManager(tmp_path / "run", mirror=place.url, background=False, **place.options).save(
                1, state(1)
            )
            dist.barrier()
            (tmp_path / "saved").touch()
            wait_until(lambda: "zckpt-background" not in [thread.name for thread in threading.enumerate()])

    assert outcomes(3, job) == [None, Died(-signal.SIGKILL), None]
    assert_holds(place, 1)


@on_both
def test_a_killed_copy_is_taken_up_by_another_number_of_ranks(place, tmp_path):
    def manager():
        return zckpt.CheckpointManager(tmp_path, mirror=place.url, **place.options)

    def killed(rank):
        def stop_at_w(file):
            if "/w/" in file:
                (tmp_path / f"at-w-{rank}").touch()
                wait_until(lambda: len(list(tmp_path.glob("at-w-*"))) == 3)
                os.kill(os.getpid(), signal.SIGKILL)

        def in_order(source, writer):
            return dict(sorted(real(source, writer).items()))

        os.environ["ZCKPT_THREADS"] = "1"
        module = zckpt.engine.tools.joint_copy.sending
        real, module.files_of_writer = module.files_of_writer, in_order
        with sending(stop_at_w), manager() as run:
            run.save(1, state(1))

    def resumed(rank):
        with sending() as sent, manager() as run:
            assert run.restore(state(0), reshard=True) == 1
        return sorted(sent)

    assert outcomes(3, killed) == [Died(-signal.SIGKILL)] * 3
    assert_holds(place)
    assert on_ranks(2, resumed) == [["w/c.0.0", "w/c.2.0"], ["w/c.1.0"]]
    assert_holds(place, 1)


def test_damage_is_never_mirrored_and_the_error_is_raised_once_on_all_ranks(tmp_path):
    def job(rank):
        def damage(file):
            path = tmp_path / "run/step_00000001" / file
            if rank == 1 and path.stat().st_mtime > 1:
                path.write_bytes(bytes(path.stat().st_size))
                os.utime(path, (1, 1))

        with zckpt.CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror") as run:
            with sending(damage), pytest.raises(zckpt.CheckpointError, match=r"Step 1 .* not mirrored.*is damaged"):  # noqa: PT012
                run.save(1, state(1))
                run.wait()
            run.save(2, state(2))

    on_ranks(2, job)
    assert os.listdir(tmp_path / "mirror") == ["step_00000002"]
    assert_holds(Place(str(tmp_path / "mirror")), 2)


@pytest.mark.parametrize(("lost", "how"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)], ids=["0 dies", "1 is stopped"])
def test_no_rank_waits_for_ever_for_another_in_a_copy(tmp_path, lost, how):
    def job(rank):
        first = threading.Lock()  # A second sending thread must not stop the rank again once it is continued.

        def go(file):
            if rank == lost:
                wait_until((tmp_path / "saved").exists)
                if first.acquire(blocking=False):
                    os.kill(os.getpid(), how)

        def copy_has_ended():
            return "zckpt-background" not in [thread.name for thread in threading.enumerate()]

        dist.all_gather_object(pids := [None] * 2, os.getpid())
        with sending(go):
            run = zckpt.CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror", background=False, timeout=3)
            run.save(1, state(1))
            if rank != lost:
                (tmp_path / "saved").touch()
            wait_until(copy_has_ended)
        if how == signal.SIGSTOP and rank != lost:
            os.kill(pids[lost], signal.SIGCONT)

    found = outcomes(2, job)
    assert found[1 - lost] is None
    assert_holds(Place(str(tmp_path / "mirror")), *[1] * lost)


def test_two_managers_mirror_at_once(tmp_path):
    def job(rank):
        runs = [zckpt.CheckpointManager(tmp_path / name, 2, mirror=tmp_path / f"{name}-mirror") for name in "ab"]
        with sending(lambda _: time.sleep(0.1 * rank)) as sent, runs[0], runs[1]:
            for step in range(1, 9):
                runs[step % 2].save(step, state(step))
        return len(sent)

    assert sum(on_ranks(2, job)) == 32
    assert_holds(Place(str(tmp_path / "a-mirror")), 6, 8)
    assert_holds(Place(str(tmp_path / "b-mirror")), 5, 7)


@pytest.mark.parametrize("members", [None, [1, 2]], ids=["one group", "two groups"])
def test_a_mirror_that_hangs_holds_up_no_other_manager(tmp_path, members):
    def job(rank):
        group = members and dist.new_group(members)
        first_group = members and dist.new_group([0, 1])
        answers = threading.Event()
        with sending(lambda file: "stuck" not in file or answers.wait(100)):
            if rank < 2 or not members:
                stuck = zckpt.CheckpointManager(tmp_path / "a", mirror=tmp_path / "a-mirror", group=first_group)
                stuck.save(1, {"stuck": whole(1)})
            if rank > 0 or not members:
                with zckpt.CheckpointManager(tmp_path / "b", 1, mirror=tmp_path / "b-mirror", group=group) as run:
                    for step in (1, 2):
                        run.save(step, {"w": whole(step), "frozen": whole(99)})
                assert not (tmp_path / "a-mirror/step_00000001").exists()
            dist.barrier()
            answers.set()
            if rank < 2 or not members:
                stuck.close()

    on_ranks(3, job)
    assert_holds(Place(str(tmp_path / "b-mirror")), 2)
    np.testing.assert_array_equal(zckpt.open(tmp_path / "a-mirror/step_00000001")["stuck"][...], whole(1))


def test_a_program_that_ends_its_group_and_exits_without_closing_is_still_mirrored(tmp_path):
    program = """
import sys, torch.distributed as dist, zckpt
from tests.cluster.test_mirror import state
folder, rank = sys.argv[1:]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(rank), world_size=2)
run = zckpt.CheckpointManager(f"{folder}/run", mirror=f"{folder}/mirror")
for step in (1, 2):
    run.save(step, state(step))
dist.destroy_process_group()
"""
    command = [sys.executable, "-c", program, str(tmp_path)]
    with subprocess.Popen([*command, "0"]) as first, subprocess.Popen([*command, "1"]) as second:
        try:
            assert [first.wait(200), second.wait(200)] == [0, 0]
        finally:
            first.kill()
            second.kill()
    assert_holds(Place(str(tmp_path / "mirror")), 1, 2)


def test_a_rank_that_fails_exits_without_waiting_for_the_mirror_and_rank_0_goes_on(tmp_path):
    program = """
import sys, pathlib, torch.distributed as dist, zckpt
from tests.cluster.test_mirror import sending, state, wait_until
folder, rank = pathlib.Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
slow = sending(lambda _: rank or wait_until((folder / "has left").exists))
slow.__enter__()
run = zckpt.CheckpointManager(folder / "run", mirror=folder / "mirror", background=False)
for step in (1, 2):
    run.save(step, state(step))
sys.exit(3 * rank)
"""
    command = [sys.executable, "-c", program, str(tmp_path)]
    with subprocess.Popen([*command, "0"]) as first, subprocess.Popen([*command, "1"]) as second:
        try:
            assert second.wait(200) == 3
            assert not list((tmp_path / "mirror").glob("step_*"))
            (tmp_path / "has left").touch()
            assert first.wait(200) == 0
        finally:
            first.kill()
            second.kill()
    assert_holds(Place(str(tmp_path / "mirror")), 1, 2)


def on_nodes(tmp_path, rank, directory, **options):
    """A manager on a node of its own."""
    warnings.simplefilter("ignore")
    return zckpt.CheckpointManager(directory.url, local=tmp_path / f"node{rank}", **directory.options, **options)


@on_both
def test_each_node_sends_its_own_files_and_a_partner_those_that_are_damaged(place, tmp_path):
    def job(rank):
        def damage(file):
            if rank == 1 and file == "arrays/w/c.1.0":
                path = tmp_path / "node1/step_00000001" / file
                path.write_bytes(bytes(path.stat().st_size))

        with sending(damage) as sent, on_nodes(tmp_path, rank, place) as run:
            run.save(1, state(1))
        return sorted(sent)

    sent = on_ranks(3, job)
    assert sent[1] == ["frozen/c.1.0"]
    assert sorted(sent[0] + sent[1] + sent[2]) == files_of(0, 1, 2)
    assert_holds(place, 1)


def test_the_directory_catches_up_from_the_nodes_that_are_left_though_rank_0s_is_new(tmp_path):
    directory = Place(str(tmp_path / "shared"))

    def save(rank):
        def fail(file):
            raise OSError("outage")

        with sending(fail), contextlib.suppress(zckpt.CheckpointError), on_nodes(tmp_path, rank, directory) as run:
            run.save(1, state(1))

    def restore(rank):
        with sending(), on_nodes(tmp_path, rank, directory) as run:
            return run.restore(state(0))

    on_ranks(3, save)
    assert_holds(directory)
    shutil.rmtree(tmp_path / "node0")
    assert on_ranks(3, restore) == [1, 1, 1]
    assert_holds(directory, 1)


@pytest.mark.parametrize("encoding", [{}, {"packed": True, "compression": "zstd"}], ids=["plain", "packed"])
def test_gather_makes_of_a_real_jobs_nodes_what_the_job_sent_to_its_directory(tmp_path, encoding):
    def job(rank):
        with sending(), on_nodes(tmp_path, rank, Place(str(tmp_path / "shared")), incremental=True, **encoding) as run:
            for step in (1, 2):
                run.save(step, state(step) | {"own": zckpt.PerRank(rank)})

    on_ranks(3, job)
    assert run_command(["gather", *(str(tmp_path / name) for name in ("node1", "node2", "out/step_00000002"))]) == 0
    assert_holds(Place(str(tmp_path / "out")), 2)
    assert files(tmp_path / "out/step_00000002") == files(tmp_path / "shared/step_00000002")
