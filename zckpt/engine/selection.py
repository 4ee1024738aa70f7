"""The options that choose and rename what a load takes."""

import fnmatch
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from zckpt.errors import StateMismatchError, UsageError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, elements, entries, references, with_entries

Globs: TypeAlias = str | Iterable[str]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]

_SEPARATOR = re.compile("[/.]")


class Patterns:
    """Shell-style patterns over names. One that matches a name also matches all that lies below it, after / or ."""

    def __init__(self, option: str, given: Globs | bool | None) -> None:
        listed: Any = ["*"] if given is True else [given] if isinstance(given, str) else given or []
        listed = list(listed) if isinstance(listed, Iterable) else [listed]
        if not all(isinstance(one, str) for one in listed):
            raise UsageError(f"{option} is {given!r:.80}. Pass a pattern such as 'model/*', or a list of them.")
        self.texts: list[str] = listed
        # Looked up, not tried one by one: a list taken from a report may have thousands of names.
        self._literals = set(listed)
        self._globs = {
            text: re.compile(f"{fnmatch.translate(text)}|{fnmatch.translate(f'{text}[/.]*')}")
            for text in listed
            if re.search(r"[*?\[]", text)
        }
        #: The patterns that have matched a name so far.
        self.used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.texts)

    def __contains__(self, name: str) -> bool:
        if not self.texts:
            return False
        hits = self._literals.intersection([name, *(name[: end.start()] for end in _SEPARATOR.finditer(name))])
        hits.update(text for text, regex in self._globs.items() if regex.match(name))
        self.used |= hits
        return bool(hits)


class Selection:
    def __init__(
        self,
        include: Globs | None = None,
        exclude: Globs | None = None,
        rename: Rename | None = None,
        cast: Globs | bool = False,
        pad: Globs | bool = False,
    ) -> None:
        self.include = Patterns("include", include)
        self.exclude = Patterns("exclude", exclude)
        self.cast = Patterns("cast", cast)
        self.pad = Patterns("pad", pad)
        self._takes_all = include is None
        self.is_partial = include is not None or bool(self.exclude)
        self.rename = _renamer(rename)

    def takes(self, name: str) -> bool:
        return (self._takes_all or name in self.include) and name not in self.exclude


def _renamer(rename: Rename | None) -> Callable[[str], str] | None:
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
    cuts = sorted({0, len(name), *(at for found in _SEPARATOR.finditer(name) for at in found.span())})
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
