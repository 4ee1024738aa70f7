"""The rules for the top level of the state, for the dicts in it, and for lists and tuples."""

from collections.abc import Hashable
from typing import Any

from zckpt.engine.load.match.classes.keys import saved_entries
from zckpt.engine.load.match.classes.supply import Supply
from zckpt.engine.load.match.findings import some
from zckpt.engine.load.match.finish import Finish, Unchanged, all_unchanged, filling
from zckpt.engine.load.match.kinds import is_irreplaceable, loads_in_place, unknown_type_in
from zckpt.engine.load.match.matching import Matching, Place, Rule
from zckpt.engine.load.match.saved import ABSENT, has_tensors
from zckpt.engine.state.wrappers import PerRank
from zckpt.format.values import Node, empty_mapping, references, tag_of

Mapping = dict[Hashable, Any]
Finishes = dict[Hashable, Finish]


def match_top_level(matcher: Matching, state: Mapping, node: Node) -> Finish:
    """Each entry must be saved. Leaving out the optimizer is a choice; one of several tensors, a mismatch."""
    place = Place()
    saved = saved_entries(matcher, state, node, place)
    if not state:
        return _match_by_saved(matcher, state, saved, node, place.under(Rule.SAVED_DECIDES))
    finishes = _match_own_entries(matcher, state, saved, place)
    if state.keys() - saved.keys() and _only_saved(saved, state):
        others = some(map(str, _only_saved(saved, state)))
        matcher.findings.hints.append(f"At its top level, the checkpoint has {others}, which the state has not.")
    lists_tensors = any(map(matcher.adapter.is_tensor, state.values()))
    for key in _only_saved(saved, state):
        if lists_tensors and tag_of(saved[key]) == "tensor":
            matcher.surplus(place.child(key))
        else:
            matcher.findings.unasked.append(place.child(key).name)
    return _updating(state, finishes)


def match_dict(matcher: Matching, target: Mapping, node: Node, place: Place) -> Finish:
    """Pair a dict with a mapping node."""
    saved = saved_entries(matcher, target, node, place)
    place = place._replace(supply=Supply(target, outer=place.supply))
    if place.rule is Rule.STATE_DECIDES and not _is_placeholder(matcher, target, saved, node):
        return _match_by_state(matcher, target, saved, node, place)
    return _match_by_saved(matcher, target, saved, node, place.under(Rule.SAVED_DECIDES))


def match_sequence(matcher: Matching, target: list[Any] | tuple[Any, ...], items: list[Node], place: Place) -> Finish:
    """Pair a list or tuple that holds tensors or objects with a saved one of the same length."""
    finishes = [matcher.match(item, items[at], place.child(at)) for at, item in enumerate(target)]
    if all_unchanged(finishes):
        return Unchanged(target)

    def values() -> list[Any]:
        return [finish() for finish in finishes]

    if isinstance(target, list) and not place.in_object:
        return filling(target, lambda loaded: target.__setitem__(slice(None), loaded), values)
    return lambda: type(target)(values())


def _is_placeholder(matcher: Matching, target: Mapping, saved: Mapping, node: Node) -> bool:
    """Whether a dict has only plain values. Unknown objects are not such, if they stand for the saved tensors."""
    if loads_in_place(matcher.adapter, target):
        return False
    unknown = [key for key, item in target.items() if unknown_type_in(matcher.adapter, item)]
    return not any(has_tensors(saved.get(key, node)) for key in unknown)


def _match_by_state(matcher: Matching, target: Mapping, saved: Mapping, node: Node, place: Place) -> Finish:
    """All of the dict's entries must be saved, and no other tensors. It gains the other saved plain values."""
    finishes = _match_own_entries(matcher, target, saved, place)
    finishes |= _match_gained_entries(matcher, target, saved, place, may_gain_tensors=False)
    updated, blank = _updating(target, finishes), empty_mapping(node)
    if not place.in_object or type(target) is not type(blank):
        return updated
    return filling(target, lambda _: _take_versions(target, blank), updated)


def _match_by_saved(matcher: Matching, target: Mapping, saved: Mapping, node: Node, place: Place) -> Finish:
    """The dict gets the saved entries, in their order, and loses its others."""
    adapter, selection = matcher.adapter, matcher.selection
    staying = {
        key: item
        for key, item in target.items()
        if key in saved or is_irreplaceable(adapter, item) or not selection.takes(place.child(key).name)
    }
    finishes = _match_own_entries(matcher, staying, saved, place)
    if _only_saved(saved, target):
        # Beside sharded tensors, a whole one is most likely another that should have been sharded.
        may_gain_tensors = not is_irreplaceable(adapter, target)
        finishes |= _match_gained_entries(matcher, target, saved, place, may_gain_tensors=may_gain_tensors)
    loses_entries = len(staying) < len(target)
    is_loaded_empty = not finishes and not saved and selection.takes(place.name)
    if all_unchanged(finishes.values()) and not loses_entries and not is_loaded_empty:
        return Unchanged(target)
    in_saved_order = {key: finishes[key] for key in saved if key in finishes} | finishes
    return _replacing(target, empty_mapping(node), in_saved_order, place)


def _match_own_entries(matcher: Matching, target: Mapping, saved: Mapping, place: Place) -> Finishes:
    return {key: matcher.match(item, saved.get(key, ABSENT), place.child(key)) for key, item in target.items()}


def _match_gained_entries(
    matcher: Matching, target: Mapping, saved: Mapping, place: Place, *, may_gain_tensors: bool
) -> Finishes:
    """Of the saved entries that a dict lacks, those that it gains. The others are surplus."""
    # An empty dict asks for everything. One that an object has handed out, or that has tensors, asks for its share.
    asks_for_all = place.in_per_rank or not (place.in_object or loads_in_place(matcher.adapter, target))
    gained: Finishes = {}
    for key in _only_saved(saved, target):
        node, child = saved[key], place.child(key).under(Rule.SAVED_DECIDES)
        is_plain = not any(references(node))
        if is_plain or (may_gain_tensors and (asks_for_all or matcher.saved.is_for_every_rank(node))):
            blank = PerRank(None) if tag_of(node) == "per_rank" else None  # so that it can be saved again
            finish = matcher.match(blank, node, child)
            if not isinstance(finish, Unchanged):
                gained[key] = finish
        else:
            matcher.surplus(child)
    return gained


def _only_saved(saved: Mapping, target: Mapping) -> list[Hashable]:
    return [key for key in saved if key not in target]


def _updating(target: Mapping, finishes: Finishes) -> Finish:
    if all_unchanged(finishes.values()):
        return Unchanged(target)
    return filling(target, lambda values: _set_all(target, values), lambda: _values(finishes))


def _replacing(target: Mapping, blank: Mapping, finishes: Finishes, place: Place) -> Finish:
    """`blank` is empty, and of the saved type. The target stays if it is the state itself, or of that type too."""
    is_same_type = type(target) is type(blank)
    stays = not place.in_object and (is_same_type or not place.keys)

    def finish() -> Mapping:
        values = _values(finishes)
        result = target if stays else blank
        result.clear()
        if is_same_type:
            _take_versions(result, blank)
        _set_all(result, values)
        return result

    return finish


def _take_versions(mapping: Mapping, blank: Mapping) -> None:
    """A module's `state_dict` has the versions of its submodules as an attribute."""
    if hasattr(blank, "_metadata"):
        vars(mapping).update(vars(blank))


def _values(finishes: Finishes) -> Mapping:
    return {key: finish() for key, finish in finishes.items()}


def _set_all(mapping: Mapping, values: Mapping) -> None:
    for key, value in values.items():  # `update` would add to a Counter's counts
        mapping[key] = value
