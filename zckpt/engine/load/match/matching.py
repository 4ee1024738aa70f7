"""What the matcher offers to the code that matches one kind of value, and to holders that match their own contents."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from zckpt.engine.load.match.classes.changes import Changes
from zckpt.engine.load.match.classes.supply import Supply
from zckpt.engine.load.match.findings import Findings
from zckpt.engine.load.match.finish import Finish
from zckpt.engine.load.match.fresh import Fresh
from zckpt.engine.load.match.saved import SavedTree
from zckpt.engine.load.match.targets import Targets
from zckpt.engine.load.selection import Selection
from zckpt.engine.load.trials import Trial
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.holders import Holder
from zckpt.format.names import Keys
from zckpt.format.values import Node


class Rule(enum.Enum):
    """Which side decides the structure."""

    #: Every tensor of the state must be in the checkpoint with its shape, and the checkpoint may have no others.
    STATE_DECIDES = enum.auto()
    #: The saved structure takes the place of the state's, as with `torch.load`. Only sharded tensors must match.
    SAVED_DECIDES = enum.auto()


class Place(NamedTuple):
    """Where in the state a value lies, and what follows from that."""

    keys: Keys = ()
    name: str = ""
    rule: Rule = Rule.STATE_DECIDES
    #: Inside what an object has handed out. Those containers may be its live ones, which only it may change.
    in_object: bool = False
    #: Inside a per-rank value, of which no other rank can have a part.
    in_per_rank: bool = False
    #: The classes that the state has around here, for saved dataclasses, Enums and the like.
    supply: Supply = Supply()
    #: Inside a mapping's key or a set's member, where a value must be hashable.
    is_key: bool = False

    def child(self, key: Hashable) -> "Place":
        """The place of an entry of the value that lies here."""
        name = f"{self.name}/{key!s}" if self.keys else str(key)
        return Place((*self.keys, key), name, self.rule, self.in_object, self.in_per_rank, self.supply, self.is_key)

    def under(self, rule: Rule) -> "Place":
        """The same place, with another rule from here down."""
        return self._replace(rule=rule)


class Matching(Protocol):
    """A match in progress. Nothing here changes the state: each method plans, and takes notes in `findings`."""

    adapter: Adapter
    selection: Selection
    saved: SavedTree
    findings: Findings
    targets: Targets
    fresh: Fresh
    changes: Changes
    #: The names that this rank's state has.
    claimed: set[str]

    def match(self, target: Any, node: Node, place: Place) -> Finish:
        """Pair any value of the state, the target, with a saved node."""

    def match_object(self, holder: Holder, contents: Any, node: Node, place: Place) -> Finish:
        """Pair what an object has handed out with a saved node, by the place's rule. The result restores the object."""

    def new_value(self, node: Node, place: Place) -> Finish:
        """A node's value in new memory. Unchanged if it does not fit the classes that the place supplies."""

    def as_trial(self, trial: Trial, finish: Finish) -> Finish:
        """The Finish of an object whose own code may refuse the load. `trials` says what happens then."""

    def skip(self, target: Any, name: str) -> Finish:
        """Leave a target that was not asked for."""

    def mismatch(self, target: Any, name: str, difference: str) -> Finish:
        """Leave a target that does not fit what was saved."""

    def surplus(self, place: Place) -> None:
        """Note a saved entry that this rank's state lacks."""


class MatchingHolder(Holder, ABC):
    """A holder that has rules of its own for its contents."""

    @abstractmethod
    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        """Plan the load of the owner from `node`, changing nothing yet. The result restores the owner."""
