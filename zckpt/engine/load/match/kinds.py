"""What a value of the state holds, which decides whether a saved value may simply take its place."""

import enum
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from zckpt.engine.reader.lazy import LazyArray
from zckpt.engine.state.adapter import SCALARS, Adapter, registered_contents
from zckpt.engine.state.holders import record_fields
from zckpt.engine.state.wrappers import PerRank, RngState
from zckpt.format.registry import Opaque, registration_of

#: Values that have no memory of their own for a tensor, so that nothing is lost if one is replaced by a tensor.
_PLACEHOLDERS = (numbers.Number, str, bytes, bytearray, set, frozenset, np.generic, enum.Enum, Opaque, LazyArray)


def loads_in_place(adapter: Adapter, value: Any) -> bool:
    """Whether the value is or holds a tensor, a stateful object or a per-rank value."""
    return any(adapter.is_tensor(leaf) or _is_stateful(adapter, leaf) for leaf in _leaves(adapter, value))


def is_irreplaceable(adapter: Adapter, value: Any) -> bool:
    """As `loads_in_place`, but a whole tensor does not count: a new one can take its place."""
    for leaf in _leaves(adapter, value):
        if adapter.is_distributed(leaf) if adapter.is_tensor(leaf) else _is_stateful(adapter, leaf):
            return True
    return False


def unknown_type_in(adapter: Adapter, value: Any) -> type | None:
    """The type of the first object in a value that zckpt knows nothing of. It may be another library's tensor."""
    for leaf in _leaves(adapter, value):
        is_placeholder = isinstance(leaf, _PLACEHOLDERS) or type(leaf) is object or leaf is Ellipsis
        if not (is_placeholder or adapter.is_tensor(leaf) or _is_stateful(adapter, leaf)):
            return type(leaf)
    return None


def _is_stateful(adapter: Adapter, value: Any) -> bool:
    return isinstance(value, PerRank | RngState) or adapter.holder(value) is not None


def _leaves(adapter: Adapter, value: Any) -> Iterator[Any]:
    """All but the scalars in a value, found by going through containers, records and objects of registered types."""
    if type(value) in SCALARS:
        return
    if adapter.is_tensor(value) or _is_stateful(adapter, value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(adapter, item)
    elif registration_of(value) is not None:
        yield from _leaves(adapter, registered_contents(value))
    else:
        yield value  # a record too, since saved tensors that are no record's cannot fill it
        yield from _leaves(adapter, record_fields(value))
