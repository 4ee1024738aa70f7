"""A state of which little changes, and what its checkpoints share."""

import functools
import re
from pathlib import Path

import numpy as np

import zckpt


@functools.cache
def _frozen():
    random = np.random.default_rng(0)
    shapes = {"large": (400, 400), "middle": (100, 300), "small": (7,)}
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def tuned(step):
    """Only `trained` and `step` change."""
    frozen = {name: array.copy() for name, array in _frozen().items()}
    return {"frozen": frozen, "trained": np.arange(500.0) + step, "step": step}


def assert_holds(path, step, **options):
    state = tuned(-1)
    for array in state["frozen"].values():
        array[:] = 0
    zckpt.load(path, state, reshard=True, **options)
    np.testing.assert_equal(state, tuned(step))
    assert zckpt.verify(path, **options).problems == []


def chunk_files(checkpoint):
    return sorted(path for path in Path(checkpoint).rglob("*") if re.fullmatch(r"c(\.\d+)*|.*\.bin", path.name))


def shared_bytes(checkpoint):
    """Those of the chunk files and packs that have another hard link."""
    files = [path for path in chunk_files(checkpoint) if path.is_file()]
    return sum(path.stat().st_size for path in files if path.stat().st_nlink > 1)
