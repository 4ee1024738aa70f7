"""Which rule a saved value with labels goes by.

| The checkpoint has | The state supplies its class | The state supplies another | It supplies none |
|---|---|---|---|
| A record | `records.match_record` | A mismatch | A dict, or a tuple. A dict with tensors or objects is filled |
| A dict with tensors | | `records.match_record`, if the state has a record | |
| An OmegaConf container | `configs.match_config` | A mismatch | A dict or list |
| An Enum's member | The member of that name | A mismatch | Its plain value or an Opaque, with a warning |
| A secret | The state's own stays | The same | None, with a warning |
| A container with some of these | Each member by these rules | | |
"""

from typing import Any

from zckpt.engine.load.match.classes import configs, records
from zckpt.engine.load.match.classes.keys import saved_entries
from zckpt.engine.load.match.classes.nodes import label_of
from zckpt.engine.load.match.classes.supply import Supplied, Supply
from zckpt.engine.load.match.finish import Finish, Unchanged, any_unchanged, giving
from zckpt.engine.load.match.fresh import require_registered
from zckpt.engine.load.match.kinds import loads_in_place
from zckpt.engine.load.match.matching import Matching, Place, Rule
from zckpt.engine.load.match.saved import has_tensors
from zckpt.engine.state.adapter import registered_contents
from zckpt.engine.state.holders import record_fields
from zckpt.format import classes, labels
from zckpt.format.classes import enums, omega, secrets
from zckpt.format.labels import Label, full_name
from zckpt.format.registry import rebuild, registration_of
from zckpt.format.values import Decoder, Node, elements, empty_mapping, entries, references, tag_of


def match_own_class(matcher: Matching, target: Any, node: Node, place: Place) -> Finish | None:
    """Pair a record, config or secret with what was saved for it. None if it is just to be replaced."""
    if node in (None, "") and secrets.is_secret(type(target)):
        return _keep_secret(matcher, target, place)
    label = label_of(node)
    if label is None:
        if _takes_saved_dict(target, node, place):
            return records.match_record(matcher, target, node, place)
        return None
    kind = classes.kind_of(type(target))
    if label.kind in labels.RECORDS and _takes_fields(matcher, target, place):
        return matcher.match(target, node["value"], place)
    if kind != label.kind or not _has_class(target, label, place):
        return None
    if kind in labels.RECORDS:
        return records.match_record(matcher, target, node["value"], place)
    if kind == labels.OMEGACONF:
        return configs.match_config(matcher, target, node, place)
    return None


def replace_labelled(matcher: Matching, target: Any, node: Node, place: Place) -> Finish:
    """A new value for a node that has labels. The target is left as it is if anything in the node does not fit."""
    label = label_of(node)
    if label is not None:
        return _replace_object(matcher, target, label, node, place)
    place = place.under(Rule.SAVED_DECIDES)
    if tag_of(node) == "object":
        return _replace_registered(matcher, target, node, place)
    place = place._replace(supply=Supply(target, outer=place.supply, is_complete=not isinstance(target, dict)))
    if entries(node) is not None:
        return _or_target(target, _new_mapping(matcher, node, place))
    return _replace_collection(matcher, target, node, place)


def warn_of_lost_class(matcher: Matching, target: Any, node: Node, place: Place) -> None:
    """For a target whose place a saved value without a label takes."""
    cls = type(target)
    if classes.kind_of(cls) in (None, labels.SECRET) or registration_of(target) is not None:
        return
    if node is not None:
        matcher.findings.warnings.append(
            f"{place.name!r} is a {cls.__name__} in the state, and was saved as another type, which takes its place."
        )


def _takes_saved_dict(target: Any, node: Node, place: Place) -> bool:
    """Whether the target is a record, where an earlier version of the script had a dict with tensors."""
    if place.in_object or record_fields(target) is None:
        return False
    return entries(node) is not None and has_tensors(node)


def _takes_fields(matcher: Matching, target: Any, place: Place) -> bool:
    """Whether a saved record is loaded as a dict: one that waits to be filled, or one of what `include` names."""
    if target is None:
        return not matcher.selection.takes(place.name)
    return isinstance(target, dict) and not place.in_object and loads_in_place(matcher.adapter, target)


def _has_class(target: Any, label: Label, place: Place) -> bool:
    """Whether the label names the target's class, rather than another of that name which may stand there too."""
    supplied = _supply_for(target, place).find(label)
    return supplied is not None and supplied.cls is type(target)


def _supply_for(target: Any, place: Place) -> Supply:
    """For a target that has a class of its own."""
    return Supply(target, outer=place.supply.complete_part())


def _replace_object(matcher: Matching, target: Any, label: Label, node: Node, place: Place) -> Finish:
    if label.kind == labels.SECRET:
        return _keep_secret(matcher, target, place, was_saved=True)
    has_class = classes.kind_of(type(target)) is not None
    supply = _supply_for(target, place) if has_class else place.supply
    supplied = supply.find(label)
    if supplied is None:
        expected = [type(target)] if has_class else supply.expected(label.kind)
        if not expected:
            return _or_target(target, _without_class(matcher, label, node, place))
        names = " or ".join(dict.fromkeys(map(full_name, expected[:5])))
        return matcher.mismatch(target, place.name, f"the state has a {names}, the checkpoint a {label.class_name}")
    if label.kind == labels.ENUM:
        return _member(matcher, target, supplied, node, place)
    if label.kind == labels.OMEGACONF:
        blank = supplied.cls({} if entries(node["value"]) is not None else [])
        return _or_target(target, configs.match_config(matcher, blank, node, place, is_new=True))
    return _or_target(target, records.new_record(matcher, supplied, node, place))


def _member(matcher: Matching, target: Any, supplied: Supplied, node: Node, place: Place) -> Finish:
    name = labels.member_name(Decoder().decode(node["value"]))
    member = enums.member_named(supplied.cls, name)
    if member is None:
        return matcher.mismatch(target, place.name, f"{supplied.cls.__name__} has no member {name!r}, which was saved")
    return giving(member)


def _keep_secret(matcher: Matching, target: Any, place: Place, *, was_saved: bool = False) -> Finish:
    is_text_or_secret = isinstance(target, str) or secrets.is_secret(type(target))
    if is_text_or_secret and target:
        matcher.findings.kept.append(place.name)
    elif was_saved:
        matcher.findings.warnings.append(
            f"{place.name!r} was a secret, which zckpt does not save, and the state has none there. Set it again."
        )
    return giving(secrets.unmarked(target))


def _without_class(matcher: Matching, label: Label, node: Node, place: Place) -> Finish:
    """Plain data. Most code fails at once on a dict in a record's place, but not if it lies in an object or field."""

    def warn(result: str) -> None:
        cause = f" holds a {label.class_name}, and the state does not supply that class"
        if matcher.selection.takes(place.name) and not any(cause in text for text in matcher.findings.warnings):
            matcher.findings.warnings.append(
                f"{place.name!r}{cause}, so it arrives as {result}. Put a value of the class there before the load, "
                "or annotate its field."
            )

    if label.kind == labels.ENUM and elements(node["value"]) is not None:
        value = classes.as_plain_data(node["type"], Decoder().decode(node["value"]))
        warn(f"a plain {type(value).__name__}")
        return giving(value)
    if label.kind == labels.ENUM or (place.is_key and label.kind != labels.NAMED_TUPLE):
        warn("a zckpt.Opaque, which equals no instance of it")
        return giving(Decoder().decode(node))
    if label.kind == labels.OMEGACONF and not any(references(node)):
        texts = omega.texts_in(Decoder().decode(node["value"]))
        if any("${" in text or text == omega.MISSING for text in texts):
            warn("plain containers, in which interpolations and '???' are mere text")
    if place.in_object or place.supply.record:
        warn("plain data")
    place = place._replace(rule=Rule.SAVED_DECIDES, supply=Supply())
    if label.kind != labels.NAMED_TUPLE:
        return matcher.match(None, node["value"], place)
    fields = matcher.new_value(node["value"], place)
    return fields if isinstance(fields, Unchanged) else lambda: classes.as_plain_data(node["type"], fields())


def _replace_registered(matcher: Matching, target: Any, node: Node, place: Place) -> Finish:
    """Such as a Namespace with an Enum in it."""
    require_registered(node["type"], place.name)
    registration = registration_of(target)
    own = registered_contents(target) if registration and registration.name == node["type"] else None
    if loads_in_place(matcher.adapter, own):
        own = None
    contents = matcher.match(own, node["value"], place._replace(in_object=True))
    if isinstance(contents, Unchanged):
        return Unchanged(target)
    # Inside an object, contents are built anew and change nothing. So a `decode` can fail before the state changes.
    return matcher.fresh.later(lambda: rebuild(node["type"], contents(), repr(place.name)))


def _new_mapping(matcher: Matching, node: Node, place: Place) -> Finish:
    saved = saved_entries(matcher, (), node, place)
    finishes = {key: matcher.new_value(item, place.child(key)) for key, item in saved.items()}
    if len(saved) < len(entries(node) or {}) or any_unchanged(finishes.values()):
        return Unchanged(None)

    def finish() -> dict[Any, Any]:
        mapping = empty_mapping(node)
        for key, item in finishes.items():
            mapping[key] = item()
        return mapping

    return finish


def _replace_collection(matcher: Matching, target: Any, node: Node, place: Place) -> Finish:
    """A list, tuple or set. In a sequence of the saved length, each item is the target for its own position."""
    items = elements(node)
    cls: Any = {None: list, "tuple": tuple, "set": set, "frozenset": frozenset}[tag_of(node)]
    if items is None:
        finishes = [matcher.new_value(item, place._replace(is_key=True)) for item in node["value"]]
    elif type(target) in (list, tuple) and len(target) == len(items):
        finishes = [matcher.match(own, items[at], place.child(at)) for at, own in enumerate(target)]
        return lambda: cls(finish() for finish in finishes)
    else:
        finishes = [matcher.new_value(item, place.child(at)) for at, item in enumerate(items)]
    if any_unchanged(finishes):
        return Unchanged(target)
    return lambda: cls(finish() for finish in finishes)


def _or_target(target: Any, finish: Finish) -> Finish:
    return Unchanged(target) if isinstance(finish, Unchanged) else finish
