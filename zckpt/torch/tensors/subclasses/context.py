"""The settings that give a wrapper's inner tensors their meaning, as plain values.

They are only ever compared, so they need not be enough to rebuild anything.
"""

import dataclasses
import enum
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from zckpt.errors import UnsupportedValueError
from zckpt.torch.tensors.subclasses import torchao
from zckpt.torch.tensors.subclasses.inner import is_wrapper, members

_MAX_DEPTH = 16
_SCALARS = (bool, int, float, complex, str, bytes)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)


def context_of(wrapper: Any) -> dict[str, Any]:
    """Raises UnsupportedValueError for a setting that cannot be recorded."""
    scheme = torchao.scheme_of(wrapper)
    if scheme is None:
        settings = {"dtype": wrapper.dtype, "flatten": wrapper.__tensor_flatten__()[1]}
    else:
        settings = dict(scheme.context)
    for name, member in members(wrapper).items():
        if is_wrapper(member):
            settings[f"inner {name}"] = {type(member).__name__: context_of(member)}
    try:
        return _plain_mapping(settings, 0)
    except TypeError as error:
        raise UnsupportedValueError(
            f"the context that {type(wrapper).__name__}.__tensor_flatten__ returns {error}, which zckpt can neither "
            "record nor compare. Keep to plain values, Enums and dataclasses there, or use zckpt.register_type."
        ) from None


def _plain(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise TypeError("contains itself")
    if value is None or type(value) in _SCALARS:
        return value
    if isinstance(value, torch.device):  # a checkpoint may move to another
        return None
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | np.dtype):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, _NAMED):
        return value.__qualname__
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return _plain_mapping(value, depth)
    return {type(value).__name__: _plain_mapping(_fields(value), depth)}


def _plain_mapping(mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    """Without what is None, so that a later version of a class may add optional settings."""
    plain = {str(key): _plain(item, depth + 1) for key, item in mapping.items()}
    return {key: plain[key] for key in sorted(plain) if plain[key] is not None}


def _fields(value: Any) -> dict[str, Any]:
    """The attributes of an object, if they are sure to be all that it has."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    classes = type(value).__mro__[:-1]
    has_hidden_state = any("__new__" in vars(cls) or vars(cls).get("__slots__") for cls in classes)  # as C types have
    if has_hidden_state or not hasattr(value, "__dict__"):
        raise TypeError(f"holds a {type(value).__name__}")
    return dict(vars(value))
