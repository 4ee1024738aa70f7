"""Slices, joins, transpositions and reshapes of a tensor of which this rank holds only some pieces.

No element is moved. Each piece of a result has a buffer that reads from the original's.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from zckpt.engine.state.buffers import Buffer, Piece
from zckpt.engine.state.tensors import Tensor
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import (
    Box,
    Index,
    Span,
    as_span,
    bounding_span,
    intersect,
    shape_of,
    shifted,
    span_boxes,
    volume,
    whole,
    within,
)

T = TypeVar("T")


def narrow(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """The elements from `start` to `stop` along an axis."""
    window = _with(whole(tensor.shape), axis, (start, stop))
    pieces = []
    for box, buffer in tensor.pieces:
        common = intersect(box, window)
        if common is not None:
            pieces.append(Piece(within(common, window), _Window(buffer, within(common, box))))
    return _derived(tensor, shape_of(window), pieces)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """The tensors, end to end along an axis. Raises ValueError if they differ in anything else."""
    if len({(tensor.dtype, tensor.lowest, _with(tensor.shape, axis, 0)) for tensor in tensors}) != 1:
        raise ValueError("the tensors to join differ in dtype or shape")
    pieces = []
    end = 0
    for tensor in tensors:
        place = _with(whole(tensor.shape), axis, (end, end + tensor.shape[axis]))
        pieces += [Piece(shifted(box, place), buffer) for box, buffer in tensor.pieces]
        end += tensor.shape[axis]
    joined = _derived(tensors[0], _with(tensors[0].shape, axis, end), pieces)
    joined.copies = min(tensor.copies for tensor in tensors)
    return joined


def transpose(tensor: Tensor, first: int, second: int) -> Tensor:
    """The tensor with two axes swapped."""
    pieces = [Piece(_swapped(box, first, second), _Transposed(buffer, first, second)) for box, buffer in tensor.pieces]
    return _derived(tensor, _swapped(tensor.shape, first, second), pieces)


def reshape(tensor: Tensor, shape: Index) -> Tensor:
    """The same elements, in C order, under another shape. A piece may fall into several."""
    if math.prod(shape) != math.prod(tensor.shape):
        raise ValueError(f"the shape {list(tensor.shape)} cannot become {list(shape)}")
    # The last axes that stay as they are may be cut in any way, so only those before them count.
    kept = 0
    while kept < min(len(shape), len(tensor.shape)) and shape[-1 - kept] == tensor.shape[-1 - kept]:
        kept += 1
    old, new = tensor.shape[: len(tensor.shape) - kept], shape[: len(shape) - kept]
    pieces = []
    for box, buffer in tensor.pieces:
        if not volume(box):
            continue
        head, tail = box[: len(old)], box[len(old) :]
        for span in _runs(head, old):
            for new_head in span_boxes(span, new):
                pieces.append(Piece(new_head + tail, _Reshaped(buffer, old, head, new, new_head)))
    return _derived(tensor, shape, pieces)


def _derived(tensor: Tensor, shape: Index, pieces: list[Piece]) -> Tensor:
    return dataclasses.replace(tensor, shape=shape, pieces=pieces, identity=None)


def _with(values: tuple[T, ...], axis: int, value: T) -> tuple[T, ...]:
    changed = list(values)
    changed[axis] = value
    return tuple(changed)


def _swapped(values: tuple[T, ...], first: int, second: int) -> tuple[T, ...]:
    return _with(_with(values, first, values[second]), second, values[first])


def _runs(box: Box, shape: Index) -> Iterator[Span]:
    """A box that is not empty, as spans of consecutive elements, in order."""
    axes = next(count for count in range(len(box) + 1) if as_span(box[count:], shape[count:]))
    for index in itertools.product(*[range(start, stop) for start, stop in box[:axes]]):
        yield bounding_span(tuple((at, at + 1) for at in index) + box[axes:], shape)


@dataclasses.dataclass
class _Window(Buffer):
    inner: Buffer
    window: Box

    def read(self, box: Box, out: Array) -> None:
        self.inner.read(shifted(box, self.window), out)


@dataclasses.dataclass
class _Transposed(Buffer):
    inner: Buffer
    first: int
    second: int

    def read(self, box: Box, out: Array) -> None:
        self.inner.read(_swapped(box, self.first, self.second), out.swapaxes(self.first, self.second))


@dataclasses.dataclass
class _Reshaped(Buffer):
    """The shapes and boxes are those of the first axes, which change: of the whole tensor, and of the piece in it."""

    inner: Buffer
    old_shape: Index
    old_box: Box
    new_shape: Index
    new_box: Box

    def read(self, box: Box, out: Array) -> None:
        head, tail = box[: len(self.new_shape)], box[len(self.new_shape) :]
        rows = np.empty((volume(head), *shape_of(tail)), out.dtype)
        done = 0
        for span in _runs(shifted(head, self.new_box), self.new_shape):
            for old in span_boxes(span, self.old_shape):
                place = rows[done : done + volume(old)].reshape(shape_of(old + tail))
                self.inner.read(within(old, self.old_box) + tail, place)
                done += volume(old)
        out[...] = rows.reshape(out.shape)
