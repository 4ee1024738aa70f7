"""Lightning's `ModelParallelStrategy`, with zckpt in the place of DCP."""

import contextlib
import dataclasses
import inspect
import os
import re
from concurrent.futures import Future
from typing import Any, Literal

from zckpt.convert.files import outputs
from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import SaveResult, warn
from zckpt.engine.save import background as saves
from zckpt.engine.save.protocol import SaveRequest
from zckpt.errors import StateMismatchError, UsageError
from zckpt.integrations.lightning import framework, state
from zckpt.integrations.lightning.resuming import Resumption
from zckpt.integrations.lightning.state import MODEL, OPTIMIZERS
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.local import attempts
from zckpt.storage.local.commit import OWN_FILES, holds_checkpoint
from zckpt.torch.adapters import lightning_io
from zckpt.torch.runtime import TorchRuntime

# The files of a checkpoint that Lightning's own strategy wrote, or zckpt.
_CHECKPOINT_FILES = re.compile(rf"meta\.pt|\.metadata|.*\.distcp|{OWN_FILES.pattern}")


class ModelParallelStrategy(framework.StockStrategy):
    """Saves and resumes through zckpt: every rank writes and reads its own shards, on any number of ranks.

    It takes the arguments of Lightning's strategy of this name, and the following.

    Args:
        background: While the trainer runs, go on as soon as the state has been copied, as `zckpt.async_save` does.
        compression: As for `zckpt.save`.
        packed: As for `zckpt.save`.
        verify: As for `zckpt.load`.
        storage_options: As for `zckpt.save`.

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
        verify: Literal["full", "fast"] = "full",
        storage_options: StorageOptions = None,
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
        self._verify = verify
        self._storage_options = storage_options
        #: What `lightning_module_state_dict` last gave, until it is saved.
        self._model_entries: dict[Any, Any] = {}
        self._pending: Future[SaveResult] | None = None
        self._resumption: Resumption | None = None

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
        path, replaces_other_kind = self.broadcast((filepath, _is_other_kind(filepath)))
        own = state.to_save(checkpoint, self.global_rank, self._mesh())
        if state.is_unchanged(own.get(MODEL), self._model_entries):
            own[MODEL] = self.model
        self._model_entries = {}
        request = SaveRequest(
            path=path,
            state=own,
            step=lightning_io.step_of(checkpoint),
            compression=self._compression,
            packed=self._packed,
            overwrite=True,
            storage_options={**(self._storage_options or {}), **(storage_options or {})},
        )
        self._wait()
        runtime = state.SavingRuntime(self.model)
        with lightning_io.explaining_hyperparameters():
            if replaces_other_kind:
                _save_and_swap(runtime, request, os.path.abspath(path))
            elif self._may_go_on():
                self._pending = saves.async_save(runtime, runtime.communicator(None, None), request)
            else:
                saves.save(runtime, runtime.communicator(None, None), request)

    def _may_go_on(self) -> bool:
        """Whether a save may return before its checkpoint exists."""
        trainer = self._trainer()
        if not self._background or trainer.state.status != "running":
            return False
        if any(getattr(callback, "save_last", None) == "link" for callback in trainer.checkpoint_callbacks):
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
        if _is_stock_folder(path):
            attempts.discard(os.path.abspath(path))
        else:
            lightning_io.CheckpointIO(storage_options=self._storage_options).remove_checkpoint(path)

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        """Load the module, and the optimizers if it is to train. Return the rest, for Lightning to restore.

        A checkpoint that Lightning's own strategy wrote is left to that. Every rank must call this.
        """
        model = self.model
        assert model is not None
        self._wait()
        path, is_stock = self.broadcast((checkpoint_path, _is_stock(checkpoint_path)))
        if is_stock:
            return super().load_checkpoint(os.fspath(path), weights_only)
        runtime = TorchRuntime()
        team = Team(runtime.communicator(None, None))
        adapter = runtime.adapter(team.size)
        trains = self._trainer().state.fn == "fit"
        outline = team.lead(
            "agree to load",
            lambda: state.outline_of(locate(path, self._storage_options), model),
            decision=state.Outline,
        )
        if trains and OPTIMIZERS not in outline.keys:
            raise StateMismatchError(
                f"{path} has only the weights, as with save_weights_only=True, so training cannot resume from it. "
                "Choose another checkpoint, or start anew from load_from_checkpoint."
            )
        own = state.to_load(outline, model, self.optimizers if trains else [], self._mesh())
        request = LoadRequest(
            path=path,
            state=own,
            reshard=True,
            verify=self._verify,
            exclude=state.to_exclude(outline, own, self._trainer().lightning_module.strict_loading),
            storage_options=self._storage_options,
        )
        lightning_io.register_with_lightning()
        Load(team, adapter, request).run()
        checkpoint = state.loaded(own)
        if trains and "loops" in checkpoint:
            self._resumption = Resumption(adapter, framework.position_of(checkpoint), state.loader_states(own))
            framework.forget_training_loaders(self._trainer())
        return checkpoint

    def process_dataloader(self, dataloader: object) -> object:
        """After a load, bring a training loader to where it was."""
        if self._resumption is not None and self._trainer().training:
            self._resumption.prepare(dataloader)
        return super().process_dataloader(dataloader)

    def on_train_start(self) -> None:
        """After a load, bring the generators back to where they were."""
        super().on_train_start()
        resumption, self._resumption = self._resumption, None
        if resumption is not None:
            resumption.finish()

    def teardown(self) -> None:
        """Wait for the background save, so that `fit` returns only once it has committed."""
        self._resumption = None
        try:
            self._wait()
        finally:
            super().teardown()

    def _mesh(self) -> list[int]:
        return list(self.device_mesh.shape)

    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer


def _is_stock_folder(path: Path) -> bool:
    return os.path.isfile(os.path.join(path, "meta.pt")) and not holds_checkpoint(os.fspath(path))


def _is_stock(path: Path) -> bool:
    """Whether Lightning wrote a checkpoint without zckpt."""
    return os.path.isfile(path) or _is_stock_folder(path)


def _is_other_kind(path: Path) -> bool:
    """Whether `path` has what a save would refuse to replace, or a link whose target it would replace."""
    return _is_stock(path) or os.path.islink(path)


def _save_and_swap(runtime: TorchRuntime, request: SaveRequest, path: str) -> None:
    """Save to a hidden folder, which then takes the place of what is at `path`."""
    team = Team(runtime.communicator(None, None))
    with contextlib.ExitStack() as swap:

        def begin() -> bytes:
            draft = swap.enter_context(outputs.in_place_of_link(path, _CHECKPOINT_FILES))
            return os.fsencode(draft)

        draft = os.fsdecode(team.lead("begin", begin, decision=bytes))
        saves.save(runtime, team.communicator, dataclasses.replace(request, path=draft))
        team.lead("commit", swap.close)
