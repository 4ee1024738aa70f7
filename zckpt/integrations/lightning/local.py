"""When Lightning saves a step on the nodes' own disks, and when it resumes from one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.failures import sendable
from zckpt.engine.ranks.team import Team
from zckpt.errors import CorruptCheckpointError
from zckpt.format.values import entries
from zckpt.integrations.lightning import framework, stock_files
from zckpt.integrations.lightning.state import OPTIMIZERS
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


class Last(NamedTuple):
    """What `ckpt_path="last"` stands for."""

    path: str | None
    #: NO_STEP unless zckpt can resume from it. A local step is then preferred, and without one the load says why.
    step: int = NO_STEP
    #: Why its step is not known.
    doubt: str = ""


def last_checkpoint(team: Team, trainer: Any, storage_options: StorageOptions) -> Last:
    """Rank 0's, on all ranks."""

    def look() -> Last:
        path = framework.last_checkpoint(trainer)
        if path is None:
            return Last(None)
        if stock_files.is_checkpoint(path):
            return Last(path, doubt="Lightning saved it without zckpt. To resume from it, pass ckpt_path='last'.")
        try:
            manifest = Source.open(locate(path, storage_options)).manifest
        except CorruptCheckpointError as error:
            return Last(path, doubt=sendable(str(error)))
        if OPTIMIZERS not in (entries(manifest.state) or {}):  # as with save_weights_only
            return Last(path)
        return Last(path, manifest.step or 0)

    return team.lead("find the last checkpoint", look, decision=Last)
