"""numpy, on the whole array, gives the right answers."""

import math

import numpy as np
import pytest

from zckpt.convert.formats.hf_export import rearranging
from zckpt.engine.state.buffers import HostBuffer, Piece
from zckpt.engine.state.tensors import Tensor
from zckpt.plan.boxes import chunk_box, chunks_touching, cover_fault, slabs, slices, whole


def in_pieces(array, random):
    chunks = [random.integers(1, size + 1) for size in array.shape]
    boxes = [chunk_box(index, chunks, array.shape) for index in chunks_touching(whole(array.shape), chunks)]
    return Tensor("uint32", array.shape, [Piece(box, HostBuffer(array[slices(box)])) for box in boxes])


def change(tensor, array, random):
    axis, other = random.integers(-array.ndim, array.ndim, 2).tolist()
    match random.integers(4):
        case 0:
            start, stop = sorted(random.choice(array.shape[axis] + 1, 2, replace=False).tolist())
            return rearranging.narrow(tensor, axis, start, stop), array.take(range(start, stop), axis)
        case 1:
            more = array + 1000
            return rearranging.concatenate([tensor, in_pieces(more, random)], axis), np.concatenate([array, more], axis)
        case 2:
            return rearranging.transpose(tensor, axis, other), array.swapaxes(axis, other)
    head = math.prod(array.shape[:axis])
    factor = int(random.choice([one for one in range(1, head + 1) if head % one == 0]))
    shape = (factor, head // factor, *array.shape[axis:])
    return rearranging.reshape(tensor, shape), array.reshape(shape)


@pytest.mark.parametrize("seed", range(60))
def test_any_chain_reads_as_numpy_has_it(seed):
    random = np.random.default_rng(seed)
    array = np.arange(72, dtype=np.uint32).reshape(4, 6, 3)
    tensor = in_pieces(array, random)
    for _ in range(4):
        tensor, array = change(tensor, array, random)
    assert tensor.shape == array.shape
    assert cover_fault([box for box, _ in tensor.pieces], array.shape) is None
    found = np.zeros_like(array)
    for box, buffer in tensor.pieces:
        place = found[slices(box)]
        for slab in slabs(place.shape, 5):
            buffer.read(slab, place[slices(slab)])
    np.testing.assert_array_equal(found, array)
