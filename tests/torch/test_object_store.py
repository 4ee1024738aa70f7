"""Real ranks and real kills, on a file system and on MinIO."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import zckpt
from tests.support import places
from tests.support.places import ENCODINGS, Place, on_both, sweep_later
from tests.support.ranks import Died, Raised, alone, on_ranks, outcomes

place = places.place


def tensors():
    return {"rows": torch.arange(2100.0).reshape(70, 30), "columns": torch.arange(50).reshape(5, 10).bfloat16()}


def sharded(values):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: distribute_tensor(value, mesh, [Shard(axis)], src_data_rank=None)
        for axis, (name, value) in enumerate(values.items())
    }


@on_both
def test_four_ranks_save_and_three_load_directly_or_after_an_offline_reshard(place):
    def save(rank):
        for name, encoding in ENCODINGS.items():
            saved = sharded(tensors()) | {"own": zckpt.PerRank(rank)}
            zckpt.async_save((place / name).url, saved, **encoding, **place.options).result()

    def load(rank):
        for name in ENCODINGS:
            with pytest.raises(zckpt.WorldSizeMismatchError):
                zckpt.load((place / name).url, sharded(tensors()), **place.options)
            for suffix in ("", "-False", "-True"):
                loaded = sharded({key: torch.zeros_like(value) for key, value in tensors().items()})
                zckpt.load((place / name).url + suffix, loaded, reshard=not suffix, **place.options)
                assert all(torch.equal(loaded[key].full_tensor(), value) for key, value in tensors().items())

    def load_own(rank):
        zckpt.load((place / "back").url, loaded := {"own": zckpt.PerRank(None)}, **place.options)
        return loaded["own"].value

    on_ranks(4, save)
    for name in ENCODINGS:
        for rechunk in (False, True):
            url = (place / name).url
            zckpt.reshard(url, f"{url}-{rechunk}", world_size=3, rechunk=rechunk, **place.options)
    on_ranks(3, load)
    zckpt.reshard((place / "packed-True").url, (place / "back").url, world_size=4, **place.options)
    assert on_ranks(4, load_own) == [0, 1, 2, 3]


@on_both
def test_of_two_jobs_that_race_one_wins_whole_and_the_other_raises(place):
    def race(rank):
        own_group, _ = dist.new_subgroups(1)
        won = []
        for number in range(4):
            dist.barrier()
            try:
                won.append(bool((place / str(number)).save(rank + 1, group=own_group)))
            except zckpt.CheckpointExistsError:
                won.append(False)
        return won

    for number, won in enumerate(zip(*on_ranks(2, race), strict=True)):
        assert sorted(won) == [False, True]
        assert (place / str(number)).seed() == won.index(True) + 1
    assert len(place.chunks()) == 4 * 2


@on_both
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_killed_writer_leaves_the_old_state_and_its_files_are_cleaned_up_later(place, overwrite):
    target = place / "step_00000001"
    if overwrite:
        target.save(1)

    def die_before_the_commit():
        zckpt.engine.save.commit.Draft.encode = lambda *_: os.kill(os.getpid(), signal.SIGKILL) or time.sleep(60)
        target.save(2, overwrite=overwrite)

    assert alone(die_before_the_commit) == Died(-signal.SIGKILL)
    assert len(place.chunks()) == 2 + 2 * overwrite
    assert zckpt.CheckpointManager(place.url, **place.options).steps() == [1] * overwrite
    sweep_later(place)
    assert len(place.chunks()) == 2 * overwrite
    assert not overwrite or target.seed() == 1
    target.save(3, overwrite=overwrite)
    assert target.seed() == 3


def test_one_ranks_failed_put_is_raised_on_all_and_nothing_stays(place, proxy):
    proxy.inject("500", "PUT", "index/00001", times=99)
    through = Place(place.url, proxy.address)
    for outcome in outcomes(2, lambda _: through.save(1)):
        assert isinstance(outcome, Raised)
        assert "InternalError" in outcome.message
    assert (place.chunks(), place.storage.holds_checkpoint()) == ([], False)


def test_ranks_restore_from_the_mirror(place, tmp_path):
    def train(rank, disk):
        with zckpt.CheckpointManager(tmp_path / disk, mirror=place.url, **place.options) as run:
            own = {"own": zckpt.PerRank(rank * 10 if disk == "first" else None)}
            run.save((run.restore(own) or 0) + 1, own)
        return run.steps(), own["own"].value

    on_ranks(2, train, "first")
    assert on_ranks(2, train, "second") == [([1, 2], 0), ([1, 2], 10)]
