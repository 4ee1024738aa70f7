"""States to convert, and a comparison that knows types and bits."""

import importlib.util
import math
import os
from collections import Counter, OrderedDict

import numpy as np
import pytest

import zckpt
from zckpt.format.dtypes import ITEMSIZE, numpy_dtype

needs_torch = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
FOREIGN = ["safetensors", "hf", "npz", pytest.param("torch", marks=needs_torch), pytest.param("dcp", marks=needs_torch)]


def random_array(dtype, shape, seed=0):
    """Any bits at all, but for the NaNs of the types that npz widens."""
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 2 if dtype == "bool" else 256, math.prod(shape) * ITEMSIZE[dtype], dtype=np.uint8)
    array = data.view(numpy_dtype(dtype)).reshape(shape)
    if dtype.startswith(("bfloat", "float8")):
        with np.errstate(invalid="ignore"):
            array[np.isnan(array)] = 1
    return array


def training_state():
    tied = random_array("float32", (6, 4))
    return {
        "model": OrderedDict(embed=tied, head=tied, scale=random_array("bfloat16", ()), none=np.zeros((0, 3), "int8")),
        "optim": {"state": {0: {"moment": random_array("float16", (5,))}}, "param_groups": [{"betas": (0.9, 0.99)}]},
        "milestones": Counter({30: 1}),
        "layers": [random_array("int64", (2, 3, 4)), {}],
        "best": math.inf,
        "seed": 2**100,
        "odd/näme": None,
    }


def plain(value):
    """A value in a form in which == compares types, order and bits."""
    if isinstance(value, zckpt.LazyArray | np.ndarray):
        array = np.asarray(value[...])
        return array.dtype.name, array.shape, array.tobytes()
    if isinstance(value, dict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), value


def saved(path):
    report = zckpt.verify(path)
    assert report.ok, report.problems
    return plain(zckpt.open(path).state)


def files_below(folder):
    return {os.path.relpath(file, folder): file.read_bytes() if file.is_file() else None for file in folder.rglob("*")}


def hide_last_member(path):
    """Damage a zip's directory by one field: the last entry becomes the comment of the one before it."""
    data = bytearray(path.read_bytes())
    last = data.rindex(b"PK\x01\x02")
    before = data.rindex(b"PK\x01\x02", 0, last)
    data[before + 32 : before + 34] = (0x4000).to_bytes(2, "little")
    path.write_bytes(data)
