"""How a planned save gets onto the nodes' disks. This takes the place of the last phases of an ordinary save.

1. **Settle** the ledger, so that all nodes have the run's, and no other job has been at them.
2. **Begin** an attempt on each node. Every rank joins its own node's, and takes what it can from the base there.
3. **Make room** (`room`). Old steps go now, but never the newest.
4. **Write.** Each rank writes its files, sends them to its partners while the disk takes them, and syncs all at once.
5. **Commit** the manifest on each node. The step does not count yet.
6. **Publish** a ledger that lists the step, and lacks any more that it displaces. Now the step is acknowledged.
7. **Remove** those.

So a step is durable in all of its copies before any ledger lists it, and stays so until no node's ledger does.
"""

import contextlib
import functools
from dataclasses import dataclass

from msgspec import Struct

from zckpt.engine.chunks.reuse.base import open_base, read_base
from zckpt.engine.ranks.team import Team, always
from zckpt.engine.save.commit import Draft
from zckpt.engine.save.planned import Planned, Stored, Totals
from zckpt.engine.save.request import step_name
from zckpt.engine.save.writing import Share, Written
from zckpt.engine.tier import folder
from zckpt.engine.tier.files import FileInfo, move_files
from zckpt.engine.tier.ledger import Entry, Ledger
from zckpt.engine.tier.nodes import Node
from zckpt.engine.tier.reserve import hold_reserve
from zckpt.engine.tier.saving.recording import RecordingSink
from zckpt.engine.tier.saving.room import Keeping, make_room, remove_steps
from zckpt.engine.tier.tier import LocalTier
from zckpt.errors import CheckpointExistsError
from zckpt.plan.copies import partner_ranks
from zckpt.storage.base import Attempt, Storage
from zckpt.storage.local.attempts import attempt_name
from zckpt.storage.local.sink import LocalSink
from zckpt.threads import thread_count


@dataclass(frozen=True, kw_only=True)
class LocalSave:
    """What a save to the local tier needs beyond its plan."""

    tier: LocalTier
    step: int
    #: For the step's entry in the ledger. Rank 0's count.
    metrics: dict[str, float]
    keeping: Keeping
    is_incremental: bool


class _Outcome(Struct, frozen=True):
    """What rank 0 decides once all files are durable."""

    manifest: bytes
    totals: Totals
    ledger: Ledger
    #: The steps that this one displaces.
    surplus: list[int]


def save_locally(save: LocalSave, team: Team, planned: Planned) -> Stored:
    """On every rank. Returns once the step is acknowledged."""
    tier = save.tier
    ledger = tier.settle(team)
    require_unlisted(tier, ledger, save.step)
    draft, checkpoint_id = _draft(team, planned)
    base = tier.at(ledger.steps[-1].step) if save.is_incremental and ledger.steps else None
    with contextlib.closing(_NodeAttempt(tier, save.step, checkpoint_id)) as attempt:
        team.each("begin", lambda: tier.on_leader(lambda: attempt.begin(ledger)))
        share = team.prepare("make room", lambda: attempt.join(team, planned, base))
        need = share.planned_bytes - share.reused_bytes
        is_exact = planned.encoding.compression is None
        ledger = make_room(team, tier, ledger, save.keeping, attempt.partners, need, is_exact=is_exact)

        def conclude(shares: list[Written]) -> _Outcome:
            assert draft is not None
            manifest = draft.encode("", tuple(one.part for one in shares if one.part))
            longer = ledger.adding(Entry(save.step, checkpoint_id, save.metrics))
            surplus = save.keeping.surplus(longer, 0, False)
            return _Outcome(manifest, Totals.of(shares), longer.without(surplus), surplus)

        write = functools.partial(attempt.write, team, share, base)
        outcome = team.vote("write", write, conclude, ballot=Written, decision=_Outcome, keep_waiting=always)
        team.each("commit", lambda: tier.on_leader(lambda: attempt.commit(outcome.manifest)))
    tier.publish(team, outcome.ledger, to_directory=True)
    remove_steps(team, tier, outcome.ledger, save.keeping, outcome.surplus)
    tier.on_leader(lambda: hold_reserve(tier.local))
    return Stored(outcome.totals, base)


def require_unlisted(tier: LocalTier, ledger: Ledger | None, step: int) -> None:
    """Raise CheckpointExistsError unless the step is newer than all in the ledger."""
    if ledger is not None and ledger.steps and ledger.steps[-1].step >= step:
        raise CheckpointExistsError(
            f"Cannot save step {step}: the run in {tier.nodes.all[0].path} already has step {ledger.steps[-1].step}. "
            "To continue that run call restore() first; to go back call rollback(step); for a new run use a new "
            "`local` folder."
        )


def _draft(team: Team, planned: Planned) -> tuple[Draft | None, str]:
    """The draft of the manifest, on rank 0 only, and its id."""
    draft = None

    def check(value_bytes: list[int]) -> str:
        nonlocal draft
        draft, _ = planned.draft(value_bytes)
        return draft.manifest.id

    checkpoint_id = team.vote("begin", planned.value_bytes, check, ballot=int, decision=str, keep_waiting=always)
    return draft, checkpoint_id


@functools.lru_cache(maxsize=1)
def _partners(nodes: tuple[Node, ...], copies: int) -> dict[int, list[int]]:
    return partner_ranks([node.ranks for node in nodes], [node.machine for node in nodes], copies)


class _NodeAttempt:
    """One rank's hold on the attempt on its node. The leader begins and commits it."""

    def __init__(self, tier: LocalTier, step: int, checkpoint_id: str) -> None:
        self._tier = tier
        self._final = tier.at(step)
        self._id = checkpoint_id
        self._files = tier.local.child(attempt_name(step_name(step), checkpoint_id)).child("data")
        self._attempt: Attempt | None = None
        self._sink = LocalSink(self._files.url, self._files)
        self._recording = RecordingSink(self._sink, self._files)
        #: For each rank, those that receive its files.
        self.partners = _partners(tier.nodes.all, tier.copies)

    def begin(self, ledger: Ledger) -> None:
        """Clear away what killed jobs, failed saves and rollbacks have left, and begin."""
        folder.remove_attempts(self._tier.local)
        folder.tidy(self._tier.local, ledger)
        self._attempt = self._final.begin(self._id, overwrite=False)

    def join(self, team: Team, planned: Planned, base: Storage | None) -> Share:
        """This rank's share, less what the base on its node has."""
        encoding = planned.encoding
        share = Share(team.communicator, self._recording, planned.plan, planned.captured, encoding, thread_count())
        with self._tier.naming_the_node():
            if base is not None and base.holds_checkpoint():  # a node that is new to the run has none
                raw = read_base(base, self._final)
                opened = open_base(base, raw, encoding, self._recording, is_quiet=team.rank > 0)
                if opened is not None:
                    share.take_from(opened)
        return share

    def write(self, team: Team, share: Share, base: Storage | None) -> Written:
        """Make this rank's files durable here, and those of the ranks whose partner it is."""
        senders = [rank for rank, receivers in self.partners.items() if team.rank in receivers]

        def copy(files: list[FileInfo]) -> None:
            offers = dict.fromkeys(self.partners[team.rank], files)
            move_files(team.communicator, offers, senders, self._files, self._sink, base)

        with self._tier.naming_the_node():
            try:
                written = share.write()
            except Exception:
                with contextlib.suppress(Exception):
                    copy([])  # the partners are waiting
                raise
            copy(list(self._recording.files.values()))
            self._sink.finish()
        return written

    def commit(self, manifest: bytes) -> None:
        """Give the attempt the step's name."""
        assert self._attempt is not None
        self._attempt.commit(manifest)

    def close(self) -> None:
        """Release what is held, and give the attempt up unless it was committed."""
        try:
            self._sink.close()
        finally:
            if self._attempt is not None:
                self._attempt.abort()
