"""One rank writes its share of a save: its chunks, its Zarr documents and its index part."""

import contextlib
from collections.abc import Iterator, Sequence

from msgspec import Struct

from zckpt.engine.chunks.gather import pieces_by_chunk
from zckpt.engine.chunks.reuse.base import Base
from zckpt.engine.chunks.reuse.choosing import Reuse
from zckpt.engine.chunks.writer import Chunk, ChunkWriter, Encoding, write_documents, write_part
from zckpt.engine.ranks.communicator import Communicator
from zckpt.engine.save.planning import RankPlan
from zckpt.engine.save.slivers import SliverExchange, Task
from zckpt.engine.state.buffers import Piece
from zckpt.engine.state.capture import Captured
from zckpt.format.manifest import PartInfo, TensorInfo
from zckpt.plan.writes import Duty
from zckpt.storage.base import Sink


class Written(Struct, array_like=True):
    """What a rank reports once its files are durable."""

    #: None if it had nothing to list.
    part: PartInfo | None
    chunk_bytes: int
    #: What it sent to other writers.
    sliver_bytes: int
    #: What it took from the base, and so did not write.
    reused_bytes: int = 0


class Share:
    """What one rank has to put into an attempt. `take_from` may lessen it, and `write` puts in the rest."""

    def __init__(
        self,
        communicator: Communicator,
        sink: Sink,
        plan: RankPlan,
        captured: Captured,
        encoding: Encoding,
        threads: int,
    ) -> None:
        self._communicator, self._sink, self._threads = communicator, sink, threads
        self._per_rank = captured.per_rank
        tasks = []
        for name, duties in plan.duties.items():
            tasks += _tasks(plan.shared.tables.tensors[name], duties, captured.tensors[name].pieces)
        self._with_slivers = [task for task in tasks if task.duty.slivers]
        self._chunks = [Chunk(task.info, task.duty.index, task.pieces) for task in tasks if not task.duty.slivers]
        self._documents = plan.documents
        self._tasks = tasks
        self._writer = ChunkWriter(sink, communicator.rank, encoding, threads)
        self._reuse: Reuse | None = None

    def take_from(self, base: Base) -> None:
        """Take over the files that have not changed, as far as that can be told without other ranks."""
        self._reuse = Reuse(base, self._writer)
        with self._closing_on_error():
            self._chunks = self._reuse.take_chunks(self._chunks)
            self._documents = self._reuse.take_documents(self._documents, self._threads)

    @property
    def planned_bytes(self) -> int:
        """About how much all of this rank's chunks take without compression, with their index."""
        sizes = [task.info.chunk_bytes for task in self._tasks if task.duty.writes]
        return sum(sizes) + sum(sizes) // 2048 + 256 * len(sizes)

    @property
    def reused_bytes(self) -> int:
        """The stored bytes of the chunks that were taken over so far."""
        return sum(entry.length for _, entry in self._reuse.entries) if self._reuse else 0

    def write(self) -> Written:
        """Write what is left, and make all of it durable."""
        with self._closing_on_error():
            return self._write()

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Once rank 0 hears of the error it removes the attempt, and NFS keeps the files that are still open."""
        try:
            yield
        except Exception:
            self._sink.close()
            raise

    def _write(self) -> Written:
        """Chunks that need other ranks' slivers come first, so that no rank waits while another writes its own."""
        sink, writer, reuse = self._sink, self._writer, self._reuse
        exchange = SliverExchange(self._communicator, self._with_slivers)
        arriving: Iterator[Chunk] = reuse.take_arriving(exchange) if reuse else exchange
        try:
            writer.write_stream(arriving)
        except Exception:  # but not Ctrl-C, after which this rank leaves at once
            exchange.finish()
            raise
        exchange.finish()
        writer.write_all(self._chunks, reuse.new_packs if reuse else ())
        write_documents(sink, self._documents, self._threads)
        entries = writer.entries + (reuse.entries if reuse else [])
        part = write_part(sink, self._communicator.rank, entries, self._per_rank)
        sink.finish()
        return Written(part, sum(entry.length for _, entry in writer.entries), exchange.bytes_sent, self.reused_bytes)


def _tasks(info: TensorInfo, duties: Sequence[Duty], pieces: Sequence[Piece]) -> list[Task]:
    """Each duty with just the pieces that touch its chunk, so that the work does not grow with chunks times pieces."""
    if len(pieces) == 1:
        return [Task(info, duty, pieces) for duty in duties]
    by_chunk = pieces_by_chunk(pieces, info.chunks)
    return [Task(info, duty, by_chunk.get(duty.index, [])) for duty in duties]
