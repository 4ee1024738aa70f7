"""A Hugging Face folder: `model.safetensors`, or several shards and their index."""

import json
import os
import re
from typing import Any

import msgspec

from zckpt.convert.files.inputs import InputFile, file_inside, interpreting
from zckpt.convert.files.outputs import FolderKind, durable_file, new_folder
from zckpt.convert.formats import safetensors_file
from zckpt.convert.request import INDEX_ENDING, ReadOptions, Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Refused, Stored, log, some, warn_of_other_files
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import CorruptCheckpointError, UsageError

_SINGLE = "model.safetensors"
_INDEX = f"model{INDEX_ENDING}"
_TORCH_INDEX = ".bin.index.json"
_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_NUMBERED = re.compile(r".*-\d+-of-(?P<total>\d{1,9})\.\w+")
_INDEX_KIND = "an index of safetensors"
_MAX_INDEX_BYTES = 256 << 20
# What an index says of the tensors, and so need not be kept.
_DERIVED = ("total_size", "total_parameters")

KIND = FolderKind(re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"), (_SINGLE, _INDEX))


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def entry_point(folder: str) -> InputFile | None:
    """The file that holds or lists a folder's weights; None if it has no safetensors. Warns of the other files."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    weights = [name for name in names if name.endswith((".safetensors", INDEX_ENDING))]
    if not weights:
        return None
    name = _choose(folder, weights)
    file = InputFile(os.path.join(folder, name))
    used = {name}
    if name.endswith(INDEX_ENDING):
        used |= {shard.partition("/")[0] for shard in _read_index(file).weight_map.values()}
    warn_of_other_files(folder, set(names) - used, "weights")
    return file


def _choose(folder: str, weights: list[str]) -> str:
    for name in KIND.entry_points:  # in the order in which transformers looks
        if name in weights:
            return name
    candidates = [name for name in weights if not _SHARD.fullmatch(name)]
    if not candidates:
        raise CorruptCheckpointError(f"{folder} has shards of safetensors, but not their index. Copy it again.")
    if len(candidates) > 1:
        raise UsageError(f"{folder} holds several checkpoints: {some(candidates)}. Name one of these files.")
    return candidates[0]


def read(file: InputFile, options: ReadOptions) -> Contents:
    """The contents of the shards that an index names. Only their headers are read now."""
    index = _read_index(file)
    warn_of_missing_shards(file.path, set(index.weight_map.values()))
    with interpreting(file.path, _INDEX_KIND):
        tensors, metadata = _read_shards(index.weight_map, file.path)
        summary = index.metadata or {}
        if envelope.KEY in summary:
            metadata[envelope.KEY] = summary[envelope.KEY]
        if others := [key for key in summary if key not in (envelope.KEY, *_DERIVED)]:
            log.warning("The metadata %s in %s are not converted.", some(others), file.path)
        return safetensors_file.assemble(tensors, metadata, file.path)


def warn_of_missing_shards(path: str, names: set[str]) -> None:
    """`names` are the files that are read for `path`. One like `model-00001-of-00004.bin` says how many there are."""
    total = max((int(match["total"]) for match in map(_NUMBERED.fullmatch, names) if match), default=0)
    if len(names) < total:
        log.warning(
            "%s covers only %d of a model's %d shards. The tensors of the others are not converted.",
            path,
            len(names),
            total,
        )


def _read_index(file: InputFile) -> _Index:
    with interpreting(file.path, _INDEX_KIND):
        if file.size > _MAX_INDEX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_INDEX_BYTES:,} bytes")
        members = json.loads(file.whole().readall(), object_pairs_hook=safetensors_file.unique_keys)
        index = msgspec.convert(members, _Index) if "weight_map" in members else None
    if index is None:
        raise CorruptCheckpointError(
            f"{file.path} has no weight_map, so it is not {_INDEX_KIND}. If it is a model's configuration, name the "
            "folder that holds it."
        )
    if file.path.endswith(_TORCH_INDEX):
        raise CorruptCheckpointError(
            f"{file.path} is an index of torch.save files, which zckpt does not read. Load the model with "
            "transformers, write it as safetensors with save_pretrained, and convert that."
        )
    return index


def _read_shards(weight_map: dict[str, str], index_path: str) -> tuple[dict[str, Stored | Refused], dict[str, str]]:
    """All tensors of the shards, those that the index lists first and in its order, and the shards' metadata."""
    shard_of = dict(weight_map)
    tensors: dict[str, Stored | Refused] = {}
    metadata: dict[str, str] = {}
    for shard in dict.fromkeys(weight_map.values()):
        file = file_inside(os.path.dirname(index_path), shard, index_path)
        own_tensors, own_metadata = safetensors_file.read_header(file)
        if clashes := [key for key, text in own_metadata.items() if metadata.get(key, text) != text]:
            log.warning("The shards' metadata differ in %s. The first shard's values are kept.", some(clashes))
        metadata = own_metadata | metadata
        for name in own_tensors:
            if shard_of.setdefault(name, shard) != shard:
                raise ValueError(f"{name!r} is in {shard!r}, and belongs in {shard_of[name]!r}")
        tensors |= own_tensors
    if missing := [name for name in shard_of if name not in tensors]:
        raise ValueError(f"it lists {some(missing)}, which the shards do not hold")
    return {name: tensors[name] for name in shard_of}, metadata


def write(inventory: Inventory, request: Request) -> None:
    """Write the weights into a folder, whose other files stay."""
    metadata = safetensors_file.header_metadata(inventory)
    metadata.setdefault("format", "pt")
    if nested := sorted({keys[0] for keys in inventory.keys.values() if len(keys) > 1}):
        log.warning(
            "The tensors' names begin with %s and a slash, which from_pretrained will not recognise. "
            "Pass the model's key as subtree (--subtree).",
            some(nested),
        )
    shards = _split(inventory.tensors, request.max_shard_size)
    with new_folder(request.destination.url, KIND, request.overwrite) as folder:
        if len(shards) > 1:
            # The envelope is about all shards, so it goes into the index.
            _write_index(f"{folder}/{_INDEX}", shards, metadata.pop(envelope.KEY, None))
        for name, tensors in shards.items():
            with durable_file(f"{folder}/{name}") as file:
                safetensors_file.write_tensors(file, tensors, metadata)


def _split(tensors: dict[str, Stored], limit: int) -> dict[str, dict[str, Stored]]:
    """The tensors of each file, by its name. They stay in order, and one over the limit gets a shard of its own."""
    shards: list[dict[str, Stored]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {_SINGLE: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _write_index(path: str, shards: dict[str, dict[str, Stored]], envelope_text: str | None) -> None:
    total_size = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())
    summary: dict[str, object] = {"total_size": total_size}
    if envelope_text is not None:
        summary[envelope.KEY] = envelope_text
    weight_map = {name: shard for shard, tensors in shards.items() for name in tensors}
    with durable_file(path) as file:
        file.write(json.dumps({"metadata": summary, "weight_map": weight_map}, indent=2).encode() + b"\n")
