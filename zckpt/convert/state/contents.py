"""What a reader finds in a checkpoint of any format: a nested state whose tensors are still on disk."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zckpt.engine.state.buffers import Buffer, bytes_of
from zckpt.engine.state.tensors import Tensor, describe_array
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import ITEMSIZE, Array, carrier
from zckpt.format.layouts import Layout
from zckpt.format.limits import MAX_AXES, MAX_INTEGER
from zckpt.format.values import Decoder
from zckpt.plan.boxes import Box, Index, shape_of, slabs

log = logging.getLogger("zckpt")

# Counted in elements, so that it also bounds what a cast holds of the wider type.
_SLAB_ELEMENTS = 4 << 20


@dataclass(frozen=True, eq=False)
class Stored:
    """A whole tensor, read on demand. Tied names hold the same object."""

    dtype: str
    shape: Index
    buffer: Buffer
    library: str
    #: Its owners, where the source records them.
    layout: Layout | None = None

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_AXES or not all(type(size) is int and size >= 0 for size in self.shape):
            raise ValueError(f"the shape {self.shape} is not at most {MAX_AXES} whole numbers")
        if math.prod(max(size, 1) for size in self.shape) * ITEMSIZE[self.dtype] > MAX_INTEGER:
            raise ValueError(f"the shape {self.shape} is over the limit of {MAX_INTEGER} bytes")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def slabs(self) -> Iterator[tuple[Box, Array]]:
        """The elements in C order, a bounded number at a time."""
        for box in slabs(self.shape, _SLAB_ELEMENTS):
            values = np.empty(shape_of(box), carrier(self.dtype))
            self.buffer.read(box, values)
            yield box, values

    def stream(self) -> Iterator[memoryview]:
        return (bytes_of(values) for _, values in self.slabs())


@dataclass(frozen=True)
class RankValues:
    """A value of which each saving rank has its own."""

    world_size: int
    read: Callable[[], dict[int, Any]]


@dataclass(frozen=True)
class Refused:
    """Stands for an entry that cannot be converted. It does no harm outside the chosen subtree."""

    error: CheckpointError


@dataclass(frozen=True)
class Contents:
    state: dict[Any, Any]
    step: int | None = None
    metadata: dict[Any, Any] = field(default_factory=dict)
    world_size: int = 1
    #: Recognises the tensors that an unpickled state holds in memory.
    describe: Callable[[Any, str], Tensor | None] = describe_array


class TreeDecoder(Decoder):
    """Decodes a node, with the values that a function gives for its tensors."""

    def __init__(self, tensor_named: Callable[[str], Any]) -> None:
        self._tensor_named = tensor_named

    def tensor(self, name: str) -> Any:
        return self._tensor_named(name)


def some(names: Iterable[Hashable], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(f"{name!r:.200}" for name in listed[:most]) + more
