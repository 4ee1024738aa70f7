"""Match a state with a saved tree, and plan the load without changing anything."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, TypeAlias

from zckpt.engine.chunks.source import Source
from zckpt.engine.load.findings import Findings
from zckpt.engine.load.fresh import Fresh
from zckpt.engine.load.renaming import renamed
from zckpt.engine.load.selection import Selection
from zckpt.engine.load.ties import Ties
from zckpt.engine.state.adapter import SCALARS, Adapter, Holder, registered_contents
from zckpt.engine.state.buffers import CastBuffer, Piece
from zckpt.engine.state.finish import Finish, Unchanged, all_unchanged, filling, original
from zckpt.engine.state.tensors import Tensor, unsupported
from zckpt.engine.state.wrappers import PerRank, RngState
from zckpt.errors import UsageError, WorldSizeMismatchError
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys, name_of
from zckpt.format.registry import registration_of
from zckpt.format.values import Node, elements, empty_mapping, entries, references, tag_of
from zckpt.plan.ownership import is_replicated

# "open": the tensors must match, and saved plain values are added. "closed": all entries must match, as a module's.
# "free": the saved structure wins, except over sharded tensors.
Mode: TypeAlias = Literal["open", "closed", "free"]

#: Stands for the node of an entry that the checkpoint lacks.
ABSENT: Any = object()


class Binder:
    """Each `bind` method pairs a value of the state, the target, with a saved node, and returns its Finish."""

    def __init__(self, source: Source, adapter: Adapter, selection: Selection, rank: int) -> None:
        self.adapter, self.selection = adapter, selection
        self._source, self._rank = source, rank
        state = source.manifest.state
        self.tree = renamed(state, selection.rename) if selection.rename else state
        self.findings = Findings()
        self.fresh = Fresh(source, adapter)
        self.ties = Ties(source)
        #: The state's own tensors, with the saved name and the pieces to fill.
        self.targets: list[tuple[str, Tensor, list[Piece]]] = []
        #: The names that this rank's state has.
        self.claimed: set[str] = set()
        self._unsaved: dict[str, Tensor] = {}
        self._generators: list[Finish] = []
        self._children: dict[Keys, dict[Hashable, Node]] = {}
        self._in_holder = self._in_per_rank = False

    def bind_state(self, state: dict[Any, Any]) -> Callable[[], None]:
        self.adapter.scan(state, ())
        finish = self.bind(state, self.tree, (), "open")
        # Formats without ties keep one name of a tied tensor, which fills the others too.
        self.findings.missing += [name for name, tensor in self._unsaved.items() if not self.ties.is_filled(tensor)]
        self.findings.used_patterns = sorted(self.selection.include.used)

        def finish_all() -> None:
            finish()
            for generators in self._generators:  # last, since `load_state_dict` methods may draw from them
                self.adapter.set_rng_state(generators())

        return finish_all

    def bind(self, target: Any, node: Node, keys: Keys, mode: Mode) -> Finish:
        name = name_of(keys)
        self.claimed.add(name)
        if keys and name in self.selection.exclude:
            return self.skip(target, name)
        if isinstance(target, RngState):
            return self._bind_rng(target, node, keys)
        if isinstance(target, PerRank):
            value = self._bind_per_rank(target.value, node, keys, target.on_reshard)
            return filling(target, lambda loaded: setattr(target, "value", loaded), value)
        if tag_of(node) == "per_rank":
            return self._bind_per_rank(target, node, keys, "refuse")
        is_tensor = self.adapter.is_tensor(target)
        if not is_tensor and node is not ABSENT and (finish := self._bind_container(target, node, keys, mode)):
            return finish
        if not self.selection.takes(name):
            return self.skip(target, name)
        if node is ABSENT:
            if is_tensor:
                self._unsaved[name] = self._describe(target, name)
            else:
                self.findings.missing.append(name)
            return Unchanged(target)
        if is_tensor and tag_of(node) == "tensor":
            return self._bind_tensor(target, node["name"], name, mode)
        if self._is_pinned(target, plain_tensors=mode != "free"):
            return self.mismatch(target, name, f"the state has {_kind(target)}, the checkpoint {saved_kind(node)}")
        return self._materialize(node, keys)

    def skip(self, target: Any, name: str) -> Finish:
        self.findings.skipped.append(name)
        return Unchanged(target)

    def mismatch(self, target: Any, name: str, difference: str) -> Finish:
        self.findings.mismatched[name] = difference
        return Unchanged(target)

    def surplus(self, name: str) -> None:
        """Note a saved entry that the state lacks. Unless it is this rank's own, it may be another stage's."""
        if not self.selection.takes(name):
            self.findings.unasked.append(name)
        else:
            (self.findings.unexpected if self._in_per_rank else self.findings.unclaimed).append(name)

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

    def fill(self, target: Any, saved: str, name: str, *, pad: bool, is_new: bool) -> None:
        """Load into a tensor that a holder has chosen. A new one is not part of the state yet, and is filled early."""
        self.claimed.add(name)
        self._fill(self._describe(target, name), saved, name, pad=pad, is_new=is_new)

    def _describe(self, target: Any, name: str) -> Tensor:
        tensor = self.adapter.tensor(target, name)
        assert tensor is not None
        return tensor

    def _bind_tensor(self, target: Any, saved: str, name: str, mode: Mode) -> Finish:
        tensor = self._describe(target, name)
        pad = name in self.selection.pad
        if mode == "free" and not tensor.is_distributed:
            fits = _fits(tensor, self._source.manifest.tensors[saved], pad)
            if not fits or not _is_writable(tensor) or self.ties.is_twin(tensor, saved):
                value = self.fresh.allocate(saved, tensor.value)
                return lambda: value
        return (lambda: original(target)) if self._fill(tensor, saved, name, pad=pad) else Unchanged(target)

    def _fill(self, tensor: Tensor, saved: str, name: str, *, pad: bool, is_new: bool = False) -> bool:
        """Plan to fill a tensor, or note why that cannot be done."""
        info = self._source.manifest.tensors[saved]
        casts = tensor.dtype not in (None, info.dtype)
        drops_imaginary = info.dtype.startswith("complex") and not str(tensor.dtype).startswith("complex")
        if not _fits(tensor, info, pad) or (casts and (drops_imaginary or name not in self.selection.cast)):
            own, other = f"{tensor.dtype}{list(tensor.shape)}", f"{info.dtype}{list(info.shape)}"
            self.findings.mismatched[name] = f"{own} in the state, {other} in the checkpoint"
            return False
        if not _is_writable(tensor):
            raise unsupported(name, "read-only, or broadcast", "Pass a copy that can be written to")
        pieces = list(tensor.pieces)
        if tensor.shape != info.shape:
            self.findings.padded.append(name)
        if casts:
            self.findings.cast.append(name)
            pieces = [Piece(box, CastBuffer(buffer, str(tensor.dtype), info.dtype)) for box, buffer in pieces]
        if self.ties.claim(tensor, saved):
            if is_new:
                self.fresh.wanted.append((saved, pieces))
            else:
                self.targets.append((saved, tensor, pieces))
        return True

    def _materialize(self, node: Node, keys: Keys) -> Finish:
        """The saved value as a new one."""

        def per_rank(inner: Node) -> Finish:
            value = self._bind_per_rank(None, inner, (inner["name"],), "refuse")
            return lambda: PerRank(value())

        return self.fresh.value(node, name_of(keys), per_rank)

    def _is_pinned(self, value: Any, *, plain_tensors: bool = True) -> bool:
        """Whether the value is or holds something that is loaded in place, and so cannot simply be replaced."""
        if type(value) in SCALARS:
            return False
        if self.adapter.is_tensor(value):
            return plain_tensors or self.adapter.is_distributed(value)
        if isinstance(value, PerRank | RngState) or self.adapter.holder(value):
            return True
        if isinstance(value, dict | list | tuple):
            inside = value.values() if isinstance(value, dict) else value
            return any(self._is_pinned(item, plain_tensors=plain_tensors) for item in inside)
        return self._is_pinned(registered_contents(value), plain_tensors=plain_tensors)

    def _bind_container(self, target: Any, node: Node, keys: Keys, mode: Mode) -> Finish | None:
        """None unless the target is loaded member by member."""
        if holder := self.adapter.holder(target):
            with self._inside_holder():
                return filling(target, holder.restore, holder.bind(self, node, keys))
        if tag_of(node) == "object":
            return self._bind_object(target, node, keys)
        if (saved := entries(node)) is not None:
            if isinstance(target, dict):
                return self._bind_mapping(target, node, saved, keys, mode)
            if saved and self.selection.is_partial and not self._is_pinned(target):
                selected = self._bind_mapping(empty_mapping(node), node, saved, keys, "free")
                return Unchanged(target) if isinstance(selected, Unchanged) else selected
        items = elements(node)
        if type(target) in (list, tuple) and items is not None and len(items) == len(target):
            return self._bind_sequence(target, items, keys, mode) if self._is_pinned(target) else None
        return None

    @contextlib.contextmanager
    def _inside_holder(self) -> Iterator[None]:
        """The containers that an object hands out may be its live ones, which only it may change."""
        before, self._in_holder = self._in_holder, True
        yield
        self._in_holder = before

    def _bind_object(self, target: Any, node: Node, keys: Keys) -> Finish | None:
        """An object of a registered type is built anew, around the tensors and modules that the old one has."""
        registration, contents = registration_of(target), registered_contents(target)
        if registration is None or registration.name != node["type"] or not self._is_pinned(contents):
            return None
        with self._inside_holder():
            finish = self.bind(contents, node["value"], keys, "free")
        return Unchanged(target) if isinstance(finish, Unchanged) else lambda: registration.decode(finish())

    def _bind_mapping(
        self, target: dict[Any, Any], node: Node, saved: dict[Hashable, Node], keys: Keys, mode: Mode
    ) -> Finish:
        is_top, is_placeholder = not keys and bool(target), not self._is_pinned(target)
        if is_placeholder and not is_top and mode != "closed":
            mode = "free"
        finishes: dict[Hashable, Finish] = {}
        for key, item in target.items():
            is_obsolete = mode == "free" and key not in saved and not self._is_pinned(item, plain_tensors=False)
            if not (is_obsolete and self.selection.takes(name_of((*keys, key)))):
                finishes[key] = self.bind(item, saved.get(key, ABSENT), (*keys, key), _inner_mode(mode, key))
        has_dropped = len(finishes) < len(target)
        extra = {key: child for key, child in saved.items() if key not in target}
        if is_top:
            self._note_top_level(target, extra)
        elif extra:
            finishes |= self._bind_extra(target, extra, keys, mode, is_placeholder and not self._in_holder)
        is_wanted_empty = not finishes and not saved and self.selection.takes(name_of(keys))
        if all_unchanged(finishes.values()) and not has_dropped and not is_wanted_empty:
            return Unchanged(target)
        if mode == "free":
            finishes = {key: finishes[key] for key in saved if key in finishes} | finishes
        blank = empty_mapping(node)
        in_place = not self._in_holder and (mode != "free" or not keys or type(target) is type(blank))

        def finish_all() -> Any:
            values = {key: finish() for key, finish in finishes.items()}
            result = target if in_place else blank
            if mode == "free":
                result.clear()
                if hasattr(blank, "_metadata") and type(result) is type(blank):
                    vars(result).update(vars(blank))
            for key, value in values.items():  # `update` would add to a Counter's counts
                result[key] = value
            return result

        return finish_all

    def _note_top_level(self, state: dict[Any, Any], extra: dict[Hashable, Node]) -> None:
        """Leaving out the optimizer is a choice; leaving out one of several tensors is a mismatch."""
        lists_tensors = any(map(self.adapter.is_tensor, state.values()))
        for key, child in extra.items():
            (self.surplus if lists_tensors and self.info(child) else self.findings.unasked.append)(str(key))

    def _bind_extra(
        self, target: dict[Any, Any], extra: dict[Hashable, Node], keys: Keys, mode: Mode, wants_all: bool
    ) -> dict[Hashable, Finish]:
        """Of the saved entries that a mapping lacks, those that it gains."""
        takes_whole_tensors = mode == "free" and not self._is_pinned(target, plain_tensors=False)
        gained: dict[Hashable, Finish] = {}
        for key, child in extra.items():
            inside = list(references(child))
            is_plain = not inside and mode != "closed"
            if not (is_plain or (takes_whole_tensors and (wants_all or all(map(self._is_for_this_rank, inside))))):
                self.surplus(name_of((*keys, key)))
                continue
            blank = PerRank(None) if tag_of(child) == "per_rank" else None  # so that it can be saved again
            if not isinstance(finish := self.bind(blank, child, (*keys, key), "free"), Unchanged):
                gained[key] = finish
        return gained

    def _is_for_this_rank(self, reference: Node) -> bool:
        """A tensor that was sharded, or that only some ranks had, is not for every rank to take whole."""
        manifest, info = self._source.manifest, self.info(reference)
        if info is None or self._in_per_rank or self.adapter.world_size == 1:
            return True
        return is_replicated(manifest.layouts[info.layout], manifest.world_size)

    def _bind_sequence(self, target: Any, items: list[Node], keys: Keys, mode: Mode) -> Finish:
        finishes = [self.bind(item, items[at], (*keys, at), mode) for at, item in enumerate(target)]
        if all_unchanged(finishes):
            return Unchanged(target)
        if type(target) is list and not self._in_holder:
            return filling(target, lambda values: target.__setitem__(slice(None), values), _listing(finishes))
        return lambda: type(target)(_listing(finishes)())

    def _bind_per_rank(self, value: Any, node: Node, keys: Keys, on_reshard: Any) -> Finish:
        """What this rank's value becomes."""
        name = name_of(keys)
        if tag_of(node) != "per_rank":
            return self.bind(value, node, keys, "free")
        saved_name, saved_size = node["name"], node["world_size"]
        if saved_size == self.adapter.world_size:
            before, self._in_per_rank = self._in_per_rank, True
            finish = self.bind(value, self._source.rank_values(self._rank, name).get(saved_name, ABSENT), keys, "free")
            self._in_per_rank = before
            return finish
        if not self.selection.takes(name):
            return self.skip(value, name)
        if on_reshard == "keep":
            self.findings.kept.append(name)
            return Unchanged(value)
        if on_reshard == "refuse":
            raise WorldSizeMismatchError(
                f"{name!r} has one value for each of {saved_size} ranks, and there are now {self.adapter.world_size}. "
                "Wrap it as zckpt.PerRank(value, on_reshard='keep') to keep its current value, or give on_reshard a "
                "function that makes this rank's value from the list of the saved ones."
            )
        return self._bind_merged(value, node, keys, on_reshard)

    def _bind_merged(self, value: Any, node: Node, keys: Keys, merge: Callable[[list[Any]], Any]) -> Finish:
        name, size, holder = name_of(keys), node["world_size"], self.adapter.holder(value)
        if not _takes_merged(holder) or (holder is None and self._is_pinned(value, plain_tensors=False)):
            raise UsageError(
                f"The result of a merge function cannot be put into {name!r}, which is or holds an optimizer, a shard "
                "or several objects. Give each object a PerRank of its own, or use on_reshard='keep'."
            )
        self._source.load_parts({part.rank: name for part in self._source.manifest.parts if part.rank < size})
        saved = self._materialize(
            [self._source.rank_values(rank, name).get(node["name"]) for rank in range(size)], keys
        )
        merged = self.fresh.later(lambda: merge(saved()))
        return filling(value, holder.restore, merged) if holder else merged

    def _bind_rng(self, target: RngState, node: Node, keys: Keys) -> Finish:
        name, own = name_of(keys), node
        if tag_of(node) == "per_rank":
            is_same_size = node["world_size"] == self.adapter.world_size and self.selection.takes(name)
            own = self._source.rank_values(self._rank, name).get(node["name"], ABSENT) if is_same_size else ABSENT
        if own is not ABSENT and self.selection.takes(name) and not {"python", "numpy"} <= set(entries(own) or ()):
            return self.mismatch(target, name, f"the state has an RngState, the checkpoint {saved_kind(own)}")
        generators = self._bind_per_rank(None, node, keys, "keep")
        if not isinstance(generators, Unchanged):
            self._generators.append(generators)
        return Unchanged(target)


def _inner_mode(mode: Mode, key: Hashable) -> Mode:
    if mode != "closed":
        return mode
    return "free" if str(key).endswith("_extra_state") else "open"  # a module's extra state is its own affair


def _listing(finishes: list[Finish]) -> Finish:
    return lambda: [finish() for finish in finishes]


def _takes_merged(holder: Holder | None) -> bool:
    return holder is None or holder.groups_key is None


def _fits(tensor: Tensor, info: TensorInfo, pad: bool) -> bool:
    return tensor.shape == info.shape or (pad and len(tensor.shape) == len(info.shape))


def _is_writable(tensor: Tensor) -> bool:
    return all(buffer.is_writable for _, buffer in tensor.pieces)


def _kind(value: Any) -> str:
    size = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return f"a {type(original(value)).__name__}{size}"


def saved_kind(node: Node) -> str:
    if (items := elements(node)) is not None:
        return f"a list of {len(items)}"
    return "a mapping" if entries(node) is not None else "a tensor" if tag_of(node) == "tensor" else "a plain value"
