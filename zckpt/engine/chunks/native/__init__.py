"""Read, hash and place a batch of reads from files in one call to C, without the GIL.

This only ever succeeds or steps aside. It leaves to `blocks` the reads that it has no way to do, and also all reads of
a call in which a file could not be read or a digest was wrong. `blocks` does them from the start, and raises the error.
"""

import importlib
import math
import os
from dataclasses import dataclass, field
from typing import Any

from zckpt.engine.chunks.blocks import step_bytes
from zckpt.engine.chunks.reads import Digest, Read
from zckpt.engine.chunks.stored import StoredCheckpoint
from zckpt.engine.state.buffers import scratch
from zckpt.format import digests
from zckpt.format.dtypes import Array
from zckpt.format.hashes.choice import WIDE_LANES
from zckpt.plan.boxes import as_span
from zckpt.plan.reads import Overlap
from zckpt.storage.base import ReadInto

#: The compiled module; None if it was not built, or this processor cannot run it.
reader: Any
try:
    reader = importlib.import_module(f"{__name__}._reader")
except ImportError:
    reader = None

#: A read, and its open file.
OpenRead = tuple[Read, ReadInto]
# An array, the place of its first byte in a read, and the bytes from one of its rows to the next there; 0 for one run.
_Target = tuple[Array, int, int]

# A smaller fetch is over in a millisecond or so either way, and its few files are better spread over the threads.
_FEWEST_BYTES = 4 << 20
# What the compiled module takes for `wide_from` to compute XXH3.
_XXH3 = 0


@dataclass
class _Call:
    """The reads that are checked against one kind of digest."""

    reads: list[OpenRead] = field(default_factory=list)
    jobs: list[tuple[int, int, int, int]] = field(default_factory=list)
    targets: list[_Target] = field(default_factory=list)
    expected: list[str] = field(default_factory=list)


class NativeReader:
    """For one fetch, and any number of threads."""

    def __init__(self, source: StoredCheckpoint) -> None:
        self._block = source.manifest.block_size
        self._may_map = reader.is_worth_mapping(os.fsencode(source.storage.url))
        #: How many files a batch may have open: one for each lane, within a quarter of the free descriptors.
        self.most_files = max(1, min(WIDE_LANES, _free_descriptors() // (4 * source.threads)))

    @staticmethod
    def if_useful(source: StoredCheckpoint, reads: list[Read]) -> "NativeReader | None":
        """None unless these are many bytes of plain chunks on a file system."""
        if reader is None or source.storage.remote or source.manifest.compression:
            return None
        if sum(read.stop - read.start for read in reads) < _FEWEST_BYTES:
            return None
        return NativeReader(source)

    def take(self, reads: list[OpenRead], digest: Digest, *, copy: bool) -> list[OpenRead]:
        """Check the reads' blocks, and with `copy` fill the buffers. Returns the reads that are still to be done."""
        calls: dict[Digest, _Call] = {"sha256": _Call(), "xxh3": _Call()}
        left = []
        for read, file in reads:
            kind = read.digest or digest
            if not self._add(calls[kind], read, file, kind, copy):
                left.append((read, file))
        for kind, call in calls.items():
            if call.reads and not self._run(call, kind):
                left += call.reads
        return left

    def _add(self, call: _Call, read: Read, file: ReadInto, digest: Digest, copy: bool) -> bool:
        block, length = self._block, read.stop - read.start
        fileno = getattr(file, "fileno", None)
        if fileno is None or not self._can_hash(length, digest):
            return False
        targets = []
        for overlap in read.overlaps if copy else ():
            target = _target(read, overlap)
            if target is None:
                return False
            targets.append(target)
        call.reads.append((read, file))
        call.jobs.append((fileno(), read.entry.offset + read.start, length, len(targets)))
        call.targets += targets
        call.expected += getattr(read.entry, digest)[read.start // block : -(-read.stop // block)]
        return True

    def _can_hash(self, length: int, digest: Digest) -> bool:
        if digest == "sha256":
            return digests.KERNELS is not None
        last_block = (length - 1) % self._block + 1
        return bool(last_block >= reader.XXH3_SHORTEST)

    def _run(self, call: _Call, digest: Digest) -> bool:
        wide_from = digests.KERNELS.wide_from if digests.KERNELS and digest == "sha256" else _XXH3
        with scratch() as window:
            memory = window[: max(self._block, step_bytes(digest))]
            found = reader.run(call.jobs, call.targets, self._block, wide_from, memory, self._may_map)
        return found is not None and found.hex() == "".join(call.expected)


def _free_descriptors() -> int:
    """Data loaders and sockets may hold most of what a process is allowed."""
    limit = os.sysconf("SC_OPEN_MAX")
    try:
        return limit - len(os.listdir("/dev/fd"))
    except OSError:
        return limit


def _target(read: Read, overlap: Overlap) -> _Target | None:
    """None unless the elements are one run, or rows that each are, both in the chunk and in host memory."""
    view = read.pieces[overlap.number].buffer.view(overlap.place)
    if view is None or not view.flags.writeable:
        return None
    first = overlap.start - read.start
    if overlap.is_run and view.flags.c_contiguous:
        return view, first, 0
    row_shape = read.info.chunks[1:]
    if view.ndim < 2 or not view[0].flags.c_contiguous or as_span(overlap.wanted[1:], row_shape) is None:
        return None
    return view, first, math.prod(row_shape) * view.itemsize
