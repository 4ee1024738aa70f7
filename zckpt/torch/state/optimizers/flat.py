"""An optimizer's state that was saved as one flat dict, as by torchtitan and by `flatten_optimizer_state_dict=True`.

Each parameter has its own copy of its group's options:

    state.head.weight.exp_avg       ->  state / head.weight / exp_avg
    param_groups.head.weight.lr     ->  param_groups / 0 / lr, with "head.weight" among its params

Which parameters shared a group is lost. Those with equal options are put into one, which serves any grouping of them.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from zckpt.engine.load.match.saved import SavedTree
from zckpt.format.values import Node, canonical, elements, entries, tag_of, with_entries

_STATE = "state."
_GROUPS = "param_groups."


def nested(tree: SavedTree, node: Node) -> Node:
    """The node in the form of torch's `state_dict`, if it is a flat optimizer's. Any other comes back as it is."""
    saved = entries(node) or {}
    flat = {key: child for key, child in saved.items() if isinstance(key, str) and key.startswith((_STATE, _GROUPS))}
    if not flat or len(flat) < len(saved):
        return node
    options: dict[str, dict[Hashable, Node]] = defaultdict(dict)
    for key, child in flat.items():
        if key.startswith(_GROUPS):
            name, _, option = key.removeprefix(_GROUPS).rpartition(".")
            options[name][option] = child
    states: dict[str, dict[Hashable, Node]] = defaultdict(dict)
    for key, child in flat.items():
        if key.startswith(_STATE):
            name, _, entry = key.removeprefix(_STATE).rpartition(".")
            if name not in options:
                return node  # its state has dicts in it, whose keys cannot be told from a name
            states[name][entry] = child
    state = {name: _mapping(own) for name, own in states.items()}
    return {"state": _mapping(state), "param_groups": _groups(tree, options)}


def _groups(tree: SavedTree, options: Mapping[str, dict[Hashable, Node]]) -> list[Node]:
    members: dict[Hashable, list[str]] = defaultdict(list)
    for name, own in options.items():
        own.pop("param_names", None)  # those of the whole group
        members[frozenset((key, _by_value(tree, option)) for key, option in own.items())].append(name)
    return [_mapping(options[names[0]] | {"params": names}) for names in members.values()]


def _by_value(tree: SavedTree, option: Node) -> Hashable:
    """Equal for equal options. A rate that is a tensor was saved under a name of its own for each parameter."""
    if tag_of(option) == "tensor":
        array = np.asarray(tree.peek(option))
        return array.dtype, array.shape, array.tobytes()
    items = elements(option)
    if items is not None:
        return tuple(_by_value(tree, item) for item in items)
    return canonical(option)


def _mapping(items: Mapping[str, Node] | Mapping[Hashable, Node]) -> Node:
    return with_entries({}, items.items())
