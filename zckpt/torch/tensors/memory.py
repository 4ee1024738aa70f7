"""Which tensors lie in the same memory, and copies that do not."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from zckpt.torch import internals
from zckpt.torch.tensors.describe import is_dtensor
from zckpt.torch.tensors.devices.addresses import address_of, has_own_memory
from zckpt.torch.tensors.subclasses import torchao
from zckpt.torch.tensors.subclasses.inner import inner_tensors, is_subclass, local_part, rebuilt


def plain_part(value: Any) -> torch.Tensor | None:
    """The tensor, or a DTensor's local one, if that has strided memory of its own. None for anything else."""
    value = torchao.unwrapped(local_part(value))
    if not isinstance(value, torch.Tensor) or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if nn.parameter.is_lazy(value) or internals.is_sharded_tensor(value):
        return None
    if value.is_nested or value.layout != torch.strided:
        return None
    return value if value.is_cpu or has_own_memory(value.device) else None


def storage_key(value: Any) -> Hashable:
    """Equal for tensors that are views of one allocation. None for a value that has none."""
    if is_subclass(value):
        return storage_key(next(iter(inner_tensors(local_part(value)).values()), None))
    plain = plain_part(value)
    if plain is None or not plain.untyped_storage().data_ptr():
        return None
    return plain.device, plain.untyped_storage().data_ptr()


def is_same_view(one: torch.Tensor, other: Any) -> bool:
    """Whether `other` is `one` in all but identity, as `one.detach()` is."""

    def view(tensor: torch.Tensor) -> Hashable:
        layout = tensor.shape, tensor.stride(), tensor.dtype
        return address_of(tensor), layout, tensor.is_conj(), tensor.is_neg()

    if is_subclass(one) and type(one) is type(other) and type(local_part(one)) is type(local_part(other)):
        ours, theirs = inner_tensors(local_part(one)), inner_tensors(local_part(other))
        is_alike = one.shape == other.shape and ours.keys() == theirs.keys()
        return is_alike and all(is_same_view(ours[name], theirs[name]) for name in ours)
    first, second = plain_part(one), plain_part(other)
    if first is None or second is None or is_dtensor(one) != is_dtensor(other):
        return False
    return view(first) == view(second)


def has_values(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether a tensor holds, bit for bit, what copying `source` into it gives. True where that cannot be told."""
    own, other = plain_part(tensor), plain_part(source)
    if own is None or other is None or own.numel() != other.numel():
        return True
    flat = (one.detach().resolve_conj().resolve_neg().contiguous().view(-1) for one in (own, other.to(own)))
    return torch.equal(*(one.view(torch.uint8) for one in flat))


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of nested dicts, lists and tuples with each tensor changed. Other objects stay the same ones."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        result = copy.copy(value)  # of the same type, and with a state_dict's versions
        for key, item in value.items():
            result[key] = map_tensors(item, change)
        return result
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested dicts, lists and tuples."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in other memory. A tensor without plain memory is returned as it is."""
    if is_subclass(tensor):
        return rebuilt(tensor, detached_copy)
    return tensor if plain_part(tensor) is None else tensor.detach().clone()
