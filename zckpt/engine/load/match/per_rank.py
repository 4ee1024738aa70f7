"""The rules for values of which each rank saved its own."""

from collections.abc import Callable
from typing import Any

from zckpt.engine.load.match.classes.supply import Supply
from zckpt.engine.load.match.finish import Finish, Unchanged, filling
from zckpt.engine.load.match.kinds import is_irreplaceable
from zckpt.engine.load.match.matching import Matching, Place, Rule
from zckpt.engine.load.match.saved import ABSENT, saved_kind
from zckpt.engine.state.wrappers import OnReshard
from zckpt.errors import UsageError, WorldSizeMismatchError
from zckpt.format.values import Node, entries, tag_of


def match_per_rank(matcher: Matching, value: Any, node: Node, place: Place, on_reshard: OnReshard) -> Finish:
    """What this rank's value becomes: its own saved one or, at another world size, what `on_reshard` says."""
    place = place.under(Rule.SAVED_DECIDES)
    if tag_of(node) != "per_rank":
        return matcher.match(value, node, place)
    if node["world_size"] == matcher.adapter.world_size:
        return matcher.match(value, matcher.saved.own_value(node, place.name), place._replace(in_per_rank=True))
    if not matcher.selection.takes(place.name):
        return matcher.skip(value, place.name)
    if callable(on_reshard):
        return _match_merged(matcher, value, node, place, on_reshard)
    if on_reshard == "keep":
        matcher.findings.kept.append(place.name)
        return Unchanged(value)
    raise WorldSizeMismatchError(
        f"{place.name!r} has one value for each of {node['world_size']} ranks, and there are now "
        f"{matcher.adapter.world_size}. Wrap it as zckpt.PerRank(value, on_reshard='keep') to keep its current value, "
        "or give on_reshard a function that makes this rank's value from the list of the saved ones."
    )


def _match_merged(matcher: Matching, value: Any, node: Node, place: Place, merge: Callable[[list[Any]], Any]) -> Finish:
    holder = matcher.adapter.holder(value)
    is_optimizer = holder is not None and holder.groups_key is not None
    if is_optimizer or (holder is None and is_irreplaceable(matcher.adapter, value)):
        raise UsageError(
            f"The result of a merge function cannot be put into {place.name!r}, which is or holds an optimizer, a "
            "shard or several objects. Give each object a PerRank of its own, or use on_reshard='keep'."
        )
    supply = Supply(value, outer=place.supply) if holder is None else Supply.of_object(holder.owner)
    saved = matcher.new_value(matcher.saved.all_values(node, place.name), place._replace(supply=supply))
    if isinstance(saved, Unchanged):
        return Unchanged(value)
    merged = matcher.fresh.later(lambda: merge(saved()))
    return merged if holder is None else filling(value, holder.restore, merged)


def match_generators(matcher: Matching, node: Node, place: Place) -> Finish:
    """The state of the global generators that an RngState is to get. At another world size they are kept."""
    if matcher.selection.takes(place.name):
        own = node
        if tag_of(node) == "per_rank":
            is_same_size = node["world_size"] == matcher.adapter.world_size
            own = matcher.saved.own_value(node, place.name) if is_same_size else ABSENT
        if own is not ABSENT and not {"python", "numpy"} <= set(entries(own) or ()):
            return matcher.mismatch(None, place.name, f"the state has an RngState, the checkpoint {saved_kind(own)}")
    return match_per_rank(matcher, None, node, place, "keep")
