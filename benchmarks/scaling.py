"""How time follows threads, tensors, bytes and links."""

import os
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

import zckpt
from benchmarks import workloads
from benchmarks.harness import Samples, Settings, in_turn, once, remove, run, table
from benchmarks.workloads import State
from zckpt.storage.local import sink as local_sink

LINK_BYTES_PER_SECOND = 16e6


def _threads(rank: int, settings: Settings) -> str:
    state, samples, path = State(workloads.gpt2()), Samples(), settings.folder / "checkpoint"
    zckpt.save(path, state.tensors)
    for round_ in range(settings.rounds):
        for threads in in_turn(["1", "2"], round_):
            os.environ["ZCKPT_THREADS"] = threads
            samples.measure(threads, lambda: zckpt.load(path, state.tensors))
    return table(["Threads", "Seconds", "Speed-up"], [[n, samples.spread(n), samples.ratio("1", n)] for n in "12"])


def threads(settings: Settings) -> str:
    """A verified, warm load of the GPT-2 state on one rank."""
    return run(1, _threads, settings)


def _growth(rank: int, settings: Settings) -> str:
    samples, path = Samples(), settings.folder / "checkpoint"
    pairs = {
        "1,000 to 10,000 tensors of 4 KiB": [workloads.uniform(count, (32, 32)) for count in (1000, 10_000)],
        "0.2 to 2 GB in 50 tensors": [workloads.uniform(50, (rows, 1000)) for rows in (1000, 10_000)],
    }
    for name, pair in pairs.items():
        states = [State(shapes).tensors for shapes in pair]
        for _ in range(settings.rounds):
            for size, state in enumerate(states):
                samples.measure(f"{name}/save/{size}", lambda state=state: zckpt.save(path, state))
                samples.measure(f"{name}/load/{size}", lambda state=state: zckpt.load(path, state))
                once(lambda: remove(path))
    rows = [[name, *(samples.ratio(f"{name}/{op}/1", f"{name}/{op}/0") for op in ("save", "load"))] for name in pairs]
    return table(["From", "Save, x the time", "Load, x the time"], rows)


def growth(settings: Settings) -> str:
    """Ten times the tensors, and ten times the bytes, on 2 ranks."""
    return run(2, _growth, settings)


def _throttle() -> None:
    """Make this process's writes share one link of a fixed rate."""
    write, lock, free_at = local_sink.write_fully, threading.Lock(), [0.0]

    def throttled(fd: int, data: Any) -> int:
        with lock:
            free_at[0] = done_at = max(free_at[0], time.perf_counter()) + len(data) / LINK_BYTES_PER_SECOND
        time.sleep(max(0.0, done_at - time.perf_counter()))
        return write(fd, data)

    local_sink.write_fully = throttled


def _bandwidth(rank: int, settings: Settings) -> list[object]:
    size, samples, path = dist.get_world_size(), Samples(), settings.folder / "checkpoint"
    state = State(workloads.uniform(8, (4096, 2048)))
    _throttle()

    def gather_and_write() -> None:
        pieces = []
        for local in state.locals.values():
            parts = None if rank else [torch.empty_like(local) for _ in range(size)]
            dist.gather(local, parts)
            pieces += parts or []
        if rank == 0:
            with path.open("wb") as file:
                for piece in pieces:
                    local_sink.write_fully(file.fileno(), piece.numpy().data.cast("B"))
                os.fsync(file.fileno())

    zckpt.save(path, {})  # connects the ranks
    once(lambda: remove(path))
    samples.measure("zckpt", lambda: zckpt.save(path, state.tensors))
    once(lambda: remove(path))
    samples.measure("gather", gather_and_write)
    once(path.unlink)
    ours, theirs = samples.median("zckpt"), samples.median("gather")
    return [size, f"{ours:.2f}", f"{theirs:.2f}", f"{size * ours / theirs:.2f} / N"]


def bandwidth(settings: Settings) -> str:
    """268 MB, with each rank's writes throttled to 16 MB/s as if it had its own link. One round."""
    rows = [run(size, _bandwidth, settings) for size in (2, 4, 8, 16)]
    return table(["Ranks, N", "zckpt, s", "Gather to rank 0, s", "Ratio"], rows)
