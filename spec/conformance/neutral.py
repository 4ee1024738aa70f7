"""Python values in the neutral form that the conformance protocol compares. Nothing here comes from zckpt."""

import argparse
import collections
import datetime
import decimal
import pathlib
import struct
import types

import numpy as np

_MAPPINGS = {
    dict: "dict",
    collections.OrderedDict: "ordered_dict",
    collections.Counter: "counter",
    collections.defaultdict: "default_dict",
}
_OBJECTS = {
    np.str_: ("numpy.str", str),
    type(pathlib.Path()): ("python.Path", str),
    pathlib.PurePosixPath: ("python.PurePosixPath", str),
    argparse.Namespace: ("python.Namespace", vars),
    types.SimpleNamespace: ("python.SimpleNamespace", vars),
    range: ("python.range", lambda value: [value.start, value.stop, value.step]),
    slice: ("python.slice", lambda value: [value.start, value.stop, value.step]),
    decimal.Decimal: ("python.Decimal", str),
    datetime.date: ("python.date", datetime.date.isoformat),
    datetime.datetime: ("python.datetime", datetime.datetime.isoformat),
    datetime.timedelta: ("python.timedelta", lambda value: [value.days, value.seconds, value.microseconds]),
    collections.deque: ("python.deque", lambda value: [list(value), value.maxlen]),
}
# By name, so that this module works without torch.
_TORCH_OBJECTS = {
    "torch.dtype": ("torch.dtype", lambda value: str(value).removeprefix("torch.")),
    "torch.device": ("torch.device", str),
    "torch.Size": ("torch.Size", list),
    "torch.torch_version.TorchVersion": ("torch.version", str),
}


def tensor_form(array):
    (dtype,) = array.dtype.names or [array.dtype.name]  # a packed type is a record, whose one field has its name
    return {"dtype": dtype, "shape": list(array.shape), "data": array.tobytes().hex()}


def owned_form(owned):
    """The elements that a boolean array marks, as [start, stop) ranges in C order."""
    return np.flatnonzero(np.diff(owned.ravel(), prepend=False, append=False)).reshape(-1, 2).tolist()


def value_form(value, other, keys=()):
    """`other(value, keys)` gives the form of what is not a plain value, such as a tensor."""
    cls = type(value)
    if value is None or cls is bool:
        return value
    if cls is str:
        has_surrogate = any(0xD800 <= ord(char) <= 0xDFFF for char in value)
        return ["code_points", [*map(ord, value)]] if has_surrogate else value
    if cls is int:
        return ["int", str(value)]
    if cls is float:
        return ["float", struct.pack(">d", value).hex()]
    if cls is complex:
        return ["complex", [struct.pack(">d", part).hex() for part in (value.real, value.imag)]]
    if cls in (bytes, bytearray):
        return [cls.__name__, value.hex()]
    if cls in (list, tuple, set, frozenset):
        return [cls.__name__, [value_form(item, other, (*keys, at)) for at, item in enumerate(value)]]
    if cls in _MAPPINGS:
        pairs = [[value_form(key, other), value_form(item, other, (*keys, key))] for key, item in value.items()]
        form = [_MAPPINGS[cls], pairs]
        if cls is collections.defaultdict:
            form.append(getattr(value.default_factory, "__name__", None))
        if cls is collections.OrderedDict:
            form.append(value_form(getattr(value, "_metadata", None), other))
        return form
    if isinstance(value, np.dtype):
        return ["object", "numpy.dtype", value.name]
    if known := _OBJECTS.get(cls) or _TORCH_OBJECTS.get(f"{cls.__module__}.{cls.__name__}"):
        return ["object", known[0], value_form(known[1](value), other, keys)]
    if isinstance(value, np.generic):
        return ["scalar", value.dtype.name, np.asarray(value).tobytes().hex()]
    return other(value, keys)
