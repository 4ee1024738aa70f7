"""A run's background saves, and what must wait for them."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import transformers

from zckpt.engine.ranks.team import Team
from zckpt.engine.results import SaveResult, warn
from zckpt.engine.save import background
from zckpt.engine.save.protocol import SaveRequest
from zckpt.integrations.transformers.trainer import contents, folders
from zckpt.integrations.transformers.trainer.local import LocalCheckpoints
from zckpt.integrations.transformers.trainer.position import Batching
from zckpt.runtime import current_runtime
from zckpt.torch.adapters import partial


def all_ranks() -> Team:
    """The ranks, for a vote. A background save votes too, so this waits for that."""
    background.wait_until_idle()
    return Team(current_runtime().communicator(None, None))


class Saver:
    """Saves a Trainer's steps, one at a time."""

    def __init__(self) -> None:
        #: Whether somebody will wait for a save. Trainer's own `is_in_train` stays set after an error.
        self.is_training = False
        self._pending: Future[SaveResult] | None = None
        self._is_first_save = True
        self._with_embeddings = False
        #: While `train` runs with local checkpoints.
        self.local: LocalCheckpoints | None = None

    def prepare(self, folder: Path) -> None:
        """Wait for the save before, and make the folder for the next."""
        self.wait()
        all_ranks().lead("make the step's folder", lambda: folders.prepare(folder))

    def start(
        self,
        trainer: transformers.Trainer,
        folder: Path,
        batching: Batching | None,
        part: partial.Part,
        *,
        is_incremental: bool,
    ) -> None:
        """Copy the state, and return. Old steps are removed in the background too, after the commit."""
        if self._is_first_save:
            self._is_first_save = False
            self._with_embeddings = contents.may_have_new_tokens(trainer.model)
            if trainer.args.should_save:
                _warn_of_later_steps(folder)
        only_model = trainer.args.save_only_model
        state = contents.state_to_save(trainer, only_model=only_model, with_embeddings=self._with_embeddings)
        if trainer.args.should_save:
            state[contents.STATE_COPY] = (folder / folders.TRAINER_STATE).read_bytes().decode()
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
        is_withdrawn = trainer.args.should_save and folders.withdraw_trainer_state(folder)

        def after_commit() -> None:
            if is_withdrawn:
                folders.put_back_trainer_state(folder, state[contents.STATE_COPY])
            folders.rotate(folder, limit, best)

        request = SaveRequest(
            path=folders.checkpoint_in(folder),
            state=state,
            step=trainer.state.global_step,
            metadata=contents.metadata_to_save(state, batching) | partial.metadata_of(part),
            overwrite=True,
            include=part.include,
            exclude=part.exclude,
            select_within=contents.name_of_model(state),
            base=folder.parent if is_incremental else None,
            choose_base=lambda: folders.base_for(folder),
            after_commit=after_commit,
        )
        runtime = current_runtime()
        self._pending = background.async_save(runtime, runtime.communicator(None, None), request)

    def wait(self) -> None:
        """Return once the last save has committed. If it has failed, raise its error, once."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def finish(self) -> None:
        """At the end of training: wait, and free the memory of the state's copy."""
        self._is_first_save = True
        try:
            self.wait()
            if self.local:
                self.local.steps.finish()
        finally:
            background.release_memory()

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Finish however training ends. If it raises, as after Ctrl-C, a failed save becomes a note on that error."""
        self.is_training = True
        try:
            yield
        except BaseException as error:
            try:
                self.finish()
            except Exception as failure:
                error.add_note(f"The last checkpoint was not saved: {failure}")
            raise
        finally:
            self.is_training = False
        self.finish()

    def __getstate__(self) -> dict[str, Any]:
        """A hyperparameter search with Ray pickles the Trainer, and a future cannot be pickled."""
        return vars(Saver())


def _warn_of_later_steps(folder: Path) -> None:
    later = folders.finished_steps_after(folder)
    if later:
        warn(
            f"This run saves {folder.name}, but {later[-1]} is left from an earlier one. resume_from_checkpoint=True "
            "takes the highest step, whichever run wrote it. Move the earlier run's steps away, or use another "
            "output_dir."
        )
