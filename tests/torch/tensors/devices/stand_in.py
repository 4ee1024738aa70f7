"""An accelerator made of CPU tensors, which puts off all work for as long as a real one may.

It takes the place of torch's functions, so zckpt's own device code runs unchanged. Nothing that is queued on a stream
runs before somebody waits for that stream. So a missing wait, or a copy on the wrong stream, gives wrong bytes every
time. It also has CUDA's rules for registered memory, and a failed registration leaves its error for the next kernel.
"""

import contextlib
import threading
import time
from collections import deque

import torch

from zckpt.engine.save import background
from zckpt.engine.state import buffers
from zckpt.torch.tensors import describe
from zckpt.torch.tensors.devices import pinning, queues

_copy = torch.Tensor.copy_
_new_empty = torch.Tensor.new_empty


class Stream:
    def __init__(self):
        self.work = deque()
        self.waits = 0
        self._lock = threading.Lock()

    def synchronize(self):
        with self._lock, torch.inference_mode():
            self.waits += 1
            while self.work:
                self.work.popleft()()


class Runtime:
    """`torch.cuda.cudart()`. It refuses to register more than `limit` bytes in all."""

    def __init__(self, thread):
        self.ranges = {}
        self.limit = float("inf")
        self.refusals = 0
        self._thread = thread

    def cudaHostRegister(self, address, size, flags):
        assert not any(address < low + length and low < address + size for low, length in self.ranges.items())
        if sum(self.ranges.values()) + size > self.limit:
            self.refusals += 1
            self._thread.last_error = "out of memory"
            return 2
        self.ranges[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.ranges[address]
        return 0

    def cudaGetErrorString(self, status):
        return "out of memory"

    def is_registered(self, tensor):
        start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        for low, length in list(self.ranges.items()):
            if start < low + length and low < stop:
                if start < low or stop > low + length:
                    raise RuntimeError("CUDA error: invalid argument")
                return True
        return False


class _ThreadState(threading.local):
    stream = None
    last_error = None


class StandIn:
    """`kind` is the type of device that it passes for. As "mps" it has no streams to offer, and bears one thread."""

    def __init__(self, kind):
        self.device = torch.device(kind, 0)
        self._thread = _ThreadState()
        self.runtime = Runtime(self._thread)
        self.streams = [Stream()]
        #: Bytes that have crossed to or from the host, by whether the copy was only queued.
        self.crossed = {True: 0, False: 0}
        self.pinned_tensors = []
        self._storages = {}
        self._in_use = threading.Lock()

    def put(self, tensor):
        """Count a tensor's memory as the device's."""
        self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._storages

    def launch(self, kernel):
        """Queue a function on this thread's stream, and raise the thread's last error, as torch does."""
        error, self._thread.last_error = self._thread.last_error, None
        if error:
            raise RuntimeError(f"CUDA error: {error}")
        self.current_stream().work.append(kernel)

    def current_stream(self, index=None):
        return self._thread.stream or self.streams[0]

    def set_stream(self, stream):
        assert self.device.type != "mps"
        self._thread.stream = stream

    def use_new_stream(self):
        self.streams.append(Stream())
        self._thread.stream = self.streams[-1]

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.synchronize()

    @property
    def is_idle(self):
        return not any(stream.work for stream in self.streams)

    def _copy(self, target, source, non_blocking=False):
        on_host = [tensor for tensor in (target, source) if not self.holds(tensor)]
        if len(on_host) == 2:
            return _copy(target, source, non_blocking)
        with self._alone_on_mps():
            if on_host:
                self._cross(target, source, on_host[0], non_blocking)
            else:
                self.launch(lambda: _copy(target, source))
        return target

    def _cross(self, target, source, host, non_blocking):
        for tensor in (target, source):
            assert tensor.is_contiguous(), "torch would rearrange it on the host"
            has_sign = tensor.is_conj() or tensor.is_neg()
            assert not has_sign, "torch would apply the sign before the copy has run"
        assert self.runtime.is_registered(host) or not non_blocking, "a queued copy needs pinned memory"
        self.crossed[non_blocking] += host.nbytes
        self.current_stream().work.append(lambda: _copy(target, source))
        if not non_blocking:
            self.current_stream().synchronize()

    @contextlib.contextmanager
    def _alone_on_mps(self):
        if self.device.type != "mps":
            yield
            return
        assert self._in_use.acquire(blocking=False), "two threads are using MPS"
        time.sleep(0.001)  # which lets any other thread in
        yield
        self._in_use.release()

    def _new_empty(self, like, shape):
        made = _new_empty(like, shape)
        if self.holds(like):
            self.put(made).untyped_storage().fill_(0xAB)
        return made

    def _new_ones(self, like, shape):
        made = self._new_empty(like, shape)
        self.launch(lambda: made.fill_(1))
        return made

    def _queue_of(self, tensor):
        return queues.queue_on(self.device) if self.holds(tensor) else queues.queue_of(tensor)

    @contextlib.contextmanager
    def installed(self, patch):
        """`patch` is a MonkeyPatch. Memory that is pinned meanwhile is dropped at the end."""
        for name in ("current_stream", "set_stream", "synchronize"):
            patch.setattr(torch.accelerator, name, getattr(self, name))
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(self.device.type))
        patch.setattr(torch.accelerator, "device_index", lambda index: contextlib.nullcontext())
        patch.setattr(torch.cuda, "cudart", lambda: self.runtime)
        patch.setattr(torch.Tensor, "copy_", lambda *args, **options: self._copy(*args, **options))
        patch.setattr(torch.Tensor, "new_empty", lambda *args: self._new_empty(*args))
        patch.setattr(torch.Tensor, "new_ones", lambda *args: self._new_ones(*args))
        patch.setattr(torch.Tensor, "is_pinned", lambda tensor: any(tensor is one for one in self.pinned_tensors))
        patch.setattr(describe, "queue_of", self._queue_of)
        patch.setattr(pinning, "_has_warned", False)
        patch.setattr(buffers, "_idle", [])
        self.generator = Generator(patch, torch.get_device_module(self.device))
        background.release_memory()
        try:
            yield self
        finally:
            background.release_memory()
            buffers._idle.clear()


class Generator:
    """A device module's random state. Until the device is initialized, torch queues a new one before any seed."""

    def __init__(self, patch, module):
        self.state = b"first"
        self.is_initialized = True
        self.pending_seed = None
        patch.setattr(module, "is_available", lambda: True)
        patch.setattr(module, "get_rng_state", self.get)
        patch.setattr(module, "set_rng_state", self.set)
        if hasattr(module, "is_initialized"):
            patch.setattr(module, "is_initialized", lambda: self.is_initialized)

    def get(self):
        if not self.is_initialized:
            self.is_initialized = True
            self.state = self.pending_seed or self.state
        return torch.tensor(list(self.state), dtype=torch.uint8)

    def set(self, state):
        self.state = bytes(state.tolist())
