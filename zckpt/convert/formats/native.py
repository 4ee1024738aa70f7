"""zckpt's own format as a source and as a target."""

import contextlib
import secrets
from typing import Any

from zckpt.convert.state.contents import Contents, RankValues, Stored
from zckpt.convert.state.inventory import Inventory
from zckpt.engine.chunks.fetch import SavedBuffer
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding, new_manifest, write_documents, write_for_all_ranks
from zckpt.engine.save.planning import check_footprint
from zckpt.format.manifest import decode_manifest, encode_manifest
from zckpt.format.names import MANIFEST
from zckpt.format.values import Decoder
from zckpt.format.zarr_metadata import documents
from zckpt.plan.authorship import Placed, build_tables
from zckpt.plan.ownership import whole_layout
from zckpt.storage.base import Storage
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


def write(inventory: Inventory, destination: Storage, encoding: Encoding, overwrite: bool) -> None:
    """Write what the tensors' owners would have written. Where the source knows of none, rank 0 owns all."""
    ties = inventory.ties()
    placed = [
        Placed(
            name,
            inventory.keys[name],
            one.dtype,
            one.layout or whole_layout(one.shape, [0]),
            one.library,
            ties.get(name),
        )
        for name, one in inventory.tensors.items()
    ]
    tables = build_tables(placed, encoding.chunk_sizes)
    arrays = {tables.tensors[name]: tensor.buffer for tensor, name in inventory.first_names().items()}
    checkpoint_id, threads = secrets.token_hex(16), thread_count(remote=destination.remote)
    attempt = destination.begin(checkpoint_id, overwrite=overwrite)
    try:
        destination.require_space(check_footprint(tables, encoding, destination.url))
        with contextlib.closing(destination.join(attempt.ticket)) as sink:
            index = write_for_all_ranks(sink, arrays, tables, inventory.per_rank, encoding, threads)
            write_documents(sink, documents(arrays, encoding.compression, packed=encoding.packed), threads)
            sink.finish()
        fields = {
            "world_size": inventory.world_size,
            "step": inventory.step,
            "metadata": inventory.metadata,
            "state": inventory.tree,
        }
        raw = encode_manifest(
            new_manifest(tables, encoding, id=checkpoint_id, root=attempt.root, parts=index, **fields)
        )
        decode_manifest(raw, f"The new {MANIFEST}")  # whatever the source held, what is committed must open again
        attempt.commit(raw)
    finally:
        attempt.abort()
