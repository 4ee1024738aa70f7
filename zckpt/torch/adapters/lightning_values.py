"""Dataclasses, Enums and the like in a Lightning checkpoint, whose entries are loaded with no target to fill."""

from collections.abc import Iterable, Mapping
from typing import Any

from zckpt.engine.load.match.classes.nodes import has_labels
from zckpt.engine.load.match.classes.supply import Schema, Supply
from zckpt.engine.load.match.finish import Finish, filling
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.format.values import Node

HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class Entry(MatchingHolder):
    """A target for one entry, which is built with the supplied classes. A warning names any class that is lacking."""

    def __init__(self, supply: Supply) -> None:
        super().__init__(None)
        self._supply = supply
        self.value: Any = None

    def restore(self, contents: Any) -> None:
        self.value = contents

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        contents = matcher.new_value(node, place._replace(rule=Rule.SAVED_DECIDES, supply=self._supply))
        return filling(self, self.restore, contents)


def keys_with_classes(saved: Mapping[Any, Node]) -> list[str]:
    """The entries that need an `Entry`. Weights and optimizers have rules of their own."""
    return [key for key, node in saved.items() if key not in ("state_dict", "optimizer_states") and has_labels(node)]


def classes_of(owners: Iterable[Any]) -> Supply:
    """The classes in the attributes and annotations of these objects."""
    return Supply(*(source for owner in owners for source in (vars(owner), Schema(type(owner)))))


def values_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A loaded checkpoint, with each `Entry` replaced by its value."""
    built = {key: entry.value for key, entry in checkpoint.items() if isinstance(entry, Entry)}
    return {**checkpoint, **built}
