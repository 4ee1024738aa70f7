"""A numpy index as the elements to gather from a tensor, and the index that then picks the result from those.

For `tensor[10:2:-2, [7, 3, 7]]`, rows 4, 6, 8 and 10 and columns 3 and 7 are gathered into an array of 4 by 2, and
numpy applies `[::-1, [1, 0, 1]]` to that. So numpy's own rules decide the result's shape.

The positions along each axis fall into *segments*, broken wherever reading across a gap would touch a block in vain.
Each combination of one segment per axis is a *patch*, which is read as its bounding box.

Nothing here is listed ahead of need: a shape is only a manifest's claim until its chunks have been found.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, Index

T = TypeVar("T")

# Positions along one axis, ascending.
Picks: TypeAlias = range | Array
# One term of an index, after `_term`: an array holds integers or booleans, and has at least one axis.
_Term: TypeAlias = EllipsisType | bool | slice | int | Array | None


class _Segment(NamedTuple):
    """Positions along one axis that are read together."""

    axis: int
    picks: Picks
    #: Where the first of them goes in the gathered array.
    place: int


# Lists the segments of one axis, anew for each call. Axes with index arrays go together, so each item is a list.
_Factor: TypeAlias = Callable[[], Iterable[Sequence[_Segment]]]


class Patch(NamedTuple):
    """Every combination of `picks`. They lie so close that their bounding box touches no block in vain."""

    picks: tuple[Picks, ...]
    #: The box of the gathered array that they fill.
    place: Box

    @property
    def box(self) -> Box:
        """The box of the tensor from the first picks to the last."""
        return tuple([(int(axis[0]), int(axis[-1]) + 1) for axis in self.picks])


@dataclass(frozen=True)
class Gather:
    """The patches fill an array of `shape`, which holds no element that the result lacks; `index` is applied to it."""

    shape: Index
    index: tuple[Any, ...]
    _factors: Sequence[_Factor]

    def patches(self) -> Iterator[Patch]:
        """The patches, one at a time."""
        if not all(self.shape):
            return
        for combination in _product(self._factors):
            segments = sorted(itertools.chain(*combination), key=lambda segment: segment.axis)
            picks = tuple(segment.picks for segment in segments)
            place = tuple((segment.place, segment.place + len(segment.picks)) for segment in segments)
            yield Patch(picks, place)


def chunks_in(box: Box, chunks: Index) -> Iterator[Index]:
    """The chunks that a box touches, in C order, one at a time."""
    if all(start < stop for start, stop in box):
        pairs = zip(box, chunks, strict=True)
        yield from _product([partial(range, start // edge, -(-stop // edge)) for (start, stop), edge in pairs])


def _product(factors: Sequence[Callable[[], Iterable[T]]]) -> Iterator[tuple[T, ...]]:
    """Unlike `itertools.product`, this holds no factor in memory."""
    if not factors:
        yield ()
        return
    for head in _product(factors[:-1]):
        for last in factors[-1]():
            yield (*head, last)


def plan_gather(index: Any, shape: Index, chunks: Index, block: int) -> Gather:
    """How to read `tensor[index]`. `block` is the number of elements in a block. Raises IndexError as numpy does."""
    # Neighbours that lie no further apart than this, in one chunk, have no whole block between them.
    widest_steps = [max(1, block // math.prod(chunks[axis + 1 :])) for axis in range(len(shape))]
    gathered_shape: list[int] = []
    final_index: list[_Term] = []
    factors: list[_Factor] = []
    arrays: dict[int, Array] = {}
    last_array_term = 0
    for term in _terms(index if isinstance(index, tuple) else (index,), shape):
        axis = len(gathered_shape)
        if isinstance(term, EllipsisType | bool | None):
            final_index.append(term)
        elif isinstance(term, np.ndarray):
            arrays[axis] = term
            last_array_term = len(final_index)
            gathered_shape.append(1)
            final_index.append(0)
        else:
            picks, final_term = _basic(term, axis, shape[axis])
            factors.append(partial(_strided_segments, axis, picks, chunks[axis], widest_steps[axis]))
            gathered_shape.append(len(picks))
            final_index.append(final_term)
    if arrays:
        # Index arrays name points together. The distinct points are laid along the last of their axes.
        axis = max(arrays)
        points, final_index[last_array_term] = _points(arrays, shape)
        gathered_shape[axis] = len(points[axis])
        factors.insert(0, partial(_point_segments, points, chunks[axis], widest_steps[axis]))
    return Gather(tuple(gathered_shape), tuple(final_index), factors)


def _terms(given: tuple[object, ...], shape: Index) -> list[_Term]:
    """An index with one slice, integer or integer array for each axis, between terms that stand for no axis."""
    terms = [_term(term) for term in given]
    widths = [_axes_taken(term) for term in terms]
    if sum(term is Ellipsis for term in terms) > 1 or sum(widths) > len(shape):
        raise IndexError(f"too many indices, or more than one ellipsis, for a tensor with {len(shape)} axes")
    unnamed_axes: list[_Term] = [slice(None)] * (len(shape) - sum(widths))
    expanded: list[_Term] = []
    axis = 0
    for term, width in zip(terms, widths, strict=True):
        if term is Ellipsis:
            # It stays, since an empty ellipsis still separates index arrays, and keeps a result an array.
            expanded += [*unnamed_axes, Ellipsis]
            axis += len(unnamed_axes)
            unnamed_axes = []
        elif isinstance(term, np.ndarray) and term.dtype == bool:
            if term.shape != shape[axis : axis + width]:
                raise IndexError(f"a mask of shape {term.shape} does not fit axis {axis} of the shape {shape}")
            expanded += term.nonzero()
        else:
            expanded.append(term)
        axis += width
    return expanded + unnamed_axes


def _term(term: Any) -> _Term:
    """Whatever numpy takes for a term, such as a list or a numpy integer, in its plain form."""
    if isinstance(term, EllipsisType | slice | None):
        return term
    array = np.asarray(term)
    if array.dtype == bool:
        return array if array.ndim else bool(array)
    if array.ndim:
        is_empty_list = not array.size and not isinstance(term, np.ndarray)  # which numpy makes an array of floats
        if array.dtype.kind in "iu" or is_empty_list:
            return array.astype(np.int64)
    else:
        with contextlib.suppress(TypeError):
            return operator.index(term if array.dtype == object else array)
    raise IndexError(f"{term!r:.80} is no index: use integers, slices, ..., None, or arrays of integers or booleans")


def _axes_taken(term: _Term) -> int:
    if isinstance(term, EllipsisType | bool | None):
        return 0
    if isinstance(term, np.ndarray) and term.dtype == bool:
        return term.ndim
    return 1


def _out_of_bounds(at: int, axis: int, size: int) -> IndexError:
    return IndexError(f"index {at} is out of bounds for axis {axis} with size {size}")


def _basic(term: slice | int, axis: int, size: int) -> tuple[range, slice | int]:
    """The positions that a slice or an integer picks, ascending, and the term for the gathered array."""
    if isinstance(term, slice):
        picks = range(size)[term]
        if len(picks) == 1:
            return range(picks[0], picks[0] + 1), slice(None)
        if picks.step < 0:
            return picks[::-1], slice(None, None, -1)
        return picks, slice(None)
    if not -size <= term < size:
        raise _out_of_bounds(term, axis, size)
    return range(term % size, term % size + 1), 0


def _strided_segments(axis: int, picks: range, edge: int, widest_step: int) -> Iterator[list[_Segment]]:
    """Consecutive picks are one segment, close ones are one for each chunk, and distant ones are each their own."""
    place = 0
    while place < len(picks):
        if picks.step == 1:
            count = len(picks)
        elif picks.step > widest_step:
            count = 1
        else:
            left_in_chunk = edge - picks[place] % edge
            count = -(-left_in_chunk // picks.step)
        yield [_Segment(axis, picks[place : place + count], place)]
        place += count


def _points(arrays: dict[int, Array], shape: Index) -> tuple[dict[int, Array], Array]:
    """The coordinates of the distinct points, in C order, and which of them each place of the result takes."""
    try:
        together = dict(zip(arrays, np.broadcast_arrays(*arrays.values()), strict=True))
    except ValueError:
        raise IndexError(f"index arrays of shapes {[one.shape for one in arrays.values()]} do not broadcast") from None
    flat = np.zeros(together[max(arrays)].shape, np.int64)
    for axis, at in together.items():
        size = shape[axis]
        outside = at[(at < -size) | (at >= size)]
        if outside.size:
            raise _out_of_bounds(outside[0], axis, size)
        flat = flat * size + np.where(at < 0, at + size, at)
    distinct, inverse = np.unique(flat, return_inverse=True)
    coordinates = np.unravel_index(distinct, [max(1, shape[axis]) for axis in arrays])
    return dict(zip(arrays, coordinates, strict=True)), inverse.reshape(flat.shape)


def _point_segments(points: dict[int, Array], edge: int, widest_step: int) -> Iterator[list[_Segment]]:
    """Points go together if they differ only along their last axis, and there by the rule of `_strided_segments`."""
    *leading, axis = points
    along = points[axis]
    steps = np.diff(along)
    changes_chunk = np.diff(along // edge) > 0
    breaks = (steps > widest_step) | ((steps > 1) & changes_chunk)
    for other in leading:
        breaks |= np.diff(points[other]) != 0
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(along)]):
        fixed = [_Segment(other, points[other][start : start + 1], 0) for other in leading]
        yield [*fixed, _Segment(axis, along[start:stop], start)]
