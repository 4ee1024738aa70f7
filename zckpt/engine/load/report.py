"""From what each rank has found to the report of a load, which is the same on all."""

import contextlib
from typing import Any

from msgspec import Struct

from zckpt.engine.load.match import doubts
from zckpt.engine.load.match.findings import Findings, combine, warnings_of
from zckpt.engine.load.match.matcher import Match
from zckpt.engine.ranks.team import Team
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.results import LoadReport
from zckpt.engine.saved.state import SavedState
from zckpt.engine.state.adapter import Adapter


class Outlook(Struct, frozen=True):
    """What one rank, or all, have found so far, and what their trials need."""

    findings: Findings
    has_trials: bool
    wants_rehearsal: bool


def gather_outlook(team: Team, phase: str, match: Match) -> Outlook:
    """The outlook of all ranks, in which what one rank lacks but another has is no difference."""
    wants_rehearsal = any(trial.rehearse for trial in match.trials)
    own = Outlook(match.findings, bool(match.trials), wants_rehearsal)
    outlook = team.pool(phase, lambda: [own], _combine, message=Outlook, decision=Outlook)
    findings = outlook.findings
    if findings.unclaimed or findings.unasked:
        mine = [name for name in (*findings.unclaimed, *findings.unasked) if name in match.claimed]
        claimed = team.pool("find the owners", lambda: [mine], _union, message=list[str], decision=set[str])
        findings.unexpected += [name for name in findings.unclaimed if name not in claimed]
        findings.skipped += [name for name in findings.unasked if name not in claimed]
    return outlook


def _combine(pooled: list[Pooled[Outlook]]) -> Outlook:
    every = [one.message for one in pooled]
    return Outlook(
        combine(one.findings for one in every),
        has_trials=any(one.has_trials for one in every),
        wants_rehearsal=any(one.wants_rehearsal for one in every),
    )


def _union(pooled: list[Pooled[list[str]]]) -> set[str]:
    return {name for one in pooled for name in one.message}


def resolve_doubts(team: Team, adapter: Adapter, match: Match, findings: Findings, *, is_loaded: bool) -> None:
    """Ask the objects that were given other tensors than their own what they have now, and note what still differs."""
    if not findings.doubts:
        return

    def ask() -> list[doubts.Shapes]:
        with adapter.rng_preserved(), contextlib.suppress(Exception):  # the load is done, and must not fail for this
            return [match.doubts.shapes_now(findings.doubts, is_loaded=is_loaded)]
        return [match.doubts.shapes_now(findings.doubts, is_loaded=False)]

    def join(pooled: list[Pooled[doubts.Shapes]]) -> doubts.Shapes:
        return {name: shape for one in pooled for name, shape in one.message.items()}

    doubts.resolve(findings, team.pool("ask the objects", ask, join, message=doubts.Shapes, decision=doubts.Shapes))


def make_report(
    url: str, source: SavedState, metadata: dict[Any, Any], findings: Findings, team: Team, nbytes: int, seconds: float
) -> LoadReport:
    """The report for the findings of all ranks."""
    return LoadReport(
        path=url,
        step=source.manifest.step,
        metadata=metadata,
        saved_world_size=source.manifest.world_size,
        world_size=team.size,
        bytes=nbytes,
        seconds=seconds,
        missing=_distinct(*findings.missing, *findings.tolerated_missing),
        unexpected=_distinct(*findings.unexpected, *findings.tolerated_unexpected),
        mismatched=_distinct(*findings.mismatched, *findings.tolerated_mismatched),
        skipped=_distinct(*findings.skipped),
        kept=_distinct(*findings.kept),
        cast=_distinct(*findings.cast),
        padded=_distinct(*findings.padded),
        warnings=_distinct(*warnings_of(findings)),
        verified=source.has_digests,
    )


def _distinct(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
