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
        return tuple(sum(count for _, count in axis) for axis in self.cuts)


class OwnedBox(Struct, frozen=True):
    offset: Shape
    shape: Shape
    ranks: Runs


class BoxLayout(Struct, frozen=True, tag_field="kind", tag="boxes"):
    shape: Shape
    regions: tuple[OwnedBox, ...]


class OwnedSpan(Struct, frozen=True):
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
        if tuple(sum(length * count for length, count in axis) for axis in layout.cuts) != layout.shape:
            raise ValueError("its cuts do not add up to its shape")
        if not all(layout.cuts) or RankList(layout.ranks).length != layout.replicas * math.prod(layout.cells):
            raise ValueError("it does not have one rank for each replica of each cell")
    else:
        if not all(_lies_inside(region, layout.shape) for region in layout.regions):
            raise ValueError("a region lies outside its shape")
        sizes = (one.length if isinstance(one, OwnedSpan) else math.prod(one.shape) for one in layout.regions)
        if sum(sizes) != math.prod(layout.shape):
            raise ValueError("its regions do not add up to its shape")
    if count_owners(layout) > MAX_OWNERS:
        raise ValueError(f"it has more owners than the limit of {MAX_OWNERS}")
    if not all(ranks.length and ranks.all_below(world_size) for ranks in _owners(layout)):
        raise ValueError(f"a region has no owner, or one outside the {world_size} ranks")


def count_owners(layout: Layout) -> int:
    """A rank counts once for each region that it owns."""
    return sum(ranks.length for ranks in _owners(layout))


def _owners(layout: Layout) -> list[RankList]:
    return [RankList(one.ranks) for one in ([layout] if isinstance(layout, MeshLayout) else layout.regions)]


def _lies_inside(region: OwnedBox | OwnedSpan, shape: tuple[int, ...]) -> bool:
    if isinstance(region, OwnedSpan):
        return region.start + region.length <= math.prod(shape)
    return len(region.offset) == len(region.shape) == len(shape) and all(
        start + length <= size for start, length, size in zip(region.offset, region.shape, shape, strict=True)
    )
