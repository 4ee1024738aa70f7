"""A Hugging Face folder: `model.safetensors`, or several shards and their index."""

import json
import os
import re
from typing import Any

import msgspec

from zckpt.convert.files.inputs import InputFile, file_inside, interpreting
from zckpt.convert.files.outputs import FolderKind, durable_file, new_folder
from zckpt.convert.formats import safetensors_file
from zckpt.convert.request import INDEX_ENDING, Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import CorruptCheckpointError, UsageError

_SINGLE = "model.safetensors"
_INDEX = f"model{INDEX_ENDING}"
_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_MAX_INDEX_BYTES = 256 << 20

KIND = FolderKind(re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"), (_SINGLE, _INDEX))


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def entry_point(folder: str) -> str | None:
    """The file that holds or lists a folder's weights; None if it has no safetensors."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    weights = [name for name in names if name.endswith((".safetensors", INDEX_ENDING))]
    if not weights:
        return None
    # In the order in which transformers looks.
    usual = [name for name in KIND.entry_points if name in weights]
    found = usual[:1] or [name for name in weights if not _SHARD.fullmatch(name)]
    if not found:
        raise CorruptCheckpointError(f"{folder} has shards of safetensors, but not their index. Copy it again.")
    if len(found) > 1:
        raise UsageError(f"{folder} holds several checkpoints: {some(found)}. Name one of these files.")
    if others := [name for name in names if name != found[0] and not (_SHARD.fullmatch(name) and found[0] != _SINGLE)]:
        log.warning("Only the weights of %s are converted, not %s.", folder, some(others))
    return os.path.join(folder, found[0])


def read(file: InputFile, request: Request) -> Contents:
    """From the index."""
    with interpreting(file.path, "an index of safetensors"):
        if file.size > _MAX_INDEX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_INDEX_BYTES:,} bytes")
        text = file.window(0, file.size).readall()
        index = msgspec.convert(json.loads(text, object_pairs_hook=safetensors_file.unique_keys), _Index)
        tensors: dict[str, Any] = dict.fromkeys(index.weight_map)
        metadata: dict[str, str] = {}
        for shard in dict.fromkeys(index.weight_map.values()):
            found, own = safetensors_file.read_header(file_inside(os.path.dirname(file.path), shard, file.path))
            if clashes := [key for key in own if metadata.get(key, own[key]) != own[key]]:
                log.warning("The shards' metadata differ in %s. The first shard's values are kept.", some(clashes))
            metadata = own | metadata
            for name, tensor in found.items():
                if index.weight_map.setdefault(name, shard) != shard:
                    raise ValueError(f"{name!r} is in {shard!r}, and belongs in {index.weight_map[name]!r}")
                tensors[name] = tensor
        if missing := [name for name, tensor in tensors.items() if tensor is None]:
            raise ValueError(f"it lists {some(missing)}, which the shards do not hold")
        if index.metadata and envelope.KEY in index.metadata:
            metadata[envelope.KEY] = index.metadata[envelope.KEY]
        return safetensors_file.assemble(tensors, metadata, file.path)


def write(inventory: Inventory, request: Request) -> None:
    metadata = safetensors_file.header_metadata(inventory)
    metadata.setdefault("format", "pt")
    if nested := sorted({keys[0] for keys in inventory.keys.values() if len(keys) > 1}):
        log.warning(
            "The tensors' names begin with %s and a slash, which from_pretrained will not recognise. "
            "Pass the model's key as subtree (--subtree).",
            some(nested),
        )
    shards = _share_out(inventory.tensors, request.max_shard_size)
    with new_folder(request.destination.url, KIND, request.overwrite) as folder:
        names = [_SINGLE]
        if len(shards) > 1:
            names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
            summary: dict[str, Any] = {"total_size": sum(tensor.nbytes for tensor in inventory.tensors.values())}
            if envelope.KEY in metadata:
                summary[envelope.KEY] = metadata.pop(envelope.KEY)
            weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
            with durable_file(f"{folder}/{_INDEX}") as file:
                file.write(json.dumps({"metadata": summary, "weight_map": weight_map}, indent=2).encode() + b"\n")
        for name, shard in zip(names, shards, strict=True):
            with durable_file(f"{folder}/{name}") as file:
                safetensors_file.write_tensors(file, shard, metadata)


def _share_out(tensors: dict[str, Stored], limit: int) -> list[dict[str, Stored]]:
    """In order. A tensor over the limit gets a shard of its own."""
    shards: list[dict[str, Stored]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards
