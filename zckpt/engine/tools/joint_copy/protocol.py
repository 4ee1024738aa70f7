"""The protocol of a joint copy. Any phase may take longer than the ranks' timeout, but a lost rank ends it.

1. **Find** the checkpoint. Each rank looks for the manifest, and rank 0 learns it.
2. **Begin** an attempt on rank 0, or take up the one that an interrupted copy left.
3. **Assign** each writer's files to a rank that sees them and reaches the destination (`assignment`).
4. **Send** them (`sending`). What one rank could not send goes to the next, in a further round.
5. **Commit** on rank 0.
6. **Confirm**, on a file system, that each rank's files are in the checkpoint.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import write_documents
from zckpt.engine.ranks.patience import work_patiently
from zckpt.engine.ranks.team import Team, always
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.results import log
from zckpt.engine.save.commit import Draft, NewCheckpoint
from zckpt.engine.tools.joint_copy import assignment
from zckpt.engine.tools.joint_copy.assignment import Rounds, Task, Unsent
from zckpt.engine.tools.joint_copy.reach import Reach
from zckpt.engine.tools.joint_copy.sending import Sending
from zckpt.engine.tools.rewrite import attempt_id_for_copy
from zckpt.engine.tools.transfer import documents_of, writers_in
from zckpt.errors import CheckpointError, CheckpointExistsError, CorruptCheckpointError
from zckpt.format.digests import sha256
from zckpt.format.names import MANIFEST, part_key
from zckpt.storage.base import Storage
from zckpt.threads import run_all, thread_count


@dataclass(frozen=True)
class Origin:
    """Where one rank finds the checkpoint that is to be copied."""

    storage: Storage
    #: If `storage` is a node's folder, with some of the files or none: the id in the checkpoint's manifest.
    spread_id: str | None = None
    #: To be read in the place of `storage`: a source that has all files on every rank.
    whole: Source | None = None

    @property
    def is_shared(self) -> bool:
        """Whether all ranks see all files."""
        return self.spread_id is None


class Terms(Struct, frozen=True, array_like=True):
    """What the caller decides on rank 0, once it has the manifest."""

    overwrite: bool
    #: The name of a checkpoint beside the destination, whose files need not be sent again.
    base: str | None


class _Begun(Struct, frozen=True, array_like=True):
    is_wanted: bool
    #: Empty if there is nothing to send.
    ticket: str = ""
    base: str | None = None


class _Offer(Struct, frozen=True, array_like=True):
    is_able: bool
    #: Of a node's folder: the writers whose parts are there.
    writers: list[int] = []


class JointCopy:
    """One copy on one rank."""

    def __init__(self, team: Team, origin: Origin, destination: Storage, reach: Reach) -> None:
        self._team, self._origin, self._destination, self._reach = team, origin, destination, reach
        #: The checkpoint as this rank sees it, if it does.
        self._own: Source | None = None
        # Only rank 0 has these.
        self._source: Source | None = None
        self._checkpoint: NewCheckpoint | None = None
        self._rounds = Rounds({})
        #: True on rank 0 if the copy was committed, and then removed because it lacked some rank's files.
        self.was_withdrawn = False

    def run(self, decide: Callable[[Source], Terms | None]) -> bool:
        """Copy, unless `decide` gives None, and then return False. A failure leaves the files for the next call."""
        team = self._team
        self._find()
        keep_files = True
        try:
            begun = team.lead("begin the copy", lambda: self._begin(decide), decision=_Begun)
            if begun.ticket:
                sent = self._send_all(begun)
                team.lead("commit the copy", lambda: self._commit(begun.ticket))
                self._confirm(sent)
        except (CorruptCheckpointError, CheckpointExistsError):
            keep_files = False  # trying again would not help
            raise
        finally:
            if self._checkpoint:
                self._checkpoint.close(keep_files=keep_files)
        return begun.is_wanted

    def _manifest_source(self) -> Source:
        """On rank 0: the checkpoint, of which it may see nothing but the manifest."""
        assert self._source is not None
        return self._source

    def _find(self) -> None:
        team, origin = self._team, self._origin

        def look() -> Source | None:
            try:
                source = origin.whole or Source.open(origin.storage)
            except CheckpointError:
                if origin.is_shared and team.rank == 0:
                    raise
                return None
            return source if origin.spread_id in (None, source.manifest.id) else None

        def choose(manifests: list[Pooled[bytes]]) -> str:
            if not manifests:
                raise CorruptCheckpointError(f"No node has the manifest of {origin.storage.url}.")
            self._source = own or Source(origin.storage, manifests[0].message)
            return sha256(self._source.raw)

        phase = "find the checkpoint"
        own = work_patiently(team, phase, look)
        digest = team.pool(phase, lambda: [own.raw] if own else [], choose, message=bytes, decision=str)
        if own and sha256(own.raw) == digest:
            self._own = own

    def _begin(self, decide: Callable[[Source], Terms | None]) -> _Begun:
        source = self._manifest_source()
        terms = decide(source)
        if terms is None:
            return _Begun(is_wanted=False)
        attempt_id = attempt_id_for_copy(source, self._destination, overwrite=terms.overwrite)
        if attempt_id is None:
            return _Begun(is_wanted=True)
        self._checkpoint = NewCheckpoint(self._destination, overwrite=terms.overwrite)
        ticket = self._checkpoint.begin(Draft.of_copy(source.manifest, source.raw), 0, attempt_id)
        return _Begun(True, ticket, terms.base)

    def _send_all(self, begun: _Begun) -> dict[str, int]:
        """Returns the size of each file that this rank has sent."""
        sent: dict[str, int] = {}
        tasks = self._assign(begun.ticket)
        is_first = True
        while tasks:
            own_tasks = tasks.get(self._team.rank, [])
            with contextlib.closing(Sending(self._own, self._destination, own_tasks)) as sending:
                tasks = self._send_round(sending, begun, is_first)
            sent |= sending.sent()
            if sending.failure and self._origin.is_shared and self._team.rank > 0:
                self._reach.note_failure(self._destination, sending.failure.message)
            is_first = False
        return sent

    def _assign(self, ticket: str) -> dict[int, list[Task]]:
        def decide(offers: list[_Offer]) -> dict[int, list[Task]]:
            writers = [part.rank for part in self._manifest_source().manifest.parts]
            able = {rank: offer.writers for rank, offer in enumerate(offers) if offer.is_able}
            if self._origin.is_shared:
                senders = assignment.senders_from_shared(writers, list(able))
            else:
                senders = assignment.senders_from_nodes(writers, able)
            for writer, ranks in senders.items():
                if not ranks:
                    raise CorruptCheckpointError(f"No node has {self._origin.storage.url}/{part_key(writer)}.")
            self._rounds = Rounds(senders)
            return self._rounds.first()

        phase = "assign the files"
        offer = work_patiently(self._team, phase, lambda: self._offer(ticket))
        return self._team.vote(phase, lambda: offer, decide, ballot=_Offer, decision=dict[int, list[Task]])

    def _offer(self, ticket: str) -> _Offer:
        if self._own is None:
            return _Offer(is_able=False)
        if self._origin.is_shared:
            return _Offer(self._team.rank == 0 or self._reach.can_join(self._destination, ticket))
        try:
            return _Offer(True, writers_in(self._own.storage, self._own.manifest))
        except OSError:
            return _Offer(is_able=False)

    def _send_round(self, sending: Sending, begun: _Begun, is_first: bool) -> dict[int, list[Task]]:
        """Returns the next round's tasks. Those adopt nothing: a failed rank's files may not have reached the disk."""
        team, phase = self._team, "send the files"
        base = self._destination.parent().child(begun.base) if begun.base else None

        def require_space(needs: list[int]) -> None:
            self._destination.require_space(sum(needs))

        def hand_on(unsent_by_rank: list[list[Unsent]]) -> dict[int, list[Task]]:
            tasks = self._rounds.after(unsent_by_rank)
            for rank, unsent in enumerate(unsent_by_rank):
                if unsent:
                    log.warning("Another rank sends what rank %d could not: %s", rank, unsent[0].failure.message)
            return tasks

        need = work_patiently(team, phase, lambda: sending.prepare(begun.ticket, base, may_adopt=is_first))
        team.vote(phase, lambda: need, require_space, ballot=int, keep_waiting=always)
        unsent = work_patiently(team, phase, sending.send)
        return team.vote(phase, lambda: unsent, hand_on, ballot=list[Unsent], decision=dict[int, list[Task]])

    def _commit(self, ticket: str) -> None:
        assert self._checkpoint is not None
        manifest = self._manifest_source().manifest
        sink = self._checkpoint.join(ticket)
        write_documents(sink, documents_of(manifest), thread_count(remote=self._destination.remote))
        sink.finish()
        self._checkpoint.commit(manifest.parts)

    def _confirm(self, sent: dict[str, int]) -> None:
        """An attempt's folder keeps its name from one try to the next, so that it can be taken up.

        A rank may therefore have joined an old one on a disk of its own. Or a rank of an earlier try may have lived
        on, and begun a file anew. The commit's rename has stopped such a rank, so sizes now tell.
        """
        team, destination, phase = self._team, self._destination, "confirm the copy"

        def is_in_place() -> bool:
            if destination.remote or not sent:
                return True
            try:
                destination.size(MANIFEST)  # which no cache answers for
                return run_all(destination.size, list(sent), thread_count()) == list(sent.values())
            except FileNotFoundError:
                return False

        def decide(verdicts: list[bool]) -> None:
            if not all(verdicts):
                destination.remove()
                self.was_withdrawn = True
                raise CheckpointError(
                    f"The files that rank {verdicts.index(False)} sent are not all in {destination.url}, so that was "
                    "removed. Check that all ranks see the same folder there, and that no other job writes to it."
                )

        verdict = work_patiently(team, phase, is_in_place)
        team.vote(phase, lambda: verdict, decide, ballot=bool, keep_waiting=always)
