"""Checkpoints with only a part of a trainer's model. They record the patterns, so that a resume asks for no more."""

import glob
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from zckpt.engine.load.selection import Globs, Patterns, Selection
from zckpt.engine.results import warn
from zckpt.engine.save.selecting import below
from zckpt.errors import UsageError
from zckpt.torch.state.modules.tree import ModuleTree

_KEY = "model_part"


class Part(NamedTuple):
    """The arguments of a save or a load."""

    include: list[str] | None
    exclude: list[str] | None


def part_of(include: Globs | None, exclude: Globs | None) -> Part:
    """From a trainer's settings, which are patterns over the names in its model."""
    return Part(None if include is None else Patterns("include", include).texts, Patterns("exclude", exclude).texts)


def require_what_is_trained(part: Part, model: nn.Module) -> None:
    """Raise UsageError if a resume from this part would set a trained parameter back. Warn of running statistics."""
    selection = Selection(part.include, part.exclude)
    if not selection.is_partial:
        return
    tree = ModuleTree(model)
    names = [tree.clean_name_of_full(name) for name, parameter in model.named_parameters() if parameter.requires_grad]
    lost = [name for name in names if not selection.takes(name)]
    if lost:
        raise UsageError(
            f"The checkpoints would leave out {len(lost)} parameters that require grad, such as {lost[0]!r}, so a "
            "resume would undo their training. Change the patterns so that they are saved, or freeze them."
        )
    for prefix, member in tree.by_clean.items():
        is_counting = member.module.training and getattr(member.module, "track_running_stats", False)
        if is_counting and not selection.takes(f"{prefix}running_mean"):
            warn(
                f"The checkpoints leave out running statistics, such as '{prefix}running_mean', which change in "
                "training mode even if the weights are frozen. A resume will set them back."
            )
            return


def warn_if_partial(metadata: Mapping[Any, Any], path: str) -> None:
    """For a load that cannot tell whether the rest of the model has been set."""
    if _KEY in metadata:
        warn(f"{path} has only a part of the model. The rest stays as it is, and must be set otherwise.")


def metadata_of(part: Part) -> dict[str, Any]:
    """What a save must add to its metadata."""
    return {} if part.include is None and not part.exclude else {_KEY: list(part)}


def part_to_load(metadata: Mapping[Any, Any], model: str, others: Iterable[str]) -> Part:
    """For a load of the entry named `model` and of all the `others`. It is all None if the model was saved whole."""
    include, exclude = metadata.get(_KEY, (None, None))
    if include is not None:
        include = [*below(model, include), *map(glob.escape, others)]
    return Part(include, below(model, exclude) if exclude else None)
