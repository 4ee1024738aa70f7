"""Index parts: where one writer's chunks lie, their digests, and that rank's own values."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from zckpt.errors import UnsupportedValueError
from zckpt.format import limits
from zckpt.format.compression import HEADER
from zckpt.format.limits import Positive, Shape, Size
from zckpt.format.manifest import Manifest, TensorInfo
from zckpt.format.names import PACKS, chunk_key, is_safe_key
from zckpt.format.ranks import RankList
from zckpt.format.values import Node

# Upper bounds on the JSON of a part: its frame; an entry without its path, indices and digests; an index of a chunk,
# which appears twice; and the two digests of a block.
_FRAME_BYTES = 32
_ENTRY_BYTES = 128
_AXIS_BYTES = 18
_BLOCK_BYTES = 86


class Entry(Struct, frozen=True, gc=False):
    """Where one chunk's stored bytes lie, and both digests of each of their blocks."""

    chunk: Shape
    file: str
    offset: Size
    length: Positive
    sha256: tuple[Annotated[str, Meta(min_length=64, max_length=64)], ...]
    xxh3: tuple[Annotated[str, Meta(min_length=16, max_length=16)], ...]


class Part(Struct, frozen=True):
    """`arrays` maps a path to its entries, left unparsed until a reader wants that array."""

    arrays: dict[str, msgspec.Raw]
    values: dict[str, Node]


_ENTRIES = msgspec.json.Decoder(list[Entry])


def encode_part(arrays: dict[str, list[Entry]], values: dict[str, Node]) -> bytes:
    """The file, from the entries by array path and the per-rank values by name."""
    # No line break, so that git has none to translate.
    data = msgspec.json.encode({"arrays": arrays, "values": values})
    require_part_fits(len(data))
    return data


def require_part_fits(size: int) -> None:
    """Raise UnsupportedValueError if readers would refuse a part of this many bytes."""
    if size > limits.MAX_PART_BYTES:
        raise UnsupportedValueError(
            f"One rank's index would take {size} bytes, over the limit of {limits.MAX_PART_BYTES}. "
            "Save from more ranks, and store large per-rank values as arrays."
        )


def largest_part_sizes(manifest: Manifest, value_bytes: Mapping[int, int]) -> dict[int, int]:
    """For each rank that will have a part, a size that it cannot exceed. No chunk need have been written yet.

    `value_bytes` has the size of each rank's per-rank values as JSON, or 0 if it has none.
    """
    # Tensors with the same list of writers add the same to each rank in it.
    bytes_per_chunk: Counter[int] = Counter()
    for info in manifest.arrays().values():
        entry = _ENTRY_BYTES + _AXIS_BYTES * len(info.shape) + _BLOCK_BYTES * _block_count(info, manifest)
        bytes_per_chunk[info.writers] += entry + 2 * len(info.path)
    sizes = Counter(value_bytes)
    for position, size in bytes_per_chunk.items():
        for rank, chunks in RankList(manifest.writers[position]).counts().items():
            sizes[rank] += chunks * size
    return {rank: _FRAME_BYTES + size for rank, size in sizes.items() if size}


def decode_part(data: bytes) -> Part:
    """Parse a part, but not yet its entries."""
    return msgspec.json.decode(data, type=Part)


def decode_entries(part: Part, info: TensorInfo, manifest: Manifest) -> dict[tuple[int, ...], Entry]:
    """One array's entries by chunk index. Raises ValueError if one cannot be right for that array."""
    if info.path not in part.arrays:
        return {}
    listed = _ENTRIES.decode(part.arrays[info.path])
    size, grid, blocks = info.chunk_bytes, info.grid, _block_count(info, manifest)
    shortest, longest = (1, size + HEADER.size) if manifest.compression else (size, size)
    for entry in listed:
        if len(entry.chunk) != len(grid) or any(at >= count for at, count in zip(entry.chunk, grid, strict=True)):
            problem = "lies outside the grid"
        elif not shortest <= entry.length <= longest:
            problem = f"has a length of {entry.length} for a chunk of {size} bytes"
        elif len(entry.sha256) != blocks or len(entry.xxh3) != blocks:
            problem = "does not have both digests for each block"
        elif not _is_in_place(entry, info, manifest.packed):
            problem = f"lies in {entry.file[:100]!r} at {entry.offset}, where it does not belong"
        else:
            continue
        raise ValueError(f"chunk {list(entry.chunk)} of {info.path} {problem}")
    found = {entry.chunk: entry for entry in listed}
    if len(found) != len(listed):
        raise ValueError(f"a chunk of {info.path} is listed twice")
    return found


def _block_count(info: TensorInfo, manifest: Manifest) -> int:
    return 1 if manifest.compression else -(-info.chunk_bytes // manifest.block_size)


def _is_in_place(entry: Entry, info: TensorInfo, packed: bool) -> bool:
    if packed:
        return entry.file.startswith(f"{PACKS}/") and is_safe_key(entry.file)
    return entry.offset == 0 and entry.file == chunk_key(info.path, entry.chunk)
