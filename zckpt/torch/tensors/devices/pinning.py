"""Page-locks the engine's reused memory for CUDA, so that copies to and from it need not block.

Memory is registered in slabs, each when a copy first reaches it, since drivers refuse ranges that are too large. CUDA
refuses a copy that lies partly in a registered range, so copies are cut where slabs meet.
"""

import contextlib
import os
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from zckpt.engine.results import warn
from zckpt.engine.state.buffers import Staging
from zckpt.format.dtypes import Array

SLAB_BYTES = 256 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU of the process

# A signal handler may start a save on a thread that holds it.
_lock = threading.RLock()
_has_warned = False


class Run(NamedTuple):
    """Consecutive elements of a host array that one copy may cover."""

    start: int
    stop: int
    is_pinned: bool


def pinned_runs(host: Array, peer: torch.Tensor) -> list[Run]:
    """Pin a contiguous array for copies with the CUDA tensor `peer`, if it lies in the engine's reused memory.

    Call this with the peer's device current. Other memory, and slabs that the driver refuses, stay pageable.
    """
    memory = _owner_of(host)
    if not isinstance(memory, Staging):
        return [Run(0, host.size, is_pinned=False)]
    with _lock:
        if "slabs" not in vars(memory):
            vars(memory)["slabs"] = _Slabs(memory)
        slabs: _Slabs = vars(memory)["slabs"]
        return slabs.runs(host, peer)


def _owner_of(host: Array) -> object:
    owner: Any = host
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner


class _Slabs:
    """An attribute of the memory, because attributes go before it is unmapped, and its weak references after."""

    def __init__(self, memory: Staging) -> None:
        memory.keep_from_forks()  # the device would go on using the old pages
        self._address, self._size = np.frombuffer(memory, np.uint8).ctypes.data, len(memory)
        self._pinned: set[int] = set()
        #: After one refusal no more is asked for: the system is probably short of memory that it may lock.
        self._was_refused = False

    def runs(self, host: Array, peer: torch.Tensor) -> list[Run]:
        low = host.ctypes.data - self._address
        high = low + host.nbytes
        runs = []
        for slab in range(low // SLAB_BYTES, (high - 1) // SLAB_BYTES + 1):
            if slab not in self._pinned and not self._was_refused:
                self._pin(slab, peer)
            start, stop = max(low, slab * SLAB_BYTES), min(high, (slab + 1) * SLAB_BYTES)
            runs.append(Run((start - low) // host.itemsize, (stop - low) // host.itemsize, slab in self._pinned))
        return runs

    def _pin(self, slab: int, peer: torch.Tensor) -> None:
        offset = slab * SLAB_BYTES
        address, size = self._address + offset, min(SLAB_BYTES, self._size - offset)
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostRegister(address, size, _PORTABLE)
        if int(status) == 0:
            weakref.finalize(self, _unpin, address, peer.device.index, os.getpid()).atexit = False
            self._pinned.add(slab)
            return
        self._was_refused = True
        _clear_last_error(peer)
        _warn_once(size, runtime.cudaGetErrorString(status))


def _unpin(address: int, device_index: int, pid: int) -> None:
    if os.getpid() == pid:  # a forked child cannot use CUDA
        # On whichever thread drops the memory. Without a current device, CUDA would create a context on GPU 0.
        with torch.accelerator.device_index(device_index):
            torch.cuda.cudart().cudaHostUnregister(address)


def _clear_last_error(peer: torch.Tensor) -> None:
    """CUDA keeps a failed call's error for the thread, and torch would raise it at the user's next kernel.

    torch has no binding for `cudaGetLastError`, but calls it after each launch. So a kernel of ours takes the blame.
    """
    with contextlib.suppress(RuntimeError):
        peer.new_ones(1)


def _warn_once(size: int, reason: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warn(
            f"CUDA could not pin {size / 2**20:.0f} MiB of host memory ({reason}). Copies to and from the GPU go on "
            "through pageable memory, which is slower. Check the free memory, and the job's limit (`ulimit -l`)."
        )
