"""Trainer's steps on the nodes' own disks. They have no folder checkpoint-N, so Trainer keeps no books of them."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from zckpt.format.values import Decoder, entries
from zckpt.integrations.local_steps import NO_STEP, LocalSteps, SavedStep
from zckpt.integrations.transformers.trainer import contents, folders
from zckpt.integrations.transformers.trainer.position import Batching
from zckpt.torch.adapters import partial


class LocalCheckpoints:
    """Saves the local steps of one call of `train`."""

    def __init__(self, steps: LocalSteps) -> None:
        self.steps = steps
        self._with_embeddings: bool | None = None
        self._last_asked = NO_STEP

    def is_due(self, trainer: transformers.Trainer) -> bool:
        """Ask whenever Trainer may have evaluated and saved: after each step, and again at the end of an epoch.

        An epoch's last step is due only the second time, or a resume would skip that epoch's evaluation and checkpoint.
        """
        step, control = trainer.state.global_step, trainer.control
        is_second_time = step == self._last_asked
        self._last_asked = step
        ends_epoch = (trainer.state.epoch or 0) % 1 == 0 or control.should_epoch_stop or control.should_training_stop
        return self.steps.is_due(step) and (is_second_time or not ends_epoch)

    def before_own_save(self, trainer: transformers.Trainer) -> None:
        """A checkpoint with only the model does not take the place of a local step."""
        if trainer.args.save_only_model:
            self.steps.remove_later_steps()
        else:
            self.steps.note_own_save(trainer.state.global_step)

    def save(self, trainer: transformers.Trainer, batching: Batching | None, part: partial.Part) -> None:
        """Copy the state, and return. It has the optimizer even with `save_only_model`, since it serves to resume."""
        if self._with_embeddings is None:
            self._with_embeddings = contents.may_have_new_tokens(trainer.model)
        state = contents.state_to_save(trainer, only_model=False, with_embeddings=self._with_embeddings)
        if trainer.args.should_save:
            state[contents.STATE_COPY] = _trainer_state_text(trainer)
        metadata = contents.metadata_to_save(state, batching) | partial.metadata_of(part)
        self.steps.save(trainer.state.global_step, state, metadata, part, contents.name_of_model(state))


def _trainer_state_text(trainer: transformers.Trainer) -> str:
    """What a save would write into trainer_state.json now."""
    candidates = [*trainer.callback_handler.callbacks, trainer.control]
    callbacks: list[Any] = [one for one in candidates if isinstance(one, ExportableState)]
    state = copy.copy(trainer.state)
    state.stateful_callbacks = transformers.TrainerState(stateful_callbacks=callbacks).stateful_callbacks
    with tempfile.TemporaryDirectory(prefix="zckpt-") as folder:
        path = Path(folder, folders.TRAINER_STATE)
        state.save_to_json(str(path))
        return path.read_bytes().decode()


@contextlib.contextmanager
def folder_for(step: SavedStep) -> Iterator[Path]:
    """A temporary folder with a local step's trainer_state.json, which Trainer reads for itself on every rank."""
    text = Decoder().decode((entries(step.manifest.state) or {})[contents.STATE_COPY])
    with tempfile.TemporaryDirectory(prefix="zckpt-") as temporary:
        folder = Path(temporary, f"checkpoint-{step.manifest.step}")
        folder.mkdir()
        (folder / folders.TRAINER_STATE).write_bytes(text.encode())
        yield folder
