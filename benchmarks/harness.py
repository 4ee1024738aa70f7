"""Timing on real ranks, and the tables that come of it."""

import gc
import os
import re
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tests.support.ranks import on_ranks


@dataclass(frozen=True)
class Settings:
    folder: Path
    rounds: int
    #: What the benchmark `release` compares with; by default, the last release.
    revision: str = "a14c026"


@dataclass(frozen=True)
class Sample:
    seconds: float
    #: Growth of the resident set above its size at the start.
    peak: int


@dataclass
class Samples:
    """Each measurement's rounds. A round has the slowest rank's time, and the largest peak."""

    rounds: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))

    def measure(self, name: str, work: Callable[[], Any]) -> Any:
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        resident = _memory("VmRSS")
        barrier()
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        every = gathered(Sample(seconds, max(0, _memory("VmHWM") - resident)))
        self.rounds[name].append(Sample(max(one.seconds for one in every), max(one.peak for one in every)))
        return result

    def median(self, name: str) -> float:
        return statistics.median(sample.seconds for sample in self.rounds[name])

    def spread(self, name: str) -> str:
        seconds = [sample.seconds for sample in self.rounds[name]]
        digits = 2 if self.median(name) >= 0.1 else 3
        return f"{self.median(name):.{digits}f} ({min(seconds):.{digits}f}-{max(seconds):.{digits}f})"

    def ratio(self, name: str, peer: str) -> str:
        return f"{self.median(name) / self.median(peer):.2f}"

    def peak(self, *names: str) -> str:
        return f"{max(sample.peak for name in names for sample in self.rounds[name]) / 2**20:.0f}"


def _memory(name: str) -> int:
    """One of the kernel's figures for this process, in bytes."""
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def run(size: int, job: Callable[..., Any], *args: Any) -> Any:
    """Rank 0's result of `job(rank, *args)` on `size` new processes."""
    os.environ["LOCAL_WORLD_SIZE"] = str(size)
    return on_ranks(size, job, *args, timeout=3600, group_timeout=1800)[0]


def barrier() -> None:
    dist.barrier()


def gathered(own: Any) -> list[Any]:
    every: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(every, own)
    return every


def once(work: Callable[[], Any]) -> None:
    """Run on rank 0, while the others wait."""
    barrier()
    if dist.get_rank() == 0:
        work()
    barrier()


def remove(path: Path) -> None:
    """Delete, and let the disk finish with that before the next measurement."""
    shutil.rmtree(path, ignore_errors=True)
    os.sync()


def _each_file(path: Path, action: Callable[[int], None]) -> None:
    for file in (path, *path.rglob("*")):
        fd = os.open(file, os.O_RDONLY)
        action(fd)
        os.close(fd)


def evict(path: Path) -> None:
    """Drop the files' pages from the cache."""
    _each_file(path, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def sync_tree(path: Path) -> None:
    """Make a peer as durable as zckpt."""
    _each_file(path, os.fsync)


def in_turn(items: list[Any], round_: int) -> list[Any]:
    """Each round starts with another contender."""
    return items[round_ % len(items) :] + items[: round_ % len(items)]


def table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    head = list(head)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))
