"""How far apart the elements of two arrays are, without the errors of subtracting in their own dtypes."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from zckpt.engine.tools.scan import STEP
from zckpt.format.dtypes import Array, unpacked
from zckpt.plan.boxes import Box, Index, index_at, shape_of

Number: TypeAlias = int | float | complex


@dataclass(frozen=True)
class Distance:
    """The elements that differ, and the first pair among those that are farthest apart."""

    count: int
    #: Infinite where a NaN or an infinity faces anything else. Zero for 0.0 and -0.0, and for two kinds of NaN.
    largest: int | float
    index: Index
    a: Number
    b: Number
    #: The root of the sum of all squared differences.
    norm: float


def combine(first: Distance | None, second: Distance | None) -> Distance | None:
    """The distance over two parts of the same arrays, from that of each part. Their order does not matter."""
    if first is None or second is None:
        return first or second
    farther = min(first, second, key=lambda one: (-one.largest, one.index))
    return replace(farther, count=first.count + second.count, norm=math.hypot(first.norm, second.norm))


@np.errstate(all="ignore")
def distance(a: Array, b: Array, box: Box) -> Distance | None:
    """Between two flat arrays that hold `box`; None if they agree. One dtype is compared by bits, two by value.

    Of float4 pairs each number counts, and the index has one more axis, for the first or second of a pair.
    """
    if a.dtype.names and b.dtype.names:
        return distance(unpacked(a).reshape(-1), unpacked(b).reshape(-1), (*box, (0, 2)))
    found = None
    for start in range(0, a.size, STEP):
        step_a = a[start : start + STEP]
        step_b = b[start : start + STEP]
        places, gaps = _differing(step_a, step_b)
        if not places.size:
            continue
        place, largest = _farthest(step_a, step_b, places, gaps)
        in_box = index_at(start + place, shape_of(box))
        index = tuple(origin + at for (origin, _), at in zip(box, in_box, strict=True))
        at_a, at_b = _number(step_a, place), _number(step_b, place)
        found = combine(found, Distance(places.size, largest, index, at_a, at_b, _norm(gaps, float(largest))))
    return found


def _norm(gaps: Array, largest: float) -> float:
    """Measured in units of the largest gap, so that the squares neither overflow nor vanish."""
    if largest in (0, math.inf):
        return largest
    return largest * math.sqrt(np.square(gaps / largest).sum())


def _differing(a: Array, b: Array) -> tuple[Array, Array]:
    """The positions at which the arrays differ, and the absolute difference at each."""
    if a.dtype == b.dtype:
        places = np.flatnonzero(_bits_differ(a, b))
        gaps, _ = _gaps(a[places], b[places])
        return places, gaps
    gaps, differs = _gaps(a, b)
    places = np.flatnonzero(differs)
    return places, gaps[places]


def _bits_differ(a: Array, b: Array) -> Array:
    word = np.dtype(f"u{min(a.itemsize, 8)}")
    differs: Array = a.view(word) != b.view(word)
    if a.itemsize > 8:  # a complex128 is two words
        differs = differs[0::2] | differs[1::2]
    return differs


def _is_integer(values: Array) -> bool:
    return values.dtype.kind in "biu"


def _number(values: Array, place: int) -> Number:
    if _is_integer(values):
        return int(values[place])
    if values.dtype.kind == "c":
        return complex(values[place])
    return float(values[place])


def _gaps(a: Array, b: Array) -> tuple[Array, Array]:
    """Each pair's absolute difference as float64, and whether the two are different values."""
    if "c" not in (a.dtype.kind, b.dtype.kind):
        return _real_gaps(a, b)
    real_a, imaginary_a = _complex_parts(a)
    real_b, imaginary_b = _complex_parts(b)
    real_gaps, real_differs = _real_gaps(real_a, real_b)
    imaginary_gaps, imaginary_differs = _real_gaps(imaginary_a, imaginary_b)
    return np.hypot(real_gaps, imaginary_gaps), real_differs | imaginary_differs


def _complex_parts(values: Array) -> tuple[Array, Array]:
    if values.dtype.kind == "c":
        return values.real, values.imag
    return values, np.zeros(values.size)


def _real_gaps(a: Array, b: Array) -> tuple[Array, Array]:
    high_a, low_a = _split(a)
    high_b, low_b = _split(b)
    gaps = np.abs((high_a - high_b) + (low_a - low_b))
    undefined = np.isnan(gaps)  # where a NaN takes part, or an infinity faces itself
    if undefined.any():
        alike = (high_a == high_b) | (np.isnan(high_a) & np.isnan(high_b))
        gaps[undefined] = np.where(alike[undefined], 0, np.inf)
    differs = gaps != 0
    if not (_is_integer(a) or _is_integer(b)):
        differs |= (high_a == 0) & (np.signbit(high_a) != np.signbit(high_b))  # 0.0 against -0.0
    return gaps, differs


def _split(values: Array) -> tuple[Array, Array | float]:
    """Two float64 terms that add up to each value exactly. A single float64 cannot hold a 64-bit integer."""
    if not (_is_integer(values) and values.itemsize == 8):
        return values.astype(np.float64), 0.0
    low = np.fmod(values, 1 << 32)
    return (values - low).astype(np.float64), low.astype(np.float64)


def _farthest(a: Array, b: Array, places: Array, gaps: Array) -> tuple[int, int | float]:
    """The first of `places` with the largest gap, and that gap: exact, if both arrays hold integers."""
    at = int(gaps.argmax())
    if not (_is_integer(a) and _is_integer(b)):
        return int(places[at]), float(gaps[at])
    # Rounding may have made large gaps equal; Python's integers tell them apart.
    tied = places[gaps == gaps[at]] if gaps[at] >= 2**53 else places[at : at + 1]
    exact = [abs(left - right) for left, right in zip(a[tied].tolist(), b[tied].tolist(), strict=True)]
    return int(tied[exact.index(max(exact))]), max(exact)
