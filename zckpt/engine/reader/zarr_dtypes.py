"""bfloat16 and the float8 types, as data types of zarr-python."""

import math
import numbers
import re
import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import zarr.dtype
import zarr.errors
from zarr.core.dtype.common import HasEndianness, HasItemSize
from zarr.dtype import ZDType, data_type_registry

from zckpt.format.dtypes import ITEMSIZE, carrier, numpy_dtype

# How a class tells zarr that a data type is not its own. Newer versions of zarr warn of the old place.
_NotThisType: type[ValueError] = (
    getattr(zarr.errors, "DataTypeValidationError", None) or zarr.dtype.DataTypeValidationError
)
_NAMED_VALUES = ("NaN", "Infinity", "-Infinity")


@dataclass(frozen=True, kw_only=True)
class _SmallFloat(ZDType[Any, Any], HasItemSize):
    """A float type of ml_dtypes. A subclass gives only its name; the methods are those of zarr's `ZDType`."""

    def __init_subclass__(cls, name: str) -> None:
        cls._zarr_v3_name = name
        cls.dtype_cls = type(numpy_dtype(name))

    @property
    def item_size(self) -> int:
        """The bytes of one element."""
        return ITEMSIZE[self._zarr_v3_name]

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        """This type, if a numpy dtype is it. zarr offers each dtype to every registered class."""
        if not (cls._check_native_dtype(dtype) and dtype.isnative):
            raise _NotThisType(f"{dtype} is not {cls._zarr_v3_name}")
        return cls()

    def to_native_dtype(self) -> Any:
        """The numpy dtype."""
        return numpy_dtype(self._zarr_v3_name)

    @classmethod
    def _from_json_v2(cls, data: object) -> Self:
        raise _NotThisType(f"Zarr format 2 has no {cls._zarr_v3_name}")

    @classmethod
    def _from_json_v3(cls, data: object) -> Self:
        if data not in (cls._zarr_v3_name, {"name": cls._zarr_v3_name}):
            raise _NotThisType(f"{data!r} is not {cls._zarr_v3_name}")
        return cls()

    def to_json(self, zarr_format: int) -> Any:
        """The `data_type` of a `zarr.json`."""
        if zarr_format != 3:
            raise ValueError(f"Zarr format {zarr_format} has no {self._zarr_v3_name}. Use format 3.")
        return self._zarr_v3_name

    def _check_scalar(self, data: object) -> bool:
        if isinstance(data, str):
            return data in _NAMED_VALUES
        return isinstance(data, numbers.Real | self.dtype_cls.type)

    def cast_scalar(self, data: Any) -> Any:
        """A real number, or the name of one such as "NaN", as a scalar of this type."""
        if not self._check_scalar(data):
            raise TypeError(f"{data!r} is not a value of {self._zarr_v3_name}")
        scalar = numpy_dtype(self._zarr_v3_name).type
        if isinstance(data, scalar):
            return data  # with its bits, should it be a NaN
        return scalar(float(data))

    def default_scalar(self) -> Any:
        """The value whose bits are all 0. That is zero, except in float8_e8m0fnu, which has none."""
        return self._from_bits(0)

    def from_json_scalar(self, data: object, *, zarr_format: int) -> Any:
        """Parse a `fill_value`: a number, the name of one, or its bits in hexadecimal."""
        if isinstance(data, str) and re.fullmatch(f"0x[0-9a-fA-F]{{{2 * self.item_size}}}", data):
            return self._from_bits(int(data, 16))
        return self.cast_scalar(data)

    def to_json_scalar(self, data: object, *, zarr_format: int) -> Any:
        """A scalar as a `fill_value`."""
        value = float(self.cast_scalar(data))
        if math.isnan(value):
            return "NaN"
        if math.isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
        return value

    def _from_bits(self, bits: int) -> Any:
        return np.array(bits, carrier(self._zarr_v3_name)).view(numpy_dtype(self._zarr_v3_name))[()]


@dataclass(frozen=True, kw_only=True)
class BFloat16(_SmallFloat, HasEndianness, name="bfloat16"):
    """8 bits of exponent and 7 of mantissa."""

    def to_native_dtype(self) -> Any:
        """The numpy dtype, which exists only in this machine's byte order."""
        if self.endianness != sys.byteorder:
            raise ValueError(f"{self.endianness}-endian bfloat16 is not supported here. Read it with tensorstore.")
        return super().to_native_dtype()


class Float8E4M3FN(_SmallFloat, name="float8_e4m3fn"):
    """4 bits of exponent and 3 of mantissa, without infinities."""


class Float8E4M3FNUZ(_SmallFloat, name="float8_e4m3fnuz"):
    """4 bits of exponent and 3 of mantissa, without infinities or a negative zero."""


class Float8E5M2(_SmallFloat, name="float8_e5m2"):
    """5 bits of exponent and 2 of mantissa."""


class Float8E5M2FNUZ(_SmallFloat, name="float8_e5m2fnuz"):
    """5 bits of exponent and 2 of mantissa, without infinities or a negative zero."""


class Float8E8M0FNU(_SmallFloat, name="float8_e8m0fnu"):
    """8 bits of exponent alone: powers of two without a sign, and NaN."""


_CLASSES_BY_NAME = {cls._zarr_v3_name: cls for cls in _SmallFloat.__subclasses__()}


class _DataTypes:
    """The targets of the `zarr.data_type` entry points, each of which must give one class.

    zarr lets a plug-in replace what it has. So for a name that is taken, this gives the class that took it.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in _CLASSES_BY_NAME:
            raise AttributeError(name)
        return data_type_registry.contents.get(name, _CLASSES_BY_NAME[name])


DATA_TYPES = _DataTypes()


def register() -> None:
    """Make these types known to zarr, except those whose names it knows already."""
    for name in _CLASSES_BY_NAME:
        data_type_registry.register(name, getattr(DATA_TYPES, name))
