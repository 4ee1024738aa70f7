"""Saved values for those who only read: tensors and per-rank values are fetched when they are asked for."""

from collections.abc import Sequence
from typing import Any, NoReturn

from zckpt.engine.reader.lazy import LazyArray
from zckpt.engine.saved.state import SavedState
from zckpt.engine.state.tensors import SaveOnly
from zckpt.errors import UnsupportedValueError
from zckpt.format.registry import BY_NAME, Opaque, rebuild
from zckpt.format.values import Decoder, Node, references, tag_of


def metadata_of(source: SavedState) -> dict[Any, Any]:
    """The dict that the save was given as `metadata`."""
    return dict(ReadingDecoder(source).decode(source.manifest.metadata))


class ReadingDecoder(Decoder):
    """Turns nodes into the values of `Checkpoint.state`. It reads no file itself."""

    def __init__(self, source: SavedState) -> None:
        self._source = source

    def tensor(self, name: str) -> LazyArray:
        """A tensor becomes a lazy array."""
        return LazyArray(self._source, name)

    def per_rank(self, name: str, world_size: int) -> "_RankValues":
        """A per-rank value becomes a lazy sequence, with an item for each rank that saved."""
        return _RankValues(self._source, name, world_size)

    def object(self, name: str, value: Any) -> Any:
        """An object is rebuilt if its type is registered, and otherwise stays opaque."""
        if name in BY_NAME:
            return rebuild(name, value, self._source.url)
        return Opaque(name, value)

    def decode(self, node: Node, depth: int = 0) -> Any:
        """As the base class does, but a user's object that holds tensors stays opaque.

        Its registered `decode` would expect real tensors. Python's own containers hold lazy arrays as well as any.
        """
        is_users_object = tag_of(node) == "object" and not node["type"].startswith("python.")
        if is_users_object and any(references(node)):
            return Opaque(node["type"], self.decode(node["value"], depth + 1))
        return super().decode(node, depth)


class _RankValues(Sequence[Any], SaveOnly):
    """Each saving rank's value, read when it is asked for. None for a rank that had none.

    It equals any sequence of equal items. Like a lazy array, it hashes by identity.
    """

    def __init__(self, source: SavedState, name: str, world_size: int) -> None:
        self._source = source
        self._name = name
        self._ranks = range(world_size)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: Any) -> Any:
        if isinstance(rank, slice):
            return [self[one] for one in self._ranks[rank]]
        nodes = self._source.rank_values(self._ranks[rank], self._name)
        return ReadingDecoder(self._source).decode(nodes.get(self._name))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or isinstance(other, str | bytes):
            return NotImplemented
        if other is self:
            return True
        return len(self) == len(other) and list(self) == list(other)

    __hash__ = object.__hash__

    def __zckpt_tensor__(self) -> NoReturn:
        """A save asks for this if it is given the whole `Checkpoint.state`."""
        raise UnsupportedValueError(
            f"Cannot save {self._name!r} of {self._source.url}: it has a value for each rank that saved it. Leave it "
            "out of the state, or keep one rank's, as in zckpt.PerRank(values[0])."
        )

    def __repr__(self) -> str:
        return f"<per-rank values {self._name!r} of {len(self)} ranks>"
