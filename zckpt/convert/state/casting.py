"""Casts of floating-point tensors, made as they are read."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from zckpt.convert.state.contents import Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.engine.state.buffers import CastBuffer
from zckpt.format.dtypes import Array, is_float, numpy_dtype
from zckpt.format.subclass_nodes import header_of
from zckpt.format.values import Node, elements, entries, references
from zckpt.plan.boxes import Box


def as_dtype(tensor: Stored, dtype: str) -> Stored:
    """The tensor in another dtype, which the caller knows to hold its values."""
    return dataclasses.replace(tensor, dtype=dtype, buffer=CastBuffer(tensor.buffer, tensor.dtype, dtype))


def cast(inventory: Inventory, dtype: str, overflowed: set[str]) -> Inventory:
    """While the tensors are read, `overflowed` gets the names of those that do not fit the range of `dtype`."""
    inside_subclasses = set(_names_in_subclasses(inventory.tree))

    def cast_one(name: str, tensor: Stored) -> Stored:
        # Optimizers count steps in a float, and bfloat16 cannot count past 256.
        is_counter = inventory.keys[name][-1] == "step" and not tensor.shape
        if is_counter or name in inside_subclasses or not is_float(tensor.dtype) or tensor.dtype == dtype:
            return tensor
        return dataclasses.replace(tensor, dtype=dtype, buffer=WatchedCast(name, tensor, dtype, overflowed))

    return inventory.mapped(cast_one)


def _names_in_subclasses(node: Node) -> Iterator[str]:
    """The codes and scales of quantized tensors, whose class decides their dtypes."""
    if header_of(node) is not None:
        yield from (one["name"] for one in references(node))
        return
    for child in elements(node) or (entries(node) or {}).values():
        yield from _names_in_subclasses(child)


def warn_of_overflow(dtype: str, overflowed: set[str]) -> None:
    """Name the tensors that did not fit, once all have been read."""
    if overflowed:
        log.warning("Values that %s cannot hold became inf or NaN in %s.", dtype, some(sorted(overflowed)))


class WatchedCast(CastBuffer):
    """A cast that adds its tensor's name to `overflowed` when a finite value comes out as inf or NaN."""

    def __init__(self, name: str, tensor: Stored, dtype: str, overflowed: set[str]) -> None:
        super().__init__(tensor.buffer, tensor.dtype, dtype)
        self._name = name
        self._original = tensor
        self._new_dtype = dtype
        self._overflowed = overflowed

    def read(self, box: Box, out: Array) -> None:
        super().read(box, out)
        if self._name in self._overflowed:
            return
        is_finite = _is_finite(out, self._new_dtype)
        if is_finite.all():
            return
        was_finite = _is_finite(self._original.read(box), self._original.dtype)
        if (was_finite & ~is_finite).any():
            self._overflowed.add(self._name)


def _is_finite(bits: Array, dtype: str) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.isfinite(bits.view(numpy_dtype(dtype))))
