"""What the value of an `object` node looks like, for the types that `spec/values.md` reserves.

Nothing here depends on which libraries are imported, so a checkpoint gets the same verdict in every process.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from zckpt.format import labels
from zckpt.format.dtypes import FLOAT4_PAIRS, ITEMSIZE
from zckpt.format.registry import BY_NAME, Opaque, is_built_in
from zckpt.format.values import Decoder, Node

#: Whether a decoded value is right for a type.
Form: TypeAlias = Callable[[Any], bool]


def _is_string(value: Any) -> bool:
    return type(value) is str


def _matches(pattern: str) -> Form:
    return lambda value: _is_string(value) and re.fullmatch(pattern, value, re.ASCII) is not None


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict)


def _is_integers(value: Any) -> bool:
    return type(value) is list and all(type(item) is int for item in value)


def _is_three_integers(value: Any) -> bool:
    return _is_integers(value) and len(value) == 3


def _is_deque(value: Any) -> bool:
    if type(value) is not list or len(value) != 2:
        return False
    items, longest = value
    return type(items) is list and (longest is None or type(longest) is int)


def _is_enum_member(value: Any) -> bool:
    if type(value) is tuple and len(value) == 2:
        return _is_string(value[0]) and type(value[1]) in (int, float, str)
    return _is_string(value)


FORMS: dict[str, Form] = {
    "python.Path": _is_string,
    "python.PurePosixPath": _is_string,
    "python.Namespace": _is_mapping,
    "python.SimpleNamespace": _is_mapping,
    "python.range": _is_three_integers,
    "python.slice": lambda value: type(value) is list and len(value) == 3,
    "python.Decimal": _is_string,
    "python.date": _matches(r"\d{4}-\d\d-\d\d"),
    "python.datetime": _is_string,
    "python.timedelta": _is_three_integers,
    "python.deque": _is_deque,
    "numpy.dtype": lambda value: _is_string(value) and value in ITEMSIZE and value != FLOAT4_PAIRS,
    "numpy.str": _is_string,
    "torch.dtype": _matches(r"\w+"),
    "torch.device": _matches(r"\w+(:\d+)?"),
    "torch.Size": _is_integers,
    "torch.version": _is_string,
}
_FORMS_OF_LABELS: dict[str, Form] = {
    **dict.fromkeys(labels.RECORDS, _is_mapping),
    labels.OMEGACONF: lambda value: isinstance(value, dict | list | tuple),
    labels.ENUM: _is_enum_member,
    labels.SECRET: lambda value: value is None,
}


def form_of(type_name: str) -> Form | None:
    """None for a type that the specification does not define."""
    label = labels.parse_label(type_name)
    if label is not None:
        return _FORMS_OF_LABELS[label.kind]
    return FORMS.get(type_name)


class DecoderWithoutData(Decoder):
    """Decodes a node whose references have been checked already. Tensors and per-rank values become markers."""

    def tensor(self, name: str) -> Opaque:
        return Opaque("tensor", name)

    def per_rank(self, name: str, world_size: int) -> Opaque:
        return Opaque("per_rank", name)


class _Builder(DecoderWithoutData):
    def object(self, name: str, value: Any) -> Any:
        if name.startswith("torch.") and name in FORMS:
            if not FORMS[name](value):
                raise ValueError(f"{value!r:.80} is not the value of a {name}")
        elif is_built_in(name) and name in BY_NAME:
            try:
                return BY_NAME[name].decode(value)
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise ValueError(f"{value!r:.80} is not the value of a {name} ({error})") from error
        return Opaque(name, value)


def require_buildable(node: Node) -> None:
    """Raise ValueError if an object of a built-in type in this node could not be loaded. No user's type is built."""
    _Builder().decode(node)
