"""`include` and `exclude` on a save: cut the entries that they leave out from a captured state.

The patterns mean what they mean in a load. A part must never look like a whole to a later load, so:

| In | What may be left out |
|---|---|
| A dict, a module, a dataclass or another object's state | Any entry |
| An optimizer | A parameter, with all of its state and its place in its group |
| A list or tuple | All items or none, since the others would move up. A mapping among them is emptied instead |
| A tensor subclass, a per-rank value, a config or a registered object | Nothing: each is one entry |
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Final

from msgspec import Struct

from zckpt.engine.load.selection import Globs, Patterns, Selection
from zckpt.engine.results import log
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.capture import UNSAVED, Captured, capture
from zckpt.errors import UnsupportedValueError, UsageError
from zckpt.format.labels import OMEGACONF, parse_label
from zckpt.format.names import Keys, name_of
from zckpt.format.subclass_nodes import header_of
from zckpt.format.values import Node, elements, entries, has_fields, references, tag_of, with_entries

#: In place of a node that is left out. None is a node.
_GONE: Final = object()


class Idle(Struct, array_like=True):
    """The patterns that have matched nothing on one rank."""

    include: list[str] = []
    exclude: list[str] = []
    #: Whether the patterns, though they may match, leave nothing of this rank's state.
    leaves_nothing: bool = False


def below(name: str, patterns: Sequence[str]) -> list[str]:
    """Patterns for the names inside an entry, as patterns for whole names. The empty name is the state's."""
    return [f"{name}/{pattern}" if name else pattern for pattern in patterns]


class Choice:
    """Which names a save takes."""

    def __init__(self, include: Globs | None, exclude: Globs | None, within: str = "") -> None:
        """With `within`, the patterns are for the names inside the entry of that name, and all other entries stay."""
        included = None if include is None else below(within, Patterns("include", include).texts)
        self._selection = Selection(included, below(within, Patterns("exclude", exclude).texts))
        self._within = within
        self.is_partial = self._selection.is_partial
        #: For ranks to compare.
        self.patterns = [sorted(self._selection.include.texts), sorted(self._selection.exclude.texts)]
        if include is not None and not self._selection.include:
            raise UsageError(f"include is {include!r:.80}, so nothing would be saved. Pass patterns, or None for all.")

    def excludes(self, name: str) -> bool:
        """Whether a name is left out, with all that lies below it."""
        return name in self._selection.exclude

    def takes(self, name: str) -> bool:
        """Whether a name is saved. If not, `include` may still name something below it."""
        is_elsewhere = bool(self._within) and not f"{name}/".startswith(f"{self._within}/")
        return is_elsewhere or self._selection.takes(name)

    def can_do_without(self, name: str, has_members: bool) -> bool:
        """Whether nothing of an entry is wanted, as far as that can be told without looking into it."""
        return self.excludes(name) if has_members else not self.takes(name)

    def idle(self, captured: Captured) -> Idle:
        """For what `capture_chosen` gave."""
        include, exclude = self._selection.include, self._selection.exclude
        return Idle(
            include=sorted({*include.texts} - include.used),
            exclude=sorted({*exclude.texts} - exclude.used),
            leaves_nothing=self.is_partial and not entries(captured.tree),
        )


def require_matches(by_rank: Sequence[Idle]) -> None:
    """On rank 0. A slip in `include` would lose what was to be saved, and one in `exclude` costs only space."""
    include = set.intersection(*(set(one.include) for one in by_rank))
    if include:
        raise UsageError(
            f"include has {sorted(include)}, which nothing in the state matches. A name is the keys joined by '/', as "
            "in 'model/head.weight'."
        )
    if all(one.leaves_nothing for one in by_rank):
        raise UsageError("include and exclude leave no entry of the state, so nothing would be saved. Change them.")
    exclude = set.intersection(*(set(one.exclude) for one in by_rank))
    if exclude:
        log.warning("exclude has %s, which matches nothing that a save can leave out.", sorted(exclude))


def capture_chosen(state: Any, adapter: Adapter, rank: int, choice: Choice) -> Captured:
    """As `capture`, but only what is chosen. Of a tensor's tied names, the first that is left gets the array."""
    if not choice.is_partial:
        return capture(state, adapter, rank)
    captured = capture(state, adapter, rank, choice.can_do_without)
    tree = _Pruner(captured, choice).prune(captured.tree, ())
    if tree is _GONE:
        tree = with_entries(captured.tree, [])
    names = {node["name"] for node in references(tree)}
    per_rank = {name: node for name, node in captured.per_rank.items() if name in names}
    names.update(inner["name"] for node in per_rank.values() for inner in references(node))
    tensors = {name: tensor for name, tensor in captured.tensors.items() if name in names}
    first_names: dict[str, str] = {}
    firsts = {name: first_names.setdefault(captured.ties.get(name, name), name) for name in tensors}
    return dataclasses.replace(
        captured,
        tree=tree,
        tensors=tensors,
        keys={name: captured.keys[name] for name in tensors},
        ties={name: first for name, first in firsts.items() if first != name},
        per_rank=per_rank,
    )


class _Pruner:
    """Each method gives what is left of the node at `keys`, or `_GONE`."""

    def __init__(self, captured: Captured, choice: Choice) -> None:
        self._optimizers, self._choice = captured.optimizers, choice

    def prune(self, node: Node, keys: Keys) -> Node:
        name = name_of(keys)
        if keys and self._choice.excludes(name):
            return _GONE
        is_taken = self._choice.takes(name) if keys else False
        if name in self._optimizers:
            return self._optimizer(node, keys, is_taken)
        if _has_named_fields(node):
            value = self.prune(node["value"], keys)
            return _GONE if value is _GONE else node | {"value": value}
        children, items = entries(node), elements(node)
        if children is not None and header_of(node) is None:
            left = self._left_of(children, keys)
            return with_entries(node, left.items(), keys) if left or is_taken else _GONE
        if items:
            return self._sequence(node, items, keys)
        if is_taken and tag_of(node) == UNSAVED:
            raise UnsupportedValueError(node["value"])
        return node if is_taken else _GONE

    def _left_of(self, children: dict[Hashable, Node], keys: Keys) -> dict[Hashable, Node]:
        pruned = {key: self.prune(child, (*keys, key)) for key, child in children.items()}
        return {key: child for key, child in pruned.items() if child is not _GONE}

    def _sequence(self, node: Node, items: list[Node], keys: Keys) -> Node:
        left = self._left_of(dict(enumerate(items)), keys)
        if not left:
            return _GONE
        for position, item in enumerate(items):
            if position not in left and entries(item) is None:
                raise UsageError(
                    f"{name_of((*keys, position))!r} cannot be left out of a save without the rest of its list. "
                    "Leave all of the list out, or make it a dict."
                )
        kept = [left.get(position, {}) for position in range(len(items))]
        return kept if type(node) is list else node | {"value": kept}

    def _optimizer(self, node: Node, keys: Keys, is_taken: bool) -> Node:
        """A parameter that is listed in a group and has no state would load as one that was never stepped."""
        children = dict(entries(node) or {})
        states, groups = entries(children["state"]) or {}, children["param_groups"]
        listed = [name for group in groups for name in (entries(group) or {})["params"]]
        wanted = {name for name in listed if self._wants_parameter(name, states.get(name, {}), keys)}
        if not (wanted or is_taken):
            return _GONE
        # All else, such as the learning rates, goes with any of its parameters.
        unwanted = set(listed) - wanted
        children["state"] = with_entries(children["state"], [one for one in states.items() if one[0] not in unwanted])
        children["param_groups"] = [_with_parameters(group, wanted) for group in groups]
        return with_entries(node, children.items(), keys)

    def _wants_parameter(self, parameter: str, state: Node, keys: Keys) -> bool:
        entry = self._optimizers[name_of(keys)].get(parameter)
        name = name_of((*keys, "state", parameter))
        if self._choice.excludes(name) or (entry is not None and self._choice.excludes(entry)):
            return False
        taken = {self._choice.takes(f"{name}/{key}") for key in entries(state) or ()} or {self._choice.takes(name)}
        if len(taken) > 1:
            raise UsageError(
                f"Only a part of {name!r} would be saved, from which no optimizer can go on. Choose all or none of a "
                "parameter's state."
            )
        return taken.pop()


def _with_parameters(group: Node, wanted: set[str]) -> Node:
    options = dict(entries(group) or {})
    options["params"] = [name for name in options["params"] if name in wanted]
    return with_entries(group, options.items())


def _has_named_fields(node: Node) -> bool:
    """Whether a node is a dataclass or the like. A config's fields refer to one another, so it stays whole."""
    label = parse_label(node["type"]) if has_fields(node) else None
    return label is not None and label.kind != OMEGACONF
