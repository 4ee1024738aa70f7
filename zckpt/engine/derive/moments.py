"""Let the state of a saved optimizer follow what `derive` does to its parameters.

A moment, which has its parameter's shape, gets the same view of the same parameters' moments. A counter, such as the
step, is copied, and must have been the same for all of them. An optimizer whose state cannot follow becomes an
unreadable entry, so that only a load which asks for it fails.
"""

from collections.abc import Hashable
from typing import NamedTuple

from zckpt.engine.derive.parameters import CannotFollow, Entry, new_parameters
from zckpt.engine.derive.views import NewTensors
from zckpt.engine.saved.state import SavedBuffer, unreadable_node
from zckpt.engine.state.buffers import copy_of
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, canonical, elements, entries, references, tag_of, with_entries
from zckpt.plan.boxes import Index, whole
from zckpt.plan.views import View

# In torch's optimizers these count steps, or follow from that count.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# LBFGS keeps this under its first parameter. It and the history beside it are all parameters, flattened.
_OF_ALL_PARAMETERS = "prev_flat_grad"


def is_optimizer(node: Node) -> bool:
    """Whether a node is an optimizer's state: as torch nests it, or flattened into keys such as "state.w.exp_avg"."""
    inside = entries(node) or {}
    if entries(inside.get("state")) is not None and elements(inside.get("param_groups")) is not None:
        return True
    return any(str(key).startswith("param_groups.") for key in inside)


class _Group(NamedTuple):
    node: Node
    params: list[Hashable]

    def options(self) -> bytes:
        inside = entries(self.node) or {}
        return canonical([[key, inside[key]] for key in inside if key not in ("params", "param_names")])


class Follower:
    """Knows the tree's tensors `before` and `after` the function."""

    def __init__(self, new: NewTensors, before: list[Entry], after: list[Entry]) -> None:
        self._new, self._before, self._after = new, before, after
        self._tensors = new.base.manifest.tensors

    def follow(self, node: Node, keys: Keys) -> Node:
        """The node of an optimizer, for the parameters as they are now."""
        was = {entry.keys: entry.tensor.view for entry in self._before}
        only_drops = all(was.get(entry.keys) == entry.tensor.view for entry in self._after)
        try:
            return self._follow(node, keys)
        except CannotFollow as reason:
            if only_drops:
                return node  # the load's own match finds any state that is left over
            return unreadable_node(
                f"The state of the optimizer {name_of(keys)!r} cannot follow what derive does: {reason}. "
                "Leave the optimizer out, to start it afresh."
            )

    def _follow(self, node: Node, keys: Keys) -> Node:
        states, groups = _parse(node)
        group_of = {name: at for at, group in enumerate(groups) for name in group.params}
        params, shapes = new_parameters(list(group_of), self._before, self._after)
        is_flat = any(_OF_ALL_PARAMETERS in (entries(state) or {}) for state in states.values())
        if is_flat and params != {name: View.of(name, shape) for name, shape in shapes.items()}:
            raise CannotFollow("it has one state for all parameters together")
        listed: list[list[str]] = [[] for _ in groups]
        new_states = {key: state for key, state in states.items() if key not in group_of}
        for name, view in params.items():
            sources = view.names
            if len({groups[group_of[source]].options() for source in sources}) > 1:
                raise CannotFollow(f"{name!r} joins parameters whose groups have different options")
            listed[group_of[sources[0]]].append(name)
            if any(source in states for source in sources):
                own = {source: states.get(source, {}) for source in sources}
                new_states[name] = self._state_of(view, own, shapes, (*keys, "state", name))
        inside = entries(node) or {}
        changed = {
            "state": with_entries(inside["state"], new_states.items()),
            "param_groups": [_with_params(group.node, names) for group, names in zip(groups, listed, strict=True)],
        }
        return with_entries(node, (inside | changed).items())

    def _state_of(self, view: View, sources: dict[str, Node], shapes: dict[str, Index], keys: Keys) -> Node:
        """The state of one new parameter, from those of the parameters that it is a view of."""
        first = next(iter(sources))
        if view == View.of(first, shapes[first]):
            return sources[first]
        states = {name: entries(state) or {} for name, state in sources.items()}
        if any(
            entries(sources[name]) is None or state.keys() != states[first].keys() for name, state in states.items()
        ):
            raise CannotFollow(f"the parameters that make {keys[-1]!r} do not all have a state of one form")
        result = {}
        for key in states[first]:
            nodes = {name: state[key] for name, state in states.items()}
            result[key] = self._item_of(view, nodes, shapes, (*keys, key))
        return with_entries(sources[first], result.items())

    def _item_of(self, view: View, nodes: dict[str, Node], shapes: dict[str, Index], keys: Keys) -> Node:
        """One item of a new parameter's state, from that item of each parameter that it is a view of."""
        first = next(iter(nodes.values()))
        what = f"the {keys[-1]!r} of {keys[-2]!r}"
        if not any(True for node in nodes.values() for _ in references(node)):
            if len(set(map(canonical, nodes.values()))) > 1:
                raise CannotFollow(f"{what} would come from values that differ")
            return first
        if any(tag_of(node) != "tensor" for node in nodes.values()):
            raise CannotFollow(f"{what} is not a plain tensor")
        saved_names = {param: node["name"] for param, node in nodes.items()}
        infos = {param: self._tensors[name] for param, name in saved_names.items()}
        if len({info.dtype for info in infos.values()}) > 1:
            raise CannotFollow(f"{what} would come from tensors of different dtypes")
        if keys[-1] not in _COUNTERS and all(info.shape == shapes[param] for param, info in infos.items()):
            return self._new.add(name_of(keys), view.over(saved_names), first["name"])
        if keys[-1] not in _COUNTERS or any(info.shape not in ((), (1,)) for info in infos.values()):
            raise CannotFollow(f"{what} has not the shape of its parameter")
        if len(nodes) > 1 and len(set(map(self._bytes_of, saved_names.values()))) > 1:
            raise CannotFollow(f"{what} would come from values that differ")
        # A tensor of its own, or the new parameters would count on one together.
        return self._new.add(name_of(keys), View.of(first["name"], self._tensors[first["name"]].shape), first["name"])

    def _bytes_of(self, name: str) -> bytes:
        info = self._tensors[name]
        return copy_of(SavedBuffer(self._new.base, name), whole(info.shape), info.dtype).tobytes()


def _parse(node: Node) -> tuple[dict[Hashable, Node], list[_Group]]:
    """An optimizer's states and groups, with the parameters by name if it has names for them."""
    inside = entries(node) or {}
    states, listed = entries(inside.get("state")), elements(inside.get("param_groups"))
    if states is None or listed is None:
        raise CannotFollow("it was saved flattened")
    groups = []
    names: dict[Hashable, Hashable] = {}
    for group in listed:
        members = entries(group) or {}
        params, given = elements(members.get("params")), elements(members.get("param_names"))
        if params is None or not all(isinstance(param, str | int) for param in (*params, *(given or ()))):
            raise CannotFollow("its groups do not list their parameters")
        if given is not None and len(given) == len(params) and all(type(param) is int for param in params):
            names |= zip(params, given, strict=True)
        groups.append(_Group(group, [names.get(param, param) for param in params]))
    return {names.get(key, key): state for key, state in states.items()}, groups


def _with_params(group: Node, names: list[str]) -> Node:
    members = (entries(group) or {}) | {"params": names}
    members.pop("param_names", None)
    return with_entries(group, members.items())
