"""The counterpart of Lightning's `load_from_checkpoint`, which itself always calls `torch.load`."""

import contextlib
import sys
import typing
from typing import Any

from zckpt.convert.files.sources import locate_checkpoint
from zckpt.engine.load.match.classes.supply import Schema, Supply
from zckpt.engine.load.match.finish import Finish
from zckpt.engine.load.match.matching import Matching, Place
from zckpt.errors import UsageError
from zckpt.format.classes import omega
from zckpt.format.values import Node, entries, with_entries
from zckpt.integrations.lightning import framework
from zckpt.storage import Path, StorageOptions
from zckpt.torch.adapters import lightning_io
from zckpt.torch.adapters.lightning_values import Entry


def load_from_checkpoint(
    cls: Any,
    path: Path,
    /,
    *,
    map_location: Any = None,
    strict: bool | None = None,
    storage_options: StorageOptions = None,
    **arguments: Any,
) -> Any:
    """Make a module from the hyperparameters and the weights in a checkpoint, in this process alone.

    Args:
        cls: A subclass of `LightningModule`, or of `LightningDataModule`.
        path: A checkpoint that zckpt's `ModelParallelStrategy` or `CheckpointIO` wrote, on any number of ranks.
            It may lie on a web server, on the hub or in a zip.
        map_location: The device for the module; by default the CPU.
        strict: Refuse weights that do not match the module. By default its `strict_loading` decides.
        storage_options: As for `zckpt.load`.
        arguments: Arguments of `cls`, in place of the saved hyperparameters of the same names.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        CorruptCheckpointError: The checkpoint is damaged.

    Example:
        >>> model = load_from_checkpoint(Regressor, "run/last.ckpt")
    """
    key = getattr(cls, "CHECKPOINT_HYPER_PARAMS_KEY", None)
    if key is None:
        raise UsageError(f"cls is {cls!r:.80}. Pass a subclass of LightningModule, and then the path.")
    storage = locate_checkpoint(path, storage_options)
    saved = lightning_io.entries_of(storage)
    others = ("optimizer_states", lightning_io.PER_RANK, key)
    checkpoint: dict[str, Any] = dict.fromkeys(name for name in saved if name not in others)
    # They may be one argument, such as a Hydra config, for which the caller has given another.
    is_replaced = any(name == saved.get(cls.CHECKPOINT_HYPER_PARAMS_NAME) for name in arguments)
    if key in saved and not is_replaced:
        checkpoint[key] = _Hyperparameters(cls, set(arguments))
    lightning_io.read_alone(storage, saved, checkpoint, "full")
    checkpoint.setdefault(key, {})
    if omega.is_config(type(checkpoint[key])):
        checkpoint[cls.CHECKPOINT_HYPER_PARAMS_TYPE] = type(checkpoint[key])
    checkpoint[key].update(arguments)
    made = framework.construct(cls, checkpoint, strict, arguments)
    if map_location is not None and hasattr(made, "to"):
        made = made.to(map_location)
    return made


class _Hyperparameters(Entry):
    """Builds the saved arguments of a class, but for those that are `given`, with the classes that it supplies."""

    def __init__(self, cls: type, given: set[str]) -> None:
        super().__init__(Supply(*_classes_of_arguments(cls)))
        self._given = given

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        saved = entries(node)
        if saved is not None:
            node = with_entries(node, [(name, item) for name, item in saved.items() if name not in self._given])
        return super().match(matcher, node, place)


def _classes_of_arguments(cls: type) -> list[Any]:
    """Those that its constructors' annotations name, and OmegaConf's if that is imported. A checkpoint imports none."""
    found: list[Any] = []
    for base in cls.__mro__:
        with contextlib.suppress(NameError, TypeError, KeyError):
            found += typing.get_type_hints(vars(base)["__init__"]).values()
    found += [Schema(one) for one in found if isinstance(one, type)]
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None:
        found += [omegaconf.DictConfig, omegaconf.ListConfig]
    return found
