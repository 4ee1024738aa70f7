"""Copy a chunk's bytes out of the pieces of a tensor that cover it.

The bytes are always copied, even where a piece holds them in order already. Another thread may change the tensor at
any moment, and the digests and the stored bytes must come from one and the same copy. The copy stays in the
processor's cache for the hashes and for the write. From a device, the next step is copied meanwhile.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zckpt.engine.state.buffers import WINDOW, Piece, array_in, bytes_of, run_in
from zckpt.engine.state.transfers import Copies, read_ahead
from zckpt.format.digests import BlockDigests
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import (
    Box,
    Index,
    bounding_span,
    chunks_touching,
    intersect,
    padded_chunk_box,
    slices,
    span_boxes,
    volume,
    within,
)


@dataclass(frozen=True)
class Chunk:
    """A chunk to write, with pieces that cover it. Each is looked at, so leave out those that lie elsewhere."""

    info: TensorInfo
    index: Index
    pieces: Sequence[Piece]


def pieces_by_chunk(pieces: Sequence[Piece], chunks: Index) -> dict[Index, list[Piece]]:
    """For each chunk of this shape that the pieces touch, those that do."""
    found: defaultdict[Index, list[Piece]] = defaultdict(list)
    for piece in pieces:
        for index in chunks_touching(piece.box, chunks):
            found[index].append(piece)
    return found


class _Share(NamedTuple):
    """What one piece holds of a chunk."""

    piece: Piece
    #: The elements that they have in common, and the whole piece; both measured in the chunk.
    common: Box
    piece_box: Box


def gather(chunk: Chunk, step: int, memory: memoryview, digests: BlockDigests | None = None) -> Iterator[memoryview]:
    """A chunk's bytes, padding included, `step` at a time. Each step is a copy that is valid until the next.

    The copies lie in `memory`, unless they come from a device. They are also added to `digests`, which takes less time
    than hashing them afterwards.
    """
    own = in_place(chunk)
    if own is not None:
        for start in range(0, len(own), step):
            yield _copy_run(own[start : start + step], memory, digests)
        return
    shares = _shares(chunk)
    steps = _Steps(chunk.info, shares, step)
    is_on_device = any(share.piece.buffer.queue is not None for share in shares)
    if is_on_device and len(steps.starts) > 1 and step <= WINDOW:
        for data in read_ahead(steps.starts, steps.start_copy):
            if digests is not None:
                digests.add(data)
            yield data
        return
    run = _as_run(shares, chunk.info)
    for start in steps.starts:
        length = steps.length(start)
        if run is not None and start + length <= len(run):
            yield _copy_run(run[start : start + length], memory, digests)
            continue
        with Copies() as copies:
            data = steps.start_copy(start, memory, copies)
        if digests is not None:
            digests.add(data)
        yield data


def in_place(chunk: Chunk) -> memoryview | None:
    """A chunk's bytes without a copy, if one piece has them all, in order, on the host. That is the usual case."""
    piece, extent = chunk.pieces[0], padded_chunk_box(chunk.index, chunk.info.chunks)
    if piece.box != extent and intersect(piece.box, extent) != extent:
        return None
    view = piece.buffer.view(within(extent, piece.box))
    if view is None or not view.flags.c_contiguous:
        return None
    return bytes_of(view)


def _copy_run(run: memoryview, memory: memoryview, digests: BlockDigests | None) -> memoryview:
    data = memory[: len(run)]
    if digests is None:
        np.copyto(np.frombuffer(data, np.uint8), np.frombuffer(run, np.uint8))  # unlike a slice, this lets threads run
    else:
        digests.add(data, copy_from=run)
    return data


class _Steps:
    """A chunk's bytes, cut into steps that are known by where they start."""

    def __init__(self, info: TensorInfo, shares: list[_Share], step: int) -> None:
        self._info, self._step = info, step
        self._shares = _shares_by_step(shares, info, step)
        self._is_padded = sum(volume(share.common) for share in shares) * info.itemsize < info.chunk_bytes
        self.starts = range(0, info.chunk_bytes, step)

    def length(self, start: int) -> int:
        return min(self._step, self._info.chunk_bytes - start)

    def start_copy(self, start: int, memory: memoryview, copies: Copies) -> memoryview:
        """Start to copy a step into `memory`. Returns the part of that which it will fill."""
        data = memory[: self.length(start)]
        if self._is_padded:
            np.frombuffer(data, np.uint8).fill(0)
        _copy_elements(self._shares[start // self._step], self._info, start, data, copies)
        return data


def _shares(chunk: Chunk) -> list[_Share]:
    extent = padded_chunk_box(chunk.index, chunk.info.chunks)
    shares = []
    for piece in chunk.pieces:
        common = intersect(piece.box, extent)
        if common is not None:
            shares.append(_Share(piece, within(common, extent), within(piece.box, extent)))
    return shares


def _as_run(shares: list[_Share], info: TensorInfo) -> memoryview | None:
    """As `in_place`, for a chunk that ends in padding: the bytes before that."""
    if len(shares) != 1:
        return None
    (share,) = shares
    run = run_in(share.common, info.chunks, share.piece.buffer.view(within(share.common, share.piece_box)))
    if run is None:
        return None
    _, data = run  # a chunk's only share begins where the chunk does
    return data


def _shares_by_step(shares: list[_Share], info: TensorInfo, step: int) -> list[list[_Share]]:
    """For each step, the shares that may reach into it."""
    steps = -(-info.chunk_bytes // step)
    if steps == 1 or len(shares) == 1:
        return [shares] * steps
    by_step: list[list[_Share]] = [[] for _ in range(steps)]
    elements = step // info.itemsize
    for share in shares:
        start, stop = bounding_span(share.common, info.chunks)
        for number in range(start // elements, (stop - 1) // elements + 1):
            by_step[number].append(share)
    return by_step


def _copy_elements(shares: list[_Share], info: TensorInfo, start: int, out: memoryview, copies: Copies) -> None:
    """Start to fill `out`, which begins `start` bytes into the chunk."""
    span = start // info.itemsize, (start + len(out)) // info.itemsize
    for slab in span_boxes(span, info.chunks):
        values = array_in(out, slab, info.dtype)
        out = out[values.nbytes :]
        for share in shares:
            common = intersect(share.common, slab)
            if common is not None:
                copies.read(share.piece.buffer, within(common, share.piece_box), values[slices(within(common, slab))])
