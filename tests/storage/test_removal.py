"""A checkpoint is whole or gone, for those who remove it and for those who are reading it."""

import errno
import itertools
import os
import shutil

import pytest

import zckpt
from tests.support import places
from tests.support.disk import FaultyDisk, skip_fsync, state_at, version_at
from tests.support.places import on_both, state
from zckpt.storage import locate

place = places.place


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    skip_fsync(monkeypatch)
    monkeypatch.setenv("ZCKPT_THREADS", "1")


def test_a_symbolic_link_is_renamed_and_removed_without_its_target(tmp_path):
    zckpt.save(tmp_path / "target", state_at(1))
    (tmp_path / "link").symlink_to("target")
    run = locate(tmp_path)
    run.child("link").rename("moved")
    assert os.readlink(tmp_path / "moved") == "target"
    assert run.child("moved").reclaimable_bytes() == 0
    run.child("moved").remove()
    assert os.listdir(tmp_path) == ["target"]
    assert version_at(tmp_path / "target") == 1


def test_a_removal_follows_no_link_inside_the_checkpoint(tmp_path):
    for name in ("kept", "removed"):
        zckpt.save(tmp_path / name, state_at(1))
    (tmp_path / "removed/arrays/other").symlink_to(tmp_path / "kept")
    locate(tmp_path / "removed").remove()
    assert os.listdir(tmp_path) == ["kept"]
    assert version_at(tmp_path / "kept") == 1


def test_a_checkpoint_that_cannot_be_renamed_stays_whole(tmp_path, monkeypatch):
    def in_a_lower_layer(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    zckpt.save(tmp_path / "c", state_at(1))
    monkeypatch.setattr(os, "rename", in_a_lower_layer)
    with pytest.raises(OSError, match=os.strerror(errno.EXDEV)):
        locate(tmp_path / "c").remove()
    assert os.listdir(tmp_path) == ["c"]
    assert version_at(tmp_path / "c") == 1


@pytest.mark.parametrize("fault", ["crash", "EIO"])
def test_a_failed_removal_leaves_all_or_nothing(tmp_path, fault):
    zckpt.save(tmp_path / "original", state_at(1), packed=True)
    run, seen = tmp_path / "run", set()
    for at in itertools.count():
        shutil.copytree(tmp_path / "original", run / "c")
        with FaultyDisk(run, fault, at).watching() as disk:
            try:
                locate(run / "c").remove()
            except OSError:
                assert disk.struck
        seen.add(version_at(run / "c"))
        shutil.rmtree(run / "c", ignore_errors=True)
        locate(run).sweep()
        assert os.listdir(run) == []
        if disk.struck is None:
            break
    assert seen == {1, None}


READERS = {
    "load": lambda step: zckpt.load(step.url, state(0), **step.options),
    "verify": lambda step: zckpt.verify(step.url, **step.options).ok or pytest.fail("called damaged"),
}


def before_call(patch, storage, number, action):
    """Run `action` before the storage's call of this number. Returns a list that is filled once it has run."""
    calls, done = itertools.count(), []

    def watched(method):
        def call(*arguments):
            if next(calls) == number:
                done.append(action())
            return method(*arguments)

        return call

    for name in ("read", "size", "open", "holds_checkpoint"):
        patch.setattr(type(storage), name, watched(getattr(type(storage), name)))
    return done


@on_both
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_whose_checkpoint_goes_at_any_moment_is_told_that_it_is_gone(place, monkeypatch, reader):
    for number in itertools.count():
        step = place / str(number)
        step.save(1, packed=True)
        with monkeypatch.context() as patch:
            removed = before_call(patch, step.storage, number, step.storage.remove)
            try:
                READERS[reader](step)
            except zckpt.PartialLoadError as error:  # it went between the check and the copy
                assert type(error.__cause__) is zckpt.CheckpointNotFoundError  # noqa: PT017
            except zckpt.CheckpointError as error:
                assert type(error) is zckpt.CheckpointNotFoundError  # noqa: PT017
        if not removed:
            break
    assert number >= 4


def test_a_reader_in_the_middle_of_a_removal_from_a_store_finds_all_or_nothing(place, monkeypatch):
    place.save(1)
    opened, outcomes = zckpt.open(place.url, **place.options), []
    storage = place.storage
    delete = storage._bucket.delete

    def one_at_a_time(keys):
        for key in keys:
            delete([key])
            with pytest.raises(zckpt.CheckpointNotFoundError):
                zckpt.open(place.url, **place.options)
            try:
                outcomes.append(opened["w"][0].tolist() == state(1)["w"][0].tolist())
            except zckpt.CheckpointNotFoundError:
                outcomes.append("gone")

    monkeypatch.setattr(storage._bucket, "delete", one_at_a_time)
    storage.remove()
    assert set(outcomes) == {True, "gone"}


@pytest.mark.parametrize("number", range(4))
def test_a_commit_at_any_moment_of_an_open_is_not_taken_for_a_lost_manifest(tmp_path, monkeypatch, number):
    zckpt.save(tmp_path / "new", state_at(1))
    committed = before_call(monkeypatch, locate(tmp_path), number, lambda: os.rename(tmp_path / "new", tmp_path / "c"))
    try:
        zckpt.open(tmp_path / "c")
    except zckpt.CheckpointError as error:
        assert type(error) is zckpt.CheckpointNotFoundError  # noqa: PT017
    assert committed


def test_a_stale_nfs_handle_means_gone_only_if_the_checkpoint_is(tmp_path, monkeypatch):
    def stale(*_):
        if is_removed:
            shutil.rmtree(tmp_path / "c", ignore_errors=True)
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    zckpt.save(tmp_path / "c", state_at(1))
    bias = zckpt.open(tmp_path / "c")["bias"]
    monkeypatch.setattr(os, "preadv", stale)
    for is_removed in (False, True):
        with pytest.raises(zckpt.CheckpointError) as raised:
            bias[...]
        assert type(raised.value) is (zckpt.CheckpointNotFoundError if is_removed else zckpt.CheckpointError)
