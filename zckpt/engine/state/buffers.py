"""Memory as the engine sees it: boxes of elements, carried as bits (see `dtypes.carrier`)."""

import contextlib
import mmap
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from zckpt.engine.state.footprints import Footprint
from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import FLOAT4_PAIRS, ITEMSIZE, Array, carrier, dtype_name, numpy_dtype
from zckpt.plan.boxes import Box, Index, as_span, shape_of, shifted, slabs, slices

# The most bytes that one thread moves at once, unless a block is larger.
WINDOW = 4 << 20
# The most bytes that all threads together hold of chunks that are being compressed or inflated.
COMPRESSION_MEMORY = 160 << 20
_MADV_WIPEONFORK = 18


class CopyQueue(Protocol):
    """Where the copies to and from a device wait their turn, such as a CUDA stream. Equal queues are the same one."""

    def wait(self) -> None:
        """Return once all copies that were started are done."""


class Buffer(ABC):
    """Elements in some memory or file. Boxes are measured from the buffer's own first element."""

    #: None unless the elements lie on a device. `transfers.py` keeps track of the copies that are in it.
    queue: CopyQueue | None = None

    def view(self, box: Box) -> Array | None:
        """The box without a copy, if it lies in host memory."""
        return None

    @abstractmethod
    def read(self, box: Box, out: Array) -> None:
        """Copy the elements of a box into `out`, which has its shape."""

    def write(self, box: Box, values: Array) -> None:
        """Copy `values` into a box of their shape."""
        raise NotImplementedError(f"{type(self).__name__} is read-only")

    def start_read(self, box: Box, out: Array) -> None:
        """As `read`, but `out` may be incomplete until `queue` has been waited for."""
        self.read(box, out)

    def start_write(self, box: Box, values: Array) -> None:
        """As `write`, but `values` must not change until `queue` has been waited for."""
        self.write(box, values)

    @property
    def is_writable(self) -> bool:
        """Whether each element can be given a value of its own."""
        return False

    def footprint(self) -> Footprint | None:
        """The addresses that the elements occupy, if they lie in memory."""
        return None


class HostBuffer(Buffer):
    """A numpy array, or a view of another library's tensor on the CPU."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def view(self, box: Box) -> Array:
        return self._array[slices(box)]

    def read(self, box: Box, out: Array) -> None:
        np.copyto(out, self.view(box), casting="no")

    def write(self, box: Box, values: Array) -> None:
        np.copyto(self.view(box), values, casting="no")

    @property
    def is_writable(self) -> bool:
        array = self._array
        if array.flags.c_contiguous:
            return array.flags.writeable
        # With a stride of zero, several elements are one.
        aliased = any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True))
        return array.flags.writeable and not aliased

    def footprint(self) -> Footprint:
        return Footprint.of(self._array)


class SwappedBuffer(Buffer):
    """A numpy array of the other byte order."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._native = array.dtype.newbyteorder("=")

    def read(self, box: Box, out: Array) -> None:
        np.copyto(out.view(self._native), self._array[slices(box)], casting="equiv")

    def write(self, box: Box, values: Array) -> None:
        np.copyto(self._array[slices(box)], values.view(self._native), casting="equiv")

    @property
    def is_writable(self) -> bool:
        return self._array.flags.writeable

    def footprint(self) -> Footprint:
        return Footprint.of(self._array)


class CastBuffer(Buffer):
    """Shows a buffer of the dtype `inner_dtype` as one of `dtype`."""

    def __init__(self, inner: Buffer, inner_dtype: str, dtype: str) -> None:
        if FLOAT4_PAIRS in (inner_dtype, dtype):
            raise UnsupportedValueError(
                f"There is no cast between {inner_dtype} and {dtype}: an element of {FLOAT4_PAIRS} is two numbers. "
                "Leave that tensor in its dtype."
            )
        self._inner, self._inner_dtype, self._dtype = inner, inner_dtype, dtype

    def read(self, box: Box, out: Array) -> None:
        values = np.empty(out.shape, carrier(self._inner_dtype))
        self._inner.read(box, values)
        out[...] = _cast(values, self._inner_dtype, self._dtype)

    def write(self, box: Box, values: Array) -> None:
        self._inner.write(box, _cast(values, self._dtype, self._inner_dtype))


def _cast(values: Array, source: str, target: str) -> Array:
    typed = values.view(numpy_dtype(source))
    with np.errstate(all="ignore"):
        if not np.can_cast(typed.dtype, numpy_dtype(target), "unsafe"):  # ml_dtypes lacks some pairs of its own types
            typed = typed.astype(np.float32)
        return typed.astype(numpy_dtype(target)).view(carrier(target))


def array_buffer(array: Array) -> Buffer:
    """The buffer of a numpy array of either byte order."""
    if array.dtype.isnative:
        return HostBuffer(array.view(carrier(dtype_name(array.dtype))))
    return SwappedBuffer(array)


class Piece(NamedTuple):
    """A buffer, and the box of a tensor that it holds."""

    box: Box
    buffer: Buffer


def copy_of(buffer: Buffer, box: Box, dtype: str) -> Array:
    """The elements of a box, in new memory."""
    values = np.empty(shape_of(box), carrier(dtype))
    buffer.read(box, values)
    return values


def bytes_of(array: Array) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def run_in(box: Box, shape: Index, view: Array | None) -> tuple[int, memoryview] | None:
    """Where a box begins, in bytes, in an array of `shape`, and its memory; None unless it is one run in both."""
    if view is None or not view.flags.c_contiguous:
        return None
    span = as_span(box, shape)
    if span is None:
        return None
    return span[0] * view.itemsize, bytes_of(view)


def array_in(memory: memoryview, box: Box, dtype: str) -> Array:
    """The start of `memory`, seen as the elements of a box."""
    return np.ndarray(shape_of(box), carrier(dtype), memory)


class Staging(mmap.mmap):
    """Page-aligned memory that is reused, so that a device may pin it once."""

    @staticmethod
    def allocate(size: int) -> "Staging":
        """At least `size` bytes, in huge pages where the system has them."""
        memory = Staging(-1, max(size, 1), access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def keep_from_forks(self) -> None:
        """Else a forked data loader would share these pages, and the next write to each would move it."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self.madvise(_MADV_WIPEONFORK)


_idle: list[Staging] = []


class _Scratch:
    def __enter__(self) -> memoryview:
        try:
            self._memory = _idle.pop()
        except IndexError:
            self._memory = Staging.allocate(WINDOW)
        return memoryview(self._memory)

    def __exit__(self, *exc_info: object) -> None:
        _idle.append(self._memory)


def scratch() -> contextlib.AbstractContextManager[memoryview]:
    """A window of memory for one thread, until the end of a `with` block."""
    return _Scratch()


def digest_of(buffer: Buffer, box: Box, dtype: str) -> bytes:
    """A quick hash of the elements in a box, which is measured in the buffer."""
    digest = xxhash.xxh3_128()
    with scratch() as memory:
        for slab in slabs(shape_of(box), WINDOW // ITEMSIZE[dtype]):
            slab = shifted(slab, box)
            values = buffer.view(slab)
            if values is None or not values.flags.c_contiguous:
                values = array_in(memory, slab, dtype)
                buffer.read(slab, values)
            digest.update(bytes_of(values))
    return digest.digest()
