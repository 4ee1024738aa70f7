"""How far apart the elements of two arrays are, without the errors of subtracting in their own dtypes."""

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from zckpt.engine.tools.scan import STEP
from zckpt.format.dtypes import Array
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


def combine(first: Distance | None, second: Distance | None) -> Distance | None:
    if first is None or second is None:
        return first or second
    is_first = first.index < second.index if first.largest == second.largest else first.largest > second.largest
    return replace(first if is_first else second, count=first.count + second.count)


@np.errstate(all="ignore")
def distance(a: Array, b: Array, box: Box) -> Distance | None:
    """Between two flat arrays that hold `box`; None if they agree. One dtype is compared by bits, two by value."""
    found = None
    for start in range(0, a.size, STEP):
        left, right = a[start : start + STEP], b[start : start + STEP]
        if a.dtype == b.dtype:
            if not (places := np.flatnonzero(_bits_differ(left, right))).size:
                continue
            gaps = _gaps(left[places], right[places])[0]
        else:
            gaps, differs = _gaps(left, right)
            if not (places := np.flatnonzero(differs)).size:
                continue
            gaps = gaps[places]
        place, largest = _farthest(left, right, places, gaps)
        index = tuple(at + low for at, (low, _) in zip(index_at(start + place, shape_of(box)), box, strict=True))
        found = combine(found, Distance(places.size, largest, index, _number(left, place), _number(right, place)))
    return found


def _bits_differ(a: Array, b: Array) -> Array:
    word = np.dtype(f"u{min(a.itemsize, 8)}")
    differs: Array = a.view(word) != b.view(word)
    return differs if a.itemsize <= 8 else differs[0::2] | differs[1::2]


def _is_integer(values: Array) -> bool:
    return values.dtype.kind in "biu"


def _number(values: Array, place: int) -> Number:
    return (int if _is_integer(values) else complex if values.dtype.kind == "c" else float)(values[place])


def _gaps(a: Array, b: Array) -> tuple[Array, Array]:
    """Each pair's absolute difference as float64, and whether the two are different values."""
    if "c" in (a.dtype.kind, b.dtype.kind):
        parts = [(one.real, one.imag) if one.dtype.kind == "c" else (one, np.zeros(one.size)) for one in (a, b)]
        real, imaginary = map(_gaps, *parts)
        return np.hypot(real[0], imaginary[0]), real[1] | imaginary[1]
    (high_a, low_a), (high_b, low_b) = _split(a), _split(b)
    gaps = np.abs((high_a - high_b) + (low_a - low_b))
    if (odd := np.isnan(gaps)).any():
        alike = (high_a == high_b) | (np.isnan(high_a) & np.isnan(high_b))
        gaps[odd] = np.where(alike[odd], 0, np.inf)
    differs = gaps != 0
    if not (_is_integer(a) or _is_integer(b)):
        differs |= (high_a == 0) & (np.signbit(high_a) != np.signbit(high_b))
    return gaps, differs


def _split(values: Array) -> tuple[Array, Array | float]:
    """Two float64 terms that add up to each value exactly. One is too short for a 64-bit integer."""
    if not (_is_integer(values) and values.itemsize == 8):
        return values.astype(np.float64), 0.0
    low = np.fmod(values, 1 << 32)
    return (values - low).astype(np.float64), low.astype(np.float64)


def _farthest(a: Array, b: Array, places: Array, gaps: Array) -> tuple[int, int | float]:
    at = int(gaps.argmax())
    if not (_is_integer(a) and _is_integer(b)):
        return int(places[at]), float(gaps[at])
    # Rounding may have made large gaps equal; Python's integers tell them apart.
    tied = places[gaps == gaps[at]] if gaps[at] >= 2**53 else places[at : at + 1]
    exact = [abs(left - right) for left, right in zip(a[tied].tolist(), b[tied].tolist(), strict=True)]
    return int(tied[exact.index(max(exact))]), max(exact)
