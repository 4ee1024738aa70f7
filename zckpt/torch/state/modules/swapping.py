"""Give a meta tensor memory in place: it stays the same Python object, so all that refer to it follow.

`to_empty` makes new parameters instead, which unties them and leaves an optimizer with the old ones.
`torch.utils.swap_tensors` also swaps their attributes, and refuses tensors with weak references, as an LSTM's are. So
this module uses torch's private side, and FSDP2's. `tests/torch/state/test_meta.py` fails if that changes.
"""

import contextlib
import ctypes
import functools
import mmap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from zckpt.torch import internals
from zckpt.torch.tensors.subclasses import torchao

# Python keeps these with the object. Assigning them again tells autograd, which keeps them with the contents.
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MIN_BYTES_FOR_HUGE_PAGES = 512 << 10


def give_memory(
    tensors: Sequence[torch.Tensor], modules: Iterable[nn.Module], device: torch.device, undo: contextlib.ExitStack
) -> None:
    """Give distinct meta tensors uninitialized memory. Closing `undo` puts them back on the meta device.

    `modules` are all those of the models that have the tensors.
    """
    # Not as inference tensors, which could not be trained.
    with torch.inference_mode(False), torch.no_grad():
        allocator = _Allocator(tensors, device)
        for tensor in tensors:
            other = allocator.like(tensor).requires_grad_(tensor.requires_grad)
            _swap(tensor, other)
            undo.callback(_swap, tensor, other)
        given = set(map(id, tensors))
        for record in _fsdp2_records(modules):
            if id(record.sharded_param) in given:
                undo.callback(functools.partial(setattr, record, "_sharded_param_data", record._sharded_param_data))
                record.reset_sharded_param()  # pads the shard, and points the all-gather at it


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor itself or, for a DTensor or another subclass that wraps tensors, the innermost of those."""
    names = _inner_names(tensor)
    if not names:
        return [tensor]
    return [plain for name in names for plain in plain_tensors(getattr(tensor, name))]


def _inner_names(tensor: Any) -> list[str]:
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    return [name for name in tensor.__tensor_flatten__()[0] if isinstance(getattr(tensor, name), torch.Tensor)]


class _Allocator:
    """Makes tensors with memory. Those that are views of one storage on the meta device become views of one again."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._users = Counter(plain.untyped_storage() for tensor in tensors for plain in plain_tensors(tensor))
        self._shared: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def like(self, tensor: Any) -> torch.Tensor:
        """An uninitialized tensor of the same shape, dtype, order in memory and sharding."""
        if _inner_names(tensor):
            return self._like_wrapper(tensor)
        if not tensor.is_meta:
            return tensor.detach()  # type: ignore[no-any-return]
        storage = tensor.untyped_storage()
        if self._users[storage] == 1:
            new = torch.empty_like(tensor, device=self._device)
            _ask_for_huge_pages(new)
            return new
        if storage not in self._shared:
            self._shared[storage] = torch.UntypedStorage(storage.nbytes(), device=self._device)
        view = torch.empty(0, dtype=tensor.dtype, device=self._device)
        return view.set_(self._shared[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _like_wrapper(self, tensor: Any) -> torch.Tensor:
        names, context = tensor.__tensor_flatten__()
        context = torchao.context_on(self._device, tensor, context)
        parts = {name: getattr(tensor, name) for name in names}
        parts |= {name: self.like(parts[name]) for name in _inner_names(tensor)}
        wrapper: torch.Tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
        return wrapper


def _ask_for_huge_pages(tensor: torch.Tensor) -> None:
    """As numpy does for its arrays. Otherwise the kernel takes longer to hand out pages than the load to fill them.

    The allocator puts tensors side by side, so several small ones can share a huge page. A refusal does no harm.
    """
    if tensor.is_cpu and tensor.nbytes >= _MIN_BYTES_FOR_HUGE_PAGES and hasattr(mmap, "MADV_HUGEPAGE"):
        into_page = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - into_page), ctypes.c_size_t(into_page + tensor.nbytes)
        _libc().madvise(start, length, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _swap(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange the contents of two tensors. Each keeps its class and attributes."""
    torch._C._swap_tensor_impl(tensor, other)
    for name in _inner_names(tensor):
        inner = getattr(tensor, name)
        setattr(tensor, name, getattr(other, name))
        setattr(other, name, inner)
    for name in _GRADIENT_HOOKS:
        hooks = getattr(tensor, name)
        if hooks is not None:
            setattr(tensor, name, hooks)


def _fsdp2_records(modules: Iterable[Any]) -> list[Any]:
    """What FSDP2 keeps for each parameter that it manages."""
    fsdp_module = internals.loaded("torch.distributed.fsdp", "FSDPModule")
    states = {module._get_fsdp_state() for module in modules if isinstance(module, fsdp_module)}  # type: ignore[attr-defined]
    return [record for state in states for group in _fsdp2_groups(state) for record in group.fsdp_params]


def _fsdp2_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [group for group in [state._fsdp_param_group] if group is not None]  # older versions of torch
