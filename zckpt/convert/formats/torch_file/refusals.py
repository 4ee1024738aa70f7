"""Read around what restricted reading does not allow, such as the `argparse.Namespace` beside a script's weights.

The pickle gets a stand-in for each such class or function, so that nothing is imported or run. Each entry that then is
a stand-in becomes an error for those who ask for it.
"""

import functools
from typing import Any

from zckpt.convert.formats.torch_file.pending import DICTS
from zckpt.convert.formats.torch_file.pickles import untrusted
from zckpt.convert.formats.torch_file.stand_ins import StandIns, first_stand_in, stand_in
from zckpt.convert.formats.torch_file.tensors import allowed_globals
from zckpt.convert.state.contents import Refused
from zckpt.format.names import Keys, name_of


def for_all_that_needs_trust() -> StandIns:
    """A stand-in for each global that restricted reading does not allow."""
    allowed = allowed_globals()

    @functools.cache
    def choose(name: str) -> object | None:
        return None if name in allowed else stand_in(name)

    return choose


def with_refusals(loaded: Any, path: str) -> Any:
    """A pickle's value, with a `Refused` for each entry that needs trust. Raises if the value itself does.

    Its dicts are changed in place.
    """
    result = _Refuser(path).replace(loaded, ())
    if isinstance(result, Refused):
        raise result.error
    return result


class _Refuser:
    def __init__(self, path: str) -> None:
        self._path = path
        #: Each container that was met, and its replacement, by its id.
        self._seen: dict[int, tuple[object, object]] = {}

    def replace(self, value: Any, keys: Keys) -> Any:
        if type(value) not in (*DICTS, list, tuple):
            return self._refusal_for(value, keys) or value
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, value)  # it may contain itself
            self._seen[id(value)] = (value, self._replace_inside(value, keys))
        return self._seen[id(value)][1]

    def _replace_inside(self, container: Any, keys: Keys) -> Any:
        if isinstance(container, list | tuple):
            return type(container)(self.replace(item, (*keys, at)) for at, item in enumerate(container))
        # A key has no entry of its own to refuse, and neither have a state_dict's versions.
        refusal = self._refusal_for((list(container), getattr(container, "_metadata", None)), keys)
        if refusal is not None:
            return refusal
        for key in list(container):
            container[key] = self.replace(container[key], (*keys, key))
        return container

    def _refusal_for(self, value: object, keys: Keys) -> Refused | None:
        found = first_stand_in(value)
        if found is None:
            return None
        place = f"The entry {name_of(keys)!r} of {self._path}" if keys else self._path
        return Refused(untrusted(place, found.name))
