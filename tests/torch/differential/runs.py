"""Load a job and train it on, and the runs without zckpt that say what should have come of it."""

import functools
import io
import logging
from dataclasses import dataclass, field, replace

import torch
from torch.distributed.checkpoint import CheckpointException
from torch.utils._pytree import tree_map

from tests.torch.differential.job import Job
from tests.torch.differential.routes import load_with_dcp_alone, save_with_dcp_alone

LATER_STEPS = 3


@dataclass
class Run:
    #: After the load, and after each later step. Empty if the load failed.
    snapshots: list = field(default_factory=list)
    #: What the load or a later step raised.
    error: BaseException | None = None
    #: Whether a load that failed left the state as it was.
    is_untouched: bool = False
    #: What zckpt logged during the load.
    warnings: list = field(default_factory=list)
    #: What the job's `Lenient` wrapper did, if it has one.
    hid_a_mismatch: bool = False
    wrapper_has_raised: bool = False


def resume(recipe, load):
    """Build a job, call `load(job)`, and take the later steps."""
    job, run = Job(recipe), Run()
    listener = logging.Handler(logging.WARNING)
    listener.emit = lambda record: run.warnings.append(record.getMessage())
    logging.getLogger("zckpt").addHandler(listener)
    try:
        load(job)
    except (Exception, CheckpointException) as error:
        run.error, run.is_untouched = cause_of(error), job.snapshot() == Job(recipe).snapshot()
        run.wrapper_has_raised = job.lenient is not None and job.lenient.has_raised
        return run
    finally:
        logging.getLogger("zckpt").removeHandler(listener)
    run.hid_a_mismatch = job.lenient is not None and job.lenient.hid_a_mismatch
    return go_on(job, run)


def go_on(job, run):
    """Take the later steps, and record them in `run`."""
    try:
        run.snapshots.append(job.snapshot())
        for step in range(LATER_STEPS):
            job.step(seed=step)
            run.snapshots.append(job.snapshot())
    except Exception as error:
        run.error = error
    return run


def cause_of(error):
    return error.failures[0][0] if isinstance(error, CheckpointException) else error


def difference(run, expected, ignored=()):
    """The first thing in which two runs differ, in words, or None."""
    for step, (ours, theirs) in enumerate(zip(run.snapshots, expected.snapshots, strict=False)):
        for name in ours | theirs:
            if name not in ignored and ours.get(name) != theirs.get(name):
                return f"{step} steps after the load, {_first_difference(name, ours.get(name), theirs.get(name))}"
    if len(run.snapshots) != len(expected.snapshots):
        return f"it ended with {run.error!r:.600}, and should have with {expected.error!r:.300}"
    return None


def _first_difference(name, ours, theirs):
    match ours, theirs:
        case (str(), dict(left)), (str(), dict(right)) if left != right:
            key = next(key for key in left | right if left.get(key) != right.get(key))
            return _first_difference(f"{name}/{key}", left.get(key), right.get(key))
        case (str(dtype), shape, bytes(left)), (_, _, bytes(right)) if ours[:2] == theirs[:2]:
            left, right = (
                torch.frombuffer(one, dtype=getattr(torch, dtype.removeprefix("torch."))).tolist()
                for one in (left, right)
            )
            at = next((at for at in range(len(left)) if left[at] != right[at]), 0)
            return f"element {at} of {name} {list(shape)} is {left[at]}, and should be {right[at]}"
    return f"{name} is {ours!r:.160}, and should be {theirs!r:.160}"


class References:
    """Runs of one draw that zckpt has no part in. Each is made when it is first needed."""

    def __init__(self, draw, folder):
        self._draw, self._folder = draw, folder
        self._saver, self._file = Job(draw.saving), io.BytesIO()
        torch.save(self._saver.state_dicts(), self._file)

    def _saved(self):
        self._file.seek(0)
        return torch.load(self._file, weights_only=False)

    @functools.cached_property
    def torch(self):
        """The oracle."""
        return resume(self._draw.loading, lambda job: job.load_state_dicts(self._saved()))

    @functools.cached_property
    def unbroken(self):
        """The saving job, had it simply gone on."""
        return resume(self._draw.saving, lambda job: None)

    @functools.cached_property
    def torch_with_intact_moments(self):
        """The oracle without two faults of its own.

        torch casts an optimizer's state to the parameter's dtype. It also leaves the state in the saved memory order
        when the parameter has another, and a fused step then pairs the wrong elements.
        """

        def load(job):
            job.load_state_dicts(self._saved())
            if "optim" in job.objects():
                for old, new in zip(_parameters(self._saver), _parameters(job), strict=True):
                    _mend_state(job.optimizer.state.get(new, {}), new, self._saver.optimizer.state.get(old, {}), old)

        return resume(self._draw.loading, load)

    @functools.cached_property
    def torch_without_surplus(self):
        """The oracle, given only those parameters and buffers that the loading side has."""

        def load(job):
            saved = self._saved()
            for key, own in job.state_dicts().items():
                if key in ("model", "average"):
                    for name in saved[key].keys() - own.keys():
                        del saved[key][name]
            if "optim" in saved:
                names = [self._saver.names[param] for param in _parameters(self._saver)]
                for group in saved["optim"]["param_groups"]:
                    group["params"] = [number for number in group["params"] if names[number] in job.names.values()]
                kept = {number for group in saved["optim"]["param_groups"] for number in group["params"]}
                saved["optim"]["state"] = {key: one for key, one in saved["optim"]["state"].items() if key in kept}
            job.load_state_dicts(saved)

        return resume(self._draw.loading, load)

    @functools.cached_property
    def dcp(self):
        """DCP's own files and loader, which keep less than `torch.save`: no module versions, for one."""
        path = self._folder / "dcp alone"
        save_with_dcp_alone(self._saver, path)
        return resume(shaped_like_the_saved(self._draw), lambda job: load_with_dcp_alone(job, path))


def shaped_like_the_saved(draw):
    """DCP's loader fills only what a state already has, so that side first takes as many steps as the saving one."""
    return replace(draw.loading, steps=draw.saving.steps)


def _parameters(job):
    return [param for group in job.optimizer.param_groups for param in group["params"]]


def _mend_state(state, param, saved_state, saved_param):
    def mended(value, saved):
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype != saved.dtype:
            value = saved.clone()
        if value.shape == param.shape and param.stride() != saved_param.stride():
            value = torch.empty_like(param, dtype=value.dtype).copy_(value)
        return value

    for key in state.keys() & saved_state.keys() - {"step"}:
        state[key] = tree_map(mended, state[key], saved_state[key])
