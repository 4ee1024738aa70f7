"""DCP's `.metadata`, a pickle of torch's classes, some of them private. No other module knows their fields."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from zckpt.convert.formats.pickles import untrusted
from zckpt.convert.state import envelope
from zckpt.plan.boxes import Box, Index, box_at, shape_of

_PACKAGE = "torch.distributed.checkpoint"
_RECORDS = {
    f"{_PACKAGE}.filesystem": {"_StorageInfo"},
    f"{_PACKAGE}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed._shard.sharded_tensor.metadata": {"MEM_FORMAT_ENCODING", "TensorProperties"},
    "torch.serialization": {"_get_layout"},
    # The path that the checkpoint was saved to.
    "pathlib": {"Path", "PosixPath", "WindowsPath"},
    "pathlib._local": {"Path", "PosixPath", "WindowsPath"},
}


@dataclass(frozen=True)
class Place:
    """Where the `torch.save` of one value, or of one chunk of a tensor, lies."""

    file: str
    offset: int
    length: int
    #: The extensions, such as compression, that its bytes went through.
    transforms: tuple[str, ...] = ()


@dataclass(frozen=True)
class TensorItem:
    dtype: str
    shape: Index
    chunks: list[tuple[Box, Place]]


@dataclass(frozen=True)
class Listing:
    """Everything goes by its flat name: its keys joined by dots."""

    items: dict[str, TensorItem | Place]
    keys: dict[str, tuple[str | int, ...]]
    note: str | None


class _Unpickler(pickle.Unpickler):
    """Builds inert stand-ins for the classes on the list, so that none of torch's code sees the pickle's data."""

    def __init__(self, data: bytes, path: str, trusted: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._path, self._trusted = path, trusted

    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            # A class of its own each time, since a pickle can set attributes on it.
            return type(name, (_Record,), {})
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return str(vars(torch)[name]).removeprefix("torch.")
        if self._trusted:
            return super().find_class(module, name)
        raise untrusted(self._path, f"{module}.{name}")


class _Record:
    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def decode(data: bytes, path: str, *, trusted: bool) -> Listing:
    fields = _Unpickler(data, path, trusted).load().state
    places = {}
    for index, info in fields["storage_data"].items():
        where = info.state
        transforms = tuple(where.get("transform_descriptors") or ())
        place = Place(where["relative_path"], where["offset"], where["length"], transforms)
        places[index.state["fqn"], index.state.get("offset")] = place
    items: dict[str, TensorItem | Place] = {}
    for name, item in fields["state_dict_metadata"].items():
        if type(item).__name__ == "BytesStorageMetadata":
            items[name] = places[name, None]
            continue
        chunks = [
            (box_at(chunk.state["offsets"], chunk.state["sizes"]), places[name, chunk.state["offsets"]])
            for chunk in item.state["chunks"]
            if all(chunk.state["sizes"])
        ]
        properties = item.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        items[name] = TensorItem(dtype, item.state["size"], chunks)
    nesting = fields.get("planner_data")
    keys = {name: tuple(nesting.get(name, [name]) if isinstance(nesting, dict) else [name]) for name in items}
    return Listing(items, keys, fields.get(envelope.KEY))


def encode(listing: Listing) -> bytes:
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, Any] = {}
    places = {}
    for name, item in listing.items.items():
        if isinstance(item, Place):
            described[name], places[metadata.MetadataIndex(name)] = metadata.BytesStorageMetadata(), item
            continue
        chunks = []
        for number, (box, place) in enumerate(item.chunks):
            offsets = torch.Size(start for start, _ in box)
            chunks.append(metadata.ChunkStorageMetadata(offsets, torch.Size(shape_of(box))))
            places[metadata.MetadataIndex(name, offsets, number)] = place
        properties = metadata.TensorProperties(getattr(torch, item.dtype))
        described[name] = metadata.TensorStorageMetadata(properties, torch.Size(item.shape), chunks)
    storage = {index: filesystem._StorageInfo(one.file, one.offset, one.length) for index, one in places.items()}
    whole = metadata.Metadata(described, listing.keys, storage, metadata.StorageMeta(), "1.0.0")
    vars(whole)[envelope.KEY] = listing.note
    return pickle.dumps(whole, protocol=4)
