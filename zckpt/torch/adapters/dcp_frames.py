"""The route for a plain `storage_writer=` or `storage_reader=`: the user's call is read from DCP's stack frames.

Every use of DCP's private side is here, and it is allowed only on the versions of torch in `TESTED_VERSIONS`. To add
one, run `tests/torch/adapters` on it: those tests fail if torch has changed a name that is used here.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.stateful import Stateful

from zckpt.errors import CheckpointError
from zckpt.torch.adapters.dcp_calls import ASYNC_SAVE_TAKES_NO_DIST, STAGED, Call, entry_for, refuse_foreign_staging
from zckpt.torch.adapters.dcp_planners import LoadPlanner

TESTED_VERSIONS = ("2.8", "2.9", "2.10", "2.11", "2.12", "2.13", "2.14")

_PACKAGE = "torch.distributed.checkpoint"


def _is_tested() -> bool:
    major, minor, *_ = torch.__version__.split(".")
    return f"{major}.{minor}" in TESTED_VERSIONS


def require_tested_version() -> None:
    """Raise CheckpointError on a torch whose frames may mean something else than they do here."""
    if not _is_tested():
        oldest, *_, newest = TESTED_VERSIONS
        raise _cannot_follow(f"a plain writer or reader works only with torch {oldest} to {newest}")


def _cannot_follow(reason: str) -> CheckpointError:
    return CheckpointError(
        f"zckpt cannot follow this call of torch {torch.__version__}'s checkpoint package: {reason}. Use the writer "
        "and reader only through dcp.save, dcp.async_save and dcp.load, in the form that works with every torch: "
        "dcp.save(**writer.arguments(state, group=group)) and dcp.load(**reader.arguments(state, group=group))."
    )


class _Variables(dict[str, Any]):
    """A copy of the local variables of a frame."""

    def __missing__(self, name: str) -> Any:
        raise _cannot_follow(f"it has no variable {name!r}")


def _frames() -> Iterator[FrameType]:
    """This thread's stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frame_of(function: Callable[..., Any]) -> FrameType | None:
    code = inspect.unwrap(function).__code__
    return next((frame for frame in _frames() if frame.f_code is code), None)


def _variables_of(function: Callable[..., Any]) -> _Variables:
    frame = _frame_of(function)
    if frame is None:
        raise _cannot_follow(f"{function.__name__} is not running")
    return _Variables(frame.f_locals)


def _is_called_from(module_prefix: str) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(module_prefix) for frame in _frames())


def _call(given: dict[Any, Any], variables: _Variables, checkpoint_id: Any) -> Call:
    """`given` is the user's dict. The variable `state_dict` is DCP's copy, with each object's `state_dict()`."""
    state = {key: entry_for(given.get(key, value), value) for key, value in variables["state_dict"].items()}
    return Call(
        state=state,
        group=variables["process_group"],
        no_dist=variables["no_dist"],
        checkpoint_id=checkpoint_id,
        planner=variables["planner"],
    )


def _blocking_call(entry_point: Callable[..., Any], worker: Callable[..., Any]) -> Call:
    inner = _variables_of(worker)
    if _frame_of(entry_point) is None:
        # The deprecated save_state_dict and load_state_dict convert nothing, and take no checkpoint_id.
        return _call(inner["state_dict"], inner, None)
    outer = _variables_of(entry_point)
    return _call(outer["state_dict"], inner, outer["checkpoint_id"])


def save_call() -> Call:
    """The running `dcp.save` or `dcp.save_state_dict`."""
    require_tested_version()
    return _blocking_call(state_dict_saver.save, state_dict_saver._save_state_dict)


def async_save_call() -> Call:
    """The running `dcp.async_save`."""
    require_tested_version()
    variables = _variables_of(state_dict_saver.async_save)
    if variables["async_checkpointer_type"] is not state_dict_saver.AsyncCheckpointerType.THREAD:
        refuse_foreign_staging()
    # `async_save` has overwritten its argument `state_dict` by now. Its decorator still has the user's dict.
    frame = _frame_of(state_dict_saver.async_save)
    assert frame is not None
    assert frame.f_back is not None
    decorator = _Variables(frame.f_back.f_locals)
    given = decorator["args"][0] if decorator["args"] else decorator["kwargs"]["state_dict"]
    if not ASYNC_SAVE_TAKES_NO_DIST:
        variables["no_dist"] = False
    return _call(given, variables, variables["checkpoint_id"])


def is_in_background() -> bool:
    """Whether this is the thread or process that `dcp.async_save` started."""
    if _is_called_from(f"{_PACKAGE}._async_"):
        return True
    # The thread of torch 2.8 runs `dcp.save` directly, so there only the state tells.
    frame = _frame_of(state_dict_saver.save)
    return frame is not None and STAGED in frame.f_locals.get("state_dict", ())


def state_being_saved() -> dict[str, Any]:
    """The dict that the running save is writing. In the background, that is the stager's result."""
    state: dict[str, Any] = _variables_of(state_dict_saver._save_state_dict)["state_dict"]
    return state


def silence_collectives() -> None:
    """Have the running save go on as if alone. From a thread, its collectives would interleave with training's."""
    variables = _variables_of(state_dict_saver._save_state_dict)
    variables["distW"].use_dist = False
    variables["distW"].is_coordinator = True
    variables["planner"]._enable_plan_caching = False  # the cache is the process's, and holds the plans of all ranks


def is_loading() -> bool:
    """Whether DCP is loading on this thread."""
    if not _is_tested():
        return _is_called_from(_PACKAGE)
    return _frame_of(state_dict_loader._load_state_dict) is not None


class _StandIn(LoadPlanner):
    """Takes the place of the planner in a running load."""

    def __init__(self, replaced: dcp.LoadPlanner) -> None:
        super().__init__()
        self.replaced = replaced


def replace_load_planner() -> None:
    """Have the running load go on with a planner that changes nothing."""
    require_tested_version()
    # The steps of a load are closures, which share one cell for the planner.
    step = inspect.unwrap(_variables_of(state_dict_loader._load_state_dict)["local_step"])
    cell = _Variables(zip(step.__code__.co_freevars, step.__closure__, strict=True))["planner"]
    if not isinstance(cell.cell_contents, _StandIn):
        cell.cell_contents = _StandIn(cell.cell_contents)


def load_call() -> Call:
    """The running `dcp.load` or `dcp.load_state_dict`, with the user's planner."""
    require_tested_version()
    call = _blocking_call(state_dict_loader.load, state_dict_loader._load_state_dict)
    if isinstance(call.planner, _StandIn):
        return replace(call, planner=call.planner.replaced)
    return call


def hand_back(loaded: dict[Any, Any]) -> None:
    """Give the running load the values for the user's dict."""
    converted = _variables_of(state_dict_loader._load_state_dict)["state_dict"]
    converted.update(loaded)
    if _frame_of(state_dict_loader.load) is None:
        return
    # `dcp.load` ends by calling `load_state_dict` for these keys, and the engine has loaded the objects already.
    variables = _variables_of(state_dict_loader.load)
    for key, value in variables["state_dict"].items():
        if isinstance(value, Stateful):
            variables["keys"].remove(key)
