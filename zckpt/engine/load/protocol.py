"""The load protocol."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from zckpt.engine.chunks.fetch import Digest, fetch, plan_reads, require_files
from zckpt.engine.chunks.source import Source, read_manifest
from zckpt.engine.load.binder import Binder
from zckpt.engine.load.findings import Findings, combine, require_match
from zckpt.engine.load.renaming import Rename
from zckpt.engine.load.selection import Globs, Selection
from zckpt.engine.ranks.team import Team, as_checkpoint_error, require_same, sendable
from zckpt.engine.reader.lazy_values import metadata_of
from zckpt.engine.results import LoadReport, log_load
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.capture import check_state, rng_preserved
from zckpt.errors import PartialLoadError, StateMismatchError, UsageError, WorldSizeMismatchError
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.base import Storage


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """The arguments of a load, unchecked: a bad one on any rank must fail all of them."""

    path: Path | Storage
    state: Any
    reshard: bool = False
    verify: str = "full"
    strict: bool = True
    include: Globs | None = None
    exclude: Globs | None = None
    rename: Rename | None = None
    cast: Globs | bool = False
    pad: Globs | bool = False
    dry_run: bool = False
    storage_options: StorageOptions = None


class Load:
    """One load on one rank."""

    def __init__(self, team: Team, adapter: Adapter, request: LoadRequest) -> None:
        self._team, self._adapter, self._request = team, adapter, request
        self._cleanup = contextlib.ExitStack()

    def run(self) -> LoadReport:
        started, team = time.perf_counter(), self._team
        with self._cleanup:
            raw = team.vote("agree to load", self._inspect, self._read_manifest)
            found = team.pool(
                "match the state", lambda: self._match(raw), lambda blobs, _: combine(b for (b,) in blobs)
            )
            findings = self._settle(msgspec.convert(found, Findings))
            team.vote("verify", self._verify)
            if not self._request.dry_run:
                try:
                    team.vote("copy", self._copy)
                    # Only once all have their tensors, since a `load_state_dict` may wait for other ranks.
                    team.vote("restore", self._finish)
                except Exception as error:
                    raise PartialLoadError(
                        f"The load failed after it began to change the state, which must not be used until another "
                        f"load succeeds. {as_checkpoint_error(error, 'copy')}"
                    ) from error
        report = self._report(findings, time.perf_counter() - started)
        log_load(report, team.rank)
        return report

    def _inspect(self) -> Any:
        request, path = self._request, self._request.path
        check_state(request.state)
        if request.verify not in ("full", "fast"):
            raise UsageError(f"verify is {request.verify!r}. Use 'full' or 'fast'; every load is verified.")
        self._storage = path if isinstance(path, Storage) else locate(path, request.storage_options)
        self._selection = Selection(request.include, request.exclude, request.rename, request.cast, request.pad)
        url = sendable(self._storage.url)
        return url, [bool(request.reshard), request.verify, bool(request.strict), bool(request.dry_run)]

    def _read_manifest(self, intents: list[Any]) -> bytes:
        require_same("the path", [url for url, _ in intents])
        require_same("reshard, verify, strict or dry_run", [options for _, options in intents])
        return read_manifest(self._storage)[1]

    def _match(self, raw: bytes) -> tuple[list[bytes], None]:
        storage = self._storage.committed()
        if self._request.verify == "full":
            storage = self._cleanup.enter_context(storage.spooled())
        self._source = Source(storage, raw)
        saved, size = self._source.manifest.world_size, self._team.size
        if saved != size and not self._request.reshard:
            raise WorldSizeMismatchError(
                f"The checkpoint at {self._storage.url} was saved with world size {saved}, and this job has world "
                f"size {size}. Pass reshard=True to load it anyway, or run `zckpt reshard SRC DST --world-size {size}`."
            )
        self._metadata = metadata_of(self._source)
        binder = self._binder = Binder(self._source, self._adapter, self._selection, self._team.rank)
        with rng_preserved(self._adapter):
            self._finish = binder.bind_state(self._request.state)
        return [msgspec.msgpack.encode(binder.findings)], None

    def _settle(self, findings: Findings) -> Findings:
        """Drop what one rank lacks but another has. All ranks then raise the same error, if any."""
        if doubtful := [*findings.unclaimed, *findings.unasked]:
            mine = msgspec.msgpack.encode([name for name in doubtful if name in self._binder.claimed])
            claimed = set(self._team.pool("find the owners", lambda: ([mine], None), _union))
            findings.unexpected += [name for name in findings.unclaimed if name not in claimed]
            findings.skipped += [name for name in findings.unasked if name not in claimed]
        self._findings = findings
        return findings

    def _verify(self) -> None:
        """All that can fail without changing the state."""
        source, binder, is_full = self._source, self._binder, self._request.verify == "full"
        if self._request.strict:
            require_match(self._findings, self._storage.url)
            if idle := set(self._selection.include.texts) - set(self._findings.used_patterns):
                raise StateMismatchError(f"include={sorted(idle)} matches nothing in the state. Check the spelling.")
        self._reads = plan_reads(source, [(name, pieces) for name, _, pieces in binder.targets])
        fresh = plan_reads(source, binder.fresh.wanted)
        self._bytes = sum(read.stop - read.start for read in (*self._reads, *fresh))
        if self._request.dry_run:
            return
        binder.ties.require_equal_twins()
        digest: Digest = "sha256" if is_full else "xxh3"
        fetch(source, fresh, digest, copy=True)  # nobody sees these yet, so one pass will do
        if is_full:
            fetch(source, self._reads, digest, copy=False)
        elif not source.storage.remote:
            require_files(source, self._reads)
        with rng_preserved(self._adapter):
            binder.fresh.build()

    def _copy(self) -> None:
        try:
            fetch(self._source, self._reads, "xxh3", copy=True)
        finally:
            self._adapter.touched([tensor for _, tensor, _ in self._binder.targets])

    def _report(self, findings: Findings, seconds: float) -> LoadReport:
        manifest = self._source.manifest
        return LoadReport(
            path=self._storage.url,
            step=manifest.step,
            metadata=self._metadata,
            saved_world_size=manifest.world_size,
            world_size=self._team.size,
            bytes=self._bytes,
            seconds=seconds,
            **{
                kind: tuple(dict.fromkeys(getattr(findings, kind)))
                for kind in ("missing", "unexpected", "mismatched", "skipped", "kept", "cast", "padded")
            },
        )


def _union(blobs: list[list[bytes]], _: object) -> list[str]:
    return list({name for blob in {own for (own,) in blobs} for name in msgspec.msgpack.decode(blob)})
