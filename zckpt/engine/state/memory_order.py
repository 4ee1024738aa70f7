"""The order of a tensor's axes in memory, such as channels_last or Fortran order.

An order lists the axes from the outermost to the innermost. The empty order stands for C order, and for memory that
has none because it has gaps or overlaps. Values do not depend on it, but fused optimizers do: they walk a parameter
and its moments side by side, as flat memory.
"""

import functools

from zckpt.plan.boxes import Index


@functools.lru_cache(maxsize=1024)
def order_of(shape: Index, strides: Index, itemsize: int = 1) -> Index:
    """The order of a tensor with these strides, in which neighbouring elements are `itemsize` apart."""
    # An axis of size 1 has the same stride as the next one outwards.
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    if order == sorted(order) or 0 in shape:
        return ()
    dense = strides_of(shape, tuple(order))
    if any(size > 1 and stride != step * itemsize for size, stride, step in zip(shape, strides, dense, strict=True)):
        return ()
    return tuple(order)


def strides_of(shape: Index, order: Index) -> Index:
    """The strides, in elements, of dense memory in this order."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)
