"""The methods that replace Trainer's. Only this file touches Trainer's private names; `hooks.py` lists them.

A save runs Trainer's own `_save_checkpoint`, since subclasses add files around it, and it keeps the books of the best
model and the callbacks. Its heavy parts are switched off meanwhile, and zckpt's save follows.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import TrainOutput, has_length

from zckpt.engine.load.selection import Globs
from zckpt.engine.results import warn
from zckpt.errors import UsageError
from zckpt.integrations.local_steps import LocalSteps, SavedStep
from zckpt.integrations.transformers.trainer import contents, exporting, folders, hooks, position, resuming, setups
from zckpt.integrations.transformers.trainer.local import LocalCheckpoints, folder_for
from zckpt.integrations.transformers.trainer.position import Batching, Course, Extent
from zckpt.integrations.transformers.trainer.saving import Saver, all_ranks
from zckpt.torch.adapters import partial


class CheckpointMixin(transformers.Trainer):
    """Gives a subclass of transformers' `Trainer` zckpt's checkpoints. It takes no arguments of its own.

    Attributes:
        background_saves: Whether training goes on while a checkpoint is written. With None it does, unless a callback
            has an `on_save`, which may want to read the checkpoint.
        export_checkpoints: Also write what `save_model` writes into each checkpoint-N, so that `from_pretrained`
            opens it. Training waits for that.
        incremental_checkpoints: Share the files that have not changed with the checkpoint before, as `base` does in
            `zckpt.save`. Damage to such a file hits all checkpoints that share it.
        checkpoint_include: Save only the entries of the model that match these patterns, such as "lm_head".
        checkpoint_exclude: Leave out those that match these. Only frozen parameters may be left out, and a resume
            leaves them as they are.
        local_checkpoints: A folder on each node's own disk, for frequent steps between those in `output_dir`. Give
            each run its own.
        local_every: The interval of those steps.
        local_copies: How many nodes hold each of their files.

    Example:
        >>> class Trainer(CheckpointMixin, trl.SFTTrainer): ...
    """

    background_saves: bool | None = None
    export_checkpoints: bool = False
    incremental_checkpoints: bool = False
    checkpoint_include: Globs | None = None
    checkpoint_exclude: Globs | None = None
    local_checkpoints: str | os.PathLike[str] | None = None
    local_every: int = 10
    local_copies: int = 2

    #: The zckpt step that `train` resumes from.
    __resumed: resuming.Resumed | None = None
    #: Whether that step has been loaded into the model and the optimizer.
    __is_loaded = False
    __course: Course | None = None
    #: Whether Trainer's `_save_checkpoint` is running with its heavy parts switched off.
    __is_keeping_books = False
    __warnings: tuple[str, ...] = ()

    @functools.cached_property
    def _zckpt_saver(self) -> Saver:
        return Saver()

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """As Trainer's. `resume_from_checkpoint=True` takes the last step that is finished and intact."""
        hooks.require_hooks()
        setup = setups.unsupported_setup(self)
        if setup is not None:
            self.__warn_of_fallback(setup)
            self.__refuse_local_checkpoints(setup)
            resuming.refuse_our_step(resume_from_checkpoint, self.__run, setup)
            return super().train(resume_from_checkpoint, *args, **kwargs)
        hooks.warn_of_hidden_overrides(type(self), CheckpointMixin)
        self.__checked_part()  # now, and not hours later at the first save
        self._zckpt_saver.local = self.__open_local_checkpoints()
        try:
            with contextlib.ExitStack() as cleanup:
                folder = self.__choose_step(resume_from_checkpoint, cleanup)
                with self._zckpt_saver.training():
                    return super().train(folder, *args, **kwargs)
        finally:
            self.__resumed = self._zckpt_saver.local = None

    def __choose_step(self, asked: str | bool | None, cleanup: contextlib.ExitStack) -> str | None:
        """Returns the folder that Trainer is to resume from."""
        if not asked:
            return None
        local = self._zckpt_saver.local
        chosen: str | Path | SavedStep
        if asked is True:
            steps = local.steps if local else None
            chosen = resuming.newest_good_step(all_ranks(), self.__run, steps, prefer_local=self.args.save_only_model)
        else:
            chosen = asked
        if isinstance(chosen, SavedStep):
            self.__resumed = resuming.Resumed(cleanup.enter_context(folder_for(chosen)), chosen)
            return str(self.__resumed.folder)
        if resuming.open_step(all_ranks(), Path(chosen)):
            self.__resumed = resuming.Resumed(Path(chosen), contents.step_in(Path(chosen)))
        return str(chosen)

    def __open_local_checkpoints(self) -> LocalCheckpoints | None:
        # A search's trials share output_dir, so a later run in it would resume from the last trial.
        if self.local_checkpoints is None or self.hp_search_backend is not None:
            return None
        steps = LocalSteps(
            self.local_checkpoints,
            self.local_every,
            self.local_copies,
            owner=os.path.abspath(self.__run),
            incremental=self.incremental_checkpoints,
        )
        return LocalCheckpoints(steps)

    def __refuse_local_checkpoints(self, setup: str | None) -> None:
        if setup is not None and self.local_checkpoints is not None:
            raise UsageError(f"zckpt does not save a Trainer with {setup}. Do without that, or local_checkpoints.")

    @property
    def __run(self) -> Path:
        return Path(self.args.output_dir or "")

    def __warn_of_fallback(self, setup: str) -> None:
        self.__warn_once(f"zckpt does not save a Trainer with {setup}, so this run has Trainer's own checkpoints.")

    def __warn_once(self, text: str) -> None:
        if text not in self.__warnings:
            self.__warnings += (text,)
            warn(text)

    # Saving

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        local = self._zckpt_saver.local
        if local and local.is_due(self):
            self._zckpt_saver.wait()
            self.store_flos()
            local.save(self, self.__course.batching if self.__course else None, self.__checked_part())

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        setup = setups.unsupported_setup(self) or setups.unsupported_engine(self)
        if setup is not None:
            self.__warn_of_fallback(setup)
            self._zckpt_saver.wait()
            super()._save_checkpoint(model, trial)
            if self.args.should_save:
                folders.disown(folder)
            return
        part = self.__checked_part()
        pushes = setups.pushes_checkpoints(self.args)
        if self._zckpt_saver.local:
            self._zckpt_saver.local.before_own_save(self)
        self._zckpt_saver.prepare(folder)
        if pushes or self.export_checkpoints:
            self.save_model(str(folder), _internal_call=True)
        else:
            self.__warn_of_own_exports()
            exporting.save_configs(self, folder)
        with self.__keeping_books():
            super()._save_checkpoint(model, trial)
        batching = self.__course.batching if self.__course else None
        self._zckpt_saver.start(self, folder, batching, part, is_incremental=self.incremental_checkpoints)
        if pushes or not self.__may_go_on():
            self._zckpt_saver.wait()
        if pushes:
            self._push_from_checkpoint(str(folder))

    def __checked_part(self) -> partial.Part:
        part = partial.part_of(self.checkpoint_include, self.checkpoint_exclude)
        assert self.model is not None
        partial.require_what_is_trained(part, self.model)
        return part

    def __warn_of_own_exports(self) -> None:
        methods = hooks.own_exports(type(self), CheckpointMixin)
        if methods:
            self.__warn_once(
                f"zckpt's checkpoints do not call {', '.join(methods)}. If they need files that this code writes, set "
                "trainer.export_checkpoints = True."
            )

    @contextlib.contextmanager
    def __keeping_books(self) -> Iterator[None]:
        """Rotation and the upload must wait for the commit. Trainer has no method for the first to replace."""
        self.__is_keeping_books = True
        try:
            with _changed(self.args, save_total_limit=None, push_to_hub=False):
                yield
        finally:
            self.__is_keeping_books = False

    def __may_go_on(self) -> bool:
        # A save after SIGTERM also sets `should_training_stop`, and counts as done when it returns.
        if self.control.should_training_stop or not self._zckpt_saver.is_training:
            return False
        if self.background_saves is not None:
            return self.background_saves
        readers = setups.callbacks_that_may_read(self)
        if readers:
            self.__warn_once(
                f"Training waits for each checkpoint, because on_save of {', '.join(readers)} may read it. If it does "
                "not, set trainer.background_saves = True. If it does, False avoids this warning."
            )
        return not readers

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.__is_keeping_books:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self.__is_keeping_books:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self.__is_keeping_books:
            super()._save_rng_state(output_dir)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As Trainer's: write a folder for `from_pretrained`. Under FSDP2 no rank gathers the whole model for it."""
        if self.__is_keeping_books:
            return
        has_own_export = bool(hooks.own_exports(type(self), CheckpointMixin))
        if has_own_export or setups.unsupported_setup(self) or not exporting.is_sharded(self):
            super().save_model(output_dir, _internal_call=_internal_call)
            return
        exporting.save_sharded(self, Path(output_dir or self.__run))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._zckpt_saver.finish()
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        folder = Path(resume_from_checkpoint)
        if self.__resumed and folder == self.__resumed.folder:
            return  # the model is loaded together with the optimizer, which does not exist yet
        if self.__is_ours(folder):
            contents.load_model(self, contents.step_in(folder))
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.__resumed is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        self.__load_once(self.__resumed.step)
        # A subclass may have files of its own. Trainer finds none, and minds that only under DeepSpeed.
        with _changed(self, is_deepspeed_enabled=False):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        prepared = self.__prepare_and_load(max_steps, train_dataloader, resume_from_checkpoint)
        if self._zckpt_saver.local:
            self.__refuse_local_checkpoints(setups.unsupported_engine(self))
            self._zckpt_saver.local.steps.go_on_from(self.state.global_step)
        return prepared

    def __prepare_and_load(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        prepare: Callable[..., Any] = super()._prepare_for_training
        if self.__resumed is None:
            return prepare(max_steps, train_dataloader, resume_from_checkpoint)
        self.__is_loaded = False
        if self.is_deepspeed_enabled:
            prepared = prepare(max_steps, train_dataloader, None)  # or it would ask DeepSpeed to load
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        else:
            prepared = prepare(max_steps, train_dataloader, resume_from_checkpoint)
        self.__load_once(self.__resumed.step)  # a subclass's _load_optimizer_and_scheduler need not have called ours
        return prepared

    def __load_once(self, step: SavedStep) -> None:
        if not self.__is_loaded:
            contents.load_training(self, step)
            self.__is_loaded = True

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self.__resumed is None:
            super()._load_rng_state(checkpoint)
        else:
            contents.load_rng(self.__resumed.step)

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint or "")
        if self.__is_ours(folder):
            contents.load_model(self, contents.step_in(folder))
        else:
            super()._load_best_model()

    def __is_ours(self, folder: Path) -> bool:
        return not setups.unsupported_setup(self) and resuming.is_ours(all_ranks(), folder)

    # The position in the data

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: Any) -> Any:
        """As Trainer's, but a run that resumes with another global batch keeps its epochs, or its max_steps."""
        extent = Extent._make(super().set_initial_training_values(args, dataloader))
        self.__course = Course(extent, self.__batching(extent, dataloader))
        saved = self.__resumed and contents.saved_batching(self.__resumed.step)
        if self.__resumed and saved and not args.ignore_data_skip:
            state = transformers.TrainerState.load_from_json(str(self.__resumed.folder / folders.TRAINER_STATE))
            self.__course = position.resumed(
                self.__course, saved, step=state.global_step, epochs=state.epoch, counts_epochs=args.max_steps < 0
            )
        return self.__course.extent

    def __batching(self, extent: Extent, dataloader: Any) -> Batching:
        batches_per_step = self.args.gradient_accumulation_steps
        examples_per_batch = extent.global_batch // batches_per_step
        if self.accelerator.split_batches:  # which Trainer's global batch does not allow for
            examples_per_batch = self._train_batch_size
        return Batching(
            examples=extent.examples if has_length(dataloader) else None,
            examples_per_batch=examples_per_batch,
            batches_per_step=batches_per_step,
            batches_per_epoch=extent.batches_per_epoch,
        )

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start = super()._init_training_state(*args, **kwargs)
        if self.__course is None or self.__course.start is None:
            return start
        return self.__course.start


@contextlib.contextmanager
def _changed(owner: object, **values: object) -> Iterator[None]:
    """Set attributes for the time of a block."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class Trainer(CheckpointMixin):
    """transformers' `Trainer`, with zckpt's checkpoints. `CheckpointMixin` describes its settings.

    Example:
        >>> from zckpt.integrations.transformers import Trainer
        >>> Trainer(model=model, args=args, train_dataset=data).train(resume_from_checkpoint=True)
    """
