"""A manager's copies of its checkpoints in a second directory."""

import shutil
import threading

import pytest

import zckpt
from tests.engine.run.runs import damage
from tests.support import places
from tests.support.places import new_place, on_both, seed_of, state

place = places.place


@pytest.fixture
def local(request):
    return new_place("file", request)


def manager(local, mirror, **options):
    return zckpt.CheckpointManager(local.url, **({"mirror": mirror.url} | mirror.options | options))


def seeds(directory):
    return {int(name[5:]): (directory / name).seed() for name in directory.storage.children() if "." not in name}


@on_both
def test_the_mirror_rotates_and_restores_when_the_local_disk_is_gone(local, place):
    with manager(local, place, keep=2) as run:
        for step in (1, 2, 3):
            run.save(step, state(step))
    assert seeds(place) == seeds(local) == {2: 2, 3: 3}
    shutil.rmtree(local.url)
    with manager(local, place, keep=2) as run:
        assert run.restore(loaded := state(0)) == seed_of(loaded) == 3
        run.save(4, state(4))
    assert (seeds(local), seeds(place)) == ({4: 4}, {3: 3, 4: 4})


@on_both
def test_a_damaged_local_step_is_restored_from_the_mirror(local, place):
    with manager(local, place) as run:
        run.save(1, state(1))
    local.damage()
    with manager(local, place) as run, pytest.warns(RuntimeWarning, match="damaged"):
        assert run.restore(loaded := state(0)) == seed_of(loaded) == 1


def test_saving_goes_on_while_the_mirror_is_slow_and_no_step_goes_before_its_copy(local, place, proxy):
    may_go_on = threading.Event()
    proxy.inject(lambda: may_go_on.wait(100) and None, "PUT", "step_00000001/.zckpt/claim")
    with manager(local, place, keep=2, background=False, storage_options=proxy.options) as run:
        run.save(1, state(1))
        run.save(2, state(2))
        assert (seeds(local), place.names()) == ({1: 1, 2: 2}, [])
        threading.Timer(0.3, may_go_on.set).start()
        run.save(3, state(3))
    assert len(proxy.seen("PUT", "manifest.json")) == 3
    assert seeds(place) == {2: 2, 3: 3}


def test_a_failed_copy_is_raised_once_and_harms_neither_side(local, place, proxy):
    proxy.inject("403", "PUT", "step_00000001/index")
    with manager(local, place, storage_options=proxy.options) as run:
        run.save(1, state(1))
        with pytest.raises(zckpt.CheckpointError, match=r"Step 1 was saved, but not mirrored.*AccessDenied"):
            run.wait()
        run.save(2, state(2))
    assert seeds(local) == {1: 1, 2: 2}
    assert manager(place, local / "none", storage_options=proxy.options).steps() == [2]


@on_both
def test_a_mirror_that_fell_behind_catches_up_after_a_restore(local, place):
    with zckpt.CheckpointManager(local.url) as run:
        run.save(1, state(1))
    with manager(local, place) as run:
        assert run.restore(state(0)) == 1
    assert seeds(place) == {1: 1}


@on_both
@pytest.mark.parametrize("step", [1, 5])
def test_a_mirror_that_holds_another_run_is_left_as_it_is(local, place, step):
    (place / "step_00000005").save(7, step=5)
    with pytest.raises(zckpt.CheckpointError, match="already has step 5"), manager(local, place, keep=1) as run:
        run.save(step, state(1))
    assert seeds(place) == {5: 7}


def test_the_mirror_keeps_its_own_best_intact_step(tmp_path):
    with zckpt.CheckpointManager(tmp_path / "local", 2, keep_best="loss", mirror=tmp_path / "mirror") as run:
        for step, loss in {1: 0.1, 2: 0.2, 3: 0.9}.items():
            run.save(step, state(step), metadata={"loss": loss})
        run.wait()
        damage(tmp_path / "mirror", 1, "index/00000.json")
        with pytest.warns(RuntimeWarning, match="mirror/step_00000001"):  # noqa: PT031
            run.save(4, state(4), metadata={"loss": 0.9})
            run.wait()
    assert zckpt.CheckpointManager(tmp_path / "local").steps() == [1, 3, 4]
    assert zckpt.CheckpointManager(tmp_path / "mirror").steps() == [2, 3, 4]
