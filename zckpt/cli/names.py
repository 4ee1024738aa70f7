"""Names on the command line: which tensors a pattern selects, and the order in which names are listed."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from zckpt.engine.load.selection import Patterns
from zckpt.engine.reader.display import natural_key, similar_names
from zckpt.engine.saved.state import SavedState
from zckpt.errors import UsageError
from zckpt.format.manifest import Manifest

T = TypeVar("T")

_LEVEL_END = re.compile("(?<=[/.])(?=.)")
_MOST_LEVELS = 32
_DIGITS = re.compile("[0-9]+")


def select(source: SavedState, pattern: str | None) -> list[str]:
    """The tensors that a TENSOR argument stands for, in natural order; without one, all.

    A rank copy is selected only by its exact name. Raises UsageError if a pattern selects nothing.
    """
    names = list(source.manifest.state_tensors())
    if pattern is None:
        return in_natural_order(names)
    if pattern in source.manifest.tensors:
        return [pattern]
    return in_natural_order(matching(pattern, names, f"{source.url} has no tensor"))


def matching(pattern: str, names: list[str], complaint: str) -> list[str]:
    """The names that match a pattern most closely. If none does, raises a UsageError that begins with `complaint`."""
    if pattern in names:
        return [pattern]
    found = _named_directly(pattern, names)
    if not found:
        # `info` prints a subtree with the separator that follows it, and people paste that.
        patterns = Patterns("TENSOR", [pattern, pattern.rstrip("/.")])
        found = [name for name in names if name in patterns]
    if not found:
        similar = similar_names(pattern, names)
        hint = f"Did you mean {' or '.join(map(repr, similar))}?" if similar else "`zckpt info --all` lists the names."
        raise UsageError(f"{complaint} {pattern!r}. {hint}")
    return found


def _named_directly(pattern: str, names: list[str]) -> list[str]:
    """The closest of a pattern's matches: all that is in the dict of that name, or else the names that it spells out.

    So `*.weight` leaves out `optim/state/fc.weight/step`, which lies only below a match.
    """
    prefix = pattern.removesuffix("/") + "/"
    return [name for name in names if name.startswith(prefix)] or fnmatch.filter(names, pattern)


def with_rank_copies(manifest: Manifest, names: list[str]) -> list[str]:
    """These tensors, each followed by the copies that hold other ranks' values of it."""
    found = []
    for name in names:
        if name in manifest.rank_copies:
            found += [held.tensor for held in manifest.rank_copies[name].held]  # the first is `name`
        else:
            found.append(name)
    return found


def levels_of(name: str) -> list[str]:
    """Cut a name after each "/" and ".", so that the pieces spell it: "model/", "h.", "0.", "bias"."""
    return _LEVEL_END.split(name, _MOST_LEVELS)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Gather the names of each subtree, and sort the siblings that differ only in numbers: h.2 comes before h.10.

    Such siblings only trade places with one another. So a model that was saved in the order of its layers keeps that
    order (conv1, bn1, conv2, bn2), where sorting by letters would lose it.
    """
    return list(_ordered([levels_of(name) for name in names], depth=0))


def ordered_by_name(items: Sequence[T], name_of: Callable[[T], str]) -> list[T]:
    """The items, with their names in natural order."""
    positions = {name: position for position, name in enumerate(in_natural_order(map(name_of, items)))}
    return sorted(items, key=lambda item: positions[name_of(item)])


def _ordered(names: list[list[str]], depth: int) -> Iterator[str]:
    """`names` are given as their levels, and agree in the first `depth` of those."""
    if len(names) == 1:
        yield "".join(names[0])
        return
    subtrees: defaultdict[str, list[list[str]]] = defaultdict(list)
    for levels in names:
        if len(levels) == depth:
            yield "".join(levels)
        else:
            subtrees[levels[depth]].append(levels)

    # For each label with its numbers blanked out, the labels of that form; the least comes last, to be popped first.
    queues: defaultdict[str, list[str]] = defaultdict(list)
    for label in sorted(subtrees, key=natural_key, reverse=True):
        queues[_DIGITS.sub("0", label)].append(label)
    for label in subtrees:
        next_label = queues[_DIGITS.sub("0", label)].pop()
        yield from _ordered(subtrees[next_label], depth + 1)
