"""Match a state with a saved tree, and plan the load without changing anything."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeAlias

from zckpt.engine.adapter import Adapter, Holder
from zckpt.engine.buffers import CastBuffer, Piece
from zckpt.engine.findings import Findings
from zckpt.engine.fresh import Fresh
from zckpt.engine.selection import Selection, renamed
from zckpt.engine.source import Source
from zckpt.engine.tensors import Tensor, unsupported
from zckpt.engine.wrappers import PerRank, RngState
from zckpt.errors import WorldSizeMismatchError
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, elements, empty_mapping, entries, references, tag_of
from zckpt.plan.ownership import is_replicated

# Called once the tensors are in place: completes the load of one value, and returns what belongs where it was.
Finish: TypeAlias = Callable[[], Any]
# "open": the tensors must match, and saved plain values are added. "closed": all entries must match, as a module's.
# "free": the saved structure wins, except over sharded tensors.
Mode: TypeAlias = Literal["open", "closed", "free"]

ABSENT: Any = object()


class Binder:
    def __init__(self, source: Source, adapter: Adapter, selection: Selection, rank: int) -> None:
        self.adapter, self.selection = adapter, selection
        self._source, self._rank = source, rank
        state = source.manifest.state
        self.tree = renamed(state, selection.rename) if selection.rename else state
        self.findings = Findings()
        self.fresh = Fresh(source, adapter)
        #: The state's own tensors, with the saved name and the pieces to fill.
        self.targets: list[tuple[str, Tensor, list[Piece]]] = []
        #: Tensors that are one in the state and two in the checkpoint, with both saved names.
        self.twins: list[tuple[Tensor, str, str]] = []
        #: The names that this rank's state has.
        self.claimed: set[str] = set()
        #: To run after every Finish.
        self.last: list[Finish] = []
        self._saved_name: dict[Hashable, str] = {}
        self._children: dict[Keys, dict[Hashable, Node]] = {}
        self._taken = 0
        self._in_holder = False
        self._shared = True

    def info(self, node: Node) -> TensorInfo | None:
        return self._source.manifest.tensors[node["name"]] if tag_of(node) == "tensor" else None

    def saved_at(self, keys: Keys) -> Node:
        """The saved node at these keys, or None."""
        if not keys:
            return self.tree
        if keys[:-1] not in self._children:
            above = self.saved_at(keys[:-1])
            self._children[keys[:-1]] = entries(above) or dict(enumerate(elements(above) or ()))
        return self._children[keys[:-1]].get(keys[-1])

    def bind_own(self, target: Any, node: Node, keys: Keys, *, is_new: bool) -> None:
        """Load a tensor that a holder has chosen. A new one is not part of the state yet, and is filled early."""
        count = len(self.targets)
        self.bind(target, node, keys, "open")
        if is_new and len(self.targets) > count:
            name, _, pieces = self.targets.pop()
            self.fresh.wanted.append((name, pieces))

    def bind(self, target: Any, node: Node, keys: Keys, mode: Mode) -> Finish:
        name = name_of(keys)
        self.claimed.add(name)
        if keys and name in self.selection.exclude:
            return self._leave(target, self.findings.skipped, name)
        if isinstance(target, PerRank):
            inner = self._per_rank(target.value, node, keys, target.on_reshard)
            return _filling(target, lambda value: setattr(target, "value", value), inner)
        if isinstance(target, RngState):
            return self._rng(target, node, keys)
        if tag_of(node) == "per_rank":
            return self._per_rank(target, node, keys, "refuse")
        if isinstance(target, dict) and entries(node) is not None and self.adapter.holder(target) is None:
            return self._mapping(target, node, keys, mode)
        is_tensor = self.adapter.is_tensor(target)
        if node is not ABSENT and not is_tensor and (holder := self.adapter.holder(target)):
            return self._holder(target, holder, node, keys)
        items = elements(node)
        if type(target) in (list, tuple) and items is not None and len(items) == len(target) and self._has(target):
            return self._sequence(target, items, keys, mode)
        if self.selection.is_partial and entries(node) and not self._has(target):
            return self._part_of(target, node, keys)
        if not self.selection.takes(name):
            return self._leave(target, self.findings.skipped, name)
        if node is ABSENT:
            return self._leave(target, self.findings.missing, name)
        if is_tensor and (info := self.info(node)):
            return self._tensor(target, node["name"], info, name, mode)
        if self._has(target, plain_tensors=mode != "free"):
            return self.mismatch(target, name, f"the state has {_kind(target)}, the checkpoint {_saved_kind(node)}")
        return self.materialize(node, keys)

    def materialize(self, node: Node, keys: Keys) -> Finish:
        """The saved value as a new one."""

        def per_rank(inner: Node) -> Finish:
            value = self._per_rank(None, inner, (inner["name"],), "refuse")
            return lambda: PerRank(value())

        self._taken += 1
        return self.fresh.value(node, name_of(keys), per_rank)

    def mismatch(self, target: Any, name: str, difference: str) -> Finish:
        self.findings.mismatched[name] = difference
        return lambda: _original(target)

    def _leave(self, target: Any, report: list[str], name: str) -> Finish:
        report.append(name)
        return lambda: _original(target)

    def _has(self, value: Any, *, plain_tensors: bool = True) -> bool:
        """Whether the value is or holds something that is loaded in place, and so cannot simply be replaced."""
        if self.adapter.is_tensor(value):
            return plain_tensors or ((tensor := self.adapter.tensor(value, "")) is not None and tensor.is_distributed)
        if isinstance(value, PerRank | RngState) or self.adapter.holder(value):
            return True
        inside = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return any(self._has(item, plain_tensors=plain_tensors) for item in inside)

    def _tensor(self, target: Any, saved: str, info: TensorInfo, name: str, mode: Mode) -> Finish:
        tensor = self.adapter.tensor(target, name)
        assert tensor is not None
        pads = tensor.shape != info.shape and len(tensor.shape) == len(info.shape) and name in self.selection.pad
        fits = pads or tensor.shape == info.shape
        writable = all(buffer.is_writable for _, buffer in tensor.pieces)
        first = self._saved_name.get(tensor.identity)
        is_twin = first is not None and self._source.manifest.tensors[first].path != info.path
        if mode == "free" and not tensor.is_distributed and (not fits or not writable or is_twin):
            self._taken += 1
            value = self.fresh.allocate(saved, tensor.value)
            return lambda: value
        casts = tensor.dtype not in (None, info.dtype)
        drops_part = info.dtype.startswith("complex") and not str(tensor.dtype).startswith("complex")
        if not fits or (casts and (drops_part or name not in self.selection.cast)):
            sides = f"{tensor.dtype}{list(tensor.shape)} in the state, {info.dtype}{list(info.shape)} in the checkpoint"
            return self.mismatch(target, name, sides)
        if not writable:
            raise unsupported(name, "read-only, or broadcast", "Pass a copy that can be written to")
        self._taken += 1
        self.findings.padded += [name] * pads
        self.findings.cast += [name] * casts
        if first is None:
            pieces = list(tensor.pieces)
            if casts:
                pieces = [Piece(box, CastBuffer(buffer, str(tensor.dtype), info.dtype)) for box, buffer in pieces]
            self.targets.append((saved, tensor, pieces))
            if tensor.identity is not None:
                self._saved_name[tensor.identity] = saved
        elif is_twin:
            self.twins.append((tensor, first, saved))
        return lambda: _original(target)

    def _mapping(self, target: dict[Any, Any], node: Node, keys: Keys, mode: Mode) -> Finish:
        saved = entries(node) or {}
        is_top = not keys and bool(target)
        if not is_top and mode != "closed" and not self._has(target):
            mode = "free"
        inner: Mode = "open" if mode == "closed" else mode
        finishes: dict[Hashable, Finish] = {}
        for key, item in target.items():
            is_dropped = mode == "free" and key not in saved and not self._has(item, plain_tensors=False)
            if not (is_dropped and self.selection.takes(name_of((*keys, key)))):
                # A module's extra state is its own affair.
                own: Mode = "free" if mode == "closed" and str(key).endswith("_extra_state") else inner
                finishes[key] = self.bind(item, saved.get(key, ABSENT), (*keys, key), own)
        if extra := [key for key in saved if key not in target]:
            # Leaving out the optimizer is a choice; leaving out one of several tensors is a mismatch.
            lists_tensors = is_top and any(map(self.adapter.is_tensor, target.values()))
            is_sharded = mode == "free" and self._has(target, plain_tensors=False)
            for key in extra:
                name, child = name_of((*keys, key)), saved[key]
                if is_top and not (lists_tensors and self.info(child) and self.selection.takes(name)):
                    self.findings.unasked.append(name)
                elif self._may_add(
                    child, mode, is_sharded, is_placeholder=not self._in_holder and not self._has(target)
                ):
                    before, finish = self._taken, self.bind(None, child, (*keys, key), "free")
                    if self._taken > before:
                        finishes[key] = finish
                else:
                    (self.findings.unexpected if self.selection.takes(name) else self.findings.unasked).append(name)
        order = [key for key in saved if key in finishes] if mode == "free" else []
        finishes = {key: finishes[key] for key in (*order, *finishes)}
        in_place = not self._in_holder and (mode != "free" or not keys or type(target) is type(empty_mapping(node)))

        def finish_all() -> Any:
            values = {key: finish() for key, finish in finishes.items()}
            result = target if in_place else empty_mapping(node)
            if mode == "free":
                result.clear()
            for key, value in values.items():  # `update` would add to a Counter's counts
                result[key] = value
            return result

        return finish_all

    def _may_add(self, node: Node, mode: Mode, is_sharded: bool, is_placeholder: bool) -> bool:
        """Whether a saved entry that the target lacks is this rank's to take. It may be another stage's."""
        inside = list(references(node))
        if mode != "free":
            return mode == "open" and not inside
        if is_placeholder or not inside:
            return True
        manifest = self._source.manifest
        layouts = [manifest.layouts[info.layout] for one in inside if (info := self.info(one))]
        is_own = not self._shared or self.adapter.world_size == 1
        return not is_sharded and (is_own or all(is_replicated(layout, manifest.world_size) for layout in layouts))

    def _part_of(self, target: Any, node: Node, keys: Keys) -> Finish:
        """A saved mapping in place of a plain value, with only the selected entries."""
        before, finish = self._taken, self._mapping(empty_mapping(node), node, keys, "free")
        return finish if self._taken > before else lambda: target

    def _sequence(self, target: Any, items: list[Node], keys: Keys, mode: Mode) -> Finish:
        finishes = [self.bind(item, items[at], (*keys, at), mode) for at, item in enumerate(target)]
        in_place = type(target) is list and not self._in_holder

        def finish_all() -> Any:
            values = [finish() for finish in finishes]
            if in_place:
                target[:] = values
            return target if in_place else type(target)(values)

        return finish_all

    def _holder(self, target: Any, holder: Holder, node: Node, keys: Keys) -> Finish:
        was_in_holder, self._in_holder = self._in_holder, True
        before, mismatches = self._taken, len(self.findings.mismatched)
        contents = holder.bind(self, node, keys)
        self._in_holder = was_in_holder
        is_whole = self.selection.takes(name_of(keys)) and len(self.findings.mismatched) == mismatches
        if self._taken == before and not is_whole:
            return lambda: target
        self._taken += 1
        return _filling(target, holder.restore, contents)

    def _per_rank(self, value: Any, node: Node, keys: Keys, on_reshard: Any) -> Finish:
        """What this rank's value becomes."""
        name = name_of(keys)
        if tag_of(node) != "per_rank":
            return self.bind(value, node, keys, "free")
        saved_name, saved_size = node["name"], node["world_size"]
        if saved_size == self.adapter.world_size:
            was_shared, self._shared = self._shared, False
            finish = self.bind(value, self._source.rank_values(self._rank, name).get(saved_name, ABSENT), keys, "free")
            self._shared = was_shared
            return finish
        if not self.selection.takes(name):
            return self._leave(value, self.findings.skipped, name)
        if on_reshard == "keep":
            return self._leave(value, self.findings.kept, name)
        if on_reshard == "refuse":
            raise WorldSizeMismatchError(
                f"{name!r} has one value for each of {saved_size} ranks, and there are now {self.adapter.world_size}. "
                "Wrap it as zckpt.PerRank(value, on_reshard='keep') to keep its current value, or give on_reshard a "
                "function that makes this rank's value from the list of the saved ones."
            )
        self._source.load_parts({part.rank: name for part in self._source.manifest.parts if part.rank < saved_size})
        nodes = [self._source.rank_values(rank, name).get(saved_name) for rank in range(saved_size)]
        saved = self.materialize(nodes, keys)
        merged = self.fresh.later(lambda: on_reshard(saved()))
        if holder := self.adapter.holder(value):
            return _filling(value, holder.restore, merged)
        return merged

    def _rng(self, target: RngState, node: Node, keys: Keys) -> Finish:
        before = self._taken
        state = self._per_rank(None, node, keys, "keep")
        if self._taken > before:
            self.last.append(lambda: self.adapter.set_rng_state(state()))
        return lambda: target


def _filling(target: Any, fill: Callable[[Any], None], contents: Finish) -> Finish:
    """The target stays where it is, and takes in the contents."""

    def finish() -> Any:
        fill(contents())
        return target

    return finish


def _original(target: Any) -> Any:
    return target.value if isinstance(target, Tensor) else target


def _kind(value: Any) -> str:
    size = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return f"a {type(_original(value)).__name__}{size}"


def _saved_kind(node: Node) -> str:
    if (items := elements(node)) is not None:
        return f"a list of {len(items)}"
    return "a mapping" if entries(node) is not None else "a tensor" if tag_of(node) == "tensor" else "a plain value"
