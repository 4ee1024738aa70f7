"""Tensors whose memory numpy cannot see: those on a device, and lazily conjugated or negated views.

Only contiguous runs cross between host and device. For any other layout torch would rearrange the elements on the
host, at once, whether or not the copy has run. So a strided or signed view goes through a small tensor on its device.
That may be dropped while its copies are still queued, since the allocator reuses memory in the stream's order.
"""

import numpy as np
import torch

from zckpt.engine.state.buffers import WINDOW, Buffer
from zckpt.engine.state.footprints import Footprint
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, slabs, slices
from zckpt.torch.tensors.devices.addresses import address_of
from zckpt.torch.tensors.devices.queues import DeviceQueue

# Integers that torch and numpy both have, to carry each width's bits.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_NUMPY_BITS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64, 16: np.complex128}


class DeviceBuffer(Buffer):
    """A tensor that only torch's own copies can read and write."""

    queue: DeviceQueue

    def __init__(self, tensor: torch.Tensor, queue: DeviceQueue) -> None:
        tensor = tensor.detach()
        if not _has_pending_sign(tensor):
            tensor = tensor.view(_BITS[tensor.element_size()])  # no kernel then looks at what the bits mean
        self._tensor, self.queue = tensor, queue

    def read(self, box: Box, out: Array) -> None:
        try:
            self.start_read(box, out)
        finally:
            self.queue.wait()

    def write(self, box: Box, values: Array) -> None:
        try:
            self.start_write(box, values)
        finally:
            self.queue.wait()

    def start_read(self, box: Box, out: Array) -> None:
        if not out.flags.c_contiguous:
            dense = np.empty(out.shape, out.dtype)
            self.read(box, dense)
            np.copyto(out, dense)
            return
        with torch.inference_mode(), self.queue.in_order():
            source = self._tensor[slices(box)]
            if _is_plain_run(source):
                self._download(source, out)
                return
            for slab in slabs(out.shape, WINDOW // out.itemsize):
                part = source[slices(slab)]
                self._download(part.new_empty(part.shape).copy_(part), out[slices(slab)])

    def start_write(self, box: Box, values: Array) -> None:
        if not (values.flags.c_contiguous and values.flags.writeable):  # torch takes no read-only memory
            values = values.copy()
        # Inference mode also permits writing to the tensors that were made in it.
        with torch.inference_mode(), self.queue.in_order():
            target = self._tensor[slices(box)]
            if _is_plain_run(target):
                self._upload(values, target)
                return
            for slab in slabs(values.shape, WINDOW // values.itemsize):
                part = target[slices(slab)]
                dense = part.new_empty(part.shape)
                self._upload(values[slices(slab)], dense)
                part.copy_(dense)

    def _download(self, source: torch.Tensor, out: Array) -> None:
        flat, host = source.view(-1), self._flat_tensor(out)
        for start, stop, is_pinned in self.queue.runs(out, source):
            host[start:stop].copy_(flat[start:stop], non_blocking=is_pinned)

    def _upload(self, values: Array, target: torch.Tensor) -> None:
        flat, host = target.view(-1), self._flat_tensor(values)
        for start, stop, is_pinned in self.queue.runs(values, target):
            flat[start:stop].copy_(host[start:stop], non_blocking=is_pinned)

    def _flat_tensor(self, host: Array) -> torch.Tensor:
        return torch.from_numpy(host.reshape(-1).view(_NUMPY_BITS[host.itemsize])).view(self._tensor.dtype)

    def footprint(self) -> Footprint:
        tensor, itemsize = self._tensor, self._tensor.element_size()
        strides = tuple(stride * itemsize for stride in tensor.stride())
        return Footprint(*address_of(tensor), tuple(tensor.shape), strides, itemsize)

    @property
    def is_writable(self) -> bool:
        # With a stride of zero, several elements are one.
        sizes_and_strides = zip(self._tensor.shape, self._tensor.stride(), strict=True)
        return not any(size > 1 and not stride for size, stride in sizes_and_strides)


def _has_pending_sign(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _is_plain_run(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not _has_pending_sign(tensor)
