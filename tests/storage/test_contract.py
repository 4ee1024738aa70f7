"""What holds alike on a file system and on an object store."""

import pickle
import secrets

import numpy as np
import pytest

import zckpt
from tests.support import places
from tests.support.places import each_encoding, new_place, on_both, seed_of, state
from zckpt.storage.base import WrongSizeError

place = places.place

pytestmark = on_both


def test_files_are_read_back_whole_and_in_ranges(place):
    data = secrets.token_bytes(700_000)
    (place / "a/b").write(data)
    storage = place.storage
    assert (storage.size("a/b"), storage.read("a/b", len(data))) == (len(data), data)
    ranges = [(0, 10), (5, 8), (20, 30), (600_000, 700_000)]
    with storage.open("a/b", ranges) as read_into:
        for start, stop in ranges:
            buffer = memoryview(bytearray(stop - start))
            read_into(start, buffer[:2])
            read_into(start + 2, buffer[2:])
            assert buffer == data[start:stop]
    assert (storage.children(), storage.child("none").children()) == (["a"], [])


@pytest.mark.parametrize(("size", "start", "stop"), [(10, 5, 11), (10, 10, 12), (10, 50, 60), (0, 0, 1)])
def test_a_range_past_the_end_is_an_error(place, size, start, stop):
    (place / "file").write(bytes(size))
    with pytest.raises(WrongSizeError), place.storage.open("file", [(start, stop)]) as read_into:
        read_into(start, memoryview(bytearray(stop - start)))


def test_missing_and_overlong_files_are_told_apart(place):
    (place / "file").write(b"12345")
    storage = place.storage
    with pytest.raises(WrongSizeError):
        storage.read("file", 4)
    for call in (lambda: storage.read("none", 4), lambda: storage.size("none"), storage.child("none").remove):
        with pytest.raises(FileNotFoundError):
            call()


def test_an_attempt_is_out_of_sight_and_leaves_no_data_when_given_up(place):
    storage = (place / "ckpt").storage
    attempt = storage.begin(secrets.token_hex(16), overwrite=False)
    sink = storage.join(attempt.ticket)
    sink.write("index/00000.json", [b"{", memoryview(b"}")])
    sink.finish()
    assert any(name.endswith("00000.json") for name in place.names())
    assert not storage.holds_checkpoint()
    attempt.abort()
    assert not storage.holds_checkpoint()
    assert not any(name.endswith("00000.json") for name in place.names())


@each_encoding
def test_a_saved_checkpoint_loads_opens_and_verifies(place, encoding):
    (target := place / "ckpt").save(1, step=7, metadata={"loss": 0.5}, **encoding)
    assert target.seed() == 1
    zckpt.load(f"{target.url}/manifest.json", loaded := state(0), verify="fast", **place.options)
    assert seed_of(loaded) == 1
    opened = pickle.loads(pickle.dumps(zckpt.open(f"{target.url}/", **place.options)))
    assert (opened.step, opened.metadata) == (7, {"loss": 0.5})
    np.testing.assert_array_equal(opened["w"][280:, 3], state(1)["w"][280:, 3])
    np.testing.assert_array_equal(opened.zarr()["w"][...], state(1)["w"])
    tops = {name.partition("/")[0] for name in target.names()} - {".zckpt"}
    assert tops == {"manifest.json", "zarr.json", "index", "packs" if encoding.get("packed") else "arrays"}


def test_a_background_save_holds_the_state_as_it_was(place):
    changing = state(1)
    pending = zckpt.async_save((place / "ckpt").url, changing, **place.options)
    changing["w"][:] = 0
    pending.result()
    assert (place / "ckpt").seed() == 1


def test_a_checkpoint_is_replaced_only_on_request_and_then_wholly(place):
    (target := place / "ckpt").save(1)
    (target / "notes.txt").write(b"mine")
    with pytest.raises(zckpt.CheckpointExistsError, match="overwrite=True"):
        target.save(2)
    assert target.seed() == 1
    for seed, packed in ((2, True), (3, False), (4, True)):
        target.save(seed, overwrite=True, packed=packed)
        assert (target.seed(), len(target.chunks())) == (seed, 1 if packed else 2)
    assert (target / "notes.txt").read() == b"mine"


@pytest.mark.parametrize("name", ["zarr.json", "manifest.json", "arrays/data", "index/page.html", "photo.jpg"])
def test_what_is_not_a_checkpoint_is_never_replaced(place, name):
    (place / "data" / name).write(b"{}")
    with pytest.raises(zckpt.CheckpointExistsError, match="not a checkpoint"):
        (place / "data").save(1, overwrite=True)
    assert place.names() == [f"data/{name}"]


@pytest.mark.parametrize("harm", [lambda file: file.delete(), lambda file: file.write(file.read()[:-9])])
def test_a_checkpoint_with_a_lost_or_damaged_manifest_is_reported_and_can_be_replaced(place, harm):
    (target := place / "ckpt").save(1)
    harm(target / "manifest.json")
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"manifest\.json"):
        zckpt.open(target.url, **place.options)
    with pytest.raises(zckpt.CheckpointExistsError):
        target.save(2)
    target.save(2, overwrite=True, packed=True)
    assert (target.seed(), len(target.chunks())) == (2, 1)


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: file.delete(),
        lambda file: file.write(file.read()[:-1]),
        lambda file: file.write(b""),
        lambda file: file.write(file.read()[::-1]),
    ],
    ids=["deleted", "short", "empty", "changed"],
)
def test_a_damaged_chunk_is_named_and_nothing_is_loaded(place, harm):
    (target := place / "ckpt").save(1)
    harm(target / "arrays/w/c.0.0")
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"arrays/w/c\.0\.0"):
        zckpt.load(target.url, loaded := state(5), **place.options)
    assert seed_of(loaded) == 5
    assert "arrays/w/c.0.0" in zckpt.verify(target.url, **place.options).problems[0]


def test_a_path_without_a_checkpoint_is_not_found(place):
    (place / "ckpt-2").save(1)
    with pytest.raises(zckpt.CheckpointNotFoundError):
        zckpt.open((place / "ckpt").url, **place.options)


def test_odd_characters_in_a_path_are_taken_literally(place):
    name = "run 1/é+%41#?*[x]&=;'<>"
    with zckpt.CheckpointManager((place / name).url, keep=1, **place.options) as run:
        run.save(1, state(1))
        run.save(2, state(2))
    (target := place / name / "step_00000002").save(3, overwrite=True)
    assert (target.seed(), len(place.chunks())) == (3, 2)
    assert all(found.startswith(f"{name}/step_00000002/") for found in place.names())


def test_a_manager_rotates_and_restores(place):
    with zckpt.CheckpointManager(place.url, keep=2, **place.options) as run:
        assert run.restore(state(0)) is None
        for step in (1, 2, 3, 4):
            run.save(step, state(step))
    assert {name.partition("/")[0] for name in place.names()} == {"step_00000003", "step_00000004"}
    with zckpt.CheckpointManager(place.url, keep=2, **place.options) as run:
        assert (run.steps(), run.restore(loaded := state(0)), seed_of(loaded)) == ([3, 4], 4, 4)


@pytest.mark.parametrize("harm", [lambda step: step.damage(), lambda step: (step / "manifest.json").delete()])
def test_a_manager_falls_back_and_sets_the_damaged_step_aside(place, harm):
    for step in (1, 2):
        (place / f"step_{step:08d}").save(step, step=step)
    harm(place / "step_00000002")
    with zckpt.CheckpointManager(place.url, **place.options) as run:
        with pytest.warns(RuntimeWarning, match="damaged"):
            assert run.restore(loaded := state(0)) == seed_of(loaded) == 1
        run.save(2, state(9))
    assert (place / "step_00000002").seed() == 9
    assert sum(name.startswith("step_00000002.corrupt-") for name in place.chunks()) == 2


def test_a_rollback_keeps_the_later_steps_whole_under_other_names(place):
    with zckpt.CheckpointManager(place.url, **place.options) as run:
        for step in (1, 2):
            run.save(step, state(step))
        run.rollback(1)
        assert run.steps() == [1]
        run.save(2, state(9))
    (aside,) = [name for name in place.storage.children() if "rolled-back" in name]
    assert ((place / aside).seed(), (place / "step_00000002").seed()) == (2, 9)


@pytest.mark.parametrize("rechunk", [False, True])
def test_a_checkpoint_is_resharded_to_another_path_and_in_place(place, rechunk):
    (first := place / "a").save(1)
    zckpt.reshard(first.url, (place / "b").url, world_size=3, rechunk=rechunk, **place.options)
    zckpt.reshard(first.url, first.url, world_size=2, rechunk=rechunk, overwrite=True, **place.options)
    for target, size in ((place / "b", 3), (first, 2)):
        opened = zckpt.open(target.url, **place.options)
        assert (opened.world_size, target.seed()) == (size, 1)
        np.testing.assert_array_equal(opened.read_rank(1)["w"], np.split(state(1)["w"], size)[1])
        assert len(target.chunks()) == (2 * size if rechunk else 2)


@each_encoding
@pytest.mark.parametrize("other", ["file", "s3"])
def test_a_copy_has_the_same_files(place, other, encoding, request):
    source, target = place / "a", new_place(other, request) / "b"
    source.save(1, **encoding)
    zckpt.copy(source.url, target.url, **(source if source.server else target).options)
    files = [{name: (one / name).read() for name in one.names() if name[0] != "."} for one in (source, target)]
    assert files[0] == files[1]
    assert target.seed() == 1
