"""What a writer gets: a state taken apart into a tree of plain values and the tensors that it names."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zckpt.convert.state.contents import Contents, RankValues, Refused, Stored, log, some
from zckpt.errors import UnsupportedValueError
from zckpt.format import values
from zckpt.format.names import Keys, name_of
from zckpt.format.values import TAG, Node


@dataclass
class Inventory:
    step: int | None
    metadata: Node
    world_size: int
    tree: Node = None
    tensors: dict[str, Stored] = field(default_factory=dict)
    keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The nodes of each rank's own values, by name.
    per_rank: defaultdict[int, dict[str, Node]] = field(default_factory=lambda: defaultdict(dict))

    def first_names(self) -> dict[Stored, str]:
        """Each distinct tensor, with the first of its names."""
        first: dict[Stored, str] = {}
        for name, tensor in self.tensors.items():
            first.setdefault(tensor, name)
        return first

    def ties(self) -> dict[str, str]:
        """The first name of each tensor that has several, by its later ones."""
        first = self.first_names()
        return {name: first[tensor] for name, tensor in self.tensors.items() if first[tensor] != name}

    def mapped(self, change: Callable[[str, Stored], Stored]) -> "Inventory":
        """With each tensor changed. Ties hold."""
        new = {tensor: change(name, tensor) for tensor, name in self.first_names().items()}
        return dataclasses.replace(self, tensors={name: new[tensor] for name, tensor in self.tensors.items()})


def take_apart(contents: Contents, *, keeps_ranks: bool) -> Inventory:
    """Unless the target `keeps_ranks`, per-rank values become lists."""
    walk = _Walk(contents, keeps_ranks)
    walk.inventory.tree = values.encode(contents.state, (), walk.encode)
    if walk.listed:
        log.warning("Only zckpt has per-rank values; these become lists with an entry per rank: %s.", some(walk.listed))
    if walk.simplified:
        log.warning("These keep their contents but not their class: %s.", some(walk.simplified))
    return walk.inventory


class _Walk:
    def __init__(self, contents: Contents, keeps_ranks: bool) -> None:
        self.inventory = Inventory(contents.step, values.encode(contents.metadata, ("metadata",)), contents.world_size)
        self.listed: list[str] = []
        self.simplified: list[str] = []
        self._describe, self._keeps_ranks = contents.describe, keeps_ranks
        self._names: set[str] = set()
        self._by_identity: dict[Hashable, Stored] = {}

    def encode(self, value: Any, keys: Keys) -> Node:
        if isinstance(value, Refused):
            raise value.error
        if isinstance(value, RankValues):
            return self._rank_values(value, keys)
        if (tensor := self._tensor(value, name_of(keys))) is not None:
            name = self._claim(keys)
            self.inventory.tensors[name], self.inventory.keys[name] = tensor, tuple(map(str, keys))
            return {TAG: "tensor", "name": name}
        if (plain := _plain(value)) is None:
            raise UnsupportedValueError(
                f"Cannot convert {name_of(keys)!r}: it is a {type(value).__qualname__}, which only a pickle can hold. "
                "Choose a subtree without it (--subtree), or teach it to zckpt with zckpt.register_type."
            )
        self.simplified.append(name_of(keys))
        return values.encode(plain, keys, self.encode)

    def _tensor(self, value: Any, name: str) -> Stored | None:
        if isinstance(value, Stored):
            return value
        if (found := self._describe(value, name)) is None:
            return None
        if found.is_distributed or found.dtype is None:
            raise UnsupportedValueError(
                f"{name!r} is one rank's piece of a distributed tensor, so the source does not hold all of it. "
                "Load it in the job that wrote it, and save with zckpt there."
            )
        tensor = Stored(found.dtype, tuple(found.shape), found.pieces[0].buffer, found.library)
        return tensor if found.identity is None else self._by_identity.setdefault(found.identity, tensor)

    def _rank_values(self, value: RankValues, keys: Keys) -> Node:
        own = value.read()
        if not self._keeps_ranks:
            self.listed.append(name_of(keys))
            return values.encode([own.get(rank) for rank in range(value.world_size)], keys, self.encode)
        name = self._claim(keys)
        for rank, one in own.items():
            self.inventory.per_rank[rank][name] = values.encode(one, (*keys, rank), self.encode)
        return {TAG: "per_rank", "name": name, "world_size": value.world_size}

    def _claim(self, keys: Keys) -> str:
        name = name_of(keys)
        if name in self._names or not values.is_text(name):
            raise UnsupportedValueError(
                f"The name {name!a}, which is an entry's keys joined by '/', occurs twice or is not valid Unicode. "
                "Rename it in the source, or choose a subtree without it (--subtree)."
            )
        self._names.add(name)
        return name


def _plain(value: Any) -> Any:
    """The contents of a container of some other class, as a trusted pickle may hold; None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value) if isinstance(value, list) else tuple(value)
    if not isinstance(value, type) and callable(getattr(value, "state_dict", None)):
        return value.state_dict()
    return None
