"""Jobs whose nodes each have a private folder, and ways to look at what they leave."""

import json
import shutil

import numpy as np
import pytest

import zckpt

ROWS, COLUMNS = 48, 1024


def whole(step):
    """What the ranks hold together at a step. `frozen` never changes."""
    rows = np.arange(ROWS * COLUMNS, dtype=np.float32).reshape(ROWS, COLUMNS)
    return {"w": rows + 0.5 * step, "frozen": -rows}


def state_of(step, rank, size):
    rows = slice(ROWS * rank // size, ROWS * (rank + 1) // size)
    state = {
        name: zckpt.Shard(array[rows].copy(), shape=(ROWS, COLUMNS), offset=(rows.start, 0))
        for name, array in whole(step).items()
    }
    return state | {"step": step}


def ledger_of(folder):
    return json.loads((folder / "zckpt-ledger.json").read_text())["ledger"]


def listed(folder):
    return [entry["step"] for entry in ledger_of(folder)["steps"]]


def folders_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


def files_in(folder):
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def require_step(step, nodes, scratch, saved_at=None):
    """Lay the nodes' folders over one another, and compare what an ordinary reader finds there with the truth."""
    shutil.rmtree(scratch, ignore_errors=True)
    for node in nodes:
        shutil.copytree(node / f"step_{step:08d}", scratch, dirs_exist_ok=True)
    require_checkpoint(scratch, step if saved_at is None else saved_at)


def require_checkpoint(path, step):
    found = zckpt.open(path)
    assert found.state["step"] == step
    for name, array in whole(step).items():
        np.testing.assert_array_equal(found[name][...], array)


def names(*steps):
    return [f"step_{step:08d}" for step in steps]


def error_of(call):
    with pytest.raises(zckpt.CheckpointError) as caught:
        call()
    return str(caught.value)
