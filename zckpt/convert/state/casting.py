"""Casts of floating-point tensors, made as they are read."""

import dataclasses

import numpy as np

from zckpt.convert.state.contents import Stored
from zckpt.convert.state.inventory import Inventory
from zckpt.engine.state.buffers import Buffer, CastBuffer
from zckpt.format.dtypes import Array, carrier, is_float, numpy_dtype
from zckpt.plan.boxes import Box


def as_dtype(tensor: Stored, dtype: str) -> Stored:
    if dtype == tensor.dtype:
        return tensor
    return dataclasses.replace(tensor, dtype=dtype, buffer=CastBuffer(tensor.buffer, tensor.dtype, dtype))


def cast(inventory: Inventory, dtype: str, overflowed: set[str]) -> Inventory:
    """While the tensors are read, `overflowed` gets the names of those that do not fit the range of `dtype`."""

    def change(name: str, tensor: Stored) -> Stored:
        # Optimizers count steps in a float, and bfloat16 cannot count past 256.
        is_counter = inventory.keys[name][-1] == "step" and not tensor.shape
        if is_counter or not is_float(tensor.dtype) or tensor.dtype == dtype:
            return tensor
        return dataclasses.replace(tensor, dtype=dtype, buffer=_Watched(name, tensor, dtype, overflowed))

    return inventory.mapped(change)


class _Watched(CastBuffer):
    def __init__(self, name: str, tensor: Stored, dtype: str, overflowed: set[str]) -> None:
        super().__init__(tensor.buffer, tensor.dtype, dtype)
        self._name, self._original, self._target, self._overflowed = name, tensor, dtype, overflowed

    def read(self, box: Box, out: Array) -> None:
        super().read(box, out)
        if self._name not in self._overflowed and not (finite := _finite(out, self._target)).all():
            before = _read(self._original.buffer, box, out.shape, self._original.dtype)
            if (_finite(before, self._original.dtype) & ~finite).any():
                self._overflowed.add(self._name)


def _read(buffer: Buffer, box: Box, shape: tuple[int, ...], dtype: str) -> Array:
    buffer.read(box, values := np.empty(shape, carrier(dtype)))
    return values


def _finite(bits: Array, dtype: str) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.isfinite(bits.view(numpy_dtype(dtype))))
