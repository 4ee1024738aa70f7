"""A lazy array in the state of a save, which streams it from the old checkpoint into the new one."""

import threading

from zckpt.engine.saved.state import SavedBuffer, SavedState, check_whole
from zckpt.engine.state.tensors import Tensor
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, chunk_box, chunks_touching, intersect, slices, whole, within

# However many threads a save has, only so many hold a compressed chunk and its inflated bytes.
_INFLATING = threading.Semaphore(3)


def describe_saved(source: SavedState, name: str) -> Tensor:
    """A saved tensor as one that this rank holds whole. No element is read now."""
    info = source.manifest.tensors[name]
    source.require_backing(name, [whole(info.shape)], info.nbytes)
    return Tensor.whole(
        info.dtype,
        info.shape,
        _StreamedBuffer(source, name),
        library=info.library,
        order=info.order,
        identity=(id(source), info.path),  # names that were tied stay tied
    )


class _StreamedBuffer(SavedBuffer):
    """For the several threads of a save, each of which reads a window at a time."""

    def __init__(self, source: SavedState, name: str) -> None:
        super().__init__(source, name)
        self._lock = threading.Lock()
        self._is_checked = False

    def read(self, box: Box, out: Array) -> None:
        with self._lock:
            if not self._is_checked:
                check_whole(self._saved, [self._name])
                self._is_checked = True
        if not self._saved.manifest.compression:
            super().read(box, out)
            return
        # Given several chunks at once, each of the save's threads would start more, which each inflate a whole one.
        info = self._saved.manifest.tensors[self._name]
        for index in chunks_touching(box, info.chunks):
            part = intersect(box, chunk_box(index, info.chunks, info.shape))
            assert part is not None
            with _INFLATING:
                super().read(part, out[slices(within(part, box))])
