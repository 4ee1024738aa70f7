"""Match an optimizer's groups with the saved ones by the names of their parameters, not by their position."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from zckpt.engine.load.binder import Binder
from zckpt.engine.state.finish import Finish, Unchanged
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, canonical, elements, entries, with_entries

# Options that tell torch's optimizers apart.
_TRAITS = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd", "beta2_decay", "history_size", "ns_steps"}


class SavedGroup(NamedTuple):
    options: dict[Hashable, Node]
    names: list[Any]
    #: The names that the parameters were given, where they are listed by number.
    given: list[Any] | None


def options_of(group: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def parse_groups(node: Node) -> list[SavedGroup] | None:
    """None unless the node is an optimizer's list of groups."""
    if (listed := elements(node)) is None:
        return None
    groups = []
    for group in (entries(one) or {} for one in listed):
        names, given = elements(group.get("params")), elements(group.get("param_names"))
        if names is None or not all(isinstance(name, str | int) for name in names):
            return None
        is_named = given is not None and len(given) == len(names) and all(isinstance(name, str) for name in given)
        groups.append(SavedGroup(options_of(group), names, given if is_named else None))
    return groups


def names_for_numbers(saved: list[SavedGroup], current: list[list[str]]) -> dict[Hashable, str]:
    """For parameters that were saved by position, as in torch's own `state_dict`, the names that they have here."""
    numbers = [number for group in saved for number in group.names]
    own = [name for group in current for name in group]
    if any(str(number) != str(at) for at, number in enumerate(numbers)) or set(numbers) & set(own):
        return {}
    given = [name for group in saved for name in group.given or ()]
    if len(set(given)) == len(numbers) and set(given) & set(own):
        return dict(zip(numbers, given, strict=True))
    is_alike = [len(group.names) for group in saved] == [len(group) for group in current]
    return dict(zip(numbers, own, strict=True)) if is_alike else {}


def foreign_options(saved: list[SavedGroup], current: list[dict[str, Any]]) -> tuple[list[str], list[str]] | None:
    """If the saved groups are those of another kind of optimizer, the options that only each side has."""
    ours = _TRAITS & {key for group in current for key in group}
    theirs = _TRAITS & {str(key) for group in saved for key in group.options}
    return (sorted(ours - theirs), sorted(theirs - ours)) if ours - theirs and theirs - ours else None


class GroupMatcher:
    def __init__(self, binder: Binder, saved: list[SavedGroup], keys: Keys) -> None:
        self._binder, self._saved, self._keys = binder, saved, keys
        #: The place of each saved parameter's group.
        self.group_of = {name: at for at, group in enumerate(saved) for name in group.names}

    def bind(self, at: int, current: dict[str, Any], names: Sequence[str]) -> tuple[Finish, Mapping[Any, Any]]:
        """What the options of the group at this place become, and a preview of the plain ones among them."""
        binder, keys = self._binder, (*self._keys, at)
        # One parameter from each of the saved groups that this one draws on.
        examples = {self.group_of[name]: name for name in reversed(names) if name in self.group_of}
        if not names and at < len(self._saved):
            examples = {at: ""}
        if not examples:
            return Unchanged(current), current
        options = [self._saved[place].options for place in examples]
        if len({canonical(with_entries({}, one.items())) for one in options}) > 1 and binder.selection.takes(
            name_of(keys)
        ):
            shown = sorted(examples.values())[:10]
            text = f"one group holds {shown}, which were saved with different options; group them as they were"
            return binder.mismatch(current, name_of(keys), text), current
        loaded = binder.bind(current, with_entries({}, options[0].items()), keys, "free")
        if isinstance(loaded, Unchanged):
            return loaded, current
        # An option that a newer optimizer has added keeps its current value.
        added = {key: value for key, value in current.items() if key not in options[0] and key != "initial_lr"}
        return lambda: loaded() | added, current | options[0]
