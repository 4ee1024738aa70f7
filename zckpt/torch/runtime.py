"""The engine's view of a process that has torch. Importing it registers torch's value types."""

from typing import Any

import torch
import torch.distributed as dist

from zckpt.engine.ranks.communicator import Communicator, Solo
from zckpt.engine.state.adapter import Adapter, Runtime
from zckpt.errors import UsageError
from zckpt.format.registry import add_type
from zckpt.torch import internals
from zckpt.torch.ranks.channel import channel_of
from zckpt.torch.ranks.gloo import GlooCommunicator
from zckpt.torch.state.adapter import TorchAdapter


def _dtype_named(name: str) -> torch.dtype:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return found


add_type(torch.dtype, "torch.dtype", lambda dtype: str(dtype).removeprefix("torch."), _dtype_named)
add_type(torch.device, "torch.device", str, torch.device)
add_type(torch.Size, "torch.Size", list, torch.Size)
add_type(torch.torch_version.TorchVersion, "torch.version", str, torch.torch_version.TorchVersion)


class TorchRuntime(Runtime):
    """Ranks from torch.distributed, if that is running, and torch's objects in the state."""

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
        limit = internals.group_timeout(group).total_seconds() if timeout is None else float(timeout)
        return GlooCommunicator(channel_of(group, channel), limit)

    def adapter(self, world_size: int) -> Adapter:
        return TorchAdapter(world_size)
