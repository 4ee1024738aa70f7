"""Tensors with known bits on each device, made and read by torch's own copies and none of zckpt's."""

import numpy as np
import torch

from zckpt.format.dtypes import Array

_INTEGERS = {2: torch.int16, 4: torch.int32}


class TorchDevice:
    """A `Device` of `zckpt.cli.doctor.exam`, which describes the methods."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.name = str(device)

    def put(self, bits: Array) -> torch.Tensor:
        dtype = torch.bfloat16 if bits.itemsize == 2 else torch.float32
        # The last step runs on the device, and may still be queued when a save begins.
        return torch.from_numpy(~bits).to(self._device).bitwise_not_().view(dtype)

    def get(self, tensor: torch.Tensor) -> Array:
        bits: Array = tensor.cpu().view(_INTEGERS[tensor.element_size()]).numpy()
        return np.ascontiguousarray(bits)

    def clear(self, tensor: torch.Tensor) -> None:
        tensor.zero_()


def host() -> TorchDevice:
    """The CPU."""
    return TorchDevice(torch.device("cpu"))


def accelerators(place: int, neighbours: int) -> list[TorchDevice]:
    """The share of this machine's accelerators for the rank that has this place among the machine's ranks.

    Together the ranks have all, and each has at least one. The first becomes the current device, as in training.
    """
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if kind else 0
    if kind is None or not count:
        return []
    indices = range(place % count, count, neighbours)
    if count > 1:  # MPS has one device, and no call to choose it
        torch.accelerator.set_device_index(indices[0])
    return [TorchDevice(torch.device(kind.type, index)) for index in indices]
