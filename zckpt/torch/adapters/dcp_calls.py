"""One call of `dcp.save`, `dcp.async_save` or `dcp.load`, as the user made it."""

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful

from zckpt.engine.ranks.communicator import Communicator, Solo
from zckpt.engine.results import log
from zckpt.errors import UsageError
from zckpt.storage import Path, locate
from zckpt.torch import internals
from zckpt.torch.runtime import TorchRuntime
from zckpt.torch.state.objects import DcpStateful

T = TypeVar("T")

#: The key of the only entry in the state that the thread of `dcp.async_save` gets.
STAGED = "<staged by zckpt>"
#: False on torch 2.8, whose `dcp.async_save` cannot be told to keep off the process group.
ASYNC_SAVE_TAKES_NO_DIST = "no_dist" in inspect.signature(dcp.async_save).parameters


@dataclass(frozen=True, kw_only=True)
class Call:
    """The arguments that zckpt needs of a DCP call."""

    #: A copy of the user's dict. Stateful objects that are not `is_kept_whole` are wrapped as `DcpStateful`.
    state: dict[Any, Any]
    group: "dist.ProcessGroup | None"
    no_dist: bool = False
    checkpoint_id: Path | None = None
    #: The planner that the user passed, if any.
    planner: dcp.SavePlanner | dcp.LoadPlanner | None = None

    def path(self, default: Path | None) -> Path:
        """The checkpoint's place, given the path of the writer or reader. Empty if there is none."""
        return self.checkpoint_id or default or ""

    def communicator(self, timeout: float | None) -> Communicator:
        """The ranks that take part."""
        if self.no_dist:
            return Solo()
        return TorchRuntime().communicator(self.group, timeout)

    def allows_missing(self) -> bool:
        """Whether the state may have entries that were not saved."""
        return isinstance(self.planner, dcp.DefaultLoadPlanner) and self.planner.allow_partial_load

    def check(self, default_path: Path | None) -> None:
        """Raise UsageError if zckpt cannot serve the call. Use it only where the other ranks will hear of that."""
        if not self.path(default_path):
            raise UsageError("There is no path. Give one to the writer or reader.")
        if self.planner is not None and type(self.planner) not in (dcp.DefaultSavePlanner, dcp.DefaultLoadPlanner):
            raise UsageError(
                f"zckpt plans by itself, so what {type(self.planner).__name__} does would be lost. Leave the planner "
                "out, and change the state before the call; to load under other names, give the reader rename=."
            )


def is_kept_whole(value: object) -> bool:
    """Whether zckpt takes this top-level object itself, since it knows more about it than its `state_dict` tells.

    Of any other Stateful object it takes the `state_dict` that DCP has got, and matches that by DCP's rule.
    """
    known = (
        torch.nn.Module,
        torch.optim.Optimizer,
        torch.optim.lr_scheduler.LRScheduler,
        torch.amp.GradScaler,
        *internals.loaded("accelerate.scheduler", "AcceleratedScheduler"),
    )
    return isinstance(value, known)


def entry_for(value: object, converted: object) -> object:
    """What zckpt's state has for one of the user's top-level values, which DCP has made `converted` of."""
    if is_kept_whole(value) or converted is value:
        return value
    return DcpStateful(value, converted) if isinstance(value, Stateful) else converted


def refuse_foreign_staging() -> NoReturn:
    """Raise UsageError for a background save that the writer does not stage, or that DCP runs in another process."""
    error = UsageError(
        "zckpt's StorageWriter copies the state and writes it in the background by itself, one save at a time. "
        "Call dcp.async_save without async_stager and async_checkpointer_type."
    )
    log.error("%s", error)  # it may end in a future that nobody looks at
    raise error


def is_location(checkpoint_id: Path) -> bool:
    """Whether this is a folder name or a URL that zckpt can use."""
    try:
        locate(checkpoint_id)
    except UsageError:
        return False
    return True


def completed_future(value: T) -> "torch.futures.Future[T]":
    """DCP expects a future from each read and write."""
    future: torch.futures.Future[T] = torch.futures.Future()
    future.set_result(value)
    return future
