"""The rule for modules: the checkpoint must have the same entries, or ones that the module's own load accepts."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from zckpt.engine.load.match.findings import some
from zckpt.engine.load.match.finish import Finish, Unchanged, all_unchanged, giving
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.engine.load.match.saved import ABSENT, saved_kind
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.tensors import Tensor, unsupported
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, empty_mapping, entries
from zckpt.torch import internals
from zckpt.torch.state.deepspeed.saved import weights_for_module
from zckpt.torch.state.modules.custom_load import CustomLoad
from zckpt.torch.state.modules.entries import Entries
from zckpt.torch.state.modules.meta import MetaTensors
from zckpt.torch.state.modules.saved_names import without_wrapper_names
from zckpt.torch.state.modules.staging import Staging
from zckpt.torch.state.modules.tree import ModuleTree
from zckpt.torch.tensors.memory import detached_copy, map_tensors, storage_key
from zckpt.torch.tensors.subclasses.inner import is_subclass


class ModuleHolder(MatchingHolder):
    """A model, which lies at `keys` in the state. Its `state_dict` is called once, when this is made."""

    def __init__(self, module: nn.Module, keys: Keys, adapter: Adapter, meta: MetaTensors | None = None) -> None:
        super().__init__(module)
        self._meta = meta or MetaTensors()
        self._keys, self._adapter = keys, adapter
        self.entries = Entries(ModuleTree(module).unwrapped(), keys)

    def known_keys(self) -> Mapping[Hashable, Any]:
        return self.entries.values

    def objects(self) -> list[Any]:
        return [self.owner, self.entries.values]

    def is_stateless(self) -> bool:
        return not self.entries.values

    def contents(self) -> Any:
        contents = OrderedDict(self.entries.values)
        for name, value in contents.items():
            tensor = self._adapter.tensor(value, name_of((*self._keys, name)))
            if tensor is not None:
                contents[name] = tensor
                if not tensor.is_distributed and isinstance(name, str):
                    self._declare_replicas(tensor, name)
        versions = self.entries.versions()
        if versions:
            versions.update(self.entries.versions_under_wrappers())
            internals.set_module_versions(contents, versions)
        return contents

    def _declare_replicas(self, tensor: Tensor, name: str) -> None:
        """Say what it means that several ranks hold an entry. Without a word, they are compared."""
        member, attribute = self.entries.own.get(name) or self.entries.tree.locate_clean(name)
        if attribute in internals.buffers(member.module):
            # Running statistics drift apart as they are meant to, and DDP takes rank 0's buffers in any case.
            tensor.lowest = True
            tensor.keeps_rank_copies = not (internals.is_norm(member.module) or member.is_broadcast(attribute))
        elif isinstance(tensor.value, nn.Parameter):
            tensor.copies = member.ddp_copies()

    def restore(self, contents: Any) -> None:
        self.entries.load(contents, internals.module_versions(contents) or self.entries.versions())

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        """A module's own tensors are filled in place. What its own code wants to see goes through `CustomLoad`."""
        node = weights_for_module(matcher, node, place)
        if entries(node) is None:
            return matcher.mismatch(None, place.name, f"the state has a module, the checkpoint {saved_kind(node)}")
        if self.entries.tree.root is not self.owner and self._was_saved_through_wrappers(matcher, node):
            self.entries = Entries(ModuleTree(self.owner), self._keys)
        place, own = place.under(Rule.STATE_DECIDES), self.entries
        node = without_wrapper_names(node, own)
        saved, versions = entries(node) or {}, internals.module_versions(empty_mapping(node))
        self._refuse_meta_tensors(matcher, place)
        self._warn_of_lost_ties(matcher, saved, place)
        if own.fsdp1_wrappers:
            return self._match_fsdp1(matcher, saved, versions, place)
        values = {name: value for name, value in own.values.items() if not self._is_newer(name, saved, versions)}
        staged = self._staged_names()
        if not staged and not own.tree.hooked:
            finishes = _match_by_name(matcher, values, saved, place)
            return Unchanged(None) if all_unchanged(finishes.values()) else giving(None)
        marked = self._mark_new_memory(matcher, staged, place)
        staging = Staging(matcher, own, saved, place, [name for name in values if name in staged])
        in_place = {name: value for name, value in values.items() if name not in staged}
        others = {name: child for name, child in saved.items() if name not in staging.finishes}
        finishes = _match_by_name(matcher, in_place, others, place)
        return CustomLoad(matcher, own, staging, place, versions, marked).plan(finishes.values())

    def _mark_new_memory(self, matcher: Matching, staged: set[Hashable], place: Place) -> dict[str, torch.Tensor]:
        """The former meta tensors that only the model's own load can fill. Any others must be filled in place."""
        own, tensors = self.entries, {}
        for member in own.tree.members:
            for attribute, tensor in internals.own_tensors(member.module).items():
                name = member.clean + attribute
                is_unlisted = isinstance(tensor, nn.Parameter) and name not in own.values
                if (name in staged or is_unlisted) and matcher.selection.takes(place.child(name).name):
                    tensors[name] = tensor
        return self._meta.leave_to_module(tensors)

    def _was_saved_through_wrappers(self, matcher: Matching, node: Node) -> bool:
        """Whether the model's overrides had no say in the save: so with format 1.0, and with a wrapper's own keys."""
        prefix = ModuleTree(self.owner).by_clean[""].raw
        has_prefix = bool(prefix) and all(str(name).startswith(prefix) for name in entries(node) or ())
        return has_prefix or matcher.saved.source.manifest.format_version == "1.0"

    def _staged_names(self) -> set[Hashable]:
        """The entries that cannot be filled in place.

        Those are the ones that a load hook sees; those that are not a module's own tensor, such as extra state; and
        those that share memory with either, since torch's order then decides what the memory ends with.
        """
        own = self.entries
        staged = {
            name
            for name, value in own.values.items()
            if name not in own.own or str(name).startswith(own.tree.hooked) or not self._fills_in_place(value)
        }
        if staged:
            storages = {storage_key(own.values[name]) for name in staged} - {None}
            staged.update(name for name, value in own.values.items() if storage_key(value) in storages)
        return staged

    def _fills_in_place(self, value: Any) -> bool:
        return self._adapter.is_tensor(value) or is_subclass(value)

    def _match_fsdp1(self, matcher: Matching, saved: Mapping[Hashable, Node], versions: Any, place: Place) -> Finish:
        """FSDP1 hands out copies, and takes them back in a load that needs every entry and every rank."""
        finishes = _match_by_name(matcher, map_tensors(self.entries.values, detached_copy), saved, place)
        if all_unchanged(finishes.values()):
            return Unchanged(None)
        return lambda: self.entries.load({name: finish() for name, finish in finishes.items()}, versions)

    def _is_newer(self, name: Hashable, saved: Mapping[Hashable, Node], versions: Mapping[str, Any]) -> bool:
        """Whether an entry is younger than the checkpoint, so that torch's load does without it."""
        if name in saved or name not in self.entries.own:
            return False
        member, attribute = self.entries.own[name]
        version = versions.get(member.clean[:-1], {}).get("version") or 1
        return internals.is_norm(member.module) and attribute == "num_batches_tracked" and version < 2

    def _refuse_meta_tensors(self, matcher: Matching, place: Place) -> None:
        for name in self.entries.own:
            if self.entries.values[name].is_meta and matcher.selection.takes(place.child(name).name):
                raise unsupported(place.child(name).name, "a meta tensor", self._advice_on_meta())

    def _advice_on_meta(self) -> str:
        """Unlike `device=`, `to_empty` leaves garbage in what no load fills, and makes two of a tied parameter."""
        unsaved, tied, first_names = [], [], dict[int, str]()
        for member in self.entries.tree.members:
            for attribute, buffer in internals.buffers(member.module).items():
                if buffer is not None and member.clean + attribute not in self.entries.values:
                    unsaved.append(member.clean + attribute)
        for name, (member, attribute) in self.entries.own.items():
            first = first_names.setdefault(id(self.entries.values[name]), member.clean + attribute)
            if first != name:
                tied.append(f"{name} = {first}")
        advice = "Pass device=, such as device='cpu'. Or give the model memory first, as module.to_empty(...) does"
        if unsaved:
            advice += f". Then compute the buffers {some(unsaved)} anew: no checkpoint has them, and they hold garbage"
        if tied:
            advice += f". Also tie {some(tied)} again, since to_empty unties parameters"
        return advice

    def _warn_of_lost_ties(self, matcher: Matching, saved: Mapping[Hashable, Node], place: Place) -> None:
        first_names: dict[str, Hashable] = {}
        lost = []
        for name, value in self.entries.values.items():
            info = matcher.saved.info(saved.get(name))
            if info is None or not isinstance(value, nn.Parameter):
                continue
            first = first_names.setdefault(info.path, name)
            other = self.entries.values[first]
            if other is value or storage_key(other) == storage_key(value):
                continue
            names = [place.child(name).name, place.child(first).name]
            if all(map(matcher.selection.takes, names)):
                lost.append(" = ".join(names))
        if lost:
            matcher.findings.warnings.append(
                f"The checkpoint has the ties {some(lost)}, which the model lacks. The values are loaded, but will "
                "drift apart in training. If they should be tied, tie them before the optimizer is made."
            )


def _match_by_name(
    matcher: Matching, own: Mapping[Hashable, Any], saved: Mapping[Hashable, Node], place: Place
) -> dict[Hashable, Finish]:
    """Both sides must have the same entries. Only extra state is free to take another structure."""
    finishes = {}
    for name, value in own.items():
        child = place.child(name)
        if child.name.endswith(internals.EXTRA_STATE):
            child = child.under(Rule.SAVED_DECIDES)
        finishes[name] = matcher.match(value, saved.get(name, ABSENT), child)
    for name in saved:
        if name not in own:
            matcher.surplus(place.child(name))
    return finishes
