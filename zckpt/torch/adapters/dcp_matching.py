"""A load under DCP's rule for matching, which lies between zckpt's `strict=True` and `strict=False`.

| The difference                            | Under DCP's rule                      |
|-------------------------------------------|---------------------------------------|
| Another shape, dtype or kind              | Refused                               |
| An entry of the state was not saved       | Refused, unless `allow_partial_load`  |
| The state lacks a saved tensor            | Allowed, with a warning that names it |
| The state lacks a top-level dict or value | Allowed, as in every load             |

DCP returns no report, so a warning names what a report would have shown.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from zckpt.engine.load.match.findings import some
from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import LoadReport, warn
from zckpt.engine.save import background
from zckpt.errors import StateMismatchError
from zckpt.format.limits import MAX_DEPTH
from zckpt.format.names import Keys, name_of
from zckpt.torch.adapters.dcp_calls import Call
from zckpt.torch.runtime import TorchRuntime
from zckpt.torch.state.objects import DcpStateful
from zckpt.torch.tensors.describe import is_dtensor


def load(call: Call, request: LoadRequest, timeout: float | None) -> LoadReport:
    """Load into `request.state`. Every rank gets the same reports, and so takes the same path through this."""
    state = request.state
    if not state:
        request = replace(request, exclude="*")  # to the engine, an empty dict asks for everything

    def run(**changes: Any) -> LoadReport:
        team = Team(call.communicator(timeout))
        return Load(team, TorchRuntime().adapter(team.size), replace(request, **changes)).run()

    background.wait_until_idle()
    unstepped = _unstepped_optimizers(state)
    try:
        report = run()
    except StateMismatchError:
        # Nothing has changed. See whether DCP would let the differences pass.
        preview = run(strict=False, dry_run=True)
        if not _may_pass(preview, call.allows_missing()):
            raise
        _warn_of_left_out(preview)
        report = run(strict=False)
        # A module's load hooks may find what a dry run cannot.
        unforeseen = [name for name in _unexplained(report, report.missing) if name not in preview.missing]
        if unforeseen and not call.allows_missing():
            warn(f"These are not in the checkpoint at {report.path}, and keep their values: {some(unforeseen)}.")

    mismatched = _unexplained(report, report.mismatched)
    if mismatched:
        warn(f"These differ from the checkpoint at {report.path}, and were not loaded: {some(mismatched)}.")
    if unstepped and _has_dtensors(state):
        _warn_of_whole_moments(unstepped - _unstepped_optimizers(state))
    return report


def _may_pass(preview: LoadReport, allows_missing: bool) -> bool:
    """Whether the dry run shows why the strict load was refused, and DCP allows all of that."""
    missing = _unexplained(preview, preview.missing)
    if _unexplained(preview, preview.mismatched) or (missing and not allows_missing):
        return False
    return bool(missing or _unexplained(preview, preview.unexpected))


def _unexplained(report: LoadReport, names: Sequence[str]) -> list[str]:
    """Without those that the engine warns of: they lie in an object whose own `load_state_dict` judges them."""
    return [name for name in names if not any(repr(name) in text for text in report.warnings)]


def _warn_of_left_out(preview: LoadReport) -> None:
    left_out = _unexplained(preview, preview.unexpected)
    if left_out:
        warn(
            f"The checkpoint at {preview.path} has entries that the state lacks, and they are not loaded: "
            f"{some(left_out)}. If that is meant, name them in the reader's exclude=."
        )


def _warn_of_whole_moments(optimizers: set[str]) -> None:
    if optimizers:
        warn(
            "The dict of an optimizer that has not stepped does not say how its moments are sharded, so "
            f"{some(sorted(optimizers))} got whole tensors, which do not fit sharded parameters. Put the optimizer "
            "itself into the state, or the result of torch's get_state_dict."
        )


def _members(value: object, keys: Keys = ()) -> Iterator[tuple[Keys, object]]:
    """The value and everything in its dicts, lists and tuples."""
    if isinstance(value, DcpStateful):
        value = value.last_contents
    yield keys, value
    if isinstance(value, dict | list | tuple) and len(keys) < MAX_DEPTH:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _members(item, (*keys, key))


def _unstepped_optimizers(state: dict[Any, Any]) -> set[str]:
    """The name of each optimizer's `state_dict()` that has no moments."""
    return {
        name_of(keys)
        for keys, value in _members(state)
        if isinstance(value, dict) and "param_groups" in value and value.get("state") == {}
    }


def _has_dtensors(state: dict[Any, Any]) -> bool:
    for _, value in _members(state):
        tensors = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(map(is_dtensor, tensors)):
            return True
    return False
