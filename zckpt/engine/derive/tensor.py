"""The tensors that a `derive` function works with. They have no elements, and record what is done to them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from zckpt.errors import UsageError
from zckpt.format.dtypes import numpy_dtype
from zckpt.format.limits import MAX_AXES
from zckpt.plan.boxes import Index
from zckpt.plan.views import View, concatenated

_ABLE = (
    "derive can only slice, split, transpose, concatenate and stack, since it reads no values. "
    "To compute anything else, use a load hook on the module."
)


class Derived:
    """A view of saved tensors. Its methods mean what torch's do, and numpy's and torch's functions what theirs do."""

    def __init__(self, view: View, dtype: str, origin: str) -> None:
        self.view = view
        self.dtype_name = dtype
        #: A saved tensor that it was made from, even if it has no elements of it.
        self.origin = origin

    @property
    def shape(self) -> Index:
        """The length of each axis."""
        return self.view.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.view.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """As that of a lazy array."""
        return numpy_dtype(self.dtype_name)

    @property
    def T(self) -> "Derived":
        """With the axes reversed."""
        return self.permute(*reversed(range(self.ndim)))

    def size(self, dim: int | None = None) -> Index | int:
        """The shape, or the length of one axis."""
        if dim is None:
            return self.shape
        return self.shape[_axis(dim, self.ndim)]

    def t(self) -> "Derived":
        """The transpose of a matrix."""
        if self.ndim > 2:
            raise UsageError(f"{self!r} has more than two axes, so t() is not defined. Use transpose or permute.")
        return self.T

    def permute(self, *dims: Any) -> "Derived":
        """With the axes in this order."""
        if len(dims) == 1 and isinstance(dims[0], Sequence):
            dims = tuple(dims[0])
        order = [_axis(dim, self.ndim) for dim in dims]
        if sorted(order) != list(range(self.ndim)):
            raise UsageError(f"{list(dims)} is not an order of the axes of {self!r}. Name each axis once.")
        return self._with(self.view.rearranged(order))

    def transpose(self, dim0: int, dim1: int) -> "Derived":
        """With two axes swapped."""
        order = list(range(self.ndim))
        first, second = _axis(dim0, self.ndim), _axis(dim1, self.ndim)
        order[first], order[second] = second, first
        return self.permute(order)

    def contiguous(self) -> "Derived":
        """Itself: the order in memory is the target's."""
        return self

    def unsqueeze(self, dim: int) -> "Derived":
        """With a new axis of length 1."""
        return self._along(_axis(dim, self.ndim + 1), None)

    def squeeze(self, dim: int | None = None) -> "Derived":
        """Without the axes of length 1, or without this axis if it is one of them."""
        named = range(self.ndim) if dim is None else [_axis(dim, self.ndim)]
        kept = [axis for axis, length in enumerate(self.shape) if length != 1 or axis not in named]
        return self._with(self.view.rearranged(kept))

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple["Derived", ...]:
        """Parts of this length, or of these lengths."""
        axis = _axis(dim, self.ndim)
        length = self.shape[axis]
        if isinstance(split_size, Sequence):
            sizes = list(map(operator.index, split_size))
            if sum(sizes) != length or min(sizes, default=0) < 0:
                raise UsageError(f"The lengths {sizes} do not add up to the {length} of {self!r}. Correct them.")
            return self._cut(axis, list(itertools.accumulate(sizes))[:-1])
        if split_size < 1:
            raise UsageError(f"Cannot split {self!r} into parts of length {split_size}. Pass 1 or more.")
        return self._cut(axis, range(split_size, length, split_size))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Derived", ...]:
        """At most so many parts, all of one length but for the last."""
        if chunks < 1:
            raise UsageError(f"Cannot split {self!r} into {chunks} parts. Pass 1 or more.")
        length = self.shape[_axis(dim, self.ndim)]
        return self.split(-(-length // chunks) or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple["Derived", ...]:
        """The slices along an axis, without that axis."""
        axis = _axis(dim, self.ndim)
        return tuple(self._along(axis, at) for at in range(self.shape[axis]))

    def __getitem__(self, index: Any) -> "Derived":
        """Whole numbers, ranges without a step, None and `...`."""
        view = self.view
        order: list[int | None] = []
        axes = iter(range(self.ndim))
        for term in self._terms(index):
            if term is None:
                order.append(None)
                continue
            axis = next(axes)
            picked = range(self.shape[axis])[term]
            if isinstance(picked, int):
                view = view.sliced(axis, picked, picked + 1)
            else:
                view = view.sliced(axis, picked.start, picked.start + len(picked))
                order.append(axis)
        return self._with(view.rearranged(order))

    def _terms(self, index: Any) -> list[Any]:
        """An index with a term for every axis."""
        terms = list(index) if isinstance(index, tuple) else [index]
        for term in terms:
            is_number = isinstance(term, int | np.integer) and not isinstance(term, bool)
            is_range = isinstance(term, slice) and term.step in (None, 1)
            if not (is_number or is_range or term is None or term is ...):
                raise UsageError(f"Cannot index {self!r} with {term!r:.80}. Use numbers, and ranges without a step.")
        spare = self.ndim - sum(term is not None and term is not ... for term in terms)
        if spare < 0 or terms.count(...) > 1:
            raise IndexError(f"{index!r} is too long an index for {self!r}")
        at = terms.index(...) if ... in terms else len(terms)
        return terms[:at] + [slice(None)] * spare + terms[at + 1 :]

    def _cut(self, axis: int, cuts: Iterable[int]) -> tuple["Derived", ...]:
        ranges = itertools.pairwise([0, *cuts, self.shape[axis]])
        return tuple(self._along(axis, slice(start, stop)) for start, stop in ranges)

    def _along(self, axis: int, term: int | slice | None) -> "Derived":
        return self[(slice(None),) * axis + (term,)]

    def _with(self, view: View) -> "Derived":
        if len(view.shape) > MAX_AXES:
            raise UsageError(f"{self!r} would get more axes than the limit of {MAX_AXES}. Use fewer.")
        return Derived(view, self.dtype_name, self.origin)

    def __len__(self) -> int:
        return self.shape[_axis(0, self.ndim)]

    def __repr__(self) -> str:
        return f"<{self.dtype_name}{list(self.shape)} from {self.origin!r}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A saved tensor has no {name!r} here: {_ABLE}")

    def _refuse_values(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(_ABLE)

    __array__ = __bool__ = __setitem__ = __neg__ = _refuse_values
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = __matmul__ = _refuse_values

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(_NUMPY_FUNCTIONS, function.__name__, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(_TORCH_FUNCTIONS, function.__name__, args, kwargs or {})


def _call(functions: dict[str, Callable[..., Any]], name: str, args: Any, kwargs: Any) -> Any:
    if name not in functions:
        raise UsageError(f"Cannot apply {name} to a saved tensor: {_ABLE}")
    return functions[name](*args, **kwargs)


def _axis(given: int, count: int) -> int:
    if not -count <= operator.index(given) < count:
        raise UsageError(f"There is no axis {given} among {count}. Check the shape of the saved tensor.")
    return operator.index(given) % count


def _concatenate(tensors: Iterable[Any], dim: int = 0, *, axis: int | None = None) -> Derived:
    listed = _all_derived(tensors)
    first = listed[0]
    along = _axis(dim if axis is None else axis, first.ndim)

    def section(tensor: Derived) -> tuple[Any, ...]:
        return tensor.dtype_name, tensor.ndim, tensor.shape[:along], tensor.shape[along + 1 :]

    for other in listed:
        if section(other) != section(first):
            raise UsageError(f"Cannot join {first!r} and {other!r} along axis {along}: their dtypes or shapes differ.")
    return first._with(concatenated([tensor.view for tensor in listed], along))


def _stack(tensors: Iterable[Any], dim: int = 0, *, axis: int | None = None) -> Derived:
    listed = _all_derived(tensors)
    along = _axis(dim if axis is None else axis, listed[0].ndim + 1)
    return _concatenate([tensor.unsqueeze(along) for tensor in listed], along)


def _all_derived(tensors: Iterable[Any]) -> list[Derived]:
    listed = list(tensors)
    if not all(isinstance(tensor, Derived) for tensor in listed):
        raise UsageError("derive can only join saved tensors. To load into a larger tensor, use pad=.")
    return listed


def _numpy_split(ary: Derived, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Derived]:
    along = _axis(axis, ary.ndim)
    if isinstance(indices_or_sections, Iterable):
        return list(ary._cut(along, indices_or_sections))
    if indices_or_sections < 1 or ary.shape[along] % indices_or_sections:
        raise UsageError(f"Axis {along} of {ary!r} does not split into {indices_or_sections} equal parts.")
    return list(ary.chunk(indices_or_sections, along))


def _numpy_transpose(a: Derived, axes: Sequence[int] | None = None) -> Derived:
    return a.T if axes is None else a.permute(axes)


_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "concatenate": _concatenate,
    "stack": _stack,
    "split": _numpy_split,
    "transpose": _numpy_transpose,
    "swapaxes": Derived.transpose,
}
_TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cat": _concatenate,
    "concat": _concatenate,
    "concatenate": _concatenate,
    "stack": _stack,
    "split": Derived.split,
    "chunk": Derived.chunk,
    "unbind": Derived.unbind,
    "transpose": Derived.transpose,
    "permute": Derived.permute,
    "t": Derived.t,
    "squeeze": Derived.squeeze,
    "unsqueeze": Derived.unsqueeze,
}
