"""One rank's share of a save: the chunks that it writes, and the slivers that it sends and receives."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeAlias

from zckpt.format.layouts import Layout
from zckpt.format.manifest import TensorInfo, stored
from zckpt.format.ranks import RankList
from zckpt.plan.authorship import Tables
from zckpt.plan.boxes import Box, Index, chunk_box, cut_by_chunks, position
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


class _Share(NamedTuple):
    """The elements that one region holds of a chunk, and that region's owners."""

    box: Box
    owners: tuple[int, ...]


_SharesByChunk: TypeAlias = dict[Index, list[_Share]]


def plan_duties(tables: Tables, rank: int) -> dict[str, list[Duty]]:
    """The duties for each stored tensor. Tensors, chunks and slivers come in an order that all ranks share."""
    # Many tensors are cut alike, so each of these is worked out once.
    own_boxes = cache(lambda layout: boxes_of(tables.layouts[layout], rank))
    shares = cache(lambda layout, chunks: _shared_chunks(tables.layouts[layout], chunks))
    known: dict[tuple[int, int, Index], list[Duty]] = {}
    duties = {}
    for name, info in stored(tables.tensors).items():
        key = info.layout, info.writers, info.chunks
        if key not in known:
            known[key] = _duties(info, own_boxes(info.layout), RankList(tables.writers[info.writers]), rank, shares)
        if known[key]:
            duties[name] = known[key]
    return duties


def _duties(
    info: TensorInfo, boxes: list[Box], writers: RankList, rank: int, shares_of: Callable[[int, Index], _SharesByChunk]
) -> list[Duty]:
    """The duties of a rank that owns these boxes of a tensor."""
    # One of the rank's parts of each chunk that it touches. If it has several, none is the whole chunk.
    own_parts = {index: part for box in boxes for index, part in cut_by_chunks(box, info.chunks, info.shape)}
    duties = []
    for index in sorted(own_parts):
        writer = writers[position(index, info.grid)]
        # The writer owns some of its chunk, so a chunk inside one region needs no look at other ranks.
        foreign = []
        if own_parts[index] != chunk_box(index, info.chunks, info.shape):
            foreign = [share for share in shares_of(info.layout, info.chunks)[index] if writer not in share.owners]
        # Of a sliver's owners, the first sends it.
        if writer == rank:
            receives = tuple(Sliver(share.box, share.owners[0]) for share in foreign)
            duties.append(Duty(index, writes=True, slivers=receives))
        else:
            sends = tuple(Sliver(share.box, writer) for share in foreign if share.owners[0] == rank)
            if sends:
                duties.append(Duty(index, writes=False, slivers=sends))
    return duties


def _shared_chunks(layout: Layout, chunks: Index) -> _SharesByChunk:
    """The shares of each chunk that several regions touch."""
    shares: _SharesByChunk = defaultdict(list)
    for box, owners in owned_boxes(layout):
        for index, part in cut_by_chunks(box, chunks, layout.shape):
            if part != chunk_box(index, chunks, layout.shape):
                shares[index].append(_Share(part, owners))
    return shares
