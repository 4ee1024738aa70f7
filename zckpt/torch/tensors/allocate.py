"""New tensors for a load to fill."""

from collections.abc import Sequence
from typing import Any

import torch

from zckpt.engine.state.memory_order import strides_of
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Index
from zckpt.torch.tensors.describe import DTYPES
from zckpt.torch.tensors.placements import local_boxes, local_shape, split_axes
from zckpt.torch.tensors.subclasses.inner import local_part, with_local


def empty(shape: Index, order: Index, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """A plain tensor whose axes lie in memory in this order."""
    return torch.empty_strided(shape, strides_of(shape, order), dtype=dtype, device=device)


def empty_as_saved(info: TensorInfo, device: torch.device | str) -> torch.Tensor:
    """A plain tensor with a saved one's shape, dtype and order in memory."""
    return empty(info.shape, info.order, DTYPES[info.dtype], device)


def plain_like(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor that is laid out as a parameter is. It is plain, even if the parameter is quantized."""
    local = local_part(param)
    if not hasattr(local, "__tensor_flatten__"):
        return torch.empty_like(param, dtype=dtype, requires_grad=False)
    return with_local(param, torch.empty(local.shape, dtype=dtype, device=local.device))


def empty_dtensor(shape: Index, order: Index, dtype: torch.dtype, like: Any, placements: Sequence[Any]) -> torch.Tensor:
    """A DTensor on the mesh and device of the DTensor `like`. No rank talks to another to make it."""
    from torch.distributed.tensor import DTensor

    mesh = like.device_mesh
    coordinate = mesh.get_coordinate()
    # `from_local` would move an offloaded tensor to the mesh's device. It leaves a meta tensor where it is.
    is_offloaded = like.device.type != mesh.device_type
    device = "meta" if is_offloaded else like.device
    if coordinate is None:
        local = torch.empty(0, dtype=dtype, device=device)
    else:
        local = empty(local_shape(local_boxes(shape, mesh.shape, coordinate, placements)), order, dtype, device)
    made = DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides_of(shape, order))
    return torch.empty_like(made, device=like.device) if is_offloaded else made


def saved_placements(info: TensorInfo, like: Any) -> list[Any]:
    """Placements on the mesh of the DTensor `like` that split a tensor along the axes that it was split along."""
    from torch.distributed.tensor import Replicate, Shard

    axes = list(info.placements)
    if len(axes) != like.device_mesh.ndim:  # the mesh has changed, so just its innermost dimension splits
        first = next((axis for axis in axes if axis is not None), None)
        axes = [*[None] * (like.device_mesh.ndim - 1), first]
    if tuple(axes) == split_axes(like.placements):
        return list(like.placements)  # which also know in what order the dimensions split
    return [Replicate() if axis is None else Shard(axis) for axis in axes]
