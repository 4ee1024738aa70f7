"""Index parts: where one writer's chunks lie, their digests, and that rank's own values."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from zckpt.errors import UnsupportedValueError
from zckpt.format import limits
from zckpt.format.compression import HEADER
from zckpt.format.limits import Positive, Shape, Size
from zckpt.format.manifest import Manifest, TensorInfo
from zckpt.format.names import PACKS, chunk_key, is_safe_key
from zckpt.format.values import Node


class Entry(Struct, frozen=True, gc=False):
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
    # No line break, so that git has none to translate.
    data = msgspec.json.encode({"arrays": arrays, "values": values})
    if len(data) > limits.MAX_PART_BYTES:
        raise UnsupportedValueError(
            f"One rank's index would take {len(data)} bytes, over the limit of {limits.MAX_PART_BYTES}. "
            "Save from more ranks, and store large per-rank values as arrays."
        )
    return data


def decode_part(data: bytes) -> Part:
    return msgspec.json.decode(data, type=Part)


def decode_entries(part: Part, info: TensorInfo, manifest: Manifest) -> dict[tuple[int, ...], Entry]:
    """One array's entries by chunk index. Raises ValueError if one cannot be right for that array."""
    listed = _ENTRIES.decode(part.arrays[info.path]) if info.path in part.arrays else []
    size, grid = info.chunk_bytes, info.grid
    blocks = 1 if manifest.compression else -(-size // manifest.block_size)
    for entry in listed:
        if len(entry.chunk) != len(grid) or any(at >= count for at, count in zip(entry.chunk, grid, strict=True)):
            problem = "lies outside the grid"
        elif entry.length > size + HEADER.size if manifest.compression else entry.length != size:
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


def _is_in_place(entry: Entry, info: TensorInfo, packed: bool) -> bool:
    if packed:
        return entry.file.startswith(f"{PACKS}/") and is_safe_key(entry.file)
    return entry.offset == 0 and entry.file == chunk_key(info.path, entry.chunk)
