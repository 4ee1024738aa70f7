"""A step of the local tier as a saved state: each block comes from the first place that has it intact.

| A read's first place | The quick way |
|---|---|
| This node, the directory or the mirror | `chunks.fetch`, as in any load |
| Another node | To check, that node hashes the blocks and sends the digests. To copy, it sends the blocks |

Whatever the quick way fails at is *pieced together*: the places are asked in turn for the blocks that are still
lacking, and a block counts once it has its SHA-256. So two copies that are damaged in different blocks make one.

In an ordinary load, one SHA-256 check of a block serves all ranks, since they read the same file. Here they read
different copies. So XXH3 is enough only for a range whose SHA-256 this very rank has checked in the same place.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zckpt.engine.chunks.blocks import digests_of
from zckpt.engine.chunks.fetch import Digest, Read, fetch, hand_over, threads_for
from zckpt.engine.chunks.source import Source
from zckpt.engine.tier.nodes import Nodes
from zckpt.engine.tier.restoring.courier import Courier
from zckpt.engine.tier.restoring.faults import Fault, no_copy_error
from zckpt.engine.tier.restoring.holdings import Holdings
from zckpt.engine.tier.restoring.places import TIERS, Folder, OtherNode, OwnNode, Place, Range, SharedFolder, Tier
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.index import Entry
from zckpt.format.names import part_key
from zckpt.plan.boxes import Box
from zckpt.plan.sharing.turns import TURN_BYTES
from zckpt.storage.base import Storage
from zckpt.threads import run_all

# The most ranges in one question to another node.
_MOST_RANGES = 512
# The most bytes that one question has another node hash. None of them travel, and each question costs a round.
_HASHED_BYTES = 32 << 20
_NOTHING = memoryview(b"")


class _Order(NamedTuple):
    """Where to look for one writer's files."""

    #: This node and the others that have the writer's index part, and then the directory and the mirror.
    likely: list[Place]
    #: The other nodes that have some of the step. They may have lost just the part.
    unlikely: list[Place]


@dataclass
class _Puzzle:
    """A range that is being pieced together."""

    range: Range
    #: The SHA-256 of each block.
    expected: Sequence[str]
    needed_for: str
    data: memoryview
    #: The numbers of the blocks that no place has given yet.
    lacking: list[int]
    faults: list[Fault] = field(default_factory=list)
    served: Counter[Tier] = field(default_factory=Counter)

    @staticmethod
    def of(whole: Range, expected: Sequence[str], needed_for: str) -> "_Puzzle":
        return _Puzzle(whole, expected, needed_for, _NOTHING, list(range(len(expected))))

    def gap(self) -> Range:
        """From the first block that is lacking to the last."""
        file, start, stop, block = self.range
        return Range(file, start + self.lacking[0] * block, min(stop, start + (self.lacking[-1] + 1) * block), block)

    def fill(self, gap: memoryview, tier: Tier) -> None:
        """Keep the intact blocks of what a place has for the gap. The puzzle takes over that memory."""
        block, first = self.range.block, self.lacking[0]
        found = digests_of(gap, block, "sha256")
        intact = {number for number in self.lacking if found[number - first] == self.expected[number]}
        is_first = self.data is _NOTHING
        if is_first:  # so the gap is the whole range, and as a rule nothing is ever copied
            self.data = gap
        for number in intact:
            piece = gap[(number - first) * block :][:block]
            if not is_first:
                self.data[number * block : number * block + len(piece)] = piece
            self.served[tier] += len(piece)
        self.lacking = [number for number in self.lacking if number not in intact]


class TierSource(Source):
    """One rank's view of a step. Its `storage` is the step's folder on its own node, which need not exist."""

    def __init__(
        self,
        folder: Storage,
        holdings: Holdings,
        nodes: Nodes,
        courier: Courier,
        shared: Mapping[Tier, Storage],
        cleanup: contextlib.ExitStack,
    ) -> None:
        """`shared` has where the step would lie in the directory and the mirror. `cleanup` gets their spools."""
        super().__init__(folder, holdings.manifest)
        # Rank 0's folder, so that the ranks' reports and errors are the same even if their paths are not.
        self.url = os.path.join(nodes.all[0].path, os.path.basename(folder.url))
        self._rank, self._own_number = nodes.rank, nodes.number_of[nodes.rank]
        self._holders = holdings.holders()
        self._shared: list[Place] = [SharedFolder(tier, storage, self, cleanup) for tier, storage in shared.items()]
        self._nodes: dict[int, Place] = {}
        for number in holdings.by_node:
            node = nodes.all[number]
            if number == self._own_number:
                self._nodes[number] = OwnNode(node.name, self)
            else:
                self._nodes[number] = OtherNode(node.name, node.ranks[nodes.rank % len(node.ranks)], courier)
        self._orders: dict[int, _Order] = {}
        self._writer_of_file: dict[str, int] = {}
        #: The ranges whose SHA-256 this rank has checked.
        self._checked: set[Range] = set()
        #: The ranges that had to be pieced together. A later pass does not try them in the quick way.
        self._doubtful: set[Range] = set()
        #: The tiers that each range came from, the last time that its bytes were taken.
        self._served: dict[Range, Mapping[Tier, int]] = {}
        #: The copies that were read around.
        self.faults: set[Fault] = set()

    def bytes_by_tier(self) -> dict[str, int]:
        """The chunk bytes that this rank has taken from each tier."""
        total: dict[str, int] = dict.fromkeys(TIERS, 0)
        for served in self._served.values():
            for tier, nbytes in served.items():
                total[tier] += nbytes
        return total

    def fetch(self, reads: Sequence[Read], digest: Digest, *, copy: bool) -> None:
        """Other nodes' blocks come first, so that no rank holds up the rounds with what it can do alone."""
        rescue = functools.partial(self._rescue, copy=copy)
        by_place: defaultdict[Place | None, list[Read]] = defaultdict(list)
        ranges = [self._range_of(read) for read in reads]
        for read, wanted in zip(reads, ranges, strict=True):
            place = self._quick_place(read, wanted, is_taken=copy)
            by_place[place].append(self._with_digest(read, wanted, digest))
        threads = threads_for(self, reads)
        by_node = {place: own for place, own in by_place.items() if isinstance(place, OtherNode)}
        errands = _interleaved(by_node, TURN_BYTES if copy else _HASHED_BYTES)
        run_all(lambda errand: rescue(self._take_from(*errand, digest, copy)), errands, threads)
        for place, own in by_place.items():
            if isinstance(place, Folder):
                try:
                    checkpoint = place.checkpoint()
                except OSError:
                    run_all(rescue, list(batches(own)), threads)
                else:
                    fetch(checkpoint, own, digest, copy=copy, rescue=rescue)
        run_all(rescue, list(batches(by_place[None])), threads)
        self._checked.update(ranges)

    def fetch_stored(self, wanted: Sequence[tuple[Read, memoryview]], digest: Digest) -> None:
        """Always by SHA-256."""
        for (_, memory), data in zip(wanted, self.stored_bytes([read for read, _ in wanted]), strict=True):
            memory[:] = data

    def stored_bytes(self, reads: Sequence[Read]) -> list[memoryview]:
        """The bytes of each read as they are stored, checked by SHA-256."""
        return self._piece_reads(reads, is_taken=True)

    def part_bytes(self, rank: int, needed_for: str) -> bytes:
        expected = self._part_infos.get(rank)
        if expected is None:
            return super().part_bytes(rank, needed_for)  # which raises
        puzzle = _Puzzle.of(Range(part_key(rank), 0, expected.size, expected.size), [expected.sha256], needed_for)
        self._piece_together([puzzle], rank)
        return bytes(puzzle.data)

    def entries(self, name: str, boxes: Iterable[Box] | None = None) -> Iterator[tuple[int, Entry]]:
        for writer, entry in super().entries(name, boxes):
            self._writer_of_file[entry.file] = writer
            yield writer, entry

    def require_length(self, file: str, length: int, needed_for: str) -> None:
        """Raise unless some copy of a file that `entries` has named has at least `length` bytes."""
        order = self._order(self._writer_of_file[file])
        faults = []
        for place in (*order.likely, *order.unlikely):
            (found,) = place.read([Range(file, length - 1, length, 1)])
            if found.error is None:
                return
            faults.append(Fault.of(place.name, file, found.error))
        raise no_copy_error(file, needed_for, faults)

    def damage(self, file: str, what: str, needed_for: str) -> CheckpointError:
        """A node that lacks a file, or the manifest, says nothing about whether the step was removed."""
        return CorruptCheckpointError(f"{self.url}/{file}, needed for {needed_for!r}, {what}.")

    def _order(self, writer: int) -> _Order:
        if writer not in self._orders:
            holders = self._holders.get(writer, [])
            # The ranks begin with different holders, to spread the work.
            turn = (self._rank + writer) % max(1, len(holders))
            holders = sorted(holders[turn:] + holders[:turn], key=lambda number: number != self._own_number)
            others = [place for number, place in self._nodes.items() if number not in holders]
            self._orders[writer] = _Order([self._nodes[number] for number in holders] + self._shared, others)
        return self._orders[writer]

    def _with_digest(self, read: Read, wanted: Range, digest: Digest) -> Read:
        """The read, to be checked by SHA-256 unless that has been done."""
        if (read.digest or digest) == "sha256" or wanted in self._checked:
            return read
        return dataclasses.replace(read, digest="sha256")

    def _quick_place(self, read: Read, wanted: Range, *, is_taken: bool) -> Place | None:
        """Where to try a read in the quick way; None if it is to be pieced together at once."""
        likely = self._order(self.writer(read.info, read.entry.chunk)).likely
        if not likely or wanted in self._doubtful:
            return None
        if is_taken:
            self._served[wanted] = {likely[0].tier: read.stop - read.start}
        return likely[0]

    def _take_from(self, node: OtherNode, reads: list[Read], digest: Digest, copy: bool) -> list[Read]:
        """The quick way with another node. Returns the reads that it has failed at."""
        failed = []
        for kind in {read.digest or digest for read in reads}:
            alike = [read for read in reads if (read.digest or digest) == kind]
            ranges = [self._range_of(read) for read in alike]
            if not copy:
                hashed = zip(alike, node.digests(ranges, kind), strict=True)
                failed += [read for read, found in hashed if found != "".join(self._expected(read, kind))]
                continue
            for read, wanted, (data, error) in zip(alike, ranges, node.read(ranges), strict=True):
                if error is None and tuple(digests_of(data, wanted.block, kind)) == self._expected(read, kind):
                    hand_over(self, read, data)
                else:
                    failed.append(read)
        return failed

    def _rescue(self, reads: list[Read], *, copy: bool) -> None:
        for batch in batches(reads):
            for read, data in zip(batch, self._piece_reads(batch, is_taken=copy), strict=True):
                if copy:
                    hand_over(self, read, data)

    def _piece_reads(self, reads: Sequence[Read], *, is_taken: bool) -> list[memoryview]:
        """The checked bytes of each read."""
        puzzles = [_Puzzle.of(self._range_of(read), self._expected(read, "sha256"), read.name) for read in reads]
        by_writer: defaultdict[int, list[_Puzzle]] = defaultdict(list)
        for read, puzzle in zip(reads, puzzles, strict=True):
            by_writer[self.writer(read.info, read.entry.chunk)].append(puzzle)
        for writer, own in by_writer.items():
            self._piece_together(own, writer)
        for puzzle in puzzles:
            if puzzle.faults:
                self._doubtful.add(puzzle.range)
            if is_taken:
                self._served[puzzle.range] = puzzle.served
        return [puzzle.data for puzzle in puzzles]

    def _piece_together(self, puzzles: list[_Puzzle], writer: int) -> None:
        """Complete ranges of one writer's files, or raise."""
        order = self._order(writer)
        unsolved = puzzles
        for place in (*order.likely, *order.unlikely):
            for puzzle, found in zip(unsolved, place.read([puzzle.gap() for puzzle in unsolved]), strict=True):
                is_absent = isinstance(found.error, FileNotFoundError)
                if not is_absent:
                    puzzle.fill(found.data, place.tier)
                # Not every step goes to the directory, and a node is not meant to have every file.
                is_excused = is_absent and (place in self._shared or place in order.unlikely)
                if puzzle.lacking and not is_excused:
                    puzzle.faults.append(Fault.of(place.name, puzzle.range.file, found.error))
            unsolved = [puzzle for puzzle in unsolved if puzzle.lacking]
            if not unsolved:
                self.faults.update([fault for puzzle in puzzles for fault in puzzle.faults])
                return
        raise no_copy_error(unsolved[0].range.file, unsolved[0].needed_for, unsolved[0].faults)

    def _range_of(self, read: Read) -> Range:
        block = read.entry.length if self.manifest.compression else self.manifest.block_size
        return Range(read.entry.file, *read.file_range, block)

    def _expected(self, read: Read, digest: Digest) -> tuple[str, ...]:
        """The digests of a read's blocks."""
        listed = read.entry.sha256 if digest == "sha256" else read.entry.xxh3
        block = self._range_of(read).block
        return listed[read.start // block : -(-read.stop // block)]


def batches(reads: Iterable[Read], most_bytes: int = TURN_BYTES) -> Iterator[list[Read]]:
    """Cut reads into what one thread asks for, and holds, at a time."""
    batch: list[Read] = []
    nbytes = 0
    for read in reads:
        if batch and (nbytes + read.stop - read.start > most_bytes or len(batch) == _MOST_RANGES):
            yield batch
            batch, nbytes = [], 0
        batch.append(read)
        nbytes += read.stop - read.start
    if batch:
        yield batch


def _interleaved(by_node: Mapping[OtherNode, list[Read]], most_bytes: int) -> list[tuple[OtherNode, list[Read]]]:
    """Batches for one node after the other, so that no node is asked for everything at once."""
    queues = [[(node, batch) for batch in batches(reads, most_bytes)] for node, reads in by_node.items()]
    return [errand for turn in itertools.zip_longest(*queues) for errand in turn if errand]
