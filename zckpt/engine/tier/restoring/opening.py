"""Open a step of the local tier on all ranks: its source, and the courier through which the ranks serve one another."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from zckpt.engine.ranks.communicator import Solo
from zckpt.engine.ranks.team import Team
from zckpt.engine.tier.nodes import Nodes
from zckpt.engine.tier.restoring.courier import Courier
from zckpt.engine.tier.restoring.holdings import Holdings
from zckpt.engine.tier.restoring.places import Tier, answer
from zckpt.engine.tier.restoring.source import TierSource
from zckpt.storage.base import Storage


@dataclass(frozen=True)
class Copies:
    """All places that may have copies of one step, as one rank sees them."""

    nodes: Nodes
    holdings: Holdings
    #: Where the step lies, or would lie, on this rank's node.
    folder: Storage
    #: Likewise in the directory and the mirror, as far as the run has these.
    shared: Mapping[Tier, Storage]

    def open(self, team: Team, side_team: Team, cleanup: contextlib.ExitStack) -> tuple[TierSource, Courier]:
        """On every rank. The source can be read until any rank's `cleanup` ends. The courier takes `side_team`."""
        if len(self.nodes.all) == 1:
            side_team = Team(Solo())  # there is nobody to ask, so no connections are made for that
        courier = Courier(side_team, functools.partial(answer, self.folder))
        source = team.each(
            "open the step", lambda: TierSource(self.folder, self.holdings, self.nodes, courier, self.shared, cleanup)
        )
        courier.start()
        cleanup.callback(courier.leave)
        return source, courier
