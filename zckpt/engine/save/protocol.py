"""The save protocol. `Save` lists its phases, and the functions below it are those phases in order.

Each phase ends in a vote, so that all ranks go on together or all raise. Everything that can be refused is refused
before `make_room`, which is the first step that may remove a checkpoint.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import xxhash
from msgspec import Struct, msgpack

from zckpt.engine.chunks.reuse.base import open_base, read_base
from zckpt.engine.ranks.failures import require_same, sendable
from zckpt.engine.ranks.other_runtimes import require_no_other_ranks
from zckpt.engine.ranks.team import Team, always
from zckpt.engine.results import SaveResult, log_save
from zckpt.engine.save import catalog, merge, planning, rank_copies, replicas, selecting
from zckpt.engine.save.commit import NewCheckpoint
from zckpt.engine.save.planned import Planned, Stored, Totals
from zckpt.engine.save.planning import Planner, RankPlan
from zckpt.engine.save.rank_copies import Difference, Fingerprint
from zckpt.engine.save.request import Options, check_options
from zckpt.engine.save.request import SaveRequest as SaveRequest
from zckpt.engine.save.selecting import Idle
from zckpt.engine.save.snapshot import Arena
from zckpt.engine.save.writing import Share, Written
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.capture import Captured
from zckpt.engine.state.tensors import Tensor
from zckpt.format.rank_copies import RankCopies
from zckpt.format.values import Node
from zckpt.plan.boxes import within
from zckpt.storage.base import Storage
from zckpt.threads import thread_count


class Save:
    """One save on one rank: `agree`, perhaps `snapshot`, and then `run`, which may be on another thread."""

    def __init__(self, team: Team, adapter: Adapter, request: SaveRequest, started: float) -> None:
        self._team, self._adapter, self._request, self._started = team, adapter, request, started
        self._agreed: _Agreed | None = None
        #: How many seconds the caller was held up, if not for the whole save.
        self.pause: float | None = None

    def agree(self) -> None:
        """Take the state apart, and check that all ranks mean the same save. Then only tensors' memory is needed."""
        self._agreed = _agree(self._team, self._adapter, self._request)

    def snapshot(self, arena: Arena) -> None:
        """Copy the tensors that the rest of the save will read, so that the state may change."""
        assert self._agreed is not None
        self._agreed = _snapshot(self._team, self._agreed, arena)

    def run(self) -> SaveResult:
        """Plan, write and commit."""
        team, request, agreed = self._team, self._request, self._agreed
        assert agreed is not None
        options = agreed.options
        tree = _merge_values(team, agreed)
        plan = agreed.planner.plan(use_cached=agreed.has_plan)
        _compare_replicas(team, agreed, plan)
        planned = Planned(
            options.storage.url,
            options.step,
            options.metadata,
            options.encoding,
            agreed.captured,
            plan,
            tree,
            agreed.rank_copies,
        )
        store = request.store or functools.partial(_store, request, options)
        totals, base = store(team, planned)
        seconds = time.perf_counter() - self._started
        result = SaveResult(
            path=options.storage.url,
            step=options.step,
            bytes=totals.chunk_bytes,
            bytes_exchanged=totals.sliver_bytes,
            seconds=seconds,
            pause=seconds if self.pause is None else self.pause,
            bytes_reused=totals.reused_bytes,
            base=base.url if base and totals.reused_bytes else None,
        )
        log_save(result, team.rank)
        request.after_save()
        return result


@dataclass(frozen=True)
class _Agreed:
    """A save that all ranks mean, and this rank's state for it."""

    options: Options
    captured: Captured
    planner: Planner
    #: Whether all ranks have the planner's cached plan.
    has_plan: bool = False
    rank_copies: dict[str, RankCopies] = dataclasses.field(default_factory=dict)
    #: Of the replicas that a snapshot has hashed instead of copying them.
    digests: list[replicas.PieceDigest] = dataclasses.field(default_factory=list)


class _Intent(Struct, array_like=True):
    url: str
    base: str | None
    step: int | None
    settings: list[str | bool | None]
    patterns: list[list[str]]
    idle: Idle
    cached_plan: str
    #: One digest of all tensors that keep rank copies, if this rank has any.
    buffers: bytes | None


class _Agreement(Struct, array_like=True):
    has_plan: bool
    buffers_may_differ: bool


def _agree(team: Team, adapter: Adapter, request: SaveRequest) -> _Agreed:
    def inspect() -> tuple[_Agreed, dict[str, Fingerprint]]:
        request.precondition()
        if team.size == 1:
            require_no_other_ranks()
        options = check_options(request)
        captured = selecting.capture_chosen(request.state, adapter, team.rank, options.choice)
        buffers = {} if options.lowest or team.size == 1 else rank_copies.fingerprints(captured)
        return _Agreed(options, captured, _planner(team, options, captured)), buffers

    def intent() -> _Intent:
        options = own.options
        return _Intent(
            url="" if request.store else sendable(options.storage.url),
            base=sendable(options.base.url) if options.base else None,
            step=options.step,
            settings=[options.encoding.compression, options.encoding.packed, request.replicas, options.overwrite],
            patterns=options.choice.patterns,
            idle=options.choice.idle(own.captured),
            cached_plan=own.planner.cached_id,
            buffers=xxhash.xxh3_128_digest(msgpack.encode(buffers)) if buffers else None,
        )

    def compare(intents: list[_Intent]) -> _Agreement:
        require_same("the path", [one.url for one in intents])
        require_same("the base", [one.base for one in intents])
        require_same("the step", [one.step for one in intents])
        require_same("compression, packed, replicas or overwrite", [one.settings for one in intents])
        require_same("include or exclude", [one.patterns for one in intents])
        selecting.require_matches([one.idle for one in intents])
        request.check_destination()
        return _Agreement(
            has_plan=planning.all_have_plan([one.cached_plan for one in intents]),
            buffers_may_differ=len({one.buffers for one in intents if one.buffers}) > 1,
        )

    own, buffers = team.prepare("agree to save", inspect)
    agreement = team.vote("agree to save", intent, compare, ballot=_Intent, decision=_Agreement, keep_waiting=always)
    agreed = dataclasses.replace(own, has_plan=agreement.has_plan)
    return _add_rank_copies(team, agreed, buffers) if agreement.buffers_may_differ else agreed


def _planner(team: Team, options: Options, captured: Captured) -> Planner:
    return Planner(team, catalog.describe(captured), options.encoding, lowest=options.lowest)


def _add_rank_copies(team: Team, agreed: _Agreed, buffers: dict[str, Fingerprint]) -> _Agreed:
    """The copies are more tensors, so the ranks must look for a cached plan again."""
    phase, options = "compare buffers", agreed.options
    find = functools.partial(rank_copies.find_differences, world_size=team.size)
    found = team.pool(phase, lambda: [buffers], find, message=dict[str, Fingerprint], decision=dict[str, Difference])
    if not found:
        return agreed
    captured = team.prepare(phase, lambda: rank_copies.with_copies(agreed.captured, found, team.rank, team.size))
    planner = team.prepare(phase, lambda: _planner(team, options, captured))
    has_plan = team.vote(phase, lambda: planner.cached_id, planning.all_have_plan, ballot=str, decision=bool)
    return _Agreed(options, captured, planner, has_plan, {name: one.copies for name, one in found.items()})


def _snapshot(team: Team, agreed: _Agreed, arena: Arena) -> _Agreed:
    """With a plan, this rank knows what other replicas will write. It needs those tensors at most for their digests."""
    tensors, plan = agreed.captured.tensors, agreed.planner.cached
    needed, hashed = tensors, []
    if agreed.has_plan and plan:
        only_compared = [name for name in plan.shared.to_compare if name in tensors and name not in plan.duties]
        # Hashing is faster than copying, unless it takes a copy from a device first.
        hashed = [name for name in only_compared if _is_on_host(tensors[name])]
        names = {*plan.duties, *only_compared}.difference(hashed)
        needed = {name: tensor for name, tensor in tensors.items() if name in names}
    copies, digests = team.each("snapshot", lambda: (arena.copy(needed), replicas.digest_pieces(tensors, hashed)))
    return dataclasses.replace(agreed, captured=dataclasses.replace(agreed.captured, tensors=copies), digests=digests)


def _is_on_host(tensor: Tensor) -> bool:
    return all(buffer.view(within(box, box)) is not None for box, buffer in tensor.pieces)


def _merge_values(team: Team, agreed: _Agreed) -> Node:
    """The tree of all ranks, on rank 0."""
    decide = functools.partial(merge.merge_trees, lowest=agreed.options.lowest)
    return team.pool("merge values", lambda: merge.split_tree(agreed.captured), decide, message=merge.Subtree)


def _compare_replicas(team: Team, agreed: _Agreed, plan: RankPlan) -> None:
    if plan.shared.to_compare:
        team.pool(
            "compare replicas",
            lambda: [replicas.digest_pieces(agreed.captured.tensors, plan.shared.to_compare, agreed.digests)],
            replicas.require_equal,
            message=list[replicas.PieceDigest],
        )


def _store(request: SaveRequest, options: Options, team: Team, planned: Planned) -> Stored:
    """The second half of a save to storage that all ranks share."""
    make_room = functools.partial(request.make_room, options.storage)
    checkpoint = NewCheckpoint(options.storage, overwrite=options.overwrite, make_room=make_room)
    with team.closing(checkpoint.close):
        begun = _begin(team, options, planned, checkpoint, request.choose_base)
        share = _join(team, options, planned, checkpoint, begun)
        totals = _write_and_commit(team, share, checkpoint, request.after_commit)
    return Stored(totals, _base_at(options, begun.base_path) if begun.base_manifest else None)


class _Begun(Struct, array_like=True):
    ticket: str
    #: What `choose_base` gave, and the manifest there. That is empty if the save goes without a base.
    base_path: str = ""
    base_manifest: bytes = b""


def _base_at(options: Options, path: str) -> Storage:
    assert options.base is not None
    return options.base.child(path) if path else options.base


def _begin(
    team: Team, options: Options, planned: Planned, checkpoint: NewCheckpoint, choose_base: Callable[[], str | None]
) -> _Begun:
    """Check what is to be committed, begin an attempt, and read the manifest of the base."""

    def begin(value_bytes: list[int]) -> _Begun:
        ticket = checkpoint.begin(*planned.draft(value_bytes))
        path = choose_base() if options.base else None
        if path is None:
            return _Begun(ticket)
        return _Begun(ticket, path, read_base(_base_at(options, path), options.storage))

    return team.vote("begin", planned.value_bytes, begin, ballot=int, decision=_Begun, keep_waiting=always)


def _join(team: Team, options: Options, planned: Planned, checkpoint: NewCheckpoint, begun: _Begun) -> Share:
    """Every rank finds the attempt, and takes what it can from the base. Only then is room made, for the rest."""

    def join() -> Share:
        sink = checkpoint.join(begun.ticket)
        threads = thread_count(remote=options.storage.remote)  # by now the ranks have counted their neighbours
        share = Share(team.communicator, sink, planned.plan, planned.captured, options.encoding, threads)
        if begun.base_manifest:
            storage = _base_at(options, begun.base_path)
            base = open_base(storage, begun.base_manifest, options.encoding, sink, is_quiet=team.rank > 0)
            if base is not None:
                share.take_from(base)
        return share

    def make_room(reused: list[int]) -> None:
        checkpoint.make_room(sum(reused))

    share = team.prepare("make room", join)
    team.vote("make room", lambda: share.reused_bytes, make_room, ballot=int, keep_waiting=always)
    return share


def _write_and_commit(team: Team, share: Share, checkpoint: NewCheckpoint, after_commit: Callable[[], None]) -> Totals:
    def commit(shares: list[Written]) -> Totals:
        checkpoint.commit(tuple(one.part for one in shares if one.part))
        after_commit()
        return Totals.of(shares)

    # Putting the manifest in place is one small write, and storage that hangs in it is noticed as in any other.
    # Removing what the checkpoint replaces may take any time.
    return team.vote("write", share.write, commit, ballot=Written, decision=Totals, keep_waiting=checkpoint.is_in_place)
