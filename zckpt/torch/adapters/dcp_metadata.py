"""A zckpt checkpoint described in DCP's terms."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, TensorProperties

from zckpt.engine.chunks.source import Source
from zckpt.engine.reader.checkpoint import Checkpoint
from zckpt.format.values import Decoder
from zckpt.torch.tensors.describe import DTYPES


class _MetaDecoder(Decoder):
    """Decodes a saved tree with meta tensors, which DCP can flatten."""

    def __init__(self, source: Source) -> None:
        self._tensors = source.manifest.tensors
        #: The saved name of each tensor that was made.
        self.names: dict[torch.Tensor, str] = {}

    def tensor(self, name: str) -> torch.Tensor:
        info = self._tensors[name]
        tensor = torch.empty(info.shape, dtype=DTYPES[info.dtype], device="meta")
        self.names[tensor] = name
        return tensor

    def per_rank(self, name: str, world_size: int) -> None:
        return None


def describe(source: Source) -> dcp.Metadata:
    """The saved entries under DCP's dotted names, with each rank's region as a chunk."""
    decoder = _MetaDecoder(source)
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(decoder.decode(source.manifest.state))

    checkpoint = Checkpoint(source)
    entries: dict[str, STORAGE_TYPES] = {}
    for dotted_name, value in planner.state_dict.items():
        if not isinstance(value, torch.Tensor):
            entries[dotted_name] = dcp.BytesStorageMetadata()
            continue
        regions = checkpoint.regions(decoder.names[value])
        chunks = [dcp.ChunkStorageMetadata(torch.Size(one.offset), torch.Size(one.shape)) for one in regions]
        # As in DCP's own metadata, the properties say nothing of the order in memory.
        entries[dotted_name] = dcp.TensorStorageMetadata(TensorProperties(dtype=value.dtype), value.shape, chunks)
    return dcp.Metadata(entries, planner.mappings)
