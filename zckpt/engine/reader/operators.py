"""Python's operators for an object that stands for a numpy array.

Each operator reads the array and leaves the rest to numpy. numpy's own `NDArrayOperatorsMixin` is not used, because it
needs `__array_ufunc__`, and dask takes an object with that method for an array that it must not split into tasks.
Ufuncs need only `__array__`, and refuse such an object as their `out`.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

_Binary = Callable[[Any, Any], Any]


def _unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        return function(np.asarray(self))

    return method


def _binary(function: _Binary) -> _Binary:
    def method(self: Any, other: Any) -> Any:
        if hasattr(other, "__dask_graph__"):
            return NotImplemented  # dask's reflected operator takes over, and reads a chunk at a time
        return function(np.asarray(self), other)

    return method


def _reflected(function: _Binary) -> _Binary:
    def method(self: Any, other: Any) -> Any:
        return function(other, np.asarray(self))

    return method


def _refuse_writing(self: Any, *operands: object) -> NoReturn:
    raise TypeError(f"{self!r} is read-only, as all of a checkpoint is. Change a copy, which np.array(...) gives.")


class ArrayOperators:
    """A base for a read-only class that has `__array__`. Its objects still hash by identity, as torch's tensors do."""

    __eq__ = _binary(operator.eq)
    __ne__ = _binary(operator.ne)
    __lt__ = _binary(operator.lt)
    __le__ = _binary(operator.le)
    __gt__ = _binary(operator.gt)
    __ge__ = _binary(operator.ge)
    __hash__ = object.__hash__

    __neg__ = _unary(operator.neg)
    __pos__ = _unary(operator.pos)
    __abs__ = _unary(operator.abs)
    __invert__ = _unary(operator.invert)

    __add__ = _binary(operator.add)
    __sub__ = _binary(operator.sub)
    __mul__ = _binary(operator.mul)
    __matmul__ = _binary(operator.matmul)
    __truediv__ = _binary(operator.truediv)
    __floordiv__ = _binary(operator.floordiv)
    __mod__ = _binary(operator.mod)
    __divmod__ = _binary(divmod)
    __pow__ = _binary(operator.pow)
    __lshift__ = _binary(operator.lshift)
    __rshift__ = _binary(operator.rshift)
    __and__ = _binary(operator.and_)
    __or__ = _binary(operator.or_)
    __xor__ = _binary(operator.xor)

    __radd__ = _reflected(operator.add)
    __rsub__ = _reflected(operator.sub)
    __rmul__ = _reflected(operator.mul)
    __rmatmul__ = _reflected(operator.matmul)
    __rtruediv__ = _reflected(operator.truediv)
    __rfloordiv__ = _reflected(operator.floordiv)
    __rmod__ = _reflected(operator.mod)
    __rdivmod__ = _reflected(divmod)
    __rpow__ = _reflected(operator.pow)
    __rlshift__ = _reflected(operator.lshift)
    __rrshift__ = _reflected(operator.rshift)
    __rand__ = _reflected(operator.and_)
    __ror__ = _reflected(operator.or_)
    __rxor__ = _reflected(operator.xor)

    # Without these, `x += 1` would fall back on `x = x + 1`, and seem to have changed the saved tensor.
    __iadd__ = __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = __imod__ = _refuse_writing
    __ipow__ = __ilshift__ = __irshift__ = __iand__ = __ior__ = __ixor__ = _refuse_writing
