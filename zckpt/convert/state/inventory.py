"""What a writer gets: a state taken apart into a tree of plain values and the tensors that it names."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zckpt.convert.state.contents import Contents, Labelled, RankValues, Refused, Stored, VariesByRank, log, some
from zckpt.engine.saved.state import unreadable_node
from zckpt.engine.state.entry_table import EntryTable
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import CheckpointError, UnsupportedValueError
from zckpt.format import values
from zckpt.format.classes import kind_of
from zckpt.format.names import Keys, name_of
from zckpt.format.rank_copies import PREFIX, Held, RankCopies
from zckpt.format.ranks import RankList
from zckpt.format.values import Node
from zckpt.plan.boxes import whole


@dataclass
class Inventory:
    """The tree and the metadata are nodes, as in the manifest. A tied tensor is listed under each of its names."""

    step: int | None
    metadata: Node
    world_size: int
    format_version: str
    tree: Node = None
    tensors: dict[str, Stored] = field(default_factory=dict)
    keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The nodes of each rank's own values, by name.
    per_rank: defaultdict[int, dict[str, Node]] = field(default_factory=lambda: defaultdict(dict))
    #: As in the manifest. The copies are among `tensors`.
    rank_copies: dict[str, RankCopies] = field(default_factory=dict)
    #: The deferred errors, by name.
    unreadable: dict[str, str] = field(default_factory=dict)

    def first_names(self) -> dict[Stored, str]:
        """Each distinct tensor, with the first of its names."""
        first: dict[Stored, str] = {}
        for name, tensor in self.tensors.items():
            first.setdefault(tensor, name)
        return first

    @property
    def ties(self) -> dict[str, str]:
        """The first name of each tensor that has several, by its later ones."""
        first = self.first_names()
        return {name: first[tensor] for name, tensor in self.tensors.items() if first[tensor] != name}

    def mapped(self, change: Callable[[str, Stored], Stored]) -> "Inventory":
        """With each distinct tensor changed once, given its first name, so that ties hold."""
        new = {tensor: change(name, tensor) for tensor, name in self.first_names().items()}
        return dataclasses.replace(self, tensors={name: new[tensor] for name, tensor in self.tensors.items()})


def take_apart(contents: Contents, *, keeps_ranks: bool, defers_errors: bool = False) -> Inventory:
    """Raises the error of any entry that cannot be converted, and warns of those that change.

    Unless the target `keeps_ranks`, per-rank values become lists, and rank copies are left out. A load
    `defers_errors`: it does not know yet which entries it needs, so those that cannot be read get a node that says why.
    """
    walk = _Walk(contents, keeps_ranks, defers_errors)
    state = contents.state
    if defers_errors:
        state = copy.copy(state)
        for key, value in contents.state.items():
            state[key] = _Entry(value)
    walk.inventory.tree = values.encode(state, (), walk.encode)
    for names, text in (
        (walk.made_lists, "Only zckpt has per-rank values; these become lists with an entry per rank"),
        (walk.lost_copies, "Only zckpt has rank copies; these differed by rank, and only the lowest rank's is written"),
        (walk.lost_classes, "These keep their contents but not their class"),
    ):
        if names:
            log.warning("%s: %s.", text, some(names))
    return walk.inventory


def check_convertible(contents: Contents) -> None:
    """Raise what `take_apart` would, without its warnings."""
    values.encode(contents.state, (), _Walk(contents, keeps_ranks=True, defers_errors=False).encode)


@dataclass(frozen=True)
class _Entry:
    """Wraps an entry of the top level, so that `_Walk` also sees the errors of its plain containers and their keys."""

    value: Any


class _Walk:
    """`values.encode` goes through the plain values, and hands everything else to `encode`."""

    def __init__(self, contents: Contents, keeps_ranks: bool, defers_errors: bool) -> None:
        metadata = values.encode(contents.metadata, ("metadata",))
        self._table = EntryTable[Stored](remedy="Rename it in the source, or choose a subtree without it (--subtree).")
        self.inventory = Inventory(
            contents.step,
            metadata,
            contents.world_size,
            contents.format_version,
            tensors=self._table.tensors,
            keys=self._table.keys,
        )
        #: The names to warn of.
        self.made_lists: list[str] = []
        self.lost_copies: list[str] = []
        self.lost_classes: list[str] = []
        self._claimed_ties = contents.claimed_ties
        self._describe = contents.describe
        self._keeps_ranks = keeps_ranks
        self._defers_errors = defers_errors
        self._by_identity: dict[Hashable, Stored] = {}

    def encode(self, value: Any, keys: Keys) -> Node:
        try:
            return self._encode(value, keys)
        except CheckpointError as error:
            is_unsupported = isinstance(error, UnsupportedValueError) and not isinstance(value, Stored)
            if not self._defers_errors or not (is_unsupported or isinstance(value, Refused)):
                raise
            self.inventory.unreadable[name_of(keys)] = str(error)
            return unreadable_node(str(error))

    def _encode(self, value: Any, keys: Keys) -> Node:
        if isinstance(value, _Entry):
            return values.encode(value.value, keys, self.encode)
        if isinstance(value, Refused):
            raise value.error
        if isinstance(value, Stored):
            return self._tensor(value, keys)
        if isinstance(value, VariesByRank):
            return self._tensor_with_copies(value, keys)
        if isinstance(value, RankValues):
            return self._rank_values(value, keys)
        if isinstance(value, Labelled):
            return values.with_class(values.encode(dict(value), keys, self.encode), value.label)
        return self._unpickled(value, keys)

    def _tensor(self, tensor: Stored, keys: Keys) -> Node:
        if not self._defers_errors:
            if tensor.require_backing:
                tensor.require_backing()
            if tensor.check:
                tensor.check([whole(tensor.shape)])
            first = self._claimed_ties.get(tensor)
            if first is not None and first is not tensor and tensor.equals(first):
                tensor = first
        return self._table.add_tensor(tensor, keys)

    def _tensor_with_copies(self, value: VariesByRank, keys: Keys) -> Node:
        (ordinary, its_ranks), *copies = value.held
        node = self._tensor(ordinary, keys)
        if not self._keeps_ranks:
            self.lost_copies.append(node["name"])
            return node
        held = [Held(node["name"], its_ranks)]
        for rank_copy, ranks in copies:
            copy_node = self._tensor(rank_copy, (PREFIX, *keys, RankList(ranks)[0]))
            held.append(Held(copy_node["name"], ranks))
        self.inventory.rank_copies[node["name"]] = RankCopies(value.world_size, tuple(held))
        return node

    def _rank_values(self, value: RankValues, keys: Keys) -> Node:
        by_rank = value.read()
        if not self._keeps_ranks:
            self.made_lists.append(name_of(keys))
            return values.encode([by_rank.get(rank) for rank in range(value.world_size)], keys, self.encode)
        node = self._table.add_per_rank(keys, value.world_size)
        for rank, own in by_rank.items():
            self.inventory.per_rank[rank][node["name"]] = values.encode(own, (*keys, rank), self.encode)
        return node

    def _unpickled(self, value: Any, keys: Keys) -> Node:
        """A tensor in memory, or an object of any class, as a trusted pickle may hold."""
        name = name_of(keys)
        described = self._describe(value, name)
        if described is not None:
            tensor = _in_memory(described, name)
            if described.identity is not None:
                tensor = self._by_identity.setdefault(described.identity, tensor)
            return self._tensor(tensor, keys)
        if kind_of(type(value)) and not isinstance(value, Mapping | tuple) and not hasattr(value, "state_dict"):
            return values.by_label(value, keys, self.encode)
        plain = _plain_contents(value, name)
        self.lost_classes.append(name)
        return values.encode(plain, keys, self.encode)


def _in_memory(tensor: Tensor, name: str) -> Stored:
    if tensor.is_distributed or tensor.dtype is None:
        raise UnsupportedValueError(
            f"{name!r} is one rank's piece of a distributed tensor, so the source does not hold all of it. "
            "Load it in the job that wrote it, and save with zckpt there."
        )
    try:
        return Stored(tensor.dtype, tuple(tensor.shape), tensor.pieces[0].buffer, tensor.library, tensor.order)
    except ValueError as error:
        raise UnsupportedValueError(
            f"Cannot convert {name!r}: {error}. Choose a subtree without it (--subtree)."
        ) from error


def _plain_contents(value: Any, name: str) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list):
        return list(value)
    if isinstance(value, tuple):
        return tuple(value)
    if not isinstance(value, type) and callable(getattr(value, "state_dict", None)):
        return value.state_dict()
    raise UnsupportedValueError(
        f"Cannot convert {name!r}: it is a {type(value).__qualname__}, which only a pickle can hold. "
        "Choose a subtree without it (--subtree), or teach it to zckpt with zckpt.register_type."
    )
