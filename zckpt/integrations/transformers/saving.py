"""`save_pretrained`: a model's weights and configuration, written by all ranks as a Hugging Face folder."""

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from zckpt.convert.formats.hf_export.protocol import Export, export
from zckpt.convert.request import dtype_name, parse_size
from zckpt.convert.state.casting import WatchedCast, warn_of_overflow
from zckpt.convert.state.contents import Stored
from zckpt.engine.ranks.team import Team
from zckpt.engine.save import background
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.buffers import Piece
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import UnsupportedValueError, UsageError
from zckpt.format.dtypes import ITEMSIZE, is_float
from zckpt.integrations.transformers import saving_layout
from zckpt.plan.boxes import shape_of
from zckpt.storage import Path
from zckpt.torch.runtime import TorchRuntime
from zckpt.torch.state.modules.tree import ModuleTree
from zckpt.torch.tensors.describe import DTYPE_NAMES, DTYPES


def save_pretrained(
    model: nn.Module,
    folder: Path,
    *,
    dtype: Any = None,
    max_shard_size: int | str = "50GB",
    group: Any = None,
    timeout: float | None = None,
) -> None:
    """Write a transformers model as a folder that `from_pretrained` opens. Every rank of `group` must call this.

    The ranks write into the final safetensors files, and nothing is gathered. The weights and the configuration appear
    together and durably, or not at all. They replace any that the folder has; its other files stay.

    Args:
        model: A `PreTrainedModel`. It may be compiled, inside DDP, or sharded by FSDP or tensor parallelism.
        folder: A path on a file system that all ranks share.
        dtype: Cast floating-point tensors to this type, except those that `from_pretrained` would keep in float32.
        max_shard_size: The most tensor bytes in one file, as a number or as text such as "5GB".
        group: As for `zckpt.save`.
        timeout: As for `zckpt.save`.

    Raises:
        UnsupportedValueError: The model is quantized, has PEFT adapters, or has tensors without memory.
        ReplicaMismatchError: Ranks hold different values of a parameter that is not sharded.
        CheckpointExistsError: `folder` is a file, or a zckpt checkpoint.
        CheckpointError: An argument is wrong, storage failed or is not shared, or a rank was lost.

    Example:
        >>> save_pretrained(model, "export", dtype="bfloat16")
    """
    runtime = TorchRuntime()
    background.wait_until_idle()  # one may be writing inside the folder
    team = Team(runtime.communicator(group, timeout))
    overflowed: set[str] = set()

    def describe() -> Export:
        inner = _unwrapped(model)
        entries = _entries(model, runtime.adapter(team.size))
        left_out = saving_layout.names_to_leave_out(inner, entries)
        tensors = {name: tensor for name, tensor in entries.items() if name not in left_out}
        new_dtype = None
        if dtype is not None:
            new_dtype = dtype_name(dtype)
            tensors = _cast(inner, tensors, new_dtype, overflowed)
        return Export(
            folder=folder,
            tensors=saving_layout.as_in_files(inner, tensors),
            max_shard_size=parse_size(max_shard_size),
            summary={"total_parameters": _count_parameters(model, entries)},
            write_companions=functools.partial(write_configs, inner, new_dtype),
        )

    export(team, describe)
    if dtype is not None:
        warn_of_overflow(dtype_name(dtype), overflowed)


def _unwrapped(model: nn.Module) -> PreTrainedModel:
    """The model inside DDP, torch.compile and the like. Refuses one whose files would not be its tensors."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"model is a {type(model).__name__}. Pass a PreTrainedModel, and then the folder.")
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    if any(cls.__module__.startswith("peft.") for cls in classes):
        raise UnsupportedValueError(
            "The model has PEFT adapters. Write them with the model's own save_pretrained, or merge them first with "
            "merge_and_unload and export the result."
        )
    inner = ModuleTree(model).by_clean[""].module
    if not isinstance(inner, PreTrainedModel):
        raise UsageError(
            f"model is a {type(inner).__name__}, and not a PreTrainedModel. Pass the transformers model in it, or use "
            "zckpt.save and then zckpt.convert."
        )
    if getattr(inner, "hf_quantizer", None) is not None:
        raise UnsupportedValueError(
            "The model is quantized, and only its quantizer knows how to store it. Use the model's own save_pretrained."
        )
    return inner


def _entries(model: nn.Module, adapter: Adapter) -> dict[str, Tensor]:
    """This rank's pieces of the entries of `state_dict`, by their names without wrappers."""
    holder = adapter.holder(model)
    assert holder is not None
    entries = holder.contents()
    for name, value in entries.items():
        if not isinstance(value, Tensor):
            raise UnsupportedValueError(
                f"{name!r} is not a plain tensor, so safetensors cannot hold it. Use the model's own save_pretrained."
            )
    return dict(entries)


def _count_parameters(model: nn.Module, entries: Mapping[str, Tensor]) -> int:
    """Under FSDP1, the model's `num_parameters` counts only this rank's share."""
    members = ModuleTree(model).members
    buffers = {one.clean + name for one in members for name, _ in one.module.named_buffers(recurse=False)}
    shapes = {tensor.identity or name: tensor.shape for name, tensor in entries.items() if name not in buffers}
    return sum(map(math.prod, shapes.values()))


def _cast(model: PreTrainedModel, tensors: dict[str, Tensor], dtype: str, overflowed: set[str]) -> dict[str, Tensor]:
    if ITEMSIZE[dtype] == 1:
        raise UsageError(f"dtype is {dtype!r}, in which from_pretrained cannot build a model. Pass a wider one.")
    stays_float32 = saving_layout.stays_float32(model, dtype)
    cast = dict(tensors)
    for name, tensor in tensors.items():
        old = str(tensor.dtype)
        if old == dtype or not is_float(old) or stays_float32(name):
            continue
        pieces = []
        for box, buffer in tensor.pieces:
            original = Stored(old, shape_of(box), buffer, tensor.library)
            pieces.append(Piece(box, WatchedCast(name, original, dtype, overflowed)))
        cast[name] = dataclasses.replace(tensor, dtype=dtype, pieces=pieces)
    return cast


def write_configs(model: PreTrainedModel, new_dtype: str | None, folder: str) -> None:
    """The files that the model's own `save_pretrained` writes beside the weights. Its configuration stays as it is."""
    config: Any = copy.deepcopy(model.config)
    config.dtype = DTYPE_NAMES[model.dtype]
    if new_dtype is not None:
        _set_dtype(config, new_dtype)
    # FSDP2 gives the model a subclass of its own making, from which the model's source cannot be found.
    cls = next(one for one in type(model).__mro__ if issubclass(one, PreTrainedModel) and not _is_fsdp_class(one))
    config.architectures = [cls.__name__]
    if model.is_remote_code():
        custom_object_save(cls.__new__(cls), folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _is_fsdp_class(cls: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in cls.__mro__)


def _set_dtype(config: Any, dtype: str) -> None:
    config.dtype = DTYPES[dtype]
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, PreTrainedConfig):
            _set_dtype(part, dtype)
