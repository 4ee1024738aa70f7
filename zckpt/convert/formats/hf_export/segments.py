"""Who writes which bytes of a file. There is no I/O here, and every rank computes the same answer.

A file is cut into *segments* of at most one window. Each has one writer, which writes it in one call. The cuts follow
the starts of the ranks' regions, but only to the nearest multiple of `ALIGNMENT`: a client of NFS sends whole pages,
so two machines that wrote into one page could undo each other's bytes.

A segment's writer is the rank that holds most of it, and the others send it the rest. With shards of rows, that is a
sliver at either end. With shards of columns it is their part of each row, which spares the file a call for each.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zckpt.convert.formats.hf_export.catalog import Region, Spec
from zckpt.engine.state.buffers import WINDOW
from zckpt.format.dtypes import ITEMSIZE
from zckpt.plan.boxes import Box, bounding_span, intersect, position, span_boxes, volume

#: The largest page of any machine in use.
ALIGNMENT = 64 << 10


class Entry(NamedTuple):
    """A tensor at its place in a file."""

    spec: Spec
    start: int
    regions: Sequence[Region]

    def offset_of(self, box: Box) -> int:
        """Where in the file the first element of a box lies."""
        corner = [start for start, _ in box]
        return self.start + position(corner, self.spec.shape) * ITEMSIZE[self.spec.dtype]


class Part(NamedTuple):
    """The elements of one region that lie in one segment."""

    entry: Entry
    region: Region
    box: Box

    @property
    def nbytes(self) -> int:
        """The size of its elements together."""
        return volume(self.box) * ITEMSIZE[self.entry.spec.dtype]

    def source(self, writer: int) -> int:
        """The rank whose memory it comes from."""
        owners = self.region.owners
        if writer in owners:
            return writer
        return owners[writer % len(owners)]


class Segment(NamedTuple):
    """A range of a file's bytes, the parts that fill it, and the rank that writes it."""

    start: int
    stop: int
    parts: list[Part]
    writer: int


def segments(entries: Sequence[Entry], written: Counter[int]) -> Iterator[Segment]:
    """The segments of a file, whose entries lie end to end. `written` counts each rank's bytes, over all files."""
    cuts = _cuts(entries)
    unfinished: dict[int, list[Part]] = defaultdict(list)
    for entry in entries:
        for region in entry.regions:
            for number, part in _parts(entry, region, cuts):
                unfinished[number].append(part)
        for number in sorted(unfinished):
            start, stop = cuts[number : number + 2]
            if stop <= entry.start + entry.spec.nbytes:
                parts = unfinished.pop(number)
                writer = _choose_writer(parts, written)
                written[writer] += stop - start
                yield Segment(start, stop, parts, writer)


def _cuts(entries: Sequence[Entry]) -> list[int]:
    """Where segments begin, and the end of the file."""
    size = entries[-1].start + entries[-1].spec.nbytes
    cuts = set(range(0, size, WINDOW))
    for entry in entries:
        for region in entry.regions:
            cuts.add(round(entry.offset_of(region.box) / ALIGNMENT) * ALIGNMENT)
    return [*sorted(cut for cut in cuts if cut < size), size]


def _parts(entry: Entry, region: Region, cuts: Sequence[int]) -> Iterator[tuple[int, Part]]:
    """A region, cut at the segments' ends, with the number of each part's segment."""
    shape, itemsize = entry.spec.shape, ITEMSIZE[entry.spec.dtype]
    first, last = bounding_span(region.box, shape)
    first_segment = bisect.bisect_right(cuts, entry.start + first * itemsize) - 1
    end_segment = bisect.bisect_left(cuts, entry.start + last * itemsize)
    for number in range(first_segment, end_segment):
        start = max(first, (cuts[number] - entry.start) // itemsize)
        stop = min(last, (cuts[number + 1] - entry.start) // itemsize)
        for box in span_boxes((start, stop), shape):
            common = intersect(box, region.box)
            if common is not None:
                yield number, Part(entry, region, common)


def _choose_writer(parts: Sequence[Part], written: Counter[int]) -> int:
    """Of the ranks that hold about as much as any, the one with least to write so far. So replicas take turns."""
    held: Counter[int] = Counter()
    for part in parts:
        held.update(dict.fromkeys(part.region.owners, part.nbytes))
    enough = 0.75 * max(held.values())
    candidates = [rank for rank, nbytes in held.items() if nbytes >= enough]
    return min(candidates, key=lambda rank: (written[rank], rank))
