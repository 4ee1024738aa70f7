"""A tensor of a DCP folder, put together from the chunks that a box overlaps.

A large run has millions of chunks, of which one rank needs few. So nothing is done for a tensor's chunks until some of
it is asked for, and then only the chunks in that box are parsed.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zckpt.convert.files.inputs import interpreting
from zckpt.convert.formats import torch_file
from zckpt.convert.formats.dcp_folder import megatron
from zckpt.convert.formats.dcp_folder.items import KIND, Chunk, DataFiles
from zckpt.convert.formats.dcp_folder.metadata import TensorItem
from zckpt.convert.state.contents import Stored
from zckpt.engine.state.buffers import Buffer
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, Index, cover_fault, intersect, shape_of, slices, whole, within


def stored_tensor(files: DataFiles, name: str, item: TensorItem) -> Stored:
    """The tensor that an item of `.metadata` describes. Of its chunks, only the header of one is read now."""
    chunked = _Chunked(files, name, item)
    shape = item.shape if item.unflattened_shape is None else item.unflattened_shape
    order = _order_of(files, name, item)
    return Stored(item.dtype, shape, chunked, "torch", order, require_backing=chunked.prepare, check=chunked.check)


class _Tile(NamedTuple):
    """A box of the tensor that lies in one chunk."""

    box: Box
    contents: Callable[[], Stored]


class _Chunked(Buffer):
    def __init__(self, files: DataFiles, name: str, item: TensorItem) -> None:
        self._files = files
        self._name = name
        self._item = item
        self._lock = threading.Lock()
        self._tiles: list[_Tile] = []
        #: The tiles' boxes, indexed by axis, then start or stop, then tile. None until they are prepared.
        self._edges: Array | None = None

    def prepare(self) -> None:
        """Index the chunks, once. Raises CorruptCheckpointError unless they cover the tensor."""
        with self._lock:
            if self._edges is not None:
                return
            with interpreting(self._files.metadata_path, KIND):
                _require_cover(self._name, self._item)
                self._tiles = list(self._list_tiles())
                self._edges = _edges_of([tile.box for tile in self._tiles])

    def _list_tiles(self) -> Iterator[_Tile]:
        item = self._item
        for box, place in item.chunks.items():
            chunk = Chunk(self._files, self._name, place, item.dtype, shape_of(box))
            if item.unflattened_shape is None:
                yield _Tile(box, chunk.stored)
                continue
            for part, start in megatron.unflattened(box, item.shape, item.unflattened_shape):
                yield _Tile(part, functools.partial(self._part_of, chunk, start, shape_of(part)))

    def _part_of(self, chunk: Chunk, start: int, shape: Index) -> Stored:
        with interpreting(self._files.metadata_path, KIND):
            return torch_file.part_of(chunk.stored(), start, shape)

    def _overlaps(self, box: Box) -> Iterator[tuple[_Tile, Box]]:
        """Each tile that has some of a box, and the elements that it has."""
        self.prepare()
        assert self._edges is not None
        is_near = np.ones(len(self._tiles), bool)
        for (start, stop), (starts, stops) in zip(box, self._edges, strict=False):
            is_near &= (starts < stop) & (stops > start)
        for number in np.flatnonzero(is_near):
            tile = self._tiles[number]
            common = intersect(box, tile.box)
            if common is not None:
                yield tile, common

    def check(self, boxes: Sequence[Box]) -> None:
        """Parse the chunks that the boxes overlap, and test the CRC-32 of those that they cover."""
        parts: dict[_Tile, list[Box]] = defaultdict(list)
        for box in boxes:
            for tile, common in self._overlaps(box):
                parts[tile].append(within(common, tile.box))
        for tile, wanted in parts.items():
            check = tile.contents().check
            if check is not None:
                check(wanted)

    def read(self, box: Box, out: Array) -> None:
        """Each chunk that overlaps the box gives its part."""
        for tile, common in self._overlaps(box):
            tile.contents().buffer.read(within(common, tile.box), out[slices(within(common, box))])


def _edges_of(boxes: list[Box]) -> Array:
    if not boxes or not boxes[0]:
        return np.empty((0, 2, len(boxes)), np.int64)
    return np.ascontiguousarray(np.array(boxes, np.int64).transpose(1, 2, 0))


def _require_cover(name: str, item: TensorItem) -> None:
    lie_inside = all(intersect(box, whole(item.shape)) == box for box in item.chunks)
    if not lie_inside or cover_fault(list(item.chunks), item.shape):
        raise ValueError(f"the chunks of {name!r} do not cover its shape {list(item.shape)} exactly")


def _order_of(files: DataFiles, name: str, item: TensorItem) -> Index:
    """`.metadata` calls every tensor contiguous, but the chunks keep their strides."""

    def long_axes(box: Box) -> int:
        return sum(size > 1 for size in shape_of(box))

    box = max(item.chunks, key=long_axes, default=())
    if long_axes(box) < 2:
        return ()
    # What is wrong with a chunk is raised when it is read, and so only if the tensor is asked for.
    with contextlib.suppress(CheckpointError):
        return Chunk(files, name, item.chunks[box], item.dtype, shape_of(box)).stored().order
    return ()
