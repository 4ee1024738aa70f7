"""The ranks' trees of plain values as one tree.

| Where the ranks have | The checkpoint gets |
|---|---|
| An optimizer's lists of groups | The groups of all ranks, with each parameter in one of them |
| Mappings | The keys of all ranks, with their values merged in turn |
| Lists or tuples of one length | Their items, merged in turn |
| Dataclasses or configs of one class | Their contents, merged in turn |
| A per-rank value | That value. Every rank that has the key must have one, or with `lowest` a later rank a scalar |
| Anything else | The lowest rank's, which must equal the others unless `lowest` is set |
"""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import msgspec

from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.save.catalog import group_by_top_key
from zckpt.engine.state.capture import Captured
from zckpt.errors import ReplicaMismatchError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import TAG, Node, canonical, elements, entries, has_fields, tag_of, with_entries

REMEDY = (
    "Wrap a value that each rank has its own of in zckpt.PerRank, and a piece of a larger tensor in zckpt.Shard; "
    "or pass replicas='lowest' to keep the lowest rank's."
)
_PER_RANK_REMEDY = "Wrap it in zckpt.PerRank on every rank that has it, or on none."


class Subtree(msgspec.Struct, array_like=True):
    """Some top-level entries of one rank's tree, as a mapping node."""

    node: Node
    #: The names of lists of optimizer groups, anywhere in the rank's tree.
    group_lists: list[str]


class _Version(NamedTuple):
    """A node, and the lowest rank that has it."""

    rank: int
    node: Node


def split_tree(captured: Captured) -> list[Subtree]:
    """This rank's tree in pieces, of which other ranks are likely to have the same."""
    top_level = entries(captured.tree) or {}
    groups = group_by_top_key((key, (key, node)) for key, node in top_level.items())
    subtrees = [Subtree(with_entries(captured.tree, items), []) for items in groups]
    if captured.group_lists:  # in a piece of their own, since they may differ where the entries do not
        subtrees.append(Subtree(with_entries(captured.tree, []), captured.group_lists))
    return subtrees


def merge_trees(subtrees: Sequence[Pooled[Subtree]], *, lowest: bool) -> Node:
    """On rank 0: one tree from the pieces of all ranks. Raises ReplicaMismatchError where they differ."""
    group_lists = {name for subtree in subtrees for name in subtree.message.group_lists}
    versions = [_Version(subtree.ranks[0], subtree.message.node) for subtree in subtrees]
    return _Merger(group_lists, lowest=lowest).merge(versions, ())


class _Merger:
    """Each method takes the versions of the node at `keys`, in the order of their ranks."""

    def __init__(self, group_lists: Collection[str], *, lowest: bool) -> None:
        self._group_lists, self._lowest = group_lists, lowest

    def merge(self, versions: list[_Version], keys: Keys) -> Node:
        first = versions[0]
        if len(versions) == 1:
            return first.node
        if name_of(keys) in self._group_lists and all(type(node) is list for _, node in versions):
            return self._groups(versions, keys)
        mappings = [entries(node) for _, node in versions]
        if None not in mappings:
            return self._mappings(versions, [mapping or {} for mapping in mappings], keys)
        sequences = [items for items in (elements(node) for _, node in versions) if items is not None]
        if len(sequences) == len(versions) and len(set(map(len, sequences))) == 1:
            return self._sequences(versions, sequences, keys)
        if all(has_fields(node) and node["type"] == first.node["type"] for _, node in versions):
            return first.node | {"value": self.merge([_Version(rank, node["value"]) for rank, node in versions], keys)}
        for other in versions[1:]:
            self._require_equal(name_of(keys), first, other)
        return first.node

    def _mappings(self, versions: list[_Version], mappings: list[dict[Hashable, Node]], keys: Keys) -> Node:
        children: dict[Hashable, list[_Version]] = {}
        for version, mapping in zip(versions, mappings, strict=True):
            for key, child in mapping.items():
                children.setdefault(key, []).append(_Version(version.rank, child))
        merged = [(key, self.merge(same, (*keys, key))) for key, same in children.items()]
        return with_entries(_common_head(versions, keys), merged)

    def _sequences(self, versions: list[_Version], sequences: list[list[Node]], keys: Keys) -> Node:
        ranks = [version.rank for version in versions]
        merged = [
            self.merge(list(map(_Version, ranks, items)), (*keys, position))
            for position, items in enumerate(zip(*sequences, strict=True))
        ]
        first = versions[0].node
        return merged if type(first) is list else first | {"value": merged}

    def _groups(self, versions: list[_Version], keys: Keys) -> Node:
        """Pipeline stages each bring their own groups. A parameter on several ranks must have one set of options."""
        merged: list[Node] = []
        options_by_parameter: dict[str, _Version] = {}
        for rank, groups in versions:
            for group in groups:
                options = _Version(rank, {key: value for key, value in group.items() if key != "params"})
                new = []
                for name in group["params"]:
                    if name in options_by_parameter:
                        self._require_equal(f"{name_of(keys)} for {name}", options_by_parameter[name], options)
                    else:
                        new.append(name)
                options_by_parameter.update(dict.fromkeys(new, options))
                if new or rank == versions[0].rank:
                    merged.append(group | {"params": new})
        return merged

    def _require_equal(self, name: str, one: _Version, other: _Version) -> None:
        if self._lowest and not isinstance(other.node, dict | list):
            return  # it is dropped, and leaves no tensor or per-rank value behind
        # Taking the lowest rank's here would load another rank's value into a PerRank.
        if (tag_of(one.node) == "per_rank") != (tag_of(other.node) == "per_rank"):
            raise _mismatch(name, one, other, _PER_RANK_REMEDY)
        if not self._lowest and canonical(one.node) != canonical(other.node):
            raise _mismatch(name, one, other, REMEDY)


def _mismatch(name: str, one: _Version, other: _Version, remedy: str) -> ReplicaMismatchError:
    sides = [f"{msgspec.json.encode(node).decode():.200} on rank {rank}" for rank, node in (one, other)]
    return ReplicaMismatchError(f"{name!r} differs between ranks: it is {' and '.join(sides)}. {remedy}")


def _common_head(versions: list[_Version], keys: Keys) -> Node:
    """A mapping node with the type, the `class` and the `metadata` that the merged one is to have."""
    tagged = [version for version in versions if TAG in version.node]
    if not tagged:
        return versions[0].node
    head = dict(tagged[0].node)
    classes = {node["class"] for _, node in tagged if "class" in node}
    head.pop("class", None)
    if len(classes) == 1:  # stages with different optimizers get no label, since any would be wrong for some
        head["class"] = classes.pop()
    metadata = [_Version(rank, node["metadata"]) for rank, node in tagged if "metadata" in node]
    if metadata:
        head["metadata"] = _Merger((), lowest=True).merge(metadata, keys)
    return head
