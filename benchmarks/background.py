"""The pause of a background save, and what the save costs the training that goes on beside it."""

import ctypes
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import zckpt
from benchmarks import workloads
from benchmarks.harness import Samples, Settings, gathered, in_turn, once, remove, run, table
from benchmarks.workloads import State

BASELINE = "DCP.async_save"


def _contenders(state: State, path: Path) -> dict[str, Callable[[], Future[Any]]]:
    group = dist.new_group(backend="gloo")
    # Pinned memory, non-blocking copies and cache_staged_state_dict need a GPU.
    # With async staging the state may not change on return.
    stager = DefaultStager(
        StagingOptions(
            use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
    )
    return {
        "zckpt.async_save": lambda: zckpt.async_save(path, state.tensors),
        BASELINE: lambda: dcp.async_save(state.tensors, checkpoint_id=path, process_group=group),
        "DCP, reused DefaultStager": lambda: dcp.async_save(
            state.tensors, checkpoint_id=path, async_stager=stager, process_group=group
        ),
    }


def _train(until: Callable[[], bool]) -> tuple[int, float]:
    """Steps of a small network on this rank's one thread: how many, in how many seconds."""
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    batch, steps, start = torch.randn(128, 256), 0, time.perf_counter()
    while not until():
        model(batch).square().mean().backward()
        steps += 1
    return steps, time.perf_counter() - start


def _pause(rank: int, settings: Settings) -> str:
    state, samples, first, path = State(workloads.gpt2()), Samples(), Samples(), settings.folder / "checkpoint"
    contenders = _contenders(state, path)
    speeds, losses = defaultdict(list), defaultdict(list)
    for name, save in contenders.items():
        ctypes.CDLL(None).malloc_trim(0)  # or memory that the one before has freed would hide this one's
        first.measure(name, lambda save=save: save().result())
        once(lambda: remove(path))
    for round_ in range(settings.rounds):
        end = time.perf_counter() + 1
        steps, seconds = _train(lambda end=end: time.perf_counter() > end)
        for name in in_turn(list(contenders), round_):
            beside, lasted = _train(samples.measure(name, contenders[name]).done)
            speeds[name].append(min(gathered(beside / lasted / (steps / seconds))))
            losses[name].append(max(gathered(lasted - beside * seconds / steps)) + samples.rounds[name][-1].seconds)
            once(lambda: remove(path))
    own = workloads.nbytes(state.shapes) / dist.get_world_size()
    rows = [
        [
            name,
            samples.spread(name),
            samples.ratio(name, BASELINE),
            f"{first.rounds[name][0].peak / own:.2f}",
            f"{statistics.median(speeds[name]):.0%}",
            f"{statistics.median(losses[name]):.2f}",
        ]
        for name in contenders
    ]
    return table(
        ["", "Pause, s", "x DCP", "Extra copies of the state", "Training speed meanwhile", "Training lost, s"], rows
    )


def pause(settings: Settings) -> str:
    """Background saves of the GPT-2 state on 2 ranks, after a first that allocates."""
    return run(2, _pause, settings)
