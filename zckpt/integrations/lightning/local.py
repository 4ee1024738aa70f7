"""When Lightning saves a step on the nodes' own disks, and when it resumes from one."""

from collections.abc import Callable
from typing import Any

from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.team import Team
from zckpt.errors import CorruptCheckpointError
from zckpt.integrations.lightning import framework, stock_files
from zckpt.integrations.local_steps import NO_STEP, LocalSteps
from zckpt.storage import StorageOptions, locate

#: The `ckpt_path` for the newest of the local steps and "last".
LOCAL = "local"


class LocalSaves(framework.Callback):
    """Calls `save` when a local step is due. It must be the last callback, so that it saves what the others changed."""

    def __init__(self, steps: LocalSteps, keepers: list[Any], save: Callable[[LocalSteps], None]) -> None:
        self.steps = steps
        self._keepers = keepers
        self._save = save

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Any checkpoint has been loaded by now."""
        self.steps.go_on_from(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """While gradients are accumulated, the step stays the same, and so is not due again."""
        step = trainer.global_step
        if any(framework.has_saved_last(keeper, step) for keeper in self._keepers):
            self.steps.note_own_save(step)
        elif self.steps.is_due(step):
            self._save(self.steps)


def last_checkpoint(team: Team, trainer: Any, storage_options: StorageOptions) -> tuple[str | None, int]:
    """The path and the step of what `ckpt_path="last"` stands for on rank 0.

    The step is NO_STEP unless zckpt can read it. A local step is then preferred, and without one the load says why.
    """

    def look() -> tuple[str | None, int]:
        path = framework.last_checkpoint(trainer)
        if path is None or stock_files.is_checkpoint(path):
            return path, NO_STEP
        try:
            return path, Source.open(locate(path, storage_options)).manifest.step or 0
        except CorruptCheckpointError:
            return path, NO_STEP

    return team.lead("find the last checkpoint", look, decision=tuple[str | None, int])
