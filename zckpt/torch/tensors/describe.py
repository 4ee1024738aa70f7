"""Torch tensors of every kind, as the engine's tensors."""

import math
from typing import Any

import torch
from torch import nn

from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece
from zckpt.engine.state.tensors import Tensor, unsupported
from zckpt.format.dtypes import ITEMSIZE, carrier
from zckpt.format.limits import MAX_AXES
from zckpt.plan.boxes import Box, box_at, slices, volume
from zckpt.torch import internals
from zckpt.torch.tensors.device import BITS, DeviceBuffer
from zckpt.torch.tensors.placements import local_boxes

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEMSIZE}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_dtensor(value: object) -> bool:
    return isinstance(value, internals.loaded("torch.distributed.tensor", "DTensor"))


class Describer:
    """For one save or load."""

    def __init__(self) -> None:
        #: For each way to cut a DTensor: this rank's boxes, their copies, and a number that is quick to hash.
        self._boxes: dict[Any, tuple[list[tuple[Box, Box]], int, int]] = {}

    def describe(self, value: torch.Tensor, name: str) -> Tensor:
        if is_dtensor(value):
            return self._dtensor(value, name)
        if internals.is_sharded_tensor(value):
            return self._sharded(value, name)
        dtype = _check(value, name)
        identity: Any = id(value)
        if value.numel() and not (value.is_conj() or value.is_neg()):
            identity = (value.device, value.data_ptr(), value.shape, value.stride(), dtype)
        return Tensor.whole(dtype, value.shape, _buffer(value, dtype), library="torch", identity=identity, value=value)

    def _dtensor(self, value: Any, name: str) -> Tensor:
        local, mesh, shape = internals.local_tensor(value), value.device_mesh, tuple(value.shape)
        dtype = _check(local, name)
        key = (shape, id(mesh), value.placements)
        if (known := self._boxes.get(key)) is None:
            coordinate = mesh.get_coordinate()
            try:
                boxes = [] if coordinate is None else local_boxes(shape, mesh.shape, coordinate, value.placements)
            except ValueError as error:
                raise unsupported(name, f"a DTensor with {error}", "Redistribute it to Shard or Replicate") from None
            copies = math.prod(
                size for size, one in zip(mesh.shape, value.placements, strict=True) if one.is_replicate()
            )
            known = self._boxes[key] = boxes, copies, len(self._boxes)
        boxes, copies, cut = known
        expected = tuple(stop for _, stop in boxes[-1][1]) if boxes else (0,)
        if tuple(local.shape) != expected and (local.numel() or math.prod(expected)):
            raise unsupported(
                name,
                f"a DTensor whose local shape is {list(local.shape)} where its placements give {list(expected)}",
                "Say where its pieces lie with zckpt.Shard",
            )
        is_one = len(boxes) == 1
        pieces = [
            Piece(box, _buffer(local if is_one or not volume(box) else local[slices(place)], dtype))
            for box, place in boxes
        ]
        # A DTensor has no address of its own. Its local tensor has, unless that is empty.
        identity = (cut, local.device, local.data_ptr(), local.stride(), dtype) if local.numel() else id(value)
        return Tensor(dtype, shape, pieces, "torch", is_distributed=True, copies=copies, identity=identity, value=value)

    def _sharded(self, value: Any, name: str) -> Tensor:
        pieces = [
            Piece(
                box_at(shard.metadata.shard_offsets, shard.tensor.shape),
                _buffer(shard.tensor, _check(shard.tensor, name)),
            )
            for shard in value.local_shards()
            if shard.tensor.numel()
        ]
        return Tensor(
            DTYPE_NAMES[value.dtype],
            tuple(value.size()),
            pieces,
            "torch",
            is_distributed=True,
            identity=id(value),
            value=value,
        )


def _check(value: torch.Tensor, name: str) -> str:
    """The dtype's name, if this is a tensor whose elements can be read and written as they lie."""
    cls = type(value)
    if nn.parameter.is_lazy(value):
        raise unsupported(name, "an uninitialized tensor of a lazy module", "Run the module once first")
    # A subclass of Parameter that does not intercept operations only adds attributes.
    is_parameter = isinstance(value, nn.Parameter) and cls.__torch_dispatch__ is nn.Parameter.__torch_dispatch__
    if cls is not torch.Tensor and not (is_parameter and cls.__torch_function__ is nn.Parameter.__torch_function__):
        raise unsupported(
            name,
            f"a tensor of the subclass {cls.__qualname__}",
            "Convert it to plain tensors, or register it with zckpt.register_type",
        )
    if value.is_meta:
        raise unsupported(name, "a meta tensor", "Give it memory first, as module.to_empty(device=...) does")
    if value.layout != torch.strided or value.is_nested:
        raise unsupported(name, "a sparse or nested tensor", "Use to_dense(), or save its indices and values apart")
    if value.dtype not in DTYPE_NAMES or value.ndim > MAX_AXES:
        raise unsupported(
            name,
            f"a tensor of {value.dtype} with {value.ndim} axes",
            f"Use at most {MAX_AXES} axes, and view or convert it to one of {', '.join(DTYPES)}",
        )
    return DTYPE_NAMES[value.dtype]


def _buffer(value: torch.Tensor, dtype: str) -> Buffer:
    value = value.detach()
    if not (value.is_conj() or value.is_neg()):
        value = value.view(BITS[ITEMSIZE[dtype]])  # no kernel then looks at what the bits mean
        if value.is_cpu:
            return HostBuffer(value.numpy().view(carrier(dtype)))
    # One event for each tensor, since a tensor that was just allocated may be the newest work on the stream.
    return DeviceBuffer(value, torch.cuda.current_stream(value.device).record_event() if value.is_cuda else None)
