"""The one extra copy of the state that a background save reads from."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece, Staging, array_in
from zckpt.engine.state.tensors import Tensor
from zckpt.engine.state.transfers import Copies
from zckpt.format.dtypes import ITEMSIZE, Array
from zckpt.plan.boxes import Box, slabs, slices, volume, whole
from zckpt.threads import run_all, thread_count

_ALIGNMENT = 64
# A large piece on the host is copied in slabs of this size, so that several threads share it.
_SLAB_BYTES = 32 << 20


class _SlabCopy(NamedTuple):
    source: Buffer
    slab: Box
    target: Array

    def run(self) -> None:
        self.source.read(self.slab, self.target)


class _Room(NamedTuple):
    """Bytes for the pieces that lie on the host, and for those on devices. Only the latter get pinned."""

    host: int
    device: int


class Arena:
    """Memory for snapshots. It is kept between saves, since touching new pages costs several times the copy."""

    def __init__(self) -> None:
        self._memory: tuple[Staging, Staging] | None = None

    def release(self) -> None:
        """Let the memory go, once the last snapshot is no longer referred to."""
        self._memory = None

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same tensors in this arena, valid until the next call. Tied ones are copied once.

        The devices' copies are queued first, and run while threads copy what lies on the host. The largest lead: a
        small one takes longer to queue than to run, and the device would stand idle.
        """
        identities: dict[str, Hashable] = {name: tensor.identity or name for name, tensor in tensors.items()}
        distinct = {identities[name]: tensor for name, tensor in tensors.items()}
        for_host, for_devices = self._reserve(_room_for(distinct.values()))
        pieces: dict[Hashable, list[Piece]] = {identity: [] for identity in distinct}
        host_copies: list[_SlabCopy] = []
        with Copies() as device_copies:
            for identity, tensor in sorted(distinct.items(), key=lambda item: -math.prod(item[1].shape)):
                for box, buffer, dtype in _filled_pieces(tensor):
                    if buffer.queue is None:
                        array, for_host = _take(for_host, box, dtype)
                        host_copies += _slab_copies(buffer, array)
                    else:
                        array, for_devices = _take(for_devices, box, dtype)
                        device_copies.read(buffer, whole(array.shape), array)
                    pieces[identity].append(Piece(box, HostBuffer(array)))
            run_all(_SlabCopy.run, host_copies, thread_count())
            return {  # inside the block, since the devices are still at work
                name: dataclasses.replace(tensor, pieces=pieces[identities[name]], value=None)
                for name, tensor in tensors.items()
            }

    def _reserve(self, room: _Room) -> list[memoryview]:
        if self._memory is None or len(self._memory[0]) < room.host or len(self._memory[1]) < room.device:
            self.release()  # first, so that the old and the new never exist together
            self._memory = Staging.allocate(room.host), Staging.allocate(room.device)
            for memory in self._memory:
                memory.keep_from_forks()
        return [memoryview(memory) for memory in self._memory]


def _filled_pieces(tensor: Tensor) -> list[tuple[Box, Buffer, str]]:
    """The pieces that have elements, with their dtype."""
    if tensor.dtype is None:  # this rank holds nothing of it
        return []
    return [(box, buffer, tensor.dtype) for box, buffer in tensor.pieces if volume(box)]


def _room_for(tensors: Iterable[Tensor]) -> _Room:
    host = device = 0
    for tensor in tensors:
        for box, buffer, dtype in _filled_pieces(tensor):
            if buffer.queue is None:
                host += _piece_bytes(box, dtype)
            else:
                device += _piece_bytes(box, dtype)
    return _Room(host, device)


def _take(free: memoryview, box: Box, dtype: str) -> tuple[Array, memoryview]:
    """An array for a piece, and the memory that is left."""
    return array_in(free, box, dtype), free[_piece_bytes(box, dtype) :]


def _slab_copies(source: Buffer, target: Array) -> list[_SlabCopy]:
    cut = slabs(target.shape, _SLAB_BYTES // target.itemsize)
    return [_SlabCopy(source, slab, target[slices(slab)]) for slab in cut]


def _piece_bytes(box: Box, dtype: str) -> int:
    size = volume(box) * ITEMSIZE[dtype]
    padding = -size % _ALIGNMENT
    return size + padding
