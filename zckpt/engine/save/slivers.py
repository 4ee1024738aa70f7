"""Send the parts of chunks that their writers do not own. Each sliver is one message of a block exchange."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zckpt.engine.chunks.writer import Chunk
from zckpt.engine.ranks.communicator import Communicator
from zckpt.engine.ranks.exchange import Exchange, Hop
from zckpt.engine.state.buffers import HostBuffer, Piece, array_in, bytes_of
from zckpt.format.dtypes import carrier
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import intersect, shape_of, slices, volume, within
from zckpt.plan.writes import Duty, Sliver


class Task(NamedTuple):
    """A rank's duty for one chunk, with the tensor's record and the rank's pieces that touch the chunk."""

    info: TensorInfo
    duty: Duty
    pieces: Sequence[Piece]


class SliverExchange:
    """Iterating yields this rank's chunks as their slivers arrive. `finish` must follow, whatever happened between."""

    def __init__(self, communicator: Communicator, tasks: Sequence[Task]) -> None:
        self._slivers = [(task, sliver) for task in tasks for sliver in task.duty.slivers]
        hops = [_hop(task, sliver) for task, sliver in self._slivers]
        self._chunks = self._assemble(Exchange(communicator, hops, self._elements))
        self.bytes_sent = sum(hop.nbytes for hop in hops if hop.targets)

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def finish(self) -> None:
        """Play the exchange to its end, since other ranks wait for it even if this one has failed."""
        for _ in self._chunks:
            pass

    def _assemble(self, exchange: Exchange) -> Iterator[Chunk]:
        received: list[Piece] = []
        for number, data in exchange:
            task, sliver = self._slivers[number]
            if task.duty.writes:
                received.append(Piece(sliver.box, HostBuffer(array_in(data, sliver.box, task.info.dtype))))
                if len(received) == len(task.duty.slivers):
                    yield Chunk(task.info, task.duty.index, [*task.pieces, *received])
                    received = []

    def _elements(self, number: int) -> memoryview:
        """This rank's values in one of the slivers that it sends."""
        task, sliver = self._slivers[number]
        array = np.empty(shape_of(sliver.box), carrier(task.info.dtype))
        for piece in task.pieces:
            common = intersect(piece.box, sliver.box)
            if common is not None:
                piece.buffer.read(within(common, piece.box), array[slices(within(common, sliver.box))])
        return bytes_of(array)


def _hop(task: Task, sliver: Sliver) -> Hop:
    nbytes = volume(sliver.box) * task.info.itemsize
    if task.duty.writes:
        return Hop(nbytes, source=sliver.peer)
    return Hop(nbytes, source=None, targets=[sliver.peer])
