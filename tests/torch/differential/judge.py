"""Send a draw by every route, and judge what comes of it.

| zckpt loads into | The loaded job and its later steps must equal |
|---|---|
| Nothing, or a user's wrappers | torch's. If torch's own methods raise in the oracle, they may here too |
| torch's objects | torch's, with intact moments. With other groups or wrappers, the unbroken run |
| torch's objects, where torch fails or loses a weight | The unbroken run, unless zckpt warns |

zckpt may refuse instead, with the state untouched, but only if the two sides are built differently, or torch fails
too, or the state holds a value that zckpt documents as unsupported. If a wrapper hides that only one side has
a tensor, zckpt must warn.
"""

import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import CheckpointException
from torch.utils._pytree import tree_flatten_with_path

import zckpt
from tests.torch.differential.job import Job
from tests.torch.differential.routes import ROUTES, save_through_lightning, save_wrapped
from tests.torch.differential.runs import References, Run, cause_of, difference, go_on, resume, shaped_like_the_saved
from zckpt.torch.adapters.dcp_calls import is_kept_whole

EQUAL, WARNED, REFUSED, WRONG = "equal", "warned", "refused", "WRONG"
#: Equal to another reference than the oracle.
BETTER, AS_DCP = "better than torch", "as in DCP"
FAILS_AS_TORCH = "fails as torch"
OUTCOMES = (EQUAL, BETTER, AS_DCP, WARNED, REFUSED, FAILS_AS_TORCH, WRONG)

#: Listed beside the routes: the job that was saved must go on as if it had not been.
SAVING_JOB = "saving job"

_MEMORY = Path("/dev/shm")


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""


def try_draw(draw, routes=tuple(ROUTES)):
    """The verdict on each route, and on the saving job."""
    with (
        warnings.catch_warnings(action="ignore"),  # torch's, about what it deprecates
        tempfile.TemporaryDirectory(dir=_MEMORY if _MEMORY.is_dir() else None) as folder,
    ):
        trial = Trial(draw, Path(folder))
        verdicts = {name: trial.verdict(name) for name in routes}
        return verdicts | {SAVING_JOB: trial.verdict_on_saving_job()}


class Trial:
    def __init__(self, draw, folder):
        self.draw, self._folder = draw, folder
        self._references = References(draw, folder)
        self._saver = Job(draw.saving)

    def verdict(self, name):
        route = ROUTES[name]
        path = self._folder / route.save.__name__
        if not path.exists() and (verdict := self._save(route, path)):
            return verdict
        recipe = shaped_like_the_saved(self.draw) if name == "dcp export" else self.draw.loading
        run = resume(recipe, lambda job: route.load(job, path))
        if isinstance(run.error, zckpt.CheckpointError):
            return self._judge_refusal(run, route, name)
        if route.target != "nothing" and run.hid_a_mismatch and not run.warnings:
            return Verdict(WRONG, "a wrapper hid a mismatch, and nothing warned")
        if route.target == "objects":
            return self._judge_objects(run, name)
        return self._judge_state_dicts(run, name)

    def verdict_on_saving_job(self):
        found = difference(go_on(self._saver, Run()), self._references.unbroken)
        return Verdict(WRONG, found) if found else Verdict(EQUAL)

    def _save(self, route, path):
        """A verdict if the route ends here."""
        try:
            route.save(self._saver, path)
        except (Exception, CheckpointException) as raised:
            error = cause_of(raised)
            # These would need a pickle. SWALR's state holds the function only before torch 2.10.
            is_hidden = route.save in (save_wrapped, save_through_lightning)
            unsupported = ("Fraction", "anneal_func") if is_hidden else ("Fraction",)
            if isinstance(error, zckpt.CheckpointError) and any(name in str(error) for name in unsupported):
                return Verdict(REFUSED, str(error))
            return Verdict(WRONG, f"the save raised {error!r:.600}")
        return None

    def _judge_refusal(self, run, route, name):
        oracle, reason = self._references.torch, f"{run.error!r:.600}"
        if not run.is_untouched or isinstance(run.error, zckpt.PartialLoadError):
            # zckpt cannot foresee that the `load_state_dict` of a user's object will raise.
            by_wrapper = route.target == "wrappers" or run.wrapper_has_raised
            if by_wrapper and isinstance(run.error, zckpt.PartialLoadError) and not oracle.snapshots:
                return Verdict(FAILS_AS_TORCH, reason)
            return Verdict(WRONG, f"it failed after it began to change the state: {reason}")
        is_refused_by_dcp_too = name.startswith("dcp") and self._has_an_object_of_another_form()
        if self.draw.change is None and not oracle.error and not is_refused_by_dcp_too:
            return Verdict(WRONG, f"both sides are built alike and torch loads it, but: {reason}")
        return Verdict(REFUSED, reason)

    def _has_an_object_of_another_form(self):
        """DCP loads a user's object through the tensors that it has now, so those must be the saved ones."""

        def shapes(job):
            objects = {key: one.state_dict() for key, one in job.state().items() if is_users_object(one)}
            return {path: one.shape for path, one in tree_flatten_with_path(objects)[0] if torch.is_tensor(one)}

        def is_users_object(value):
            return hasattr(value, "state_dict") and not is_kept_whole(value)

        return shapes(Job(self.draw.saving)) != shapes(Job(self.draw.loading))

    def _judge_objects(self, run, name):
        references, change = self._references, self.draw.change
        if run.error:
            # A fused optimizer that gets another kernel's options fails with a GradScaler, after torch's load too.
            if (run.wrapper_has_raised or change == "setting") and not difference(run, references.torch):
                return Verdict(FAILS_AS_TORCH)
            # Only torch's optimizers are known well enough to be refused another one's state.
            is_unknown = change == "optimizer" and self.draw.loading.optimizer == "Preconditioned"
            if is_unknown and run.warnings and references.torch.error:
                return Verdict(WARNED, run.warnings[0])
            return Verdict(WRONG, f"not refused, but {len(run.snapshots)} snapshots on it raised {run.error!r:.600}")
        if change in ("groups", "wrapper"):
            # A scheduler lists its groups by position. The rates that it gives them are still compared.
            return self._compare(run, references.unbroken, ignored=["sched"] if change == "groups" else [])
        loses_a_weight = change == "shared memory" and self.draw.loading.wrapper != "lenient"
        if not references.torch.error and not loses_a_weight:
            return self._compare(run, references.torch_with_intact_moments)
        if run.warnings:
            return Verdict(WARNED, run.warnings[0])
        if name.startswith("dcp") and change == "layer" and not difference(run, references.torch_without_surplus):
            return Verdict(AS_DCP)  # DCP lets a state leave out saved entries
        if difference(run, references.unbroken):
            return Verdict(
                WRONG, f"it loaded in silence, where torch gives {references.torch.error or 'a lost weight'}"
            )
        return Verdict(BETTER)

    def _judge_state_dicts(self, run, name):
        references = self._references
        verdict = self._compare(run, references.torch)
        if verdict.outcome != WRONG:
            return verdict
        if name == "dcp export" and not difference(run, references.dcp):
            return Verdict(AS_DCP)
        if name == "wrapped" and not difference(run, references.torch_with_intact_moments):
            return Verdict(BETTER)  # moments that the loading side already has keep their order in memory
        if self.draw.change == "wrapper" and not difference(run, references.unbroken):
            return Verdict(BETTER)
        return verdict

    def _compare(self, run, expected, ignored=()):
        if found := difference(run, expected, ignored):
            return Verdict(WRONG, found)
        if run.error:
            return Verdict(FAILS_AS_TORCH, repr(run.error))
        if run.warnings:
            return Verdict(WARNED, run.warnings[0])
        return Verdict(BETTER if difference(run, self._references.torch) else EQUAL)
