"""Entries of a model that are read into new memory, as `torch.load` would, for the model's own code to load."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from zckpt.engine.load.match.finish import Finish, Unchanged, giving
from zckpt.engine.load.match.matching import Matching, Place, Rule
from zckpt.format.manifest import TensorInfo
from zckpt.format.values import Node
from zckpt.torch.state.modules.entries import Entries
from zckpt.torch.tensors.allocate import empty, empty_dtensor
from zckpt.torch.tensors.describe import DTYPES, is_dtensor
from zckpt.torch.tensors.memory import detached_copy, map_tensors, plain_part


class Staging:
    """Plans the staged entries of one model: those in `names`, and saved ones that only a hook can place."""

    def __init__(
        self, matcher: Matching, own: Entries, saved: Mapping[Hashable, Node], place: Place, names: Sequence[Hashable]
    ) -> None:
        self._matcher, self._own, self._saved, self._place = matcher, own, saved, place
        self._shared: dict[tuple[str, torch.dtype], torch.Tensor] = {}
        self.names = names
        #: What `load_state_dict` is to get, by name. An entry that is Unchanged is to keep its values.
        self.finishes: dict[Hashable, Finish] = {}
        #: Whether a shape is not the model's.
        self.has_other_shapes = False
        for name in names:
            self._stage_own(name)
        self._stage_ties()
        #: The model's entries that the checkpoint lacks.
        self.absent = [name for name in names if name not in self.finishes]
        #: Saved entries that the model does not list, and that a hook may know what to do with.
        self.foreign = [name for name in saved if self._is_for_hooks(name)]
        for name in self.foreign:
            self._stage_foreign(name)

    def values(self) -> dict[Hashable, Any]:
        """The staged entries in their saved order, once they have been read."""
        values = {}
        for name in {**self._saved, **self.finishes}:
            finish = self.finishes.get(name)
            if isinstance(finish, Unchanged):
                values[name] = map_tensors(self._own.values[name], detached_copy)  # hooks may expect every entry
            elif finish is not None:
                values[name] = finish()
        return values

    def _stage_own(self, name: Hashable) -> None:
        matcher, value, place = self._matcher, self._own.values[name], self._place.child(name)
        matcher.claimed.add(place.name)
        if not matcher.selection.takes(place.name):
            self.finishes[name] = matcher.skip(value, place.name)
        elif name in self._saved:
            node = self._saved[name]
            info = matcher.saved.info(node)
            if info is not None and matcher.adapter.is_tensor(value) and plain_part(value) is not None:
                self.finishes[name] = self._stage_tensor(name, node, info, place)
            else:  # extra state, for the most part
                rule = Rule.STATE_DECIDES if name in self._own.own else Rule.SAVED_DECIDES
                self.finishes[name] = matcher.match(map_tensors(value, detached_copy), node, place.under(rule))

    def _stage_tensor(self, name: Hashable, node: Node, info: TensorInfo, place: Place) -> Finish:
        targets, value = self._matcher.targets, self._own.values[name]
        tensor = targets.describe(value, place.name)
        is_same_shape = tensor.shape == info.shape
        self.has_other_shapes |= not is_same_shape
        # A module's own plain tensor is padded later, since a hook may yet resize it.
        can_wait = name in self._own.own and not tensor.is_distributed
        pads_now = not is_same_shape and not can_wait and place.name in self._matcher.selection.pad
        if pads_now:
            staged = detached_copy(value)
        elif is_same_shape or tensor.dtype == info.dtype or place.name in self._matcher.selection.cast:
            staged = self._new_tensor(info, value.dtype, like=value)
        else:  # a placeholder, which says nothing about the dtype either
            staged = self._new_tensor(info, DTYPES[info.dtype], like=value)
        if not targets.fill(targets.describe(staged, place.name), node, place.name, pad=pads_now, is_new=True):
            return Unchanged(value)
        if name in self._own.own and is_same_shape and tensor.is_writable:
            targets.shared_memory.claim(tensor, self._matcher.saved.name_to_read(node))
        return giving(staged)

    def _stage_ties(self) -> None:
        """Formats without ties keep one name of a tied tensor, which stands for the others too."""
        by_tensor = {
            id(self._own.values[name]): finish for name, finish in self.finishes.items() if name in self._own.own
        }
        for name in self.names:
            finish = by_tensor.get(id(self._own.values[name]))
            if name not in self.finishes and finish is not None and not isinstance(finish, Unchanged):
                self.finishes[name] = finish

    def _is_for_hooks(self, name: Hashable) -> bool:
        """Unless the model lacks something that a hook might make of it, another pipeline stage's entry is not."""
        if name in self._own.values or not str(name).startswith(self._own.tree.hooked):
            return False
        selection, full_name = self._matcher.selection, self._place.child(name).name
        if self.absent:  # `include` goes by the model's names, which the hook has yet to give
            return full_name not in selection.exclude
        is_own = self._place.in_per_rank or self._matcher.saved.is_for_every_rank(self._saved[name])
        return is_own and selection.takes(full_name)

    def _stage_foreign(self, name: Hashable) -> None:
        matcher, node, place = self._matcher, self._saved[name], self._place.child(name)
        matcher.claimed.add(place.name)  # until the model's load calls it unexpected
        info = matcher.saved.info(node)
        if info is None:
            self.finishes[name] = matcher.new_value(node, place)
            return
        staged = self._new_tensor(info, DTYPES[info.dtype], like=self._likely_destination(name, info))
        matcher.targets.fill(matcher.targets.describe(staged, place.name), node, place.name, pad=False, is_new=True)
        self.finishes[name] = giving(staged)

    def _likely_destination(self, name: Hashable, info: TensorInfo) -> Any:
        """A foreign tensor must be sharded, or not, like the entry that a hook will make of it."""
        own = self._own.values

        def likeness(candidate: Hashable) -> tuple[bool, bool, bool]:
            is_same_attribute = str(candidate).rpartition(".")[2] == str(name).rpartition(".")[2]
            return is_same_attribute, own[candidate].shape == info.shape, own[candidate].ndim == len(info.shape)

        candidates = [one for one in self.absent if plain_part(own[one]) is not None]
        return own[max(candidates, key=likeness)] if candidates else None

    def _new_tensor(self, info: TensorInfo, dtype: torch.dtype, like: Any) -> torch.Tensor:
        """Of the saved shape, and otherwise of the kind of `like`. Tied entries get one, as from `torch.load`."""
        if is_dtensor(like) and like.ndim == len(info.shape):
            return empty_dtensor(info.shape, info.order, dtype, like, like.placements)
        if (info.path, dtype) not in self._shared:
            self._shared[info.path, dtype] = empty(info.shape, info.order, dtype, getattr(like, "device", "cpu"))
        return self._shared[info.path, dtype]
