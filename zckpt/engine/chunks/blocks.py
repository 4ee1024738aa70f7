"""Read blocks, check them and place their elements, in Python: for any storage, any buffer and any processor.

This is also the reference for `native`, which does the common cases faster, and the source of every error.
"""

from collections.abc import Callable

import numpy as np

from zckpt.engine.chunks.reads import Digest, Read, block_steps
from zckpt.engine.chunks.stored import StoredCheckpoint
from zckpt.engine.state.buffers import WINDOW, Buffer, array_in, bytes_of
from zckpt.engine.state.transfers import WriteBehind
from zckpt.format import compression, digests
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, Span, intersect, slices, span_boxes, within
from zckpt.plan.reads import Overlap
from zckpt.storage.base import ReadInto

_Write = Callable[[Buffer, Box, Array], None]

_STEP_BYTES = 1 << 20
_DIGEST_NAMES: dict[Digest, str] = {"sha256": "SHA-256", "xxh3": "XXH3"}


def step_bytes(digest: Digest) -> int:
    """How much to read before hashing it: little, so that it is still in the cache, but a block for each lane."""
    if digest == "sha256" and digests.KERNELS and digests.KERNELS.is_wide:
        return WINDOW
    return _STEP_BYTES


class BlockReader:
    """One thread's reads from one file."""

    def __init__(self, source: StoredCheckpoint, read_into: ReadInto, digest: Digest, behind: WriteBehind) -> None:
        self._source = source
        self._read_into = read_into
        self._digest = digest
        self._behind = behind
        self._block = source.manifest.block_size
        self._step = step_bytes(digest)

    def take(self, read: Read, copy: bool) -> None:
        """Check a read's blocks. With `copy`, also fill the buffers."""
        if self._source.manifest.compression:
            self._read_frame(read, copy)
        elif copy:
            self._copy(read)
        else:
            self._check(read)

    def _read_frame(self, read: Read, copy: bool) -> None:
        """Check a compressed chunk. With `copy`, also fill the buffers."""
        frame = np.empty(read.entry.length, np.uint8).data
        self._fill(read, 0, frame)
        if copy:
            scatter(read, 0, memoryview(inflate(self._source, read, frame)))

    def _check(self, read: Read) -> None:
        """Check the blocks, and keep none."""
        for start, stop in block_steps(read.start, read.stop, self._step, self._block):
            self._fill(read, start, self._behind.window()[: stop - start])

    def _copy(self, read: Read) -> None:
        """Check the blocks and fill the buffers. Blocks that are one run of a buffer's memory go straight there."""
        overlap = read.overlaps[0]
        view = read.pieces[overlap.number].buffer.view(overlap.place)
        if view is None:
            self._copy_through_scratch(read, read.start, read.stop, WINDOW)  # a device likes few, large transfers
            return
        if len(read.overlaps) > 1 or not (overlap.is_run and view.flags.c_contiguous):
            self._copy_through_scratch(read, read.start, read.stop)
            return
        low, high = self._whole_blocks(read, overlap)
        target = bytes_of(view)
        if read.start < low:
            self._copy_through_scratch(read, read.start, low)
        for start, stop in block_steps(low, high, self._step, self._block):
            self._fill(read, start, target[start - overlap.start : stop - overlap.start])
        if high < read.stop:
            self._copy_through_scratch(read, high, read.stop)

    def _whole_blocks(self, read: Read, overlap: Overlap) -> Span:
        """The blocks of a read that lie wholly inside the overlap. The read's last block may be a short one."""
        first_boundary = -(-overlap.start // self._block) * self._block
        low = min(read.stop, max(read.start, first_boundary))
        if overlap.stop >= read.stop:
            return low, read.stop
        last_boundary = overlap.stop // self._block * self._block
        return low, max(low, last_boundary)

    def _copy_through_scratch(self, read: Read, low: int, high: int, size: int | None = None) -> None:
        for start, stop in block_steps(low, high, size or self._step, self._block):
            data = self._behind.window()[: stop - start]
            self._fill(read, start, data)
            scatter(read, start, data, self._behind.write)

    def _fill(self, read: Read, start: int, data: memoryview) -> None:
        """Read `data` from `start` bytes into the chunk, and check it."""
        self._read_into(read.entry.offset + start, data)
        check_blocks(self._source, read, start, data, read.digest or self._digest)


def digests_of(data: memoryview, block: int, digest: Digest) -> list[str]:
    """The digest of each `block` bytes, and of the rest."""
    if digest == "sha256":
        return digests.sha256_blocks(data, block)
    return digests.xxh3_blocks(data, block)


def check_blocks(source: StoredCheckpoint, read: Read, start: int, data: memoryview, digest: Digest) -> None:
    """Raise unless each block of `data`, which begins `start` bytes into the chunk, has its digest."""
    block = len(data) if source.manifest.compression else source.manifest.block_size
    expected = getattr(read.entry, digest)
    for number, found in enumerate(digests_of(data, block, digest), start // block):
        if found != expected[number]:
            place = f"chunk {list(read.entry.chunk)}, the block at byte {read.entry.offset + number * block}"
            what = f"is damaged: {place} does not match its {_DIGEST_NAMES[digest]}"
            raise source.damage(read.entry.file, what, read.name)


def _write_now(buffer: Buffer, box: Box, values: Array) -> None:
    buffer.write(box, values)


def scatter(read: Read, start: int, data: memoryview, write: _Write = _write_now) -> None:
    """Hand the elements in `data`, which begins `start` bytes into the chunk, to the buffers that want them."""
    info = read.info
    span = start // info.itemsize, (start + len(data)) // info.itemsize
    for slab in span_boxes(span, info.chunks):
        values = array_in(data, slab, info.dtype)
        data = data[values.nbytes :]
        for overlap in read.overlaps:
            common = intersect(overlap.wanted, slab)
            if common is not None:
                buffer = read.pieces[overlap.number].buffer
                write(buffer, within(common, overlap.box), values[slices(within(common, slab))])


def inflate(source: StoredCheckpoint, read: Read, frame: memoryview, out: memoryview | None = None) -> digests.Bytes:
    """The bytes of a compressed chunk, from its checked frame. They go into `out` if that is given."""
    try:
        return compression.decompress(frame, read.info.chunk_bytes, out)
    except ValueError as error:
        raise source.damage(read.entry.file, f"holds a chunk that cannot be inflated: {error}", read.name) from error
