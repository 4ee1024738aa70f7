"""The classes that a state supplies for a saved value: those of its own values, and those in its annotations."""

import argparse
import contextlib
import inspect
import sys
import types
import typing
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from zckpt.engine.state.adapter import SCALARS
from zckpt.format import classes
from zckpt.format.labels import Label, full_name


class Supplied(NamedTuple):
    """A class, and one of its instances if the state has any."""

    cls: type
    example: Any = None


class Supply:
    """The classes in some values and annotations. Few loads need them, so they are looked for only when asked."""

    def __init__(
        self, *sources: Any, outer: "Supply | None" = None, is_complete: bool = False, record: "Supply | None" = None
    ) -> None:
        """`outer` is asked next. `is_complete` says that a saved class which is not among these is another one.

        Within a field, `record` is the supply of the record that has it. It serves where the field's own annotation
        names no class, as `Any` or a type variable does.
        """
        self._sources, self._outer, self._is_complete = sources, outer, is_complete
        self.record: Supply | None = record or (outer.record if outer else None)
        self._found: dict[type, Supplied] | None = None
        self._complete_part: Supply | None = None

    @staticmethod
    def of_object(owner: Any) -> "Supply":
        """For what is saved by an object's `state_dict`: the classes in the object's attributes and annotations."""
        return Supply(_Attributes(owner))

    def find(self, label: Label) -> Supplied | None:
        """The class that a label names, if the state has it. The one from the same module comes first."""
        first = None
        for one in self._fitting(label):
            if full_name(one.cls) == label.class_name:
                return one
            first = first or one
        if first is None and self.record and not self.expected(label.kind):
            return self.record.find(label)
        return first

    def _fitting(self, label: Label) -> Iterator[Supplied]:
        yield from (one for one in self._of_kind(label.kind) if label.fits(one.cls))
        if self._outer:
            yield from self._outer._fitting(label)

    def complete_part(self) -> "Supply":
        """Without what merely lies near a value, such as its neighbours in a dict."""
        if self._complete_part is None:  # kept, so that a long list is searched once and not for each item
            outer = self._outer.complete_part() if self._outer else None
            sources = self._sources if self._is_complete else ()
            self._complete_part = Supply(*sources, outer=outer, is_complete=self._is_complete)
        return self._complete_part

    def expected(self, kind: str) -> list[type]:
        """The classes that a saved value of this kind must be one of; none if it may be any."""
        own = [one.cls for one in self._of_kind(kind) if self._is_complete]
        return own + (self._outer.expected(kind) if self._outer else [])

    def _of_kind(self, kind: str) -> list[Supplied]:
        if self._found is None:
            self._found = {}
            for one in _classes_in(self._sources):
                if one.cls not in self._found or self._found[one.cls].example is None:
                    self._found[one.cls] = one
        return [one for one in self._found.values() if classes.kind_of(one.cls) == kind]


class _Attributes(NamedTuple):
    owner: Any


class Annotation(NamedTuple):
    """Stands for the annotation of a field, which is evaluated only if its classes are needed."""

    cls: type
    field: str


class Schema(NamedTuple):
    """Stands for all annotations of a class, and of the records that those name in turn."""

    cls: type


def _classes_in(sources: Iterable[Any]) -> Iterator[Supplied]:
    queue, seen = deque(sources), {}
    while queue:
        source = queue.popleft()
        if type(source) in SCALARS or id(source) in seen:
            continue
        seen[id(source)] = source  # kept, so that no other value gets its id
        if isinstance(source, Annotation | Schema | _Attributes):
            queue += _stood_for(source)
        elif isinstance(source, type) and classes.kind_of(source):
            yield Supplied(source)
            queue += reversed(type.__subclasses__(source))  # the newest first: `slots=True` leaves an older twin
        elif classes.kind_of(type(source)):
            yield Supplied(type(source), source)
        else:
            queue += _members(source)


def _stood_for(source: Annotation | Schema | _Attributes) -> list[Any]:
    if isinstance(source, Annotation):
        return [_annotation(source.cls, source.field)]
    if isinstance(source, _Attributes):
        return [*getattr(source.owner, "__dict__", {}).values(), *_annotations(type(source.owner))]
    found = [source.cls]
    for cls in found:  # which grows meanwhile
        named = dict.fromkeys(one.cls for one in _classes_in(_annotations(cls)))
        found += [one for one in named if one not in found]
    return list(found)


def _members(source: Any) -> list[Any]:
    """What a container holds, or what an annotation such as `list[Layer] | None` is made of."""
    if isinstance(source, dict):
        return [*source, *source.values()]
    if isinstance(source, list | tuple | set | frozenset | deque):
        return list(source)
    if isinstance(source, argparse.Namespace | types.SimpleNamespace):
        return list(vars(source).values())
    if type(source).__name__ == "TypeAliasType":
        return [source.__value__]
    if isinstance(source, typing.NewType):
        return [source.__supertype__]
    if isinstance(source, typing.TypeVar):
        return [source.__bound__, *source.__constraints__]
    if typing.is_typeddict(source):
        return _annotations(source)
    return [typing.get_origin(source), *typing.get_args(source)]


def _annotations(cls: type) -> list[Annotation]:
    return [Annotation(cls, field) for base in cls.__mro__ for field in _written_annotations(base)]


def _written_annotations(cls: type) -> dict[str, Any]:
    with contextlib.suppress(NameError):  # from Python 3.14 on they are evaluated here
        return dict(inspect.get_annotations(cls))
    return {}


def _annotation(cls: type, field: str) -> Any:
    """None if there is none, or if it is text that names something unknown, as under `TYPE_CHECKING`."""
    pydantic_fields = getattr(cls, "__pydantic_fields__", {})
    if field in pydantic_fields:
        return pydantic_fields[field].annotation
    for base in cls.__mro__:
        written = _written_annotations(base)
        if field in written:
            module_names = getattr(sys.modules.get(base.__module__), "__dict__", {})
            class_names = {name: item for name, item in vars(base).items() if isinstance(item, type)}
            alone = types.SimpleNamespace(__annotations__={field: written[field]})
            with contextlib.suppress(Exception):
                return typing.get_type_hints(alone, module_names, {base.__name__: base, **class_names})[field]
            return None
    return None
