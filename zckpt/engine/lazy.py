"""A saved tensor that reads like a numpy array."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from zckpt.engine.buffers import HostBuffer, Piece
from zckpt.engine.fetch import fetch, plan_reads
from zckpt.engine.source import Source
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import Array, carrier, numpy_dtype
from zckpt.plan.boxes import Box, slices
from zckpt.plan.indexing import plan_gather


class LazyArray:
    """Indexing reads just the blocks that it needs, checks their SHA-256, and returns numpy."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._info = source.manifest.tensors[name]
        self.name = name
        self.shape = self._info.shape
        self.chunks = self._info.chunks
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self._info.nbytes

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._info.dtype)

    def __getitem__(self, index: Any) -> Any:
        gather = plan_gather(index, self.shape, self._source.manifest.block_size // self._info.itemsize)
        packed = read_boxes(self._source, self.name, gather.shape, list(gather.boxes()))
        result = packed[gather.index]
        # A strided view would keep all that it skips alive.
        is_sparse = isinstance(result, np.ndarray) and not (result.flags.c_contiguous and result.size == packed.size)
        return result.copy() if is_sparse else result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self.name!r} lies in storage, and cannot become an array without a copy")
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name!r} has no axes, and so no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        rows = max(1, (4 << 20) * len(self) // max(1, self.nbytes))
        for start in range(0, len(self), rows):
            yield from self[start : start + rows]

    def __bool__(self) -> bool:
        return bool(self[...])

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyArray, (self._source, self.name)

    def __dask_tokenize__(self) -> object:
        return self._source.manifest.id, self._info.path

    def __repr__(self) -> str:
        return f"<zckpt.LazyArray {self.name!r} {self._info.dtype}{list(self.shape)}>"


def read_boxes(source: Source, name: str, shape: tuple[int, ...], boxes: list[tuple[Box, Box]]) -> Array:
    """A new array of `shape`, filled from pairs of a box of the tensor and its place in that array."""
    info = source.manifest.tensors[name]
    nbytes = math.prod(shape) * info.itemsize
    source.require_backing(name, [box for box, _ in boxes], nbytes)
    try:
        result = np.empty(shape, carrier(info.dtype))
    except MemoryError as error:
        raise CheckpointError(f"{nbytes:,} bytes of {name!r} do not fit in memory. Read it in slices.") from error
    pieces = [Piece(box, HostBuffer(result[slices(place)])) for box, place in boxes]
    fetch(source, plan_reads(source, [(name, pieces)]), "sha256", copy=True)
    return result.view(numpy_dtype(info.dtype))
