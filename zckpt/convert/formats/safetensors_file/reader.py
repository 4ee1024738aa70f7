"""Read a safetensors file: its header now, and its tensors' bytes when they are asked for."""

import json
import math
from collections.abc import Iterable
from typing import Any

import msgspec

from zckpt.convert.files.buffers import FileBuffer
from zckpt.convert.files.inputs import InputFile, interpreting
from zckpt.convert.files.windows import Window
from zckpt.convert.formats.safetensors_file.header import (
    DTYPES,
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    METADATA,
    Entry,
    library_of,
)
from zckpt.convert.request import ReadOptions
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Refused, Stored
from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import FLOAT4_PAIRS, ITEMSIZE

_KIND = "a safetensors file"


def read(file: InputFile, options: ReadOptions) -> Contents:
    """The contents of one file. Only its header is read now."""
    tensors, metadata = read_header(file)
    with interpreting(file.path, _KIND):
        return assemble(tensors, metadata, file.path)


def assemble(tensors: dict[str, Stored | Refused], metadata: dict[str, str], path: str) -> Contents:
    """The contents of one file or of several shards, from what `read_header` gives."""
    if not envelope.is_envelope(metadata.get(envelope.KEY, "")):
        return Contents(tensors, metadata=metadata)
    text = metadata.pop(envelope.KEY)
    return envelope.apply(text, Contents(tensors, metadata=metadata), tensors, path)


def read_header(file: InputFile) -> tuple[dict[str, Stored | Refused], dict[str, str]]:
    """A file's tensors by name, and its metadata."""
    with interpreting(file.path, _KIND):
        length = int.from_bytes(file.head[:LENGTH_BYTES], "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
        header = json.loads(file.window(LENGTH_BYTES, length).readall().decode(), object_pairs_hook=unique_keys)
        metadata = msgspec.convert(header.pop(METADATA, None) or {}, dict[str, str])
        listed = msgspec.convert(header, dict[str, Entry])
        data = file.whole().rest(LENGTH_BYTES + length)
        _check_end_to_end(listed.values(), data.length)
        library = library_of(metadata)
        return {name: _tensor(name, entry, data, library) for name, entry in listed.items()}, metadata


def _check_end_to_end(listed: Iterable[Entry], data_bytes: int) -> None:
    end = 0
    for start, stop in sorted(entry.data_offsets for entry in listed):
        if start != end or stop < start:
            raise ValueError(f"its tensors overlap, or leave a gap, at byte {end:,} of the data")
        end = stop
    if end != data_bytes:
        raise ValueError(f"it has {data_bytes:,} bytes of data, and its header describes {end:,}")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json`, which by itself would keep the last of two equal keys."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it has the same key twice")
    return found


def _tensor(name: str, entry: Entry, data: Window, library: str) -> Stored | Refused:
    dtype = DTYPES.get(entry.dtype)
    if dtype is None:
        return Refused(
            UnsupportedValueError(
                f"{name!r} has the dtype {entry.dtype[:40]!r}, which zckpt lacks. Store it as U8, or leave it out: "
                "with exclude in a load, or by choosing a subtree without it (--subtree) in a conversion."
            )
        )
    shape = entry.shape
    if dtype == FLOAT4_PAIRS:
        if not shape or shape[-1] % 2:
            what = f"{name!r} is F4{list(shape)}, and zckpt keeps such numbers in pairs along the last axis"
            return Refused(UnsupportedValueError(f"{what}. Store it as U8, or leave it out."))
        shape = (*shape[:-1], shape[-1] // 2)
    start, stop = entry.data_offsets
    if stop - start != math.prod(shape) * ITEMSIZE[dtype]:
        raise ValueError(f"{name!r} is {entry.dtype}{list(entry.shape)}, but has {stop - start:,} bytes")
    return Stored(dtype, shape, FileBuffer(data.part(start, stop - start), shape, ITEMSIZE[dtype]), library)
