"""Saved values for which the state has no memory: they are built anew, before the state is touched."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from zckpt.engine.load.match.finish import Finish, giving
from zckpt.engine.load.match.saved import SavedTree
from zckpt.engine.saved.state import UNREADABLE
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.buffers import Piece
from zckpt.errors import UnsupportedValueError
from zckpt.format.registry import BY_NAME, rebuild
from zckpt.format.values import TAG, Decoder, Node, tag_of
from zckpt.plan.boxes import whole


class Fresh:
    """New values come in three steps: the match allocates their tensors, the load fills those, and calls `build`."""

    def __init__(self, saved: SavedTree, adapter: Adapter) -> None:
        self._saved, self._adapter = saved, adapter
        self._by_path: dict[str, Any] = {}
        self._builders: list[Finish] = []
        #: The pieces of the new tensors, by saved name.
        self.wanted: list[tuple[str, Sequence[Piece]]] = []

    def allocate(self, node: Node, like: Any = None) -> Any:
        """Room for the whole of a saved tensor. Tied names get the same. `like` is the value that it replaces."""
        name, info = self._saved.name_to_read(node), self._saved.info(node)
        assert info is not None
        if info.path not in self._by_path:
            self._saved.source.require_backing(name, [whole(info.shape)], info.nbytes)
            value = self._by_path[info.path] = self._adapter.allocate(info, like)
            tensor = self._adapter.tensor(value, name)
            assert tensor is not None
            self.wanted.append((name, tensor.pieces))
        return self._by_path[info.path]

    def value(self, node: Node, name: str, plan_reference: Callable[[Node], Finish]) -> Finish:
        """Plan the value of a node. `plan_reference` plans each tensor and per-rank node in it."""
        if not isinstance(node, dict | list):
            return giving(node)
        planner = _Planner(name, plan_reference)
        planner.decode(node)
        return self.later(lambda: _Builder(name, planner.references).decode(node))

    def later(self, make: Finish) -> Finish:
        """Have `build` call `make`, so that it fails, if it does, while the state is still unchanged."""
        self._builders.append(functools.cache(make))
        return self._builders[-1]

    def build(self) -> None:
        """Make the values around the new tensors, which must be filled by now."""
        for builder in self._builders:
            builder()


def require_registered(type_name: str, name: str) -> None:
    """Refuse the saved entry `name` if this process cannot build an object of that type."""
    if type_name not in BY_NAME:
        remedy = "Import torch" if type_name.startswith("torch.") else "Register it with zckpt.register_type"
        raise UnsupportedValueError(
            f"{name!r} holds an object of the type {type_name!r}, which is unknown here. "
            f"{remedy} before loading, or exclude that entry."
        )


class _Planner(Decoder):
    """Goes over a node to plan its references, and to find what cannot be built."""

    def __init__(self, name: str, plan_reference: Callable[[Node], Finish]) -> None:
        self._name, self._plan_reference = name, plan_reference
        self.references: dict[str, Finish] = {}

    def tensor(self, name: str) -> None:
        self.references[name] = self._plan_reference({TAG: "tensor", "name": name})

    def per_rank(self, name: str, world_size: int) -> None:
        self.references[name] = self._plan_reference({TAG: "per_rank", "name": name, "world_size": world_size})

    def key(self, node: Node, depth: int) -> Any:
        if tag_of(node) == "object":
            self.object(node["type"], None)
        return super().key(node, depth)

    def object(self, name: str, value: Any) -> None:
        if name == UNREADABLE:
            raise UnsupportedValueError(f"{self._name!r} holds an entry that cannot be loaded. {value}")
        require_registered(name, self._name)


class _Builder(Decoder):
    """Goes over the same node again, to make its value."""

    def __init__(self, name: str, references: dict[str, Finish]) -> None:
        self._name, self._references = name, references

    def tensor(self, name: str) -> Any:
        return self._references[name]()

    def per_rank(self, name: str, world_size: int) -> Any:
        return self._references[name]()

    def object(self, name: str, value: Any) -> Any:
        return rebuild(name, value, repr(self._name))
