"""Tensors whose memory numpy cannot see: those on a device, and lazily conjugated or negated views."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from zckpt.engine.state.buffers import Buffer, Staging
from zckpt.engine.state.footprints import Footprint
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, slices

# Integers that torch and numpy both have, to carry each width's bits.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_NUMPY_BITS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64, 16: np.complex128}

_PORTABLE = 1  # cudaHostRegisterPortable
_pinning = threading.Lock()


class DeviceBuffer(Buffer):
    """On CUDA, copies run on a side stream, after the work that was queued when the buffer was made."""

    def __init__(self, tensor: torch.Tensor, ready: "torch.cuda.Event | None") -> None:
        self._tensor, self._ready = tensor, ready

    @contextlib.contextmanager
    def _copying(self, host: Array) -> Iterator[torch.Tensor]:
        """Gives `host` as a tensor, and returns when the copies made inside are done."""
        if not host.flags.writeable:  # torch takes no read-only memory
            host = host.copy()
        # Inference mode also permits writing to the tensors that were made in it.
        with torch.inference_mode():
            typed = torch.from_numpy(host.view(_NUMPY_BITS[host.itemsize])).view(self._tensor.dtype)
            if self._ready is None:
                yield typed
                return
            stream = _side_stream(self._tensor.device)
            # Without the device, a new thread would return to device 0 afterwards, and create a context there.
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                _pin(host)
                stream.wait_event(self._ready)
                yield typed
                stream.record_event().synchronize()

    def read(self, box: Box, out: Array) -> None:
        with self._copying(out) as host:
            # A copy from a device takes a view that is not contiguous for its bits, without its pending sign.
            host.copy_(self._tensor[slices(box)].resolve_conj().resolve_neg())

    def write(self, box: Box, values: Array) -> None:
        with self._copying(values) as host:
            target = self._tensor[slices(box)]
            if target.is_conj() or target.is_neg():
                target.copy_(host.to(target.device))  # only a copy within one device applies the sign in every case
            else:
                target.copy_(host, non_blocking=self._ready is not None)

    def footprint(self) -> Footprint:
        tensor, itemsize = self._tensor, self._tensor.element_size()
        strides = tuple(stride * itemsize for stride in tensor.stride())
        return Footprint(str(tensor.device), tensor.data_ptr(), tuple(tensor.shape), strides, itemsize)

    @property
    def is_writable(self) -> bool:
        tensor = self._tensor
        return not (
            tensor.numel()
            and any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        )


@functools.cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


def _pin(host: Array) -> None:
    """Page-lock the engine's reused memory, once. Any other memory still works, at the speed of a pageable copy."""
    owner: Any = host
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    with _pinning:
        if isinstance(owner, Staging) and "pin" not in vars(owner):
            vars(owner)["pin"] = _Pin(owner)


class _Pin:
    """An attribute of the memory, because attributes go before it is unmapped, and its weak references after."""

    def __init__(self, memory: Staging) -> None:
        memory.keep_from_forks()  # the device would go on using the old pages
        runtime, address = torch.cuda.cudart(), np.frombuffer(memory, np.uint8).ctypes.data
        torch.cuda.check_error(runtime.cudaHostRegister(address, len(memory), _PORTABLE))
        weakref.finalize(self, runtime.cudaHostUnregister, address).atexit = False
