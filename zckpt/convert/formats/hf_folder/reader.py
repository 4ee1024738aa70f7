"""Read a Hugging Face folder: find its weights, and join the shards that an index names."""

import json
import os
import re
from typing import Any

import msgspec

from zckpt.convert.files.inputs import InputFile, file_inside, interpreting
from zckpt.convert.formats.hf_folder.names import KIND
from zckpt.convert.formats.safetensors_file import reader as safetensors_reader
from zckpt.convert.request import INDEX_ENDING, ReadOptions
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Refused, Stored, log, some, warn_of_other_files
from zckpt.errors import CorruptCheckpointError, UsageError

_TORCH_INDEX = ".bin.index.json"
_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_NUMBERED = re.compile(r".*-\d+-of-(?P<total>\d{1,9})\.\w+")
_INDEX_KIND = "an index of safetensors"
_MAX_INDEX_BYTES = 256 << 20
# What an index says of the tensors, and so need not be kept.
_DERIVED = ("total_size", "total_parameters")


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
        return safetensors_reader.assemble(tensors, metadata, file.path)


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
        members = json.loads(file.whole().readall(), object_pairs_hook=safetensors_reader.unique_keys)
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
        own_tensors, own_metadata = safetensors_reader.read_header(file)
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
