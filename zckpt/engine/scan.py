"""Go through saved tensors a window at a time, so that memory does not grow with their size."""

from collections.abc import Iterator

from zckpt.engine.lazy import LazyArray
from zckpt.engine.source import Source
from zckpt.format.dtypes import Array
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Box, Index, chunk_box, chunks_touching, shape_of, shifted, slabs, slices, whole

# As large as most compressed chunks, which are inflated anew for each window that they reach into.
WINDOW_BYTES = 8 << 20
# Elements that are widened to float64 at once.
STEP = 1 << 16


def chunk_indices(source: Source, name: str) -> Iterator[Index]:
    """Every chunk of a tensor, each once the index has shown that it is more than a claim of the manifest."""
    info = source.manifest.tensors[name]
    for index in chunks_touching(whole(info.shape), info.chunks):
        source.entry(name, index)
        yield index


def chunk_windows(info: TensorInfo, index: Index) -> list[Box]:
    box = chunk_box(index, info.chunks, info.shape)
    return [shifted(slab, box) for slab in slabs(shape_of(box), WINDOW_BYTES // info.itemsize)]


def read_flat(source: Source, name: str, box: Box) -> Array:
    """The verified elements of a box, in C order."""
    values: Array = LazyArray(source, name)[slices(box)]
    return values.reshape(-1)
