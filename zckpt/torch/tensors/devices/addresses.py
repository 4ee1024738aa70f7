"""Where a tensor's elements lie, on devices whose `data_ptr` is an address and on those where it is not."""

import torch

# Elsewhere a storage's pointer may be a handle. On MPS it is that of a small object that stands for the buffer, so the
# pointer plus an offset can equal the pointer of an unrelated tensor.
_WITH_ADDRESSES = ("cpu", "cuda", "xpu")


def has_own_memory(device: torch.device) -> bool:
    """False where tensors are nodes of a graph that has yet to run, as on XLA, or where torch cannot wait for them."""
    if device.type in _WITH_ADDRESSES:
        return True
    return device.type not in ("xla", "lazy") and is_accelerator(device)


def is_accelerator(device: torch.device) -> bool:
    """Whether `torch.accelerator` speaks for this device. It does for one type in each process."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def address_of(tensor: torch.Tensor) -> tuple[str, int]:
    """The name of an address space, and the first element's address in it. Tensors in different ones never overlap."""
    if tensor.is_cpu:
        return "cpu", tensor.data_ptr()
    device = tensor.device
    if device.type in _WITH_ADDRESSES:
        return str(device), tensor.data_ptr()
    return f"{device} {tensor.untyped_storage().data_ptr()}", int(tensor.storage_offset()) * tensor.element_size()
