"""A job's hold on the local tier: its nodes, and the ledger, which it alone may change.

| Step | Does |
|---|---|
| `look` | Finds the nodes and the ruling ledger |
| `drop` | After a restore: gives that same ledger to nodes that lack it. So a job that only reads shuts out no other |
| `settle` | Before any change: gives that ledger to all nodes in a new epoch, unless they have it from this job |
| `publish` | Gives the next version to all nodes. That is the moment at which a step comes or goes |

If `publish` fails, some nodes may have the new version. That does no harm, since a step's files are all durable before
a ledger lists it, and stay until no ledger does. The next `settle` puts the version from before back.
"""

import contextlib
import errno
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from msgspec import Struct, structs

from zckpt.engine.ranks.failures import sendable
from zckpt.engine.ranks.team import Team, always
from zckpt.engine.save.request import step_name
from zckpt.engine.tier import folder
from zckpt.engine.tier.directory_ledger import DirectoryLedger
from zckpt.engine.tier.ledger import Ledger, choose, write_ledger
from zckpt.engine.tier.nodes import Node, Nodes
from zckpt.engine.tier.reserve import release_reserve_if_full
from zckpt.engine.tier.survey import Survey, survey
from zckpt.errors import CheckpointError, CheckpointExistsError
from zckpt.storage.base import Storage


class _Stamp(Struct, frozen=True, array_like=True):
    """Which ledger a node has."""

    run: str
    age: tuple[int, int]


class LocalTier:
    """One rank's part. Methods that take a team must be called on all ranks."""

    def __init__(self, local: Storage, directory: Storage | None, copies: int) -> None:
        self.local = local
        self.directory = directory
        self.copies = copies
        #: As of the last `look`, or this job's last change. Rank 0's is the one that counts.
        self.ledger: Ledger | None = None
        self._survey: Survey | None = None
        self._directory_ledger = None if directory is None else DirectoryLedger(directory)
        #: The age of the latest ledger that this job has seen or sent out. Any later one is another job's.
        self._latest = (0, 0)
        #: Whether all nodes have had a ledger from this job since the last `look`; and whether that is still `ledger`.
        self._has_claimed = False
        self._is_settled = False
        #: The ids of the steps that the last restore could not make whole.
        self._given_up: set[str | None] = set()

    @property
    def has_looked(self) -> bool:
        """Whether `nodes` is known."""
        return self._survey is not None

    @property
    def nodes(self) -> Nodes:
        """As of the last `look`."""
        assert self._survey is not None
        return self._survey.nodes

    @property
    def is_directory_up(self) -> bool:
        """On rank 0: whether there is a directory, and it took the ledger when that was last tried."""
        return self._directory_ledger is not None and not self._directory_ledger.is_down

    def at(self, step: int) -> Storage:
        """Where this node's files of a step lie, or would lie."""
        return self.local.child(step_name(step))

    def steps(self) -> list[int]:
        """The acknowledged steps, as far as this rank can tell alone."""
        on_node = folder.ledger_in(self.local)
        known = self.ledger
        if known is None and self.directory is not None:
            known = folder.ledger_in(self.directory)
        ruling = choose({self.local.url: on_node} if on_node else {}, known, self._url())
        return [entry.step for entry in ruling.steps if entry.id not in self._given_up] if ruling else []

    def look(self, team: Team) -> Survey:
        """Find the nodes and the ruling ledger anew. Nothing is changed."""
        found = survey(team, self.local, self.directory)
        self._survey = found
        self.ledger = found.ledger.passing_over(self._given_up) if found.ledger else None
        self._latest = found.ledger.age if found.ledger else (0, 0)
        self._has_claimed = self._is_settled = False
        return found

    def drop(self, team: Team, steps: Collection[int]) -> None:
        """After `look`: make steps count no more for this job, and give the ledger to the nodes that lack it.

        The ledgers go on listing those steps until the job changes the run. It may be an evaluator on other nodes, or
        be restarted on the right ones.
        """
        assert self._survey is not None
        ruling = self._survey.ledger
        if ruling is None:
            return
        self._given_up = set(map(ruling.id_of, steps))
        self.ledger = ruling.passing_over(self._given_up)
        team.each("share the ledger", lambda: self.on_leader(lambda: folder.catch_up(self.local, ruling)))

    def roll_back(self, team: Team, step: int, *, has_other_steps: bool) -> None:
        """After `look`: drop the steps after this one. If none is left, here or elsewhere, the run starts afresh.

        The directory must take the ledger too, or it might later vouch for those steps on a node that was away.
        """
        if self.ledger is None:
            return
        ledger = self.ledger.up_to(step)
        if not (ledger.steps or has_other_steps):
            ledger = structs.replace(ledger, saves=0, was_cleared=True)
        self.ledger = ledger  # if the rest fails, the next `settle` completes it
        self._is_settled = False
        self.settle(team)
        if self._directory_ledger is not None:
            team.lead("write the ledger", self._directory_ledger.require)

    def settle(self, team: Team) -> Ledger:
        """Make sure that all nodes have the run's ledger from this job, and return it."""

        def report() -> _Stamp | None:
            if not self.nodes.is_leader:
                return None
            release_reserve_if_full(self.local)
            found = folder.ledger_in(self.local)
            return _Stamp(found.run, found.age) if found else None

        def decide(reports: list[_Stamp | None]) -> tuple[Ledger, bool]:
            ledger = self.ledger or Ledger.of_new_run(self._url())
            stamps = {node: reports[node.leader] for node in self.nodes.all}
            self._require_no_other_job(ledger, stamps)
            if self._is_settled and set(stamps.values()) == {_Stamp(ledger.run, ledger.age)}:
                return ledger, True
            return ledger.for_new_job(self._url(), self._latest), False

        stamp: Any = _Stamp | None
        ledger, is_settled = team.vote(
            "check the ledgers", report, decide, ballot=stamp, decision=tuple[Ledger, bool], keep_waiting=always
        )
        self.ledger = ledger
        if not is_settled:
            self._distribute(team, ledger, folder.adopt, to_directory=True)
        return ledger

    def publish(self, team: Team, ledger: Ledger, *, to_directory: bool) -> None:
        """After `settle`: make the next version of the ledger durable on all nodes."""
        self._distribute(team, ledger, write_ledger, to_directory=to_directory)

    def on_leader(self, work: Callable[[], object]) -> None:
        """Do `work` if this rank leads its node."""
        if self.nodes.is_leader:
            with self.naming_the_node():
                work()

    @contextlib.contextmanager
    def naming_the_node(self) -> Iterator[None]:
        """Say whose disk an error comes from, since the path is the same on all."""
        try:
            yield
        except OSError as error:
            name = self.nodes.own.name
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise CheckpointError(
                    f"The local disk of {name} is full: {error}. Free space there, or lower keep or local_copies. "
                    "The newest saved step is unharmed."
                ) from error
            raise CheckpointError(
                f"The local disk of {name} failed: {error}. Fix it, or restart the job without that node."
            ) from error

    def _distribute(
        self, team: Team, ledger: Ledger, write: Callable[[Storage, Ledger], None], *, to_directory: bool
    ) -> None:
        self._is_settled = False
        self._latest = ledger.age
        in_directory = self._directory_ledger if to_directory and team.rank == 0 else None

        def write_own() -> None:
            if in_directory is not None:
                in_directory.start(ledger)
            self.on_leader(functools.partial(write, self.local, ledger))

        def wait(_: list[None]) -> None:
            self.ledger = ledger  # it stands from here on, even if not all ranks hear of that
            if in_directory is not None:
                in_directory.wait()

        team.vote("write the ledger", write_own, wait, ballot=type(None), keep_waiting=always)
        self.ledger = ledger
        self._has_claimed = self._is_settled = True

    def _require_no_other_job(self, ledger: Ledger, stamps: dict[Node, _Stamp | None]) -> None:
        for node, stamp in stamps.items():
            if stamp is None:
                continue
            is_overtaken = stamp.age > self._latest if stamp.run == ledger.run else self._has_claimed
            if is_overtaken:
                raise CheckpointExistsError(
                    f"Another job has written to {node.name} since this one last did, so nothing was changed. Give "
                    "each job a `local` of its own. To continue from the other's steps, call restore()."
                )

    def _url(self) -> str | None:
        return None if self.directory is None else sendable(self.directory.url)
