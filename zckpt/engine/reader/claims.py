"""Refuse a tensor whose size is only a claim of the manifest, before work or memory is spent in proportion to it.

A sealed manifest of a few hundred bytes can describe petabytes in 2^24 chunks. A reader that knows which elements it
wants has `Source.require_backing` look up just their chunks. The checks here are for those that do not know, such as
the Zarr store, or that read no chunk at all, such as `zckpt info`.

They add up the bytes that the tensor's files can account for, until those are a fair share of what is claimed. So the
work follows the files that exist, and a tensor that has lost some chunks can still be read around the gaps.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from zckpt.engine.chunks.source import Source
from zckpt.engine.saved.state import SavedState
from zckpt.errors import CorruptCheckpointError
from zckpt.format.index import Entry
from zckpt.format.layouts import count_owners
from zckpt.format.names import MANIFEST
from zckpt.format.ranks import RankList

# A tensor is believed once its files account for one part in this many.
_SHARE = 32
# No codec of the format does better: zstd needs 4 bytes for each 128 KiB.
_BEST_COMPRESSION = 1 << 15

# Up to these sizes a false claim costs little, and no file is looked at.
_CHEAP_TO_ALLOCATE_BYTES = 16 << 20
_CHEAP_TO_REQUEST_CHUNKS = 1 << 12
_CHEAP_TO_LIST_ITEMS = 1 << 16
_CHEAP_TO_LIST_BLOCKS = 1 << 20


def check_before_allocating(source: Source, name: str) -> None:
    """For a caller that may allocate the whole tensor and request all its chunks. Raises CorruptCheckpointError."""
    info = source.manifest.tensors[name]
    if info.nbytes > _CHEAP_TO_ALLOCATE_BYTES or math.prod(info.grid) > _CHEAP_TO_REQUEST_CHUNKS:
        _require_files(source, name)


def check_before_listing_regions(source: SavedState, name: str) -> None:
    """For a caller that goes through the tensor's regions and owners. Raises CorruptCheckpointError."""
    if isinstance(source, Source) and _has_many_owners(source, name):
        _require_files(source, name)


def check_before_listing_chunks(source: Source, name: str) -> None:
    """For a caller that goes through its chunks or blocks too. Raises CorruptCheckpointError."""
    info = source.manifest.tensors[name]
    has_many_chunks = math.prod(info.grid) > _CHEAP_TO_LIST_ITEMS
    has_many_blocks = info.nbytes // source.manifest.block_size > _CHEAP_TO_LIST_BLOCKS
    if has_many_chunks or has_many_blocks or _has_many_owners(source, name):
        _require_files(source, name)


def _has_many_owners(source: Source, name: str) -> bool:
    layout = source.manifest.layouts[source.manifest.tensors[name].layout]
    return count_owners(layout) > _CHEAP_TO_LIST_ITEMS


def _require_files(source: Source, name: str) -> None:
    claimed = source.manifest.tensors[name].nbytes
    if not claimed:
        return
    found = 0
    damage = None
    for outcome in _bytes_in_each_file(source, name):
        if isinstance(outcome, int):
            found += outcome
        else:
            damage = damage or outcome
        if found * _SHARE >= claimed:
            return
    raise damage or source.damage(MANIFEST, f"claims {claimed:,} bytes, but its chunks hold only {found:,}", name)


def _bytes_in_each_file(source: Source, name: str) -> Iterator[int | CorruptCheckpointError]:
    """How many of the tensor's bytes each of its files accounts for. A damaged file or part gives its error instead."""
    manifest = source.manifest
    writers = RankList(manifest.writers[manifest.tensors[name].writers])
    for part in manifest.parts:
        if part.rank not in writers:
            continue
        try:
            listed = source.listed(part.rank, name)
        except CorruptCheckpointError as error:
            yield error
            continue
        by_file: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in listed.values():
            by_file[entry.file].append(entry)
        for file, entries in by_file.items():
            try:
                yield _bytes_in_file(source, name, file, entries)
            except CorruptCheckpointError as error:
                yield error


def _bytes_in_file(source: Source, name: str, file: str, entries: list[Entry]) -> int:
    with source.reading(file, name) as key:
        file_size = source.storage.size(key)
    # The file's size bounds the sum, since false entries may overlap or lie past its end.
    stored = min(file_size, sum(entry.length for entry in entries))
    if not source.manifest.compression:
        return stored
    return min(stored * _BEST_COMPRESSION, len(entries) * source.manifest.tensors[name].chunk_bytes)
