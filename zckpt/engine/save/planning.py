"""The ranks agree on one plan, and reuse it while the structure of the state stays the same."""

import math
import secrets
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import xxhash

from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.ranks.team import Team
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.save import catalog
from zckpt.engine.save.catalog import Description, Section, Slots
from zckpt.format import zarr_metadata
from zckpt.format.manifest import stored
from zckpt.format.names import ZARR_JSON
from zckpt.format.ranks import RankList
from zckpt.plan.authorship import Tables, build_tables
from zckpt.plan.writes import Duty, plan_duties

MANY_FILES = 100_000
_CACHED_PLANS = 4


class SharedPlan(msgspec.Struct, frozen=True):
    """What rank 0 sends to all."""

    #: Random, so that ranks can tell whether the plans in their caches are the same one.
    id: str
    tables: Tables
    #: Tensors whose replicas must be compared.
    to_compare: list[str]


@dataclass(frozen=True)
class RankPlan:
    """The shared plan, and what one rank does in it."""

    shared: SharedPlan
    duties: dict[str, list[Duty]]
    #: The Zarr documents that this rank writes.
    documents: dict[str, bytes]


class Planner:
    """Finds the plan of one save on one rank: in the cache, or with the other ranks."""

    def __init__(self, team: Team, description: Description, encoding: Encoding, *, lowest: bool) -> None:
        self._team, self._description, self._encoding, self._lowest = team, description, encoding, lowest
        inputs = [description, team.rank, team.size, encoding, lowest]
        self._key = xxhash.xxh3_128_digest(msgspec.msgpack.encode(inputs))
        #: An earlier plan for the same inputs on this rank. It serves only if all ranks have it.
        self.cached = _cache.get(self._key)

    @property
    def cached_id(self) -> str:
        """The id of the cached plan, for `all_have_plan`. Empty if there is none."""
        return self.cached.shared.id if self.cached else ""

    def plan(self, *, use_cached: bool) -> RankPlan:
        """This rank's plan. All ranks must call this, with the same argument."""
        plan = self.cached if use_cached and self.cached else self._plan_together()
        _cache[self._key] = plan
        _cache.move_to_end(self._key)
        while len(_cache) > _CACHED_PLANS:
            _cache.popitem(last=False)
        return plan

    def _plan_together(self) -> RankPlan:
        team, description = self._team, self._description
        slots_by_rank = team.vote("plan", lambda: description.slots, list, ballot=Slots) or []

        def decide(sections: list[Pooled[Section]]) -> SharedPlan:
            return make_plan(sections, slots_by_rank, self._encoding, lowest=self._lowest)

        shared = team.pool("plan", lambda: description.sections, decide, message=Section, decision=SharedPlan)
        return team.each("plan", lambda: rank_plan(shared, team.rank, self._encoding))


_cache: OrderedDict[bytes, RankPlan] = OrderedDict()


def all_have_plan(cached_ids: Sequence[str]) -> bool:
    """Whether every rank has found one and the same plan in its cache."""
    return all(cached_ids) and len(set(cached_ids)) == 1


def make_plan(
    sections: Sequence[Pooled[Section]], slots_by_rank: Sequence[Slots], encoding: Encoding, *, lowest: bool
) -> SharedPlan:
    """On rank 0: the plan for the descriptions of all ranks."""
    found = catalog.place_tensors(sections, slots_by_rank, lowest=lowest)
    return SharedPlan(secrets.token_hex(16), build_tables(found.placed, encoding.chunk_sizes), found.to_compare)


def rank_plan(shared: SharedPlan, rank: int, encoding: Encoding) -> RankPlan:
    """One rank's share of the plan."""
    return RankPlan(shared, plan_duties(shared.tables, rank), documents_of_writer(shared.tables, rank, encoding))


def documents_of_writer(tables: Tables, rank: int, encoding: Encoding) -> dict[str, bytes]:
    """The writer of an array's first chunk also writes its document, and those of the groups listed just before it."""
    if encoding.packed:
        return {ZARR_JSON: zarr_metadata.GROUP} if rank == 0 else {}
    first_writers = [next(iter(RankList(runs)), 0) for runs in tables.writers]
    documents = {}
    writer = 0
    for key, info in reversed(zarr_metadata.hierarchy(tables.tensors.values()).items()):
        if info is not None:
            writer = first_writers[info.writers]
        if writer == rank:
            documents[key] = zarr_metadata.document(info, encoding.compression)
    return documents


def check_footprint(tables: Tables, encoding: Encoding, url: str) -> int:
    """About how many bytes the checkpoint takes; 0 if compression leaves that open. Warns of very many files."""
    arrays = stored(tables.tensors).values()
    chunks = sum(math.prod(info.grid) for info in arrays)
    files = 0 if encoding.packed else chunks + len(arrays)
    if files > MANY_FILES:
        warnings.warn(
            f"The checkpoint at {url} will have {files:,} files, which many file systems handle badly. "
            "Pass packed=True to write a few files per rank.",
            RuntimeWarning,
            stacklevel=1,
        )
    if encoding.compression:
        return 0
    data = sum(math.prod(info.grid) * info.chunk_bytes for info in arrays)
    index = data // 2048 + 256 * chunks
    unused_ends_of_files = 2048 * files
    return data + index + unused_ends_of_files
