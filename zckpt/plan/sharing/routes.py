"""How a turn's blocks get from the rank that fetches them to the rest of their circle.

They spread along trees: one inside the fetcher's group, one across the groups, and one inside each other group. In
every tree, neighbours are a power of two apart in their list. So whichever rank fetches, a rank has O(log N) peers
in a circle, and a block makes O(log N) hops. Only ranks that need a block pass it on.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from zckpt.plan.sharing.turns import Turn


class Route(NamedTuple):
    """One rank's neighbours on the way of some blocks."""

    #: None for the rank that fetches them.
    source: int | None
    targets: list[int]


def route_of(turn: Turn, rank: int) -> Route:
    """The route for one rank of the turn's circle."""
    circle = turn.circle
    group, place = _seat_of(turn, rank)
    # Blocks cross from group to group between the ranks at one place, which even the smallest group has.
    crossing = turn.place % min(map(len, circle))
    inside = _in_tree(circle[group], place, root=turn.place if group == turn.group else crossing)
    if place != crossing:
        return inside
    across = _in_tree([ranks[crossing] for ranks in circle], group, root=turn.group)
    source = inside.source if group == turn.group else across.source
    return Route(source, across.targets + inside.targets)


def _seat_of(turn: Turn, rank: int) -> tuple[int, int]:
    for group, ranks in enumerate(turn.circle):
        place = bisect.bisect_left(ranks, rank)
        if place < len(ranks) and ranks[place] == rank:
            return group, place
    raise ValueError(f"rank {rank} is not in the circle")


def _in_tree(ranks: Sequence[int], place: int, root: int) -> Route:
    """A binomial tree to each side of the root. The rank at distance 12 has the parent 8 and the children 14 and 13."""
    steps = [1 << bit for bit in reversed(range(len(ranks).bit_length()))]
    if place == root:
        source = None
        children = [root + side * step for step in steps for side in (1, -1)]
    else:
        side, distance = (1 if place > root else -1), abs(place - root)
        lowest_bit = distance & -distance
        source = ranks[place - side * lowest_bit]
        children = [place + side * step for step in steps if step < lowest_bit]
    return Route(source, [ranks[child] for child in children if 0 <= child < len(ranks)])
