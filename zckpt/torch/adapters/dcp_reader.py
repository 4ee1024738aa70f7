"""`dcp.load` on zckpt's engine."""

from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, TensorProperties

from zckpt.engine.chunks.source import Source
from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.load.renaming import Rename
from zckpt.engine.load.selection import Globs
from zckpt.engine.ranks.team import Team
from zckpt.engine.reader.checkpoint import Checkpoint
from zckpt.engine.results import LoadReport
from zckpt.engine.save import background
from zckpt.errors import StateMismatchError, UsageError
from zckpt.format.values import Decoder
from zckpt.storage import Path, StorageOptions, locate
from zckpt.torch.adapters import dcp_calls
from zckpt.torch.runtime import TorchRuntime
from zckpt.torch.tensors.describe import DTYPES


class StorageReader(dcp.StorageReader):
    """Makes `dcp.load` read a zckpt checkpoint, verified, on any number of ranks.

    The arguments are those of `zckpt.load`, except that the state may leave out any saved entry, as DCP allows. The
    ranks are the ones that DCP was given, and a `checkpoint_id` takes the place of `path`.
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
        self.path, self._timeout = path, timeout
        self._hidden: dict[Any, Any] = {}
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

    def read_metadata(self) -> dcp.Metadata:
        """The saved entries under DCP's dotted names, with each rank's region as a chunk."""
        if dcp_calls.is_loading():
            # DCP's planner comes next. It would set every value of a type that it does not know to None, in the
            # caller's own dicts and before anything is verified. So it gets to see nothing.
            state = dcp_calls.load_call().converted
            self._hidden = dict(state)
            state.clear()
            return dcp.Metadata({})
        if self.path is None:
            raise UsageError("There is no path. Give one to the reader.")
        return _describe(Source.open(locate(self.path, self._options.storage_options)))

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        try:
            dcp_calls.load_call().check(self.path, dcp.DefaultLoadPlanner)
        except UsageError:
            self._reveal()
            raise

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        self._reveal()
        return plan

    def _reveal(self) -> None:
        dcp_calls.load_call().converted.update(self._hidden)
        self._hidden = {}

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        call = dcp_calls.load_call()
        request = replace(self._options, path=call.path(self.path), state=call.state())
        if not request.state:  # to the engine, an empty dict asks for everything
            request = replace(request, exclude="*")

        def load(**changes: Any) -> LoadReport:
            team = Team(call.communicator(self._timeout))
            return Load(team, TorchRuntime().adapter(team.size), replace(request, **changes)).run()

        background.settle()
        try:
            load()
        except StateMismatchError:
            # Nothing has changed, and all ranks get the same report. DCP lets a state be part of what was saved.
            found = load(strict=False, dry_run=True)
            if found.mismatched or (found.missing and not call.planner.allow_partial_load):
                raise
            load(strict=False)
        dcp_calls.hand_back(call, request.state)
        return dcp_calls.finished(None)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id is not None:
            self.path = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return dcp_calls.is_location(checkpoint_id)


class _Outline(Decoder):
    """Decodes a saved tree with meta tensors, which DCP can flatten."""

    def __init__(self, source: Source) -> None:
        self._tensors = source.manifest.tensors
        self.names: dict[torch.Tensor, str] = {}

    def tensor(self, name: str) -> torch.Tensor:
        info = self._tensors[name]
        tensor = torch.empty(info.shape, dtype=DTYPES[info.dtype], device="meta")
        self.names[tensor] = name
        return tensor

    def per_rank(self, name: str, world_size: int) -> None:
        return None


def _describe(source: Source) -> dcp.Metadata:
    outline, planner, checkpoint = _Outline(source), dcp.DefaultSavePlanner(), Checkpoint(source)
    planner.set_up_planner(outline.decode(source.manifest.state))

    def entry(value: Any) -> STORAGE_TYPES:
        if not isinstance(value, torch.Tensor):
            return dcp.BytesStorageMetadata()
        regions = checkpoint.regions(outline.names[value])
        chunks = [dcp.ChunkStorageMetadata(torch.Size(one.offset), torch.Size(one.shape)) for one in regions]
        return dcp.TensorStorageMetadata(TensorProperties(dtype=value.dtype), value.shape, chunks)

    return dcp.Metadata({name: entry(value) for name, value in planner.state_dict.items()}, planner.mappings)
