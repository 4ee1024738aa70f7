"""Move the entries of a saved tree to the names that a load asks for.

The tree is taken apart into its leaves, each leaf's name goes through the renaming, and a new tree is built from the
results. A list counts as one leaf, and the names inside it are changed where they are.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from zckpt.engine.state.adapter import Adapter
from zckpt.errors import StateMismatchError, UsageError
from zckpt.format.names import Keys, name_of
from zckpt.format.subclass_nodes import header_of
from zckpt.format.values import Node, elements, entries, has_fields, references, tag_of, with_entries

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
#: Between the components of a name.
SEPARATOR = re.compile("[/.]")


def renamer(rename: Rename | None) -> Callable[[str], str] | None:
    """The option `rename` as a function of a name; None if it changes nothing."""
    if rename is None or callable(rename):
        return rename
    if not isinstance(rename, Mapping) or not all(isinstance(text, str) for pair in rename.items() for text in pair):
        raise UsageError("rename must map saved names, or parts of them, to new ones; or be a function of a name.")
    if "" in rename:
        raise UsageError(
            "rename maps an empty name. To add a prefix, map what comes before it: {'model/': 'model/a.'}."
        )
    return _Replacer(rename) if rename else None


class _Replacer:
    """Replaces each longest run of whole components, from the left. A run may include the separators beside it."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = replacements
        #: The keys that no name has held so far.
        self.unused = dict.fromkeys(replacements)

    def __call__(self, name: str) -> str:
        cuts = sorted({0, len(name), *(at for found in SEPARATOR.finditer(name) for at in found.span())})
        result, done = "", 0
        for at, start in enumerate(cuts):
            runs = (name[start:stop] for stop in reversed(cuts[at + 1 :]))
            run = next((run for run in runs if run in self._replacements), None)
            if run is not None and start >= done:
                self.unused.pop(run, None)
                result += name[done:start] + self._replacements[run]
                done = start + len(run)
        return result + name[done:]


class _Move(NamedTuple):
    old: Keys
    new: Keys
    node: Node
    #: The mapping nodes that the leaf was saved in, from the root down.
    above: tuple[Node, ...]


def rename_for_state(
    tree: Node, rename: Callable[[str], str], state: dict[Any, Any], adapter: Adapter
) -> tuple[Node, list[str]]:
    """The saved tree under its new names, and warnings about a renaming that may not do what was meant."""
    own_keys = {_components(keys): keys for keys in _known_keys(state, (), adapter)}
    moves = _without_displaced(_moves(tree, rename, own_keys))
    warnings = _warnings(tree, moves, state, {keys[-1] for keys in own_keys.values()})
    if isinstance(rename, _Replacer):
        if rename.unused:
            warnings.append(f"rename has the keys {list(rename.unused)[:10]}, which match no saved name.")
        return _build(tree, moves), warnings
    result = _build(tree, moves)
    if result == tree:
        warnings.append("The function given as rename changes no saved name.")
    return result, warnings


def renamed(tree: Node, rename: Callable[[str], str]) -> Node:
    """A mapping node with each entry moved to its new name."""
    return _build(tree, _moves(tree, rename, {}))


def _moves(tree: Node, rename: Callable[[str], str], own_keys: Mapping[Keys, Keys]) -> list[_Move]:
    """`own_keys` has the state's entries by their components, so that a new name finds one with either separator."""
    moves = []
    for old, above, node in _leaves(tree, (), ()):
        new = _keys_for(rename(name_of(old)), old)
        if new != old:
            new = own_keys.get(_components(new), new)
        if old[-1] == "param_groups":
            moves.append(_Move(old, new, _with_renamed_params(node, old, rename), above))
        else:
            moves.append(_Move(old, new, _with_renamed_items(node, old, rename), above))
    return moves


def _without_displaced(moves: list[_Move]) -> list[_Move]:
    """An entry that comes from another top-level one, as an EMA's weight does, replaces the one that it lands on."""
    landed_on = {move.new for move in moves if move.new[0] != move.old[0]}
    return [move for move in moves if move.new != move.old or move.old not in landed_on]


def _warnings(tree: Node, moves: list[_Move], state: dict[Any, Any], last_keys: set[Hashable]) -> list[str]:
    """`last_keys` are those of the state's entries. A top-level tensor under one of them may yet go into a module."""
    arrived = {move.new[0]: move for move in moves if move.new[0] != move.old[0]}
    stayed: defaultdict[Hashable, list[str]] = defaultdict(list)
    for move in moves:
        if move.new[0] == move.old[0]:
            stayed[move.new[0]].append(name_of(move.old))
    remaining = {move.old for move in moves}
    displaced_from = {keys[0] for keys, _, _ in _leaves(tree, (), ()) if keys not in remaining}
    warnings = [
        f"rename replaces only some of the saved {top!r}. {len(stayed[top])} of its entries, such as "
        f"{stayed[top][0]!r}, are loaded as they were saved."
        for top in arrived
        if top in displaced_from and stayed[top]
    ]
    strays = [move for top, move in arrived.items() if state and top not in state and move.old[0] not in state]
    strays = [move for move in strays if len(move.new) > 1 or move.new[0] not in last_keys]
    if strays:
        old, new = name_of(strays[0].old), name_of(strays[0].new)
        warnings.append(f"rename moves {old!r} to {new!r}, which the state does not have. Check the new name.")
    return warnings


def _build(tree: Node, moves: list[_Move]) -> Node:
    #: For each new mapping, a saved one whose type it takes; its keys; and the leaves.
    likes: dict[Keys, Node] = {(): tree}
    children: dict[Keys, dict[Hashable, None]] = {(): {}}
    leaves: dict[Keys, _Move] = {}
    for move in moves:
        new, above = move.new, move.above
        if new in children or any(new[:depth] in leaves for depth in range(1, len(new) + 1)):
            raise StateMismatchError(f"rename moves {name_of(move.old)!r} onto {name_of(new)!r}, which is taken.")
        for depth in range(len(new)):
            children.setdefault(new[:depth], {})[new[depth]] = None
            likes.setdefault(new[:depth], above[max(0, len(above) - len(new) + depth)])
        leaves[new] = move

    def build(keys: Keys) -> Node:
        if keys in leaves:
            return leaves[keys].node
        inside = [(*keys, key) for key in children[keys]]
        like = _with_moved_versions(likes[keys], [leaves[child] for child in inside if child in leaves])
        return with_entries(like, ((child[-1], build(child)) for child in inside))

    return build(())


def _with_moved_versions(like: Node, moves: list[_Move]) -> Node:
    """A module's `state_dict` has the version of each submodule by its path. Those follow the submodules' tensors."""

    @functools.cache
    def versions_in(at: int) -> dict[Hashable, Node]:
        origin = origins[at]
        return (entries(origin.get("metadata")) if tag_of(origin) == "ordered_dict" else None) or {}

    if tag_of(like) != "ordered_dict" or "metadata" not in like or all(move.old == move.new for move in moves):
        return like
    origins = {id(origin): origin for origin in (like, *(move.above[-1] for move in moves))}
    versions = dict(versions_in(id(like)))
    for move in sorted(moves, key=lambda move: move.old == move.new):  # what has not moved has the last word
        saved = versions_in(id(move.above[-1]))
        for old, new in zip(_module_paths(move.old[-1]), _module_paths(move.new[-1]), strict=False):
            if old in saved:
                versions[new] = saved[old]
    return like | {"metadata": with_entries(like["metadata"] or {}, versions.items())}


def _module_paths(key: Hashable) -> list[str]:
    """For "a.b.weight": "a.b", "a" and ""."""
    parts = str(key).split(".")
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]


def _leaves(node: Node, keys: Keys, above: tuple[Node, ...]) -> Iterator[tuple[Keys, tuple[Node, ...], Node]]:
    for key, child in (entries(node) or {}).items():
        if entries(child) and header_of(child) is None:  # a tensor subclass moves as one tensor
            yield from _leaves(child, (*keys, key), (*above, node))
        else:
            yield (*keys, key), (*above, node), child


def _known_keys(value: Any, keys: Keys, adapter: Adapter) -> Iterable[Keys]:
    """The keys of the state's entries, as far down as its dicts and modules go."""
    holder = adapter.holder(value)
    if holder is not None:
        return [(*keys, key) for key in holder.known_keys()]
    if isinstance(value, dict):
        return [found for key, item in value.items() for found in _known_keys(item, (*keys, key), adapter)]
    return [keys]


def _components(keys: Keys) -> Keys:
    return tuple(SEPARATOR.split(name_of(keys)))


def _keys_for(name: str, old: Keys) -> Keys:
    """The keys for a new name. Those that it still has keep their type, and any "/" inside them."""
    if name == name_of(old):
        return old
    parts = name.split("/")
    keys: list[Hashable] = []
    while parts:
        kept = (key for key in old if str(key).split("/") == parts[: str(key).count("/") + 1])
        keys.append(next(kept, parts[0]))
        del parts[: str(keys[-1]).count("/") + 1]
    return tuple(keys)


def _with_renamed_items(node: Node, keys: Keys, rename: Callable[[str], str]) -> Node:
    """A list stays one, with the names inside its modules changed. So does a dataclass, with its fields' names."""
    if has_fields(node):
        return node | {"value": renamed(node["value"], functools.partial(_rename_below, keys, rename))}
    items = elements(node)
    if items is None or not any(references(node)):
        return node
    changed = []
    for at, item in enumerate(items):
        if entries(item):
            changed.append(renamed(item, functools.partial(_rename_below, (*keys, at), rename)))
        else:
            changed.append(_with_renamed_items(item, (*keys, at), rename))
    return changed if type(node) is list else node | {"value": changed}


def _rename_below(keys: Keys, rename: Callable[[str], str], name: str) -> str:
    """The new name of an entry of the list's item or the dataclass at `keys`, in which it must stay."""
    old, new_place = name_of((*keys, name)), rename(name_of(keys))
    new = rename(old)
    if not new.startswith(f"{new_place}/"):
        raise StateMismatchError(f"rename moves {old!r} out of its list or object, to {new!r}. Keep it in its place.")
    return new.removeprefix(f"{new_place}/")


def _with_renamed_params(groups: Node, keys: Keys, rename: Callable[[str], str]) -> Node:
    """An optimizer's groups list their parameters by name, and these follow the names of their state."""
    if type(groups) is not list or not all(type(one) is dict and type(one.get("params")) is list for one in groups):
        return groups
    state_prefix = rename(name_of(keys)).removesuffix("param_groups") + "state/"

    def follow(param: Node) -> Node:
        if not isinstance(param, str):
            return param
        # A name with something below it, so that a rule such as {"old/": "new/"} applies as it does to the state.
        moved = rename(name_of((*keys[:-1], "state", param, "step"))).rpartition("/")[0]
        return moved.removeprefix(state_prefix)

    return [group | {"params": list(map(follow, group["params"]))} for group in groups]
