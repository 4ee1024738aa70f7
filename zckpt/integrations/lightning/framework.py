"""Lightning itself, and all of its names that zckpt needs and that it does not document."""

import importlib
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from zckpt.errors import UsageError


def _import_lightning() -> Any:
    """`lightning.pytorch` and `pytorch_lightning` are two copies of one library. Take the one that is in use."""
    names = ["lightning.pytorch", "pytorch_lightning"]
    for name in sorted(names, key=lambda name: name not in sys.modules):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name.partition(".")[0]:
                raise
    raise ModuleNotFoundError(
        "zckpt.integrations.lightning needs Lightning. Install it with: pip install 'zckpt[lightning]'",
        name="lightning",
    )


if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from lightning.pytorch.strategies import ModelParallelStrategy as StockStrategy
else:
    Callback = _import_lightning().Callback
    StockStrategy = _import_lightning().strategies.ModelParallelStrategy

__all__ = [
    "Callback",
    "Position",
    "StockStrategy",
    "construct",
    "dump_checkpoint",
    "forget_training_loaders",
    "has_saved_last",
    "last_checkpoint",
    "let_choose_checkpoint",
    "position_of",
    "set_batches_done",
    "take_loader_states",
    "wraps_random_sampler",
]

_BASES = ("LightningModule", "LightningDataModule")
_INSTANTIATOR = "_instantiator"


def construct(cls: Any, checkpoint: dict[str, Any], strict: bool | None, arguments: dict[str, Any]) -> Any:
    """What `load_from_checkpoint` does once it has read the file."""
    package = next(base.__module__ for base in cls.__mro__ if base.__name__ in _BASES).partition(".core.")[0]
    load_state = getattr(importlib.import_module(f"{package}.core.saving"), "_load_state", None)
    if load_state is None:
        raise _gone("_load_state")
    checkpoint, _ = importlib.import_module(f"{package}.utilities.migration").migrate_checkpoint(checkpoint)
    if _INSTANTIATOR in checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] and _INSTANTIATOR not in arguments:
        raise UsageError(
            "The checkpoint asks for LightningCLI's instantiator, which imports and calls whatever its hyperparameters "
            f"name. If you trust its author, pass {_INSTANTIATOR}='{package}.cli.instantiate_module'. To have the "
            f"class called with the saved values as they are, pass {_INSTANTIATOR}=None."
        )
    return load_state(cls, checkpoint, strict=strict, **{_INSTANTIATOR: None, **arguments})


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    """The dict that `trainer.save_checkpoint` would hand to the strategy."""
    return dict(_connector(trainer, "dump_checkpoint").dump_checkpoint(weights_only=False))


def last_checkpoint(trainer: Any) -> str | None:
    """What `ckpt_path="last"` stands for; None if there is no such checkpoint."""
    connector = _connector(trainer, "_parse_ckpt_path")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
        path = connector._parse_ckpt_path(trainer.state.fn, "last", model_provided=True, model_connected=True)
    return None if path is None else str(path)


def has_saved_last(keeper: Any, step: int) -> bool:
    """Whether a `ModelCheckpoint` has just made this step the one that `ckpt_path="last"` resumes from."""
    is_resumable = keeper.save_last and not keeper.save_weights_only
    return bool(is_resumable and getattr(keeper, "_last_global_step_saved", None) == step)


def let_choose_checkpoint(trainer: Any, choose: Callable[[Any], Any]) -> None:
    """Once, right before Lightning loads, have `choose` turn `ckpt_path` into another path, or into None.

    The strategy's `load_checkpoint` would be too late to say that there is nothing to resume from.
    """
    connector = _connector(trainer, "resume_start")

    def resume_start(path: Any = None, **options: Any) -> None:
        del connector.resume_start
        connector.resume_start(choose(path), **options)

    connector.resume_start = resume_start


def _connector(trainer: Any, method: str) -> Any:
    connector = getattr(trainer, "_checkpoint_connector", None)
    if not hasattr(connector, method):
        raise _gone(f"the checkpoint connector's {method}")
    return connector


def take_loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    """Remove this rank's states of the training loaders from a checkpoint, and return them."""
    if "loops" not in checkpoint:
        return []
    return list(_inside(checkpoint, "loops", "fit_loop", "state_dict").pop("combined_loader", []))


def forget_training_loaders(trainer: Any) -> None:
    """Have Lightning set them up anew. `estimated_stepping_batches` starts them before a checkpoint is loaded."""
    if not hasattr(trainer.fit_loop, "_combined_loader"):
        raise _gone("the fit loop's _combined_loader")
    trainer.fit_loop._combined_loader = None


class Position(NamedTuple):
    """Where in training a checkpoint was saved."""

    #: Of the next batch.
    epoch: int
    is_mid_epoch: bool
    #: Whether a run that resumes here makes one data iterator more than an unbroken one.
    has_spare_iterator: bool


def position_of(checkpoint: dict[str, Any]) -> Position:
    """From Lightning's counters, in which an epoch or a batch is started, then processed, and then completed."""
    epochs = _inside(checkpoint, "loops", "fit_loop", "epoch_progress", "current")
    batches = _inside(checkpoint, "loops", "fit_loop", "epoch_loop.batch_progress")
    if not batches["is_last_batch"]:
        return Position(epochs["processed"], is_mid_epoch=True, has_spare_iterator=True)
    # From the validation that ends an epoch, Lightning enters that epoch once more, only to leave it.
    is_batch_completed = batches["current"]["completed"] == batches["current"]["processed"]
    is_validating = is_batch_completed and epochs["processed"] < epochs["started"]
    return Position(epochs["started"], is_mid_epoch=False, has_spare_iterator=is_validating)


def set_batches_done(trainer: Any, count: int) -> None:
    """Change Lightning's count of the batches of this epoch, by which it tells when the epoch ends."""
    try:
        counters = trainer.fit_loop.epoch_loop.batch_progress.current
        change = count - counters.ready
        for stage in ("ready", "started", "processed", "completed"):
            setattr(counters, stage, getattr(counters, stage) + change)
    except AttributeError as error:
        raise _gone("the counters in fit_loop.epoch_loop.batch_progress") from error


def wraps_random_sampler(sampler: Any) -> bool:
    """Whether this is Lightning's `DistributedSamplerWrapper`, around a sampler whose order no epoch decides."""
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    return hasattr(inner, "generator") and not hasattr(inner, "set_epoch")


def _inside(checkpoint: dict[str, Any], *keys: str) -> Any:
    value = checkpoint
    for key in keys:
        if key not in value:
            raise _gone(f"the checkpoint's entry {'/'.join(keys)}")
        value = value[key]
    return value


def _gone(what: str) -> UsageError:
    return UsageError(f"zckpt needs {what}, which this version of Lightning lacks. Install Lightning 2.6.")
