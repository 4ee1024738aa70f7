"""The `zarr.json` documents of a checkpoint. All follow from the manifest."""

from collections.abc import Iterable
from typing import Any

import msgspec

from zckpt.format.compression import zarr_codec
from zckpt.format.dtypes import FLOAT4_PAIRS, fill_value
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import ARRAYS, ZARR_JSON, parents

GROUP = msgspec.json.encode({"zarr_format": 3, "node_type": "group", "attributes": {}})


def array_document(info: TensorInfo, compression: str | None) -> bytes:
    """The document of a tensor's array."""
    codecs: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    if compression:
        codecs.append(zarr_codec(compression, info.itemsize))
    data_type, attributes = info.dtype, {}
    if info.dtype == FLOAT4_PAIRS:  # Zarr has no such type, and every reader can give its bytes
        data_type, attributes = "uint8", {"zckpt_dtype": info.dtype}
    return msgspec.json.encode(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": info.shape,
            "data_type": data_type,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": info.chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": fill_value(info.dtype),
            "codecs": codecs,
            "attributes": attributes,
        }
    )


def hierarchy(arrays: Iterable[TensorInfo]) -> dict[str, TensorInfo | None]:
    """The key of every document in a plain checkpoint, with its array; None for a group."""
    found: dict[str, TensorInfo | None] = {ZARR_JSON: None, f"{ARRAYS}/{ZARR_JSON}": None}
    for info in arrays:
        parent = info.path.rpartition("/")[0]
        if f"{parent}/{ZARR_JSON}" not in found:
            found.update({f"{folder}/{ZARR_JSON}": None for folder in parents(info.path)})
        found[f"{info.path}/{ZARR_JSON}"] = info
    return found


def document(info: TensorInfo | None, compression: str | None) -> bytes:
    """The document for one value of `hierarchy`."""
    return GROUP if info is None else array_document(info, compression)


def documents(arrays: Iterable[TensorInfo], compression: str | None, *, packed: bool) -> dict[str, bytes]:
    """The documents that lie on disk. A packed checkpoint has only the empty root group."""
    if packed:
        return {ZARR_JSON: GROUP}
    return {key: document(info, compression) for key, info in hierarchy(arrays).items()}
