"""The options that choose and rename what a load takes."""

import fnmatch
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from zckpt.errors import StateMismatchError, UsageError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, entries, with_entries

Globs: TypeAlias = str | Iterable[str]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]


class Patterns:
    """Shell-style patterns over names. One that matches a name also matches all that lies below it."""

    def __init__(self, option: str, given: Globs | bool | None) -> None:
        listed: Any = ["*"] if given is True else [given] if isinstance(given, str) else given or []
        listed = list(listed) if isinstance(listed, Iterable) else [listed]
        if not all(isinstance(one, str) for one in listed):
            raise UsageError(f"{option} is {given!r:.80}. Pass a pattern such as 'model/*', or a list of them.")
        self.texts: list[str] = listed
        self._regexes = [re.compile(f"{fnmatch.translate(one)}|{fnmatch.translate(f'{one}/*')}") for one in listed]
        self._names: set[str] = set()
        #: The patterns that have matched a name so far.
        self.used: set[str] = set()

    def add(self, name: str) -> None:
        """Match this very name too, and its direct children."""
        self._names.add(name)

    def __bool__(self) -> bool:
        return bool(self.texts)

    def __contains__(self, name: str) -> bool:
        if not self.texts:
            return False
        if name in self._names or name.rpartition("/")[0] in self._names:
            return True
        hits = [
            text for text, regex in zip(self.texts, self._regexes, strict=True) if text == name or regex.match(name)
        ]
        self.used.update(hits)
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
    if not rename:
        return None

    def whole_words(old: str) -> str:
        before = "" if old[:1] in ("/", ".") else r"(?<![^/.])"
        after = "" if old[-1:] in ("/", ".") else r"(?![^/.])"
        return before + re.escape(old) + after

    pattern = re.compile("|".join(whole_words(old) for old in sorted(rename, key=len, reverse=True)))
    return lambda name: pattern.sub(lambda match: rename[match[0]], name)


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
        leaves[new] = _with_renamed_params(node, keys, rename) if keys[-1] == "param_groups" else node

    def build(keys: Keys) -> Node:
        if keys in leaves:
            return leaves[keys]
        return with_entries(likes[keys], ((key, build((*keys, key))) for key in children[keys]))

    return build(())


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
        return rename(name_of((*keys[:-1], "state", param, "step"))).rpartition("state/")[2].removesuffix("/step")

    return [group | {"params": list(map(follow, group["params"]))} for group in groups]
