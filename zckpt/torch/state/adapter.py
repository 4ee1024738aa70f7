"""Teaches the engine torch's tensors, modules, optimizers and generators."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from zckpt.engine.load.match.matching import Matching
from zckpt.engine.state.adapter import SCALARS, Adapter, registered_contents
from zckpt.engine.state.holders import Accessors, Backup, Holder, has_state_dict, record_fields
from zckpt.engine.state.tensors import Tensor
from zckpt.engine.state.wrappers import FlatShard, PerRank, Shard, located, locator_of
from zckpt.errors import UnsupportedValueError
from zckpt.format.limits import MAX_DEPTH
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys, name_of
from zckpt.format.registry import BY_TYPE
from zckpt.torch import internals
from zckpt.torch.state.backup import ObjectBackup
from zckpt.torch.state.deepspeed.holder import engine_or_module
from zckpt.torch.state.generators import generator_states, set_generator_states
from zckpt.torch.state.loaders import follow_loaders, loader_holder
from zckpt.torch.state.modules.holder import ModuleHolder
from zckpt.torch.state.modules.meta import MetaTensors
from zckpt.torch.state.objects import ObjectHolder
from zckpt.torch.state.optimizers.holder import OptimizerHolder, optimizer_holder
from zckpt.torch.state.roles import Role, as_located
from zckpt.torch.state.subclass_holder import SubclassHolder
from zckpt.torch.tensors import frameworks
from zckpt.torch.tensors.allocate import empty_as_saved
from zckpt.torch.tensors.describe import Describer, is_dtensor
from zckpt.torch.tensors.memory import plain_part, storage_key
from zckpt.torch.tensors.subclasses import torchao
from zckpt.torch.tensors.subclasses.inner import is_subclass, local_part


class TorchAdapter(Adapter):
    """Makes one holder for each module and optimizer, so that each `state_dict` is called once."""

    def __init__(self, world_size: int) -> None:
        super().__init__(world_size)
        self._describer = Describer()
        self._meta = MetaTensors()
        #: All that `scan` has met. This and the dicts below go by id, and keep their objects so that no id is reused.
        self._seen: dict[int, Any] = {}
        self._modules: dict[int, ModuleHolder] = {}
        self._optimizers: dict[int, tuple[Any, Holder]] = {}
        self._optimizer_keys: dict[int, Keys] = {}
        #: The entries whose own load sets a framework's master copies.
        self._names_with_masters: list[str] = []
        #: What each tensor that an optimizer might hold stands for: in a module, or by itself.
        self._roles_in_modules: dict[int, list[Role]] = {}
        self._loose_roles: dict[int, list[Role]] = {}

    def scan(self, value: Any, keys: Keys) -> None:
        """An optimizer needs its parameters' names, and a scheduler its optimizer, wherever those stand."""
        if type(value) in SCALARS or id(value) in self._seen or len(keys) >= MAX_DEPTH:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor | Shard | FlatShard):
            self._note_loose_parameter(value, keys)
        elif locator_of(value) is not None:
            self.scan(located(value, name_of(keys)), keys)
        elif isinstance(value, nn.Module):
            self._module_holder(value, keys)
        elif frameworks.is_deepspeed_optimizer(value):
            self._names_with_masters.append(name_of(keys))
        elif isinstance(value, torch.optim.Optimizer):
            self._optimizer_keys[id(value)] = keys
        elif (fields := record_fields(value)) is not None:
            self.scan(fields, keys)
        elif isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.scan(item, (*keys, key))
        elif isinstance(value, PerRank):
            self.scan(value.value, keys)
        else:
            self.scan(registered_contents(value), keys)

    def follow(self, state: Any) -> None:
        follow_loaders(state, self)

    def _note_loose_parameter(self, value: torch.Tensor | Shard | FlatShard, keys: Keys) -> None:
        if not keys:
            return
        if isinstance(value, torch.Tensor):
            if value.requires_grad or isinstance(value, nn.Parameter):
                self._loose_roles.setdefault(id(value), as_located(value, [Role(str(keys[-1]), keys)]))
        elif isinstance(value.local, torch.Tensor) and value.local.requires_grad:
            role = Role(str(keys[-1]), keys, tuple(value.shape), lambda tensor: replace(value, local=tensor))
            self._loose_roles.setdefault(id(value.local), [role])

    def _module_holder(self, module: nn.Module, keys: Keys) -> ModuleHolder:
        if id(module) not in self._modules:
            holder = self._modules[id(module)] = ModuleHolder(module, keys, self, self._meta)
            for tensor, roles in holder.entries.roles():
                self._roles_in_modules.setdefault(id(tensor), as_located(tensor, roles))
        return self._modules[id(module)]

    def _optimizer_holder(self, optimizer: torch.optim.Optimizer) -> Holder:
        if id(optimizer) not in self._optimizers:
            holder = optimizer_holder(optimizer, ChainMap(self._roles_in_modules, self._loose_roles))
            self._optimizers[id(optimizer)] = optimizer, holder
        return self._optimizers[id(optimizer)][1]

    def _group_origins(self, matcher: Matching, optimizer: torch.optim.Optimizer) -> list[set[int]] | None:
        """Also for an optimizer that stands in the state inside Accelerate's wrapper."""
        for number, keys in self._optimizer_keys.items():
            holder = self._optimizer_holder(self._seen[number])
            if isinstance(holder, OptimizerHolder) and (number == id(optimizer) or holder.owner is optimizer):
                return holder.group_origins(matcher.saved.at(keys))
        return None

    def is_tensor(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor) and locator_of(value) is None:
            return type(value) not in BY_TYPE and not is_subclass(value)
        return super().is_tensor(value)

    def is_distributed(self, tensor: Any) -> bool:
        return is_dtensor(tensor) or internals.is_sharded_tensor(tensor) or super().is_distributed(tensor)

    def tensor(self, value: Any, name: str) -> Tensor | None:
        if isinstance(value, torch.Tensor) and locator_of(value) is None:
            return self._describer.describe(value, name) if self.is_tensor(value) else None
        return super().tensor(value, name)

    def without_class(self, value: Any) -> Any:
        if plain_part(value) is None:
            return super().without_class(value)
        return value.detach().as_subclass(torch.Tensor)

    def require_loadable(self, tensor: Any, name: str, is_loaded: Callable[[str], bool]) -> None:
        super().require_loadable(tensor, name, is_loaded)
        keeper = self._master_keeper(tensor)
        if keeper is None or any(map(is_loaded, self._names_with_masters)):
            return
        raise UnsupportedValueError(frameworks.undone_by(keeper, name))

    def _master_keeper(self, tensor: Any) -> str | None:
        if self._deepspeed_storages and storage_key(tensor) in self._deepspeed_storages:
            return "DeepSpeed"
        return frameworks.master_keeper(tensor) if isinstance(tensor, nn.Parameter) else None

    @functools.cached_property
    def _deepspeed_storages(self) -> set[Hashable]:
        return set(map(storage_key, frameworks.deepspeed_parameters())) - {None}

    def holder(self, value: Any) -> Holder | None:
        if type(value) in SCALARS:
            return None
        if isinstance(value, nn.Module):
            return engine_or_module(self._module_holder(value, ()), self, self._seen)
        if isinstance(value, torch.optim.Optimizer):
            return self._optimizer_holder(value)
        if is_subclass(value) and locator_of(value) is None:
            return SubclassHolder(value)
        if isinstance(value, torch.Generator):
            return Accessors(value.get_state, value.set_state)
        if (loader := loader_holder(value, self)) is not None:
            return loader
        if has_state_dict(value):
            return ObjectHolder(value, self._group_origins, self._master_keeper)
        return super().holder(value)

    def allocate(self, info: TensorInfo, like: Any = None) -> Any:
        if isinstance(like, torch.Tensor):
            return empty_as_saved(info, like.device)
        if like is None and info.library == "torch":
            return empty_as_saved(info, "cpu")
        return super().allocate(info, like)

    def with_memory(self, state: Any, device: Any, *, keep: bool) -> contextlib.AbstractContextManager[None]:
        return self._meta.with_memory(state, device, keep=keep)

    def require_filled(self, targets: Iterable[Tensor]) -> None:
        self._meta.require_filled(targets)

    def plan_backup(self, objects: list[Any], limit: float) -> Backup | None:
        backup = ObjectBackup(objects, limit)
        return backup if backup.nbytes <= limit else None

    def touched(self, tensors: list[Tensor]) -> None:
        """Let autograd notice the change, as it would after `copy_`."""
        plain = []
        for tensor in tensors:
            value = located(tensor.value, "a tensor")
            held = value.local if isinstance(value, Shard | FlatShard) else value
            for one in held if isinstance(held, list | tuple) else [held]:
                if isinstance(one, torch.Tensor) and not internals.is_sharded_tensor(one):
                    plain.append(local_part(one))
                    torchao.forget_derived(plain[-1])
        torch.autograd.graph.increment_version([one for one in plain if not one.is_inference()])

    def rng_state(self) -> dict[str, Any]:
        return super().rng_state() | generator_states()

    def set_rng_state(self, state: dict[str, Any]) -> None:
        super().set_rng_state(state)
        set_generator_states(state)
