"""What a model's `state_dict` gives, under the names that it would have without wrappers."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from zckpt.engine.state.wrappers import FlatShard
from zckpt.errors import UnsupportedValueError
from zckpt.format.names import Keys, name_of
from zckpt.torch import internals
from zckpt.torch.state.modules.tree import Member, ModuleTree
from zckpt.torch.state.roles import Role
from zckpt.torch.tensors.memory import is_same_view


class Entries:
    """The result of one call of `state_dict`. `keys` says where the model lies in the state."""

    def __init__(self, tree: ModuleTree, keys: Keys) -> None:
        self.tree = tree
        self._keys = keys
        self.fsdp1_wrappers = [one.module for one in self.tree.members if internals.is_fsdp1(one.module)]
        self._state_dict = self._call_state_dict()
        #: By clean name. An entry that is a module's own tensor is that very object, as optimizers hold it.
        self.values: dict[Hashable, Any] = {}
        #: For the names of those entries, the module that has the tensor, and its attribute there.
        self.own: dict[Hashable, tuple[Member, str]] = {}
        for key, value in self._state_dict.items():
            self._add(key, value)
        if len(self.values) < len(self._state_dict):
            raise UnsupportedValueError(f"Two entries of {name_of(keys)!r} have one name once wrappers are removed.")
        self._tie_fsdp1_copies()

    def _call_state_dict(self) -> Any:
        """Hooks get detached tensors, as they usually do. Without any, `keep_vars` is quicker."""
        if any(internals.customizes_saving(member.module) for member in self.tree.members):
            with self._sharded_state_dicts():
                return self.tree.root.state_dict()
        return self.tree.root.state_dict(keep_vars=True)

    def _add(self, key: Hashable, value: Any) -> None:
        if not isinstance(key, str):
            self.values[key] = value
            return
        member, attribute = self.tree.locate(key)
        name, held = member.clean + attribute, internals.own_tensor(member.module, attribute)
        if held is not None and (held is value or is_same_view(held, value)):
            value = held
            self.own[name] = member, attribute
        self.values[name] = value

    def versions(self) -> OrderedDict[str, Any]:
        """The version of each real module, by its clean path."""
        versions = internals.module_versions(self._state_dict)
        return OrderedDict(
            (path, versions[full]) for path, full in self.tree.version_paths().items() if full in versions
        )

    def versions_under_wrappers(self) -> dict[str, Any]:
        """Activation checkpointing hides itself in keys, but not in the paths by which torch's load finds versions."""
        versions = internals.module_versions(self._state_dict)
        wrapped = [one for one in self.tree.by_clean.values() if one.raw == one.clean != one.full]
        paths = [one.full[:-1] for one in wrapped if internals.has_older_versions(one.module)]
        return {path: versions[path] for path in paths if path in versions}

    def load(self, values: Mapping[Hashable, Any], versions: Mapping[str, Any]) -> None:
        """Call the model's `load_state_dict` with entries and versions that go by clean names."""
        state_dict: Any = OrderedDict((self.tree.raw_key(name), value) for name, value in values.items())
        paths = self.tree.version_paths()
        by_full_path = {
            str(self.tree.raw_key(path)): version for path, version in versions.items() if path not in paths
        }
        by_full_path |= {full: versions[path] for path, full in paths.items() if path in versions}
        if by_full_path:
            internals.set_module_versions(state_dict, OrderedDict(by_full_path))
        with self._sharded_state_dicts():
            self.tree.root.load_state_dict(state_dict)

    def roles(self) -> Iterator[tuple[torch.Tensor, list[Role]]]:
        """Each tensor that an optimizer might hold, with what it stands for. A tied one's first name comes first."""
        yield from self._flat_roles()
        listed = set()
        for name, value in self.values.items():
            if isinstance(value, torch.Tensor):
                listed.add(id(value))
                yield value, [self._role(name)]
        for member in self.tree.members:  # `state_dict` may have given copies
            for attribute, param in internals.parameters(member.module).items():
                if param is not None and id(param) not in listed:
                    yield param, [self._role(member.clean + attribute)]

    def _role(self, name: Hashable) -> Role:
        return Role(str(name), (*self._keys, name), is_hooked=str(name).startswith(self.tree.hooked))

    def _sharded_state_dicts(self) -> contextlib.AbstractContextManager[Any]:
        if not self.fsdp1_wrappers:
            return contextlib.nullcontext()
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        context: contextlib.AbstractContextManager[Any]
        context = FullyShardedDataParallel.state_dict_type(self.tree.root, StateDictType.SHARDED_STATE_DICT)
        return context

    @functools.cached_property
    def _first_prefixes(self) -> dict[nn.Module, str]:
        return {member.module: member.clean for member in reversed(self.tree.members)}

    def _tie_fsdp1_copies(self) -> None:
        """FSDP1 hands out a separate copy for each name of a tied parameter."""
        for wrapper in self.fsdp1_wrappers:
            for pair in internals.flat_ties(wrapper):
                first, later = (self._first_prefixes[module] + attribute for module, attribute in pair)
                if first in self.values and later in self.values:
                    self.values[later] = self.values[first]

    def _flat_roles(self) -> Iterator[tuple[torch.Tensor, list[Role]]]:
        """Under FSDP1 an optimizer holds flat parameters or, with `use_orig_params`, flat pieces of the originals."""
        for wrapper in self.fsdp1_wrappers:
            for flat, members in internals.flat_members(wrapper):
                yield flat, [self._flat_role(member, member.offset) for member in members]
                for member in members:
                    if member.param is not None:
                        yield member.param, [self._flat_role(member, 0)._replace(is_idle=not member.length)]

    def _flat_role(self, member: internals.FlatMember, offset: int) -> Role:
        def cut(tensor: torch.Tensor) -> FlatShard:
            return FlatShard(tensor.view(-1)[offset : offset + member.length], shape=member.shape, start=member.start)

        name = self._first_prefixes[member.module] + member.attribute
        return Role(name, (*self._keys, name), member.shape, cut)
