"""What each rank would read of a checkpoint at some world size. No chunk is read to find out."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from zckpt.engine.source import Source
from zckpt.format.layouts import Layout
from zckpt.format.manifest import Manifest
from zckpt.plan.boxes import Box, Index, chunks_touching, intersect, padded_chunk_box, volume, within
from zckpt.plan.ownership import owned_boxes
from zckpt.plan.reads import byte_ranges
from zckpt.plan.resplit import Target, resplit_all


@dataclass
class RankReads:
    rank: int
    #: The bytes of its elements, and those of the stored blocks that hold them.
    owned_bytes: int = 0
    read_bytes: int = 0
    chunks: int = 0


def layouts_at(manifest: Manifest, world_size: int) -> dict[str, Layout]:
    if world_size == manifest.world_size:
        return {name: manifest.layouts[info.layout] for name, info in manifest.tensors.items()}
    return resplit_all(manifest, Target.parse(world_size))


def forecast(source: Source, layouts: Mapping[str, Layout], world_size: int) -> list[RankReads]:
    """For the tensors that `layouts` names. Only compressed chunks need the index, for their lengths."""
    manifest = source.manifest
    # A model has thousands of tensors but few geometries, and each is worked out once.
    alike: defaultdict[tuple[Layout, Index, int], dict[str, str]] = defaultdict(dict)
    for name, layout in layouts.items():
        info = manifest.tensors[name]
        alike[layout, info.chunks, info.itemsize][info.path] = name
    ranks = [RankReads(rank) for rank in range(world_size)]
    for (layout, chunks, itemsize), names in alike.items():
        needs = functools.cache(functools.partial(_needs, source, tuple(names.values()), chunks, itemsize))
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


def _needs(
    source: Source, names: tuple[str, ...], chunks: Index, itemsize: int, boxes: tuple[Box, ...]
) -> tuple[int, int]:
    """The stored bytes that hold these boxes of all the tensors, and how many chunks of each they lie in."""
    wanted: defaultdict[Index, list[Box]] = defaultdict(list)
    for box in boxes:
        for index in chunks_touching(box, chunks):
            extent = padded_chunk_box(index, chunks)
            if (common := intersect(box, extent)) is not None:
                wanted[index].append(within(common, extent))
    if source.manifest.compression:
        return sum(source.entry(name, index).length for name in names for index in wanted), len(wanted)
    block = source.manifest.block_size
    ranges = (span for inside in wanted.values() for span in byte_ranges(inside, chunks, itemsize, block, 1 << 40))
    return sum(stop - start for start, stop in ranges) * len(names), len(wanted)
