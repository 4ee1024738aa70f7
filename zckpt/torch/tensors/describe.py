"""Torch tensors of every kind, as the engine's tensors."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece
from zckpt.engine.state.memory_order import order_of
from zckpt.engine.state.tensors import Tensor, require_few_axes, unsupported
from zckpt.format.dtypes import ITEMSIZE, carrier
from zckpt.plan.boxes import box_at, slices, volume
from zckpt.torch import internals
from zckpt.torch.tensors import frameworks
from zckpt.torch.tensors.devices.addresses import address_of, has_own_memory
from zckpt.torch.tensors.devices.buffer import DeviceBuffer
from zckpt.torch.tensors.devices.queues import queue_of, wait_if_pinned
from zckpt.torch.tensors.placements import LocalBox, local_boxes, local_shape, split_axes
from zckpt.torch.tensors.protection import BorrowedBuffer, Protections
from zckpt.torch.tensors.subclasses import torchao

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEMSIZE if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_dtensor(value: object) -> bool:
    """Whether the value is a DTensor. Asking imports nothing."""
    return isinstance(value, internals.loaded("torch.distributed.tensor", "DTensor"))


class _Sharding(NamedTuple):
    """What all DTensors of one shape, mesh and placements have in common on this rank."""

    #: Stands for the whole of this in an identity, since it is quick to hash.
    number: int
    boxes: list[LocalBox]
    local_shape: tuple[int, ...]
    copies: int
    axes: tuple[int | None, ...]


class Describer:
    """Describes the tensors of one save or load, and works out each way to shard one only once."""

    def __init__(self) -> None:
        self._shardings: dict[Hashable, _Sharding] = {}
        self._protections = Protections()

    def describe(self, value: torch.Tensor, name: str) -> Tensor:
        """Raises UnsupportedValueError for a tensor whose elements cannot be read and written where they lie."""
        if type(value) is not torch.Tensor:
            if is_dtensor(value):
                return self._describe_dtensor(value, name)
            if internals.is_sharded_tensor(value):
                return self._describe_sharded_tensor(value, name)
            if torchao.unwrapped(value) is not value:
                return dataclasses.replace(self.describe(torchao.unwrapped(value), name), value=value)
        dtype = _checked_dtype(value, name)
        shape, strides = tuple(value.shape), value.stride()
        identity: Hashable = id(value)
        if value.numel() and not (value.is_conj() or value.is_neg()):
            identity = (address_of(value), shape, strides, dtype)
        buffer, order = self._buffer(value, dtype), order_of(shape, strides)
        return Tensor.whole(dtype, shape, buffer, library="torch", order=order, identity=identity, value=value)

    def _describe_dtensor(self, value: Any, name: str) -> Tensor:
        local = torchao.unwrapped(internals.local_tensor(value))
        dtype = _checked_dtype(local, name)
        sharding = self._sharding(value, name)
        shape, strides = tuple(local.shape), local.stride()
        if shape != sharding.local_shape and (local.numel() or math.prod(sharding.local_shape)):
            what = (
                f"a DTensor whose local shape is {list(shape)} where its placements give {list(sharding.local_shape)}"
            )
            raise unsupported(name, what, "Say where its pieces lie with zckpt.Shard")
        pieces = []
        for box, place in sharding.boxes:
            part = local[slices(place)] if len(sharding.boxes) > 1 and volume(box) else local
            pieces.append(Piece(box, self._buffer(part, dtype)))
        # A DTensor has no address of its own. Its local tensor has, unless that is empty.
        identity = (sharding.number, address_of(local), strides, dtype) if local.numel() else id(value)
        return Tensor(
            dtype,
            tuple(value.shape),
            pieces,
            "torch",
            is_distributed=True,
            copies=sharding.copies,
            order=order_of(shape, strides),
            placements=sharding.axes,
            identity=identity,
            value=value,
        )

    def _sharding(self, value: Any, name: str) -> _Sharding:
        mesh, shape, placements = value.device_mesh, tuple(value.shape), value.placements
        key = (shape, id(mesh), placements)
        sharding = self._shardings.get(key)
        if sharding is None:
            coordinate = mesh.get_coordinate()
            try:
                boxes = [] if coordinate is None else local_boxes(shape, mesh.shape, coordinate, placements)
            except ValueError as error:
                raise unsupported(name, f"a DTensor with {error}", "Redistribute it to Shard or Replicate") from None
            axes = split_axes(placements)
            copies = math.prod(size for size, axis in zip(mesh.shape, axes, strict=True) if axis is None)
            sharding = self._shardings[key] = _Sharding(len(self._shardings), boxes, local_shape(boxes), copies, axes)
        return sharding

    def _describe_sharded_tensor(self, value: Any, name: str) -> Tensor:
        """FSDP1 hands out its parameters as ShardedTensors."""
        pieces = []
        for shard in value.local_shards():
            if shard.tensor.numel():
                box = box_at(shard.metadata.shard_offsets, shard.tensor.shape)
                pieces.append(Piece(box, self._buffer(shard.tensor, _checked_dtype(shard.tensor, name))))
        dtype, shape = DTYPE_NAMES[value.dtype], tuple(value.size())
        return Tensor(dtype, shape, pieces, "torch", is_distributed=True, identity=id(value), value=value)

    def _buffer(self, value: torch.Tensor, dtype: str) -> Buffer:
        if not value.numel():
            return HostBuffer(np.empty(value.shape, carrier(dtype)))
        queue = queue_of(value)
        if queue is not None:
            return DeviceBuffer(value, queue)
        wait_if_pinned(value)
        array = np.asarray(_HostMemory(value, dtype))
        if value.untyped_storage().resizable():
            return HostBuffer(array)
        return BorrowedBuffer(array, self._protections)


def _checked_dtype(value: torch.Tensor, name: str) -> str:
    """The dtype's name, if this is a tensor whose elements can be read and written where they lie."""
    if type(value) is not torch.Tensor:
        _check_subclass(value, name)
    if value.is_meta:
        raise unsupported(name, "a meta tensor", "Give it memory first, with to_empty or zckpt.load(..., device=)")
    if not value.is_cpu and not has_own_memory(value.device):
        what = f"a tensor on the device {value.device.type!r}, whose memory zckpt cannot reach"
        raise unsupported(name, what, "Pass a copy on the CPU; after a load, copy that to the device")
    if value.layout != torch.strided or value.is_nested:
        raise unsupported(name, "a sparse or nested tensor", "Use to_dense(), or save its indices and values apart")
    if value.dtype not in DTYPE_NAMES:
        raise unsupported(name, f"a tensor of {value.dtype}", f"View or convert it to one of {', '.join(DTYPES)}")
    if not value.data_ptr() and value.numel():
        raise unsupported(name, "a tensor whose memory has been freed", "Pass the module that manages it instead")
    require_few_axes(name, value.ndim)
    return DTYPE_NAMES[value.dtype]


def _check_subclass(value: torch.Tensor, name: str) -> None:
    """A subclass of Parameter that intercepts no operation only adds attributes, and is as good as a plain tensor."""
    cls = type(value)
    if nn.parameter.is_lazy(value):
        raise unsupported(name, "an uninitialized tensor of a lazy module", "Run the module once first")
    is_plain_parameter = (
        isinstance(value, nn.Parameter)
        and cls.__torch_dispatch__ is nn.Parameter.__torch_dispatch__
        and cls.__torch_function__ is nn.Parameter.__torch_function__
    )
    if not is_plain_parameter:
        remedy = "Convert it to plain tensors, give it __tensor_flatten__, or register it with zckpt.register_type"
        raise unsupported(name, f"a tensor of the subclass {cls.__qualname__}", remedy)
    frameworks.require_real_values(value, name)


class _HostMemory:
    """Shows numpy a tensor on the CPU. `Tensor.numpy` would forbid for good to resize it, as observers and FSDP do."""

    def __init__(self, tensor: torch.Tensor, dtype: str) -> None:
        self._storage = tensor.untyped_storage()
        itemsize = ITEMSIZE[dtype]
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * itemsize for stride in tensor.stride()]),
            "typestr": carrier(dtype).str,
        }
