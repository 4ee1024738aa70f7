"""A SIMULATION: the real planners and manifest code on Llama-70B shapes with Adam moments, without data or ranks."""

import math
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from torch.distributed.checkpoint import default_planner, filesystem, metadata, planner

from benchmarks import workloads
from benchmarks.coordination import coordination_table
from benchmarks.harness import Settings, table
from zckpt.engine.chunks.fetch import plan_reads
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.load.match.matcher import match_state
from zckpt.engine.load.selection import Selection
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.save import catalog, merge, planning
from zckpt.engine.save.commit import Draft, draft_manifest
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.buffers import HostBuffer, Piece
from zckpt.engine.state.capture import capture
from zckpt.engine.state.tensors import Tensor
from zckpt.format.digests import sha256
from zckpt.format.index import Entry, encode_part
from zckpt.format.manifest import PartInfo
from zckpt.format.names import MANIFEST, pack_key, part_key
from zckpt.plan.authorship import Tables
from zckpt.plan.boxes import Box, whole
from zckpt.plan.writes import plan_duties
from zckpt.storage import locate

ENCODING = Encoding(packed=True)
# Planning never touches the memory behind a piece.
NO_DATA = HostBuffer(np.empty(1, np.uint32))


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _rows(shape: tuple[int, ...], rank: int, size: int) -> Box:
    edge = -(-shape[0] // size)
    return ((min(rank * edge, shape[0]), min(rank * edge + edge, shape[0])), *whole(shape[1:]))


def _state(shapes: workloads.Shapes, rank: int, size: int) -> dict[str, Any]:
    """What an FSDP2 rank with Adam holds."""

    def shard(shape: tuple[int, ...]) -> Tensor:
        return Tensor("float32", shape, [Piece(_rows(shape, rank, size), NO_DATA)], "torch", is_distributed=True)

    moments = {
        name: {"step": Tensor.whole("float32", (), NO_DATA), "exp_avg": shard(shape), "exp_avg_sq": shard(shape)}
        for name, shape in shapes.items()
    }
    optim = {"state": moments, "param_groups": [{"lr": 3e-4, "params": list(shapes)}]}
    return {"model": {name: shard(shape) for name, shape in shapes.items()}, "optim": optim}


def _describe(shapes: workloads.Shapes, rank: int, size: int) -> tuple[catalog.Description, list[merge.Subtree]]:
    captured = capture(_state(shapes, rank, size), Adapter(size), rank)
    return catalog.describe(captured), merge.split_tree(captured)


def _part(tables: Tables, rank: int) -> bytes:
    """A rank's index part, with made-up digests."""
    arrays, offset = {}, 0
    for name, duties in plan_duties(tables, rank).items():
        info = tables.tensors[name]
        blocks = -(-info.chunk_bytes // ENCODING.block_size)
        for duty in duties:
            entry = Entry(
                duty.index, pack_key(rank, 0), offset, info.chunk_bytes, ("0" * 64,) * blocks, ("0" * 16,) * blocks
            )
            arrays.setdefault(info.path, []).append(entry)
            offset += info.chunk_bytes
    return encode_part(arrays, {})


def _zckpt(size: int, folder: Path) -> list[object]:
    shapes = workloads.llama_70b()
    (own, trees), describing = _timed(lambda: _describe(shapes, 0, size))
    # A rank's slots depend only on the distinct shapes, so a smaller state gives the same bytes sooner.
    distinct = {str(shape): shape for shape in shapes.values()}
    slots = [_describe(distinct, rank, size)[0].slots for rank in range(size)]
    assert (slots[0], slots[-1]) == (own.slots, _describe(shapes, size - 1, size)[0].slots)
    ballots, everyone = list(map(msgpack.encode, slots)), list(range(size))

    def coordinate() -> tuple[Any, Tables]:
        tree = merge.merge_trees([Pooled(subtree, everyone) for subtree in trees], lowest=False)
        received = list(map(msgpack.Decoder(catalog.Slots).decode, ballots))
        shared = planning.make_plan([Pooled(one, everyone) for one in own.sections], received, ENCODING, lowest=False)
        shared = msgpack.decode(msgpack.encode(shared), type=planning.SharedPlan)
        return tree, planning.rank_plan(shared, 0, ENCODING).shared.tables

    (tree, tables), coordinating = _timed(coordinate)
    # The loading rank gets only the parts near its own rows, and those with the scalars: it fails if it reads others.
    new_size, rank = size * 3 // 4, size // 4
    on_disk = {writer: _part(tables, writer) for writer in {*range(4), *range(size // 3 - 3, size // 3 + 4)}}
    on_disk |= {writer: _part(tables, writer) for writer in _writers_for(shapes, rank, new_size, size) - set(on_disk)}
    (folder / "index").mkdir(parents=True)
    for writer, data in on_disk.items():
        (folder / part_key(writer)).write_bytes(data)
    parts = tuple(PartInfo(one, len(data := on_disk.get(one, b"")) or 10**6, sha256(data)) for one in range(size))
    draft = draft_manifest(tables, ENCODING, world_size=size, step=0, metadata={}, state=tree)
    manifest, sealing = _timed(lambda: Draft.checked(draft, {}).encode("", parts))
    (folder / MANIFEST).write_bytes(manifest)
    state = _state(shapes, rank, new_size)

    def plan_load() -> None:
        source = Source.open(locate(folder))
        targets = match_state(state, source, Adapter(new_size), Selection(), rank).targets.in_place
        assert len(targets) == len(tables.tensors)
        plan_reads(source, [(name, pieces) for name, _, pieces in targets])

    seconds = describing + coordinating + sealing
    return ["zckpt", f"{size:,}", f"{len(manifest) / 1e6:.2f}", f"{seconds:.2f}", f"{_timed(plan_load)[1]:.2f}"]


def _writers_for(shapes: workloads.Shapes, rank: int, new_size: int, size: int) -> set[int]:
    return {
        row // -(-shape[0] // size) for shape in set(shapes.values()) for row in range(*_rows(shape, rank, new_size)[0])
    }


def _dcp(size: int) -> list[object]:
    """Its global plan and its metadata file. Reading that file is only the first step of its load planning."""
    properties = metadata.TensorProperties(torch.float32)
    shapes = {f"{kind}.{name}": shape for kind in ("model", "m", "v") for name, shape in workloads.llama_70b().items()}

    def item(name: str, shape: tuple[int, ...], rank: int) -> planner.WriteItem:
        box = _rows(shape, rank, size)
        offsets, sizes = torch.Size(start for start, _ in box), torch.Size(stop - start for start, stop in box)
        data = planner.TensorWriteData(metadata.ChunkStorageMetadata(offsets, sizes), properties, torch.Size(shape))
        return planner.WriteItem(metadata.MetadataIndex(name, offsets), planner.WriteItemType.SHARD, tensor_data=data)

    plans = [planner.SavePlan([item(name, shape, rank) for name, shape in shapes.items()]) for rank in range(size)]
    coordinator = default_planner.DefaultSavePlanner(flatten_state_dict=False)
    (plans, found), planning = _timed(lambda: coordinator.create_global_plan(plans))
    found.storage_data = {
        one.index: filesystem._StorageInfo(file, at, 4 * math.prod(one.tensor_data.chunk.sizes))
        for file, plan in zip((f"__{rank}_0.distcp" for rank in range(size)), plans, strict=True)
        for at, one in enumerate(plan.items)
    }
    data, sealing = _timed(lambda: pickle.dumps(found))
    reading = _timed(lambda: pickle.loads(data))[1]
    return ["DCP", size, f"{len(data) / 1e6:.2f}", f"{planning + sealing:.2f}", f"{reading:.2f}"]


def simulation(settings: Settings) -> str:
    """Simulated planning for Llama-70B with Adam moments under FSDP2, loaded on three quarters of the ranks."""
    rows = [_zckpt(size, settings.folder / str(size)) for size in (64, 256, 1024, 16384)] + [_dcp(64), _dcp(256)]
    planning_table = table(
        ["", "Ranks", "Manifest, MB", "Save planning on the coordinator, s", "Load planning per rank, s"], rows
    )
    return f"{planning_table}\n\n{coordination_table((64, 1024, 16384))}"
