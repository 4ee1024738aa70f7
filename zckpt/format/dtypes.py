"""The element types, by their Zarr names."""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# The bytes of an element, for the types of the Zarr specification and for those of its extensions.
CORE = {
    "bool": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "uint8": 1,
    "uint16": 2,
    "uint32": 4,
    "uint64": 8,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
EXTENDED = {
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
}
#: The types whose element is one number.
UNPACKED = CORE | EXTENDED
#: Two 4-bit floats in a byte, which counts as one element, as in torch. Its name is also that of a required feature.
FLOAT4_PAIRS = "float4_e2m1fn_x2"
ITEMSIZE = UNPACKED | {FLOAT4_PAIRS: 1}

# A record, so that an array keeps its type through a save, and numpy does not take its bytes for numbers.
_FLOAT4_PAIRS_DTYPE = np.dtype([(FLOAT4_PAIRS, "u1")])
_FLOAT4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)

_CARRIERS: dict[int, np.dtype[Any]] = {
    size: np.dtype(code) for size, code in {1: "u1", 2: "<u2", 4: "<u4", 8: "<u8", 16: "<c16"}.items()
}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The numpy dtype of this name. Those that numpy lacks come from ml_dtypes, which is imported only for them."""
    if name in CORE:
        return np.dtype(name)
    if name == FLOAT4_PAIRS:
        return _FLOAT4_PAIRS_DTYPE
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def dtype_name(dtype: np.dtype[Any]) -> str:
    """The format's name for a numpy dtype. For one that the format lacks, numpy's."""
    if dtype.names and dtype == _FLOAT4_PAIRS_DTYPE:
        return FLOAT4_PAIRS
    return dtype.name


def unpacked(values: Array) -> Array:
    """The numbers in an array: for float4 pairs, as float32 with one more axis of size 2. Any other is itself."""
    if dtype_name(values.dtype) != FLOAT4_PAIRS:
        return values
    pairs = values.view(np.uint8)
    return _FLOAT4_VALUES[np.stack([pairs & 0xF, pairs >> 4], axis=-1)]


def features_of(names: Iterable[str]) -> tuple[str, ...]:
    """The `required_features` of a checkpoint with tensors of these types."""
    return (FLOAT4_PAIRS,) if FLOAT4_PAIRS in names else ()


def carrier(name: str) -> np.dtype[Any]:
    """A dtype of the same width that numpy copies bit for bit, whatever the bits mean."""
    return _CARRIERS[ITEMSIZE[name]]


def is_float(name: str) -> bool:
    """Whether an element is one real floating-point number, of any width."""
    return "float" in name and name != FLOAT4_PAIRS


def fill_value(name: str) -> bool | int | str | list[str]:
    """NaN wherever there is one, because stock readers fill a missing chunk without a word."""
    if name.startswith("complex"):
        return ["NaN", "NaN"]
    if is_float(name):
        return "NaN"
    return False if name == "bool" else 0
