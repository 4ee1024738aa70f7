"""A saved state: a tree of values, the dtype and shape of each tensor, and the means to check and read their elements.

A zckpt checkpoint is one (`chunks/source.py`), and so is a source in another format (`convert/saved.py`).
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, TypeAlias

from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece
from zckpt.format.dtypes import Array
from zckpt.format.manifest import Manifest
from zckpt.format.values import TAG, Node, tag_of
from zckpt.plan.boxes import Box, whole

#: Saved tensors by name, each with the pieces of memory that it is to fill. A piece may reach past its tensor.
Wanted: TypeAlias = Iterable[tuple[str, Sequence[Piece]]]
Verify: TypeAlias = Literal["full", "fast"]

#: The type of an object node that stands for an entry which could not be read. Its value says why.
UNREADABLE = "zckpt.unreadable"


class Reading(ABC):
    """A plan to fill some pieces. Carry it out with `check` and later `copy`, or at once with `fill`."""

    #: The stored bytes that it needs, each counted once.
    nbytes: int

    @abstractmethod
    def check(self, verify: Verify) -> None:
        """Raise for any damage that can be found without writing to a piece."""

    @abstractmethod
    def copy(self) -> None:
        """Fill the pieces. This may still find damage, or a change since the check."""

    def fill(self, verify: Verify = "full") -> None:
        """Check and copy, for memory that nobody sees until this has returned."""
        self.check(verify)
        self.copy()


class SavedState(ABC):
    """For any number of threads to read. `needed_for` is the name of a tensor or value, which errors then give."""

    url: str
    #: The format's name, as `convert` knows it.
    format: str
    #: For another format, made up from what its files say. The members on chunks and parts then mean nothing.
    manifest: Manifest
    threads: int
    #: Whether each block that is read is checked against a digest.
    has_digests: bool
    #: Whether it belongs to `manifest.world_size` ranks. A file of whole tensors belongs to none.
    has_ranks: bool
    #: For another format, what tells its files from those that may replace them. A copy on a disk has its own.
    files_version: str = ""
    #: Why, by name, for the entries of another format that could not be read. The tree has `unreadable_node`s there.
    unreadable: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def plan(self, wanted: Wanted) -> Reading:
        """Work out what to read. No element is read yet."""

    @abstractmethod
    def require_backing(self, name: str, boxes: Iterable[Box], nbytes: int) -> None:
        """Before `nbytes` are allocated for these boxes of a tensor, check that they are more than a claim."""

    @abstractmethod
    def ranks_with_values(self) -> Collection[int]:
        """The ranks for which `rank_values` may find any."""

    @abstractmethod
    def rank_values(self, rank: int, needed_for: str) -> dict[str, Node]:
        """The nodes of one rank's per-rank values, by name."""

    def values_of_ranks(self, world_size: int, needed_for: str) -> dict[int, dict[str, Node]]:
        """`rank_values` of each rank below `world_size` that may have any."""
        return {rank: self.rank_values(rank, needed_for) for rank in self.ranks_with_values() if rank < world_size}


class SavedBuffer(Buffer):
    """A whole tensor of a saved state, read and checked on demand."""

    def __init__(self, saved: SavedState, name: str) -> None:
        self._saved = saved
        self._name = name

    def read(self, box: Box, out: Array) -> None:
        """Fill `out` with a box of the tensor."""
        self._saved.plan([(self._name, [Piece(box, HostBuffer(out))])]).fill()


def check_whole(saved: SavedState, names: Iterable[str]) -> None:
    """For one who will read these tensors a slice at a time: another format's checksums are of whole tensors."""
    if not saved.has_digests:
        tensors = saved.manifest.tensors
        name_by_path = {tensors[name].path: name for name in names}
        wanted = [
            (name, [Piece(whole(tensors[name].shape), SavedBuffer(saved, name))]) for name in name_by_path.values()
        ]
        saved.plan(wanted).check("full")


def unreadable_node(reason: str) -> Node:
    """The node for an entry that is an error only if someone asks for it. The reason ends with a remedy."""
    return {TAG: "object", "type": UNREADABLE, "value": reason}


def why_unreadable(node: Node) -> str | None:
    """The reason in a node from `unreadable_node`; None for any other node."""
    if tag_of(node) == "object" and node["type"] == UNREADABLE:
        return str(node["value"])
    return None
