"""Values that are saved without registration: dataclasses, named tuples, Enums and the configs of some libraries.

Each is stored as an `object` whose type is a label, such as "python.dataclass:train.Config". A label is only ever
compared with the classes that a load's own state supplies. No library is imported here: while one is not loaded,
nothing can be an instance of its classes.
"""

import enum
from typing import Any

from zckpt.format.classes import enums, omega, secrets
from zckpt.format.classes.records import record_kind
from zckpt.format.labels import ENUM, NAMED_TUPLE, OMEGACONF, SECRET, parse_label, type_name
from zckpt.format.registry import Opaque


def kind_of(cls: type) -> str | None:
    """The kind in the label that a class's instances get; None if they cannot be saved without registration."""
    if issubclass(cls, enum.Enum):
        return ENUM
    if secrets.is_secret(cls):
        return SECRET
    if omega.is_config(cls):
        return OMEGACONF
    record = record_kind(cls)
    return None if record is None else record.name


def labelled(value: Any) -> Opaque | None:
    """What is saved for such a value: its label, and its contents. None for any other value."""
    cls = type(value)
    kind = kind_of(cls)
    if kind is None:
        return None
    if kind == SECRET:
        return Opaque(type_name(SECRET, secrets.named_class(cls)), None)
    if kind == ENUM:
        return Opaque(type_name(ENUM, cls), enums.contents(value))
    if kind == OMEGACONF:
        return Opaque(type_name(OMEGACONF, cls), omega.contents(value))
    return Opaque(type_name(kind, cls), fields_of(value))


def fields_of(value: Any) -> dict[str, Any] | None:
    """The saved fields of a record, such as a dataclass, by name. None for any other value."""
    record = record_kind(type(value))
    return None if record is None else record.fields(value)


def as_plain_data(name: str, value: Any) -> Any:
    """What comes closest to a saved object without its class, given its type name and its decoded value."""
    label = parse_label(name)
    if label is not None and label.kind == NAMED_TUPLE and isinstance(value, dict):
        return tuple(value.values())
    if label is not None and label.kind == ENUM and isinstance(value, tuple) and value:
        return value[-1]
    return value
