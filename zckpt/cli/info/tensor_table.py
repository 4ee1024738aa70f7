"""The table of tensors: a row for each if they are few, and otherwise as much of their tree as fits a screen or two."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from zckpt.cli.info.tree import Branch, Columns, folded_tree
from zckpt.cli.text import Line, Page, size, table, typed
from zckpt.format.layouts import BoxLayout, FlatLayout, Layout
from zckpt.format.manifest import Manifest
from zckpt.format.ranks import RankList
from zckpt.plan.ownership import split_axes

_HEADER = ("tensor", "count", "type", "size", "split", "order")
_ALIGNMENT = "<><><<"
_MOST_ROWS = 56
# Up to this many tensors, every one gets a row with its whole name, if that fits.
_FEW = 24
# About how much of a row all columns but the first take, in a plain list and in a tree.
_OTHER_COLUMNS_OF_LIST = 40
_OTHER_COLUMNS_OF_TREE = 44
_TIED = "tied"

_Row = list[Line]


def tensor_lines(manifest: Manifest, names: Sequence[str], page: Page, *, everything: bool) -> list[Line]:
    """The table of these tensors. With `everything`, each has its own row, and no name is shortened."""
    tensors = _as_branches(manifest, names)
    if everything:
        page = replace(page, width=None)
    room_for_names = (page.width or math.inf) - _OTHER_COLUMNS_OF_LIST
    if everything or (len(names) <= _FEW and all(len(name) <= room_for_names for name in names)):
        return table(_HEADER, [_row(tensor) for tensor in tensors], _ALIGNMENT, page)
    lines = table(_HEADER, _fitted_rows(folded_tree(tensors), page), _ALIGNMENT, page)
    return [*lines, ("Name a subtree to see more of it; --all lists every tensor.", "dim")]


def _as_branches(manifest: Manifest, names: Sequence[str]) -> list[Branch]:
    splits = [_split_text(layout, manifest.world_size) for layout in manifest.layouts]
    seen_paths = set()
    branches = []
    for name in names:
        info = manifest.tensors[name]
        columns = Columns(typed(info.dtype, info.shape), splits[info.layout], ",".join(map(str, info.order)))
        if name in manifest.rank_copies:
            columns = columns._replace(split="by rank")
        if info.path in seen_paths:
            branches.append(Branch(name, tensors=1, nbytes=0, columns=columns._replace(split=_TIED)))
        else:
            branches.append(Branch(name, tensors=1, nbytes=info.nbytes, columns=columns))
        seen_paths.add(info.path)
    return branches


def _split_text(layout: Layout, world_size: int) -> str:
    """How a tensor is divided among ranks, in a few characters. docs/cli.md lists the forms."""
    if isinstance(layout, FlatLayout):
        return f"{len(layout.regions)} flat"
    if isinstance(layout, BoxLayout):
        return f"{len(layout.regions)} boxes"
    if split_axes(layout):
        return "x".join(map(str, layout.cells))
    if layout.replicas > 1:
        return "whole"
    if world_size > 1:
        return f"rank {RankList(layout.ranks)[0]}"
    return ""


def _row(branch: Branch, indent: str = "", repeats: int = 1) -> _Row:
    """`repeats` is how often the folded subtrees above the branch hold it."""
    columns = branch.columns or Columns()
    tensors = branch.tensors * repeats
    return [
        [(indent, "dim"), (branch.label, "" if branch.columns else "bold")],
        (f"{tensors:,}" if tensors > 1 else "", "dim"),
        (columns.type, "cyan"),
        "" if columns.split == _TIED else size(branch.nbytes * repeats),
        (columns.split, "dim"),
        (columns.order, "dim"),
    ]


def _fitted_rows(top: list[Branch], page: Page) -> list[_Row]:
    """Show each top-level branch in as much detail as its share of the rows allows.

    The shortest branch goes first, and what it leaves of its share is divided among the others.
    """
    if len(top) > _FEW:
        return list(_Detail(page, levels=1, siblings=_MOST_ROWS).rows(top))
    rows = [next(_ever_shorter_rows(branch, page)) for branch in top]
    shortest_first = sorted(range(len(top)), key=lambda position: len(rows[position]))
    rows_left = _MOST_ROWS
    for done, position in enumerate(shortest_first):
        share = rows_left // (len(top) - done)
        rows[position] = next(option for option in _ever_shorter_rows(top[position], page) if len(option) <= share)
        rows_left -= len(rows[position])
    return [row for rows_of_branch in rows for row in rows_of_branch]


def _ever_shorter_rows(branch: Branch, page: Page) -> Iterator[list[_Row]]:
    """The ways to show a branch, from the most detailed down to a single row."""
    for levels in range(branch.depth(), 0, -1):
        for siblings in (_MOST_ROWS, _FEW, 8):
            yield list(_Detail(page, levels, siblings).rows([branch]))


@dataclass(frozen=True)
class _Detail:
    """How much of a tree to show: so many levels, and so many rows for the children of one branch."""

    page: Page
    levels: int
    siblings: int

    def rows(self, branches: list[Branch], level: int = 0, repeats: int = 1) -> Iterator[_Row]:
        """The rows of these siblings and of what they hold."""
        indent = "  " * level
        shown = branches if len(branches) <= self.siblings else branches[: self.siblings - 1]
        room = (self.page.width or 100) - _OTHER_COLUMNS_OF_TREE - len(indent)
        for branch in shown:
            branch = _joined_with_only_child(branch, room)
            yield _row(branch, indent, repeats)
            if branch.children and level + 1 < self.levels:
                folded = branch.tensors // sum(child.tensors for child in branch.children)
                yield from self.rows(branch.children, level + 1, repeats * folded)

        hidden = branches[len(shown) :]
        if hidden:
            label = f"{self.page.ellipsis} {len(hidden):,} more"
            rest = Branch(label, sum(one.tensors for one in hidden), sum(one.nbytes for one in hidden))
            yield _row(rest, indent, repeats)


def _joined_with_only_child(branch: Branch, room: int) -> Branch:
    """A subtree with one child shares its row, as long as their labels fit in `room`."""
    while len(branch.children) == 1:
        [child] = branch.children
        if len(branch.label + child.label) > room:
            break
        branch = replace(branch, label=branch.label + child.label, columns=child.columns, children=child.children)
    return branch
