"""`zckpt info` for one tensor."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from zckpt.cli.info.ownership_map import ownership_map
from zckpt.cli.info.subject import Subject
from zckpt.cli.text import Line, Page, count, fields, first_and_last, numbers, size, table, typed
from zckpt.engine.reader.checkpoint import Region, regions_of
from zckpt.format.manifest import Manifest
from zckpt.format.rank_copies import Held
from zckpt.format.ranks import RankList

T = TypeVar("T")


def tensor_sections(subject: Subject, name: str, page: Page) -> list[list[Line]]:
    """The tensor's properties, a map of its owners, and tables of its regions and of its rank copies."""
    manifest = subject.source.manifest
    info = manifest.tensors[name]
    layout = manifest.layouts[info.layout]
    regions = regions_of(layout)

    def row(region: Region) -> list[Line]:
        nbytes = math.prod(region.shape) * info.itemsize
        return [numbers(region.ranks, page, room=30), _as_index(region, info.shape), size(nbytes)]

    properties = _properties(manifest, name, regions, page)
    if subject.is_foreign:
        properties = [(label, text) for label, text in properties if label not in ("chunks", "writers", "array")]
    return [
        [(name, "bold"), *fields(properties, page)],
        ownership_map(info, layout, page, everything=subject.everything),
        excerpt_table(("ranks", "region", "size"), regions, row, "<<>", page, everything=subject.everything),
        _rank_copies(subject, name, page),
    ]


def _rank_copies(subject: Subject, name: str, page: Page) -> list[Line]:
    manifest = subject.source.manifest
    if name not in manifest.rank_copies:
        return []

    def row(held: Held) -> list[Line]:
        info = manifest.tensors[held.tensor]
        return [numbers(RankList(held.ranks), page, room=30), held.tensor, typed(info.dtype, info.shape)]

    header = ("ranks", "their own value", "type")
    return excerpt_table(header, manifest.rank_copies[name].held, row, "<<<", page, everything=subject.everything)


def excerpt_table(
    header: Sequence[str],
    items: Sequence[T],
    row: Callable[[T], list[Line]],
    align: str,
    page: Page,
    *,
    everything: bool,
) -> list[Line]:
    """A table with a row for each item, or without `everything`, for the first and last few."""
    gap: list[Line] = [page.ellipsis, *[""] * (len(header) - 1)]
    shown = items if everything else first_and_last(items, 6, 2)
    return table(header, [gap if item is None else row(item) for item in shown], align, page)


def _properties(manifest: Manifest, name: str, regions: list[Region], page: Page) -> list[tuple[str, str]]:
    info = manifest.tensors[name]
    owners = {rank for region in regions for rank in region.ranks}
    tied = [other for other, other_info in manifest.tensors.items() if other_info.path == info.path and other != name]
    pairs = [
        ("type", f"{typed(info.dtype, info.shape)}, {size(info.nbytes)}"),
        ("chunks", f"{math.prod(info.grid):,} of {list(info.chunks)}, {size(info.chunk_bytes)} each"),
        ("owners", f"{len(owners):,} of {count(manifest.world_size, 'rank')}, in {count(len(regions), 'region')}"),
        ("writers", numbers(RankList(manifest.writers[info.writers]), page, room=60) or "none"),
    ]
    if info.order:
        pairs.append(("order", f"axes {', '.join(map(str, info.order))} in memory, outermost first"))
    if tied:
        pairs.append(("tied to", ", ".join(tied)))
    if not manifest.packed:
        pairs.append(("array", manifest.key(info.path)))
    return pairs


def _as_index(region: Region, shape: Sequence[int]) -> str:
    """Such as "[4:8, :]"."""
    terms = []
    for start, length, whole_length in zip(region.offset, region.shape, shape, strict=True):
        terms.append(":" if length == whole_length else f"{start}:{start + length}")
    return f"[{', '.join(terms)}]"
