"""Send the parts of chunks that their writers do not own.

All ranks post their transfers in one global order and wait for them in that order, so the earliest open transfer
always has both of its ends: no deadlock, with a bounded window of memory.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from zckpt.engine.chunks.writer import Chunk
from zckpt.engine.ranks.team import Communicator, InFlight
from zckpt.engine.state.buffers import HostBuffer, Piece, bytes_of
from zckpt.format.dtypes import carrier
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import intersect, shape_of, slices, within
from zckpt.plan.writes import Duty

_WINDOW_BYTES = 32 << 20


@dataclass
class _Posted:
    chunk: Chunk | None
    transfers: list[InFlight]
    nbytes: int


class SliverExchange:
    """Iterating yields this rank's chunks as their slivers arrive. `finish` must follow, whatever happened between."""

    def __init__(self, communicator: Communicator, duties: Sequence[tuple[TensorInfo, Duty, Sequence[Piece]]]) -> None:
        self._communicator = communicator
        self._failure: Exception | None = None
        self._chunks = self._run(duties)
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

    def _run(self, duties: Sequence[tuple[TensorInfo, Duty, Sequence[Piece]]]) -> Iterator[Chunk]:
        window: deque[_Posted] = deque()
        held = 0
        for number, (info, duty, pieces) in enumerate(duties, 1):
            window.append(self._post(info, duty, pieces))
            held += window[-1].nbytes
            while window and (held > _WINDOW_BYTES or len(window) > 256 or number == len(duties)):
                oldest = window.popleft()
                held -= oldest.nbytes
                for transfer in oldest.transfers:
                    transfer.wait()
                if oldest.chunk:
                    yield oldest.chunk

    def _post(self, info: TensorInfo, duty: Duty, pieces: Sequence[Piece]) -> _Posted:
        arrays = [np.empty(shape_of(sliver.box), carrier(info.dtype)) for sliver in duty.slivers]
        nbytes = sum(array.nbytes for array in arrays)
        pairs = list(zip(duty.slivers, arrays, strict=True))
        if duty.writes:
            transfers = [self._communicator.receive(bytes_of(array), sliver.peer) for sliver, array in pairs]
            received = [Piece(sliver.box, HostBuffer(array)) for sliver, array in pairs]
            return _Posted(Chunk(info, duty.index, [*pieces, *received]), transfers, nbytes)
        try:
            for sliver, array in pairs:
                for box, buffer in pieces:
                    if (common := intersect(box, sliver.box)) is not None:
                        buffer.read(within(common, box), array[slices(within(common, sliver.box))])
        except Exception as error:
            self._failure = self._failure or error  # the vote fails, so what is sent is never committed
        self.bytes_sent += nbytes
        return _Posted(None, [self._communicator.send(bytes_of(array), sliver.peer) for sliver, array in pairs], nbytes)
