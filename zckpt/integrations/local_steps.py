"""The steps that a trainer keeps on the nodes' own disks, between those that it saves itself.

A trainer's own checkpoints stay as they are, since its rotation, its best model and its exports need them on shared
storage. They take the place of the manager's `directory`. Local steps serve only to resume, and only if they are newer.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from zckpt.engine.results import LoadReport, warn
from zckpt.engine.run.trainers import TrainerManager
from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import CorruptCheckpointError, UsageError
from zckpt.format.manifest import Manifest
from zckpt.format.values import Decoder
from zckpt.runtime import current_runtime
from zckpt.storage import Path
from zckpt.torch.adapters.partial import Part

T = TypeVar("T")

#: Below every step: what a trainer has that has no checkpoint of its own.
NO_STEP = -1
#: One that is committed, and one that is being written.
_KEEP = 2
_OWNER = "trainer_folder"


class SavedStep(NamedTuple):
    """A checkpoint that is about to be loaded, wherever it lies."""

    #: For messages.
    name: str
    manifest: Manifest
    #: Takes the state and the keywords of `zckpt.load`. Every rank must call it.
    load: Callable[..., LoadReport]

    @property
    def metadata(self) -> dict[Any, Any]:
        """The dict that the save was given."""
        return dict(Decoder().decode(self.manifest.metadata))


class LocalSteps:
    """One run's local steps. Every rank makes the same calls: `resume` as often as it likes, `go_on_from`, then `save`.

    Args:
        folder: As the manager's `local`.
        every: The interval, in steps.
        copies: As the manager's `local_copies`.
        owner: The trainer's folder. Steps that were saved for another are refused.
        runtime: What takes the state apart.
        options: The manager's.
    """

    def __init__(
        self,
        folder: Path,
        every: int,
        copies: int,
        owner: str,
        runtime: Callable[[], Runtime] = current_runtime,
        **options: Any,
    ) -> None:
        if type(every) is not int or every < 1:
            raise UsageError(f"local_every is {every!r:.80}. It must be a whole number of steps, 1 or more.")

        class WithRuntime(TrainerManager):
            _runtime = staticmethod(runtime)

        self._manager = WithRuntime(None, _KEEP, local=folder, local_copies=copies, **options)
        self._folder = folder
        self._every = every
        self._owner = owner
        #: The problem of each step that could not be made whole.
        self._broken: dict[int, str] = {}
        #: The last step that was resumed from, or saved.
        self._last = NO_STEP
        #: Whether there are later steps than that, which the next save must remove.
        self._has_later_steps = False

    @functools.cached_property
    def _steps_at_start(self) -> list[int]:
        """Listed once, since a listing after a restore would wait for the repair of its copies."""
        return self._manager.agreed_steps()

    def resume(self, newer_than: int, load: Callable[[SavedStep], T], *, verify_first: bool = False) -> T | None:
        """The result of `load` for the newest step in which it finds no damage. None if there is no such step.

        `verify_first` is for a `load` that only takes note of the step.
        """
        for step in reversed(self._steps_at_start):
            if step <= newer_than or step in self._broken:
                continue
            try:
                return load(self._open(step, verify=verify_first))
            except CorruptCheckpointError as error:
                self._broken[step] = str(error)
        return None

    def _open(self, step: int, *, verify: bool) -> SavedStep:
        manifest = self._manager.inspect(step, verify=verify)
        saved = SavedStep(f"step {step} in {self._folder}", manifest, functools.partial(self._manager.load, step))
        owner = saved.metadata.get(_OWNER)
        if owner != self._owner:
            raise UsageError(
                f"The local steps in {self._folder} were saved for {owner or 'another program'}, and this run is in "
                f"{self._owner}. Give each run a local folder of its own, or empty this one on every node."
            )
        return saved

    def require_none_lost(self) -> None:
        """Call this if a resume has found nothing. Raises if that is because of damage, and warns if it may be."""
        if not self._steps_at_start:
            for text in self._manager.require_new():
                warn_without_raising(text)
        if self._broken:
            problems = "".join(f"\n  step {step}: {problem}" for step, problem in self._broken.items())
            raise CorruptCheckpointError(
                f"No local step in {self._folder} can be loaded, and the trainer has no checkpoint of its own:"
                f"{problems}\nBring the missing nodes back, or empty that folder on every node to start from scratch."
            )

    def go_on_from(self, step: int) -> None:
        """Training begins after `step`. Warns of each later local step, all of which the first save removes."""
        later = [one for one in self._steps_at_start if one > step]
        self._has_later_steps = bool(later) or self._last > step  # a trainer may begin again, with a smaller batch
        self._last = step
        for one in later:
            problem = self._broken.get(one, "This run was not told to resume from it.")
            warn(f"Training goes on from step {step}, and will remove step {one} in {self._folder}. {problem}")
        if not self._steps_at_start:
            try:
                self._manager.require_new()
            except CorruptCheckpointError as error:
                warn(f"Training goes on from step {step}, without the local steps. {error}")

    def is_due(self, step: int) -> bool:
        """Whether the interval asks for this step, and it is new."""
        return step % self._every == 0 and step > self._last

    def note_own_save(self, step: int) -> None:
        """The trainer has a checkpoint of this step to resume from. A local save would only make training wait."""
        self.remove_later_steps()
        self._last = step

    def save(self, step: int, state: dict[str, Any], metadata: Mapping[str, Any], part: Part, model: str) -> None:
        """Start a save in the background. `part` has patterns over the names inside the entry named `model`."""
        self.remove_later_steps()
        self._last = step
        metadata = {**metadata, _OWNER: self._owner}
        self._manager.save_part(step, state, metadata, within=model, include=part.include, exclude=part.exclude)

    def remove_later_steps(self) -> None:
        """Call this before each of the trainer's own saves, or a resume would prefer those steps to it.

        They stay until the first save, so that a job that was started by mistake can still be stopped.
        """
        if self._has_later_steps:
            self._manager.drop_after(self._last)
            self._has_later_steps = False

    def finish(self) -> None:
        """Wait for the last save, and raise its error. There is no vote, since trainers call this after errors too."""
        self._manager.finish_alone()
