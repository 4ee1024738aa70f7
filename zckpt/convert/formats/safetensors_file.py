"""One safetensors file: a length, a JSON header, and the tensors' bytes end to end.

The safetensors library writes only tensors that are in memory whole, and reads bfloat16 only with torch.
"""

import json
import math
from typing import Any, BinaryIO

import msgspec

from zckpt.convert.files.inputs import FileBuffer, InputFile, Window, interpreting
from zckpt.convert.files.outputs import new_file
from zckpt.convert.request import Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Refused, Stored
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.limits import Shape, Size
from zckpt.format.values import entries

_METADATA = "__metadata__"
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


def read(file: InputFile, request: Request) -> Contents:
    tensors, metadata = read_header(file)
    with interpreting(file.path, "a safetensors file"):
        return assemble(tensors, metadata, file.path)


def assemble(tensors: dict[str, Any], metadata: dict[str, str], path: str) -> Contents:
    # Any other text under that key is the user's own.
    note = metadata.pop(envelope.KEY) if metadata.get(envelope.KEY, "").startswith(envelope.OPENING) else None
    return envelope.unflatten(note, Contents(tensors, metadata=metadata), path)


def read_header(file: InputFile) -> tuple[dict[str, Stored | Refused], dict[str, str]]:
    with interpreting(file.path, "a safetensors file"):
        if (length := int.from_bytes(file.head[:8], "little")) > _MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, over the limit of {_MAX_HEADER_BYTES:,}")
        header = json.loads(file.window(8, length).readall().decode(), object_pairs_hook=unique_keys)
        metadata = msgspec.convert(header.pop(_METADATA, None) or {}, dict[str, str])
        listed = msgspec.convert(header, dict[str, _Entry])
        end = 0
        for start, stop in sorted(entry.data_offsets for entry in listed.values()):
            if start != end or stop < start:
                raise ValueError(f"its tensors overlap, or leave a gap, at byte {end:,} of the data")
            end = stop
        if 8 + length + end != file.size:
            raise ValueError(f"it has {file.size:,} bytes, and its header describes {8 + length + end:,}")
        data, library = file.window(8 + length, end), "torch" if metadata.get("format", "pt") == "pt" else "numpy"
        return {name: _tensor(name, entry, data, library) for name, entry in listed.items()}, metadata


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it has the same key twice")
    return found


def _tensor(name: str, entry: _Entry, data: Window, library: str) -> Stored | Refused:
    if (dtype := _DTYPES.get(entry.dtype)) is None:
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
    metadata = header_metadata(inventory)
    with new_file(request.destination.url, request.overwrite) as file:
        write_tensors(file, inventory.tensors, metadata)


def header_metadata(inventory: Inventory) -> dict[str, str]:
    """The metadata that is text, and a note of all else if there is more. Refuses what safetensors cannot hold."""
    for name, tensor in inventory.tensors.items():
        if tensor.dtype not in _CODES or name == _METADATA:
            raise UnsupportedValueError(
                f"safetensors cannot hold a {tensor.dtype} tensor named {name!r}. Convert to another format, or "
                "choose a subtree without it (--subtree)."
            )
    given = entries(inventory.metadata) or {}
    text = {key: one for key, one in given.items() if isinstance(key, str) and isinstance(one, str)}
    looks_like_note = text.get(envelope.KEY, "").startswith(envelope.OPENING)
    if len(text) == len(given) and not (looks_like_note or envelope.is_needed(inventory)):
        return text
    # Where a file has any metadata, transformers 4 wants the format among it.
    text.setdefault("format", "pt")
    note = envelope.seal(inventory, "torch" if text["format"] == "pt" else "numpy")
    return text | {envelope.KEY: note}


def write_tensors(file: BinaryIO, tensors: dict[str, Stored], metadata: dict[str, str]) -> None:
    # The widest first, so that every tensor is aligned.
    order = sorted(tensors, key=lambda name: -ITEMSIZE[tensors[name].dtype])
    header: dict[str, Any] = ({_METADATA: metadata} if metadata else {}) | dict.fromkeys(tensors)
    end = 0
    for name in order:
        tensor = tensors[name]
        header[name] = _Entry(_CODES[tensor.dtype], tensor.shape, (end, end + tensor.nbytes))
        end += tensor.nbytes
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise UnsupportedValueError(
            f"The names and plain values take {len(text):,} bytes, and safetensors allows {_MAX_HEADER_BYTES:,}. "
            "Choose a subtree (--subtree), or another format."
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        file.writelines(tensors[name].stream())
