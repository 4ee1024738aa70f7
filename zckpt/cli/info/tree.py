"""Tensors as a tree, in which what repeats is folded.

Names are cut into levels after each "/" and ".". Then, from the leaves up, siblings are folded into one branch if
their labels differ only in numbers and they hold the same: the same labels, types and splits, in whatever order.
So `h.0.`, `h.1.` and `h.2.` become `h.` with the one child `{0..2}.`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zckpt.cli.names import levels_of
from zckpt.cli.text import Page, numbers

# Only numbers that read back as they were written: without leading zeros.
_NUMBER = re.compile("(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
# A longer list of numbers in braces gives way to a "*".
_ROOM_FOR_NUMBERS = 14


class Columns(NamedTuple):
    """What the table says of a tensor, besides its name and size. Tensors fold only if they agree in it."""

    type: str = ""
    split: str = ""
    order: str = ""


@dataclass(frozen=True)
class Branch:
    """A tensor or a subtree, or several alike."""

    label: str
    #: Of all that is folded into it. Its children describe just one of those.
    tensors: int
    nbytes: int
    #: None for a subtree.
    columns: Columns | None = None
    children: list["Branch"] = field(default_factory=list)

    def contents(self) -> Hashable:
        """Equal for branches that hold the same, in whatever order."""
        return self.columns, frozenset((child.label, child.tensors, child.contents()) for child in self.children)

    def depth(self) -> int:
        """The number of levels, its own included."""
        return 1 + max((child.depth() for child in self.children), default=0)


def folded_tree(tensors: Iterable[Branch]) -> list[Branch]:
    """The top level of the tree of these tensors, each of which is labelled with its whole name."""
    return _grow([(levels_of(tensor.label), tensor) for tensor in tensors])


def _grow(tensors: list[tuple[list[str], Branch]]) -> list[Branch]:
    """Each tensor comes with the levels of its name that are left."""
    groups: defaultdict[tuple[str, bool], list[tuple[list[str], Branch]]] = defaultdict(list)
    for (label, *rest), tensor in tensors:
        is_subtree = bool(rest)
        groups[label, is_subtree].append((rest, tensor))
    branches = []
    for (label, is_subtree), members in groups.items():
        if is_subtree:
            nbytes = sum(tensor.nbytes for _, tensor in members)
            branches.append(Branch(label, len(members), nbytes, children=_grow(members)))
        else:
            [(_, tensor)] = members
            branches.append(replace(tensor, label=label))
    return _fold(branches)


def _fold(siblings: list[Branch]) -> list[Branch]:
    groups: defaultdict[Hashable, list[Branch]] = defaultdict(list)
    for branch in siblings:
        text_between_numbers = tuple(_NUMBER.split(branch.label)[::2])
        groups[text_between_numbers, branch.contents()].append(branch)
    return [
        replace(
            alike[0],
            label=_common_label([branch.label for branch in alike]),
            tensors=sum(branch.tensors for branch in alike),
            nbytes=sum(branch.nbytes for branch in alike),
        )
        for alike in groups.values()
    ]


def _common_label(labels: list[str]) -> str:
    """One label for several that differ only in numbers, such as "layer{1..4}."."""
    # What the labels have at each position: text, a number, text, and so on.
    choices = [set(pieces) for pieces in zip(*map(_NUMBER.split, labels), strict=True)]
    # Braces promise every combination, as in a shell.
    has_every_combination = math.prod(map(len, choices)) == len(labels)
    label = ""
    for pieces in choices:
        if len(pieces) == 1:
            label += pieces.pop()
            continue
        listed = numbers(map(int, pieces), Page(width=None, is_unicode=False), through="..")
        if has_every_combination and len(listed) <= _ROOM_FOR_NUMBERS:
            label += "{" + listed + "}"
        else:
            label += "*"
    return label
