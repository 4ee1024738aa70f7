"""Which tensor of a model comes from where: from the file, from a tensor that it is tied to, or from initialization."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zckpt.engine.load.match.findings import NOTHING_LOADED, some
from zckpt.errors import StateMismatchError, UnsupportedValueError
from zckpt.integrations.transformers import saving_layout
from zckpt.integrations.transformers.loading import internals
from zckpt.integrations.transformers.loading.recipes import Recipe
from zckpt.integrations.transformers.loading.skeleton import Skeleton
from zckpt.integrations.transformers.loading.source import Pretrained
from zckpt.torch.tensors.describe import DTYPES

KEEP_ROWS = "To keep the rows of a resized vocabulary, load those tensors again with zckpt.load(..., pad=True)."


@dataclass(frozen=True)
class Plan:
    """One rank's load. All names are the model's, without wrappers."""

    recipes: dict[str, Recipe]
    #: Entries that the file has no values for, or only values of another shape.
    missing: list[str]
    mismatched: list[str]
    #: Buffers that are never saved, such as RoPE's frequencies.
    unsaved: list[str]
    #: What the file has, and the model has not.
    unused: set[str]
    rules: list[Any]
    #: Warnings that the model, as it was built, is not what `from_pretrained` would give.
    doubts: list[str]


def make_plan(skeleton: Skeleton, entries: Mapping[str, Any], source: Pretrained, *, ignore_sizes: bool) -> Plan:
    """`entries` are those of the model's `state_dict`."""
    in_extra_state = [key for key in source.tensors if key.partition("/")[0] in entries]
    ties = internals.declared_ties(skeleton.model)
    # The last stage of a pipeline has the head, whose values the file has under the name of the first one's embedding.
    elsewhere = {*ties, *ties.values()} - entries.keys()
    names = {*entries, *in_extra_state, *elsewhere}
    converted = internals.convert(skeleton.model, source.tensors, names, with_rules=not source.is_state)
    tensors = {name: tensor for name, tensor in skeleton.originals.items() if name in entries}
    recipes = dict(converted.recipes)
    _share_among_ties(recipes, tensors, ties)
    recipes = {name: recipe for name, recipe in recipes.items() if name not in elsewhere}
    used = set(recipes.values())
    unused = converted.unused | {name for name, recipe in converted.recipes.items() if recipe not in used}
    missing = [name for name in tensors if name not in recipes]
    if len(missing) > len(tensors) / 2:
        raise StateMismatchError(
            f"{source.path} does not hold the weights of this {type(skeleton.model).__name__}{NOTHING_LOADED}. It "
            f"lacks {some(missing)}, and has {some(sorted(unused)) or 'no others'}. Build the model from the "
            "configuration that came with the weights, and add adapters only after the load."
        )
    mismatched = [name for name in tensors if name in recipes and recipes[name].shape != tensors[name].shape]
    if mismatched and not ignore_sizes:
        raise _other_shapes(mismatched, tensors, recipes, source.path)
    recipes = {name: recipe for name, recipe in recipes.items() if name not in mismatched}
    _require_real_numbers(tensors, recipes, source.path)
    saved_ids = set(map(id, tensors.values()))
    unsaved = [name for name, tensor in skeleton.originals.items() if id(tensor) not in saved_ids]
    doubts = list(_narrow_dtypes(skeleton, tensors))
    return Plan(recipes, missing, mismatched, unsaved, unused, converted.rules, doubts)


def _share_among_ties(recipes: dict[str, Recipe], tensors: Mapping[str, torch.Tensor], ties: Mapping[str, str]) -> None:
    """A file has any one name of a tied tensor. It serves the others, also where sharding has untied them."""
    actual: defaultdict[int, list[str]] = defaultdict(list)
    declared: defaultdict[str, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        actual[id(tensor)].append(name)
    for name in dict.fromkeys([*tensors, *ties.values(), *ties]):
        declared[ties.get(name, name)].append(name)
    for names in (*actual.values(), *declared.values(), *actual.values()):  # one kind of tie may lead to the other
        found = next((recipes[name] for name in names if name in recipes), None)
        if found is not None:
            recipes.update({name: found for name in names if name not in recipes})


def _narrow_dtypes(skeleton: Skeleton, tensors: Mapping[str, torch.Tensor]) -> Iterator[str]:
    """`from_config` gives all weights one dtype, also those that overflow or are too coarse in it."""
    for dtype in ("float16", "bfloat16"):
        stays_float32 = saving_layout.stays_float32(skeleton.model, dtype)
        narrow = [name for name, tensor in tensors.items() if tensor.dtype == DTYPES[dtype] and stays_float32(name)]
        if narrow:
            yield (
                f"The model has {some(narrow)} in {dtype}, which from_pretrained would keep in float32. Call float() "
                "on their modules before you shard the model, or build it in float32."
            )


def _other_shapes(
    names: list[str], tensors: Mapping[str, torch.Tensor], recipes: Mapping[str, Recipe], path: str
) -> StateMismatchError:
    lines = [
        f"  {name}: {list(tensors[name].shape)} in the model, {list(recipes[name].shape)} in the checkpoint"
        for name in names
    ]
    head = f"The model does not match the checkpoint at {path}{NOTHING_LOADED}:"
    remedy = (
        "Build it from the checkpoint's configuration, or pass ignore_mismatched_sizes=True to initialize these "
        f"entirely. {KEEP_ROWS}"
    )
    return StateMismatchError("\n".join([head, *lines, remedy]))


def _require_real_numbers(tensors: Mapping[str, torch.Tensor], recipes: Mapping[str, Recipe], path: str) -> None:
    """Integers and 8-bit floats mean nothing without their scales, so they are not cast to a parameter's dtype."""

    def is_wide_float(dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and dtype.itemsize > 1

    quantized = [
        name
        for name, tensor in tensors.items()
        if name in recipes and isinstance(tensor, nn.Parameter)
        if is_wide_float(tensor.dtype) and not is_wide_float(recipes[name].like.dtype)
    ]
    if quantized:
        raise UnsupportedValueError(
            f"{path} seems to be quantized: it has {some(quantized)} as {recipes[quantized[0]].like.dtype}. "
            "Use from_pretrained, or weights that are not quantized."
        )
