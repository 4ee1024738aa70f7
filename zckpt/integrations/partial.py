"""Checkpoints with only a part of a trainer's model. They record the patterns, so that a resume asks for no more."""

import glob
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from zckpt.engine.load.selection import Globs, Patterns
from zckpt.engine.save.selecting import below

_KEY = "model_part"


class Part(NamedTuple):
    """The arguments of a save or a load."""

    include: list[str] | None
    exclude: list[str] | None


def part_of(include: Globs | None, exclude: Globs | None) -> Part:
    """From a trainer's settings, which are patterns over the names in its model."""
    return Part(None if include is None else Patterns("include", include).texts, Patterns("exclude", exclude).texts)


def metadata_of(part: Part) -> dict[str, Any]:
    """What a save must add to its metadata."""
    return {} if part.include is None and not part.exclude else {_KEY: list(part)}


def part_to_load(metadata: Mapping[Any, Any], model: str, others: Iterable[str]) -> Part:
    """For a load of the entry named `model` and of all the `others`. It is all None if the model was saved whole."""
    include, exclude = metadata.get(_KEY, (None, None))
    if include is not None:
        include = [*below(model, include), *map(glob.escape, others)]
    return Part(include, below(model, exclude) if exclude else None)
