"""One rank's state, taken apart into a tree of plain values and the tensors that it refers to."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.entry_table import EntryTable
from zckpt.engine.state.holders import Holder, has_state_dict, record_fields
from zckpt.engine.state.tensors import SaveOnly, Tensor
from zckpt.engine.state.wrappers import PerRank, RngState
from zckpt.errors import UnsupportedValueError, UsageError
from zckpt.format import values
from zckpt.format.names import Keys, name_of
from zckpt.format.values import TAG, Node

#: The tag of a node that stands for a value which was not taken apart. It must be cut from the tree before a save.
UNSAVED = "unsaved"
#: Gets a name, and whether the value there has members with names of their own.
IsUnwanted = Callable[[str, bool], bool]


@dataclass
class Captured:
    """A state, taken apart. The nodes of `tree` refer by name to `tensors` and `per_rank`."""

    tree: Node = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The first name of each tensor that has several, by its later ones.
    ties: dict[str, str] = field(default_factory=dict)
    per_rank: dict[str, Node] = field(default_factory=dict)
    #: The names of lists of optimizer groups.
    group_lists: list[str] = field(default_factory=list)
    #: Only if a part of the state is to be saved: `Holder.parameter_entries` of each optimizer, by its name.
    optimizers: dict[str, dict[str, str]] = field(default_factory=dict)


def check_state(state: object) -> None:
    """Raise UsageError unless the state is a dict."""
    if not isinstance(state, dict):
        raise UsageError(
            f"The state must be a dict, and is a {type(state).__name__}. Wrap it, as in {{'model': model}}."
        )


def capture(state: Any, adapter: Adapter, rank: int, is_unwanted: IsUnwanted | None = None) -> Captured:
    """Take a state apart without copying its tensors. Raises UnsupportedValueError for what cannot be saved.

    If that `is_unwanted`, it gets an `UNSAVED` node instead.
    """
    check_state(state)
    with adapter.rng_preserved() as rng:
        walk = _Walk(adapter, rank, rng) if is_unwanted is None else _PartialWalk(adapter, rank, rng, is_unwanted)
        adapter.scan(state, ())
        walk.found.tree = values.encode(state, (), walk.encode)
    if values.entries(walk.found.tree) is None:
        raise UsageError(f"The state is a {type(state).__name__}, and must be a plain dict. Pass dict(state).")
    return walk.found


class _Walk:
    """`values.encode` goes through the plain values, and hands everything else to `encode`."""

    def __init__(self, adapter: Adapter, rank: int, rng: dict[str, Any]) -> None:
        self._table = EntryTable[Tensor](remedy="Rename that key.")
        self.found = Captured(tensors=self._table.tensors, keys=self._table.keys)
        self._adapter, self._rank, self._rng = adapter, rank, rng
        self._first_names: dict[Hashable, str] = {}
        self._in_per_rank = False
        self._open_holders: set[int] = set()

    def encode(self, value: Any, keys: Keys) -> Node:
        if isinstance(value, RngState):
            return self._per_rank(self._rng, keys)
        if isinstance(value, PerRank):
            return self._per_rank(value.value, keys)
        if isinstance(value, SaveOnly):
            return self._tensor(value.__zckpt_tensor__(), keys)
        if (tensor := self._adapter.tensor(value, name_of(keys))) is not None:
            return self._tensor(tensor, keys)
        holder = self._adapter.holder(value)
        if holder is None:
            return values.by_label(value, keys, self.encode)
        if id(value) in self._open_holders:
            return values.refuse(value, keys)
        if holder.is_per_rank and not self._in_per_rank:
            return self._per_rank(value, keys)
        self._open_holders.add(id(value))
        node = self._holder(holder, keys)
        self._open_holders.remove(id(value))
        return node

    def _holder(self, holder: Holder, keys: Keys) -> Node:
        try:
            contents = holder.contents()
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"Cannot save {name_of(keys)!r}: {error}") from error
        self._adapter.scan(contents, keys)
        if holder.groups_key:
            self.found.group_lists.append(name_of((*keys, holder.groups_key)))
        node = values.encode(contents, keys, self.encode)
        return values.with_class(node, holder.class_name) if holder.class_name else node

    def _tensor(self, tensor: Tensor, keys: Keys) -> Node:
        node = self._table.add_tensor(tensor, keys)
        name = node["name"]
        if self._in_per_rank and tensor.is_distributed:
            raise UnsupportedValueError(f"{name!r} is a shard inside a PerRank. Use only one of the two.")
        if tensor.identity is not None:
            first = self._first_names.setdefault(tensor.identity, name)
            if first != name:
                self.found.ties[name] = first
        return node

    def _per_rank(self, value: Any, keys: Keys) -> Node:
        if self._in_per_rank:
            return values.encode(value, keys, self.encode)
        node = self._table.add_per_rank(keys, self._adapter.world_size)
        self._in_per_rank = True
        self.found.per_rank[node["name"]] = values.encode(value, (*keys, self._rank), self.encode)
        self._in_per_rank = False
        return node


class _PartialWalk(_Walk):
    """For a save with `include` or `exclude`. What those leave out need not be anything that could be saved."""

    def __init__(self, adapter: Adapter, rank: int, rng: dict[str, Any], is_unwanted: IsUnwanted) -> None:
        super().__init__(adapter, rank, rng)
        self._is_unwanted = is_unwanted
        #: Whether an error is on its way out of a value that is wanted.
        self._has_failed = False

    def encode(self, value: Any, keys: Keys) -> Node:
        name = name_of(keys)
        if len(keys) == 1 and self._is_unwanted(name, True):
            return {TAG: UNSAVED, "value": ""}  # without even calling its `state_dict`
        open_holders, in_per_rank = set(self._open_holders), self._in_per_rank
        try:
            return super().encode(value, keys)
        except UnsupportedValueError as error:
            has_members = has_state_dict(value) or record_fields(value) is not None
            if self._has_failed or not self._is_unwanted(name, has_members) or in_per_rank:
                self._has_failed = not in_per_rank  # a per-rank value is wanted or not as a whole
                raise
            self._open_holders, self._in_per_rank = open_holders, in_per_rank
            return {TAG: UNSAVED, "value": str(error)}

    def _holder(self, holder: Holder, keys: Keys) -> Node:
        node = super()._holder(holder, keys)
        if holder.groups_key:
            self.found.optimizers[name_of(keys)] = holder.parameter_entries()
        return node
