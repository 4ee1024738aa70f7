"""Layouts: which ranks own which regions of a tensor."""

import math
from typing import TypeAlias

from msgspec import Struct

from zckpt.format.limits import MAX_OWNERS, Positive, Shape, Size
from zckpt.format.ranks import RankList, Runs


class MeshLayout(Struct, frozen=True, tag_field="kind", tag="mesh"):
    """Each axis is cut into cells, given as (length, count) runs. `ranks` is in C order of (replica, *cell)."""

    shape: Shape
    cuts: tuple[tuple[tuple[Size, Positive], ...], ...]
    replicas: Positive
    ranks: Runs

    @property
    def cells(self) -> tuple[int, ...]:
        """The number of cells along each axis."""
        return tuple(sum(count for _, count in axis) for axis in self.cuts)


class OwnedBox(Struct, frozen=True):
    """A box of a tensor, and the ranks that hold it."""

    offset: Shape
    shape: Shape
    ranks: Runs


class BoxLayout(Struct, frozen=True, tag_field="kind", tag="boxes"):
    """Any boxes that cover the tensor without overlap."""

    shape: Shape
    regions: tuple[OwnedBox, ...]


class OwnedSpan(Struct, frozen=True):
    """A range of elements, and the ranks that hold it."""

    start: Size
    length: Size
    ranks: Runs


class FlatLayout(Struct, frozen=True, tag_field="kind", tag="flat"):
    """Ranges of the tensor's elements in C order."""

    shape: Shape
    regions: tuple[OwnedSpan, ...]


Layout: TypeAlias = MeshLayout | BoxLayout | FlatLayout


def check_layout(layout: Layout, world_size: int) -> None:
    """Raise ValueError unless the layout stays inside its tensor and its world."""
    if isinstance(layout, MeshLayout):
        _check_mesh(layout)
    else:
        _check_regions(layout)
    if count_owners(layout) > MAX_OWNERS:
        raise ValueError(f"it has more owners than the limit of {MAX_OWNERS}")
    if not all(ranks.length and ranks.all_below(world_size) for ranks in owners_of(layout)):
        raise ValueError(f"a region has no owner, or one outside the {world_size} ranks")


def count_owners(layout: Layout) -> int:
    """A rank counts once for each region that it owns."""
    return sum(ranks.length for ranks in owners_of(layout))


def owners_of(layout: Layout) -> list[RankList]:
    """The layout's rank lists: a mesh has one, and any other kind one for each region."""
    if isinstance(layout, MeshLayout):
        return [RankList(layout.ranks)]
    return [RankList(region.ranks) for region in layout.regions]


def _check_mesh(layout: MeshLayout) -> None:
    lengths = tuple(sum(length * count for length, count in axis) for axis in layout.cuts)
    if lengths != layout.shape:
        raise ValueError("its cuts do not add up to its shape")
    if not all(layout.cuts) or RankList(layout.ranks).length != layout.replicas * math.prod(layout.cells):
        raise ValueError("it does not have one rank for each replica of each cell")


def _check_regions(layout: BoxLayout | FlatLayout) -> None:
    size = math.prod(layout.shape)
    if isinstance(layout, FlatLayout):
        are_inside = all(span.start + span.length <= size for span in layout.regions)
        covered = sum(span.length for span in layout.regions)
    else:
        are_inside = all(_lies_inside(box, layout.shape) for box in layout.regions)
        covered = sum(math.prod(box.shape) for box in layout.regions)
    if not are_inside:
        raise ValueError("a region lies outside its shape")
    if covered != size:
        raise ValueError("its regions do not add up to its shape")


def _lies_inside(box: OwnedBox, shape: tuple[int, ...]) -> bool:
    if not len(box.offset) == len(box.shape) == len(shape):
        return False
    return all(start + length <= size for start, length, size in zip(box.offset, box.shape, shape, strict=True))
