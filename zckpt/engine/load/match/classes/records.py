"""The rule for records, such as dataclasses: the state and the checkpoint must have the same fields."""

from collections.abc import Hashable
from typing import Any

from zckpt.engine.load.match.classes.supply import Annotation, Supplied, Supply
from zckpt.engine.load.match.finish import Finish, Unchanged, all_unchanged, any_unchanged
from zckpt.engine.load.match.matching import Matching, Place, Rule
from zckpt.engine.load.match.saved import ABSENT
from zckpt.format.classes.records import Record, record_kind
from zckpt.format.values import Node, entries

Finishes = dict[str, Finish]


def match_record(matcher: Matching, target: Any, node: Node, place: Place) -> Finish:
    """Load a record from a mapping of fields. It is changed in place, unless it is frozen or an object's own."""
    cls, saved = type(target), entries(node) or {}
    record = _kind(cls)
    own, before = record.fields(target), record.attributes(target)
    place = _record_place(place, cls, before, getattr(target, "__dict__", {}).get("__orig_class__"))
    finishes = {
        name: matcher.match(item, saved.get(name, ABSENT), _field_place(place, cls, name)) for name, item in own.items()
    }
    for name in _gained(matcher, cls, [name for name in saved if name not in own], place, is_blank=False):
        finishes[name] = matcher.match(None, saved[name], _field_place(place, cls, name))
    if all_unchanged(finishes.values()) and (own or saved):
        return Unchanged(target)

    def attributes() -> dict[str, Any]:
        return before | {name: finish() for name, finish in finishes.items() if not isinstance(finish, Unchanged)}

    matcher.changes.entries.append(before)
    if record.is_frozen(cls) or place.in_object or not matcher.changes.take(target, node):
        return lambda: record.build(cls, attributes(), like=target)
    matcher.changes.undos.append(lambda: record.assign(target, before))

    def fill() -> Any:
        record.assign(target, attributes())
        return target

    return fill


def new_record(matcher: Matching, supplied: Supplied, node: Node, place: Place) -> Finish:
    """A new instance of a class that the state supplies. Unchanged, unless all of its fields can be loaded."""
    cls, example = supplied
    record, saved = _kind(cls), entries(node["value"]) or {}
    examples = {} if example is None else record.attributes(example)
    place = _record_place(place, cls)
    missing = [name for name in record.declared(cls) if name not in saved and name not in record.local]
    matcher.findings.missing += [place.child(name).name for name in missing]
    unknown = [name for name in saved if name not in examples]
    gained = _gained(matcher, cls, unknown, place, is_blank=example is None)
    finishes: Finishes = {}
    for name in (*(name for name in examples if name in saved), *gained):
        field = _field_place(place.under(Rule.SAVED_DECIDES), cls, name)
        supply = Supply(examples.get(name), outer=field.supply)
        finishes[name] = matcher.new_value(saved[name], field._replace(supply=supply))
    if missing or any_unchanged(finishes.values()):
        return Unchanged(None)
    return lambda: record.build(cls, {name: finish() for name, finish in finishes.items()}, like=example)


def _gained(matcher: Matching, cls: type, names: list[Hashable], place: Place, *, is_blank: bool) -> list[str]:
    """Of the saved fields that an instance lacks, those that it can take. The others are surplus."""
    gained = []
    for name in names:
        if isinstance(name, str) and _kind(cls).may_gain(cls, name, is_blank=is_blank):
            gained.append(name)
        else:
            matcher.surplus(place.child(name))
    return gained


def _record_place(place: Place, cls: type, *sources: Any) -> Place:
    """With the classes that a generic record's type variables may stand for, as in `class Tower(Stack[Layer])`."""
    generic_bases = [vars(base).get("__orig_bases__") for base in cls.__mro__]
    return place._replace(supply=Supply(*sources, *generic_bases, record=place.supply))


def _field_place(place: Place, cls: type, name: str) -> Place:
    return place.child(name)._replace(supply=Supply(Annotation(cls, name), is_complete=True, record=place.supply))


def _kind(cls: type) -> Record:
    record = record_kind(cls)
    assert record is not None
    return record
