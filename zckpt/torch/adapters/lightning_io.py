"""Lightning's checkpoint plug-in. Lightning calls it on one rank at a time, so it never involves the others."""

import contextlib
import copy
import dataclasses
import glob
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch

from zckpt.engine.chunks.source import Source
from zckpt.engine.load.match.classes.supply import Supply
from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.load.selection import Globs
from zckpt.engine.ranks.communicator import Solo
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import log
from zckpt.engine.save import background
from zckpt.engine.save.protocol import SaveRequest
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.holders import Holder
from zckpt.errors import UnsupportedValueError, UsageError
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import name_of
from zckpt.format.registry import add_type
from zckpt.format.values import Node, entries
from zckpt.storage import Path, StorageOptions, locate, locate_readable
from zckpt.storage.base import Storage
from zckpt.storage.readonly.storage import ReadOnlyStorage
from zckpt.torch import internals
from zckpt.torch.adapters import lightning_values, partial
from zckpt.torch.runtime import TorchRuntime
from zckpt.torch.state.adapter import TorchAdapter

try:
    from lightning.fabric import plugins, utilities
except ImportError:
    if not TYPE_CHECKING:
        try:
            from lightning_fabric import plugins, utilities
        except ImportError as error:
            raise ImportError("CheckpointIO needs Lightning. Install zckpt with its `lightning` extra.") from error

#: The entry in which zckpt's ModelParallelStrategy keeps what each rank has its own of.
PER_RANK = "zckpt_ranks"


class _ValuesOnly(TorchAdapter):
    """Refuses objects with `state_dict`: a load has none to fill here, so they would come back as dicts."""

    def holder(self, value: Any) -> Holder | None:
        return value if isinstance(value, Holder) else None


class _ValuesOnlyRuntime(TorchRuntime):
    def adapter(self, world_size: int) -> Adapter:
        return _ValuesOnly(world_size)


class _Collecting(_ValuesOnly):
    """Lists the torch tensors that a load makes."""

    def __init__(self) -> None:
        super().__init__(world_size=1)
        self.made: list[torch.Tensor] = []

    def allocate(self, info: TensorInfo, like: Any = None) -> Any:
        value = super().allocate(info, like)
        if isinstance(value, torch.Tensor):
            self.made.append(value)
        return value


class PartialSaves:
    """The options by which Lightning's saves write less: `incremental`, `include` and `exclude`."""

    def __init__(self, incremental: bool, include: Globs | None, exclude: Globs | None) -> None:
        self._is_incremental = incremental
        self.part = partial.part_of(include, exclude)
        #: Of the checkpoint that was last saved or loaded. Lightning removes one only after it has saved another.
        self.last_path: Path | Storage | None = None

    def apply(self, request: SaveRequest) -> SaveRequest:
        """The next save, with these options."""
        base = self.last_path if self._is_incremental else None
        self.last_path = request.path
        return dataclasses.replace(
            request,
            base=base,
            include=self.part.include,
            exclude=self.part.exclude,
            select_within="state_dict",
            metadata=partial.metadata_of(self.part),
        )


class CheckpointIO(plugins.CheckpointIO):
    """Makes a Lightning `Trainer` or `Fabric` write and read zckpt checkpoints.

    The arguments are those of `zckpt.save` and `zckpt.load`. Import Lightning before you create this.

    Args:
        incremental: Give each save the checkpoint that was last saved or loaded as its `base`.
        include: As for `zckpt.save`, but for the names in the module's `state_dict`.
        exclude: Likewise. Leave out only what is frozen: a plug-in cannot check that. To load such a checkpoint, set
            the module's `strict_loading` to False.

    Example:
        trainer = Trainer(plugins=[CheckpointIO()])
        trainer.fit(model, ckpt_path="last")
    """

    def __init__(
        self,
        *,
        compression: Literal["zstd", "lz4"] | None = None,
        packed: bool = False,
        verify: Literal["full", "fast"] = "full",
        storage_options: StorageOptions = None,
        incremental: bool = False,
        include: Globs | None = None,
        exclude: Globs | None = None,
    ) -> None:
        self._saving = PartialSaves(incremental, include, exclude)
        self._storage_options = storage_options
        self._compression = compression
        self._packed = packed
        self._verify = verify
        register_with_lightning()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: StorageOptions = None) -> None:
        """Write atomically, in place of any checkpoint at `path`.

        Raises:
            UnsupportedValueError: The checkpoint holds a module, or a value that only pickle could save.
            CheckpointError: Any other error of `zckpt.save`.
        """
        request = SaveRequest(
            path=path,
            state=storable(checkpoint),
            step=step_of(checkpoint),
            compression=self._compression,
            packed=self._packed,
            overwrite=True,
            storage_options={**(self._storage_options or {}), **(storage_options or {})},
        )
        with explaining_hyperparameters(), _link_set_aside(path):
            background.save(_ValuesOnlyRuntime(), Solo(), self._saving.apply(request))

    def load_checkpoint(self, path: Path, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """The whole checkpoint, verified. No code is ever run from it, whatever `weights_only` says.

        Raises:
            UsageError: `path` is a file, or `map_location` is neither a device nor None.
            CheckpointNotFoundError: There is no checkpoint at `path`.
            CorruptCheckpointError: The checkpoint is damaged.
        """
        if not isinstance(map_location, str | torch.device | None):
            raise UsageError(f"map_location is {map_location!r:.80}. Pass a device, or None for the CPU.")
        storage = locate_readable(path, self._storage_options)
        saved = entries_of(storage)
        checkpoint = dict.fromkeys(key for key in saved if key != PER_RANK)
        for key in lightning_values.keys_with_classes(saved):
            if key in checkpoint and key not in lightning_values.HYPERPARAMETERS:
                checkpoint[key] = lightning_values.Entry(Supply())  # a plug-in sees no class, so this only warns
        made = read_alone(storage, saved, checkpoint, self._verify)
        if not isinstance(storage, ReadOnlyStorage):  # nothing can be shared with what lies there
            self._saving.last_path = path
        if map_location is None or torch.device(map_location).type == "cpu":
            return checkpoint
        # The copy takes each tensor from the memo, and keeps the rest: ties, types, and a state dict's `_metadata`.
        moved = {id(tensor): tensor.to(map_location) for tensor in made}
        return copy.deepcopy(checkpoint, moved)

    def remove_checkpoint(self, path: Path) -> None:
        """Remove a checkpoint, a link to one, or a file from before this plug-in; never another kind of folder."""
        if os.path.islink(path) or os.path.isfile(path):
            os.unlink(path)
            return
        storage = locate(path, self._storage_options)
        if storage.holds_checkpoint():
            storage.remove()
        elif os.path.exists(path):
            log.warning("%s is not a zckpt checkpoint, so it was not removed.", path)


def storable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint in which the class of OmegaConf's hyperparameters is text, as Lightning accepts too."""
    register_with_lightning()  # a spawned rank has the plug-in without having made it
    stored = dict(checkpoint)
    for key in ("hparams_type", "datamodule_hparams_type"):
        if isinstance(stored.get(key), type):
            stored[key] = stored[key].__name__
    return stored


def step_of(checkpoint: dict[str, Any]) -> int | None:
    """The step to record in the manifest."""
    step = checkpoint.get("global_step")
    return step if type(step) is int and step >= 0 else None


@contextlib.contextmanager
def explaining_hyperparameters() -> Iterator[None]:
    """Add Lightning's remedy to the error for a hyperparameter that cannot be saved."""
    try:
        yield
    except UnsupportedValueError as error:
        if "hyper_parameters/" not in str(error):
            raise
        raise UnsupportedValueError(f"{error} Or leave it out with save_hyperparameters(ignore=[...]).") from error


def entries_of(storage: Storage) -> dict[Any, Node]:
    """The top-level entries of a checkpoint, as the manifest has them."""
    register_with_lightning()
    background.wait_until_idle()
    if not isinstance(storage, ReadOnlyStorage) and os.path.isfile(storage.url):
        raise UsageError(
            f"{storage.url} is a file, and a zckpt checkpoint is a folder. If Lightning wrote it without zckpt, run "
            "`zckpt convert SRC DST` on it first."
        )
    return entries(Source.open(storage).manifest.state) or {}


def read_alone(storage: Storage, saved: Iterable[Any], checkpoint: dict[str, Any], verify: str) -> list[torch.Tensor]:
    """Fill in those of the `saved` keys that `checkpoint` has, in this process alone. Returns the new tensors."""
    others = [glob.escape(name_of((key,))) for key in saved if key not in checkpoint]
    request = LoadRequest(path=storage, state=checkpoint, reshard=True, verify=verify, exclude=others)
    adapter = _Collecting()
    report = Load(Team(Solo()), adapter, request).run()
    partial.warn_if_partial(report.metadata, report.path)
    checkpoint.update(lightning_values.values_of(checkpoint))
    return adapter.made


def register_with_lightning() -> None:
    """Make the plug-in and `AttributeDict` known for each Lightning package that is imported.

    `lightning` and `pytorch_lightning` are two copies of one library, and each checks for its own classes.
    """
    for package in ("lightning.fabric", "lightning_fabric"):
        for base in internals.loaded(f"{package}.plugins", "CheckpointIO"):
            base.register(CheckpointIO)  # type: ignore[attr-defined]
        for cls in internals.loaded(f"{package}.utilities", "AttributeDict"):
            add_type(cls, "lightning.AttributeDict", dict, utilities.AttributeDict)


@contextlib.contextmanager
def _link_set_aside(path: Path) -> Iterator[None]:
    """Remove a link at `path` for the time of a save, and put it back if the save fails.

    `save_last="link"` leaves a link to another checkpoint, which saving through the link would replace.
    """
    if not os.path.islink(path):
        yield
        return
    target = os.readlink(path)
    os.unlink(path)
    try:
        yield
    finally:
        if not os.path.lexists(path):
            os.symlink(target, path)
