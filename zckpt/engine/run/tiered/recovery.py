"""A restore by a manager with a local tier: `Restore`, with the steps on the nodes as further candidates.

| What is found | Then |
|---|---|
| A step in the ledger | It is tried before the directory's copy, which serves the blocks that no node has |
| Such a step that cannot be made whole | A warning; once an earlier one has loaded, it leaves the ledger |
| An earlier step of which no node has anything | It leaves the ledger too |
| Steps on the nodes, but no ledger that vouches for them | Raise, unless the directory has a later step |
| No step, but a ledger that has had some or cannot be read | Raise |
| No trace at all | The run is new. Without a directory it may as well have lost all nodes, so a warning says that |
"""

import contextlib
import dataclasses
import time
from collections.abc import Sequence

from msgspec import Struct

from zckpt.engine.chunks.source import Source, read_manifest
from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.ranks.failures import sendable
from zckpt.engine.ranks.team import Team, always
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.results import LoadReport
from zckpt.engine.run.restoring import (
    Candidate,
    Intent,
    OvertakenError,
    Restore,
    Restored,
    agreed_step,
    intent_of,
    require_new,
)
from zckpt.engine.run.steps.directory import Run
from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.state.adapter import Runtime
from zckpt.engine.tier.ledger import LEDGER
from zckpt.engine.tier.restoring.faults import Fault, warnings_of
from zckpt.engine.tier.restoring.holdings import find_absent, find_holdings
from zckpt.engine.tier.restoring.opening import Copies
from zckpt.engine.tier.restoring.places import TIERS, Tier
from zckpt.engine.tier.restoring.repair import reads_of, start_repair, wait_for_repair
from zckpt.engine.tier.survey import Survey
from zckpt.engine.tier.tier import LocalTier
from zckpt.engine.tools.transfer import files_of_writer
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from zckpt.format.manifest import Manifest

#: The `place` of a candidate that the ledger lists.
ON_NODES = -1
#: The tiers of `runs`, in their order.
_SHARED_TIERS: tuple[Tier, ...] = ("directory", "mirror")


class _Listing(Struct, frozen=True):
    candidates: list[Candidate]
    outages: list[str]
    warnings: list[str] = []


class Recovery(Restore):
    """One restore on one rank. `runs` may be empty."""

    def __init__(
        self, team: Team, runtime: Runtime, runs: Sequence[Run], request: LoadRequest, tier: LocalTier, side_team: Team
    ) -> None:
        """`side_team` has a channel of its own, on which ranks read from one another, also after this has returned."""
        super().__init__(team, runtime, runs, request)
        self._tier, self._side_team = tier, side_team
        self._survey: Survey
        #: A sentence for each of `runs` that could not be listed.
        self._outages: list[str] = []
        #: What the listing and the load that succeeded have to say.
        self._warnings: list[str] = []

    def run(self, step: int | None) -> Restored | None:
        """As `Restore.run`. Afterwards the step's copies are checked and made whole in the background."""
        started = time.perf_counter()
        wait_for_repair()
        restored = super().run(step)
        if restored is None:
            for text in self._warnings:
                warn_without_raising(text)
            return None
        warnings = [*restored.warnings, *self._warnings]
        report = dataclasses.replace(
            restored.report, warnings=(*restored.report.warnings, *warnings), seconds=time.perf_counter() - started
        )
        return Restored(restored.loaded, report, warnings)

    def inspect(self, step: int, *, verify: bool) -> Manifest:
        """The manifest of a step, on every rank. Nothing is loaded or changed, and the request is not looked at.

        With `verify`, raises CorruptCheckpointError unless every block and index part has an intact copy somewhere.
        """
        wait_for_repair()
        for candidate in self._list(step):
            try:
                with contextlib.ExitStack() as cleanup:
                    source = self._open(candidate, cleanup)
                    if verify:
                        self._verify(source)
                    return source.manifest
            except CorruptCheckpointError as error:
                self._damaged[candidate] = str(error)
        raise self._nothing_loads(step)

    def require_new(self) -> list[str]:
        """For a run without steps: raise what a restore would raise, or return its warnings. Nothing is changed."""
        self._list(None)
        return self._warnings

    def _open(self, candidate: Candidate, cleanup: contextlib.ExitStack) -> Source:
        if candidate.place == ON_NODES:
            source, _ = self._find_copies(candidate.step).open(self._team, self._side_team, cleanup)
            return source
        storage = self._runs[candidate.place].at(candidate.step)
        raw = self._team.lead("open the step", lambda: read_manifest(storage)[1], decision=bytes)
        return self._team.each("open the step", lambda: Source(storage.committed(), raw))

    def _verify(self, source: Source) -> None:
        def check_own_share() -> None:
            for part in source.manifest.parts[self._team.rank :: self._team.size]:
                chunks = [chunk for in_file in files_of_writer(source, part.rank).values() for chunk in in_file]
                source.fetch(reads_of(source, chunks), "sha256", copy=False)

        self._team.each("verify", check_own_share)

    def _list(self, step: int | None) -> list[Candidate]:
        """The newest first, and of each step the nodes' copies first."""
        self._survey = self._tier.look(self._team)
        unvouched, holder = self._team.vote(
            "list the steps", self._unvouched_step, _highest, ballot=int, decision=tuple[int, int]
        )

        def list_candidates(intents: list[Intent]) -> _Listing:
            wanted = agreed_step(intents)
            candidates, outages = self._all_candidates()
            if unvouched > max((one.step for one in candidates), default=-1) and wanted is None:
                raise self._no_ledger(unvouched, holder)
            if wanted is not None:
                return _Listing(self._only(wanted, candidates), outages)
            if not candidates:
                return _Listing([], outages, self._require_new())
            return _Listing(candidates, outages)

        listing = self._team.vote(
            "list the steps",
            lambda: intent_of(self._runs, step),
            list_candidates,
            ballot=Intent,
            decision=_Listing,
            keep_waiting=always,
        )
        self._warnings = [*self._survey.foreign, *self._survey.unreadable, *listing.outages, *listing.warnings]
        self._outages = listing.outages
        return listing.candidates

    def _unvouched_step(self) -> int:
        """The newest step on this node if the run's ledgers are lost, and otherwise -1."""
        if self._survey.ledger is not None or not self._survey.nodes.is_leader:
            return -1
        local = self._tier.local
        if LEDGER in local.listing().files and not self._survey.unreadable:
            return -1  # the steps are another run's, or were never acknowledged
        return max(Run(local).steps(), default=-1)

    def _all_candidates(self) -> tuple[list[Candidate], list[str]]:
        """On rank 0. While the nodes have steps, a restore does without a directory that is down, and warns."""
        ledger = self._survey.ledger
        candidates = [Candidate(entry.step, ON_NODES) for entry in (ledger.steps if ledger else ())]
        has_local_steps = bool(candidates)
        outages = []
        for place, run in enumerate(self._runs):
            try:
                if place == 0:
                    run.directory.sweep()
                candidates += [Candidate(step, place) for step in run.steps()]
            except OSError as error:
                if not has_local_steps:
                    raise
                outages.append(sendable(f"The steps in {run.directory.url} could not be listed: {error}."))
        return sorted(candidates, key=lambda one: (-one.step, one.place)), outages

    def _only(self, step: int, candidates: list[Candidate]) -> list[Candidate]:
        chosen = [one for one in candidates if one.step == step]
        if not chosen:
            steps = sorted({one.step for one in candidates})
            raise CheckpointNotFoundError(f"The run in {self._run_name()} has no step {step}. It has {steps}.")
        return chosen

    def _require_new(self) -> list[str]:
        """For a run without steps: raise if it has had any. Returns a warning if that cannot be told."""
        for run in self._runs:
            require_new(run)
        ledger, local = self._survey.ledger, self._tier.local.url
        remedy = f"To start from scratch, empty {local} on every node, and remove any {LEDGER} from the directory."
        if ledger is not None and ledger.saves:
            raise CorruptCheckpointError(
                f"The run in {self._run_name()} has saved before, but none of its steps is left. {remedy}"
            )
        if ledger is None and self._survey.unreadable:
            raise CorruptCheckpointError(
                f"No step was found in {self._run_name()}, but the run may have saved some. "
                f"{self._survey.unreadable[0]} {remedy}"
            )
        if ledger is None and not self._runs:
            return [
                sendable(
                    f"Nothing was restored, since no node has a trace of a run in {local}. That is as it should be "
                    "for a new run. But without a directory, a run that has lost all of its nodes looks the same."
                )
            ]
        return []

    def _no_ledger(self, step: int, rank: int) -> CorruptCheckpointError:
        nodes = self._survey.nodes
        return CorruptCheckpointError(
            f"{nodes.all[nodes.number_of[rank]].name} holds step {step}, but no readable {LEDGER} says whether it "
            "belongs to this run. Put a copy of the ledger back, or gather the nodes' folders into an ordinary "
            "checkpoint. To go on without their steps, empty those folders."
        )

    def _find_copies(self, step: int) -> Copies:
        ledger, nodes, folder = self._survey.ledger, self._survey.nodes, self._tier.at(step)
        checkpoint_id = ledger.id_of(step) if ledger else None
        assert checkpoint_id is not None
        shared = {tier: run.at(step) for tier, run in zip(_SHARED_TIERS, self._runs, strict=False)}
        return Copies(nodes, find_holdings(self._team, nodes, folder, checkpoint_id), folder, shared)

    def _load(self, candidate: Candidate) -> LoadReport:
        if candidate.place != ON_NODES:
            report = super()._load(candidate)
            tiers: dict[str, int] = dict.fromkeys(TIERS, 0)
            tiers[_SHARED_TIERS[candidate.place]] = report.bytes
            return dataclasses.replace(report, tiers=tiers)
        try:
            return self._load_from_nodes(candidate.step)
        except CorruptCheckpointError as error:
            ledger = self._tier.look(self._team).ledger
            if ledger is None or ledger.id_of(candidate.step) is None:  # another job's rotation has removed it
                raise OvertakenError from error
            if self._outages:  # the step may be whole there, so it is not given up
                raise CheckpointError(
                    f"Step {candidate.step} cannot be made whole from the nodes alone. {error} {self._outages[0]} "
                    "Try again once that works, or restore an earlier step by its number and roll back to it."
                ) from error
            raise

    def _load_from_nodes(self, step: int) -> LoadReport:
        team = self._team
        copies = self._find_copies(step)
        with contextlib.ExitStack() as cleanup:
            source, _ = copies.open(team, self._side_team, cleanup)
            request = dataclasses.replace(self._request, path=source)
            report = Load(team, self._runtime.adapter(team.size), request).run()

        def describe(pooled: list[Pooled[list[Fault]]]) -> list[str]:
            faults = {fault for one in pooled for fault in one.message}
            return warnings_of(faults, copies.holdings, copies.nodes, source.manifest, self._tier.copies)

        own = sorted(source.faults)
        self._warnings += team.pool("report", lambda: [own], describe, message=list[Fault], decision=list[str])
        return dataclasses.replace(report, tiers=source.bytes_by_tier())

    def _conclude(self, loaded: Candidate, report: LoadReport) -> Restored:
        """The state is loaded by now, so a node that cannot be written to is no reason to fail."""
        restored = super()._conclude(loaded, report)
        try:
            passed_over = [one.step for one in self._damaged if one.place == ON_NODES]
            self._tier.drop(self._team, [*self._absent_before(loaded.step), *passed_over])
            if loaded.place == ON_NODES:
                # A new look, since a node that has just got the ledger may have set its folder aside.
                start_repair(self._team, self._side_team, self._find_copies(loaded.step), self._tier.copies)
        except CheckpointError as error:
            self._warnings.append(f"Step {loaded.step} was restored, but the nodes could not be updated. {error}")
        return restored

    def _absent_before(self, step: int) -> list[int]:
        """The ledger's earlier steps of which no node has anything, as when all nodes are new."""
        entries = self._survey.ledger.steps if self._survey.ledger else ()
        earlier = {entry.step: (self._tier.at(entry.step), entry.id) for entry in entries if entry.step < step}
        return find_absent(self._team, self._survey.nodes, earlier)

    def _is_in_runs(self, candidate: Candidate) -> bool:
        return candidate.place != ON_NODES

    def _passed_over(self, damaged: Candidate, loaded: Candidate) -> str:
        if damaged.place != ON_NODES:
            return super()._passed_over(damaged, loaded)
        return f"Step {damaged.step} cannot be made whole from the nodes, so {self._name_of(loaded)} was restored."

    def _name_of(self, candidate: Candidate) -> str:
        if candidate.place == ON_NODES:
            return f"step {candidate.step} on the nodes"
        return super()._name_of(candidate)

    def _run_name(self) -> str:
        return " and ".join([f"{self._tier.local.url} on the nodes", *(run.directory.url for run in self._runs)])

    def _nothing_loads(self, step: int | None) -> CorruptCheckpointError:
        error = super()._nothing_loads(step)
        if all(map(self._is_in_runs, self._damaged)):
            return error
        return CorruptCheckpointError(
            f"{error} If nodes that hold the run's files were left out of this job, start it again with them."
        )


def _highest(steps: list[int]) -> tuple[int, int]:
    """The highest of the ranks' steps, and the first rank that has it."""
    return max(steps), steps.index(max(steps))
