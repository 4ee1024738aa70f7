"""The one extra copy of the state that a background save reads from."""

import dataclasses
from collections.abc import Hashable, Mapping

from zckpt.engine.state.buffers import Buffer, HostBuffer, Piece, Staging, array_in
from zckpt.engine.state.tensors import Tensor
from zckpt.format.dtypes import ITEMSIZE, Array
from zckpt.plan.boxes import Box, shape_of, slabs, slices, volume
from zckpt.threads import run_all, thread_count

_ALIGNMENT = 64
_SLAB_BYTES = 32 << 20


class Arena:
    """Kept between saves, because touching new pages costs several times as much as the copy."""

    def __init__(self) -> None:
        self._memory: Staging | None = None

    def release(self) -> None:
        self._memory = None

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same tensors in this arena, valid until the next call. Tied ones are copied once."""
        keys: dict[str, Hashable] = {name: tensor.identity or name for name, tensor in tensors.items()}
        distinct = {keys[name]: (tensor, tensor.dtype) for name, tensor in tensors.items() if tensor.dtype}
        size = sum(_room(box, dtype) for tensor, dtype in distinct.values() for box, _ in tensor.pieces)
        if self._memory is None or len(self._memory) < size:
            self.release()
            self._memory = Staging.allocate(size)
            self._memory.keep_from_forks()
        memory = memoryview(self._memory)
        copies: dict[Hashable, list[Piece]] = {}
        jobs: list[tuple[Buffer, Box, Array]] = []
        for key, (tensor, dtype) in distinct.items():
            copies[key] = []
            for box, buffer in tensor.pieces:
                if volume(box):
                    array = array_in(memory, box, dtype)
                    memory = memory[_room(box, dtype) :]
                    copies[key].append(Piece(box, HostBuffer(array)))
                    parts = slabs(shape_of(box), _SLAB_BYTES // ITEMSIZE[dtype])
                    jobs += [(buffer, slab, array[slices(slab)]) for slab in parts]
        run_all(lambda job: job[0].read(job[1], job[2]), jobs, thread_count())
        return {
            name: dataclasses.replace(tensor, pieces=copies.get(keys[name], []), value=None)
            for name, tensor in tensors.items()
        }


def _room(box: Box, dtype: str) -> int:
    return -(-volume(box) * ITEMSIZE[dtype] // _ALIGNMENT) * _ALIGNMENT
