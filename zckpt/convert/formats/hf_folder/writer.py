"""Write a Hugging Face folder: one safetensors file, or shards and their index."""

import json
from collections.abc import Mapping
from typing import TypeVar

from zckpt.convert.files.outputs import durable_file, new_folder
from zckpt.convert.formats.hf_folder import companions
from zckpt.convert.formats.hf_folder.names import INDEX, KIND, SINGLE
from zckpt.convert.formats.safetensors_file import writer as safetensors_writer
from zckpt.convert.request import Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import log, some
from zckpt.convert.state.inventory import Inventory

T = TypeVar("T", bound=safetensors_writer.Described)


def write(inventory: Inventory, request: Request) -> None:
    """Write the weights into a folder, whose other files stay."""
    metadata = safetensors_writer.header_metadata(inventory)
    metadata.setdefault("format", "pt")
    if nested := sorted({keys[0] for keys in inventory.keys.values() if len(keys) > 1}):
        log.warning(
            "The tensors' names begin with %s and a slash, which from_pretrained will not recognise. "
            "Pass the model's key as subtree (--subtree).",
            some(nested),
        )
    small_files = companions.read(request)
    companions.warn_of_adapter(request.destination.url)
    stored = inventory.tensors
    if request.drop_ties:
        # In a `state_dict`, the first name is that of the embedding, to which transformers ties the others.
        stored = {name: tensor for tensor, name in inventory.first_names().items()}
    shards = split(stored, request.max_shard_size)
    summary = {}
    if len(shards) > 1 and envelope.KEY in metadata:
        # The envelope is about all shards, so it goes into the index.
        summary[envelope.KEY] = metadata.pop(envelope.KEY)
    with new_folder(request.destination.url, KIND, request.overwrite) as folder:
        for name, data in small_files.items():
            with durable_file(f"{folder}/{name}") as file:
                file.write(data)
        write_index(folder, shards, summary)
        for name, tensors in shards.items():
            with durable_file(f"{folder}/{name}") as file:
                safetensors_writer.write_tensors(file, tensors, metadata)


def split(tensors: Mapping[str, T], limit: int) -> dict[str, dict[str, T]]:
    """The tensors of each file, by its name. They stay in order, and one over the limit gets a shard of its own."""
    shards: list[dict[str, T]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_index(folder: str, shards: Mapping[str, Mapping[str, T]], summary: Mapping[str, object]) -> None:
    """List the tensors of each shard, if there are several. `summary` is what to say beside their total size."""
    if len(shards) == 1:
        return
    total_size = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())
    weight_map = {name: shard for shard, tensors in shards.items() for name in tensors}
    index = {"metadata": {"total_size": total_size, **summary}, "weight_map": weight_map}
    with durable_file(f"{folder}/{INDEX}") as file:
        file.write(json.dumps(index, indent=2).encode() + b"\n")
