"""Tensors that lie in files, as buffers that the engine reads a box at a time."""

from zckpt.convert.files.windows import Window, extent
from zckpt.engine.state.buffers import Buffer, Piece, bytes_of
from zckpt.engine.state.memory_order import strides_of
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, Index, intersect, shape_of, slices, within


class FileBuffer(Buffer):
    """An array that begins where a window does. Its strides count elements, and are those of C order by default."""

    def __init__(self, window: Window, shape: Index, itemsize: int, strides: Index | None = None) -> None:
        if strides is None:
            strides = strides_of(shape, ())
        self._window = window
        self._strides = [stride * itemsize for stride in strides]
        require_room(shape, strides, itemsize, window.length)

    def read(self, box: Box, out: Array) -> None:
        """With a single read where the box lies in the file as it does in `out`."""
        offset = sum(start * stride for (start, _), stride in zip(box, self._strides, strict=True))
        axes = zip(shape_of(box), self._strides, out.strides, strict=True)
        lies_alike = all(size == 1 or in_file == in_memory for size, in_file, in_memory in axes)
        if lies_alike and out.flags.c_contiguous:
            self._window.read_at(offset, bytes_of(out))
        else:
            self._window.gather(offset, self._strides, out)


def require_room(shape: Index, strides: Index, itemsize: int, room: int) -> None:
    """Raise ValueError unless an array lies within so many bytes. Its strides count elements."""
    if not all(shape):
        return
    runs_backward = any(stride < 0 for stride in strides)
    if runs_backward or extent(shape, strides, 1) * itemsize > room:
        raise ValueError(f"a tensor of shape {list(shape)} does not fit its {max(room, 0):,} bytes")


class Tiled(Buffer):
    """A tensor that consists of pieces, which must cover it."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces

    def read(self, box: Box, out: Array) -> None:
        """Each piece that overlaps the box gives its part."""
        for piece in self._pieces:
            common = intersect(box, piece.box)
            if common is not None:
                piece.buffer.read(within(common, piece.box), out[slices(within(common, box))])
