"""The local tier beside DCP on slow shared storage. Each rank is a node, and all of their folders lie on one disk."""

import functools
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import zckpt
from benchmarks import peers, workloads
from benchmarks.harness import Samples, Settings, evict, once, remove, run, table
from benchmarks.link import Link
from benchmarks.object_store import dcp_load, dcp_save
from benchmarks.workloads import State
from tests.support.minio import Endpoint, running_minio

_NODES = 4
_COPIES = 2
_KEEP = 2
_SLOWDOWN = 10
# DCP seeks for each tensor, and s3fs then reads 50 MiB ahead by default: several times the state would cross the link.
_READ_AHEAD = 16 << 10


def _disk_rate(rank: int, settings: Settings) -> float:
    """The bytes per second at which the nodes together write raw files durably."""
    state, samples, path = State(workloads.gpt2()), Samples(), settings.folder / "raw"
    for _ in range(3):
        samples.measure("raw", lambda: peers.Raw().save(path, state))
        once(lambda: remove(path))
    return workloads.nbytes(state.shapes) / samples.median("raw")


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _contest(rank: int, settings: Settings, shared: Endpoint, url: str) -> tuple[Samples, float]:
    """In each round a step is saved, a node is replaced with an empty one, and the step is restored from cold disks."""
    warnings.filterwarnings("ignore", r"Step \d+ has lost copies")  # which is the point here
    logging.getLogger("zckpt").setLevel(logging.ERROR)
    state, samples, nodes = State(workloads.gpt2()), Samples(), settings.folder / "nodes"
    new_manager = functools.partial(
        zckpt.CheckpointManager,
        f"{url}/zckpt",
        keep=_KEEP,
        local=nodes / str(rank),
        local_copies=_COPIES,
        background=False,
        storage_options=shared.options,
    )
    rooms = []

    def measure_load(name: str, load: Callable[[], object]) -> None:
        state.clear()
        samples.measure(name, load)
        state.check()

    for step in range(1, settings.rounds + 1):
        with new_manager() as manager:  # closing waits for the copy to the shared storage
            manager.restore(state.tensors)
            samples.measure("zckpt/save", functools.partial(manager.save, step, state.tensors))
        rooms.append(_bytes_in(nodes) / (_COPIES * min(step, _KEEP) * workloads.nbytes(state.shapes)))
        once(functools.partial(remove, nodes / str(step % _NODES)))
        once(lambda: evict(nodes))
        with new_manager() as manager:
            measure_load("zckpt/restore", functools.partial(manager.restore, state.tensors))
            assert manager.report.tiers["directory"] == 0, "the restore has read the shared storage"
        samples.measure("DCP/save", functools.partial(dcp_save, f"{url}/dcp/{step}", state, shared))
        load = functools.partial(dcp_load, f"{url}/dcp/{step}", state, shared, default_block_size=_READ_AHEAD)
        measure_load("DCP/restore", load)
    return samples, max(rooms)


def local(settings: Settings) -> str:
    """The GPT-2 state on 4 nodes, with MinIO behind a link of a tenth of the disk's speed as the shared storage."""
    rate = run(_NODES, _disk_rate, settings)
    with running_minio() as server, Link(server.port, rate / _SLOWDOWN) as link:
        samples, room = run(_NODES, _contest, settings, Endpoint(link.port), server.new_url())
    nbytes = workloads.nbytes(workloads.gpt2())
    link_seconds = nbytes * _SLOWDOWN / rate
    rows = []
    for name in ("zckpt", "DCP"):
        cells = []
        for operation in ("save", "restore"):
            key = f"{name}/{operation}"
            to_link = samples.median(key) / link_seconds
            cells += [samples.spread(key), samples.ratio(key, f"DCP/{operation}"), f"{to_link:.2f}"]
        rows.append([name, *cells, samples.peak(f"{name}/save", f"{name}/restore")])
    ratios = ["x DCP", "x link"]
    times = table(["", "Save committed, s", *ratios, "Restore after a lost node, s", *ratios, "Extra MiB"], rows)
    facts = {
        "Disk, MB/s": f"{rate / 1e6:.0f}",
        "The state once over the link, s": f"{link_seconds:.2f}",
        "Fetched by DCP's restore, x state": f"{link.down.nbytes / (settings.rounds * nbytes):.2f}",
        "Local room, x copies x steps": f"{room:.2f}",
    }
    return f"{times}\n\n{table(facts, [facts.values()])}"
