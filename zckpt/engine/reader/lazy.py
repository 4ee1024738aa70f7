"""A saved tensor that reads like a numpy array."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from zckpt.engine.chunks.fetch import fetch, plan_reads
from zckpt.engine.chunks.source import Source
from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import Array, carrier, numpy_dtype
from zckpt.plan.boxes import Box, shape_of, slices
from zckpt.plan.indexing import Patch, plan_gather


class LazyArray:
    """Indexing reads just the blocks that it needs, checks their SHA-256, and returns numpy."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._info = source.manifest.tensors[name]
        self.name = name
        #: The array's folder, seen from the checkpoint's: where stock readers find it, unless that is packed.
        self.path = source.manifest.key(self._info.path)
        self.shape = self._info.shape
        self.chunks = self._info.chunks
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self._info.nbytes

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._info.dtype)

    def __getitem__(self, index: Any) -> Any:
        source, info = self._source, self._info
        gather = plan_gather(index, self.shape, self.chunks, source.manifest.block_of(info) // info.itemsize)
        nbytes = math.prod(gather.shape) * info.itemsize
        source.require_backing(self.name, (patch.box for patch in gather.patches()), nbytes)
        try:
            gathered = np.empty(gather.shape, carrier(info.dtype))
        except MemoryError as error:
            raise CheckpointError(f"{nbytes:,} bytes of {self.name!r} do not fit in memory. Read slices.") from error
        pieces = [Piece(patch.box, _buffer(patch, gathered)) for patch in gather.patches()]
        fetch(source, plan_reads(source, [(self.name, pieces)]), "sha256", copy=True)
        result = gathered.view(self.dtype)[gather.index]
        return result.copy() if isinstance(result, np.ndarray) and not result.flags.c_contiguous else result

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


def _buffer(patch: Patch, gathered: Array) -> Buffer:
    out = gathered[slices(patch.place)]
    return HostBuffer(out) if out.shape == shape_of(patch.box) else _Sieve(patch, out)


class _Sieve(Buffer):
    """Stands for a patch's bounding box, and keeps only the picked elements of what is written to it."""

    def __init__(self, patch: Patch, out: Array) -> None:
        self._patch, self._out = patch, out

    def read(self, box: Box, out: Array) -> None:
        raise NotImplementedError("a sieve does not hold all of its box")

    def write(self, box: Box, values: Array) -> None:
        place = []
        for axis, (picks, (start, stop)) in enumerate(zip(self._patch.picks, box, strict=True)):
            origin = picks[0] + start
            low, high = bisect.bisect_left(picks, origin), bisect.bisect_left(picks, picks[0] + stop)
            if low == high:
                return
            here = picks[low:high]
            own = slice(here[0] - origin, None, here.step) if isinstance(here, range) else here - origin
            values = values[(*[slice(None)] * axis, own)]
            place.append((low, high))
        self._out[slices(tuple(place))] = values
