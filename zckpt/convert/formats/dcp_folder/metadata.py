"""DCP's `.metadata`, a pickle of torch's classes, some of them private. No other module knows their fields."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from zckpt.convert.formats.torch_file.pickles import untrusted
from zckpt.convert.state import envelope
from zckpt.plan.boxes import Box, Index, box_at, shape_of

_PACKAGE = "torch.distributed.checkpoint"
# What a `.metadata` may name without trust.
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
    # Megatron adds the plans of its ranks.
    f"{_PACKAGE}.planner": {"BytesIOWriteData", "SavePlan", "TensorWriteData", "WriteItem", "WriteItemType"},
    "megatron.core.dist_checkpointing.strategies.torch": {"MCoreMetadata", "MCoreSavePlan"},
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
    """A tensor, and where each of its chunks lies."""

    dtype: str
    shape: Index
    chunks: dict[Box, Place]
    #: The real shape of a tensor that Megatron saved in flattened ranges. `shape` and `chunks` are as it saved them.
    unflattened_shape: Index | None = None


@dataclass(frozen=True)
class Listing:
    """What `.metadata` says. Everything goes by its flat name: its keys joined by dots."""

    items: dict[str, TensorItem | Place]
    keys: dict[str, tuple[str | int, ...]]
    #: Only in a folder that zckpt wrote.
    envelope: str | None
    #: The names of the data files, in a listing that was read.
    files: frozenset[str] = frozenset()


class _Unpickler(pickle.Unpickler):
    """Builds inert stand-ins for the classes on the list, so that none of torch's code sees the pickle's data."""

    def __init__(self, data: bytes, path: str, trusted: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path
        self._trusted = trusted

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
    """Stands for an object of one of DCP's classes. `state` has its fields."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def decode(data: bytes, path: str, *, trusted: bool) -> Listing:
    """The listing in the bytes of a `.metadata`. If they are malformed, an error of any class may be raised."""
    fields = _Unpickler(data, path, trusted).load().state
    # By flat name and, for a chunk, its offsets.
    places: dict[tuple[str, Index | None], Place] = {}
    for index, info in fields["storage_data"].items():
        where = info.state
        transforms = tuple(where.get("transform_descriptors") or ())
        place = Place(where["relative_path"], where["offset"], where["length"], transforms)
        places[index.state["fqn"], index.state.get("offset")] = place
    items: dict[str, TensorItem | Place] = {}
    from_megatron = fields.get("mcore_data") or {}
    for name, item in fields["state_dict_metadata"].items():
        if type(item).__name__ == "BytesStorageMetadata":
            items[name] = places[name, None]
        else:
            real_shape = from_megatron.get(name, {}).get("nd_reformulated_orig_global_shape")
            items[name] = _tensor_item(name, item.state, places, real_shape)
    nesting = fields.get("planner_data")
    if not isinstance(nesting, dict):  # the state was flat already, or its planner did not flatten
        nesting = {}
    keys = {name: tuple(nesting.get(name, [name])) for name in items}
    files = frozenset(place.file.partition("/")[0] for place in places.values())
    return Listing(items, keys, fields.get(envelope.KEY), files)


def _tensor_item(
    name: str, fields: dict[str, Any], places: dict[tuple[str, Index | None], Place], real_shape: Index | None
) -> TensorItem:
    chunks = {}  # a replicated chunk may be listed once for each rank that has it
    for chunk in fields["chunks"]:
        offsets, sizes = chunk.state["offsets"], chunk.state["sizes"]
        if all(sizes):
            chunks[box_at(offsets, sizes)] = places[name, offsets]
    properties = fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]  # by torch's version
    return TensorItem(dtype, fields["size"], chunks, real_shape)


def encode(listing: Listing) -> bytes:
    """The bytes of a `.metadata`. The envelope is an attribute that DCP does not know."""
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, Any] = {}
    places = {}
    for name, item in listing.items.items():
        if isinstance(item, Place):
            described[name] = metadata.BytesStorageMetadata()
            places[metadata.MetadataIndex(name)] = item
            continue
        chunks = []
        for number, (box, place) in enumerate(item.chunks.items()):
            offsets = torch.Size(start for start, _ in box)
            chunks.append(metadata.ChunkStorageMetadata(offsets, torch.Size(shape_of(box))))
            places[metadata.MetadataIndex(name, offsets, number)] = place
        properties = metadata.TensorProperties(getattr(torch, item.dtype))
        described[name] = metadata.TensorStorageMetadata(properties, torch.Size(item.shape), chunks)
    storage = {index: filesystem._StorageInfo(one.file, one.offset, one.length) for index, one in places.items()}
    result = metadata.Metadata(described, listing.keys, storage, metadata.StorageMeta())
    result.version = "1.0.0"  # not an argument in torch 2.8
    vars(result)[envelope.KEY] = listing.envelope
    return pickle.dumps(result, protocol=4)
