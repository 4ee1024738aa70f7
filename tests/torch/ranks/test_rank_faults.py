"""One rank of a real group fails, stalls, disagrees or dies."""

import os
import re
import signal
import threading
import time

import numpy as np
import pytest
import torch.distributed as dist

import zckpt
from tests.support.disk import SYNCS, WRITES, Disk, skip_fsync
from tests.support.ranks import Died, on_ranks, outcomes
from zckpt.engine.ranks.team import Team
from zckpt.storage.local import storage as local
from zckpt.torch.ranks import gloo
from zckpt.torch.runtime import TorchRuntime

# Long enough for a loaded machine to do a healthy phase in, and waited for in full where a rank stalls.
TIMEOUT = 3
ROWS = 1000


def whole(version):
    return np.arange(ROWS * 64.0).reshape(ROWS, 64) + version


def state_of(rank, size, version, *, slivers=False):
    cuts = [0, *(ROWS * at // size + 37 * slivers * (-1) ** at for at in range(1, size)), ROWS]
    rows = whole(version)[cuts[rank] : cuts[rank + 1]].copy()
    return {"w": zckpt.Shard(rows, shape=(ROWS, 64), offset=(cuts[rank], 0)), "version": version}


def assert_holds(path, version):
    assert zckpt.verify(path).ok
    np.testing.assert_array_equal(zckpt.open(path)["w"][...], whole(version))


def error_of(call, *args, **options):
    with pytest.raises(zckpt.CheckpointError) as caught:
        call(*args, **options)
    return caught.value


def blamed(error):
    return re.search(r"Gave up on (.*?), which", getattr(error, "message", str(error)))[1]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for(flag):
    while not flag.exists():
        time.sleep(0.01)


class Trap(Disk):
    """Runs `spring` in place of the calls with these names on files of the attempt."""

    def __init__(self, root, names, spring):
        super().__init__(root)
        self._names, self._spring = names, spring

    def handle(self, call, perform):
        is_aimed_at = call.name in self._names and "/data/" in call.path and "trash" not in call.path
        return self._spring(perform) if is_aimed_at else perform()


def no_space(perform):
    raise OSError(28, "No space left on device")


def fails_afterwards(perform):
    perform()
    raise OSError(5, "Input/output error")


@pytest.mark.parametrize("slivers", [False, True])
def test_a_storage_error_on_one_rank_is_raised_on_all_and_the_group_goes_on(tmp_path, slivers):
    path, traps = tmp_path / "ckpt", [(WRITES, no_space), (SYNCS, fails_afterwards), (["close"], fails_afterwards)]

    def job(rank):
        assert bool(zckpt.save(path, state_of(rank, 4, 1, slivers=slivers)).bytes_exchanged) == slivers
        for culprit in (0, 3):
            for names, spring in traps:
                with Trap(tmp_path, names if rank == culprit else (), spring).watching():
                    error = error_of(zckpt.save, path, state_of(rank, 4, 2, slivers=slivers), overwrite=True)
                assert re.match(rf"On rank {culprit}: .*(No space left|Input/output)", str(error))
                if rank == 0:
                    assert os.listdir(tmp_path) == ["ckpt"]
                    assert_holds(path, 1)
        zckpt.save(path, state_of(rank, 4, 3, slivers=slivers), overwrite=True)

    on_ranks(4, job)
    assert_holds(path, 3)


def test_a_rank_that_raises_or_disagrees_is_named_on_all(tmp_path):
    class Broken:
        def state_dict(self):
            raise ZeroDivisionError("no state today")

        load_state_dict = state_dict

    def job(rank):
        state, odd = state_of(rank, 3, 1), rank == 2
        for save in (zckpt.save, zckpt.async_save):
            yield error_of(save, tmp_path / "a", state | ({"x": Broken()} if odd else {})), "no state today"
            yield error_of(save, tmp_path / ("b" if odd else "a"), state), "the path"
            yield error_of(save, tmp_path / "a", state, step=int(odd)), "the step"
            yield error_of(save, tmp_path / "a", state, step=-odd), "step is -1"
            yield error_of(save, tmp_path / "a", state, overwrite=odd), "overwrite"
            yield error_of(zckpt.load if odd else save, tmp_path / "a", state), "same order"
        run = zckpt.CheckpointManager(tmp_path / "run", every_seconds=1e-9)
        yield error_of(run.save, 1 + odd, state), "the step"
        yield error_of(zckpt.CheckpointManager(tmp_path / str(odd)).restore, state), "the directory"
        assert os.listdir(tmp_path) == []
        dist.barrier()
        zckpt.save(tmp_path / "a", state)

    for errors in on_ranks(3, lambda rank: list(job(rank))):
        for error, cause in errors:
            assert "rank 2" in str(error)
            assert cause in str(error)
    assert_holds(tmp_path / "a", 1)


@pytest.mark.parametrize(("absent", "is_first_call"), [(1, True), (0, True), (1, False)])
def test_a_rank_that_never_calls_is_named_and_the_group_recovers(tmp_path, absent, is_first_call):
    def job(rank):
        skip_fsync(pytest.MonkeyPatch())
        if not is_first_call:
            zckpt.save(tmp_path / "before", state_of(rank, 4, 1))
        dist.barrier()
        error = None if rank == absent else error_of(zckpt.save, tmp_path / "a", state_of(rank, 4, 2), timeout=TIMEOUT)
        dist.barrier()
        zckpt.save(tmp_path / "a", state_of(rank, 4, 3))
        return error

    assert [blamed(error) for error in on_ranks(4, job) if error] == [f"rank {absent}"] * 3
    assert_holds(tmp_path / "a", 3)


@pytest.mark.parametrize(("culprit", "call"), [(1, "fsync"), (0, "commit")])
def test_a_rank_that_stalls_is_named_by_all_and_the_group_recovers(tmp_path, culprit, call):
    path, flag = tmp_path / "run" / "ckpt", tmp_path / "given up"

    class Stall(Disk):
        def handle(self, one, perform):
            if one.name in SYNCS and "/data/" in one.path and (call == "fsync" or "manifest" in one.path):
                wait_for(flag)
            return perform()

    def job(rank):
        skip_fsync(pytest.MonkeyPatch())  # a busy disk must not be what stalls
        zckpt.save(path, state_of(rank, 4, 1))
        with (Stall if rank == culprit else Disk)(tmp_path).watching():
            error = error_of(zckpt.save, path, state_of(rank, 4, 2), overwrite=True, timeout=TIMEOUT)
        flag.touch()
        dist.barrier()
        if rank == 0:  # a rank 0 that wakes up in its commit has every rank's vote, and finishes
            assert_holds(path, 1 if call == "fsync" else 2)
        zckpt.save(path, state_of(rank, 4, 3), overwrite=True)
        return error

    assert [blamed(error) for error in on_ranks(4, job)] == [f"rank {culprit}"] * 4
    assert_holds(path, 3)
    assert os.listdir(path.parent) == ["ckpt"]


def test_rank_0_may_work_past_the_timeout_but_is_named_if_it_is_stopped():
    def job(rank):
        leader = Team(TorchRuntime().communicator(None, None)).lead("connect", os.getpid, decision=int)
        team = Team(TorchRuntime().communicator(None, 2))
        assert team.lead("work", lambda: time.sleep(2.5) or "done", decision=str) == "done"
        error = error_of(team.lead, "stop", lambda: os.kill(leader, signal.SIGSTOP))
        os.kill(leader, signal.SIGCONT)
        return error

    assert [blamed(error) for error in on_ranks(4, job)] == ["rank 0"] * 4


@pytest.mark.parametrize(("culprit", "moment"), [(1, "write"), (0, "write"), (1, "slivers")])
def test_a_rank_that_dies_is_named_without_waiting_for_the_timeout(tmp_path, culprit, moment):
    path = tmp_path / "ckpt"

    def job(rank):
        zckpt.save(path, state_of(rank, 4, 1, slivers=True))
        if rank == culprit and moment == "slivers":
            gloo.GlooCommunicator.send = gloo.GlooCommunicator.receive = die
        with Trap(tmp_path, SYNCS if rank == culprit else (), die).watching():
            return error_of(zckpt.save, path, state_of(rank, 4, 2, slivers=True), overwrite=True, timeout=3600)

    found = outcomes(4, job)
    assert found.pop(culprit) == Died(-signal.SIGKILL)
    assert [blamed(error) for error in found] == [f"rank {culprit}"] * 3
    assert_holds(path, 1)
    zckpt.save(path, state_of(0, 1, 3), overwrite=True)
    assert os.listdir(tmp_path) == ["ckpt"]


def test_the_save_after_a_background_save_that_lost_a_rank_does_not_wait_for_the_timeout(tmp_path):
    def job(rank):
        gloo._REVIVAL_SECONDS = 0.1
        with Trap(tmp_path, SYNCS if rank == 1 else (), die).watching():
            zckpt.async_save(tmp_path / "1", state_of(rank, 3, 1), timeout=3600)
            return error_of(zckpt.save, tmp_path / "2", state_of(rank, 3, 2), timeout=3600)

    first, _, third = outcomes(3, job)
    assert all("rank 1, which died or was cut off during 'write'" in str(error) for error in (first, third))


def test_nobody_removes_the_checkpoint_when_rank_0_dies_just_after_the_commit(tmp_path):
    path = tmp_path / "ckpt"

    class DieOnceCommitted(Disk):
        def handle(self, call, perform):
            return die() if path.exists() else perform()

    def job(rank):
        with (Disk if rank else DieOnceCommitted)(tmp_path).watching():
            return error_of(zckpt.save, path, state_of(rank, 3, 1))

    dead, *others = outcomes(3, job)
    assert (dead, [blamed(error) for error in others]) == (Died(-signal.SIGKILL), ["rank 0"] * 2)
    assert_holds(path, 1)
    error_of(zckpt.save, path, state_of(0, 1, 2))
    assert_holds(path, 1)
    assert os.listdir(tmp_path) == ["ckpt"]


@pytest.mark.parametrize("culprit", [0, 2])
def test_an_interrupt_on_one_rank_stops_all_and_the_group_recovers(tmp_path, culprit):
    def interrupt(perform):
        raise KeyboardInterrupt

    def job(rank):
        state = state_of(rank, 3, 1, slivers=True)
        with (
            Trap(tmp_path, WRITES if rank == culprit else (), interrupt).watching(),
            pytest.raises(KeyboardInterrupt if rank == culprit else zckpt.CheckpointError) as caught,
        ):
            zckpt.save(tmp_path / "ckpt", state, timeout=3600)
        assert rank == culprit or f"interrupted on rank {culprit}" in str(caught.value)
        dist.barrier()
        assert os.listdir(tmp_path) == []
        zckpt.save(tmp_path / "ckpt", state)

    on_ranks(3, job)
    assert_holds(tmp_path / "ckpt", 1)


def test_disks_that_are_not_shared_are_refused_before_writing(tmp_path):
    mount, elsewhere = str(tmp_path / "mount"), str(tmp_path / "elsewhere")
    os.mkdir(mount), os.mkdir(elsewhere)

    def job(rank):
        def mounted(real):
            return lambda path, *args, **options: real(str(path).replace(mount, elsewhere), *args, **options)

        written = []
        with pytest.MonkeyPatch.context() as patch, Trap(tmp_path, WRITES, written.append).watching():
            patch.setattr(local, "_VISIBILITY_SECONDS", 0.2)
            for name in ("stat", "lstat", "listdir", "open", "mkdir") if rank == 1 else ():
                patch.setattr(os, name, mounted(getattr(os, name)))
            return str(error_of(zckpt.save, f"{mount}/ckpt", state_of(rank, 2, 1))), written

    for message, written in on_ranks(2, job):
        assert re.match("On rank 1: .* is not shared", message)
        assert written == []
    assert os.listdir(mount) == os.listdir(elsewhere) == []


def test_two_groups_save_side_by_side_and_only_one_wins_a_path(tmp_path):
    def job(rank):
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        state = state_of(rank // 2, 2, rank % 2)
        zckpt.async_save(tmp_path / "own" / str(rank % 2), state, group=group).result()
        both_are_writing = threading.Event()

        def meet(perform):
            if not both_are_writing.is_set():
                dist.barrier()
                both_are_writing.set()
            return perform()

        try:
            with Trap(tmp_path, SYNCS, meet).watching():
                zckpt.save(tmp_path / "shared" / "ckpt", state, group=group)
        except zckpt.CheckpointExistsError as error:
            return "Another job" in str(error)

    lost = on_ranks(4, job)
    assert lost in ([True, None] * 2, [None, True] * 2)
    assert_holds(tmp_path / "shared" / "ckpt", lost.index(None))
    assert os.listdir(tmp_path / "shared") == ["ckpt"]
    for version in (0, 1):
        assert_holds(tmp_path / "own" / str(version), version)


def test_keys_that_an_earlier_life_of_the_job_left_in_the_store_do_no_harm(tmp_path):
    def job(rank, size, version):
        # As under torchrun, the store outlives the ranks. The fake backend itself has no keys to go stale.
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group("fake", store=store, rank=rank, world_size=size)
        time.sleep(0.2 * ((rank + version) % size))  # so that each side gets to read the other's stale keys
        zckpt.save(tmp_path / "ckpt", state_of(rank, size, version), overwrite=True, timeout=30)

    for version, size in enumerate([2, 2, 3]):
        on_ranks(size, job, size, version, backend=None)
        assert_holds(tmp_path / "ckpt", version)
        assert b"zckpt/main" in (tmp_path / "store").read_bytes()
