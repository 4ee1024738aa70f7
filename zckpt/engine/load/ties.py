"""Tensors that the state has under several names. Each is filled once, and the checkpoint must agree with that."""

import functools
from collections.abc import Hashable

from zckpt.engine.chunks.fetch import SavedBuffer
from zckpt.engine.chunks.source import Source
from zckpt.engine.state.buffers import digest_of
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import StateMismatchError
from zckpt.plan.boxes import Box, intersect, whole


class Ties:
    def __init__(self, source: Source) -> None:
        self._source, self._tensors = source, source.manifest.tensors
        #: The saved name that each tensor is filled from, by its identity.
        self._filled_from: dict[Hashable, str] = {}
        #: Tensors that are one in the state and two in the checkpoint, with both saved names.
        self._twins: list[tuple[Tensor, str, str]] = []

    def is_filled(self, tensor: Tensor) -> bool:
        return tensor.identity in self._filled_from

    def is_twin(self, tensor: Tensor, saved: str) -> bool:
        """Whether the tensor is filled from another array than the one that is saved under this name."""
        first = self._filled_from.get(tensor.identity)
        return first is not None and self._tensors[first].path != self._tensors[saved].path

    def claim(self, tensor: Tensor, saved: str) -> bool:
        """Whether this is the first name of the tensor, and so the one to fill it from."""
        if self.is_twin(tensor, saved):
            self._twins.append((tensor, self._filled_from[tensor.identity], saved))
        if self.is_filled(tensor):
            return False
        if tensor.identity is not None:
            self._filled_from[tensor.identity] = saved
        return True

    def require_equal_twins(self) -> None:
        @functools.cache
        def digest(name: str, box: Box) -> bytes:
            return digest_of(SavedBuffer(self._source, name), box, self._tensors[name].dtype)

        for tensor, first, second in self._twins:
            one, other = self._tensors[first], self._tensors[second]
            boxes = (intersect(box, whole(one.shape)) for box, _ in tensor.pieces)
            if (one.dtype, one.shape) != (other.dtype, other.shape) or any(
                digest(first, box) != digest(second, box) for box in boxes if box is not None
            ):
                raise StateMismatchError(
                    f"{first!r} and {second!r} are one tensor in the state, but differ in the checkpoint. "
                    "Untie them, or exclude one."
                )
