"""Which tensors are wrappers, and the plain tensors inside them."""

from collections.abc import Callable
from typing import Any

import torch

from zckpt.errors import UnsupportedValueError
from zckpt.format.registry import BY_TYPE
from zckpt.torch import internals
from zckpt.torch.tensors.describe import is_dtensor
from zckpt.torch.tensors.subclasses import torchao


def local_part(tensor: Any) -> Any:
    """A DTensor's local tensor. Any other value is itself."""
    return internals.local_tensor(tensor) if is_dtensor(tensor) else tensor


def is_wrapper(value: Any) -> bool:
    """Whether the value is a tensor whose data is all in the tensors that its `__tensor_flatten__` names."""
    cls = type(value)
    if not (hasattr(cls, "__tensor_flatten__") and isinstance(value, torch.Tensor)):
        return False
    # DTensors have rules of their own, and the result of a collective may not have arrived yet.
    if is_dtensor(value) or cls.__module__.startswith("torch.distributed.") or value.is_nested:
        return False
    return torchao.unwrapped(value) is value and not _has_own_memory(value)


def is_subclass(value: Any) -> bool:
    """Whether the value is a wrapper, or a DTensor of one. A class that the user has registered goes by that."""
    return hasattr(type(value), "__tensor_flatten__") and type(value) not in BY_TYPE and is_wrapper(local_part(value))


def _has_own_memory(tensor: torch.Tensor) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # a wrapper's storage has a size, but no address
        return False


def members(wrapper: Any) -> dict[str, torch.Tensor]:
    """The tensors right inside a wrapper, by attribute."""
    names, _ = wrapper.__tensor_flatten__()
    found = {name: getattr(wrapper, name) for name in names}
    for name, tensor in found.items():
        if not isinstance(tensor, torch.Tensor) or getattr(wrapper, name) is not tensor:
            raise UnsupportedValueError(
                f"{type(wrapper).__name__}.{name} is not a tensor that stays the same object, so a load could not "
                "fill it. Have __tensor_flatten__ name plain attributes, or use zckpt.register_type."
            )
    return found


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    """All the tensors at the bottom of a wrapper. Those in a wrapper inside it have dotted names."""
    found = {}
    for name, member in members(wrapper).items():
        if is_wrapper(member):
            found.update({f"{name}.{path}": tensor for path, tensor in inner_tensors(member).items()})
        else:
            found[name] = member
    return found


def with_local(like: Any, local: torch.Tensor) -> torch.Tensor:
    """`local` as the shard of a DTensor that is laid out as `like` is. If that is no DTensor, just `local`."""
    if not is_dtensor(like):
        return local
    from torch.distributed.tensor import DTensor

    made = DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return made.to(like.device)  # it has moved to the mesh's device, where an offloaded parameter is not


def rebuilt(tensor: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A tensor like this wrapper, or DTensor of one, with each of its members changed."""
    wrapper = local_part(tensor)
    changed = {name: change(member) for name, member in members(wrapper).items()}
    _, context = wrapper.__tensor_flatten__()
    return with_local(tensor, type(wrapper).__tensor_unflatten__(changed, context, wrapper.shape, wrapper.stride()))
