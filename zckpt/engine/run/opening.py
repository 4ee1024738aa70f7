"""Open one step of a run for reading. The job that trains may be rotating the run meanwhile."""

import numbers
from typing import Literal

from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.run.steps.directory import MAX_LOOKS, Run
from zckpt.errors import CheckpointNotFoundError, UsageError
from zckpt.format.limits import MAX_INTEGER
from zckpt.storage.base import Storage

# An error lists at most this many steps.
_MOST_LISTED = 10
_UNLISTED_SCHEMES = ("http://", "https://", "hf://")


def open_step(directory: Storage, step: int | Literal["latest"]) -> Source:
    """A step by its number, or the newest that is committed. If that is damaged, no older one takes its place."""
    run = Run(directory)
    if isinstance(step, str) and step == "latest":
        return _open_latest(run)
    if isinstance(step, bool) or not isinstance(step, numbers.Integral) or not 0 <= int(step) <= MAX_INTEGER:
        raise UsageError(f"step is {step!r:.80}. Pass the number of a step, or 'latest'.")
    return _open_numbered(run, int(step))


def _open_numbered(run: Run, step: int) -> Source:
    """The directory is listed only to explain a failure, so a place that cannot be listed works too."""
    try:
        return Source.open(run.at(step))
    except CheckpointNotFoundError as error:
        try:
            steps = run.steps()
        except OSError:
            raise error from None
        raise _no_such_step(run, f"step {step}", steps) from error


def _open_latest(run: Run) -> Source:
    for _ in range(MAX_LOOKS):
        try:
            steps = run.steps()
        except OSError as error:
            raise as_checkpoint_error(error, f"list the steps in {run.directory.url}") from error
        if not steps:
            raise _no_such_step(run, "steps", steps)
        try:
            return Source.open(run.at(steps[-1]))
        except CheckpointNotFoundError:
            continue  # a newer step has taken its place since the listing
    raise CheckpointNotFoundError(f"The newest step in {run.directory.url} was gone each time. Pass a step's number.")


def _no_such_step(run: Run, wanted: str, steps: list[int]) -> CheckpointNotFoundError:
    if not steps and run.directory.url.startswith(_UNLISTED_SCHEMES):
        return CheckpointNotFoundError(
            f"Found no {wanted} at {run.directory.url}. Such a URL cannot be listed, so pass the number of a step "
            "whose folder is there, such as 1000 for step_00001000."
        )
    if not steps:
        advice = "Pass a manager's directory, with folders like step_00001000, or a checkpoint's path without `step`."
    elif len(steps) > _MOST_LISTED:
        advice = f"Pass one of its {len(steps):,} steps, from {steps[0]} to {steps[-1]}; `zckpt ls` lists them."
    else:
        advice = f"Pass one of {steps}."
    return CheckpointNotFoundError(f"{run.directory.url} has no {wanted}. {advice}")
