"""Tensors of the state that share memory. Each must end with its saved values, so those must agree where they meet.

*Tied* tensors are one and the same view. Such a tensor is filled once, and its saved arrays are compared by digest.
*Overlapping* tensors are different views, such as a weight and its transpose. They are tested by experiment: fill them
all, see whether each still holds its values, and put back what they held before.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from zckpt.engine.saved.state import SavedBuffer, SavedState
from zckpt.engine.state.buffers import Buffer, CastBuffer, HostBuffer, Piece, bytes_of, copy_of, digest_of
from zckpt.engine.state.footprints import overlapping_groups
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import StateMismatchError
from zckpt.format.dtypes import Array, carrier
from zckpt.plan.boxes import Box, intersect, shape_of, volume, whole, within


class _Tie(NamedTuple):
    """A tensor that is one in the state, and two in the checkpoint."""

    tensor: Tensor
    first: str
    second: str


class _Part(NamedTuple):
    """The part of one of a tensor's pieces that the checkpoint has values for."""

    saved_name: str
    dtype: str
    buffer: Buffer
    #: Where the part lies in the tensor, and in the buffer.
    box: Box
    place: Box

    def read(self) -> Array:
        return copy_of(self.buffer, self.place, self.dtype)


class SharedMemory:
    """Hears of each tensor that a load is to fill, and then checks them together."""

    def __init__(self, source: SavedState) -> None:
        self._source, self._tensors = source, source.manifest.tensors
        #: The saved name that each tensor is filled from, by its identity.
        self._filled_from: dict[Hashable, str] = {}
        self._ties: list[_Tie] = []
        self._distinct: list[tuple[Tensor, str]] = []

    def is_filled(self, tensor: Tensor) -> bool:
        """Whether the tensor is filled already, under any of its names."""
        return tensor.identity in self._filled_from

    def is_filled_from_another(self, tensor: Tensor, saved_name: str) -> bool:
        """Whether the tensor is filled from another array than the one that is saved under this name."""
        first = self._filled_from.get(tensor.identity)
        return first is not None and self._tensors[first].path != self._tensors[saved_name].path

    def claim(self, tensor: Tensor, saved_name: str, *, is_new: bool = False) -> bool:
        """Note that a tensor is to hold a saved one. True for its first name, which is the one to fill it from."""
        if self.is_filled(tensor):
            if self.is_filled_from_another(tensor, saved_name):
                self._ties.append(_Tie(tensor, self._filled_from[tensor.identity], saved_name))
            return False
        if tensor.identity is not None:
            self._filled_from[tensor.identity] = saved_name
        if not is_new:
            self._distinct.append((tensor, saved_name))
        return True

    def require_agreement(self) -> None:
        """Raise StateMismatchError unless every tensor can hold its saved values. All are left as they were."""
        self._require_equal_ties()
        pieces = [(tensor, name, piece) for tensor, name in self._distinct for piece in tensor.pieces]
        for group in overlapping_groups([piece.buffer.footprint() for _, _, piece in pieces]):
            parts = (self._part(*pieces[member]) for member in group)
            self._require_compatible([part for part in parts if part is not None])

    def _require_equal_ties(self) -> None:
        @functools.cache
        def digest(name: str, box: Box) -> bytes:
            return digest_of(SavedBuffer(self._source, name), box, self._tensors[name].dtype)

        for tensor, first, second in self._ties:
            one, other = self._tensors[first], self._tensors[second]
            boxes = (intersect(box, whole(one.shape)) for box, _ in tensor.pieces)
            is_alike = (one.dtype, one.shape) == (other.dtype, other.shape)
            if not is_alike or any(digest(first, box) != digest(second, box) for box in boxes if box is not None):
                raise StateMismatchError(
                    f"{first!r} and {second!r} are one tensor in the state, but differ in the checkpoint. "
                    "Untie them, or exclude one."
                )

    def _part(self, tensor: Tensor, saved_name: str, piece: Piece) -> _Part | None:
        box = intersect(piece.box, whole(self._tensors[saved_name].shape))
        if box is None or not volume(box) or tensor.dtype is None:
            return None
        return _Part(saved_name, tensor.dtype, piece.buffer, box, within(box, piece.box))

    def _require_compatible(self, parts: list[_Part]) -> None:
        saved = self._saved_values(parts)
        before = [part.read() for part in parts]
        try:
            _write(parts, saved)
            pairs = zip(parts, saved, strict=True)
            spoilt = [part.saved_name for part, values in pairs if bytes_of(part.read()) != bytes_of(values)]
        finally:
            _write(parts, before)
        if spoilt:
            others = [name for name in dict.fromkeys(part.saved_name for part in parts) if name != spoilt[0]]
            raise StateMismatchError(
                f"{spoilt[0]!r} shares memory with {others[:5] or 'itself'} in the state, and the checkpoint has "
                "different values for the same elements. Give each tensor its own memory, or exclude one."
            )

    def _saved_values(self, parts: list[_Part]) -> list[Array]:
        arrays = [np.empty(shape_of(part.box), carrier(part.dtype)) for part in parts]
        wanted: defaultdict[str, list[Piece]] = defaultdict(list)
        for part, array in zip(parts, arrays, strict=True):
            saved_dtype = self._tensors[part.saved_name].dtype
            buffer: Buffer = HostBuffer(array)
            if saved_dtype != part.dtype:
                buffer = CastBuffer(buffer, part.dtype, saved_dtype)
            wanted[part.saved_name].append(Piece(part.box, buffer))
        self._source.plan(wanted.items()).fill()
        return arrays


def _write(parts: list[_Part], arrays: list[Array]) -> None:
    for part, values in zip(parts, arrays, strict=True):
        part.buffer.write(part.place, values)
