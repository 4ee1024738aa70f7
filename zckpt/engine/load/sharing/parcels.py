"""A parcel is the stored bytes of one turn, end to end: what one rank fetches at a time, and sends as one message.

It holds whole blocks, just as they are stored. So whoever gets it checks it against the checkpoint's own digests, and
need not trust the ranks that it came through.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zckpt.engine.chunks.fetch import Digest, Read, take_in
from zckpt.engine.chunks.source import Source
from zckpt.plan.sharing.routes import Route
from zckpt.plan.sharing.turns import Share


class _Part(NamedTuple):
    #: The stored bytes of one share, and where they begin in the parcel.
    stored: Read
    offset: int
    #: This rank's reads that lie in them.
    reads: Sequence[Read]

    def bytes_of(self, read: Read, parcel: memoryview) -> memoryview:
        start = self.offset + read.start - self.stored.start
        return parcel[start : start + read.stop - read.start]


@dataclass(frozen=True)
class Parcel:
    """One rank's view of a parcel."""

    parts: Sequence[_Part]
    route: Route
    nbytes: int
    #: Its size once compressed chunks are inflated.
    inflated_bytes: int

    @staticmethod
    def of(
        shares: Sequence[Share], reads_of: Mapping[Share | None, Sequence[Read]], route: Route, is_compressed: bool
    ) -> "Parcel":
        """The parcel of some shares, each of which this rank has reads in."""
        parts = []
        nbytes = 0
        for share in shares:
            reads = reads_of[share]
            stored = reads[0] if is_compressed else dataclasses.replace(reads[0], start=share.start, stop=share.stop)
            parts.append(_Part(stored, nbytes, reads))
            nbytes += stored.stop - stored.start
        return Parcel(parts, route, nbytes, sum(share.stop - share.start for share in shares))

    def reads(self) -> Iterator[Read]:
        """This rank's reads that the parcel serves."""
        for part in self.parts:
            yield from part.reads

    def fetch(self, source: Source, digest: Digest) -> memoryview:
        """Its checked bytes, from storage. Each call makes the same requests, so a spool can answer the second."""
        data = np.empty(self.nbytes, np.uint8).data
        source.fetch_stored([(part.stored, part.bytes_of(part.stored, data)) for part in self.parts], digest)
        return data

    def unpack(self, source: Source, data: memoryview) -> None:
        """Fill this rank's buffers. No block is copied before its XXH3 has been checked."""
        for part in self.parts:
            for read in part.reads:
                take_in(source, read, part.bytes_of(read, data), "xxh3", copy=True)
