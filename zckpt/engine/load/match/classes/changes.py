"""The records and configs that a load changes in place."""

from collections.abc import Callable
from typing import Any

from zckpt.format.values import Node, canonical


class Changes:
    """Makes sure that each object takes one saved value, and that it can be put back after a failed trial."""

    def __init__(self) -> None:
        #: Each object with its saved node, by its id.
        self._taken: dict[int, tuple[Any, Node]] = {}
        #: Each puts one object's own entries back as they were before the load.
        self.undos: list[Callable[[], None]] = []
        #: The objects' former entries, as dicts. A backup must cover what is inside them.
        self.entries: list[dict[Any, Any]] = []

    def take(self, target: Any, node: Node) -> bool:
        """False if the object is in the state a second time, for another saved value. Then it needs a copy."""
        _, first = self._taken.setdefault(id(target), (target, node))
        return first is node or canonical(first) == canonical(node)
