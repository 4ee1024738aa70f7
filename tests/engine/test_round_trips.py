"""What is saved comes back bit for bit, through every reader."""

import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import zckpt
from tests.engine.readers import READERS
from tests.engine.samples import ENCODINGS, assert_same_bits, save_on_threads
from zckpt.format.dtypes import CORE, ITEMSIZE, UNPACKED, carrier, numpy_dtype

AWKWARD = [
    *("", ".", "..", "...", "a.", "/", "a/b", "../up", "/abs", "a\\b", "__x", "zarr.json", "Zarr.JSON", "c", "c.0"),
    *("W", "w", "a b", "a-20b", "block-10", "%41", "-", "-empty", "con", "NUL.txt", "\u00e9", "e\u0301", "\0", "\n"),
    *("x" * 300, "x" * 301, "\U0001f525" * 90, ".zarray", ".zgroup", "a.__lock", "$", "{{a}}", "*", "base64:AA"),
    "EarlyStopping{'monitor': 'l'}",
]
encodings = st.sampled_from(list(ENCODINGS.values()))
fewer = settings(max_examples=settings().max_examples * 2 // 3)


def random_bits(dtype, shape, seed=0):
    data = np.random.default_rng(seed).integers(2 if dtype == "bool" else 256, size=math.prod(shape) * ITEMSIZE[dtype])
    return data.astype("uint8").view(numpy_dtype(dtype)).reshape(shape)


def assert_all_read(path, name, expected, options, index=(...,)):
    is_zarr_name = not any(re.fullmatch(r"\.*|__.*|zarr\.json|.*\\.*", key, re.DOTALL) for key in name.split("/"))
    for reader in READERS:
        if reader.can_read(**options) and (reader.any_name or (is_zarr_name and len(name) < 1024)):
            try:
                assert_same_bits(reader.read(path, name, index), expected[index])
            except Exception as error:
                error.add_note(f"{reader.name} was reading {name!r}")
                raise


@st.composite
def in_any_memory(draw):
    """An array, and the same values with other strides or in the other byte order."""
    dtype = draw(st.sampled_from(list(UNPACKED)))
    shape = draw(array_shapes(min_dims=0, max_dims=4, min_side=draw(st.sampled_from([1, 2, 3, 0])), max_side=7))
    steps = [draw(st.sampled_from([1, -1, 2, 1, -3, 0])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    room = [shape[axis] * abs(steps[axis]) if steps[axis] else 1 for axis in order]
    base = random_bits(dtype, room, draw(st.integers(0, 99)))
    held = base.astype(base.dtype.newbyteorder(">")) if dtype in CORE and draw(st.booleans()) else base

    def view(array):
        picks = [slice(None, None, step or 1) for step in steps]
        return np.broadcast_to(array.transpose(np.argsort(order))[(*picks, ...)], shape)

    return view(base).copy(), view(held)


@fewer
@given(in_any_memory(), encodings, st.data())
def test_readers_agree_on_any_dtype_shape_grid_and_slice(arrays, options, data):
    expected, held = arrays
    mesh = [data.draw(st.integers(1, 3)) for _ in expected.shape[:2]]
    ends = [sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size)))) for size in expected.shape]
    index = (*[slice(start, stop, data.draw(st.integers(1, 3))) for start, stop in ends], ...)
    with tempfile.TemporaryDirectory() as folder:
        path = save_on_threads(Path(folder, "whole"), [{"t": held}], **options)
        if math.prod(mesh) > 1:
            whole, path = path, Path(folder, "cut")
            zckpt.reshard(whole, path, world_size=math.prod(mesh), mesh=mesh, axis=range(len(mesh)), rechunk=True)
        assert zckpt.verify(path).problems == []
        assert_all_read(path, "t", expected, options)
        assert_all_read(path, "t", expected, options, index)


@pytest.mark.parametrize("encoding", ["plain", "compressed"])
def test_readers_keep_the_bits_of_every_dtype_across_padded_chunks(tmp_path, encoding):
    state = {}
    for dtype, size in UNPACKED.items():
        array = state[dtype] = random_bits(dtype, (7, 37))
        if size == 1 and dtype != "bool":
            array.view("uint8").flat[:256] = range(256)
        elif "float" in dtype:
            # A signalling NaN, a quiet one with a payload and a sign, and minus zero.
            infinity, sign = int(np.array(np.inf, array.dtype).view(carrier(dtype))), 1 << 8 * size - 1
            array.view(carrier(dtype))[0, :3] = np.array([infinity + 1, 2 * sign - 2, sign], carrier(dtype))
    zckpt.save(tmp_path / "whole", state, **ENCODINGS[encoding])
    zckpt.reshard(tmp_path / "whole", tmp_path / "cut", world_size=4, mesh=(2, 2), axis=(0, 1), rechunk=True)
    assert {array.chunks for array in zckpt.open(tmp_path / "cut").values()} == {(4, 19)}
    for name, array in state.items():
        assert_all_read(tmp_path / "cut", name, array, ENCODINGS[encoding])


keys = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8"), max_size=4) | st.integers(-2, 2)


@settings(max_examples=settings().max_examples // 4)
@given(st.lists(st.lists(keys, min_size=1, max_size=3), min_size=1, max_size=4), encodings)
@example([[key] for key in AWKWARD[::2]] + [["y" * 100] * 12], {})
@example([[key, "t"] for key in AWKWARD[1::2]] + [["W"], ["a-20b"], ["x" * 301], ["a.__lock"]], {})
def test_readers_find_each_tensor_under_any_name(paths, options):
    state, expected = {}, {}
    for number, path in enumerate(paths):
        name = "/".join(map(str, path))
        if not any(f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/") for other in expected):
            place = state
            for key in path[:-1]:
                place = place.setdefault(key, {})
            place[path[-1]] = expected[name] = np.array([number])
    with tempfile.TemporaryDirectory() as folder:
        zckpt.save(path := Path(folder, "c"), state, **options)
        assert set(zckpt.open(path)) == set(expected)
        assert zckpt.verify(path).problems == []
        assert [one.name for one in Path(folder).iterdir()] == ["c"]
        for name, array in expected.items():
            assert_all_read(path, name, array, options)
        members = zckpt.open(path).zarr().members(max_depth=None)
        listed = [int(node[0]) for _, node in members if hasattr(node, "shape")]
        assert sorted(listed) == sorted(int(array[0]) for array in expected.values())
