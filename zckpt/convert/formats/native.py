"""zckpt's own format as a source and as a target."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from zckpt.convert.state.contents import (
    Contents,
    ContentsDecoder,
    RankValues,
    Refused,
    Stored,
    VariesByRank,
    log,
    some,
    warn_of_other_files,
)
from zckpt.convert.state.inventory import Inventory
from zckpt.engine.chunks.inflating import buffer_for_threads
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.save.commit import draft_manifest, write_arrays
from zckpt.engine.saved.state import UNREADABLE, SavedBuffer, SavedState
from zckpt.errors import UnsupportedValueError
from zckpt.format.manifest import TensorInfo
from zckpt.format.rank_copies import copy_names
from zckpt.format.sealing import FORMAT_VERSION
from zckpt.format.values import references, tag_of
from zckpt.plan.authorship import Placed, build_tables
from zckpt.plan.boxes import whole
from zckpt.plan.ownership import whole_layout
from zckpt.storage.base import Storage
from zckpt.storage.local.commit import OWN_FILES
from zckpt.storage.local.storage import LocalStorage


def read(source: SavedState, *, for_threads: bool = False) -> Contents:
    """The contents of a checkpoint, or of any other saved state. No tensor is read now.

    Pass `for_threads` if several threads will read tensors at once, as those of `write` do.
    """
    manifest = source.manifest
    by_path = {info.path: _stored(source, name, info, for_threads) for name, info in manifest.arrays().items()}
    by_name = {name: by_path[info.path] for name, info in manifest.tensors.items()}
    with_copies = {
        name: VariesByRank(entry.world_size, [(by_name[held.tensor], held.ranks) for held in entry.held])
        for name, entry in manifest.rank_copies.items()
    }
    decoder = _SourceDecoder(source, by_name | with_copies)
    return Contents(
        state=decoder.decode(manifest.state),
        step=manifest.step,
        metadata=decoder.decode(manifest.metadata),
        world_size=manifest.world_size,
        format_version="1.0" if manifest.format_version == "1.0" else FORMAT_VERSION,
    )


def warn_of_strays(source: Source) -> None:
    """Name the tensors that are no part of the state, as another program's checkpoint may have."""
    manifest = source.manifest
    nodes = list(references(manifest.state))
    used = {node["name"] for node in nodes} | copy_names(manifest.rank_copies)
    # The tensors inside a per-rank value are named after it, so the parts need not be read.
    per_rank = tuple(f"{node['name']}/" for node in nodes if tag_of(node) == "per_rank")
    if strays := [name for name in manifest.tensors if name not in used and not name.startswith(per_rank)]:
        log.warning("Nothing in the state refers to these tensors, which are not converted: %s.", some(strays))


def _stored(source: SavedState, name: str, info: TensorInfo, for_threads: bool) -> Stored:
    return Stored(
        info.dtype,
        info.shape,
        buffer_for_threads(source, name) if for_threads else SavedBuffer(source, name),
        info.library,
        order=info.order,
        placements=info.placements,
        layout=source.manifest.layouts[info.layout],
        require_backing=lambda: source.require_backing(name, [whole(info.shape)], info.nbytes),
    )


class _SourceDecoder(ContentsDecoder):
    def __init__(self, source: SavedState, tensors: Mapping[str, Stored | VariesByRank]) -> None:
        super().__init__(tensors)
        self._source = source

    def object(self, name: str, value: Any) -> Any:
        if name == UNREADABLE:
            return Refused(UnsupportedValueError(value))
        return super().object(name, value)

    def per_rank(self, name: str, world_size: int) -> RankValues:
        return RankValues(world_size, lambda: self._read_per_rank(name, world_size))

    def _read_per_rank(self, name: str, world_size: int) -> dict[int, Any]:
        nodes = self._source.values_of_ranks(world_size, name)
        return {rank: self.decode(own[name]) for rank, own in nodes.items() if name in own}


def warn_of_users_files(source: Source, destination: Storage) -> None:
    """Name what the user has put into a checkpoint's folder. It stays only if the result replaces that folder."""
    folder = source.storage.url
    if isinstance(source.storage, LocalStorage) and folder != destination.url:
        others = [name for name in os.listdir(folder) if not OWN_FILES.fullmatch(name)]
        warn_of_other_files(folder, others, "tensors and values")


def write(
    inventory: Inventory, destination: Storage, encoding: Encoding, overwrite: bool, threads: int | None = None
) -> None:
    """Write what the tensors' owners would have written. Where the source knows of none, rank 0 owns all."""
    ties = inventory.ties
    placed = [
        Placed(
            name=name,
            keys=inventory.keys[name],
            dtype=tensor.dtype,
            layout=tensor.layout or whole_layout(tensor.shape, [0]),
            library=tensor.library,
            tie=ties.get(name),
            order=tensor.order,
            placements=tensor.placements,
        )
        for name, tensor in inventory.tensors.items()
    ]
    tables = build_tables(placed, encoding.chunk_sizes)
    manifest = draft_manifest(
        tables,
        encoding,
        world_size=inventory.world_size,
        step=inventory.step,
        metadata=inventory.metadata,
        state=inventory.tree,
    )
    manifest = replace(manifest, format_version=inventory.format_version, rank_copies=inventory.rank_copies)
    arrays = {tables.tensors[name]: tensor.buffer for tensor, name in inventory.first_names().items()}
    write_arrays(destination, manifest, arrays, inventory.per_rank, overwrite=overwrite, threads=threads)
