"""Whether a step fits on every node, and the removal of old steps.

As in a directory, they go before the new step is written, as many as `keep` allows beside it. So a node needs no more
than `keep` steps' room, which matters most on a RAM disk. If the step would not fit even then, nothing is removed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from zckpt.engine.ranks.team import Team, always
from zckpt.engine.tier import folder
from zckpt.engine.tier.ledger import Ledger
from zckpt.engine.tier.nodes import Node, Nodes
from zckpt.engine.tier.tier import LocalTier
from zckpt.errors import CheckpointError


@dataclass(frozen=True)
class Keeping:
    """What the manager decides about old steps. Both run on rank 0, and may take any time."""

    #: The steps of a ledger that may go, given how many more are about to come, and whether a disk is short of space.
    surplus: Callable[[Ledger, int, bool], list[int]]
    #: Returns once a step may be removed, though its copy to the directory was still reading it.
    wait_for_readers: Callable[[int], None]


class _Space(Struct, frozen=True, array_like=True):
    #: What this rank has yet to write.
    need: int
    #: On its node, if it is the leader and the disk has a limit.
    free: int | None


class _Shortage(Struct, frozen=True):
    #: The bytes that each node needs, by its leader, of those nodes that do not have them.
    needs: dict[int, int]
    #: The steps that may go now.
    steps: list[int]


def make_room(
    team: Team,
    tier: LocalTier,
    ledger: Ledger,
    keeping: Keeping,
    partners: Mapping[int, Sequence[int]],
    need: int,
    *,
    is_exact: bool,
) -> Ledger:
    """Make room for `need` bytes from this rank, and for their copies. Returns the ledger as it is then.

    Unless it `is_exact`, `need` is only an upper bound, and no reason to refuse.
    """
    nodes = tier.nodes

    def measure() -> _Space:
        return _Space(need, tier.local.free_bytes() if nodes.is_leader else None)

    def compare(spaces: list[_Space]) -> _Shortage:
        needs = _short_nodes(nodes, partners, spaces)
        return _Shortage(needs, keeping.surplus(ledger, 1, bool(needs)))

    shortage = team.vote("make room", measure, compare, ballot=_Space, decision=_Shortage, keep_waiting=always)

    def require_space() -> None:
        if is_exact and team.rank in shortage.needs:
            _require_space(tier, nodes.own, shortage.needs[team.rank], shortage.steps)

    if shortage.needs:
        team.each("make room", require_space)
    if not shortage.steps:
        return ledger
    ledger = ledger.without(shortage.steps)
    tier.publish(team, ledger, to_directory=False)  # which gets the next one
    remove_steps(team, tier, ledger, keeping, shortage.steps)
    return ledger


def remove_steps(team: Team, tier: LocalTier, ledger: Ledger, keeping: Keeping, steps: Sequence[int]) -> None:
    """Delete steps that the published ledger no longer lists."""

    def wait_for_readers() -> None:
        for step in steps:
            keeping.wait_for_readers(step)

    if steps:
        team.lead("rotate", wait_for_readers)
        team.each("rotate", lambda: tier.on_leader(lambda: folder.tidy(tier.local, ledger)))


def _short_nodes(nodes: Nodes, partners: Mapping[int, Sequence[int]], spaces: Sequence[_Space]) -> dict[int, int]:
    needs = [0] * len(nodes.all)
    for rank, space in enumerate(spaces):
        for holder in (rank, *partners[rank]):
            needs[nodes.number_of[holder]] += space.need
    short = {}
    for node, need in zip(nodes.all, needs, strict=True):
        free = spaces[node.leader].free
        if free is not None and need > free:
            short[node.leader] = need
    return short


def _require_space(tier: LocalTier, node: Node, need: int, leaving: Sequence[int]) -> None:
    spare = (tier.local.free_bytes() or 0) + sum(tier.at(step).reclaimable_bytes() for step in leaving)
    if need <= spare:
        return
    set_aside = [name for name in tier.local.children() if name.startswith((folder.OTHER_RUN, folder.PASSED_OVER))]
    hint = f" Its {set_aside[0]} holds steps that this run does not use." if set_aside else ""
    raise CheckpointError(
        f"The local disk of {node.name} is too full: its share of the step needs {need:,} bytes, and it has {spare:,} "
        f"to spare. Free {need - spare:,} more, or lower keep or local_copies.{hint} Nothing was written or removed."
    )
