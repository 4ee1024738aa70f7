"""The keys of a saved mapping, in the classes that the state supplies."""

from collections.abc import Hashable, Iterable

from zckpt.engine.load.match.classes.nodes import has_labels
from zckpt.engine.load.match.classes.supply import Supply
from zckpt.engine.load.match.finish import Unchanged
from zckpt.engine.load.match.matching import Matching, Place
from zckpt.format.values import Node, entries, tag_of


def saved_entries(matcher: Matching, own_keys: Iterable[Hashable], node: Node, place: Place) -> dict[Hashable, Node]:
    """As `entries`, but with an Enum's member, say, where that gives an Opaque. A key that does not fit is left out."""
    pairs = node["value"] if tag_of(node) is not None else ()
    if not has_labels([key for key, _ in pairs]):
        return entries(node) or {}
    place = place._replace(supply=Supply(*own_keys, outer=place.supply, is_complete=True), is_key=True)
    found = {}
    for key_node, item in pairs:
        key = matcher.new_value(key_node, place)
        if not isinstance(key, Unchanged):
            found[key()] = item
    return found
