"""The options that choose and rename what a load takes."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

from zckpt.engine.load.renaming import SEPARATOR, Rename, renamer
from zckpt.errors import UsageError

Globs: TypeAlias = str | Iterable[str]


class Patterns:
    """Shell-style patterns over names. One that matches a name also matches all that lies below it, after / or ."""

    def __init__(self, option: str, given: Globs | bool | None) -> None:
        """`option` names the argument in errors. True stands for all names; None and False for none."""
        listed = _as_list(given)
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
        hits = self._literals.intersection([name, *(name[: end.start()] for end in SEPARATOR.finditer(name))])
        hits.update(text for text, regex in self._globs.items() if regex.match(name))
        self.used |= hits
        return bool(hits)


def _as_list(given: Any) -> list[Any]:
    if given is True:
        return ["*"]
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [given] if given or isinstance(given, str) else []


class Selection:
    """The options of `zckpt.load` that say which entries it takes, and how far they may differ."""

    def __init__(
        self,
        include: Globs | None = None,
        exclude: Globs | None = None,
        rename: Rename | None = None,
        cast: Globs | bool = False,
        pad: Globs | bool = False,
        *,
        strict: bool = True,
    ) -> None:
        self.strict = strict
        self.include = Patterns("include", include)
        self.exclude = Patterns("exclude", exclude)
        self.cast = Patterns("cast", cast)
        self.pad = Patterns("pad", pad)
        self._takes_all = include is None
        self.is_partial = include is not None or bool(self.exclude)
        self.rename = renamer(rename)

    def takes(self, name: str) -> bool:
        """Whether `include` and `exclude` let an entry of the state be loaded."""
        return (self._takes_all or name in self.include) and name not in self.exclude
