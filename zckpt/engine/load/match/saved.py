"""The saved side of a match: the checkpoint's tree under the names that the load asks for."""

from collections.abc import Hashable
from typing import Any

from zckpt.engine.reader.lazy_values import ReadingDecoder
from zckpt.engine.saved.state import SavedState
from zckpt.format import rank_copies
from zckpt.format.layouts import FlatLayout
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys
from zckpt.format.subclass_nodes import subclass_kind
from zckpt.format.values import Node, elements, entries, has_fields, references, tag_of
from zckpt.plan.ownership import is_replicated

#: Stands for the node of an entry that the checkpoint lacks. None is the node of a saved None.
ABSENT: Any = object()


class SavedTree:
    """The saved state as one rank of a job of `world_size` ranks sees it."""

    def __init__(self, source: SavedState, root: Node, rank: int, world_size: int) -> None:
        self.source, self.root = source, root
        self._rank, self._world_size = rank, world_size
        self._children: dict[Keys, dict[Hashable, Node]] = {}
        #: Tensors that differed by rank, and that this rank reads though none of the values was its own.
        self.unified: list[str] = []

    def at(self, keys: Keys) -> Node:
        """The node at these keys; None if there is none."""
        if not keys:
            return self.root
        if keys[:-1] not in self._children:
            parent = self.at(keys[:-1])
            self._children[keys[:-1]] = children(parent["value"] if has_fields(parent) else parent)
        return self._children[keys[:-1]].get(keys[-1])

    def info(self, node: Node) -> TensorInfo | None:
        """The record of a tensor node; None for any other node."""
        if tag_of(node) != "tensor":
            return None
        manifest = self.source.manifest
        name = node["name"]
        return manifest.tensors[self._choose(node).tensor if name in manifest.rank_copies else name]

    def name_to_read(self, node: Node) -> str:
        """The saved tensor that this rank reads for a tensor node: its own copy, if the ranks' values differed."""
        if node["name"] not in self.source.manifest.rank_copies:
            return str(node["name"])
        choice = self._choose(node)
        if choice.has_unusable_copies:
            self.unified.append(choice.tensor)
        return choice.tensor

    def _choose(self, node: Node) -> rank_copies.Choice:
        return rank_copies.choose(self.source.manifest.rank_copies, node["name"], self._rank, self._world_size)

    def own_value(self, node: Node, needed_for: str) -> Node:
        """This rank's value of a per-rank node; ABSENT if it saved none."""
        return self.source.rank_values(self._rank, needed_for).get(node["name"], ABSENT)

    def all_values(self, node: Node, needed_for: str) -> list[Node]:
        """Every saving rank's value of a per-rank node; None for one that saved none."""
        by_rank = self.source.values_of_ranks(node["world_size"], needed_for)
        return [by_rank.get(rank, {}).get(node["name"]) for rank in range(node["world_size"])]

    def peek(self, node: Node) -> Any:
        """A node's value, with lazy arrays for its tensors. For the few values that the match itself depends on."""
        return ReadingDecoder(self.source).decode(node)

    def was_replicated(self, info: TensorInfo) -> bool:
        """Whether every saving rank held all of a tensor."""
        manifest = self.source.manifest
        return is_replicated(manifest.layouts[info.layout], manifest.world_size)

    def was_flat(self, info: TensorInfo) -> bool:
        """Whether the saving ranks held a tensor as flat ranges."""
        return isinstance(self.source.manifest.layouts[info.layout], FlatLayout)

    def is_for_every_rank(self, node: Node) -> bool:
        """Whether any rank may take a node whole: not if a tensor in it was sharded, or was one pipeline stage's."""
        if self._world_size == 1:
            return True
        tensors = self.source.manifest.tensors
        names = [one["name"] for one in references(node) if tag_of(one) == "tensor"]
        return all(self.was_replicated(tensors[name]) for name in names)


def children(node: Node) -> dict[Hashable, Node]:
    """The nodes right inside a mapping, list or tuple node, by key or position."""
    return entries(node) or dict(enumerate(elements(node) or ()))


def has_tensors(node: Node) -> bool:
    """Whether there is a tensor anywhere in a node."""
    return node is not ABSENT and any(tag_of(one) == "tensor" for one in references(node))


def saved_kind(node: Node) -> str:
    """What a node is, for a message."""
    items = elements(node)
    if items is not None:
        return f"a list of {len(items)}"
    if entries(node) is not None:
        return subclass_kind(node) or "a mapping"
    return "a tensor" if tag_of(node) == "tensor" else "a plain value"
