"""Turn each rank's own readings into ones that all ranks carry out together."""

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from zckpt.engine.chunks.fetch import Read
from zckpt.engine.chunks.source import ChunkReading
from zckpt.engine.load.sharing.needs import pool_needs
from zckpt.engine.load.sharing.parcels import Parcel
from zckpt.engine.load.sharing.reading import SharedReading
from zckpt.engine.ranks.team import Team
from zckpt.engine.saved.state import Reading, Verify
from zckpt.plan.boxes import Index
from zckpt.plan.sharing.routes import route_of
from zckpt.plan.sharing.turns import Need, Share, Turn, plan_turns

# What a range costs beside its bytes, in bytes: a file or a request of its own, or just its place in a pack.
_FILE_OVERHEAD = 256 << 10
_PACKED_OVERHEAD = 16 << 10


def divide(team: Team, phase: str, readings: Sequence[Reading], verify: Verify, share_reads: bool) -> list[Reading]:
    """The readings, with each block that several ranks need in the charge of one. A vote on `phase` must come next.

    A block counts as checked only once that vote is over. With `share_reads`, every rank must fill or copy each
    reading, with nothing that could fail between the vote before and that call.
    """
    own = [reading for reading in readings if isinstance(reading, ChunkReading)]
    # Another format has no blocks, and a fast load has no SHA-256 to divide.
    if team.size == 1 or not own or (verify == "fast" and not share_reads):
        return list(readings)
    needs = pool_needs(team, phase, own[0].source.manifest, [reading.wanted for reading in own])
    divided = _with_shared_reads if share_reads else _with_shared_checks

    def divide_all() -> list[Reading]:
        return [divided(team, *pair) for pair in zip(own, needs, strict=True)]

    # No rank may enter an exchange that another has failed to plan.
    return team.each(phase, divide_all) if share_reads else team.prepare(phase, divide_all)


def _with_shared_checks(team: Team, reading: ChunkReading, needs: list[Need]) -> Reading:
    """This rank reads all that it needs, and checks just the XXH3 of what is in another's charge."""
    others = [turn for turn in _turns(team, reading, needs) if turn.rank != team.rank]
    if not others:
        return reading
    reads = [
        read if share is None else dataclasses.replace(read, digest="xxh3") for read, share in _cut(reading, others)
    ]
    return ChunkReading(reading.source, reading.wanted, reads)


def _with_shared_reads(team: Team, reading: ChunkReading, needs: list[Need]) -> Reading:
    turns = _turns(team, reading, needs)
    reads_of: defaultdict[Share | None, list[Read]] = defaultdict(list)
    for read, share in _cut(reading, turns):
        reads_of[share].append(read)
    is_compressed = reading.source.manifest.compression is not None
    parcels = [Parcel.of(turn.shares, reads_of, route_of(turn, team.rank), is_compressed) for turn in turns]
    private = ChunkReading(reading.source, reading.wanted, reads_of[None])
    return SharedReading(team.communicator, private, parcels, reading.nbytes)


def _turns(team: Team, reading: ChunkReading, needs: list[Need]) -> list[Turn]:
    return plan_turns(needs, team.rank, _PACKED_OVERHEAD if reading.source.manifest.packed else _FILE_OVERHEAD)


def _cut(reading: ChunkReading, turns: list[Turn]) -> Iterator[tuple[Read, Share | None]]:
    """The reads, cut at the edges of the turns' shares. Each part comes with the share that it lies in, if any."""
    by_chunk: defaultdict[tuple[str, Index], list[Share]] = defaultdict(list)
    for share in sorted(share for turn in turns for share in turn.shares):
        by_chunk[share.path, share.chunk].append(share)
    for read in reading.reads:
        shares = by_chunk.get((read.info.path, read.entry.chunk))
        if not shares:
            yield read, None
        elif reading.source.manifest.compression:
            yield read, shares[0]
        else:
            yield from _cut_read(read, shares)


def _cut_read(read: Read, shares: list[Share]) -> Iterator[tuple[Read, Share | None]]:
    """`shares` are those of the read's chunk, in ascending order."""
    start = read.start
    following = bisect.bisect_right(shares, start, key=lambda share: share.stop)
    while start < read.stop:
        share = None
        if following == len(shares):
            stop = read.stop
        elif start < shares[following].start:
            stop = min(read.stop, shares[following].start)
        else:
            share = shares[following]
            stop = min(read.stop, share.stop)
            following += 1
        is_whole = (start, stop) == (read.start, read.stop)
        yield (read if is_whole else dataclasses.replace(read, start=start, stop=stop)), share
        start = stop
