"""Write a safetensors file from tensors that are read a slab at a time."""

from collections.abc import Mapping
from typing import BinaryIO, Protocol

import msgspec

from zckpt.convert.files.outputs import new_file
from zckpt.convert.formats.safetensors_file.header import (
    CODES,
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    METADATA,
    Entry,
    library_of,
)
from zckpt.convert.request import Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Stored
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import FLOAT4_PAIRS, ITEMSIZE
from zckpt.format.values import entries
from zckpt.plan.boxes import Index


class Described(Protocol):
    """What a header says of a tensor."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Index: ...
    @property
    def nbytes(self) -> int: ...


def write(inventory: Inventory, request: Request) -> None:
    """Write one file."""
    metadata = header_metadata(inventory)
    with new_file(request.destination.url, request.overwrite) as file:
        write_tensors(file, inventory.tensors, metadata)


def header_metadata(inventory: Inventory) -> dict[str, str]:
    """The metadata that is text, and an envelope if there is more. Refuses what safetensors cannot hold."""
    for name, tensor in inventory.tensors.items():
        _require_storable(name, tensor)
    given = entries(inventory.metadata) or {}
    text = {key: one for key, one in given.items() if isinstance(key, str) and isinstance(one, str)}
    # Text of the user's own that would be taken for an envelope must go inside a real one.
    is_metadata_plain = len(text) == len(given) and not envelope.is_envelope(text.get(envelope.KEY, ""))
    if is_metadata_plain and not envelope.is_needed(inventory):
        return text
    # Where a file has any metadata, transformers 4 wants the format among it.
    text.setdefault("format", "pt")
    return text | {envelope.KEY: envelope.encode(inventory, library_of(text))}


def write_tensors(file: BinaryIO, tensors: dict[str, Stored], metadata: dict[str, str]) -> None:
    """Write a header, and then the tensors' bytes."""
    header, offsets = make_header(tensors, metadata)
    file.write(header)
    for name in offsets:
        file.writelines(tensors[name].stream())


def make_header(tensors: Mapping[str, Described], metadata: dict[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of a file, and how far behind it each tensor begins, in the order of their bytes.

    The header lists the tensors as they are given. Their bytes lie widest dtype first, so that all are aligned.
    """
    offsets = {}
    end = 0
    for name in sorted(tensors, key=lambda name: -ITEMSIZE[tensors[name].dtype]):
        offsets[name] = end
        end += tensors[name].nbytes
    header: dict[str, object] = {METADATA: metadata} if metadata else {}
    for name, tensor in tensors.items():
        _require_storable(name, tensor)
        shape = tensor.shape
        if tensor.dtype == FLOAT4_PAIRS:
            shape = (*shape[:-1], 2 * shape[-1])
        header[name] = Entry(CODES[tensor.dtype], shape, (offsets[name], offsets[name] + tensor.nbytes))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedValueError(
            f"The names and plain values take {len(text):,} bytes, and safetensors allows {MAX_HEADER_BYTES:,}. "
            "Choose a subtree (--subtree), or another format."
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text, offsets


def _require_storable(name: str, tensor: Described) -> None:
    if tensor.dtype not in CODES or name == METADATA or (tensor.dtype == FLOAT4_PAIRS and not tensor.shape):
        raise UnsupportedValueError(
            f"safetensors cannot hold a {tensor.dtype} tensor named {name!r}. Convert to another format, or "
            "choose a subtree without it (--subtree)."
        )
