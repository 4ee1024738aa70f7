"""Inert stand-ins for the classes and functions that a pickle names. Nothing is imported or run."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

#: Gives what takes the place of a global such as "argparse.Namespace", or None to leave it as it is.
StandIns: TypeAlias = Callable[[str], object | None]


class StandIn:
    """Records how a pickle would have made an object, by calling a class or a function or by `__new__`."""

    #: The class or function, as "module.name".
    name: str
    #: Those of the call. A member of an enum has its value here.
    arguments: tuple[Any, ...]
    #: What `__setstate__` would have got. For an ordinary object that is its `__dict__`.
    state: Any
    #: What was appended or added to it, and the pairs of key and value that were set in it.
    elements: list[Any]
    entries: list[tuple[Any, Any]]

    def __new__(cls, *arguments: object, **keywords: object) -> "StandIn":
        """Keyword arguments, which only `__getnewargs_ex__` gives, become one more argument."""
        result = super().__new__(cls)
        result.arguments = (*arguments, keywords) if keywords else arguments
        result.state = None
        result.elements = []
        result.entries = []
        return result

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries.append((key, value))

    def append(self, element: object) -> None:
        """As a list's."""
        self.elements.append(element)

    def extend(self, elements: Iterable[object]) -> None:
        """As a list's."""
        self.elements.extend(elements)

    def add(self, element: object) -> None:
        """As a set's."""
        self.elements.append(element)


def stand_in(name: str) -> type[StandIn]:
    """The class that stands for the global of this name. As a `StandIns`, this takes the place of every global."""
    return type(name.rpartition(".")[2], (StandIn,), {"name": name})


def first_stand_in(value: object) -> type[StandIn] | None:
    """The class of a stand-in that is this value, or that lies anywhere in its containers."""
    waiting = [value]
    seen: set[int] = set()
    while waiting:
        one = waiting.pop()
        kind = one if isinstance(one, type) else type(one)
        if issubclass(kind, StandIn):
            return kind
        if isinstance(one, dict | list | tuple | set | frozenset) and id(one) not in seen:
            seen.add(id(one))
            members = [*one, *dict.values(one)] if isinstance(one, dict) else [*one]
            waiting += reversed(members)
    return None
