"""A reader of a run that another job is rotating."""

import itertools
import os
import shutil

import pytest

import zckpt
from tests.engine.run.runs import fill
from tests.engine.run.test_manager import restored
from tests.support.disk import Disk, state_at
from zckpt import CheckpointManager
from zckpt.cli.runs import list_run


class Overtaking(Disk):
    """Just before the reader's call number `at`, step 2 is committed and step 1 rotated away."""

    def __init__(self, root, at):
        super().__init__(root / "run")
        self._root, self._left = root, at
        self.has_struck = False

    def handle(self, call, perform):
        self._left -= 1
        if self._left == -1:
            self.has_struck = True
            os.rename(self._root / "next", self._root / "run/step_00000002")
            os.rename(self._root / "run/step_00000001", self._root / "trash")
        return perform()


def listed(directory):
    found = list_run(str(directory)).data()["checkpoints"]
    assert [one["problem"] for one in found] == [None]
    return found[0]["step"]


READERS = {
    "steps": lambda directory: max(CheckpointManager(directory).steps()),
    "restore": lambda directory: restored(CheckpointManager(directory)),
    "ls": listed,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_looks_again_wherever_rotation_overtakes_it(tmp_path, reader):
    fill(tmp_path / "saved", 1, 2)
    seen = set()
    for at in itertools.count():
        root = tmp_path / str(at)
        shutil.copytree(tmp_path / "saved/step_00000001", root / "run/step_00000001")
        shutil.copytree(tmp_path / "saved/step_00000002", root / "next")
        with Overtaking(root, at).watching() as disk:
            seen.add(READERS[reader](root / "run"))
        if not disk.has_struck:
            break
        assert os.listdir(root / "run") == ["step_00000002"]
    assert seen == {1, 2}


def test_a_step_that_goes_while_it_is_copied_into_the_state_leaves_a_partial_load(tmp_path):
    class Vanishing(Disk):
        opened = 0

        def handle(self, call, perform):
            self.opened += call.name == "open" and call.path.endswith("bias/c.0")
            if self.opened == 2:  # once to verify, and once to copy
                shutil.rmtree(tmp_path / "step_00000001", ignore_errors=True)
            return perform()

    fill(tmp_path, 1)
    with Vanishing(tmp_path).watching(), pytest.raises(zckpt.PartialLoadError):
        CheckpointManager(tmp_path).restore(state_at(0))


def test_checkpoints_under_other_names_are_not_passed_over_in_silence(tmp_path):
    zckpt.save(tmp_path / "checkpoint-500", state_at(1))
    with pytest.warns(RuntimeWarning, match="Nothing was restored.*checkpoint-500"):
        assert restored(CheckpointManager(tmp_path)) is None
