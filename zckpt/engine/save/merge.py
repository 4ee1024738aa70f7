"""The ranks' trees of plain values as one tree. Mappings are joined; anything else must be equal."""

from collections.abc import Collection, Iterable

import msgspec

from zckpt.errors import ReplicaMismatchError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, canonical, elements, entries, with_entries

REMEDY = (
    "Wrap a value that each rank has its own of in zckpt.PerRank, and a piece of a larger tensor in zckpt.Shard; "
    "or pass replicas='lowest' to keep the lowest rank's."
)


def merge_trees(trees: Iterable[tuple[int, Node]], group_lists: Collection[str], *, lowest: bool) -> Node:
    """Each tree comes with the lowest rank that has it, in ascending order."""
    return _merge(list(trees), (), group_lists, lowest)


def _merge(nodes: list[tuple[int, Node]], keys: Keys, group_lists: Collection[str], lowest: bool) -> Node:
    first = nodes[0][1]
    if len(nodes) == 1:
        return first
    if name_of(keys) in group_lists and all(type(node) is list for _, node in nodes):
        return _merge_groups(nodes, keys, lowest)
    mappings = [(rank, found) for rank, node in nodes if (found := entries(node)) is not None]
    if len(mappings) == len(nodes):
        children: dict[object, list[tuple[int, Node]]] = {}
        for rank, mapping in mappings:
            for key, child in mapping.items():
                children.setdefault(key, []).append((rank, child))
        like = next((node for _, node in nodes if "$" in node), first)
        if metadata := [(rank, node["metadata"]) for rank, node in nodes if "$" in node and "metadata" in node]:
            like = like | {"metadata": _merge(metadata, keys, (), True)}
        return with_entries(
            like, ((key, _merge(same, (*keys, key), group_lists, lowest)) for key, same in children.items())
        )
    sequences = [(rank, items) for rank, node in nodes if (items := elements(node)) is not None]
    if len(sequences) == len(nodes) and len({len(own) for _, own in sequences}) == 1:
        merged = [
            _merge([(rank, own[at]) for rank, own in sequences], (*keys, at), group_lists, lowest)
            for at in range(len(sequences[0][1]))
        ]
        return merged if type(first) is list else first | {"value": merged}
    for other in nodes[1:]:
        if not lowest and canonical(first) != canonical(other[1]):
            raise _mismatch(name_of(keys), nodes[0], other)
    return first


def _merge_groups(nodes: list[tuple[int, Node]], keys: Keys, lowest: bool) -> Node:
    """Pipeline stages each bring their own groups. A parameter that several ranks have must have one set of options."""
    merged: list[Node] = []
    options_of: dict[str, tuple[int, Node]] = {}
    for rank, groups in nodes:
        for group in groups:
            options = {key: value for key, value in group.items() if key != "params"}
            for name in group["params"]:
                if name in options_of and not lowest and canonical(options_of[name][1]) != canonical(options):
                    raise _mismatch(f"{name_of(keys)} for {name}", options_of[name], (rank, options))
            new = [name for name in group["params"] if name not in options_of]
            options_of.update(dict.fromkeys(new, (rank, options)))
            if new or rank == nodes[0][0]:
                merged.append(group | {"params": new})
    return merged


def _mismatch(name: str, *sides: tuple[int, Node]) -> ReplicaMismatchError:
    shown = " and ".join(f"{msgspec.json.encode(node).decode():.200} on rank {rank}" for rank, node in sides)
    return ReplicaMismatchError(f"{name!r} differs between ranks: it is {shown}. {REMEDY}")
