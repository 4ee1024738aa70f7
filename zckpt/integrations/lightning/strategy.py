"""Lightning's `ModelParallelStrategy`, with zckpt in the place of DCP."""

import functools
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal

from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.load.selection import Globs
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import SaveResult, warn
from zckpt.engine.save import background as saves
from zckpt.engine.save.protocol import SaveRequest
from zckpt.errors import StateMismatchError, UsageError
from zckpt.format.values import entries
from zckpt.integrations.lightning import framework, resuming, state, stock_files
from zckpt.integrations.lightning.local import LOCAL, LocalSaves, last_checkpoint
from zckpt.integrations.lightning.state import MODEL, OPTIMIZERS
from zckpt.integrations.local_steps import LocalSteps, SavedStep
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.local import attempts
from zckpt.torch.adapters import lightning_io, lightning_values, partial
from zckpt.torch.runtime import TorchRuntime

#: Loads into a state, and passes over what matches the patterns.
_Load = Callable[[dict[str, Any], list[str]], object]


class ModelParallelStrategy(framework.StockStrategy):
    """Saves and resumes through zckpt: every rank writes and reads its own shards, on any number of ranks.

    It takes the arguments of Lightning's strategy of this name, and the following.

    Args:
        background: After a save by `ModelCheckpoint`, go on as soon as the state has been copied.
        compression: As for `zckpt.save`.
        packed: As for `zckpt.save`.
        replicas: As for `zckpt.save`.
        verify: As for `zckpt.load`.
        storage_options: As for `zckpt.save`.
        incremental: Give each save the checkpoint that was last saved or loaded as its `base`.
        include: As for `zckpt.save`, but for the names in the module's `state_dict`.
        exclude: Likewise, for frozen entries. To load such a checkpoint, set the module's `strict_loading` to False.
        local: A folder on each node's own disk, for frequent steps between those of `ModelCheckpoint`. Give each run
            its own. `fit(ckpt_path="local")` resumes from the newest of them, or from "last" unless that is older.
        local_every: The interval of those steps.
        local_copies: How many nodes hold each of their files.

    Example:
        >>> trainer = Trainer(strategy=ModelParallelStrategy(data_parallel_size=4, tensor_parallel_size=2))
        >>> trainer.fit(model, ckpt_path="last")
    """

    def __init__(
        self,
        *args: Any,
        background: bool = False,
        compression: Literal["zstd", "lz4"] | None = None,
        packed: bool = False,
        replicas: Literal["compare", "lowest"] = "compare",
        verify: Literal["full", "fast"] = "full",
        storage_options: StorageOptions = None,
        incremental: bool = False,
        include: Globs | None = None,
        exclude: Globs | None = None,
        local: Path | None = None,
        local_every: int = 10,
        local_copies: int = 2,
        **kwargs: Any,
    ) -> None:
        options = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        if not options.get("save_distributed_checkpoint", True):
            raise UsageError(
                "save_distributed_checkpoint is False, but zckpt never gathers a checkpoint. Leave it out: "
                "zckpt.integrations.lightning.load_from_checkpoint reads one in a single process."
            )
        super().__init__(*args, **kwargs)
        self._background = background
        self._compression = compression
        self._packed = packed
        self._replicas = replicas
        self._verify = verify
        self._storage_options = storage_options
        self._saving = lightning_io.PartialSaves(incremental, include, exclude)
        #: What `lightning_module_state_dict` last gave, until it is saved.
        self._model_entries: dict[Any, Any] = {}
        self._pending: Future[SaveResult] | None = None
        self._resumption: resuming.Resumption | None = None
        self._is_incremental = incremental
        self._local_folder = local
        self._local_every = local_every
        self._local_copies = local_copies
        #: While `fit` runs with a local folder.
        self._local_saves: LocalSaves | None = None
        #: What is left for Lightning to restore of a local step, until it asks for that.
        self._local_checkpoint: dict[str, Any] | None = None

    def setup(self, trainer: Any) -> None:
        """Have each `ModelCheckpoint` wait before it chooses a name, or it would take that of a running save."""
        super().setup(trainer)
        if self._background:
            for keeper in self._keepers():
                keeper.file_exists = functools.partial(self._file_exists, keeper)
        if self._local_folder is not None and trainer.state.fn == "fit" and not trainer.fast_dev_run:
            self._set_up_local_steps(trainer, self._local_folder)

    def _set_up_local_steps(self, trainer: Any, folder: Path) -> None:
        assert self.model is not None
        steps = LocalSteps(
            folder,
            self._local_every,
            self._local_copies,
            owner=locate(trainer.default_root_dir, self._storage_options).url,
            runtime=functools.partial(state.SavingRuntime, self.model),
            compression=self._compression,
            packed=self._packed,
            replicas=self._replicas,
            incremental=self._is_incremental,
        )
        self._local_saves = LocalSaves(steps, self._keepers(), self._save_local_step)
        trainer.callbacks.append(self._local_saves)
        framework.let_choose_checkpoint(trainer, functools.partial(self._choose_checkpoint, steps))

    def _file_exists(self, keeper: Any, filepath: Path, trainer: Any) -> Any:
        self._wait()
        return type(keeper).file_exists(keeper, filepath, trainer)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The module's own sharded tensors."""
        assert self.model is not None
        self._model_entries = state.entries_of_model(self.model)
        return dict(self._model_entries)

    def optimizer_state(self, optimizer: Any) -> Any:
        """The optimizer itself, which zckpt takes apart when it saves."""
        return optimizer

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None) -> None:
        """Write atomically, in place of any checkpoint at rank 0's `filepath`. Every rank must call this."""
        assert self.model is not None
        partial.require_what_is_trained(self._saving.part, self.model)
        runtime = state.SavingRuntime(self.model)
        on_rank_zero = (filepath, stock_files.is_in_the_way(filepath), self._may_go_on(filepath))
        path, replaces_other_kind, may_go_on = self.broadcast(on_rank_zero)
        request = SaveRequest(
            path=path,
            state=self._state_to_save(checkpoint),
            step=lightning_io.step_of(checkpoint),
            compression=self._compression,
            packed=self._packed,
            overwrite=True,
            replicas=self._replicas,
            storage_options={**(self._storage_options or {}), **(storage_options or {})},
        )
        request = self._saving.apply(request)
        self._wait()
        if self._local_saves:
            self._local_saves.steps.remove_later_steps()
        with lightning_io.explaining_hyperparameters():
            if replaces_other_kind:
                stock_files.save_and_swap(runtime, request, os.path.abspath(path))
            elif may_go_on:
                self._pending = saves.async_save(runtime, runtime.communicator(None, None), request)
            else:
                saves.save(runtime, runtime.communicator(None, None), request)

    def _save_local_step(self, steps: LocalSteps) -> None:
        trainer, part = self._trainer(), self._saving.part
        self._wait()
        own = self._state_to_save(framework.dump_checkpoint(trainer))
        with lightning_io.explaining_hyperparameters():
            steps.save(trainer.global_step, own, partial.metadata_of(part), part, MODEL)

    def _state_to_save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        assert self.model is not None
        adapter = state.SavingRuntime(self.model).adapter(self.world_size)
        position = resuming.elastic_position(self._trainer().train_dataloader, adapter)
        own = state.to_save(checkpoint, self.global_rank, self._mesh(), position)
        if state.is_unchanged(own.get(MODEL), self._model_entries):
            own[MODEL] = self.model
        self._model_entries = {}
        return own

    def _may_go_on(self, path: Path) -> bool:
        """Whether a save may return before its checkpoint exists.

        Only one by `ModelCheckpoint` may. Other callers use the checkpoint at once, or have SLURM end the job.
        """
        if not self._background or self._trainer().state.status != "running":
            return False
        keepers = self._keepers()
        if not any(path in (one.best_model_path, one.last_model_path, *one.best_k_models) for one in keepers):
            return False
        if any(one.save_last == "link" for one in keepers):
            warn(
                "With save_last='link', checkpoints are not saved in the background: Lightning would link to one that "
                "does not exist yet, and find none after a crash. Use save_last=True."
            )
            self._background = False
            return False
        return True

    def _wait(self) -> None:
        """Wait for the background save and the removals that follow it, and raise its error."""
        saves.wait_until_idle()
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def remove_checkpoint(self, filepath: Path) -> None:
        """Remove a checkpoint, but only once the one that is being saved has committed."""
        if not self.is_global_zero:
            return
        if self._pending is None:
            self._remove(filepath)
            return

        def remove_if_committed(save: Future[SaveResult]) -> None:
            if Future.exception(save) is None:  # the future's own method would mark the error as seen
                self._remove(filepath)

        self._pending.add_done_callback(remove_if_committed)

    def _remove(self, path: Path) -> None:
        if stock_files.is_folder(path):
            attempts.discard(os.path.abspath(path))
        else:
            lightning_io.CheckpointIO(storage_options=self._storage_options).remove_checkpoint(path)

    def _choose_checkpoint(self, steps: LocalSteps, asked: Path | None) -> Path | None:
        """For "local": load a local step if one is newer than "last", or else give the path of that, if any."""
        if asked != LOCAL:
            return asked
        self._wait()
        team = Team(TorchRuntime().communicator(None, None))
        last = last_checkpoint(team, self._trainer(), self._storage_options)
        self._local_checkpoint = steps.resume(last.step, self._load_local_step)
        if self._local_checkpoint is not None:
            if last.doubt:
                step = self._local_checkpoint["global_step"]
                warn(f"Resuming from the local step {step}, although {last.path} may be newer. {last.doubt}")
            return LOCAL
        if last.path is None:
            steps.require_none_lost()
        return last.path

    def _load_local_step(self, step: SavedStep) -> dict[str, Any]:
        assert self.model is not None
        lightning_io.register_with_lightning()
        outline = state.outline_of(entries(step.manifest.state) or {}, self.model)
        return self._load(outline, lambda own, exclude: step.load(own, reshard=True, exclude=exclude))

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        """Load the module, and the optimizers if it is to train. Return the rest, for Lightning to restore.

        A checkpoint that Lightning's own strategy wrote is left to that. Every rank must call this.
        """
        if self._local_checkpoint is not None:
            checkpoint, self._local_checkpoint = self._local_checkpoint, None
            return checkpoint
        model = self.model
        assert model is not None
        self._wait()
        path, is_stock = self.broadcast((checkpoint_path, stock_files.is_checkpoint(checkpoint_path)))
        if is_stock:
            return super().load_checkpoint(os.fspath(path), weights_only)
        runtime = TorchRuntime()
        team = Team(runtime.communicator(None, None))
        outline = team.lead(
            "agree to load",
            lambda: state.outline_of(lightning_io.entries_of(locate(path, self._storage_options)), model),
            decision=state.Outline,
        )
        if self._trainer().state.fn == "fit" and OPTIMIZERS not in outline.keys:
            raise StateMismatchError(
                f"{path} has only the weights, as with save_weights_only=True, so training cannot resume from it. "
                "Choose another checkpoint, or start anew from load_from_checkpoint."
            )

        def load(own: dict[str, Any], exclude: list[str]) -> None:
            request = LoadRequest(
                path=path,
                state=own,
                reshard=True,
                verify=self._verify,
                exclude=exclude,
                storage_options=self._storage_options,
            )
            Load(team, runtime.adapter(team.size), request).run()

        checkpoint = self._load(outline, load)
        self._saving.last_path = path
        return checkpoint

    def _load(self, outline: state.Outline, load: _Load) -> dict[str, Any]:
        model, trainer = self.model, self._trainer()
        assert model is not None
        trains = trainer.state.fn == "fit"
        owners = [one for one in (trainer.lightning_module, trainer.datamodule, *trainer.callbacks) if one is not None]
        classes = lightning_values.classes_of(owners)
        own = state.to_load(outline, model, self.optimizers if trains else [], self._mesh(), classes)
        lightning_io.register_with_lightning()
        _load_leniently(load, own, state.to_exclude(outline, own, trainer.lightning_module.strict_loading))
        checkpoint = state.loaded(own)
        if trains and "loops" in checkpoint:
            data = state.saved_data(own, self._mesh())
            adapter = TorchRuntime().adapter(self.world_size)
            self._resumption = resuming.Resumption(trainer, adapter, framework.position_of(checkpoint), data)
            framework.forget_training_loaders(trainer)
        return checkpoint

    def process_dataloader(self, dataloader: object) -> object:
        """After a load, bring a training loader to where it was."""
        if self._resumption is not None and self._trainer().training:
            self._resumption.prepare(dataloader)
        return super().process_dataloader(dataloader)

    def on_train_start(self) -> None:
        """Refuse `include` and `exclude` that would lose training. After a load, bring the generators back."""
        super().on_train_start()
        assert self.model is not None
        partial.require_what_is_trained(self._saving.part, self.model)
        resumption, self._resumption = self._resumption, None
        if resumption is not None:
            resumption.finish()

    def teardown(self) -> None:
        """Wait for the background save, so that `fit` returns only once it has committed."""
        self._resumption = None
        for keeper in self._keepers():
            vars(keeper).pop("file_exists", None)
        local_saves, self._local_saves = self._local_saves, None
        try:
            if local_saves:
                self._trainer().callbacks.remove(local_saves)
                local_saves.steps.finish()
            self._wait()
        finally:
            super().teardown()

    def _mesh(self) -> list[int]:
        return list(self.device_mesh.shape)

    def _keepers(self) -> list[Any]:
        """The trainer's `ModelCheckpoint` callbacks, of whichever Lightning package."""
        return [one for one in self._trainer().checkpoint_callbacks if hasattr(one, "best_k_models")]

    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer


def _load_leniently(load: _Load, own: dict[str, Any], exclude: list[str]) -> None:
    """Only hooks see the saved hyperparameters. So if their classes have changed, they come as plain data."""
    try:
        load(own, exclude)
    except StateMismatchError:
        keys = [key for key in lightning_values.HYPERPARAMETERS if own.get(key) is not None]
        if not keys:
            raise
        own.update(dict.fromkeys(keys))
        load(own, exclude)
