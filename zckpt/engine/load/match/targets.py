"""The tensors that a load fills, each with the saved tensor that it is filled from."""

from typing import Any, NamedTuple

from zckpt.engine.load.match.findings import Findings
from zckpt.engine.load.match.fresh import Fresh
from zckpt.engine.load.match.saved import SavedTree
from zckpt.engine.load.selection import Selection
from zckpt.engine.load.shared_memory import SharedMemory
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.buffers import CastBuffer, Piece
from zckpt.engine.state.tensors import Tensor, unsupported
from zckpt.format.dtypes import FLOAT4_PAIRS
from zckpt.format.manifest import TensorInfo
from zckpt.format.values import Node


class Target(NamedTuple):
    """A tensor of the state that is filled in place."""

    saved_name: str
    tensor: Tensor
    #: The tensor's pieces, as buffers of the saved dtype.
    pieces: list[Piece]


class Targets:
    """Applies the rule for tensors: the same shape and dtype, unless `pad` or `cast` allows another."""

    def __init__(
        self, saved: SavedTree, adapter: Adapter, selection: Selection, findings: Findings, fresh: Fresh
    ) -> None:
        self._saved, self._adapter, self._selection = saved, adapter, selection
        self._findings, self._fresh = findings, fresh
        self.in_place: list[Target] = []
        #: The ids of tensors that `pad` does not apply to, since a load hook may resize them.
        self.resizable: set[int] = set()
        self.shared_memory = SharedMemory(saved.source)

    def describe(self, value: Any, name: str) -> Tensor:
        """Raises UnsupportedValueError for a tensor that cannot be loaded into."""
        self._adapter.require_loadable(value, name, self._selection.takes)
        tensor = self._adapter.tensor(value, name)
        assert tensor is not None
        return tensor

    def fill(
        self, tensor: Tensor, node: Node, name: str, *, pad: bool, cast: bool = False, is_new: bool = False
    ) -> bool:
        """Plan to fill a tensor from a tensor node; or note the mismatch, and return False.

        A new tensor is not part of the state yet. It is filled early, in one pass. `cast` allows another dtype even
        though no pattern names this tensor.
        """
        saved_name, info = self._saved.name_to_read(node), self._saved.info(node)
        assert info is not None
        if not has_shape(tensor, info, pad=pad) or not self._has_dtype(tensor, info, name, cast=cast):
            own, other = f"{tensor.dtype}{list(tensor.shape)}", f"{info.dtype}{list(info.shape)}"
            self._findings.mismatched[name] = f"{own} in the state, {other} in the checkpoint"
            return False
        if not tensor.is_writable:
            raise unsupported(name, "read-only, or broadcast", "Pass a copy that can be written to")
        pieces = list(tensor.pieces)
        if tensor.shape != info.shape:
            self._findings.padded.append(name)
        if tensor.dtype is not None and tensor.dtype != info.dtype:
            self._findings.cast.append(name)
            pieces = [Piece(box, CastBuffer(buffer, tensor.dtype, info.dtype)) for box, buffer in pieces]
        if self.shared_memory.claim(tensor, saved_name, is_new=is_new):
            if is_new:
                self._fresh.wanted.append((saved_name, pieces))
            else:
                self.in_place.append(Target(saved_name, tensor, pieces))
        return True

    def _has_dtype(self, tensor: Tensor, info: TensorInfo, name: str, *, cast: bool) -> bool:
        if tensor.dtype is None or tensor.dtype == info.dtype:
            return True
        if FLOAT4_PAIRS in (tensor.dtype, info.dtype):  # an element is two numbers
            return False
        drops_imaginary = info.dtype.startswith("complex") and not tensor.dtype.startswith("complex")
        return (cast or name in self._selection.cast) and not drops_imaginary


def has_shape(tensor: Tensor, info: TensorInfo, *, pad: bool) -> bool:
    """Whether a tensor has a saved one's shape or, with `pad`, its number of axes."""
    return tensor.shape == info.shape or (pad and len(tensor.shape) == len(info.shape))
