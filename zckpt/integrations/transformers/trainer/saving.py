"""A run's background saves, and what must wait for them."""

import functools
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import transformers

from zckpt.engine.ranks.team import Team
from zckpt.engine.results import SaveResult
from zckpt.engine.save import background
from zckpt.engine.save.protocol import SaveRequest
from zckpt.integrations.transformers.trainer import contents, folders
from zckpt.integrations.transformers.trainer.position import Batching
from zckpt.runtime import current_runtime


def all_ranks() -> Team:
    """The ranks, for a vote. A background save votes too, so this waits for that."""
    background.wait_until_idle()
    return Team(current_runtime().communicator(None, None))


class Saver:
    """Saves a Trainer's steps, one at a time."""

    def __init__(self) -> None:
        self._pending: Future[SaveResult] | None = None
        self._with_embeddings: bool | None = None

    def prepare(self, folder: Path) -> None:
        """Wait for the save before, and make the folder for the next."""
        self.wait()
        all_ranks().lead("make the step's folder", lambda: folders.prepare(folder))

    def start(self, trainer: transformers.Trainer, folder: Path, batching: Batching | None) -> None:
        """Copy the state, and return. Old steps are removed in the background too, after the commit."""
        if self._with_embeddings is None:
            self._with_embeddings = contents.may_have_new_tokens(trainer.model)
        state = contents.state_to_save(trainer, folder, with_embeddings=self._with_embeddings)
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
        request = SaveRequest(
            path=folders.checkpoint_in(folder),
            state=state,
            step=trainer.state.global_step,
            metadata=contents.metadata_to_save(state, batching),
            overwrite=True,
            after_commit=functools.partial(folders.rotate, folder, limit, best),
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
        self._with_embeddings = None
        self.wait()
        background.release_memory()

    def __getstate__(self) -> dict[str, Any]:
        """A hyperparameter search with Ray pickles the Trainer, and a future cannot be pickled."""
        return vars(Saver())
