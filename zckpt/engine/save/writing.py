"""One rank writes its share of a save: its chunks, its Zarr documents and its index part."""

from collections.abc import Sequence

from msgspec import Struct

from zckpt.engine.chunks.gather import pieces_by_chunk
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


def write_share(
    communicator: Communicator, sink: Sink, plan: RankPlan, captured: Captured, encoding: Encoding, threads: int
) -> Written:
    """Chunks that need other ranks' slivers come first, so that no rank waits while another writes its own."""
    tasks = []
    for name, duties in plan.duties.items():
        tasks += _tasks(plan.shared.tables.tensors[name], duties, captured.tensors[name].pieces)
    exchange = SliverExchange(communicator, [task for task in tasks if task.duty.slivers])
    writer = ChunkWriter(sink, communicator.rank, encoding, threads)
    try:
        writer.write_stream(exchange)
    except Exception:  # but not Ctrl-C, after which this rank leaves at once
        exchange.finish()
        raise
    exchange.finish()
    writer.write_all([Chunk(task.info, task.duty.index, task.pieces) for task in tasks if not task.duty.slivers])
    write_documents(sink, plan.documents, threads)
    part = write_part(sink, communicator.rank, writer.entries, captured.per_rank)
    sink.finish()
    return Written(part, sum(entry.length for _, entry in writer.entries), exchange.bytes_sent)


def _tasks(info: TensorInfo, duties: Sequence[Duty], pieces: Sequence[Piece]) -> list[Task]:
    """Each duty with just the pieces that touch its chunk, so that the work does not grow with chunks times pieces."""
    if len(pieces) == 1:
        return [Task(info, duty, pieces) for duty in duties]
    by_chunk = pieces_by_chunk(pieces, info.chunks)
    return [Task(info, duty, by_chunk.get(duty.index, [])) for duty in duties]
