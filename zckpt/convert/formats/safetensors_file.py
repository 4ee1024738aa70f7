"""One safetensors file: a length, a JSON header, and the tensors' bytes end to end.

The safetensors library writes only tensors that are in memory whole, and reads bfloat16 only with torch.
"""

import json
import math
from collections.abc import Iterable
from typing import Any, BinaryIO

import msgspec

from zckpt.convert.files.buffers import FileBuffer
from zckpt.convert.files.inputs import InputFile, Window, interpreting
from zckpt.convert.files.outputs import new_file
from zckpt.convert.request import ReadOptions, Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Refused, Stored
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.limits import Shape, Size
from zckpt.format.values import entries

_KIND = "a safetensors file"
_METADATA = "__metadata__"
_LENGTH_BYTES = 8
# The library refuses a longer header.
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class _Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: Shape
    data_offsets: tuple[Size, Size]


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
        length = int.from_bytes(file.head[:_LENGTH_BYTES], "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, over the limit of {_MAX_HEADER_BYTES:,}")
        header = json.loads(file.window(_LENGTH_BYTES, length).readall().decode(), object_pairs_hook=unique_keys)
        metadata = msgspec.convert(header.pop(_METADATA, None) or {}, dict[str, str])
        listed = msgspec.convert(header, dict[str, _Entry])
        data = file.whole().rest(_LENGTH_BYTES + length)
        _check_end_to_end(listed.values(), data.length)
        library = _library_of(metadata)
        return {name: _tensor(name, entry, data, library) for name, entry in listed.items()}, metadata


def _check_end_to_end(listed: Iterable[_Entry], data_bytes: int) -> None:
    end = 0
    for start, stop in sorted(entry.data_offsets for entry in listed):
        if start != end or stop < start:
            raise ValueError(f"its tensors overlap, or leave a gap, at byte {end:,} of the data")
        end = stop
    if end != data_bytes:
        raise ValueError(f"it has {data_bytes:,} bytes of data, and its header describes {end:,}")


def _library_of(metadata: dict[str, str]) -> str:
    return "torch" if metadata.get("format", "pt") == "pt" else "numpy"


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json`, which by itself would keep the last of two equal keys."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it has the same key twice")
    return found


def _tensor(name: str, entry: _Entry, data: Window, library: str) -> Stored | Refused:
    dtype = _DTYPES.get(entry.dtype)
    if dtype is None:
        return Refused(
            UnsupportedValueError(
                f"{name!r} has the dtype {entry.dtype[:40]!r}, which zckpt lacks. Store it as U8, or choose a subtree "
                "without it (--subtree)."
            )
        )
    start, stop = entry.data_offsets
    if stop - start != math.prod(entry.shape) * ITEMSIZE[dtype]:
        raise ValueError(f"{name!r} is {entry.dtype}{list(entry.shape)}, but has {stop - start:,} bytes")
    return Stored(dtype, entry.shape, FileBuffer(data.part(start, stop - start), entry.shape, ITEMSIZE[dtype]), library)


def write(inventory: Inventory, request: Request) -> None:
    """Write one file."""
    metadata = header_metadata(inventory)
    with new_file(request.destination.url, request.overwrite) as file:
        write_tensors(file, inventory.tensors, metadata)


def header_metadata(inventory: Inventory) -> dict[str, str]:
    """The metadata that is text, and an envelope if there is more. Refuses what safetensors cannot hold."""
    for name, tensor in inventory.tensors.items():
        if tensor.dtype not in _CODES or name == _METADATA:
            raise UnsupportedValueError(
                f"safetensors cannot hold a {tensor.dtype} tensor named {name!r}. Convert to another format, or "
                "choose a subtree without it (--subtree)."
            )
    given = entries(inventory.metadata) or {}
    text = {key: one for key, one in given.items() if isinstance(key, str) and isinstance(one, str)}
    # Text of the user's own that would be taken for an envelope must go inside a real one.
    is_metadata_plain = len(text) == len(given) and not envelope.is_envelope(text.get(envelope.KEY, ""))
    if is_metadata_plain and not envelope.is_needed(inventory):
        return text
    # Where a file has any metadata, transformers 4 wants the format among it.
    text.setdefault("format", "pt")
    return text | {envelope.KEY: envelope.encode(inventory, _library_of(text))}


def write_tensors(file: BinaryIO, tensors: dict[str, Stored], metadata: dict[str, str]) -> None:
    """The header lists the tensors as they are given. Their bytes lie widest dtype first, so that all are aligned."""
    widest_first = sorted(tensors, key=lambda name: -ITEMSIZE[tensors[name].dtype])
    offsets = {}
    end = 0
    for name in widest_first:
        offsets[name] = (end, end + tensors[name].nbytes)
        end += tensors[name].nbytes
    header: dict[str, object] = {_METADATA: metadata} if metadata else {}
    for name, tensor in tensors.items():
        header[name] = _Entry(_CODES[tensor.dtype], tensor.shape, offsets[name])
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise UnsupportedValueError(
            f"The names and plain values take {len(text):,} bytes, and safetensors allows {_MAX_HEADER_BYTES:,}. "
            "Choose a subtree (--subtree), or another format."
        )
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in widest_first:
        file.writelines(tensors[name].stream())
