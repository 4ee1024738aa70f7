"""A saved tensor that reads like a numpy array."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from zckpt.engine.reader.gather import read_index
from zckpt.engine.reader.notebook import tensor_table
from zckpt.engine.reader.operators import ArrayOperators
from zckpt.engine.reader.saving import describe_saved
from zckpt.engine.saved.state import SavedState
from zckpt.engine.state.tensors import SaveOnly, Tensor
from zckpt.format.dtypes import Array, numpy_dtype

# Iteration reads about this much at a time.
_BATCH_BYTES = 4 << 20


class LazyArray(ArrayOperators, SaveOnly):
    """A tensor of an open checkpoint, which is read when its values are needed. Get one from a `Checkpoint`.

    Indexing reads only the blocks that hold the picked elements. Operators, ufuncs and `np.asarray` read all of it,
    each time. Every read from a zckpt checkpoint checks SHA-256 digests, and gives what numpy would for the saved
    array. An array that is read is new and in C order, whatever order the tensor had in memory. Nothing can be written:
    assignment, `+=` and `out=` raise TypeError. In the state of `zckpt.save` it is a tensor, and is copied a few
    megabytes at a time.

    Attributes:
        name: The tensor's name in the checkpoint.
        path: Its Zarr array's folder, seen from the checkpoint's. A packed checkpoint has no such folder, nor has
            a source in another format.
        chunks: The shape of its chunks.
        shape, ndim, size, nbytes: As in numpy.

    Raises:
        CorruptCheckpointError: From any read, if a file that it needs is missing or damaged.
        CheckpointNotFoundError: From any read, if the checkpoint was removed or replaced since it was opened.

    Example:
        weight = zckpt.open("ckpt")["model/wte.weight"]
        first_rows = weight[:8]
        zeros = np.sum(weight == 0)
    """

    def __init__(self, source: SavedState, name: str) -> None:
        self._source = source
        self._info = source.manifest.tensors[name]
        self.name = name
        self.path = source.manifest.key(self._info.path)
        self.shape = self._info.shape
        self.chunks = self._info.chunks
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self._info.nbytes

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements. bfloat16 and the float8 types are those of ml_dtypes."""
        return numpy_dtype(self._info.dtype)

    def __getitem__(self, index: Any) -> Any:
        """Read what any numpy index picks, such as `[2:4, ::2]` or `[[7, 0]]`.

        Raises:
            IndexError: Where numpy would.
            CheckpointError: If the result does not fit in memory.
        """
        return read_index(self._source, self.name, index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Read the whole tensor, for `np.asarray`. Raises ValueError for `copy=False`."""
        if copy is False:
            raise ValueError(f"{self.name!r} lies in storage, and cannot become an array without a copy")
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        """The length of the first axis. Raises TypeError if there is none."""
        if not self.shape:
            raise TypeError(f"{self.name!r} has no axes, and so no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        """Go along the first axis, reading a few megabytes at a time."""
        for batch in self._batches():
            yield from batch

    def __contains__(self, value: Any) -> bool:
        """Whether `(self == value).any()`, as in numpy."""
        if np.ndim(value) < self.ndim:  # then every row is compared with the same thing
            return any(value in batch for batch in self._batches())
        return value in np.asarray(self)

    def _batches(self) -> Iterator[Array]:
        rows = max(1, _BATCH_BYTES * len(self) // max(1, self.nbytes))
        for start in range(0, len(self), rows):
            yield self[start : start + rows]

    def __bool__(self) -> bool:
        return bool(self._single_element())

    def __int__(self) -> int:
        return int(self._single_element())

    def __float__(self) -> float:
        return float(self._single_element())

    def __complex__(self) -> complex:
        return complex(self._single_element())

    def __index__(self) -> int:
        return operator.index(self._single_element())

    def __format__(self, spec: str) -> str:
        if not spec:
            return repr(self)
        return format(self._single_element(), spec)

    def _single_element(self) -> Array:
        """The array, for conversion to a scalar.

        numpy refuses that unless there is just one element. So any other tensor is not read, and numpy gets a blank
        array of the same shape to raise its own error about.
        """
        if self.size == 1:
            return np.asarray(self)
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyArray, (self._source, self.name)

    def __dask_tokenize__(self) -> object:
        return self._source.manifest.id, self._info.path

    def __zckpt_tensor__(self) -> Tensor:
        return describe_saved(self._source, self.name)

    def _repr_html_(self) -> str:
        return tensor_table("zckpt.LazyArray", [self._source.url], {self.name: self._info})

    def __repr__(self) -> str:
        return f"<zckpt.LazyArray {self.name!r} {self._info.dtype}{list(self.shape)}>"
