"""A lazy array in the state of a save, which streams it from the old checkpoint into the new one."""

import threading

from zckpt.engine.chunks.inflating import buffer_for_threads
from zckpt.engine.saved.state import SavedState, check_whole
from zckpt.engine.state.buffers import Buffer
from zckpt.engine.state.tensors import Tensor
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, whole


def describe_saved(source: SavedState, name: str) -> Tensor:
    """A saved tensor as one that this rank holds whole. No element is read now."""
    info = source.manifest.tensors[name]
    source.require_backing(name, [whole(info.shape)], info.nbytes)
    return Tensor.whole(
        info.dtype,
        info.shape,
        _CheckedBuffer(source, name),
        library=info.library,
        order=info.order,
        identity=(id(source), info.path),  # names that were tied stay tied
    )


class _CheckedBuffer(Buffer):
    """A save reads windows, and another format's checksum is of the whole tensor. So the first read checks that."""

    def __init__(self, source: SavedState, name: str) -> None:
        self._source = source
        self._name = name
        self._inner = buffer_for_threads(source, name)
        self._lock = threading.Lock()
        self._is_checked = False

    def read(self, box: Box, out: Array) -> None:
        with self._lock:
            if not self._is_checked:
                check_whole(self._source, [self._name])
                self._is_checked = True
        self._inner.read(box, out)
