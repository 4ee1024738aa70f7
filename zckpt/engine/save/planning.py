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
from zckpt.engine.save import catalog
from zckpt.engine.save.merge import merge_trees
from zckpt.engine.save.replicas import first_ranks
from zckpt.engine.state.capture import Captured
from zckpt.format import zarr_metadata
from zckpt.format.manifest import stored
from zckpt.format.names import ZARR_JSON
from zckpt.format.values import Node, entries, with_entries
from zckpt.plan.authorship import Tables, build_tables
from zckpt.plan.writes import Duty, plan_duties

MANY_FILES = 100_000
_CACHED_PLANS = 4


class SharedPlan(msgspec.Struct, frozen=True):
    """What the coordinator sends to all."""

    id: str
    tables: Tables
    #: Tensors whose replicas must be compared.
    undeclared: list[str]


@dataclass(frozen=True)
class RankPlan:
    shared: SharedPlan
    duties: dict[str, list[Duty]]
    #: The Zarr documents that this rank writes.
    documents: dict[str, bytes]


class Description:
    """One rank's tensors, in the form that the coordinator wants."""

    def __init__(self, captured: Captured, context: Sequence[object]) -> None:
        """`context` is all else that the plan depends on."""
        self.sections, self.slots = catalog.describe(captured)
        self.key = xxhash.xxh3_128_digest(msgspec.msgpack.encode([self.sections, self.slots, context]))


_cache: OrderedDict[bytes, RankPlan] = OrderedDict()


def cached_plan(description: Description) -> RankPlan | None:
    return _cache.get(description.key)


def remember(description: Description, plan: RankPlan) -> None:
    _cache[description.key] = plan
    _cache.move_to_end(description.key)
    while len(_cache) > _CACHED_PLANS:
        _cache.popitem(last=False)


def make_plan(
    sections: Sequence[Sequence[bytes]], slots: Sequence[bytes], encoding: Encoding, *, lowest: bool
) -> bytes:
    """On the coordinator: the encoded SharedPlan for every rank's description."""
    placed, undeclared = catalog.place_tensors(sections, slots, lowest=lowest)
    tables = build_tables(placed, encoding.chunk_sizes)
    return msgspec.msgpack.encode(SharedPlan(secrets.token_hex(16), tables, undeclared))


def adopt_plan(data: bytes, rank: int, encoding: Encoding) -> RankPlan:
    """On every rank: its own share of the coordinator's plan."""
    shared = msgspec.msgpack.decode(data, type=SharedPlan)
    return RankPlan(shared, plan_duties(shared.tables, rank), _documents(shared.tables, rank, encoding))


def _documents(tables: Tables, rank: int, encoding: Encoding) -> dict[str, bytes]:
    """The writer of an array's first chunk also writes its document; the groups go round the same ranks."""
    if encoding.packed:
        return {ZARR_JSON: zarr_metadata.GROUP} if rank == 0 else {}
    mine = {}
    writer = 0
    for key, info in reversed(zarr_metadata.hierarchy(tables.tensors.values()).items()):
        if info is not None:
            writer = runs[0][0] if (runs := tables.writers[info.writers]) else 0
        if writer == rank:
            mine[key] = zarr_metadata.document(info, encoding.compression)
    return mine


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
    data = sum(math.prod(info.grid) * info.chunk_bytes for info in arrays)
    return 0 if encoding.compression else data + data // 2048 + 256 * chunks + 2048 * files


def tree_sections(captured: Captured) -> list[bytes]:
    items = entries(captured.tree) or {}
    parts = catalog.sections((key, (key, node)) for key, node in items.items())
    trees = [msgspec.json.encode(with_entries(captured.tree, part)) for part in parts]
    return [msgspec.json.encode(captured.group_lists), *trees]


def merge_sections(sections_by_rank: Sequence[Sequence[bytes]], *, lowest: bool) -> Node:
    group_lists: set[str] = set()
    for blob in {sections[0] for sections in sections_by_rank}:
        group_lists.update(msgspec.json.decode(blob))
    distinct = first_ranks(sections[1:] for sections in sections_by_rank)
    trees = ((rank, msgspec.json.decode(blob)) for blob, rank in distinct.items())
    return merge_trees(trees, group_lists, lowest=lowest)
