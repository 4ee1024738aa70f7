"""One rank's share of a save: the chunks that it writes, and the slivers that it sends and receives."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from zckpt.format.layouts import Layout
from zckpt.format.manifest import TensorInfo, stored
from zckpt.format.ranks import RankList
from zckpt.plan.authorship import Tables
from zckpt.plan.boxes import Box, Index, chunk_box, chunks_touching, intersect, position
from zckpt.plan.ownership import boxes_of, owned_boxes


@dataclass(frozen=True)
class Sliver:
    """Elements that their owner does not write. `peer` is the rank at the other end."""

    box: Box
    peer: int


@dataclass(frozen=True)
class Duty:
    """What a rank does for one chunk: it writes it, after receiving `slivers`, or it sends `slivers` to the writer."""

    index: Index
    writes: bool
    slivers: tuple[Sliver, ...] = ()


def plan_duties(tables: Tables, rank: int) -> dict[str, list[Duty]]:
    """The duties for each stored tensor. Tensors, chunks and slivers come in an order that all ranks share."""
    writers = [RankList(runs) for runs in tables.writers]
    mine = cache(lambda layout: boxes_of(tables.layouts[layout], rank))
    shared = cache(lambda layout, chunks: _shared_chunks(tables.layouts[layout], chunks))
    known: dict[tuple[int, int, Index], list[Duty]] = {}
    duties = {}
    for name, info in stored(tables.tensors).items():
        key = info.layout, info.writers, info.chunks
        if key not in known:
            known[key] = _duties(info, mine(info.layout), writers[info.writers], rank, shared)
        if known[key]:
            duties[name] = known[key]
    return duties


_Shares = dict[Index, list[tuple[Box, tuple[int, ...]]]]


def _duties(
    info: TensorInfo, boxes: list[Box], writers: RankList, rank: int, shared: Callable[[int, Index], _Shares]
) -> list[Duty]:
    grid = info.grid
    duties = {}
    for box in boxes:
        for index in chunks_touching(box, info.chunks):
            writer = writers[position(index, grid)]
            extent = chunk_box(index, info.chunks, info.shape)
            # The writer owns some of its chunk, so a chunk inside one region needs no look at other ranks.
            shares = [] if intersect(box, extent) == extent else shared(info.layout, info.chunks)[index]
            foreign = [(part, owners[0]) for part, owners in shares if writer not in owners]
            if writer == rank:
                duties[index] = Duty(index, True, tuple(Sliver(part, sender) for part, sender in foreign))
            elif sends := tuple(Sliver(part, writer) for part, sender in foreign if sender == rank):
                duties[index] = Duty(index, False, sends)
    return [duties[index] for index in sorted(duties)]


def _shared_chunks(layout: Layout, chunks: Index) -> _Shares:
    """For each chunk that several regions touch, each region's part of it and that region's owners."""
    shares: _Shares = defaultdict(list)
    for box, owners in owned_boxes(layout):
        for index in chunks_touching(box, chunks):
            extent = chunk_box(index, chunks, layout.shape)
            if (part := intersect(box, extent)) is not None and part != extent:
                shares[index].append((part, owners))
    return shares
