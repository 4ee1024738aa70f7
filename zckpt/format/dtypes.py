"""The element types, by their Zarr names."""

import functools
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
ITEMSIZE = CORE | EXTENDED

_CARRIERS: dict[int, np.dtype[Any]] = {
    size: np.dtype(code) for size, code in {1: "u1", 2: "<u2", 4: "<u4", 8: "<u8", 16: "<c16"}.items()
}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The numpy dtype of this name. Those that numpy lacks come from ml_dtypes, which is imported only for them."""
    if name in CORE:
        return np.dtype(name)
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def carrier(name: str) -> np.dtype[Any]:
    """A dtype of the same width that numpy copies bit for bit, whatever the bits mean."""
    return _CARRIERS[ITEMSIZE[name]]


def is_float(name: str) -> bool:
    """Whether this is a real floating-point type, of any width."""
    return "float" in name


def fill_value(name: str) -> bool | int | str | list[str]:
    """NaN wherever there is one, because stock readers fill a missing chunk without a word."""
    if name.startswith("complex"):
        return ["NaN", "NaN"]
    if is_float(name):
        return "NaN"
    return False if name == "bool" else 0
