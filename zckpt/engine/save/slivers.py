"""Send the parts of chunks that their writers do not own.

All ranks start their transfers in one global order and wait for them in that order, so the earliest open transfer
always has both of its ends: no deadlock, with a bounded window of memory.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zckpt.engine.chunks.writer import Chunk
from zckpt.engine.ranks.communicator import Communicator, InFlight
from zckpt.engine.state.buffers import HostBuffer, Piece, bytes_of
from zckpt.format.dtypes import Array, carrier
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Box, intersect, shape_of, slices, within
from zckpt.plan.writes import Duty

# How much may be in flight before a rank waits for its oldest transfers.
_WINDOW_BYTES = 32 << 20
_WINDOW_CHUNKS = 256


class Task(NamedTuple):
    """A rank's duty for one chunk, with the tensor's record and the rank's pieces that touch the chunk."""

    info: TensorInfo
    duty: Duty
    pieces: Sequence[Piece]


@dataclass(frozen=True)
class _Started:
    """The transfers of one task. `chunk` is what they complete, if this rank is the writer."""

    chunk: Chunk | None
    transfers: list[InFlight]
    nbytes: int


class SliverExchange:
    """Iterating yields this rank's chunks as their slivers arrive. `finish` must follow, whatever happened between."""

    def __init__(self, communicator: Communicator, tasks: Sequence[Task]) -> None:
        self._communicator = communicator
        self._failure: Exception | None = None
        self._chunks = self._run(tasks)
        self.bytes_sent = 0

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def finish(self) -> None:
        """Play the exchange to its end, since other ranks wait for it even if this one has failed."""
        for _ in self._chunks:
            pass
        if self._failure:
            raise self._failure

    def _run(self, tasks: Sequence[Task]) -> Iterator[Chunk]:
        window: deque[_Started] = deque()
        held = 0
        for number, task in enumerate(tasks, 1):
            window.append(self._receive(task) if task.duty.writes else self._send(task))
            held += window[-1].nbytes
            is_last = number == len(tasks)
            while window and (is_last or held > _WINDOW_BYTES or len(window) > _WINDOW_CHUNKS):
                oldest = window.popleft()
                held -= oldest.nbytes
                for transfer in oldest.transfers:
                    transfer.wait()
                if oldest.chunk:
                    yield oldest.chunk

    def _receive(self, task: Task) -> _Started:
        pieces, transfers, nbytes = list(task.pieces), [], 0
        for sliver in task.duty.slivers:
            array = np.empty(shape_of(sliver.box), carrier(task.info.dtype))
            transfers.append(self._communicator.receive(bytes_of(array), sliver.peer))
            pieces.append(Piece(sliver.box, HostBuffer(array)))
            nbytes += array.nbytes
        return _Started(Chunk(task.info, task.duty.index, pieces), transfers, nbytes)

    def _send(self, task: Task) -> _Started:
        transfers, nbytes = [], 0
        for sliver in task.duty.slivers:
            array = self._elements(task, sliver.box)
            transfers.append(self._communicator.send(bytes_of(array), sliver.peer))
            nbytes += array.nbytes
        self.bytes_sent += nbytes
        return _Started(None, transfers, nbytes)

    def _elements(self, task: Task, box: Box) -> Array:
        """This rank's values in a box. If reading fails, the vote will, so what is sent instead is never committed."""
        array = np.empty(shape_of(box), carrier(task.info.dtype))
        try:
            for piece in task.pieces:
                common = intersect(piece.box, box)
                if common is not None:
                    piece.buffer.read(within(common, piece.box), array[slices(within(common, box))])
        except Exception as error:
            self._failure = self._failure or error
        return array
