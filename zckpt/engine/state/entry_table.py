"""The names that tensors and per-rank values get while a state is taken apart, for a save or for a conversion."""

from typing import Generic, TypeVar

from zckpt.errors import UnsupportedValueError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import TAG, Node, is_text

T = TypeVar("T")


class EntryTable(Generic[T]):
    """Gives each entry a name of its own, and the node that stands for it in the tree of plain values."""

    def __init__(self, remedy: str) -> None:
        """`remedy` ends the error for a name that cannot be used."""
        self.tensors: dict[str, T] = {}
        #: The keys that lead to each tensor. A name does not tell them, since a key may hold a '/'.
        self.keys: dict[str, tuple[str, ...]] = {}
        self._names: set[str] = set()
        self._remedy = remedy

    def add_tensor(self, tensor: T, keys: Keys) -> Node:
        """List a tensor, and return its node."""
        name = self._claim(keys)
        self.tensors[name] = tensor
        self.keys[name] = tuple(map(str, keys))
        return {TAG: "tensor", "name": name}

    def add_per_rank(self, keys: Keys, world_size: int) -> Node:
        """Return the node of a per-rank value. The caller keeps the ranks' values, under the name in that node."""
        return {TAG: "per_rank", "name": self._claim(keys), "world_size": world_size}

    def _claim(self, keys: Keys) -> str:
        name = name_of(keys)
        if not is_text(name):
            raise UnsupportedValueError(f"The name {name!a} is not valid Unicode. {self._remedy}")
        if name in self._names:
            raise UnsupportedValueError(
                f"Two entries have the name {name!r}, since a name is the keys joined by '/'. {self._remedy}"
            )
        self._names.add(name)
        return name
