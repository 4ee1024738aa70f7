"""The order of a tensor's axes in memory, for the formats whose files lie as the memory does."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from zckpt.convert.files.buffers import FileBuffer, Tiled
from zckpt.convert.files.spool import Spool
from zckpt.convert.state.contents import Stored
from zckpt.engine.state.buffers import Buffer, Piece, bytes_of
from zckpt.engine.state.memory_order import strides_of
from zckpt.format.dtypes import ITEMSIZE, Array
from zckpt.plan.boxes import Box, Index, shape_of


def stream_in_order(tensor: Stored, spool_near: str | None) -> Iterator[memoryview]:
    """The bytes of a tensor as they lie in memory that has its order, a slab at a time.

    Where the first axis is not the outermost, as in a transposed matrix, each slab takes a little from every row, and
    the whole source would be read once for each slab. Such a tensor is therefore read once, in C order, into a spool.
    """
    if not tensor.order:
        return tensor.stream()
    buffer = tensor.buffer
    if tensor.order[0] != 0 and len(list(tensor.slabs())) > 1:
        buffer = _spooled(tensor, Spool(spool_near))
    shape = tuple(tensor.shape[axis] for axis in tensor.order)
    return dataclasses.replace(tensor, shape=shape, buffer=_Permuted(buffer, tensor.order), order=()).stream()


def _spooled(tensor: Stored, spool: Spool) -> Buffer:
    """A copy in which each slab has the tensor's order, so that it gives every slab of the result one run of bytes."""
    pieces = []
    for box in tensor.slabs():
        values = np.ascontiguousarray(tensor.read(box).transpose(tensor.order))
        shape = shape_of(box)
        window = spool.append([bytes_of(values)])
        pieces.append(Piece(box, FileBuffer(window, shape, ITEMSIZE[tensor.dtype], strides_of(shape, tensor.order))))
    return Tiled(pieces)


class _Permuted(Buffer):
    """A buffer with its axes in another order, as `np.transpose` would show it."""

    def __init__(self, inner: Buffer, order: Index) -> None:
        self._inner = inner
        self._order = order

    def read(self, box: Box, out: Array) -> None:
        inner_box = tuple(box[self._order.index(axis)] for axis in range(len(box)))
        values = np.empty(shape_of(inner_box), out.dtype)
        self._inner.read(inner_box, values)
        out[...] = values.transpose(self._order)
