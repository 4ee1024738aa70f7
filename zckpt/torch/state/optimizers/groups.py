"""Match an optimizer's groups with the saved ones by the names of their parameters, not by their position."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from zckpt.engine.load.match.finish import Finish, Unchanged
from zckpt.engine.load.match.matching import Matching, Place, Rule
from zckpt.format.values import Node, canonical, elements, entries, with_entries


class SavedGroup(NamedTuple):
    """One item of the saved `param_groups`."""

    options: dict[Hashable, Node]
    #: Its parameters: names, or the numbers of torch's own `state_dict`.
    names: list[Any]
    #: The names that the optimizer was given for them, if any.
    given: list[Any] | None


class LoadedOptions(NamedTuple):
    """What the options of one group become."""

    finish: Finish
    #: The same before the load, for the plain options that the match depends on.
    preview: Mapping[Any, Any]


def options_of(group: Mapping[Any, Any]) -> dict[Any, Any]:
    """A group without its parameters."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def parse_groups(node: Node) -> list[SavedGroup] | None:
    """None unless the node is an optimizer's list of groups."""
    listed = elements(node)
    if listed is None:
        return None
    groups = []
    for group in (entries(one) or {} for one in listed):
        names, given = elements(group.get("params")), elements(group.get("param_names"))
        if names is None or not all(isinstance(name, str | int) for name in names):
            return None
        is_named = given is not None and len(given) == len(names) and all(isinstance(name, str) for name in given)
        groups.append(SavedGroup(options_of(group), names, given if is_named else None))
    return groups


def names_for_numbers(saved: list[SavedGroup], own: list[list[str]]) -> dict[Hashable, str]:
    """For parameters that were saved by number, as in torch's own `state_dict`, the names that they have here."""
    numbers = [number for group in saved for number in group.names]
    own_names = {name for group in own for name in group}
    # Before version 1.6, torch numbered parameters by their addresses.
    is_numbered = all(type(number) is int or number == str(at) for at, number in enumerate(numbers))
    if not is_numbered or own_names.intersection(numbers):
        return {}
    given = [name for group in saved for name in group.given or ()]
    if len(set(given)) == len(numbers) and own_names.intersection(given):
        return dict(zip(numbers, given, strict=True))
    return names_by_position(saved, own)


def names_by_position(saved: list[SavedGroup], own: list[list[str]]) -> dict[Hashable, str]:
    """Each saved parameter with the one that stands in its place here. Empty if the groups differ in size."""
    if [len(group.names) for group in saved] != [len(group) for group in own]:
        return {}
    pairs = (zip(group.names, names, strict=True) for group, names in zip(saved, own, strict=True))
    return {old: new for pair in pairs for old, new in pair}


class GroupMatcher:
    """The saved groups, which lie at `place`."""

    def __init__(self, matcher: Matching, saved: list[SavedGroup], place: Place) -> None:
        self._matcher, self._saved, self._place = matcher, saved, place.under(Rule.SAVED_DECIDES)
        #: The position of each saved parameter's group.
        self.group_of = {name: at for at, group in enumerate(saved) for name in group.names}

    def match(self, at: int, own: dict[str, Any], names: Sequence[str]) -> LoadedOptions:
        """The options for the group at this position, which has these parameters. They must all have had the same."""
        matcher, place = self._matcher, self._place.child(at)
        # One parameter from each of the saved groups that this one draws on.
        examples = {self.group_of[name]: name for name in reversed(names) if name in self.group_of}
        if not names and at < len(self._saved):
            examples = {at: ""}
        if not examples:
            return LoadedOptions(Unchanged(own), own)
        options = [self._saved[origin].options for origin in examples]
        nodes = [with_entries({}, one.items()) for one in options]
        if len(set(map(canonical, nodes))) > 1 and matcher.selection.takes(place.name):
            shown = sorted(examples.values())[:10]
            text = f"one group holds {shown}, which were saved with different options; group them as they were"
            return LoadedOptions(matcher.mismatch(own, place.name, text), own)
        loaded = matcher.match(own, nodes[0], place)
        if isinstance(loaded, Unchanged):
            return LoadedOptions(loaded, own)
        # An option that a newer optimizer has added keeps its current value.
        added = {key: value for key, value in own.items() if key not in options[0] and key != "initial_lr"}
        return LoadedOptions(lambda: loaded() | added, own | options[0])
