"""A save between its two halves: all is agreed and planned, and no storage has been touched."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, structs

from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.save.commit import Draft, check_rank_values, draft_manifest
from zckpt.engine.save.planning import RankPlan, check_footprint
from zckpt.engine.save.writing import Written
from zckpt.engine.state.capture import Captured
from zckpt.errors import UnsupportedValueError
from zckpt.format.manifest import clashing_names
from zckpt.format.rank_copies import RankCopies
from zckpt.format.values import Node
from zckpt.storage.base import Storage


@dataclass(frozen=True)
class Planned:
    """What one rank brings to the second half."""

    url: str
    step: int | None
    metadata: Node
    encoding: Encoding
    captured: Captured
    plan: RankPlan
    #: The values of all ranks, on rank 0.
    tree: Node
    rank_copies: dict[str, RankCopies]

    def value_bytes(self) -> int:
        """Check this rank's per-rank values, and return what they add to its part."""
        return check_rank_values(self.captured.per_rank, self.plan.shared.tables.tensors)

    def draft(self, value_bytes: Sequence[int]) -> tuple[Draft, int]:
        """On rank 0, given each rank's `value_bytes`: the checked manifest, and about how many bytes all will take."""
        tables, size = self.plan.shared.tables, len(value_bytes)
        clashes = clashing_names(self.tree, tables.tensors)
        if clashes:
            raise UnsupportedValueError(
                f"The ranks use the name {clashes[0]!r} for two entries, of which one is a per-rank value. "
                "A name is the keys as text, joined by '/'. Rename one."
            )
        manifest = draft_manifest(
            tables, self.encoding, world_size=size, step=self.step, metadata=self.metadata, state=self.tree
        )
        draft = Draft.checked(structs.replace(manifest, rank_copies=self.rank_copies), dict(enumerate(value_bytes)))
        return draft, check_footprint(tables, self.encoding, self.url)


class Totals(Struct, array_like=True):
    """What all ranks have written."""

    chunk_bytes: int
    sliver_bytes: int
    reused_bytes: int

    @staticmethod
    def of(shares: Sequence[Written]) -> "Totals":
        """The sums over all ranks."""
        return Totals(
            chunk_bytes=sum(one.chunk_bytes for one in shares),
            sliver_bytes=sum(one.sliver_bytes for one in shares),
            reused_bytes=sum(one.reused_bytes for one in shares),
        )


class Stored(NamedTuple):
    """What the second half gives each rank."""

    totals: Totals
    #: The checkpoint that files were looked for in.
    base: Storage | None
