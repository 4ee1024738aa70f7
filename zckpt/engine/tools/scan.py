"""Go through saved tensors a window at a time, so that memory does not grow with their size."""

from zckpt.engine.chunks.source import Source
from zckpt.engine.reader.gather import read_index
from zckpt.engine.saved.state import SavedState
from zckpt.format.dtypes import Array
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Box, Index, chunk_box, chunks_touching, shape_of, shifted, slabs, slices, whole

# As large as most compressed chunks, which are inflated anew for each window that they reach into.
WINDOW_BYTES = 8 << 20
# Elements that are computed on at once: few, since they may be widened to float64.
STEP = 1 << 16


def chunk_windows(info: TensorInfo, index: Index) -> list[Box]:
    """One chunk's elements, as boxes of the tensor that each take at most `WINDOW_BYTES`."""
    box = chunk_box(index, info.chunks, info.shape)
    return [shifted(slab, box) for slab in slabs(shape_of(box), WINDOW_BYTES // info.itemsize)]


def chunks_of(source: SavedState, name: str) -> list[Index]:
    """The chunks of a tensor. Looking them up fails early if its shape is only a claim."""
    if isinstance(source, Source):
        return [entry.chunk for _, entry in source.entries(name)]
    info = source.manifest.tensors[name]
    return list(chunks_touching(whole(info.shape), info.chunks))


def read_flat(source: SavedState, name: str, box: Box) -> Array:
    """The elements of a box, in C order."""
    values: Array = read_index(source, name, slices(box))
    return values.reshape(-1)
