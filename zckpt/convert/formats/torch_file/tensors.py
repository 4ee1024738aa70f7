"""How torch pickles tensors, and what its restricted reading allows: all private names that the reader uses."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import _utils, _weights_only_unpickler
from torch._tensor import _rebuild_from_type_v2

from zckpt.convert.files.members import Member, MemberArray
from zckpt.convert.formats.torch_file.pending import Pending, made_real
from zckpt.convert.state.contents import Stored
from zckpt.engine.state.memory_order import order_of, strides_of
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.limits import MAX_AXES
from zckpt.plan.boxes import Index

# The position of the device among the arguments of the functions that would put a tensor on the one that it came from.
_DEVICE_ARGUMENT: dict[object, int] = {
    _utils._rebuild_device_tensor_from_cpu_tensor: 2,
    _utils._rebuild_device_tensor_from_numpy: 2,
    _utils._rebuild_wrapper_subclass: 6,
}


def allowed_globals() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` allows now, by name: its own list, and what the program has added."""
    blocked = _weights_only_unpickler._blocklisted_modules
    added = _weights_only_unpickler._get_user_allowed_globals()
    allowed = {name: value for name, value in added.items() if name.rpartition(".")[0] not in blocked}
    allowed.update(_weights_only_unpickler._get_allowed_globals())
    return allowed


def noted(maker: Any, made: Any) -> Any:
    """What a pickle has made. The old classes of sparse tensors do not check their indices, so `finish_load` will."""
    if isinstance(made, torch.Tensor) and made.is_sparse and maker in torch._tensor_classes:
        _utils._sparse_tensors_to_validate.append(made)
    return made


def finish_load() -> None:
    """torch collects the sparse tensors that it has rebuilt, until their load ends with this."""
    _utils._validate_loaded_sparse_tensors()


def is_storage_type(value: object) -> bool:
    """Whether this is what `allowed_globals` has for a name such as "torch.FloatStorage"."""
    return value is torch.UntypedStorage or isinstance(value, torch.serialization.StorageType)


def dtype_of(storage_type: Any) -> torch.dtype:
    """The dtype in whose elements a storage's size is counted."""
    if not is_storage_type(storage_type):
        raise ValueError(f"{storage_type!r:.80} is not a type of storage")
    dtype: torch.dtype = getattr(storage_type, "dtype", torch.uint8)
    return dtype


class Storage(Pending):
    """A storage whose bytes are a member's."""

    def __init__(self, member: Member, dtype: torch.dtype, *, is_big_endian: bool) -> None:
        # No bound method, which would make a cycle, and keep temporary files until that is collected.
        super().__init__(functools.partial(_real_storage, member, dtype, is_big_endian))
        self.member = member
        self.dtype = dtype
        self.is_big_endian = is_big_endian


def _real_storage(member: Member, dtype: torch.dtype, is_big_endian: bool) -> Any:
    untyped = torch.UntypedStorage(0)
    if member.size:
        memory = member.tested_window().in_memory(alignment=max(ITEMSIZE.values()))
        untyped = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    if is_big_endian != (sys.byteorder == "big"):
        untyped = untyped.clone()
        untyped.byteswap(dtype)
    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


class Rebuilder:
    """Takes the place of torch's functions that rebuild ordinary tensors, for one pickle."""

    def __init__(self) -> None:
        #: Tensors that are the same view of one storage are tied.
        self._by_view: dict[MemberArray, Stored] = {}
        self._storages: dict[Stored, Storage] = {}
        self._tensors: list[Pending] = []

    def ordinary_tensor(self, function: Any, arguments: tuple[Any, ...]) -> Pending | None:
        """The result of a call, without making the call. None unless that is an ordinary tensor."""
        stored = self._stored_by(function, arguments)
        if stored is None:
            return None
        self._tensors.append(Pending(functools.partial(call_for_real, function, arguments), stored))
        return self._tensors[-1]

    def follow_real_storages(self) -> None:
        """Let each tensor become real whose storage has: it may be tied to one in an object, or have been changed."""
        for tensor in self._tensors:
            if tensor.stored in self._storages and self._storages[tensor.stored].is_real:
                tensor.stored = None

    def _stored_by(self, function: Any, arguments: tuple[Any, ...]) -> Stored | None:
        """The tensor that a call would make, if it is an ordinary one."""
        if function in (_utils._rebuild_tensor, _utils._rebuild_tensor_v2):
            return self._view(arguments, None, arguments[6:])
        if function is _utils._rebuild_tensor_v3:
            return self._view(arguments, arguments[6], arguments[7:])
        if function in (_utils._rebuild_parameter, _utils._rebuild_parameter_with_state, torch.nn.Parameter):
            return _stored_of(arguments[:1])
        if function is _rebuild_from_type_v2 and arguments[1] in (torch.Tensor, torch.nn.Parameter):
            return self._stored_by(arguments[0], arguments[2])  # a tensor with attributes
        if function is _utils._rebuild_device_tensor_from_cpu_tensor:
            data = _stored_of(arguments[:1])
            if data is not None and data.dtype == _name_of(arguments[1]):
                return data
        return None

    def _view(self, arguments: tuple[Any, ...], dtype: object, metadata: tuple[Any, ...]) -> Stored | None:
        """A tensor with metadata has a pending conjugation or negation, so its bytes are not its values."""
        storage, offset, shape, strides = arguments[:4]
        if not isinstance(storage, Storage) or any(metadata) or len(shape) > MAX_AXES:
            return None
        if storage.is_big_endian and dtype is not None:  # torch swaps the storage's bytes by its own dtype
            return None
        name = _name_of(dtype or storage.dtype)
        if name not in ITEMSIZE:
            return None
        shape, strides = tuple(shape), tuple(strides)
        if len(shape) != len(strides) or any(type(number) is not int for number in (offset, *shape, *strides)):
            raise ValueError("a tensor's offset, shape and strides are malformed")
        array = MemberArray(storage.member, offset * ITEMSIZE[name], name, shape, strides, storage.is_big_endian)
        if not all(shape):
            return _stored_at(array)
        stored = self._by_view.setdefault(array, _stored_at(array))
        self._storages[stored] = storage
        return stored


def call_for_real(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """The result of a pickle's call, as `torch.load(map_location="cpu")` has it."""
    return noted(function, function(*made_real(_on_the_cpu(function, arguments))))


def _on_the_cpu(function: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """What `map_location="cpu"` does for tensors that name their device themselves."""
    if function is _rebuild_from_type_v2:
        inner, new_type, inner_arguments, state = arguments
        return inner, new_type, _on_the_cpu(inner, inner_arguments), state
    position = _DEVICE_ARGUMENT.get(function)
    if position is None:
        return arguments
    return (*arguments[:position], torch.device("cpu"), *arguments[position + 1 :])


def _name_of(dtype: object) -> str | None:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else None


def _stored_of(first_argument: tuple[Any, ...]) -> Stored | None:
    if first_argument and isinstance(first_argument[0], Pending):
        return first_argument[0].stored
    return None


def _stored_at(array: MemberArray) -> Stored:
    return Stored(array.dtype, array.shape, array, "torch", order_of(array.shape, array.strides), check=array.check)


def part_of(tensor: Stored, start: int, shape: Index) -> Stored:
    """The elements from `start` on of a contiguous tensor that `load` gave, seen in C order as a tensor of `shape`.

    Raises ValueError if the tensor is of another kind, or has too few elements.
    """
    array = tensor.buffer
    if not isinstance(array, MemberArray) or not _is_contiguous(array):
        raise ValueError(f"a tensor of shape {list(tensor.shape)} is not contiguous")
    elements = math.prod(tensor.shape)
    if not 0 <= start <= elements - math.prod(shape):
        raise ValueError(f"a tensor of {elements:,} elements has no part of shape {list(shape)} at {start:,}")
    first_byte = array.start + start * ITEMSIZE[array.dtype]
    return _stored_at(dataclasses.replace(array, start=first_byte, shape=shape, strides=strides_of(shape, ())))


def _is_contiguous(array: MemberArray) -> bool:
    axes = zip(array.shape, array.strides, strides_of(array.shape, ()), strict=True)
    return not all(array.shape) or all(size == 1 or stride == usual for size, stride, usual in axes)
