"""What zckpt knows of torchao's classes: how their inner tensors follow the outer one. Its private names are all here.

Any other subclass is saved and loaded too. It only does not reshard.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zckpt.errors import UnsupportedValueError
from zckpt.torch import internals


class Runs(NamedTuple):
    """Each element of the inner tensor stands for this many consecutive ones of the outer, in C order."""

    length: int


class Blocks(NamedTuple):
    """Each element of the inner tensor stands for a box of the outer. The ratio of their shapes gives its size."""

    #: Whether the class has no other choice than a box for each row.
    is_per_row: bool = False


class Common(NamedTuple):
    """The inner tensor is the same in all shards, as a table of codes is."""


Rule = Runs | Blocks | Common


class Scheme(NamedTuple):
    """The meaning of one tensor's inner tensors."""

    rules: dict[str, Rule]
    #: What must be equal for another tensor to take them. Unlike the class's own context, it is free of local sizes.
    context: Any
    #: A small Common tensor that does differ between shards if each was quantized by itself.
    varying: str | None = None


def _state_8bit(state: Any) -> Scheme:
    # Here and below, the state's dtype is left out: it means nothing, and changes when a DTensor wraps the state.
    rules: dict[str, Rule] = {"codes": Runs(1), "scale": Runs(state.block_size), "qmap": Common()}
    return Scheme(rules, {"signed": state.signed, "block_size": state.block_size})


def _state_4bit(state: Any) -> Scheme:
    scheme = _state_8bit(state)
    return Scheme(scheme.rules | {"codes": Runs(2)}, scheme.context)


def _state_float8(state: Any) -> Scheme:
    return Scheme({"codes": Runs(1), "scale": Runs(state.block_size)}, {"block_size": state.block_size})


def _nf4(weight: Any) -> Scheme:
    rules: dict[str, Rule] = {
        "quantized_data": Runs(2),
        "quantized_scalers": Runs(weight.block_size),
        "quantization_factor": Runs(weight.block_size * weight.scaler_block_size),
        "scaler_mean": Common(),
        "nf4": Common(),
    }
    context = {"block_size": weight.block_size, "scaler_block_size": weight.scaler_block_size, "dtype": weight.dtype}
    return Scheme(rules, context, varying="scaler_mean")


def _inference_weight(weight: Any) -> Scheme:
    context = dict(weight.__tensor_flatten__()[1])
    for choice_of_kernel in ("kernel_preference", "mm_config"):
        context.pop(choice_of_kernel, None)
    return Scheme({"qdata": Blocks(), "scale": Blocks(), "zero_point": Blocks()}, context)


def _int8_training_weight(weight: Any) -> Scheme:
    return Scheme({"int_data": Blocks(is_per_row=True), "scale": Blocks(is_per_row=True)}, {})


_SCHEMES: dict[str, Callable[[Any], Scheme]] = {
    "OptimState8bit": _state_8bit,
    "OptimState4bit": _state_4bit,
    "OptimStateFp8": _state_float8,
    "NF4Tensor": _nf4,
    "Int8Tensor": _inference_weight,
    "Float8Tensor": _inference_weight,
    "Int8QuantizedTrainingLinearWeight": _int8_training_weight,
}


def _torchao_name(value: Any) -> str | None:
    """Classes go by their names alone, since torchao moves them between its modules."""
    cls = type(value)
    return cls.__name__ if cls.__module__.startswith("torchao.") else None


def _changed(value: Any, error: AttributeError) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"This torchao's {type(value).__name__} is not as zckpt knows it ({error}). Use torchao 0.18, or upgrade zckpt."
    )


def scheme_of(tensor: torch.Tensor) -> Scheme | None:
    """None for a class that zckpt does not know."""
    describe = _SCHEMES.get(_torchao_name(tensor) or "")
    try:
        return describe(tensor) if describe else None
    except AttributeError as error:
        raise _changed(tensor, error) from error


def context_on(device: torch.device, tensor: torch.Tensor, context: Any) -> Any:
    """A tensor's context, for one like it on another device. NF4 takes its device from there, not from its data."""
    if _torchao_name(tensor) != "NF4Tensor":
        return context
    return context | {"tensor_meta": dataclasses.replace(context["tensor_meta"], device=device)}


def _is_float8_training_weight(value: Any) -> bool:
    return _torchao_name(value) == "WeightWithDynamicFloat8CastTensor"


def unwrapped(tensor: Any) -> Any:
    """The ordinary weight that float8 training wraps, and casts only when FSDP gathers it. Any other is itself."""
    if not _is_float8_training_weight(tensor):
        return tensor
    try:
        return tensor._tensor
    except AttributeError as error:
        raise _changed(tensor, error) from error


def forget_derived(tensor: Any) -> None:
    """Drop the scale that float8 training has worked out from a weight's earlier values. It then takes a new one."""
    if _is_float8_training_weight(tensor):
        tensor._precomputed_scale = None


def is_low_bit_optimizer(optimizer: Any) -> bool:
    """Whether this is one of the Adams that quantize the moments of large parameters, block by block."""
    return isinstance(optimizer, internals.loaded("torchao.optim.adam", "_AdamBase"))


def would_quantize(optimizer: Any, shape: tuple[int, ...]) -> bool:
    """Whether a low-bit optimizer quantizes the moments of a shard of this shape."""
    try:
        return type(optimizer._new_buffer(torch.empty(shape, device="meta"), True)) is not torch.Tensor
    except AttributeError as error:
        raise _changed(optimizer, error) from error


def quantized_moment(optimizer: Any, key: Any, shard: torch.Tensor) -> torch.Tensor | None:
    """The moment that a low-bit optimizer keeps under `key` for a parameter's shard. None unless it is whole blocks."""
    try:
        if not shard.numel() or shard.numel() % optimizer.block_size:
            return None
        moment: torch.Tensor = optimizer._subclass_zeros(shard, key == "exp_avg", optimizer.block_size)
    except AttributeError as error:
        raise _changed(optimizer, error) from error
    except NotImplementedError:  # its Adam without quantization has the same base class
        return None
    return moment
