"""Saved values for which the state has no memory: they are built anew, before the state is touched."""

from collections.abc import Callable, Sequence
from typing import Any

from zckpt.engine.chunks.source import Source
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.buffers import Piece
from zckpt.errors import UnsupportedValueError
from zckpt.format.registry import BY_NAME, rebuild
from zckpt.format.values import Decoder, Node
from zckpt.plan.boxes import whole


class Fresh:
    def __init__(self, source: Source, adapter: Adapter) -> None:
        self._source, self._adapter = source, adapter
        self._by_path: dict[str, Any] = {}
        self._builders: list[Callable[[], None]] = []
        #: The pieces of new tensors, by saved name. They must be filled before `build`.
        self.wanted: list[tuple[str, Sequence[Piece]]] = []

    def allocate(self, name: str, like: Any = None) -> Any:
        """Room for a whole saved tensor. Tied names get the same."""
        info = self._source.manifest.tensors[name]
        if info.path not in self._by_path:
            self._source.require_backing(name, [whole(info.shape)], info.nbytes)
            value = self._by_path[info.path] = self._adapter.allocate(info, like)
            tensor = self._adapter.tensor(value, name)
            assert tensor is not None
            self.wanted.append((name, tensor.pieces))
        return self._by_path[info.path]

    def later(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """Have `build` call `make`; the result then gives what it made."""
        made: list[Any] = []
        self._builders.append(lambda: made.append(make()))
        return lambda: made[0]

    def value(self, node: Node, name: str, per_rank: Callable[[Node], Callable[[], Any]]) -> Callable[[], Any]:
        """Plan the value of a node. `per_rank` plans that of a per-rank node inside it."""
        if not isinstance(node, dict | list):
            return lambda: node
        decoder = _Builder(self, name, per_rank)
        decoder.decode(node)
        decoder.is_rehearsal = False
        return self.later(lambda: decoder.decode(node))

    def build(self) -> None:
        for builder in self._builders:
            builder()


class _Builder(Decoder):
    """Goes over a node twice: to allocate and to find what cannot be built, and then to build."""

    def __init__(self, fresh: Fresh, name: str, per_rank: Callable[[Node], Callable[[], Any]]) -> None:
        self._fresh, self._name, self._plan_per_rank = fresh, name, per_rank
        self._per_rank: dict[str, Callable[[], Any]] = {}
        self.is_rehearsal = True

    def tensor(self, name: str) -> Any:
        return self._fresh.allocate(name)

    def per_rank(self, name: str, world_size: int) -> Any:
        if self.is_rehearsal:
            self._per_rank[name] = self._plan_per_rank({"$": "per_rank", "name": name, "world_size": world_size})
            return None
        return self._per_rank[name]()

    def key(self, node: Node, depth: int) -> Any:
        if self.is_rehearsal and isinstance(node, dict) and node.get("$") == "object":
            self.object(node["type"], None)
        return super().key(node, depth)

    def object(self, name: str, value: Any) -> Any:
        if name not in BY_NAME:
            remedy = "Import torch" if name.startswith("torch.") else "Register it with zckpt.register_type"
            raise UnsupportedValueError(
                f"{self._name!r} holds an object of the type {name!r}, which is unknown here. "
                f"{remedy} before loading, or exclude that entry."
            )
        return None if self.is_rehearsal else rebuild(name, value, repr(self._name))
