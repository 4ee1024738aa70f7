"""A numpy index as the elements to gather from a tensor, and the index that then picks the result from those.

Nothing here is listed ahead of need: a shape is only a manifest's claim until its chunks have been found.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box, Index

T = TypeVar("T")

# Positions along one axis, ascending.
Picks: TypeAlias = range | Array


class _Side(NamedTuple):
    axis: int
    picks: Picks
    #: Where the first of them goes in the gathered array.
    place: int


_Factor: TypeAlias = Callable[[], Iterable[Sequence[_Side]]]


class Patch(NamedTuple):
    """Every combination of `picks`. They lie so close that their bounding box touches no block in vain."""

    picks: tuple[Picks, ...]
    #: The box of the gathered array that they fill.
    place: Box

    @property
    def box(self) -> Box:
        return tuple([(int(axis[0]), int(axis[-1]) + 1) for axis in self.picks])


@dataclass(frozen=True)
class Gather:
    """The patches fill an array of `shape`, which holds no element that the result lacks; `index` is applied to it."""

    shape: Index
    index: tuple[Any, ...]
    _factors: Sequence[_Factor]

    def patches(self) -> Iterator[Patch]:
        for groups in _product(self._factors) if all(self.shape) else ():
            sides = sorted(itertools.chain(*groups), key=operator.itemgetter(0))
            yield Patch(
                tuple(side.picks for side in sides), tuple((side.place, side.place + len(side.picks)) for side in sides)
            )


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
    """`block` is the number of elements in a block. Raises IndexError as numpy does."""
    # Neighbours that lie no further apart than this, in one chunk, have no whole block between them.
    bridges = [max(1, block // math.prod(chunks[axis + 1 :])) for axis in range(len(shape))]
    sizes: list[int] = []
    inner: list[Any] = []
    factors: list[_Factor] = []
    arrays: dict[int, Array] = {}
    last_array = 0
    for term in _terms(index if isinstance(index, tuple) else (index,), shape):
        axis = len(sizes)
        if term is None or term is Ellipsis or isinstance(term, bool):
            inner.append(term)
        elif isinstance(term, np.ndarray):
            arrays[axis], last_array = term, len(inner)
            sizes.append(1)
            inner.append(0)
        else:
            picks, own = _basic(term, axis, shape[axis])
            factors.append(partial(_strided, axis, picks, chunks[axis], bridges[axis]))
            sizes.append(len(picks))
            inner.append(own)
    if arrays:
        # Index arrays name points together. The distinct points are laid along the last of their axes.
        axis = max(arrays)
        points, inner[last_array] = _points(arrays, shape)
        sizes[axis] = len(points[axis])
        factors.insert(0, partial(_scattered, points, chunks[axis], bridges[axis]))
    return Gather(tuple(sizes), tuple(inner), factors)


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
    if not array.ndim:
        with contextlib.suppress(TypeError):
            return operator.index(term if array.dtype == object else array)
    elif array.dtype.kind in "iu" or not (array.size or isinstance(term, np.ndarray)):
        return array.astype(np.int64)
    raise IndexError(f"{term!r:.80} is no index: use integers, slices, ..., None, or arrays of integers or booleans")


def _width(term: Any) -> int:
    if term is None or term is Ellipsis or isinstance(term, bool):
        return 0
    return term.ndim if isinstance(term, np.ndarray) and term.dtype == bool else 1


def _out_of_bounds(at: int, axis: int, size: int) -> IndexError:
    return IndexError(f"index {at} is out of bounds for axis {axis} with size {size}")


def _basic(term: slice | int, axis: int, size: int) -> tuple[range, slice | int]:
    if isinstance(term, slice):
        picks = range(size)[term]
        if len(picks) == 1:
            return range(picks[0], picks[0] + 1), slice(None)
        return (picks, slice(None)) if picks.step > 0 else (picks[::-1], slice(None, None, -1))
    if not -size <= term < size:
        raise _out_of_bounds(term, axis, size)
    return range(term % size, term % size + 1), 0


def _strided(axis: int, picks: range, edge: int, bridge: int) -> Iterator[list[_Side]]:
    place = 0
    while rest := picks[place:]:
        if picks.step > 1:
            rest = rest[: 1 if picks.step > bridge else -(-(edge - rest[0] % edge) // picks.step)]
        yield [_Side(axis, rest, place)]
        place += len(rest)


def _points(arrays: dict[int, Array], shape: Index) -> tuple[dict[int, Array], Array]:
    """The coordinates of the distinct points, in C order, and which of them each place of the result takes."""
    try:
        together = dict(zip(arrays, np.broadcast_arrays(*arrays.values()), strict=True))
    except ValueError:
        raise IndexError(f"index arrays of shapes {[one.shape for one in arrays.values()]} do not broadcast") from None
    flat = np.zeros(together[max(arrays)].shape, np.int64)
    for axis, at in together.items():
        size = shape[axis]
        if (outside := at[(at < -size) | (at >= size)]).size:
            raise _out_of_bounds(outside[0], axis, size)
        flat = flat * size + np.where(at < 0, at + size, at)
    distinct, inverse = np.unique(flat, return_inverse=True)
    coordinates = np.unravel_index(distinct, [max(1, shape[axis]) for axis in arrays])
    return dict(zip(arrays, coordinates, strict=True)), inverse.reshape(flat.shape)


def _scattered(points: dict[int, Array], edge: int, bridge: int) -> Iterator[list[_Side]]:
    *leading, axis = points
    along = points[axis]
    gaps = np.diff(along)
    breaks = (gaps > bridge) | ((gaps > 1) & (np.diff(along // edge) > 0))
    for other in leading:
        breaks |= np.diff(points[other]) != 0
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(along)]):
        fixed = [_Side(other, points[other][start : start + 1], 0) for other in leading]
        yield [*fixed, _Side(axis, along[start:stop], start)]
