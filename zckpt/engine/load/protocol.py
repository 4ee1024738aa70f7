"""The load protocol. `Load.run` is its phases in order; each ends in a vote, so that all ranks go on or none."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from msgspec import Struct

from zckpt.engine.chunks.source import Source, find_manifest, read_manifest
from zckpt.engine.derive.tree import Derive, derived
from zckpt.engine.load.match.findings import NOTHING_LOADED, Findings, require_match
from zckpt.engine.load.match.matcher import Match, match_state
from zckpt.engine.load.renaming import Rename
from zckpt.engine.load.report import Outlook, gather_outlook, make_report, resolve_doubts
from zckpt.engine.load.selection import Globs, Selection
from zckpt.engine.load.sources import ForeignSources, open_on_each_rank
from zckpt.engine.load.trials import StateBackup
from zckpt.engine.load.verifying import Verification
from zckpt.engine.ranks.failures import as_checkpoint_error, require_same, sendable
from zckpt.engine.ranks.team import Team
from zckpt.engine.reader.lazy_values import metadata_of
from zckpt.engine.results import LoadReport, log_load, warn
from zckpt.engine.saved.state import Reading, SavedState, Verify
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.capture import check_state
from zckpt.errors import CheckpointError, PartialLoadError, StateMismatchError, UsageError, WorldSizeMismatchError
from zckpt.storage import Path, StorageOptions, locate_readable
from zckpt.storage.base import Storage


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """The arguments of a load, unchecked: a bad one on any rank must fail all of them."""

    #: A `Source` is one that every rank has opened already, under the same URL.
    path: Path | Storage | Source
    state: Any
    reshard: bool = False
    verify: str = "full"
    strict: bool = True
    include: Globs | None = None
    exclude: Globs | None = None
    rename: Rename | None = None
    cast: Globs | bool = False
    pad: Globs | bool = False
    derive: Derive | None = None
    device: Any = None
    share_reads: bool | None = None
    dry_run: bool = False
    storage_options: StorageOptions = None
    #: Without it, only a zckpt checkpoint is loaded.
    foreign: ForeignSources | None = None


class _Intent(Struct, frozen=True):
    """What all ranks must mean."""

    url: str
    reshard: bool
    verify: str
    strict: bool
    dry_run: bool
    share_reads: bool | None


@dataclass(frozen=True)
class _Agreed:
    storage: Storage
    #: For the report and for errors.
    url: str
    selection: Selection
    #: Empty for a source in another format, and for one that is open already.
    manifest: bytes
    share_reads: bool


@dataclass(frozen=True)
class _Matched:
    url: str
    selection: Selection
    metadata: dict[Any, Any]
    match: Match
    #: None unless some rank has a trial, and every rank can afford a backup.
    backup: StateBackup | None
    outlook: Outlook


@dataclass(frozen=True)
class _Verified:
    matched: _Matched
    #: For the state's own tensors. The new ones are filled already.
    reading: Reading
    nbytes: int


class Load:
    """One load on one rank."""

    def __init__(self, team: Team, adapter: Adapter, request: LoadRequest) -> None:
        self._team, self._adapter, self._request = team, adapter, request

    def run(self) -> LoadReport:
        """Only `_change_state` changes the state for good. After any error but PartialLoadError, it is as it was."""
        started, dry_run = time.perf_counter(), self._request.dry_run
        with contextlib.ExitStack() as cleanup:
            agreed = self._agree()
            matched = self._match(agreed, self._open(agreed, cleanup), cleanup)
            verified = self._verify(matched, share_reads=agreed.share_reads)
            findings = self._rehearse(matched)
            if not dry_run:
                findings = self._change_state(verified, findings)
            resolve_doubts(self._team, self._adapter, matched.match, findings, is_loaded=not dry_run)
        source, seconds = matched.match.source, time.perf_counter() - started
        report = make_report(matched.url, source, matched.metadata, findings, self._team, verified.nbytes, seconds)
        log_load(report, self._team.rank)
        for text in () if dry_run else report.warnings:
            warn(text)
        return report

    def _agree(self) -> _Agreed:
        """Check the arguments, and that all ranks have the same. Rank 0 reads the manifest for all."""
        request, phase = self._request, "agree to load"
        selection = self._team.prepare(phase, self._parse_request)
        storage, name = self._team.prepare(phase, self._locate)
        options = bool(request.reshard), request.verify, bool(request.strict), bool(request.dry_run)
        intent = _Intent(sendable(name), *options, request.share_reads)

        def read(intents: list[_Intent]) -> tuple[bytes, bool]:
            require_same("the path", [one.url for one in intents])
            options = [[one.reshard, one.verify, one.strict, one.dry_run] for one in intents]
            require_same("reshard, verify, strict or dry_run", options)
            require_same("share_reads", [one.share_reads for one in intents])
            share_reads = storage.remote if request.share_reads is None else request.share_reads
            if isinstance(request.path, Source):
                return b"", share_reads
            found = find_manifest(storage) if request.foreign else read_manifest(storage)
            return found[1] if found else b"", share_reads

        manifest, share_reads = self._team.vote(
            phase, lambda: intent, read, ballot=_Intent, decision=tuple[bytes, bool]
        )
        url = request.path.url if isinstance(request.path, Source) else storage.url
        return _Agreed(storage, url, selection, manifest, share_reads)

    def _parse_request(self) -> Selection:
        request = self._request
        check_state(request.state)
        if request.verify not in ("full", "fast"):
            raise UsageError(f"verify is {request.verify!r}. Use 'full' or 'fast'; every load is verified.")
        if not isinstance(request.share_reads, bool | None):
            raise UsageError(
                f"share_reads is {request.share_reads!r:.80}. Use True, False, or None to share on object stores "
                "and over HTTP only."
            )
        return Selection(
            request.include, request.exclude, request.rename, request.cast, request.pad, strict=bool(request.strict)
        )

    def _locate(self) -> tuple[Storage, str]:
        """The storage, and the name of it that all ranks must have."""
        path, foreign = self._request.path, self._request.foreign
        if isinstance(path, Source):
            return path.storage, path.url
        if isinstance(path, Storage):
            return path, path.url
        if foreign is None:
            storage = locate_readable(path, self._request.storage_options)
            return storage, storage.url
        storage = foreign.locate(path, self._request.storage_options)
        return storage, foreign.common_name(path, storage)

    def _open(self, agreed: _Agreed, cleanup: contextlib.ExitStack) -> SavedState:
        """A checkpoint from the manifest that rank 0 has sent. Any other source each rank opens for itself."""
        foreign, storage = self._request.foreign, agreed.storage
        if isinstance(self._request.path, Source):
            return self._request.path
        if foreign and not agreed.manifest:
            return open_on_each_rank(self._team, foreign, storage)

        def open_checkpoint() -> Source:
            place = storage.committed()
            if self._request.verify == "full":
                place = cleanup.enter_context(place.spooled())
            return Source(place, agreed.manifest)

        return self._team.prepare("match the state", open_checkpoint)

    def _match(self, agreed: _Agreed, saved: SavedState, cleanup: contextlib.ExitStack) -> _Matched:
        """Each rank pairs its state with the saved tree, and all learn what all have found."""
        request = self._request

        def match_own() -> tuple[dict[Any, Any], Match]:
            self._check_world_size(saved, agreed.url)
            if request.device is not None:
                memory = self._adapter.with_memory(request.state, request.device, keep=not request.dry_run)
                cleanup.enter_context(memory)
            with self._adapter.rng_preserved():
                source = saved if request.derive is None else derived(saved, request.derive)
                match = match_state(request.state, source, self._adapter, agreed.selection, self._team.rank)
            return metadata_of(source), match

        metadata, match = self._team.prepare("match the state", match_own)
        outlook = gather_outlook(self._team, "match the state", match)
        backup = None
        if outlook.has_trials:
            backup = self._team.prepare("plan a backup", match.plan_backup)
            if not self._team.vote("plan a backup", lambda: backup is not None, all, ballot=bool, decision=bool):
                backup = None
        return _Matched(agreed.url, agreed.selection, metadata, match, backup, outlook)

    def _check_world_size(self, source: SavedState, url: str) -> None:
        saved, size = source.manifest.world_size, self._team.size
        if source.has_ranks and saved != size and not self._request.reshard:
            offline = f", or run `zckpt reshard SRC DST --world-size {size}`" if isinstance(source, Source) else ""
            raise WorldSizeMismatchError(
                f"The checkpoint at {url} was saved with world size {saved}, and this job has world "
                f"size {size}. Pass reshard=True to load it anyway{offline}."
            )

    def _verify(self, matched: _Matched, *, share_reads: bool) -> _Verified:
        """Check the match and the digests. Ranks that need the same blocks divide the work."""
        findings, selection = matched.outlook.findings, matched.selection
        verification = Verification(self._team, self._adapter, matched.match, findings, selection, matched.url)
        if self._request.dry_run:
            readings = verification.run_dry()
        else:
            readings = verification.run(cast(Verify, self._request.verify), share_reads=share_reads)
        return _Verified(matched, readings.in_place, readings.nbytes)

    def _rehearse(self, matched: _Matched) -> Findings:
        """Where a refusal is to be expected and could not be undone, bring it about now."""
        match, dry_run = matched.match, self._request.dry_run
        can_undo_real_load = matched.backup is not None and not dry_run
        if can_undo_real_load or not matched.outlook.wants_rehearsal:
            return matched.outlook.findings

        def rehearse_all() -> None:
            for trial in match.trials:
                if trial.rehearse:
                    match.refusals.attempt(trial.name, functools.partial(trial.rehearse, not dry_run))

        with self._adapter.rng_preserved():
            return self._try("rehearse", rehearse_all, matched)

    def _change_state(self, verified: _Verified, findings: Findings) -> Findings:
        """Copy into the state's tensors. Only once all ranks have, load its objects, which may wait for one another."""
        matched, team = verified.matched, self._team
        undo = team.each("back up", matched.backup.take) if matched.backup else None
        with _partial_on_error():
            team.each("copy", lambda: self._copy(verified))
        if matched.outlook.has_trials:
            with self._undone_on_error(undo):
                return self._try("restore", matched.match.finish, matched)
        with _partial_on_error():
            team.each("restore", matched.match.finish)
        return findings

    @contextlib.contextmanager
    def _undone_on_error(self, undo: Callable[[], None] | None) -> Iterator[None]:
        """A refusal stays what it is if every rank can put its state back. Any other failure is a partial load."""
        try:
            yield
        except StateMismatchError as refusal:
            if undo is None:
                raise _partial(refusal) from refusal
            try:
                self._team.each("undo", undo)
            except CheckpointError as error:
                raise _partial(CheckpointError(f"{error} Before that: {refusal}")) from refusal
            raise
        except Exception as error:
            raise _partial(error) from error

    def _copy(self, verified: _Verified) -> None:
        match = verified.matched.match
        try:
            verified.reading.copy()
        finally:
            self._adapter.touched([target.tensor for target in match.targets.in_place])

    def _try(self, phase: str, work: Callable[[], object], matched: _Matched) -> Findings:
        """Do work that runs trials, and raise on all ranks if one has refused or has found a mismatch."""
        self._team.prepare(phase, work)
        findings = gather_outlook(self._team, phase, matched.match).findings
        try:
            require_match(findings, matched.url, strict=matched.selection.strict)
        except StateMismatchError as mismatch:
            raise mismatch from matched.match.refusals.first
        return findings


@contextlib.contextmanager
def _partial_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _partial(error) from error


def _partial(error: Exception) -> PartialLoadError:
    cause = str(as_checkpoint_error(error, "copy")).replace(NOTHING_LOADED, "")
    return PartialLoadError(
        "The load failed after it began to change the state, which must not be used until another load succeeds. "
        f"{cause}"
    )
