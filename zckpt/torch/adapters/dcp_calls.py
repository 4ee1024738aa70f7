"""What the caller passed to `dcp.save`, `dcp.async_save` or `dcp.load`. Every use of DCP's private side is here.

DCP tells a storage neither the process group nor the state. It offers only a flattened copy, in which int keys are
strings, a Counter is no more, empty dicts are gone, and an optimizer's parameters have no names. So the arguments are
read from the frames of the running call. `tests/torch/adapters/test_dcp.py` fails if torch changes what is used here.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver

from zckpt.engine.ranks.team import Communicator, Solo
from zckpt.errors import CheckpointError, UsageError
from zckpt.storage import Path, locate
from zckpt.torch.runtime import TorchRuntime


@dataclass(frozen=True)
class Call:
    #: The caller's dict.
    given: dict[Any, Any]
    #: DCP's copy of it, with each top-level object replaced by its `state_dict()`.
    converted: dict[Any, Any]
    checkpoint_id: Path | None
    planner: Any
    group: Any
    is_alone: bool

    def live(self) -> dict[Any, Any]:
        """The modules and optimizers, of which zckpt knows more than their `state_dict` tells."""
        return {
            key: value
            for key, value in self.given.items()
            if isinstance(value, torch.nn.Module | torch.optim.Optimizer)
        }

    def state(self) -> dict[Any, Any]:
        return {**self.converted, **self.live()}

    def path(self, default: Path | None) -> Path:
        return self.checkpoint_id or default or ""

    def communicator(self, timeout: float | None) -> Communicator:
        return Solo() if self.is_alone else TorchRuntime().communicator(self.group, timeout)

    def check(self, path: Path | None, stock_planner: type) -> None:
        """To be called only where the other ranks will hear of an error."""
        if not self.path(path):
            raise UsageError("There is no path. Give one to the writer or reader, or pass checkpoint_id.")
        if self.planner is not None and type(self.planner) is not stock_planner:
            raise UsageError(
                f"zckpt plans by itself, so what {type(self.planner).__name__} does would be lost. Leave the planner "
                "out, and change the state before the call; to load under other names, give the reader rename=."
            )


class _Locals(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise _unknown(f"it has no variable {name!r}")


def _unknown(what: str) -> CheckpointError:
    return CheckpointError(
        f"zckpt cannot follow this call of torch {torch.__version__}'s checkpoint package: {what}. Use the writer and "
        "reader only through dcp.save, dcp.async_save and dcp.load; or call zckpt.save and zckpt.load instead."
    )


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _find(function: Callable[..., Any]) -> FrameType | None:
    code = inspect.unwrap(function).__code__
    return next((frame for frame in _frames() if frame.f_code is code), None)


def _locals(function: Callable[..., Any]) -> _Locals:
    if (frame := _find(function)) is None:
        raise _unknown(f"{function.__name__} is not running")
    return _Locals(frame.f_locals)


def _call(public: Callable[..., Any], private: Callable[..., Any]) -> Call:
    inner = _locals(private)
    # The deprecated save_state_dict and load_state_dict convert nothing, and take no checkpoint_id.
    outer = _locals(public) if _find(public) else _Locals(inner, checkpoint_id=None)
    return Call(
        given=outer["state_dict"],
        converted=inner["state_dict"],
        checkpoint_id=outer["checkpoint_id"],
        planner=inner["planner"],
        group=inner["process_group"],
        is_alone=inner["no_dist"],
    )


def save_call() -> Call:
    return _call(state_dict_saver.save, state_dict_saver._save_state_dict)


def load_call() -> Call:
    return _call(state_dict_loader.load, state_dict_loader._load_state_dict)


def async_save_call() -> Call:
    own = _locals(state_dict_saver.async_save)
    if own["async_checkpointer_type"] is not state_dict_saver.AsyncCheckpointerType.THREAD:
        raise foreign_staging()
    # `async_save` has overwritten its argument by now. Its decorator still has it.
    frame = _find(state_dict_saver.async_save)
    assert frame is not None
    assert frame.f_back is not None
    decorator = _Locals(frame.f_back.f_locals)
    return Call(
        given=decorator["args"][0] if decorator["args"] else decorator["kwargs"]["state_dict"],
        converted=own["state_dict"],
        checkpoint_id=own["checkpoint_id"],
        planner=own["planner"],
        group=own["process_group"],
        is_alone=own["no_dist"],
    )


def foreign_staging() -> UsageError:
    return UsageError(
        "zckpt's StorageWriter copies the state and writes it in the background by itself, one save at a time. "
        "Call dcp.async_save without async_stager and async_checkpointer_type."
    )


def is_loading() -> bool:
    return _find(state_dict_loader._load_state_dict) is not None


def is_in_background() -> bool:
    """Whether this is the thread or process that `dcp.async_save` started."""
    prefix = "torch.distributed.checkpoint._async_"
    return any(frame.f_globals.get("__name__", "").startswith(prefix) for frame in _frames())


def silence_collectives() -> None:
    """Have the running save go on as if alone. From a thread, its collectives would interleave with training's."""
    own = _locals(state_dict_saver._save_state_dict)
    own["distW"].use_dist, own["distW"].is_coordinator = False, True
    own["planner"]._enable_plan_caching = False  # the cache is the process's, and holds the plans of all ranks


def hand_back(call: Call, loaded: dict[Any, Any]) -> None:
    """Give `dcp.load` the values to put in the caller's dict, and keep it from loading the live objects again."""
    call.converted.update({key: loaded[key] for key in call.converted})
    if call.converted is not call.given:
        keys = _locals(state_dict_loader.load)["keys"]
        for key in call.live():
            keys.remove(key)
            del call.converted[key]


def is_location(checkpoint_id: Path) -> bool:
    try:
        locate(checkpoint_id)
    except UsageError:
        return False
    return True


def finished(value: Any) -> "torch.futures.Future[Any]":
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    return future
