"""Saves with a base. What is shared is told by inodes and by the requests of a store, and not by the save's report."""

import errno
import os
import shutil
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import zckpt
from tests.engine.samples import flip, on_threads, save_on_threads, save_sample
from tests.support.disk import Disk, skip_fsync
from tests.support.places import each_encoding, on_both, place  # noqa: F401
from tests.support.sharing import assert_holds, chunk_files, shared_bytes, tuned
from zckpt.engine.chunks import compare
from zckpt.engine.save.protocol import Save, SaveRequest
from zckpt.engine.state.adapter import Adapter
from zckpt.format.digests import BlockDigests
from zckpt.storage.local.storage import LocalStorage

FROZEN = sum(array.nbytes for array in tuned(0)["frozen"].values())
TRAINED = tuned(0)["trained"].nbytes


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    skip_fsync(monkeypatch)


def save_steps(folder, count, **options):
    """Steps 0, 1 and so on, each with the one before as its base."""
    bases = [None, *(f"{folder}/{step}" for step in range(count - 1))]
    return [zckpt.save(f"{folder}/{step}", tuned(step), base=base, **options) for step, base in enumerate(bases)]


@each_encoding
def test_from_the_third_save_on_only_what_changed_is_written(tmp_path, encoding):
    first, *_, last = save_steps(tmp_path, 3, **encoding)
    frozen = zckpt.save(tmp_path / "frozen", {"frozen": tuned(0)["frozen"]}, **encoding).bytes
    trained = zckpt.save(tmp_path / "trained", {"trained": tuned(2)["trained"]}, **encoding).bytes
    assert (first.base, first.bytes_reused) == (None, 0)
    assert (last.bytes, last.bytes_reused, last.base) == (trained, frozen, str(tmp_path / "1"))
    assert shared_bytes(tmp_path / "2") == frozen


@each_encoding
@pytest.mark.parametrize("gone", range(4))
def test_deleting_any_step_leaves_the_others_whole(tmp_path, encoding, gone):
    save_steps(tmp_path, 4, **encoding)
    shutil.rmtree(tmp_path / str(gone))
    for step in set(range(4)) - {gone}:
        assert_holds(tmp_path / str(step), step)


def test_a_plain_checkpoint_has_the_same_files_as_without_a_base(tmp_path):
    save_steps(tmp_path, 2)
    zckpt.save(tmp_path / "full", tuned(1))

    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*/*") if path.is_file()}

    assert files(tmp_path / "1") == files(tmp_path / "full")


@each_encoding
@pytest.mark.parametrize("at", [0, 70_000, -1])
@pytest.mark.parametrize("is_new_process", [False, True])
def test_one_changed_bit_is_found_wherever_it_lies(tmp_path, monkeypatch, encoding, at, is_new_process):
    save_steps(tmp_path, 2, **encoding)
    if is_new_process:
        monkeypatch.setattr(compare, "_openings", compare._Notes())
    state = tuned(2)
    state["frozen"]["large"].reshape(-1).view(np.uint32)[at] ^= 1
    zckpt.save(tmp_path / "2", state, base=tmp_path / "1", **encoding)
    assert zckpt.open(tmp_path / "2")["frozen/large"][...].tobytes() == state["frozen"]["large"].tobytes()
    assert zckpt.verify(tmp_path / "2").ok


@each_encoding
def test_bytes_decide_and_not_values_or_the_order_in_memory(tmp_path, encoding):
    square = np.arange(90_000.0).reshape(300, 300)
    for step, zero in enumerate([0.0, -0.0, 0.0]):
        state = {"zero": np.full(9, zero), "nan": np.full(9, np.nan), "square": square.T.copy().T if step else square}
        result = zckpt.save(tmp_path / str(step), state, base=tmp_path / str(step - 1), **encoding)
        assert zckpt.open(result.path)["zero"][...].tobytes() == state["zero"].tobytes()
    del state["zero"]
    assert result.bytes_reused == zckpt.save(tmp_path / "rest", state, **encoding).bytes


@pytest.mark.parametrize("packed", [False, True])
def test_a_change_that_every_digest_misses_is_still_found(tmp_path, monkeypatch, packed):
    save_steps(tmp_path, 2, packed=packed)
    monkeypatch.setattr(compare, "seems_unchanged", lambda *_: True)
    state = tuned(2)
    state["frozen"]["large"][-1, -1] += 1
    zckpt.save(tmp_path / "2", state, base=tmp_path / "1", packed=packed)
    assert zckpt.open(tmp_path / "2")["frozen/large"][...].tobytes() == state["frozen"]["large"].tobytes()
    assert zckpt.open(tmp_path / "2")["trained"][...].tobytes() == state["trained"].tobytes()


@pytest.mark.parametrize("packed", [False, True])
def test_a_frozen_tensor_that_changes_at_its_end_is_written_and_not_taken_for_damage(tmp_path, caplog, packed):
    save_steps(tmp_path, 3, packed=packed)
    for step in range(3, 6):
        state = tuned(step)
        state["frozen"]["large"][-1, -1] = step
        result = zckpt.save(tmp_path / str(step), state, base=tmp_path / str(step - 1), packed=packed)
        assert zckpt.open(result.path)["frozen/large"][-1, -1] == step
    assert result.bytes == TRAINED + state["frozen"]["large"].nbytes
    assert not caplog.records


@pytest.mark.parametrize("packed", [False, True])
def test_a_tensor_that_changes_to_the_bytes_of_a_damaged_file_during_the_save_does_not_make_it_right(tmp_path, packed):
    state = {"w": np.zeros(600_000, np.uint8)}
    zckpt.save(tmp_path / "0", state, packed=packed)
    (file,) = chunk_files(tmp_path / "0")
    flip(file, -1)

    class Meddler(Disk):
        def handle(self, call, perform):
            if call.name == "link":
                state["w"][-1] = file.read_bytes()[-1]
            return perform()

    with Meddler(tmp_path).watching():
        zckpt.save(tmp_path / "1", state, base=tmp_path / "0", packed=packed)
    assert state["w"][-1] != 0
    assert zckpt.verify(tmp_path / "1").problems == []


@pytest.mark.parametrize("digest", ["sha256", "xxh3"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_digest_that_was_wrong_from_the_start_is_not_handed_on(tmp_path, digest, compression):
    add = BlockDigests.add

    def faulty(digests, data, *args, **options):
        add(digests, data, *args, **options)
        listed = getattr(digests, digest)
        listed[-1] = "0" * len(listed[-1])

    with mock.patch.object(BlockDigests, "add", faulty):
        save_steps(tmp_path, 1, compression=compression)
    assert not zckpt.verify(tmp_path / "0").ok
    zckpt.save(tmp_path / "1", tuned(1), base=tmp_path / "0", compression=compression)
    assert_holds(tmp_path / "1", 1)


def test_a_small_tensor_that_rested_for_a_step_does_not_cost_the_large_ones(tmp_path):
    for step, version in enumerate([0, 0, 1, 2]):
        state = tuned(step) | {"late": np.full(1250, version)}
        result = zckpt.save(tmp_path / str(step), state, base=tmp_path / str(step - 1), packed=True)
        assert step < 2 or result.bytes == TRAINED + state["late"].nbytes


def _truncate(file):
    os.truncate(file, file.stat().st_size - 1)


def _extend(file):
    file.write_bytes(file.read_bytes() + b"\0")


@each_encoding
@pytest.mark.parametrize("harm", [lambda file: flip(file, -1), _truncate, _extend, Path.unlink], ids=range(4))
def test_damage_to_the_base_is_not_inherited_and_costs_only_that_file(tmp_path, encoding, harm):
    save_steps(tmp_path, 3, **encoding)
    harm(max(chunk_files(tmp_path / "2"), key=lambda file: file.stat().st_size))
    result = zckpt.save(tmp_path / "3", tuned(3), base=tmp_path / "2", **encoding)
    assert_holds(tmp_path / "3", 3)
    assert 0 < result.bytes_reused == shared_bytes(tmp_path / "3")
    assert not zckpt.verify(tmp_path / "2").ok, "the base was written to"


def test_damage_to_the_base_is_logged_with_its_file(tmp_path, caplog):
    save_steps(tmp_path, 1)
    flip(tmp_path / "0/arrays/frozen/large/c.0.0")
    zckpt.save(tmp_path / "1", tuned(1), base=tmp_path / "0")
    assert f"{tmp_path}/0/arrays/frozen/large/c.0.0 is missing or damaged" in caplog.text


def test_a_damaged_zarr_document_is_not_inherited(tmp_path):
    save_steps(tmp_path, 1)
    flip(tmp_path / "0/arrays/frozen/large/zarr.json", 20)
    _extend(tmp_path / "0/arrays/trained/zarr.json")
    (tmp_path / "0/arrays/zarr.json").unlink()
    assert zckpt.save(tmp_path / "1", tuned(1), base=tmp_path / "0").bytes_reused == FROZEN
    assert_holds(tmp_path / "1", 1)


UNUSABLE = {
    "missing": shutil.rmtree,
    "no manifest": lambda base: (base / "manifest.json").unlink(),
    "damaged manifest": lambda base: flip(base / "manifest.json", 200),
    "damaged index": lambda base: flip(base / "index/00000.json", 50),
    "packed": lambda base: zckpt.save(base, tuned(0), packed=True, overwrite=True),
    "compressed": lambda base: zckpt.save(base, tuned(0), compression="lz4", overwrite=True),
    "a file": lambda base: shutil.rmtree(base) or base.write_text("text"),
}


@pytest.mark.parametrize("spoil", UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_base_costs_only_the_saving_and_the_log_says_why(tmp_path, caplog, spoil):
    save_steps(tmp_path, 1)
    spoil(tmp_path / "0")
    result = zckpt.save(tmp_path / "1", tuned(1), base=tmp_path / "0")
    assert (result.bytes, result.bytes_reused, result.base) == (FROZEN + TRAINED, 0, None)
    assert [str(tmp_path / "0") in record.message for record in caplog.records] == [True]
    assert_holds(tmp_path / "1", 1)


def test_the_same_bytes_in_another_shape_or_dtype_are_written(tmp_path):
    values = np.arange(24, dtype=np.int32)
    zckpt.save(tmp_path / "0", {"a": values, "b": values.copy(), "c": values.copy()})
    state = {"a": values.reshape(4, 6), "b": values.copy().view(np.float32), "c": values.copy(), "d": values.copy()}
    assert zckpt.save(tmp_path / "1", state, base=tmp_path / "0").bytes_reused == values.nbytes
    np.testing.assert_equal({name: zckpt.open(tmp_path / "1")[name][...] for name in state}, state)
    assert zckpt.verify(tmp_path / "1").ok


@each_encoding
def test_a_base_on_another_file_system_costs_only_the_saving(tmp_path, caplog, encoding):
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        save_steps(other, 2, **encoding)
        assert zckpt.save(tmp_path / "2", tuned(2), base=f"{other}/1", **encoding).bytes_reused == 0
    assert "another file system" in caplog.text
    assert_holds(tmp_path / "2", 2)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.parametrize("at", range(3))
def test_a_base_that_goes_during_the_save_costs_only_the_saving(tmp_path, packed, is_replaced, at):
    save_steps(tmp_path, 2, packed=packed)
    for step in range(2):
        other = tuned(step) | {"frozen": {name: -array for name, array in tuned(0)["frozen"].items()}}
        zckpt.save(tmp_path / f"other{step}", other, packed=packed, base=tmp_path / f"other{step - 1}")
    links = []

    class Rival(Disk):
        def handle(self, call, perform):
            if call.name == "link":
                if len(links) == at:
                    shutil.rmtree(tmp_path / "1")
                    if is_replaced:
                        os.rename(tmp_path / "other1", tmp_path / "1")
                links.append(call.path)
            return perform()

    with Rival(tmp_path).watching():
        result = zckpt.save(tmp_path / "2", tuned(2), base=tmp_path / "1", packed=packed)
    assert len(links) > at
    assert result.bytes + result.bytes_reused == FROZEN + TRAINED
    assert_holds(tmp_path / "2", 2)


def test_a_file_with_too_many_links_is_written_anew(tmp_path):
    class Crowded(Disk):
        def handle(self, call, perform):
            if call.name == "link":
                raise OSError(errno.EMLINK, os.strerror(errno.EMLINK))
            return perform()

    save_steps(tmp_path, 1)
    with Crowded(tmp_path).watching():
        assert zckpt.save(tmp_path / "1", tuned(1), base=tmp_path / "0").bytes_reused == 0
    assert_holds(tmp_path / "1", 1)


@on_both
@pytest.mark.parametrize("packed", [False, True])
def test_a_checkpoint_can_be_the_base_of_the_one_that_replaces_it(place, packed):  # noqa: F811
    for step in range(3):
        result = zckpt.save(place.url, tuned(step), base=place.url, overwrite=True, packed=packed, **place.options)
    assert result.bytes_reused > FROZEN / 2
    assert_holds(place.url, 2, **place.options)


def test_a_background_save_compares_its_snapshot(tmp_path):
    save_steps(tmp_path, 1)
    future = zckpt.async_save(tmp_path / "1", state := tuned(1), base=tmp_path / "0")
    state["trained"][:] = tuned(0)["trained"]
    state["frozen"]["large"][:] = 0
    assert future.result().bytes_reused == FROZEN
    assert_holds(tmp_path / "1", 1)


def test_only_the_new_bytes_need_space(tmp_path, monkeypatch):
    save_steps(tmp_path, 1)
    monkeypatch.setattr(LocalStorage, "free_bytes", lambda _: FROZEN // 4)
    with pytest.raises(zckpt.CheckpointError, match="No space"):
        zckpt.save(tmp_path / "1", tuned(1), base=tmp_path / "none")
    zckpt.save(tmp_path / "1", tuned(1), base=tmp_path / "0")
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.parametrize("packed", [False, True])
def test_memory_does_not_grow_with_what_is_compared(tmp_path, packed):
    state = {"w": np.zeros((4096, 3072), np.float32).T}
    zckpt.save(tmp_path / "0", state, packed=packed)
    tracemalloc.start()
    try:
        result = zckpt.save(tmp_path / "1", state, base=tmp_path / "0", packed=packed)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.bytes == 0
    assert peak < state["w"].nbytes // 8


@each_encoding
def test_ranks_share_every_kind_of_chunk(tmp_path, encoding):
    """But packs that have chunks with slivers."""
    full = save_sample(tmp_path / "0", **encoding)
    save_sample(tmp_path / "1", base=full, **encoding)
    total = sum(file.stat().st_size for file in chunk_files(tmp_path / "1"))
    assert shared_bytes(tmp_path / "1") == total or (encoding.get("packed") and shared_bytes(tmp_path / "1") > 0)
    old, new = zckpt.open(full), zckpt.open(tmp_path / "1")
    assert zckpt.verify(tmp_path / "1").problems == []
    for name in ("model/wte.weight", "flat", "boxes", "scalar"):
        assert new[name][...].tobytes() == old[name][...].tobytes()


@pytest.mark.parametrize("packed", [False, True])
def test_replicas_use_a_base_that_another_number_of_ranks_saved(tmp_path, packed):
    for step, size in enumerate([2, 3, 3]):
        save_on_threads(
            tmp_path / str(step), [tuned(step)] * size, base=tmp_path / str(step - 1), packed=packed, block_size=1 << 18
        )
        assert_holds(tmp_path / str(step), step)
        assert step < 1 + packed or shared_bytes(tmp_path / str(step)) == FROZEN


def test_ranks_must_name_the_same_base(tmp_path):
    def save(team):
        request = SaveRequest(path=tmp_path / "1", state={}, base=tmp_path / "0" if team.rank else None)
        with pytest.raises(zckpt.CheckpointError, match="the base"):
            Save(team, Adapter(2), request, 0.0).agree()

    on_threads(2, save)


def test_a_base_that_is_no_path_is_refused(tmp_path):
    with pytest.raises(zckpt.CheckpointError, match="True is not a path"):
        zckpt.save(tmp_path / "1", tuned(1), base=True)
    assert os.listdir(tmp_path) == []
