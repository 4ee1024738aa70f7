"""`dcp.load` on zckpt's engine. The engine does the whole load, inside one of DCP's steps."""

import copy
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from zckpt.engine.chunks.source import Source
from zckpt.engine.load.protocol import LoadRequest
from zckpt.engine.load.renaming import Rename
from zckpt.engine.load.selection import Globs
from zckpt.errors import UsageError
from zckpt.storage import Path, StorageOptions, locate_readable
from zckpt.torch.adapters import dcp_calls, dcp_frames, dcp_matching, dcp_metadata, dcp_planners


class StorageReader(dcp.StorageReader):
    """Makes `dcp.load` read a zckpt checkpoint, verified, on any number of ranks.

    The arguments are those of `zckpt.load`, except that the state may leave out any saved entry, as DCP allows.

    Example:
        reader = StorageReader("run/step_100")
        dcp.load(**reader.arguments({"model": model, "optim": optim}))

    With torch 2.8 to 2.14, `dcp.load(state, storage_reader=reader)` works too. The ranks are then the ones that DCP
    was given, and a `checkpoint_id` takes the place of `path`.

    A load raises the errors of `zckpt.load`, and UsageError for a missing path or for another planner. DCP wraps them
    in its `CheckpointException`. After any of them but PartialLoadError, the state is unchanged.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        verify: Literal["full", "fast"] = "full",
        strict: bool = True,
        exclude: Globs | None = None,
        rename: Rename | None = None,
        cast: Globs | bool = False,
        pad: Globs | bool = False,
        timeout: float | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.path = path
        self._timeout = timeout
        self._options = LoadRequest(
            path="",
            state=None,
            reshard=True,
            verify=verify,
            strict=strict,
            exclude=exclude,
            rename=rename,
            cast=cast,
            pad=pad,
            storage_options=storage_options,
        )
        #: False in the copy that `arguments` makes for one call.
        self._reads_frames = True

    def arguments(self, state: dict[Any, Any], *, group: "dist.ProcessGroup | None" = None) -> dict[str, Any]:
        """All the keyword arguments for one `dcp.load`, which then uses nothing private to DCP.

        Args:
            state: As for `zckpt.load`. It is loaded in place.
            group: The ranks that load together; by default all, or this process if torch.distributed is not running.

        Raises:
            UsageError: The state is not a dict.
        """
        reader = copy.copy(self)
        reader._reads_frames = False
        common = dcp_planners.common_arguments(state, group)
        return {**common, "storage_reader": reader, "planner": dcp_planners.LoadPlanner()}

    # DCP calls the methods below, in this order.

    def reset(self, checkpoint_id: Path | None = None) -> None:
        """Take a new path."""
        if checkpoint_id is not None:
            self.path = checkpoint_id

    def read_metadata(self) -> dcp.Metadata:
        """The saved entries under DCP's dotted names, with each rank's region as a chunk. A load needs none of them.

        Raises:
            UsageError: The reader has no path.
            CheckpointNotFoundError: There is no checkpoint at the path.
            CorruptCheckpointError: Its manifest is damaged.
        """
        if not self._reads_frames:
            return dcp.Metadata({})
        if dcp_frames.is_loading():
            # The planner is DCP's next step, and no other than ours may see the state.
            dcp_frames.replace_load_planner()
            return dcp.Metadata({})
        if self.path is None:
            raise UsageError("There is no path. Give one to the reader.")
        return dcp_metadata.describe(Source.open(locate_readable(self.path, self._options.storage_options)))

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Refuse a call that zckpt cannot serve. DCP tells all of its ranks."""
        if self._reads_frames:
            dcp_frames.load_call().check(self.path)

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """DCP's plans are not used."""
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """DCP's plans are not used."""
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        """Verify and load."""
        if self._reads_frames:
            call = dcp_frames.load_call()
            dcp_matching.load(call, self._request(call), self._timeout)
            dcp_frames.hand_back(call.state)
        else:
            state_dict = dcp_planners.state_dict_of(planner)
            call = dcp_planners.open_call(state_dict)
            dcp_matching.load(call, self._request(call), self._timeout)
            dcp_planners.hand_back(state_dict, call.state)
        return dcp_calls.completed_future(None)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        """Whether this is a folder name or a URL that zckpt can use."""
        return dcp_calls.is_location(checkpoint_id)

    def _request(self, call: dcp_calls.Call) -> LoadRequest:
        return replace(self._options, path=call.path(self.path), state=call.state)
