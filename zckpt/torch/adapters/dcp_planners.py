"""The route through DCP's public interfaces: planners that plan nothing, and carry the user's call to the storage.

DCP replaces each top-level object of a state by its `state_dict()` before a planner or a stager sees it. So the dict
that DCP is given holds only an `_Envelope` with the user's own dict.

DCP is also told `no_dist=True`. It would otherwise run collectives on the user's group, and in a background save it
would do so from a thread, between those of training. The ranks meet on zckpt's private group instead. On torch 2.8
a save cannot be told so, and the writer sets it in DCP's frame.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.stateful import Stateful

from zckpt.engine.state.capture import check_state
from zckpt.errors import UsageError
from zckpt.torch.adapters.dcp_calls import Call, is_kept_whole, refuse_foreign_staging
from zckpt.torch.state.objects import DcpStateful

_ENVELOPE = "<zckpt>"


@dataclass
class _Envelope:
    state: dict[Any, Any]
    group: "dist.ProcessGroup | None"
    is_opened: bool = False

    def __reduce__(self) -> NoReturn:
        # Only another stager or DCP's checkpoint process would copy or pickle this.
        refuse_foreign_staging()


class SavePlanner(dcp.DefaultSavePlanner):
    """Keeps DCP's dict for the writer, and plans for an empty one."""

    carried: dict[str, Any]

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: StorageMeta | None = None, is_coordinator: bool = False
    ) -> None:
        """Take the dict with the envelope."""
        self.carried = state_dict
        super().set_up_planner({}, storage_meta, is_coordinator)


class LoadPlanner(dcp.DefaultLoadPlanner):
    """Keeps DCP's dict for the reader, and plans for an empty one.

    Given the real one, DCP's planner would set every value of a type that it does not know to None, in the user's
    containers and before anything is verified.
    """

    carried: dict[str, Any]

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: dcp.Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        """Take the dict with the envelope."""
        self.carried = state_dict
        super().set_up_planner({}, metadata, is_coordinator)


def common_arguments(state: dict[Any, Any], group: "dist.ProcessGroup | None") -> dict[str, Any]:
    """The keyword arguments that DCP's save and load share.

    `checkpoint_id` is among them so that Python refuses a second one, which a stager would never hear of.
    """
    check_state(state)
    state_dict = {_ENVELOPE: _Envelope(state, group)}
    return {"state_dict": state_dict, "checkpoint_id": None, "process_group": group, "no_dist": True}


def open_call(state_dict: dict[str, Any]) -> Call:
    """The user's call, from the dict that DCP gives a planner or a stager."""
    envelope = state_dict.get(_ENVELOPE)
    if not isinstance(envelope, _Envelope) or envelope.is_opened:
        raise UsageError("The result of `arguments` serves one DCP call, and must be passed whole. Get it anew.")
    envelope.is_opened = True
    state = dict(envelope.state)
    for key, value in envelope.state.items():
        if isinstance(value, Stateful) and not is_kept_whole(value):
            state[key] = DcpStateful(value)
    return Call(state=state, group=envelope.group)


def state_dict_of(planner: dcp.SavePlanner | dcp.LoadPlanner) -> dict[str, Any]:
    """The dict that DCP gave the planner, which must be the one that came with `arguments`."""
    if not isinstance(planner, SavePlanner | LoadPlanner):
        raise UsageError(f"The result of `arguments` must be passed whole, and its planner is now {planner!r:.80}.")
    return planner.carried


def hand_back(state_dict: dict[str, Any], loaded: dict[Any, Any]) -> None:
    """Put each loaded value into the user's dict. The objects are there already."""
    state_dict[_ENVELOPE].state.update(
        {key: value for key, value in loaded.items() if not isinstance(value, DcpStateful)}
    )
