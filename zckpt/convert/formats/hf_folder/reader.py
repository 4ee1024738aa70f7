"""Read a Hugging Face folder: find its weights, and join the shards that an index names."""

import dataclasses
import json
import re
from typing import Any

import msgspec

from zckpt.convert.files.inputs import Folder, InputFile, interpreting
from zckpt.convert.files.sources import model_files
from zckpt.convert.formats import signatures
from zckpt.convert.formats.safetensors_file import reader as safetensors_reader
from zckpt.convert.request import ReadOptions
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, log, some, warn_of_other_files
from zckpt.errors import CorruptCheckpointError
from zckpt.threads import run_all, thread_count

_NUMBERED = re.compile(r".*-\d+-of-(?P<total>\d{1,9})(\.[\w-]+)+")
_INDEX_KIND = "an index of a model's shards"
_MAX_INDEX_BYTES = 256 << 20
# What an index says of the tensors, and so need not be kept.
_DERIVED = ("total_size", "total_parameters")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def entry_point(folder: Folder, options: ReadOptions) -> InputFile | None:
    """The file that holds or lists a folder's weights; None if there is none. Warns of what is left out."""
    name = None
    if options.converting:  # it has always taken a folder's only safetensors, even beside pytorch_model.bin
        name = model_files.only_safetensors(folder.files)
    name = name or model_files.choose(folder.files, folder.path)
    if name is None:
        return None
    file = folder.open(name)
    if options.converting:
        _warn_of_other_files(folder, file, options)
    elif name not in _ADAPTERS and any(adapter in folder.files for adapter in _ADAPTERS):
        log.warning("%s is read, and the adapter beside it is not applied. Name its file to load it.", file.path)
    return file


def _warn_of_other_files(folder: Folder, file: InputFile, options: ReadOptions) -> None:
    used = {file.name}
    if model_files.is_index(file.name):
        used |= {shard.partition("/")[0] for shard in _read_index(file).weight_map.values()}
    else:
        warn_of_missing_shards(file.path, used)
    if options.carries_config:
        used |= set(filter(model_files.is_companion, folder.files))
    warn_of_other_files(folder.path, {*folder.files, *folder.folders} - used, "weights")


def read(file: InputFile, options: ReadOptions) -> Contents:
    """The contents of the shards that an index names. Only their headers, or their pickles, are read now."""
    index = _read_index(file)
    names = list(dict.fromkeys(index.weight_map.values()))

    def read_one(name: str) -> Contents:
        return _read_shard(file.folder.open_listed(name, file.path), options)

    threads = thread_count(remote=True) if file.folder.remote else 1
    shards = dict(zip(names, run_all(read_one, names, threads), strict=True))
    summary = index.metadata or {}
    if options.converting:
        warn_of_missing_shards(file.path, set(names))
        _warn_of_lost_metadata(file.path, summary, list(shards.values()))
    with interpreting(file.path, _INDEX_KIND):
        tensors = _joined(index.weight_map, shards)
        metadata = _first_metadata(list(shards.values()))
        if envelope.KEY in summary:
            metadata[envelope.KEY] = summary[envelope.KEY]
        contents = safetensors_reader.assemble(tensors, metadata, file.path)
    pickled = [shard for shard in shards.values() if shard.format == "torch"]
    if pickled:  # they may hold tensors in memory, which torch must recognise
        return dataclasses.replace(contents, describe=pickled[0].describe)
    return contents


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
    return index


def _read_shard(file: InputFile, options: ReadOptions) -> Contents:
    """A shard's envelope stays among its metadata, since it would be about all shards."""
    if signatures.format_of(file) != "torch":
        tensors, metadata = safetensors_reader.read_header(file)
        return Contents(tensors, metadata=metadata)
    signatures.require_torch("torch")
    from zckpt.convert.formats import torch_file

    return dataclasses.replace(torch_file.read(file, options), format="torch")


def _joined(weight_map: dict[str, str], shards: dict[str, Contents]) -> dict[str, Any]:
    """All tensors of the shards, those that the index lists first and in its order."""
    shard_of = dict(weight_map)
    tensors: dict[str, Any] = {}
    for shard, contents in shards.items():
        for name in contents.state:
            if shard_of.setdefault(name, shard) != shard:
                raise ValueError(f"{name!r} is in {shard!r}, and belongs in {shard_of[name]!r}")
        tensors |= contents.state
    missing = [name for name in shard_of if name not in tensors]
    if missing:
        raise ValueError(f"it lists {some(missing)}, which the shards do not hold")
    return {name: tensors[name] for name in shard_of}


def _first_metadata(shards: list[Contents]) -> dict[str, Any]:
    """Each key of the shards' metadata, with its value in the first shard that has it."""
    metadata: dict[str, Any] = {}
    for shard in shards:
        metadata = shard.metadata | metadata
    return metadata


def _warn_of_lost_metadata(path: str, summary: dict[str, Any], shards: list[Contents]) -> None:
    kept = _first_metadata(shards)
    clashes = {key for shard in shards for key, value in shard.metadata.items() if kept[key] != value}
    if clashes:
        log.warning("The shards' metadata differ in %s. The first shard's values are kept.", some(sorted(clashes)))
    others = [key for key in summary if key not in (envelope.KEY, *_DERIVED)]
    if others:
        log.warning("The metadata %s in %s are not converted.", some(others), path)
