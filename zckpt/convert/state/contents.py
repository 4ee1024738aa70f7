"""What a reader finds in a checkpoint of any format: a nested state whose tensors are still on disk."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zckpt.engine.state.buffers import Buffer, bytes_of
from zckpt.engine.state.tensors import Tensor, describe_array
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import ITEMSIZE, Array, carrier
from zckpt.format.layouts import Layout
from zckpt.format.limits import MAX_AXES, MAX_INTEGER
from zckpt.format.ranks import Runs
from zckpt.format.sealing import FORMAT_VERSION
from zckpt.format.values import Decoder, Node, class_of
from zckpt.plan.boxes import Box, Index, shape_of, slabs

log = logging.getLogger("zckpt")

# Counted in elements, so that it also bounds what a cast holds of the wider type.
_SLAB_ELEMENTS = 4 << 20


@dataclass(frozen=True, eq=False)
class Stored:
    """A whole tensor, read on demand. Tied names hold the same object. A shape out of range raises ValueError."""

    dtype: str
    shape: Index
    buffer: Buffer
    library: str
    #: As in the manifest's record of a tensor. The buffer is read by position, whatever the order says.
    order: Index = ()
    placements: tuple[int | None, ...] = ()
    #: Its owners, where the source records them.
    layout: Layout | None = None
    #: Raises if the source only claims to hold it. Called once the tensor is chosen, before any work is planned for it.
    require_backing: Callable[[], None] | None = None
    #: Raises for damage that the format's own checks can find in these boxes. Called before they are read.
    check: Callable[[Sequence[Box]], None] | None = None

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_AXES or not all(type(size) is int and size >= 0 for size in self.shape):
            raise ValueError(f"the shape {self.shape} is not at most {MAX_AXES} whole numbers")
        if math.prod(max(size, 1) for size in self.shape) * ITEMSIZE[self.dtype] > MAX_INTEGER:
            raise ValueError(f"the shape {self.shape} is over the limit of {MAX_INTEGER} bytes")

    @property
    def nbytes(self) -> int:
        """The size of its elements together."""
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def read(self, box: Box) -> Array:
        """The elements in a box, as a new array of their bits."""
        values = np.empty(shape_of(box), carrier(self.dtype))
        self.buffer.read(box, values)
        return values

    def slabs(self) -> Iterator[Box]:
        """Boxes of a bounded size that go through the elements in C order."""
        return slabs(self.shape, _SLAB_ELEMENTS)

    def stream(self) -> Iterator[memoryview]:
        """The bytes in C order, a slab at a time."""
        return (bytes_of(self.read(box)) for box in self.slabs())

    def equals(self, other: "Stored") -> bool:
        """Whether the two have the same bits. Reads both."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return all(one.tobytes() == two.tobytes() for one, two in zip(self.stream(), other.stream(), strict=True))


@dataclass(frozen=True)
class RankValues:
    """A value of which each saving rank has its own. `read` gives them by rank."""

    world_size: int
    read: Callable[[], dict[int, Any]]


@dataclass(frozen=True)
class VariesByRank:
    """A tensor with rank copies: different ranks saved different values under its name."""

    world_size: int
    #: Each distinct value with the ranks that held it. The first is the one that the name stands for.
    held: list[tuple[Stored, Runs]]


@dataclass(frozen=True)
class Refused:
    """Stands for an entry that cannot be converted. Its error is raised only if the entry is in the chosen subtree."""

    error: CheckpointError


class Labelled(dict[Any, Any]):
    """The state of an optimizer, with the name of the class that saved it."""

    label: str


@dataclass(frozen=True)
class Contents:
    """What every format's reader returns. The state holds plain values and the classes of this module."""

    state: dict[Any, Any]
    step: int | None = None
    metadata: dict[Any, Any] = field(default_factory=dict)
    #: Above 1, a load on another number of ranks needs `reshard=True`.
    world_size: int = 1
    #: The name of the source's format, such as "safetensors".
    format: str = "foreign"
    #: A digest of the sizes and the ETags or times of the files that were read for this.
    files_version: str = ""
    #: For a zckpt target. In 1.0, that a tensor has no `order` or `placements` says nothing about it.
    format_version: str = FORMAT_VERSION
    #: Tensors that were one when zckpt wrote the source, each with the first of them. A conversion ties them again
    #: if they are still equal. A load does not, since it would have to read them whole to know.
    claimed_ties: Mapping[Stored, Stored] = field(default_factory=dict)
    #: Recognises the tensors that an unpickled state holds in memory.
    describe: Callable[[Any, str], Tensor | None] = describe_array


class ContentsDecoder(Decoder):
    """Decodes a tree of nodes into the state of `Contents`, given its tensors by name."""

    def __init__(self, tensors: Mapping[str, Stored | VariesByRank]) -> None:
        self._tensors = tensors

    def tensor(self, name: str) -> Stored | VariesByRank:
        """The tensor of that name, still on disk."""
        return self._tensors[name]

    def decode(self, node: Node, depth: int = 0) -> Any:
        """As its base does, but an optimizer's state keeps its label."""
        value = super().decode(node, depth)
        if label := class_of(node):
            value = Labelled(value)
            value.label = label
        return value


def some(names: Iterable[Hashable], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(f"{name!r:.200}" for name in listed[:most]) + more


def warn_of_other_files(folder: str, names: Iterable[str], converted: str) -> None:
    """Name the files in a source folder that its reader leaves alone. Hidden ones are the business of other tools."""
    others = sorted(name for name in names if not name.startswith("."))
    if others:
        log.warning("Only the %s of %s are converted, not %s.", converted, folder, some(others, 20))
