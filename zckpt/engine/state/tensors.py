"""A tensor as one rank holds it, whatever library it comes from."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zckpt.engine.state.buffers import Buffer, Piece, array_buffer
from zckpt.engine.state.memory_order import order_of
from zckpt.engine.state.wrappers import FlatShard, Shard
from zckpt.errors import StateMismatchError, UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE, dtype_name
from zckpt.format.limits import MAX_AXES, MAX_INTEGER
from zckpt.plan.boxes import Index, Span, box_at, shape_of, span_boxes, volume, whole


@dataclass(eq=False)
class Tensor:
    """The description of a tensor. A state may hold it in place of the value that it describes."""

    #: None where this rank holds no piece, and so cannot know.
    dtype: str | None
    shape: Index
    pieces: Sequence[Piece]
    library: str = "numpy"
    #: The flat ranges that the pieces came from, if they did.
    spans: tuple[Span, ...] | None = None
    #: Whether the pieces say where they lie, as those of a DTensor or a Shard do.
    is_distributed: bool = False
    #: How many ranks are declared to hold the same values as this one. Any more are compared.
    copies: int = 1
    #: Whether replicas are expected to differ, and the lowest rank's is the one to store.
    lowest: bool = False
    #: With `lowest`: nothing keeps the replicas in step, so where they differ, each rank's own is stored as well.
    keeps_rank_copies: bool = False
    #: The axes as they lie in memory, outermost first. Empty for C order, and for memory with gaps or overlaps.
    order: Index = ()
    #: For a DTensor, the axis that each dimension of its mesh splits; None for a dimension that replicates it.
    placements: tuple[int | None, ...] = ()
    #: Equal for tensors that are one and the same memory.
    identity: Hashable = None
    #: What the state holds, where this object took its place.
    value: Any = None

    @staticmethod
    def whole(dtype: str, shape: Sequence[int], buffer: Buffer, **more: Any) -> "Tensor":
        """A tensor that lies in one buffer."""
        return Tensor(dtype, tuple(shape), [Piece(whole(shape), buffer)], **more)

    @property
    def is_writable(self) -> bool:
        """Whether each element that this rank holds can be given a value of its own."""
        return all(buffer.is_writable for _, buffer in self.pieces)


class SaveOnly(ABC):
    """A value that a save takes for a tensor, but that has no memory for a load to fill: a lazy array."""

    @abstractmethod
    def __zckpt_tensor__(self) -> Tensor:
        """Its description, with buffers that read on demand."""


def unsupported(name: str, what: str, remedy: str) -> UnsupportedValueError:
    """The error for a tensor of a kind that zckpt refuses."""
    return UnsupportedValueError(f"{name!r} is {what}, which zckpt neither saves nor loads into. {remedy}.")


def require_few_axes(name: str, count: int) -> None:
    """Refuse a tensor with more axes than the format allows."""
    if count > MAX_AXES:
        raise unsupported(name, f"a tensor with {count} axes", f"Reshape it to at most {MAX_AXES}")


def describe_array(array: Any, name: str) -> Tensor | None:
    """A numpy array's description; None for any other value."""
    if not isinstance(array, np.ndarray):
        return None
    if type(array) not in (np.ndarray, np.memmap):
        raise unsupported(name, f"a {type(array).__name__}", "Use plain numpy arrays")
    dtype = dtype_name(array.dtype)
    if dtype not in ITEMSIZE:
        raise unsupported(name, f"an array of {array.dtype}", f"Use a list, or one of {', '.join(ITEMSIZE)}")
    require_few_axes(name, array.ndim)
    tensor = Tensor.whole(dtype, array.shape, array_buffer(np.asarray(array)), value=array)
    if array.size:
        tensor.identity = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
    if not array.flags.c_contiguous:
        tensor.order = order_of(array.shape, array.strides, array.itemsize)
    return tensor


def describe_shard(shard: Shard | FlatShard, name: str, describe: Callable[[Any, str], Tensor | None]) -> Tensor:
    """The description of a Shard or FlatShard. `describe` gives that of one of its local tensors."""
    try:
        shape = _global_shape(shard)
        locals_ = _local_pieces(shard, lambda value: describe(value, name))
        tensor = Tensor(None, shape, [], is_distributed=True, value=shard)
        if isinstance(shard, Shard):
            tensor.pieces = [_box_piece(local.tensor, local.position, shape) for local in locals_]
            tensor.order = next((local.tensor.order for local in locals_ if local.tensor.order), ())
        else:
            tensor.spans = tuple(_span(local.tensor, local.position, shape) for local in locals_)
            tensor.pieces = [
                piece
                for local, span in zip(locals_, tensor.spans, strict=True)
                for piece in _span_pieces(local.value, span, shape, lambda part: describe(part, name))
            ]
    except UnsupportedValueError:
        raise
    except (TypeError, ValueError) as error:
        kind = type(shard).__name__
        raise StateMismatchError(f"The {kind} {name!r} is wrong: {error}. Correct its arguments.") from error
    if locals_:
        tensor.dtype, tensor.library = locals_[0].tensor.dtype, locals_[0].tensor.library
        identities = tuple(local.tensor.identity for local in locals_)
        if None not in identities:
            tensor.identity = (shape, identities, tuple(box for box, _ in tensor.pieces))
    return tensor


class _Local(NamedTuple):
    """One local tensor of a shard, its description, and its offset or start."""

    value: Any
    tensor: Tensor
    position: Any


def _global_shape(shard: Shard | FlatShard) -> Index:
    shape = tuple(map(operator.index, shard.shape))
    if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(shape) > MAX_INTEGER // 16:
        raise ValueError(f"its shape {list(shape)} is out of range")
    return shape


def _local_pieces(shard: Shard | FlatShard, describe: Callable[[Any], Tensor | None]) -> list[_Local]:
    values: Any = shard.local
    positions: Any = shard.offset if isinstance(shard, Shard) else shard.start
    if not isinstance(values, list | tuple):
        values, positions = [values], [positions]
    found: list[_Local] = []
    for value, position in zip(values, positions, strict=True):
        tensor = describe(value)
        if tensor is None or tensor.is_distributed or (found and tensor.dtype != found[0].tensor.dtype):
            raise ValueError("its local pieces are not all plain tensors or arrays of one dtype")
        found.append(_Local(value, tensor, position))
    return found


def _box_piece(local: Tensor, offset: Sequence[int], shape: Index) -> Piece:
    offset = tuple(map(operator.index, offset))
    if len(offset) == len(local.shape) == len(shape):
        box = box_at(offset, local.shape)
        inside = all(start >= 0 and stop <= size for (start, stop), size in zip(box, shape, strict=True))
        if inside or not volume(box):  # ranks without rows often count on past the end
            box = tuple(
                (min(max(0, start), size), min(max(0, stop), size))
                for (start, stop), size in zip(box, shape, strict=True)
            )
            return Piece(box, local.pieces[0].buffer)
    raise ValueError(f"a piece of shape {list(local.shape)} at {list(offset)} does not lie inside {list(shape)}")


def _span(local: Tensor, start: int, shape: Index) -> Span:
    if len(local.shape) != 1:
        raise ValueError(f"its local piece has the shape {list(local.shape)}, and must have one axis")
    start, (length,) = operator.index(start), local.shape
    if length and not 0 <= start <= math.prod(shape) - length:
        raise ValueError(f"{length} elements from {start} on do not lie inside {list(shape)}; leave out any padding")
    return (start, start + length) if length else (0, 0)


def _span_pieces(local: Any, span: Span, shape: Index, describe: Callable[[Any], Any]) -> list[Piece]:
    pieces = []
    at = 0
    for box in span_boxes(span, shape):
        # Splitting a single axis is always a view, in numpy and in torch.
        part = describe(local[at : at + volume(box)].reshape(shape_of(box)))
        pieces.append(Piece(box, part.pieces[0].buffer))
        at += volume(box)
    return pieces
