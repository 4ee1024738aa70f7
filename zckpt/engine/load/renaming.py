"""Move the entries of a saved tree to the names that a load asks for."""

import functools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeAlias

from zckpt.errors import StateMismatchError, UsageError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, elements, entries, references, with_entries

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
#: Between the components of a name.
SEPARATOR = re.compile("[/.]")


def renamer(rename: Rename | None) -> Callable[[str], str] | None:
    if rename is None or callable(rename):
        return rename
    if not isinstance(rename, Mapping) or not all(isinstance(text, str) for pair in rename.items() for text in pair):
        raise UsageError("rename must map saved names, or parts of them, to new ones; or be a function of a name.")
    if "" in rename:
        raise UsageError(
            "rename maps an empty name. To add a prefix, map what comes before it: {'model/': 'model/a.'}."
        )
    return functools.partial(_replace_words, rename) if rename else None


def _replace_words(rename: Mapping[str, str], name: str) -> str:
    """Replace each longest run of whole components, from the left. A run may include the separators beside it."""
    cuts = sorted({0, len(name), *(at for found in SEPARATOR.finditer(name) for at in found.span())})
    result, done = "", 0
    for at, start in enumerate(cuts):
        stops = (stop for stop in reversed(cuts[at + 1 :]) if name[start:stop] in rename)
        if start >= done and (stop := next(stops, None)):
            result, done = result + name[done:start] + rename[name[start:stop]], stop
    return result + name[done:]


def renamed(tree: Node, rename: Callable[[str], str]) -> Node:
    """The saved tree with each entry moved to its new name."""
    likes: dict[Keys, Node] = {(): tree}
    children: dict[Keys, dict[Hashable, None]] = {(): {}}
    leaves: dict[Keys, Node] = {}
    for keys, above, node in _leaves(tree, (), ()):
        new = _moved(keys, rename(name_of(keys)))
        if new in children or any(new[:depth] in leaves for depth in range(1, len(new) + 1)):
            raise StateMismatchError(f"rename moves {name_of(keys)!r} onto {name_of(new)!r}, which is taken.")
        for depth in range(len(new)):
            children.setdefault(new[:depth], {})[new[depth]] = None
            likes.setdefault(new[:depth], above[max(0, len(above) - len(new) + depth)])
        is_groups = keys[-1] == "param_groups"
        leaves[new] = _with_renamed_params(node, keys, rename) if is_groups else _renamed_items(node, keys, rename)

    def build(keys: Keys) -> Node:
        if keys in leaves:
            return leaves[keys]
        return with_entries(likes[keys], ((key, build((*keys, key))) for key in children[keys]))

    return build(())


def _renamed_items(node: Node, keys: Keys, rename: Callable[[str], str]) -> Node:
    """A list stays one, with the names inside its modules changed."""
    if (items := elements(node)) is None or not any(references(node)):
        return node
    new_name = rename(name_of(keys))

    def inside(at: int, item: Node) -> Node:
        def relative(name: str) -> str:
            moved = rename(old := name_of((*keys, at, name)))
            if not moved.startswith(prefix := f"{new_name}/{at}/"):
                raise StateMismatchError(f"rename moves {old!r} out of its list, to {moved!r}. Keep it in its place.")
            return moved.removeprefix(prefix)

        return renamed(item, relative) if entries(item) else _renamed_items(item, (*keys, at), rename)

    changed = [inside(at, item) for at, item in enumerate(items)]
    return changed if type(node) is list else node | {"value": changed}


def _leaves(node: Node, keys: Keys, above: tuple[Node, ...]) -> Iterator[tuple[Keys, tuple[Node, ...], Node]]:
    for key, child in (entries(node) or {}).items():
        if entries(child):
            yield from _leaves(child, (*keys, key), (*above, node))
        else:
            yield (*keys, key), (*above, node), child


def _moved(keys: Keys, name: str) -> Keys:
    """The keys for a new name. Those that it still has keep their type, and any "/" inside them."""
    parts = name.split("/")
    moved: list[Hashable] = []
    while parts:
        same = (key for key in keys if (own := str(key).split("/")) == parts[: len(own)])
        moved.append(key := next(same, parts[0]))
        del parts[: str(key).count("/") + 1]
    return keys if name == name_of(keys) else tuple(moved)


def _with_renamed_params(groups: Node, keys: Keys, rename: Callable[[str], str]) -> Node:
    """An optimizer's groups list their parameters by name, and these follow the names of their state."""
    if type(groups) is not list or not all(type(one) is dict and type(one.get("params")) is list for one in groups):
        return groups

    def follow(param: Node) -> Node:
        if not isinstance(param, str):
            return param
        # A name with something below it, so that a rule such as {"old/": "new/"} applies as it does to the state.
        moved = rename(name_of((*keys[:-1], "state", param, "step"))).rpartition("/")[0]
        return moved.removeprefix(rename(name_of(keys)).removesuffix("param_groups") + "state/")

    return [group | {"params": list(map(follow, group["params"]))} for group in groups]
