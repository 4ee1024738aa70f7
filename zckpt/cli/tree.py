"""A checkpoint's tensors as a tree that fits a screen or two: what repeats is folded, and deep levels are summed."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from zckpt.cli.text import Line, Page, numbers, size, table, typed
from zckpt.format.layouts import FlatLayout, Layout, MeshLayout
from zckpt.format.manifest import Manifest
from zckpt.format.ranks import RankList
from zckpt.plan.ownership import split_axes

_MOST_LINES = 56
# Up to this many tensors, every one gets a line with its whole name, if that fits.
_FEW = 24
_MOST_LEVELS = 32
# Levels end after a "/" or a ".", so the labels along a branch spell the name.
_LEVEL = re.compile("(?<=[/.])(?=.)")
_NUMBER = re.compile("(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_HEADER = ("tensor", "count", "type", "size", "split")


@dataclass
class _Branch:
    label: str
    tensors: int
    nbytes: int
    #: A tensor's type and split; None for a subtree.
    leaf: tuple[str, str] | None = None
    children: list["_Branch"] = field(default_factory=list)

    def signature(self) -> Hashable:
        return self.leaf, tuple((child.label, child.signature()) for child in self.children)


def split_text(layout: Layout, world_size: int) -> str:
    """How a tensor is divided, in a few characters: its number of regions along each axis."""
    if not isinstance(layout, MeshLayout):
        return f"{len(layout.regions)} {'flat' if isinstance(layout, FlatLayout) else 'boxes'}"
    if split_axes(layout):
        return "x".join(map(str, layout.cells))
    if layout.replicas == 1:
        return f"rank {RankList(layout.ranks)[0]}" if world_size > 1 else ""
    return "whole"


def tensor_lines(manifest: Manifest, names: Sequence[str], page: Page, *, everything: bool) -> list[Line]:
    splits = [split_text(layout, manifest.world_size) for layout in manifest.layouts]
    stored = {manifest.tensors[name].path: name for name in reversed(names)}
    leaves = []
    for name in names:
        info = manifest.tensors[name]
        is_tied = stored[info.path] != name
        leaf = typed(info.dtype, info.shape), "tied" if is_tied else splits[info.layout]
        leaves.append(_Branch(name, 1, 0 if is_tied else info.nbytes, leaf))
    if everything or (len(names) <= _FEW and max(map(len, names), default=0) <= (page.width or math.inf) - 40):
        rows = [_row("", leaf, 1) for leaf in leaves]
        return table(_HEADER, rows, "<><><", replace(page, width=None) if everything else page)
    top = _grow([(_LEVEL.split(leaf.label, _MOST_LEVELS), leaf) for leaf in leaves])
    lines = table(_HEADER, _fitted(top, page), "<><><", page)
    return [*lines, ("Name a subtree to see more of it; --all lists every tensor.", "dim")]


def _grow(items: list[tuple[list[str], _Branch]]) -> list[_Branch]:
    below: defaultdict[tuple[str, bool], list[tuple[list[str], _Branch]]] = defaultdict(list)
    for keys, leaf in items:
        below[keys[0], len(keys) == 1].append((keys[1:], leaf))
    branches = []
    for (key, is_leaf), inside in below.items():
        if is_leaf:
            branches.append(replace(inside[0][1], label=key))
        else:
            branches.append(_Branch(key, len(inside), sum(leaf.nbytes for _, leaf in inside), None, _grow(inside)))
    return _fold(branches)


def _joined(branch: _Branch, room: int) -> _Branch:
    """A subtree with one child shares its line, as long as there is room."""
    while len(branch.children) == 1 and len(label := branch.label + branch.children[0].label) <= room:
        branch = replace(branch, label=label, leaf=branch.children[0].leaf, children=branch.children[0].children)
    return branch


def _fold(branches: list[_Branch]) -> list[_Branch]:
    """Siblings that differ only in the numbers in their names become one."""
    alike: defaultdict[Hashable, list[_Branch]] = defaultdict(list)
    for branch in branches:
        alike[tuple(_NUMBER.split(branch.label)[::2]), branch.signature()].append(branch)
    return [
        replace(
            same[0],
            label=_pattern([one.label for one in same]),
            tensors=sum(one.tensors for one in same),
            nbytes=sum(one.nbytes for one in same),
        )
        for same in alike.values()
    ]


def _pattern(labels: list[str]) -> str:
    parts = [set(column) for column in zip(*map(_NUMBER.split, labels), strict=True)]
    # Braces promise every combination.
    is_complete = math.prod(map(len, parts)) == len(labels)
    texts = []
    for part in parts:
        if len(part) == 1:
            texts.append(part.pop())
        else:
            listed = numbers(map(int, part), Page(None, False), through="..")
            texts.append(f"{{{listed}}}" if is_complete and len(listed) <= 14 else "*")
    return "".join(texts)


def _depth(branches: list[_Branch]) -> int:
    return 1 + max((_depth(branch.children) for branch in branches if branch.children), default=0)


def _row(guide: str, branch: _Branch, times: int) -> list[Line]:
    kind, split = branch.leaf or ("", "")
    tensors = branch.tensors * times
    return [
        [(guide, "dim"), (branch.label, "" if branch.leaf else "bold")],
        (f"{tensors:,}" if tensors > 1 else "", "dim"),
        (kind, "cyan"),
        size(branch.nbytes * times) if split != "tied" else "",
        (split, "dim"),
    ]


def _fitted(top: list[_Branch], page: Page) -> list[list[Line]]:
    """Each top-level entry goes as deep as its share of the lines allows. What a short one leaves, the others get."""
    if len(top) > _FEW:
        return list(_rows(top, "", 1, _MOST_LINES, 1, page))

    def attempts(branch: _Branch) -> Iterator[list[list[Line]]]:
        for depth in range(_depth([branch]), 0, -1):
            yield from (list(_rows([branch], "", depth, most, 1, page)) for most in (_MOST_LINES, _FEW, 8))

    rows = [next(attempts(branch)) for branch in top]
    left = _MOST_LINES
    for done, at in enumerate(sorted(range(len(top)), key=lambda at: len(rows[at]))):
        share = left // (len(top) - done)
        rows[at] = next(attempt for attempt in attempts(top[at]) if len(attempt) <= share)
        left -= len(rows[at])
    return [row for own in rows for row in own]


def _rows(branches: list[_Branch], guide: str, depth: int, most: int, times: int, page: Page) -> Iterator[list[Line]]:
    """`times` is how often the folded subtrees above repeat these branches."""
    shown, rest = (branches, []) if len(branches) <= most else (branches[: most - 1], branches[most - 1 :])
    for branch in (_joined(one, (page.width or 100) - 44 - len(guide)) for one in shown):
        yield _row(guide, branch, times)
        if branch.children and depth > 1:
            copies = times * branch.tensors // sum(child.tensors for child in branch.children)
            yield from _rows(branch.children, guide + "  ", depth - 1, most, copies, page)
    if rest:
        label = f"{page.ellipsis} {len(rest):,} more"
        yield _row(guide, _Branch(label, sum(one.tensors for one in rest), sum(one.nbytes for one in rest)), times)
