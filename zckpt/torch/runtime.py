"""The engine's view of a process that has torch."""

from collections import ChainMap
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zckpt.engine.ranks.team import Communicator, Solo
from zckpt.engine.state.adapter import SCALARS, Accessors, Adapter, Holder, Runtime, registered_contents
from zckpt.engine.state.tensors import Tensor
from zckpt.engine.state.wrappers import FlatShard, PerRank, Shard
from zckpt.errors import UsageError
from zckpt.format.limits import MAX_DEPTH
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys
from zckpt.format.registry import BY_TYPE, add_type
from zckpt.torch import internals
from zckpt.torch.ranks.gloo import GlooCommunicator
from zckpt.torch.state.loader import LoaderHolder
from zckpt.torch.state.modules import ModuleHolder
from zckpt.torch.state.optimizers import optimizer_holder
from zckpt.torch.state.roles import Role
from zckpt.torch.state.schedulers import SchedulerHolder
from zckpt.torch.tensors.allocate import empty_as_saved
from zckpt.torch.tensors.describe import Describer, is_dtensor


def _dtype_named(name: str) -> torch.dtype:
    if not isinstance(found := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return found


add_type(torch.dtype, "torch.dtype", lambda dtype: str(dtype).removeprefix("torch."), _dtype_named)
add_type(torch.device, "torch.device", str, torch.device)
add_type(torch.Size, "torch.Size", list, torch.Size)
add_type(torch.torch_version.TorchVersion, "torch.version", str, torch.torch_version.TorchVersion)


class TorchAdapter(Adapter):
    def __init__(self, world_size: int) -> None:
        super().__init__(world_size)
        self._describer = Describer()
        self._modules: dict[int, ModuleHolder] = {}
        self._optimizers: dict[int, tuple[Any, Holder]] = {}
        #: What each tensor that an optimizer might hold stands for, by its id: in a module, or by itself.
        self._in_modules: dict[int, list[Role]] = {}
        self._loose: dict[int, list[Role]] = {}
        self._seen: dict[int, Any] = {}

    def scan(self, value: Any, keys: Keys) -> None:
        """Find the parameters first, since an optimizer needs their names wherever it stands."""
        if type(value) in SCALARS or id(value) in self._seen or len(keys) >= MAX_DEPTH:
            return
        self._seen[id(value)] = value  # kept, so that no other value gets its id
        if isinstance(value, torch.Tensor):
            if keys and (value.requires_grad or isinstance(value, nn.Parameter)):
                self._loose.setdefault(id(value), [Role(str(keys[-1]), keys)])
        elif isinstance(value, Shard | FlatShard):
            if keys and isinstance(value.local, torch.Tensor) and value.local.requires_grad:
                role = Role(str(keys[-1]), keys, tuple(value.shape), lambda tensor: replace(value, local=tensor))
                self._loose.setdefault(id(value.local), [role])
        elif isinstance(value, nn.Module):
            self._module(value, keys)
        elif isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.scan(item, (*keys, key))
        else:
            self.scan(value.value if isinstance(value, PerRank) else registered_contents(value), keys)

    def _module(self, module: nn.Module, keys: Keys) -> ModuleHolder:
        if id(module) not in self._modules:
            holder = self._modules[id(module)] = ModuleHolder(module, keys, self)
            for tensor, roles in holder.roles():
                self._in_modules.setdefault(id(tensor), roles)
        return self._modules[id(module)]

    def _optimizer(self, optimizer: torch.optim.Optimizer) -> Holder:
        if id(optimizer) not in self._optimizers:
            holder = optimizer_holder(optimizer, ChainMap(self._in_modules, self._loose))
            self._optimizers[id(optimizer)] = optimizer, holder
        return self._optimizers[id(optimizer)][1]

    def is_tensor(self, value: Any) -> bool:
        return type(value) not in BY_TYPE if isinstance(value, torch.Tensor) else super().is_tensor(value)

    def is_distributed(self, tensor: Any) -> bool:
        return is_dtensor(tensor) or internals.is_sharded_tensor(tensor) or super().is_distributed(tensor)

    def tensor(self, value: Any, name: str) -> Tensor | None:
        if isinstance(value, torch.Tensor):
            return None if type(value) in BY_TYPE else self._describer.describe(value, name)
        return super().tensor(value, name)

    def holder(self, value: Any) -> Holder | None:
        if type(value) in SCALARS:
            return None
        if isinstance(value, nn.Module):
            return self._module(value, ())
        if isinstance(value, torch.optim.Optimizer):
            return self._optimizer(value)
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return SchedulerHolder(value)
        if isinstance(value, torch.Generator):
            return Accessors(value.get_state, value.set_state)
        if isinstance(value, internals.loaded("torchdata.stateful_dataloader", "StatefulDataLoader")):
            return LoaderHolder(value, self)
        return super().holder(value)

    def allocate(self, info: TensorInfo, like: Any = None) -> Any:
        if isinstance(like, torch.Tensor) or (like is None and info.library == "torch"):
            return empty_as_saved(info, "cpu" if like is None else like.device)
        return super().allocate(info, like)

    def touched(self, tensors: list[Tensor]) -> None:
        """Let autograd notice the change, as it would after `copy_`."""
        values = [one.value.local if isinstance(one.value, Shard | FlatShard) else one.value for one in tensors]
        plain = [
            internals.local_tensor(one) if is_dtensor(one) else one
            for value in values
            for one in (value if isinstance(value, list | tuple) else [value])
            if isinstance(one, torch.Tensor) and not internals.is_sharded_tensor(one)
        ]
        torch.autograd.graph.increment_version([one for one in plain if not one.is_inference()])

    def rng_state(self) -> dict[str, Any]:
        state = super().rng_state() | {"torch": torch.get_rng_state().numpy().tobytes()}
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
        return state

    def set_rng_state(self, state: dict[str, Any]) -> None:
        super().set_rng_state(state)
        if "torch" in state:
            torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(state["cuda"]), dtype=torch.uint8))


class TorchRuntime(Runtime):
    def communicator(self, group: Any, timeout: float | None, channel: str = "main") -> Communicator:
        if not (dist.is_available() and dist.is_initialized()):
            return super().communicator(group, timeout, channel)
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(f"group is {group!r}. Pass a process group, and call only on the ranks that are in it.")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise UsageError(f"timeout is {timeout!r}. Give it in seconds, more than zero.")
        if group.size() == 1:
            return Solo()
        limit = internals.group_timeout(group) if timeout is None else timedelta(seconds=timeout)
        return GlooCommunicator(group, limit, channel)

    def adapter(self, world_size: int) -> Adapter:
        return TorchAdapter(world_size)
