"""The order in which a device's copies run: after the work that the caller has queued, and before what it queues next.

| Device | Copies |
|---|---|
| CUDA and ROCm | On the caller's stream. Those with pinned memory are only queued |
| XPU | On the caller's stream, each waited for |
| Any other, such as MPS | One at a time in the process, between two waits for the whole device |

A stream of zckpt's own would gain nothing, since the caller is held up for as long as a device is read or written.
"""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from zckpt.format.dtypes import Array
from zckpt.torch.tensors.devices.addresses import is_accelerator
from zckpt.torch.tensors.devices.pinning import Run, pinned_runs

_WITH_STREAMS = ("cuda", "xpu")
# MPS crashes if two threads use it at once. A signal handler may start a save on the thread that holds this.
_one_at_a_time = threading.RLock()


class DeviceQueue(ABC):
    """The engine's `CopyQueue` for one device. Any thread may use it."""

    @abstractmethod
    def in_order(self) -> contextlib.AbstractContextManager[None]:
        """What this thread does with the device inside the block comes after the caller's work."""

    @abstractmethod
    def wait(self) -> None:
        """Return once all that was done in such blocks has run."""

    def runs(self, host: Array, peer: torch.Tensor) -> list[Run]:
        """How to cut a copy between a contiguous array and a tensor on the device."""
        return [Run(0, host.size, is_pinned=False)]


@dataclass(frozen=True)
class _StreamQueue(DeviceQueue):
    """Uses no events: torch destroys one by way of the thread's current GPU, where that may create a context."""

    device: torch.device
    #: The caller's current stream. Each other thread has its own, at first the default one.
    stream: torch.Stream

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        # Not `with self.stream`, which keeps what it is to restore in the object that the threads share, and returns
        # a new thread to GPU 0 in a way that creates a context there.
        with torch.accelerator.device_index(self.device.index):
            before = torch.accelerator.current_stream(self.device.index)
            try:
                torch.accelerator.set_stream(self.stream)
                yield
            finally:
                torch.accelerator.set_stream(before)

    def wait(self) -> None:
        self.stream.synchronize()

    def runs(self, host: Array, peer: torch.Tensor) -> list[Run]:
        return pinned_runs(host, peer) if self.device.type == "cuda" else super().runs(host, peer)


@dataclass(frozen=True)
class _SerialQueue(DeviceQueue):
    device: torch.device

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        with _one_at_a_time:
            self._synchronize()
            yield
            self._synchronize()

    def wait(self) -> None:
        """Each block has waited for itself."""

    def _synchronize(self) -> None:
        if is_accelerator(self.device):
            torch.accelerator.synchronize(self.device)
        else:
            torch.get_device_module(self.device).synchronize(self.device)


def queue_of(tensor: torch.Tensor) -> DeviceQueue | None:
    """None if numpy can use the tensor's memory. Call this on the thread that has queued work for the tensor."""
    if tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
        return None
    return queue_on(tensor.device)


def queue_on(device: torch.device) -> DeviceQueue:
    """The queue that follows this thread's work on a device."""
    if device.type in _WITH_STREAMS and is_accelerator(device):
        return _StreamQueue(device, torch.accelerator.current_stream(device.index))
    return _SerialQueue(device)


def wait_if_pinned(tensor: torch.Tensor) -> None:
    """A queued copy may still be filling or reading a pinned tensor on the host, as when a model is offloaded."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return
    module = getattr(torch, accelerator.type, None)
    # False in a forked child too, where asking CUDA about an address is an error. MPS does not have this function.
    is_initialized = getattr(module, "is_initialized", lambda: True)
    if not (is_initialized() and tensor.is_pinned()):
        return
    if accelerator.type in _WITH_STREAMS:
        torch.accelerator.current_stream().synchronize()
    else:
        torch.accelerator.synchronize()
