"""The tensors that a name on the command line stands for."""

import difflib
import fnmatch

from zckpt.engine.chunks.source import Source
from zckpt.errors import UsageError


def select(source: Source, name: str | None) -> list[str]:
    """That tensor, or else those below it, or else those that it matches as a pattern."""
    names = list(source.manifest.tensors)
    if name is None:
        return names
    if name in source.manifest.tensors:
        return [name]
    folder = name.removesuffix("/") + "/"
    if found := [one for one in names if one.startswith(folder)] or fnmatch.filter(names, name):
        return found
    near = [one for one in names if name in one][:3] or difflib.get_close_matches(name, names[:20_000])
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else "`zckpt info --all` lists the names."
    raise UsageError(f"{source.storage.url} has no tensor {name!r}. {hint}")
