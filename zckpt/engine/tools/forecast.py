"""What each rank would read of a checkpoint at some world size. No chunk is read to find out."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from zckpt.engine.chunks.source import Source
from zckpt.engine.reader import claims
from zckpt.format.layouts import Layout
from zckpt.format.limits import MAX_INTEGER
from zckpt.plan.boxes import Box, Index, volume
from zckpt.plan.ownership import owned_boxes
from zckpt.plan.reads import plan_stretches


@dataclass
class RankReads:
    """What one rank owns of the tensors, and what it must read to get that."""

    rank: int
    #: The bytes of its elements, and those of the stored blocks that hold them.
    owned_bytes: int = 0
    read_bytes: int = 0
    chunks: int = 0


class _Geometry(NamedTuple):
    """Tensors that agree in this are read alike."""

    layout: Layout
    chunks: Index
    itemsize: int


def forecast(source: Source, layouts: Mapping[str, Layout], world_size: int) -> list[RankReads]:
    """For the tensors that `layouts` names. The index is read only for compressed chunks, and to check huge claims."""
    # A model has thousands of tensors but few geometries, and each is worked out once.
    groups: defaultdict[_Geometry, dict[str, str]] = defaultdict(dict)
    for name, layout in layouts.items():
        claims.check_before_listing_chunks(source, name)
        info = source.manifest.tensors[name]
        groups[_Geometry(layout, info.chunks, info.itemsize)][info.path] = name  # tied tensors count once

    ranks = [RankReads(rank) for rank in range(world_size)]
    for geometry, name_by_path in groups.items():
        names = list(name_by_path.values())
        for boxes, owners in _ranks_by_share(geometry.layout).items():
            owned_bytes = sum(map(volume, boxes)) * geometry.itemsize * len(names)
            read_bytes, chunks = _cost_of_reading(source, names, boxes)
            for rank in owners:
                ranks[rank].owned_bytes += owned_bytes
                ranks[rank].read_bytes += read_bytes
                ranks[rank].chunks += chunks
    return ranks


def _ranks_by_share(layout: Layout) -> dict[tuple[Box, ...], list[int]]:
    """Each distinct set of boxes that a rank owns, with the ranks that own just those."""
    boxes_by_rank: defaultdict[int, list[Box]] = defaultdict(list)
    for box, owners in owned_boxes(layout):
        for rank in set(owners):
            boxes_by_rank[rank].append(box)
    ranks: defaultdict[tuple[Box, ...], list[int]] = defaultdict(list)
    for rank, boxes in boxes_by_rank.items():
        ranks[tuple(boxes)].append(rank)
    return ranks


def _cost_of_reading(source: Source, names: list[str], boxes: tuple[Box, ...]) -> tuple[int, int]:
    """The stored bytes, and the number of chunks, that hold these boxes of all these tensors of one geometry."""
    manifest = source.manifest
    info = manifest.tensors[names[0]]
    stretches = plan_stretches(boxes, info.shape, info.chunks, info.itemsize, manifest.block_of(info), MAX_INTEGER)
    touched = {stretch.chunk for stretch in stretches}
    if manifest.compression:
        nbytes = sum(source.entry(name, index).length for name in names for index in touched)
    else:
        nbytes = sum(stretch.stop - stretch.start for stretch in stretches) * len(names)
    return nbytes, len(touched) * len(names)
