"""Types that are stored as a name and a plainer value: the built-in ones, and the user's own."""

import argparse
import collections
import datetime
import decimal
import pathlib
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from zckpt.errors import CheckpointError, UnsupportedValueError, UsageError
from zckpt.format.dtypes import ITEMSIZE, numpy_dtype
from zckpt.format.labels import parse_label

T = TypeVar("T")


@dataclass(frozen=True)
class Registration:
    """How the instances of one type are stored."""

    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


@dataclass(frozen=True)
class Opaque:
    """A saved object for which this process has no class. Saving it writes the same object again."""

    type: str
    value: Any

    def __hash__(self) -> int:
        """It may stand for a key or a set's member, whatever its value is made of."""
        try:
            return hash((self.type, self.value))
        except TypeError:
            return hash(self.type)

    def __str__(self) -> str:
        """A dataclass, an Enum's member or the like is shown as it was written, also in the names of tensors."""
        label = parse_label(self.type)
        return repr(self) if label is None else label.text(self.value)


BY_TYPE: dict[type, Registration] = {}
BY_NAME: dict[str, Registration] = {}


def register_type(cls: type[T], name: str, *, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Let instances of exactly `cls` be saved, under `name`.

    `encode` turns an instance into values that zckpt already stores, tensors included; `decode` turns them back.
    A checkpoint holds only the name, so the loading process must register it too.

    Raises:
        UsageError: `cls` is no class, or `name` is empty, reserved, or taken by another class.

    Example:
        zckpt.register_type(Config, "myproject.Config", encode=vars, decode=lambda fields: Config(**fields))
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise UsageError(f"Cannot register {cls!r:.80}. Pass a class, and functions as encode and decode.")
    if not isinstance(name, str) or not name or not name.isprintable() or is_built_in(name):
        raise UsageError(f"{name!r} cannot name a type. Use a name of your own, such as 'myproject.Config'.")
    for other, known in BY_TYPE.items():
        # The same qualified name is the same class, defined again by a notebook or a reload.
        if known.name == name and (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
            raise UsageError(f"The name {name!r} is already registered for {other.__qualname__}. Choose another.")
    add_type(cls, name, encode, decode)


def rebuild(name: str, value: Any, place: str) -> Any:
    """The object of a registered type. A failure may well lie in this process, so it is not reported as damage."""
    try:
        return BY_NAME[name].decode(value)
    except Exception as error:
        raise CheckpointError(f"Cannot rebuild the {name} in {place}: {error!r:.200}. Check its decode.") from error


def is_built_in(name: str) -> bool:
    """Whether a type's name is in one of the namespaces that zckpt keeps for itself."""
    return name.partition(".")[0] in ("python", "numpy", "torch")


def add_type(cls: type, name: str, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
    """Register a type without the checks of `register_type`, as the built-in ones are."""
    BY_TYPE[cls] = BY_NAME[name] = Registration(name, encode, decode)


def _dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.name not in ITEMSIZE or not dtype.isnative:
        raise UnsupportedValueError(f"the format has no dtype {dtype}")
    return dtype.name


def _dtype_named(name: str) -> np.dtype[Any]:
    if name not in ITEMSIZE:
        raise ValueError(f"{name!r} is not a dtype")
    return numpy_dtype(name)


def _namespace(fields: dict[str, Any]) -> argparse.Namespace:
    """Its constructor would refuse a field called `self`."""
    namespace = argparse.Namespace()
    vars(namespace).update(**fields)
    return namespace


def registration_of(value: object) -> Registration | None:
    """The registration of exactly this value's type, if it has one."""
    if isinstance(value, np.dtype):  # each dtype has a class of its own
        return BY_TYPE[np.dtype]
    return BY_TYPE.get(type(value))


def _only_from(cls: type[T], build: Callable[[T], Any]) -> Callable[[Any], Any]:
    """A decoder that calls `build` only with a `cls`.

    Constructors accept more than zckpt ever saves, and a forged value, such as a long range, could make them hang.
    """

    def decode(value: Any) -> Any:
        if type(value) is not cls:
            raise ValueError(f"an object's value is a {type(value).__name__}, and should be a {cls.__name__}")
        return build(value)

    return decode


add_type(np.dtype, "numpy.dtype", _dtype_name, _only_from(str, _dtype_named))
add_type(np.str_, "numpy.str", str, _only_from(str, np.str_))
add_type(type(pathlib.Path()), "python.Path", str, pathlib.Path)
add_type(pathlib.PurePosixPath, "python.PurePosixPath", str, pathlib.PurePosixPath)
add_type(argparse.Namespace, "python.Namespace", vars, _namespace)
add_type(types.SimpleNamespace, "python.SimpleNamespace", vars, lambda fields: types.SimpleNamespace(**fields))
add_type(range, "python.range", lambda r: [r.start, r.stop, r.step], _only_from(list, lambda parts: range(*parts)))
add_type(slice, "python.slice", lambda s: [s.start, s.stop, s.step], _only_from(list, lambda parts: slice(*parts)))
add_type(decimal.Decimal, "python.Decimal", str, _only_from(str, decimal.Decimal))
add_type(datetime.date, "python.date", datetime.date.isoformat, datetime.date.fromisoformat)
add_type(datetime.datetime, "python.datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat)
add_type(
    datetime.timedelta,
    "python.timedelta",
    lambda delta: [delta.days, delta.seconds, delta.microseconds],
    _only_from(list, lambda parts: datetime.timedelta(*parts)),
)
add_type(
    collections.deque,
    "python.deque",
    lambda queue: [list(queue), queue.maxlen],
    _only_from(list, lambda parts: collections.deque(list.copy(parts[0]), parts[1])),
)
