"""Saved values for those who only read: tensors and per-rank values are fetched when they are asked for."""

from collections.abc import Sequence
from typing import Any

from zckpt.engine.chunks.source import Source
from zckpt.engine.reader.lazy import LazyArray
from zckpt.format.registry import BY_NAME, Opaque, rebuild
from zckpt.format.values import Decoder, Node, references, tag_of


def metadata_of(source: Source) -> dict[Any, Any]:
    return dict(ReadingDecoder(source).decode(source.manifest.metadata))


class ReadingDecoder(Decoder):
    def __init__(self, source: Source) -> None:
        self._source = source

    def tensor(self, name: str) -> LazyArray:
        return LazyArray(self._source, name)

    def per_rank(self, name: str, world_size: int) -> "_RankValues":
        return _RankValues(self._source, name, world_size)

    def decode(self, node: Node, depth: int = 0) -> Any:
        # Python's own containers hold lazy arrays as well as any; the `decode` of another type expects real ones.
        if tag_of(node) == "object" and not node["type"].startswith("python.") and any(references(node)):
            return Opaque(node["type"], self.decode(node["value"], depth + 1))
        return super().decode(node, depth)

    def object(self, name: str, value: Any) -> Any:
        return rebuild(name, value, self._source.storage.url) if name in BY_NAME else Opaque(name, value)


class _RankValues(Sequence[Any]):
    """Each saving rank's value, read when it is asked for. None for a rank that had none."""

    def __init__(self, source: Source, name: str, world_size: int) -> None:
        self._source, self._name, self._ranks = source, name, range(world_size)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: Any) -> Any:
        if isinstance(rank, slice):
            return [self[one] for one in self._ranks[rank]]
        return ReadingDecoder(self._source).decode(
            self._source.rank_values(self._ranks[rank], self._name).get(self._name)
        )

    def __repr__(self) -> str:
        return f"<per-rank values {self._name!r} of {len(self)} ranks>"
