"""A numpy index as boxes to read, and the index that then picks the result from those boxes packed together."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from zckpt.plan.boxes import Box, Index

Interval = tuple[int, int]


@dataclass(frozen=True)
class Gather:
    """`intervals` are read along each axis and laid end to end; `index` is applied to that."""

    intervals: list[list[Interval]]
    index: tuple[Any, ...]

    @property
    def shape(self) -> Index:
        return tuple(sum(stop - start for start, stop in axis) for axis in self.intervals)

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Each box of the tensor, with its place in the packed array."""
        axes = []
        for intervals in self.intervals:
            places = itertools.pairwise(itertools.accumulate((stop - start for start, stop in intervals), initial=0))
            axes.append(list(zip(intervals, places, strict=True)))
        for sides in itertools.product(*axes):
            yield tuple(side[0] for side in sides), tuple(side[1] for side in sides)


def plan_gather(index: Any, shape: Index, block: int) -> Gather:
    """Gaps that cannot hold a whole block of `block` elements are read through. Raises IndexError as numpy does."""
    terms = _terms(index if isinstance(index, tuple) else (index,), shape)
    intervals: list[list[Interval]] = []
    packed: list[Any] = []
    for term in terms:
        if term is None or term is Ellipsis or isinstance(term, bool):
            packed.append(term)
            continue
        axis = len(intervals)
        size, bridge = shape[axis], max(1, block // max(1, math.prod(shape[axis + 1 :])))
        found, own = _slice(term, size, bridge) if isinstance(term, slice) else _picks(term, size, axis, bridge)
        intervals.append(found)
        packed.append(own)
    return Gather(intervals, tuple(packed))


def _terms(given: tuple[Any, ...], shape: Index) -> list[Any]:
    """One slice, integer or integer array for each axis, between terms that stand for no axis."""
    terms = [_term(term) for term in given]
    widths = [_width(term) for term in terms]
    if sum(term is Ellipsis for term in terms) > 1 or sum(widths) > len(shape):
        raise IndexError(f"too many indices, or more than one ellipsis, for a tensor with {len(shape)} axes")
    rest = [slice(None)] * (len(shape) - sum(widths))
    expanded: list[Any] = []
    axis = 0
    for term, width in zip(terms, widths, strict=True):
        if term is Ellipsis:
            expanded += [*rest, Ellipsis]  # an empty ellipsis still separates index arrays, and keeps a result an array
            axis, rest = axis + len(rest), []
        elif isinstance(term, np.ndarray) and term.dtype == bool:
            if term.shape != shape[axis : axis + width]:
                raise IndexError(f"a mask of shape {term.shape} does not fit axis {axis} of the shape {shape}")
            expanded += term.nonzero()
        else:
            expanded.append(term)
        axis += width
    return expanded + rest


def _term(term: Any) -> Any:
    if term is None or term is Ellipsis or isinstance(term, slice):
        return term
    array = np.asarray(term)
    if array.dtype == bool:
        return array if array.ndim else bool(array)
    if array.dtype.kind not in "iu" and (array.size or isinstance(term, np.ndarray)):
        raise IndexError(
            f"{term!r:.80} is no index: use integers, slices, ..., None, or arrays of integers or booleans"
        )
    return array.astype(np.int64) if array.ndim else operator.index(array)


def _width(term: Any) -> int:
    if term is None or term is Ellipsis or isinstance(term, bool):
        return 0
    return term.ndim if isinstance(term, np.ndarray) and term.dtype == bool else 1


def _slice(term: slice, size: int, bridge: int) -> tuple[list[Interval], slice]:
    picked = range(size)[term]
    if not picked:
        return [], slice(None)
    if abs(picked.step) > bridge:
        return [(at, at + 1) for at in sorted(picked)], slice(None, None, 1 if picked.step > 0 else -1)
    return [(min(picked[0], picked[-1]), max(picked[0], picked[-1]) + 1)], slice(None, None, picked.step)


def _picks(term: Any, size: int, axis: int, bridge: int) -> tuple[list[Interval], Any]:
    picks = np.asarray(term, np.int64)
    if (outside := picks[(picks < -size) | (picks >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
    if not picks.size:
        return [], picks
    picks = np.where(picks < 0, picks + size, picks)
    unique = np.unique(picks)
    breaks = np.flatnonzero(np.diff(unique) > bridge)
    starts, stops = unique[np.r_[0, breaks + 1]], unique[np.r_[breaks, -1]] + 1
    shifts = np.cumsum(stops - starts) - stops
    places = picks + shifts[np.searchsorted(starts, picks, side="right") - 1]
    return list(zip(starts.tolist(), stops.tolist(), strict=True)), places if picks.ndim else int(places)
