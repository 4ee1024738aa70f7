"""Cut the power after each system call of a save, and lose what was not synced."""

import re
import shutil

import numpy as np
import pytest

import zckpt
from tests.support.disk import skip_fsync, state_at, version_at, versions_in, without_exchange
from tests.support.power import Recorder, Sync, build
from zckpt.storage import locate


class Story:
    """Goes from version `old` to version 3."""

    old = None

    def __init__(self, tmp_path):
        self._replay = tmp_path / "replay"
        self._verdicts = {}
        (root := tmp_path / "disk").mkdir()
        self.prepare(root)
        with Recorder(root).watching() as self.disk:
            self.act(root)

    def prepare(self, root):
        pass

    def act(self, root):
        zckpt.save(root / "a" / "b" / "ckpt", state_at(3), overwrite=self.old is not None)

    def newest(self, root):
        return version_at(root / "a" / "b" / "ckpt")

    def after(self, count, without=()):
        """The newest version in each possible outcome, or what was wrong with it."""
        for tree in self.disk.outcomes(count, without):
            # Trash, and the data of an attempt, are never read. Leaving them out makes many outcomes one.
            tree = tuple(entry for entry in tree if not re.search(r"\.zckpt-trash-|/data/", entry[0]))
            if tree not in self._verdicts:
                shutil.rmtree(self._replay, ignore_errors=True)
                build(tree, self._replay)
                try:
                    self._verdicts[tree] = self.newest(self._replay)
                except (AssertionError, zckpt.CheckpointError) as error:
                    self._verdicts[tree] = repr(error)
            yield self._verdicts[tree]

    def violations(self, without=()):
        end = len(self.disk.events)
        for count in range(end, -1, -1):
            allowed = {3} if count == end else {self.old, 3}  # a save that has returned is durable
            yield from ((count, found) for found in self.after(count, without) if found not in allowed)


class Packed(Story):
    def act(self, root):
        zckpt.save(root / "a" / "b" / "ckpt", state_at(3), packed=True)


class Overwrite(Story):
    old = 2

    def prepare(self, root):
        zckpt.save(root / "a" / "b" / "ckpt", state_at(2))

    def newest(self, root):
        found = super().newest(root)
        locate(root / "a" / "b").sweep()  # as the next save does, which must not lose it either
        assert super().newest(root) == found
        return found


class OverwriteByRenames(Overwrite):
    def __init__(self, tmp_path):
        with pytest.MonkeyPatch.context() as patch:
            without_exchange(patch)
            super().__init__(tmp_path)


class Rotation(Story):
    old, keep = 2, 2

    def prepare(self, root):
        self.act(root, steps=(1, 2))

    def act(self, root, steps=(3,)):
        with zckpt.CheckpointManager(root, self.keep) as run:
            for step in steps:
                run.save(step, state_at(step))

    def newest(self, root):
        return max(versions_in(root), default=None)


class RotationOfOne(Rotation):
    keep = 1


class Incremental(Rotation):
    """Each step also has a tensor that never changes, and which the steps share."""

    packed = False

    def act(self, root, steps=(3,)):
        with zckpt.CheckpointManager(root, self.keep, incremental=True, packed=self.packed) as run:
            for step in steps:
                run.save(step, state_at(step) | {"frozen": {"w": np.arange(4.0)}})
            assert steps != (3,) or run.wait().bytes_reused == 32


class IncrementalPackedOfOne(Incremental):
    keep, packed = 1, True


class BaseThatWasNeverSynced(Story):
    """As after `cp -r`, the bytes of the base are only in the page cache."""

    def prepare(self, root):
        zckpt.save(root.with_name("elsewhere"), state_at(3), packed=True)

    def act(self, root):
        shutil.copytree(root.with_name("elsewhere"), root / "base")
        assert zckpt.save(root / "a" / "b" / "ckpt", state_at(3), packed=True, base=root / "base").bytes == 0


@pytest.fixture(autouse=True)
def _only_the_model_syncs(monkeypatch):
    skip_fsync(monkeypatch)


STORIES = [Story, Packed, Overwrite, OverwriteByRenames, Rotation, RotationOfOne, BaseThatWasNeverSynced]
# These sync shared files again that are on the disk already.
INCREMENTAL_STORIES = [Incremental, IncrementalPackedOfOne]


@pytest.mark.parametrize("kind", STORIES + INCREMENTAL_STORIES)
def test_power_loss_leaves_the_old_or_the_new_and_a_finished_save_lasts(tmp_path, kind):
    story = kind(tmp_path)
    assert set(story.after(0)) == {story.old}
    assert list(story.violations()) == []


@pytest.mark.parametrize("kind", STORIES)
def test_the_replay_notices_each_missing_fsync(tmp_path, kind):
    story = kind(tmp_path)
    places = {}
    for at, event in enumerate(story.disk.events):
        if isinstance(event, Sync):
            places.setdefault(event.path.rstrip("/"), []).append(at)
    assert any(path.endswith("manifest.json") for path in places)
    assert [path for path in places if not any(story.violations(without=places[path]))] == []
