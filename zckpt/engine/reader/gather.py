"""Read the elements that a numpy index picks from a saved tensor.

`plan/indexing.py` turns the index into patches: groups of picked elements that lie close together. The blocks under
each patch are fetched and checked, and its elements are put into one compact array. A second, small index then makes
the result from that array, with the repeats, reversals and new axes that were asked for.
"""

import bisect
import math
from typing import Any

import numpy as np

from zckpt.engine.saved.state import SavedState
from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import Array, carrier, numpy_dtype
from zckpt.plan.boxes import Box, shape_of, slices
from zckpt.plan.indexing import Patch, plan_gather


def read_index(source: SavedState, name: str, index: Any) -> Any:
    """What `tensor[index]` is in numpy: a scalar, or a new array in C order."""
    info = source.manifest.tensors[name]
    elements_per_block = source.manifest.block_of(info) // info.itemsize
    plan = plan_gather(index, info.shape, info.chunks, elements_per_block)

    nbytes = math.prod(plan.shape) * info.itemsize
    source.require_backing(name, (patch.box for patch in plan.patches()), nbytes)
    try:
        gathered = np.empty(plan.shape, carrier(info.dtype))
    except MemoryError as error:
        raise CheckpointError(f"{nbytes:,} bytes of {name!r} do not fit in memory. Read slices.") from error

    pieces = [Piece(patch.box, _buffer_for(patch, gathered)) for patch in plan.patches()]
    source.plan([(name, pieces)]).fill()

    result = gathered.view(numpy_dtype(info.dtype))[plan.index]
    if isinstance(result, np.ndarray) and not result.flags.c_contiguous:
        return result.copy()
    return result


def _buffer_for(patch: Patch, gathered: Array) -> Buffer:
    out = gathered[slices(patch.place)]
    if out.shape == shape_of(patch.box):  # every element of the box is picked
        return HostBuffer(out)
    return _PickingBuffer(patch, out)


class _PickingBuffer(Buffer):
    """Stands for a patch's bounding box, and keeps only the picked elements of what is written to it."""

    def __init__(self, patch: Patch, out: Array) -> None:
        self._patch = patch
        self._out = out

    def read(self, box: Box, out: Array) -> None:
        """Not possible; a fetch only writes."""
        raise NotImplementedError("this buffer does not hold all of its box")

    def write(self, box: Box, values: Array) -> None:
        """Narrow `values` to the picked positions, one axis after another, and store what is left."""
        place = []
        for axis, picks in enumerate(self._patch.picks):
            # `box` is measured from the patch's first pick, and `picks` from the tensor's first element.
            start, stop = (picks[0] + edge for edge in box[axis])
            first_pick = bisect.bisect_left(picks, start)
            end_pick = bisect.bisect_left(picks, stop)
            if first_pick == end_pick:
                return
            inside = picks[first_pick:end_pick]
            earlier_axes = (slice(None),) * axis
            if isinstance(inside, range):
                values = values[(*earlier_axes, slice(inside[0] - start, None, inside.step))]
            else:
                values = values[(*earlier_axes, inside - start)]
            place.append((first_pick, end_pick))
        self._out[slices(tuple(place))] = values
