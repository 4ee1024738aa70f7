"""Tensors and storages that a pickle has named, while their bytes are still in the file.

In dicts, lists and the like they end up as `Stored`. Real code cannot work with that, so before any is given one, as a
module's `__setstate__` is in a trusted pickle, it becomes a tensor of torch's.
"""

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from zckpt.convert.formats.torch_file.stand_ins import StandIn
from zckpt.convert.state.contents import Stored

DICTS = (dict, OrderedDict, Counter)


class Pending:
    """A tensor or a storage. `build` makes what `torch.load` would have; `stored` is None if only that will do."""

    def __init__(self, build: Callable[[], Any], stored: Stored | None = None) -> None:
        self.real = functools.cache(build)
        self.stored = stored

    @property
    def is_real(self) -> bool:
        """Whether real code has got it."""
        return self.real.cache_info().currsize > 0


def made_real(value: Any) -> Any:
    """The value, with torch's own tensors in it. Its dicts, lists and sets are changed in place."""
    return _Replacer(lambda pending: pending.real()).replace(value)


def made_stored(value: Any) -> Any:
    """As `made_real`, but with a `Stored` for each tensor that can be one."""
    return _Replacer(lambda pending: pending.stored or pending.real()).replace(value)


class _Replacer:
    """Goes through the containers that may hold something pending. An object of any other class never does."""

    def __init__(self, resolve: Callable[[Pending], Any]) -> None:
        self._resolve = resolve
        #: Each container that was met, and its replacement, by its id.
        self._seen: dict[int, tuple[object, object]] = {}

    def replace(self, value: Any) -> Any:
        if isinstance(value, Pending):
            return self._resolve(value)
        if type(value) not in (*DICTS, list, set, tuple, frozenset) and not isinstance(value, StandIn):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, value)  # it may contain itself
            self._seen[id(value)] = (value, self._replace_inside(value))
        return self._seen[id(value)][1]

    def _replace_inside(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, StandIn):
            self.replace(vars(value))
        elif kind in DICTS:
            self._replace_entries(value)
        else:
            old = list(value)
            new = [self.replace(element) for element in old]
            if any(one is not other for one, other in zip(old, new, strict=True)):
                return _refilled(value, new)
        return value

    def _replace_entries(self, mapping: dict[Any, Any]) -> None:
        # By the class, since a pickle can give an OrderedDict attributes of any name.
        kind = type(mapping)
        entries = [(self.replace(key), self.replace(item)) for key, item in kind.items(mapping)]
        kind.clear(mapping)
        for key, item in entries:
            mapping[key] = item


def _refilled(container: Any, elements: list[Any]) -> Any:
    if isinstance(container, list):
        container[:] = elements
    elif isinstance(container, set):
        container.clear()
        container.update(elements)
    else:
        return type(container)(elements)
    return container
