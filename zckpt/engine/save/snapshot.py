"""The one extra copy of the state that a background save reads from."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece, Staging, array_in
from zckpt.engine.state.tensors import Tensor
from zckpt.format.dtypes import ITEMSIZE, Array
from zckpt.plan.boxes import Box, shape_of, slabs, slices, volume
from zckpt.threads import run_all, thread_count

_ALIGNMENT = 64
# A large piece is copied in slabs of this size, so that several threads share it.
_SLAB_BYTES = 32 << 20


class _SlabCopy(NamedTuple):
    source: Buffer
    slab: Box
    target: Array

    def run(self) -> None:
        self.source.read(self.slab, self.target)


class Arena:
    """Memory for snapshots. It is kept between saves, since touching new pages costs several times the copy."""

    def __init__(self) -> None:
        self._memory: Staging | None = None

    def release(self) -> None:
        """Let the memory go, once the last snapshot is no longer referred to."""
        self._memory = None

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same tensors in this arena, valid until the next call. Tied ones are copied once."""
        identities: dict[str, Hashable] = {name: tensor.identity or name for name, tensor in tensors.items()}
        distinct = {identities[name]: tensor for name, tensor in tensors.items()}
        free = self._reserve(sum(map(_tensor_bytes, distinct.values())))
        pieces: dict[Hashable, list[Piece]] = {identity: [] for identity in distinct}
        copies: list[_SlabCopy] = []
        for identity, tensor in distinct.items():
            if tensor.dtype is None:  # this rank holds nothing of it
                continue
            for box, buffer in tensor.pieces:
                if volume(box) == 0:
                    continue
                array = array_in(free, box, tensor.dtype)
                free = free[_piece_bytes(box, tensor.dtype) :]
                pieces[identity].append(Piece(box, HostBuffer(array)))
                for slab in slabs(shape_of(box), _SLAB_BYTES // ITEMSIZE[tensor.dtype]):
                    copies.append(_SlabCopy(buffer, slab, array[slices(slab)]))
        run_all(_SlabCopy.run, copies, thread_count())
        return {
            name: dataclasses.replace(tensor, pieces=pieces[identities[name]], value=None)
            for name, tensor in tensors.items()
        }

    def _reserve(self, size: int) -> memoryview:
        if self._memory is None or len(self._memory) < size:
            self.release()  # first, so that the old and the new never exist together
            self._memory = Staging.allocate(size)
            self._memory.keep_from_forks()
        return memoryview(self._memory)


def _tensor_bytes(tensor: Tensor) -> int:
    if tensor.dtype is None:
        return 0
    return sum(_piece_bytes(box, tensor.dtype) for box, _ in tensor.pieces)


def _piece_bytes(box: Box, dtype: str) -> int:
    size = volume(box) * ITEMSIZE[dtype]
    padding = -size % _ALIGNMENT
    return size + padding
