"""Show a saved tree's tensors to a `derive` function, and build the tree that its answer describes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from zckpt.engine.derive import moments
from zckpt.engine.derive.parameters import Entry
from zckpt.engine.derive.tensor import Derived
from zckpt.engine.derive.views import DerivedState, NewTensors
from zckpt.engine.saved.state import SavedState
from zckpt.errors import UsageError
from zckpt.format.names import Keys, name_of
from zckpt.format.subclass_nodes import header_of
from zckpt.format.values import TAG, Node, elements, entries, tag_of, with_entries
from zckpt.plan.views import View

Derive: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any] | None]


def derived(base: SavedState, function: Derive) -> SavedState:
    """The saved state as `function` changes it. The state of an optimizer follows its parameters."""
    if not callable(function):
        raise UsageError(f"derive is {function!r:.80}. Pass a function that takes a dict of the saved tensors.")
    survey = _Survey(base)
    tensors: dict[str, Any] = {name_of(entry.keys): entry.tensor for entry in survey.entries}
    answer = function(tensors)
    result = survey.placed(tensors if answer is None else answer)
    new = NewTensors(base)
    return DerivedState(new, _Builder(new, survey, result).build(base.manifest.state, ()))


class _Survey:
    """The tensors that are entries of a mapping, and the mappings.

    Left out are the states of optimizers, and the codes and scales inside a tensor subclass.
    """

    def __init__(self, base: SavedState) -> None:
        self._tensors = base.manifest.tensors
        #: By path, so that tied names hold the same object.
        self._by_path: dict[str, Derived] = {}
        self._mappings: dict[str, Keys] = {}
        self._others: set[str] = set()
        self.entries: list[Entry] = []
        self._walk(base.manifest.state, ())

    def _walk(self, node: Node, keys: Keys) -> None:
        if keys and (moments.is_optimizer(node) or header_of(node) is not None):
            return
        if tag_of(node) == "object":
            self._walk(node["value"], keys)
        for position, item in enumerate(elements(node) or ()):
            self._walk(item, (*keys, position))
        inside = entries(node)
        if inside is None:
            return
        self._mappings[name_of(keys)] = keys
        for key, child in inside.items():
            if tag_of(child) == "tensor":
                self.entries.append(Entry((*keys, key), self._whole(child["name"])))
            else:
                self._others.add(name_of((*keys, key)))
                self._walk(child, (*keys, key))

    def _whole(self, name: str) -> Derived:
        info = self._tensors[name]
        return self._by_path.setdefault(info.path, Derived(View.of(name, info.shape), info.dtype, name))

    def placed(self, answer: object) -> list[Entry]:
        """The function's answer, with the keys that each name stands for."""
        if not isinstance(answer, Mapping):
            raise UsageError(f"derive returned {answer!r:.80}. Return a dict of tensors, or change the given one.")
        known = {name_of(entry.keys): entry.keys for entry in self.entries}
        result = []
        for name, tensor in answer.items():
            if not isinstance(name, str) or not isinstance(tensor, Derived):
                raise UsageError(
                    f"derive gave {name!r:.80} a {type(tensor).__name__}. Give each name one of the tensors that the "
                    "function got, or one made from them."
                )
            result.append(Entry(known.get(name) or self._keys_of_new(name), tensor))
        return result

    def _keys_of_new(self, name: str) -> Keys:
        """In the innermost mapping that the name begins with; any more slashes in it make new mappings."""
        parts = name.split("/")
        depth = next(depth for depth in reversed(range(len(parts))) if "/".join(parts[:depth]) in self._mappings)
        if "/".join(parts[: depth + 1]) in self._others:
            raise UsageError(f"derive puts {name!r} where the checkpoint has another kind of value. Use another name.")
        return (*self._mappings["/".join(parts[:depth])], *parts[depth:])


class _Builder:
    """Copies the saved tree, with the tensors of the function's answer in place of those that it was shown."""

    def __init__(self, new: NewTensors, survey: _Survey, result: list[Entry]) -> None:
        self._new = new
        self._follower = moments.Follower(new, survey.entries, result)
        self._before = {entry.keys: entry.tensor for entry in survey.entries}
        self._after = {entry.keys: entry.tensor for entry in result}
        #: The keys that each mapping has for those tensors, or for mappings on the way to them.
        self._inside: defaultdict[Keys, dict[Hashable, None]] = defaultdict(dict)
        for keys in self._after:
            for depth in range(len(keys)):
                self._inside[keys[:depth]][keys[depth]] = None
        #: Equal views are one tensor, so ties hold.
        self._nodes: dict[tuple[View, str], Node] = {}

    def build(self, node: Node, keys: Keys) -> Node:
        if keys and moments.is_optimizer(node):
            return self._follower.follow(node, keys)
        if tag_of(node) == "object":
            return node | {"value": self.build(node["value"], keys)}
        items = elements(node)
        if items is not None:
            built = [self.build(item, (*keys, position)) for position, item in enumerate(items)]
            return built if type(node) is list else node | {"value": built}
        saved = entries(node)
        if saved is None or header_of(node) is not None:
            return node
        staying = [key for key, child in saved.items() if tag_of(child) != "tensor" or key in self._inside[keys]]
        wanted = dict.fromkeys(staying) | self._inside[keys]
        return with_entries(node, [(key, self._entry(saved.get(key, {}), (*keys, key))) for key in wanted])

    def _entry(self, saved: Node, keys: Keys) -> Node:
        tensor = self._after.get(keys)
        if tensor is None:
            return self.build({} if tag_of(saved) == "tensor" else saved, keys)
        if self._inside[keys]:
            raise UsageError(f"derive makes {name_of(keys)!r} a tensor, and puts others below it. Use another name.")
        if keys in self._before and tensor.view == self._before[keys].view:
            return saved
        if tensor.view == View.of(tensor.origin, self._new.base.manifest.tensors[tensor.origin].shape):
            return {TAG: "tensor", "name": tensor.origin}
        same = tensor.view, tensor.dtype_name
        if same not in self._nodes:
            self._nodes[same] = self._new.add(name_of(keys), tensor.view, tensor.origin)
        return self._nodes[same]
