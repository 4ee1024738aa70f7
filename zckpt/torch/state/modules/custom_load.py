"""The load of a model that has code of its own for it: load hooks, overrides, extra state or `state_dict` hooks.

That code may swap, rename, resize, add, drop or split entries. So names and shapes cannot be matched beforehand, and it
must not be handed the model's own tensors. Its entries are staged instead, and `load_state_dict` runs once, as a trial,
with torch deciding what is missing or unexpected. The entries that such code never sees have been filled in place by
then, and stand for themselves in the call.

`exclude` and `pad` apply at the last moment, when a module's hooks have had their turn and torch is about to copy.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from zckpt.engine.load.match.findings import some
from zckpt.engine.load.match.finish import Finish, Unchanged, all_unchanged
from zckpt.engine.load.match.matching import Matching, Place
from zckpt.engine.load.trials import Trial
from zckpt.errors import StateMismatchError
from zckpt.torch import internals
from zckpt.torch.state.backup import ObjectBackup
from zckpt.torch.state.modules.entries import Entries
from zckpt.torch.state.modules.meta import advice, is_marked
from zckpt.torch.state.modules.staging import Staging
from zckpt.torch.tensors.describe import is_dtensor
from zckpt.torch.tensors.memory import detached_copy, has_values, map_tensors, storage_key


class _Copy(NamedTuple):
    """One of a module's tensors, and the values that torch is about to copy into it."""

    name: str
    own: torch.Tensor
    incoming: torch.Tensor


class CustomLoad:
    """One load of one model. `versions` are the saved ones of its modules; `marked` are its former meta tensors."""

    def __init__(
        self,
        matcher: Matching,
        own: Entries,
        staging: Staging,
        place: Place,
        versions: Mapping[str, Any],
        marked: Mapping[str, torch.Tensor],
    ) -> None:
        self._marked = marked
        self._matcher, self._own, self._staging, self._place, self._versions = matcher, own, staging, place, versions
        hooked = own.tree.hooked
        owners = {own.tree.locate_clean(str(name))[0].clean for name in staging.names}
        #: The members whose load is more than a copy of each tensor onto itself.
        self._members = [one for one in own.tree.members if one.clean in owners or one.clean.startswith(hooked)]

    def plan(self, in_place: Iterable[Finish]) -> Finish:
        """The Finish of the whole model, given those of the entries that are filled in place."""
        staging = self._staging
        is_empty = not self._own.values and self._matcher.selection.takes(self._place.name)
        has_work = staging.absent or is_empty or self._marked
        if all_unchanged([*in_place, *staging.finishes.values()]) and not has_work:
            return Unchanged(None)
        may_refuse = self._has_other_versions() or staging.absent or staging.foreign or staging.has_other_shapes
        may_refuse = may_refuse or not all(map(self._has_saved_values, self._marked))
        trial = Trial(self._place.name, self._rehearse if may_refuse else None)
        return self._matcher.as_trial(trial, lambda: self._load(staging.values()))

    def _has_saved_values(self, name: str) -> bool:
        return name in self._staging.finishes and not isinstance(self._staging.finishes[name], Unchanged)

    def _has_other_versions(self) -> bool:
        """Also warns where a module that tells versions apart will not learn which one was saved."""
        own_versions = self._own.versions()
        modules = {one.clean[:-1]: one.module for one in self._members if one.clean[:-1] in own_versions}
        paths = [path for path, module in modules.items() if internals.customizes_loading(module)]
        unknown = [
            path or self._place.name
            for path in paths
            if path not in self._versions and internals.has_older_versions(modules[path])
        ]
        if unknown and not self._staging.foreign:
            self._matcher.findings.warnings.append(
                f"The checkpoint does not say which version of the modules {some(unknown)} in {self._place.name!r} "
                "saved it. As with torch's own load, they will take it for their oldest, and may convert it. "
                "Save the module, or its state_dict as it comes, to keep the versions."
            )
        return any(self._versions.get(path) != own_versions[path] for path in paths)

    def _rehearse(self, is_read: bool) -> None:
        """Extra state is left out of it: the model gets its own back."""
        own = {name: self._own.values[name] for name in self._staging.names}
        copies = {}
        for name, value in self._staging.values().items():
            if name in own and str(name).endswith(internals.EXTRA_STATE):
                copies[name] = map_tensors(own[name], detached_copy)
            else:
                copies[name] = map_tensors(value, detached_copy if is_read else torch.zeros_like)
        undo = ObjectBackup(
            [own, dict(self._marked), *(member.module for member in self._members)], with_children=False
        ).take()
        try:
            self._load(copies)
        finally:
            undo()

    def _load(self, staged: dict[Hashable, Any]) -> None:
        """Where all of the model is asked for, torch judges the keys. Otherwise they are taken from it, and noted."""
        staged_names = set(self._staging.names)
        in_place = {name: value for name, value in self._own.values.items() if name not in staged_names}
        selection, is_alone = self._matcher.selection, self._matcher.adapter.world_size == 1
        may_have_others_entries = bool(self._staging.foreign) and (selection.is_partial or not is_alone)
        is_lenient = may_have_others_entries or not selection.strict
        missing: list[str] = []
        unexpected: list[str] = []

        def take_keys(_: nn.Module, keys: Any) -> None:
            missing[:] = map(self._own.tree.clean_name_of_full, keys.missing_keys)
            unexpected[:] = map(self._own.tree.clean_name_of_full, keys.unexpected_keys)
            if is_lenient:
                keys.missing_keys.clear()
                keys.unexpected_keys.clear()

        modules = {member.module for member in self._members}
        copies: list[_Copy] = []
        before_copy = functools.partial(self._before_copy, copies)
        try:
            with internals.last_load_hooks(modules, before_copy, self._own.tree.root, take_keys):
                self._own.load(in_place | staged, self._versions)
        except RuntimeError:
            if is_lenient or not (missing or unexpected):
                raise
            self._matcher.findings.missing += self._names(missing)
            self._matcher.findings.unexpected += self._names(unexpected)
        else:
            self._note_keys(missing, unexpected, is_lenient=is_lenient)
            self._warn_of_overwritten(copies)
            self._require_marks_gone()

    def _require_marks_gone(self) -> None:
        """A hook may have put another tensor in a marked one's place, so they are looked up anew."""
        unfilled = []
        for name in self._marked:
            member, attribute = self._own.tree.locate_clean(name)
            tensor = internals.own_tensor(member.module, attribute)
            is_padded = self._place.child(name).name in self._matcher.findings.padded
            if tensor is not None and (is_padded or is_marked(tensor)):
                unfilled.append(name)
        if unfilled:
            raise StateMismatchError(advice(self._names(unfilled)))

    def _warn_of_overwritten(self, copies: list[_Copy]) -> None:
        """Of tensors that share memory, torch lets the last win. Which values meet there is known only by now."""
        by_storage: defaultdict[Hashable, list[_Copy]] = defaultdict(list)
        for copy in copies:
            by_storage[storage_key(copy.own)].append(copy)
        for key, group in by_storage.items():
            if key is None or len(group) == 1:
                continue
            lost = [copy.name for copy in group if not has_values(copy.own, copy.incoming)]
            if 0 < len(lost) < len(group):  # if none has its values, a later hook has changed them
                self._matcher.findings.warnings.append(
                    f"{some(self._names(lost))} share memory with other entries that were given other values, and "
                    "end with those, as in torch. Give each tensor its own memory, or exclude one."
                )

    def _note_keys(self, missing: list[str], unexpected: list[str], *, is_lenient: bool) -> None:
        findings = self._matcher.findings
        if is_lenient:
            findings.missing += self._names(missing)
            for name in unexpected:
                self._matcher.claimed.discard(self._place.child(name).name)
                self._matcher.surplus(self._place.child(name))
        else:  # an override has passed strict=False itself. What it does not save, it does not miss
            findings.tolerated_missing += self._names(name for name in missing if name in self._own.values)
            findings.tolerated_unexpected += self._names(unexpected)

    def _names(self, keys: Iterable[str]) -> list[str]:
        return [self._place.child(key).name for key in keys]

    def _before_copy(self, copies: list[_Copy], state_dict: dict[str, Any], prefix: str, *_: object) -> None:
        """The last load hook of each module. An entry that is replaced by the module's own tensor changes nothing."""
        member = self._own.tree.by_full.get(prefix)
        if member is None:  # an override has called a child's load by itself
            return
        for attribute, own in internals.own_tensors(member.module).items():
            name, incoming = member.clean + attribute, state_dict.get(prefix + attribute)
            is_excluded = incoming is not None and self._place.child(name).name in self._matcher.selection.exclude
            if is_excluded or isinstance(self._staging.finishes.get(name), Unchanged):
                state_dict[prefix + attribute] = own
            elif isinstance(incoming, torch.Tensor) and not _torch_would_copy(incoming, own):
                state_dict[prefix + attribute] = self._padded(incoming, own, self._place.child(name).name)
            elif isinstance(incoming, torch.Tensor):
                copies.append(_Copy(name, own, incoming))

    def _padded(self, incoming: torch.Tensor, own: torch.Tensor, name: str) -> torch.Tensor:
        """What to copy into a tensor from one of another shape."""
        findings = self._matcher.findings
        if name not in self._matcher.selection.pad or incoming.ndim != own.ndim or is_dtensor(own):
            own_kind, saved_kind = (f"{one.dtype}{list(one.shape)}".removeprefix("torch.") for one in (own, incoming))
            findings.mismatched[name] = f"{own_kind} in the state, {saved_kind} in the checkpoint"
            return own
        findings.padded.append(name)
        overlap = tuple(slice(min(sizes)) for sizes in zip(own.shape, incoming.shape, strict=True))
        padded = own.detach().clone()
        padded[overlap] = incoming[overlap]
        return padded


def _torch_would_copy(incoming: torch.Tensor, own: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(own):
        return True
    return incoming.shape == own.shape or (own.shape == () and incoming.shape == (1,))
