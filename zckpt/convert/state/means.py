"""The mean of several stored tensors, computed as it is read."""

from collections.abc import Sequence

import numpy as np

from zckpt.convert.state.contents import Stored
from zckpt.engine.state.buffers import Buffer
from zckpt.format.dtypes import Array, numpy_dtype
from zckpt.plan.boxes import Box, shifted, slabs, slices

#: The dtypes that have a mean, each with the type in which its numbers are summed.
SUM_TYPES: dict[str, type[np.floating]] = {
    "bfloat16": np.float64,
    "float16": np.float64,
    "float32": np.float64,
    "complex64": np.float64,
    "float64": np.longdouble,
    "complex128": np.longdouble,
}
_SLAB_BYTES = 4 << 20


class MeanBuffer(Buffer):
    """Sums a slab of one term at a time, so memory grows neither with the tensor nor with the number of terms.

    It adds `name` to `with_nan` if a NaN comes out.
    """

    def __init__(self, name: str, terms: Sequence[Stored], with_nan: set[str]) -> None:
        self._name = name
        self._terms = terms
        self._with_nan = with_nan
        dtype = numpy_dtype(terms[0].dtype)
        # A complex element is taken as two real numbers: numpy's complex division makes a NaN of an infinity.
        self._number_type = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
        self._sum_type = SUM_TYPES[terms[0].dtype]

    def read(self, box: Box, out: Array) -> None:
        for slab in slabs(out.shape, _SLAB_BYTES // out.itemsize):
            place = out[slices(slab)]
            place[...] = self._mean(shifted(slab, box)).view(out.dtype).reshape(place.shape)

    @np.errstate(all="ignore")
    def _mean(self, box: Box) -> Array:
        first, *others = self._terms
        total = self._numbers(first, box).astype(self._sum_type)  # begun at 0, a sum would lose the sign of -0.0
        for term in others:
            total += self._numbers(term, box)
        total /= len(self._terms)
        if np.isnan(total).any():
            self._with_nan.add(self._name)
        return total.astype(self._number_type)

    def _numbers(self, term: Stored, box: Box) -> Array:
        return term.read(box).reshape(-1).view(self._number_type)
