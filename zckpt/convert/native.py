"""zckpt's own format as a source and as a target."""

import contextlib
import secrets
from collections import defaultdict
from typing import Any

from zckpt.convert.contents import Contents, RankValues, Stored
from zckpt.convert.parts import Parts
from zckpt.engine.buffers import Piece
from zckpt.engine.fetch import SavedBuffer
from zckpt.engine.save import new_manifest
from zckpt.engine.save_plan import check_footprint
from zckpt.engine.source import Source
from zckpt.engine.writer import Chunk, ChunkWriter, Encoding, write_documents, write_part
from zckpt.format import zarr_metadata
from zckpt.format.manifest import PartInfo, decode_manifest, encode_manifest
from zckpt.format.names import MANIFEST
from zckpt.format.ranks import RankList
from zckpt.format.values import Decoder
from zckpt.plan.authorship import Placed, Tables, build_tables
from zckpt.plan.boxes import index_at, whole
from zckpt.plan.ownership import whole_layout
from zckpt.storage.base import Sink, Storage
from zckpt.threads import thread_count


def read(source: Source) -> Contents:
    manifest, decoder = source.manifest, _Lazy(source)
    return Contents(
        decoder.decode(manifest.state), manifest.step, decoder.decode(manifest.metadata), manifest.world_size
    )


class _Lazy(Decoder):
    def __init__(self, source: Source) -> None:
        self._source, self._manifest = source, source.manifest
        self._by_path = {
            info.path: Stored(
                info.dtype, info.shape, SavedBuffer(source, name), info.library, self._manifest.layouts[info.layout]
            )
            for name, info in self._manifest.arrays().items()
        }

    def tensor(self, name: str) -> Stored:
        return self._by_path[self._manifest.tensors[name].path]

    def per_rank(self, name: str, world_size: int) -> RankValues:
        def read_all() -> dict[int, Any]:
            ranks = [part.rank for part in self._manifest.parts if part.rank < world_size]
            self._source.load_parts(dict.fromkeys(ranks, name))
            listed = {rank: self._source.rank_values(rank, name) for rank in ranks}
            return {rank: self.decode(own[name]) for rank, own in listed.items() if name in own}

        return RankValues(world_size, read_all)


def write(parts: Parts, destination: Storage, encoding: Encoding, overwrite: bool) -> None:
    """Write what the tensors' owners would have written. Where the source knows of none, rank 0 owns all."""
    ties = parts.ties()
    placed = [
        Placed(
            name, parts.keys[name], one.dtype, one.layout or whole_layout(one.shape, [0]), one.library, ties.get(name)
        )
        for name, one in parts.tensors.items()
    ]
    tables = build_tables(placed, encoding.chunk_sizes)
    checkpoint_id = secrets.token_hex(16)
    attempt = destination.begin(checkpoint_id, overwrite=overwrite)
    try:
        destination.require_space(check_footprint(tables, encoding, destination.url))
        with contextlib.closing(destination.join(attempt.ticket)) as sink:
            index = _fill(sink, parts, tables, encoding, thread_count(remote=destination.remote))
            sink.finish()
        fields = {"world_size": parts.world_size, "step": parts.step, "metadata": parts.metadata, "state": parts.tree}
        raw = encode_manifest(
            new_manifest(tables, encoding, id=checkpoint_id, root=attempt.root, parts=index, **fields)
        )
        decode_manifest(raw, f"The new {MANIFEST}")  # whatever the source held, what is committed must open again
        attempt.commit(raw)
    finally:
        attempt.abort()


def _fill(sink: Sink, parts: Parts, tables: Tables, encoding: Encoding, threads: int) -> tuple[PartInfo, ...]:
    by_writer: defaultdict[int, list[Chunk]] = defaultdict(list)
    infos = {tensor: tables.tensors[name] for tensor, name in parts.first_names().items()}
    for tensor, info in infos.items():
        for place, rank in enumerate(RankList(tables.writers[info.writers])):
            by_writer[rank].append(Chunk(info, index_at(place, info.grid), [Piece(whole(info.shape), tensor.buffer)]))
    index = []
    for rank in sorted({*by_writer, *parts.per_rank}):
        writer = ChunkWriter(sink, rank, encoding, threads)
        writer.write_all(by_writer[rank])
        index.append(write_part(sink, rank, writer.entries, parts.per_rank[rank]))
    write_documents(
        sink, zarr_metadata.documents(infos.values(), encoding.compression, packed=encoding.packed), threads
    )
    return tuple(filter(None, index))
