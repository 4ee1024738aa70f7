"""The save protocol."""

import contextlib
import operator
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from zckpt.engine.chunks.writer import Chunk, ChunkWriter, Encoding, new_manifest, write_documents, write_part
from zckpt.engine.ranks.team import Team, require_same, sendable
from zckpt.engine.results import SaveResult, log_save
from zckpt.engine.save import planning, replicas
from zckpt.engine.save.slivers import SliverExchange
from zckpt.engine.save.snapshot import Arena
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.capture import capture
from zckpt.errors import CheckpointError, UsageError
from zckpt.format import values
from zckpt.format.limits import MAX_INTEGER
from zckpt.format.manifest import NodeChecker, PartInfo, encode_manifest
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.base import Attempt, Sink, Storage
from zckpt.threads import thread_count


@dataclass(frozen=True, kw_only=True)
class SaveRequest:
    """The arguments of a save, unchecked: a bad one on any rank must fail all of them."""

    path: Path | Storage
    state: Any
    step: int | None = None
    metadata: Mapping[Any, Any] | None = None
    compression: str | None = None
    packed: bool = False
    overwrite: bool = False
    replicas: str = "compare"
    storage_options: StorageOptions = None
    #: Runs on every rank before the state is looked at.
    precondition: Callable[[], None] = lambda: None
    #: Runs on rank 0 once the ranks agree, while the caller still waits.
    check_destination: Callable[[], None] = lambda: None
    #: Runs on rank 0, with the bytes needed, once the save is known to be sound and before anything is written.
    make_room: Callable[[Storage, int], None] | None = None
    #: Runs on rank 0 after the commit.
    after_commit: Callable[[], None] = lambda: None


def check_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and 0 <= operator.index(step) <= MAX_INTEGER:
            return operator.index(step)
    raise UsageError(f"step is {step!r:.80}. It must be a whole number, zero or more.")


class Save:
    """One save on one rank. After `agree`, only the memory of the tensors is still needed."""

    def __init__(self, team: Team, adapter: Adapter, request: SaveRequest, started: float) -> None:
        self._team, self._adapter, self._request, self._started = team, adapter, request, started
        self._attempt: Attempt | None = None
        self._sink: Sink | None = None
        self._cached: planning.RankPlan | None = None
        self.pause: float | None = None

    def agree(self) -> None:
        """Take the state apart, and check that all ranks mean the same save."""
        if not self._team.vote("agree to save", self._inspect, self._compare_intents):
            self._cached = None

    def snapshot(self, arena: Arena) -> None:
        """Copy the tensors that the rest of the save will read, so that the state may change."""
        tensors, plan = self._captured.tensors, self._cached
        names = tensors.keys() & {*plan.duties, *plan.shared.undeclared} if plan else tensors.keys()
        self._team.vote("snapshot", lambda: tensors.update(arena.copy({name: tensors[name] for name in names})))

    def run(self) -> SaveResult:
        team = self._team
        team.on_failure = self._abort
        try:
            team.pool("merge values", lambda: (self._tree_sections, None), self._merge)
            shared = None if self._cached else team.pool("plan", self._describe, self._make_plan)
            team.pool("compare replicas", lambda: self._adopt(shared), self._compare_replicas)
            ticket = team.lead("begin", self._begin, decision=str)
            team.vote("find the storage", lambda: self._join(ticket))
            written, exchanged = team.vote("write", self._write, self._commit)
            team.lead("finish", self._request.after_commit)
        finally:
            team.on_failure = lambda: None
            self._abort()
        seconds = time.perf_counter() - self._started
        result = SaveResult(
            path=self._storage.url,
            step=self._step,
            bytes=written,
            bytes_exchanged=exchanged,
            seconds=seconds,
            pause=seconds if self.pause is None else self.pause,
        )
        log_save(result, team.rank)
        return result

    def _inspect(self) -> Any:
        request = self._request
        request.precondition()
        path = request.path
        self._storage = path if isinstance(path, Storage) else locate(path, request.storage_options)
        self._step = None if request.step is None else check_step(request.step)
        self._encoding = Encoding(request.compression, bool(request.packed))
        if request.replicas not in ("compare", "lowest"):
            raise UsageError(f"replicas is {request.replicas!r}. Use 'compare' or 'lowest'.")
        self._lowest = request.replicas == "lowest"
        if not isinstance(request.metadata, Mapping | None):
            raise UsageError(f"metadata is a {type(request.metadata).__name__}. Pass a dict of plain values.")
        self._metadata = values.encode(dict(request.metadata or {}), ("metadata",))
        self._captured = capture(request.state, self._adapter, self._team.rank)
        self._tree_sections = planning.tree_sections(self._captured)
        options = [request.compression, bool(request.packed), request.replicas]
        self._description = planning.Description(self._captured, [self._team.rank, self._team.size, *options])
        self._cached = planning.cached_plan(self._description)
        url = sendable(self._storage.url)
        return url, self._step, [*options, bool(request.overwrite)], self._cached.shared.id if self._cached else None

    def _compare_intents(self, intents: list[Any]) -> bool:
        """Whether all ranks have the same plan at hand."""
        paths, steps, options, plans = zip(*intents, strict=True)
        require_same("the path", paths)
        require_same("the step", steps)
        require_same("compression, packed, replicas or overwrite", options)
        self._request.check_destination()
        return len(set(plans)) == 1

    def _merge(self, sections: list[list[bytes]], _: object) -> None:
        self._tree = planning.merge_sections(sections, lowest=self._lowest)

    def _describe(self) -> tuple[list[bytes], bytes]:
        return self._description.sections, self._description.slots

    def _make_plan(self, sections: list[list[bytes]], slots: list[bytes]) -> bytes:
        return planning.make_plan(sections, slots, self._encoding, lowest=self._lowest)

    def _adopt(self, shared: Any) -> tuple[list[bytes], None]:
        self._plan = self._cached or planning.adopt_plan(shared, self._team.rank, self._encoding)
        planning.remember(self._description, self._plan)
        return [replicas.replica_digests(self._captured.tensors, self._plan.shared.undeclared)], None

    def _compare_replicas(self, digests: list[list[bytes]], _: object) -> None:
        replicas.compare_replicas(digests)

    def _begin(self) -> str:
        tables = self._plan.shared.tables
        # What is committed must open again, whatever registered hooks and merging made of the values.
        NodeChecker(tables.tensors, per_rank=True).decode(self._tree)
        need = planning.check_footprint(tables, self._encoding, self._storage.url)
        if self._request.make_room:
            self._request.make_room(self._storage, need)
        self._id = secrets.token_hex(16)
        self._attempt = self._storage.begin(self._id, overwrite=bool(self._request.overwrite))
        self._storage.require_space(need)
        return self._attempt.ticket

    def _join(self, ticket: str) -> None:
        try:
            self._sink = self._storage.join(ticket)
        except FileNotFoundError as error:
            raise CheckpointError(
                f"The storage at {self._storage.url} is not shared: what rank 0 created there cannot be seen here. "
                "Save to a file system or an object store that every rank can reach."
            ) from error

    def _write(self) -> Any:
        assert self._sink is not None
        sink, plan, tensors = self._sink, self._plan, self._captured.tensors
        duties = [
            (plan.shared.tables.tensors[name], duty, tensors[name].pieces)
            for name, listed in plan.duties.items()
            for duty in listed
        ]
        exchange = SliverExchange(self._team.communicator, [one for one in duties if one[1].slivers])
        try:
            threads = thread_count(remote=self._storage.remote)
            writer = ChunkWriter(sink, self._team.rank, self._encoding, threads)
            writer.write_stream(exchange)
        except Exception:
            exchange.finish()
            raise
        exchange.finish()
        writer.write_all([Chunk(info, duty.index, pieces) for info, duty, pieces in duties if not duty.slivers])
        write_documents(sink, plan.documents, threads)
        part = write_part(sink, self._team.rank, writer.entries, self._captured.per_rank)
        sink.finish()
        return part, sum(entry.length for _, entry in writer.entries), exchange.bytes_sent

    def _commit(self, reports: list[Any]) -> tuple[int, int]:
        assert self._attempt is not None
        parts, written, exchanged = zip(*reports, strict=True)
        manifest = new_manifest(
            self._plan.shared.tables,
            self._encoding,
            id=self._id,
            world_size=self._team.size,
            step=self._step,
            metadata=self._metadata,
            root=self._attempt.root,
            state=self._tree,
            parts=tuple(msgspec.convert(part, PartInfo) for part in parts if part),
        )
        self._attempt.commit(encode_manifest(manifest))
        return sum(written), sum(exchanged)

    def _abort(self) -> None:
        if self._sink:
            self._sink.close()
        if self._attempt:
            self._attempt.abort()
