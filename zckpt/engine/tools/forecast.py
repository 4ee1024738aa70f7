"""What each rank would read of a checkpoint at some world size. No chunk is read to find out."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from zckpt.engine.chunks.source import Source
from zckpt.format.layouts import Layout
from zckpt.format.limits import MAX_INTEGER
from zckpt.plan.boxes import Box, Index, volume
from zckpt.plan.ownership import owned_boxes
from zckpt.plan.reads import plan_stretches


@dataclass
class RankReads:
    rank: int
    #: The bytes of its elements, and those of the stored blocks that hold them.
    owned_bytes: int = 0
    read_bytes: int = 0
    chunks: int = 0


def forecast(source: Source, layouts: Mapping[str, Layout], world_size: int) -> list[RankReads]:
    """For the tensors that `layouts` names. Only compressed chunks need the index, for their lengths."""
    manifest = source.manifest
    # A model has thousands of tensors but few geometries, and each is worked out once.
    alike: defaultdict[tuple[Layout, Index, int], dict[str, str]] = defaultdict(dict)
    for name, layout in layouts.items():
        info = manifest.tensors[name]
        alike[layout, info.chunks, info.itemsize][info.path] = name
    ranks = [RankReads(rank) for rank in range(world_size)]
    for (layout, _, itemsize), names in alike.items():
        needs = functools.cache(functools.partial(_needs, source, tuple(names.values())))
        for rank, boxes in _boxes_by_rank(layout).items():
            read_bytes, touched = needs(tuple(boxes))
            ranks[rank].owned_bytes += sum(map(volume, boxes)) * itemsize * len(names)
            ranks[rank].read_bytes += read_bytes
            ranks[rank].chunks += touched * len(names)
    return ranks


def _boxes_by_rank(layout: Layout) -> dict[int, list[Box]]:
    found: defaultdict[int, list[Box]] = defaultdict(list)
    for box, owners in owned_boxes(layout):
        for rank in set(owners):
            found[rank].append(box)
    return found


def _needs(source: Source, names: tuple[str, ...], boxes: tuple[Box, ...]) -> tuple[int, int]:
    """The stored bytes that hold these boxes of all the tensors, and how many chunks of each they lie in."""
    manifest, info = source.manifest, source.manifest.tensors[names[0]]
    stretches = plan_stretches(boxes, info.shape, info.chunks, info.itemsize, manifest.block_of(info), MAX_INTEGER)
    touched = {one.chunk for one in stretches}
    if manifest.compression:
        return sum(source.entry(name, index).length for name in names for index in touched), len(touched)
    return sum(one.stop - one.start for one in stretches) * len(names), len(touched)
