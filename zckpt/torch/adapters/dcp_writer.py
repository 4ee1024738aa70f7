"""`dcp.save` and `dcp.async_save` on zckpt's engine. The engine does the whole save, inside one of DCP's steps."""

import copy
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult

from zckpt.engine.results import SaveResult
from zckpt.engine.save import background
from zckpt.engine.save.protocol import SaveRequest
from zckpt.storage import Path, StorageOptions
from zckpt.torch.adapters import dcp_calls, dcp_frames, dcp_planners
from zckpt.torch.adapters.dcp_calls import ASYNC_SAVE_TAKES_NO_DIST, STAGED
from zckpt.torch.runtime import TorchRuntime


class _Staged(dict[str, Any]):
    """A save that the engine has started. To DCP's planner it is an empty dict, and so nothing to plan."""

    def __init__(self, future: Future[SaveResult]) -> None:
        self.future = future

    def __reduce__(self) -> NoReturn:
        # Only DCP's checkpoint process would pickle this.
        dcp_calls.refuse_foreign_staging()


class StorageWriter(dcp.StorageWriter, AsyncStager):
    """Makes `dcp.save` and `dcp.async_save` write a zckpt checkpoint.

    The arguments are those of `zckpt.save`.

    Example:
        writer = StorageWriter("run/step_100", step=100)
        dcp.save(**writer.arguments({"model": model, "optim": optim}))

    With torch 2.8 to 2.14, `dcp.save(state, storage_writer=writer)` works too. The ranks are then the ones that DCP
    was given, and a `checkpoint_id` takes the place of `path`.

    A save raises the errors of `zckpt.save`, and UsageError for a missing path or for another planner or stager. DCP
    wraps them in its `CheckpointException`, except those that `dcp.async_save` raises before it returns.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        step: int | None = None,
        metadata: Mapping[Any, Any] | None = None,
        compression: Literal["zstd", "lz4"] | None = None,
        packed: bool = False,
        overwrite: bool = False,
        replicas: Literal["compare", "lowest"] = "compare",
        timeout: float | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.path = path
        self._timeout = timeout
        self._options = SaveRequest(
            path="",
            state=None,
            step=step,
            metadata=metadata,
            compression=compression,
            packed=packed,
            overwrite=overwrite,
            replicas=replicas,
            storage_options=storage_options,
        )
        #: False in the copy that `arguments` makes for one call.
        self._reads_frames = True

    def arguments(self, state: dict[Any, Any], *, group: "dist.ProcessGroup | None" = None) -> dict[str, Any]:
        """All the keyword arguments for one `dcp.save` or `dcp.async_save`, in a form that suits later torches too.

        Args:
            state: As for `zckpt.save`.
            group: The ranks that save together; by default all, or this process if torch.distributed is not running.

        Raises:
            UsageError: The state is not a dict.
        """
        writer = copy.copy(self)
        writer._reads_frames = False
        common = dcp_planners.common_arguments(state, group)
        if not ASYNC_SAVE_TAKES_NO_DIST:
            del common["no_dist"]  # `set_up_storage_writer` makes up for it
        return {**common, "storage_writer": writer, "planner": dcp_planners.SavePlanner()}

    # DCP calls the methods below, in this order. Only a background save has the first two.

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Start the whole save here, on the caller's thread, so that all ranks start their saves in one order."""
        call = dcp_frames.async_save_call() if self._reads_frames else dcp_planners.open_call(state_dict)
        started = background.async_save(TorchRuntime(), call.communicator(self._timeout), self._request(call))
        started.add_done_callback(lambda done: done.exception())  # DCP's future reports the error, not the next save
        return {STAGED: _Staged(started)}

    @property
    def should_synchronize_after_execute(self) -> bool:
        """No: the state has been copied when `stage` returns."""
        return False

    def reset(self, checkpoint_id: Path | None = None) -> None:
        """Take a new path. From DCP's thread that would come late, and could redirect the caller's next save."""
        if checkpoint_id is not None and not dcp_frames.is_in_background():
            self.path = checkpoint_id

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Keep DCP's thread off the process group, and refuse a state that another stager has copied."""
        if not self._reads_frames:
            if not ASYNC_SAVE_TAKES_NO_DIST:
                dcp_frames.silence_collectives()
            return
        dcp_frames.require_tested_version()
        if not dcp_frames.is_in_background():
            return
        dcp_frames.silence_collectives()
        if STAGED not in dcp_frames.state_being_saved():
            dcp_calls.refuse_foreign_staging()

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        """DCP's plans are not used."""
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """DCP's plans are not used."""
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        """Save and commit, or wait for the save that `stage` has started."""
        state_dict = dcp_frames.state_being_saved() if self._reads_frames else dcp_planners.state_dict_of(planner)
        if STAGED in state_dict:
            state_dict[STAGED].future.result()
        else:
            call = dcp_frames.save_call() if self._reads_frames else dcp_planners.open_call(state_dict)
            background.save(TorchRuntime(), call.communicator(self._timeout), self._request(call))
        return dcp_calls.completed_future([])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """The engine has committed by now."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        """Whether this is a folder name or a URL that zckpt can use."""
        return dcp_calls.is_location(checkpoint_id)

    def _request(self, call: dcp_calls.Call) -> SaveRequest:
        return replace(
            self._options,
            path=call.path(self.path),
            state=call.state,
            precondition=lambda: call.check(self.path),
        )
