"""`dcp.save` and `dcp.async_save` on zckpt's engine."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult

from zckpt.engine.results import SaveResult, log
from zckpt.engine.save import background
from zckpt.engine.save.protocol import SaveRequest
from zckpt.storage import Path, StorageOptions
from zckpt.torch.adapters import dcp_calls
from zckpt.torch.runtime import TorchRuntime


class _Started(dict[str, Any]):
    """The state that DCP's thread gets: empty, since the engine is saving the real one already."""

    def __init__(self, save: Future[SaveResult]) -> None:
        self.save = save


class StorageWriter(dcp.StorageWriter, AsyncStager):
    """Makes `dcp.save` and `dcp.async_save` write a zckpt checkpoint.

    The arguments are those of `zckpt.save`. The ranks are the ones that DCP was given, and a `checkpoint_id` takes the
    place of `path`.
    """

    _synchronize_after_execute = False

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
        self.path, self._timeout = path, timeout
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

    def _request(self, call: dcp_calls.Call) -> SaveRequest:
        return replace(
            self._options,
            path=call.path(self.path),
            state=call.state(),
            precondition=lambda: call.check(self.path, dcp.DefaultSavePlanner),
        )

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Start the whole save here, on the caller's thread, so that all ranks start their saves in one order."""
        call = dcp_calls.async_save_call()
        save = background.async_save(TorchRuntime(), call.communicator(self._timeout), self._request(call))
        save.add_done_callback(lambda done: done.exception())  # DCP's future reports the error, not the next save
        return _Started(save)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if dcp_calls.is_in_background():
            dcp_calls.silence_collectives()
            if not isinstance(dcp_calls.save_call().given, _Started):
                error = dcp_calls.foreign_staging()
                log.error("Nothing was saved. %s", error)  # the future may never be looked at
                raise error

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        call = dcp_calls.save_call()
        if isinstance(call.given, _Started):
            call.given.save.result()
        else:
            background.save(TorchRuntime(), call.communicator(self._timeout), self._request(call))
        return dcp_calls.finished([])

    def reset(self, checkpoint_id: Path | None = None) -> None:
        # From DCP's thread this would come late, and could redirect the caller's next save.
        if checkpoint_id is not None and not dcp_calls.is_in_background():
            self.path = checkpoint_id

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """The engine has committed by now."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return dcp_calls.is_location(checkpoint_id)
