"""What kind of tensor each saved tensor of a parameter's state becomes: plain or sharded, and in which memory order.

A tensor that was laid out as its parameter was is laid out as the parameter is now, which is what resharding and fused
kernels need. Any other comes back as the kind that it was saved as.
"""

from typing import Any

import torch

from zckpt.engine.load.match.saved import SavedTree
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Index
from zckpt.torch.tensors.allocate import empty, empty_dtensor, saved_placements
from zckpt.torch.tensors.describe import is_dtensor


class Moments:
    """Makes tensors for the state of `param`. `saved_param` is its record, or that of a tensor laid out like it."""

    def __init__(self, saved: SavedTree, param: Any, saved_param: TensorInfo | None) -> None:
        self._saved, self._param, self._saved_param = saved, param, saved_param

    def follows_param(self, info: TensorInfo) -> bool:
        """For a saved tensor of its parameter's shape: whether it lay as the parameter did."""
        saved_param = self._saved_param
        if saved_param is None:
            return not (is_dtensor(self._param) and info.placements)
        if not is_dtensor(self._param):
            return info.order == saved_param.order
        return not self.was_plain(info) and (info.placements == saved_param.placements or not saved_param.placements)

    def was_plain(self, info: TensorInfo) -> bool:
        """Whether it was a plain tensor though its parameter was a DTensor. Format 1.0 has only layouts to tell by."""
        saved_param = self._saved_param
        if saved_param is None or info.placements:
            return False
        if saved_param.placements:
            return True
        is_whole = self._saved.was_replicated
        return info.shape == saved_param.shape and is_whole(info) and not is_whole(saved_param)

    def as_saved(self, info: TensorInfo, shape: Index, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Room for a tensor that does not follow its parameter. If `shape` is padded, it is filled with zeros."""
        if is_dtensor(self._param) and (info.placements or (shape and not self.was_plain(info))):
            tensor = empty_dtensor(shape, info.order, dtype, self._param, saved_placements(info, self._param))
        else:
            tensor = empty(shape, info.order, dtype, device)
        return tensor if shape == info.shape else tensor.zero_()

    def is_of_saved_kind(self, tensor: torch.Tensor, info: TensorInfo) -> bool:
        """Whether a tensor that the optimizer has now may stay, as far as being sharded goes."""
        if is_dtensor(tensor):
            return not self.was_plain(info)
        return not (info.placements and is_dtensor(self._param))
