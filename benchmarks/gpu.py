"""Saves and loads of the GPT-2 state on one or two GPUs, beside a bare pinned copy and DCP's staging options."""

import argparse
import functools
import gc
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import staging
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import zckpt
from benchmarks import workloads
from benchmarks.harness import Sample, Samples, Settings, barrier, gathered, in_turn, once, run, table
from zckpt.format import digests

BARE_COPY = "one bare pinned copy"
#: Returns once the state may change, with the future of what is left to do, if anything.
Pause = Callable[[], Future[Any] | None]


class DeviceState:
    """A workload's DTensors, moved to this rank's device."""

    def __init__(self, shapes: workloads.Shapes, device: str, ranks: int) -> None:
        self._host = workloads.State(shapes)
        self.device = device
        self.locals = {name: local.to(device, copy=True) for name, local in self._host.locals.items()}
        mesh = init_device_mesh(device, (ranks,))
        self.tensors = {
            name: DTensor.from_local(self.locals[name], mesh, like.placements, shape=like.shape, stride=like.stride())
            for name, like in self._host.tensors.items()
        }

    def clear(self) -> None:
        for local in self.locals.values():
            local.zero_()

    def check(self) -> None:
        for name, local in self.locals.items():
            assert torch.equal(local.cpu(), self._host.locals[name]), f"{name} was loaded wrongly"


def _measure(samples: Samples, name: str, device: str, work: Callable[[], Any]) -> Any:
    """The slowest rank's time, from an idle device to an idle device."""
    synchronize = torch.get_device_module(device).synchronize
    gc.collect()  # else one contender could pay for another's garbage
    synchronize()
    barrier()
    start = time.perf_counter()
    result = work()
    synchronize()
    samples.rounds[name].append(Sample(max(gathered(time.perf_counter() - start)), peak=0))
    return result


def _discard(path: Path) -> None:
    once(lambda: shutil.rmtree(path, ignore_errors=True))


def _bare_copy(state: DeviceState) -> Pause:
    """As many bytes as this rank has, in one piece."""
    source = torch.ones(sum(local.nbytes for local in state.locals.values()), dtype=torch.uint8, device=state.device)
    target = torch.empty(source.shape, dtype=torch.uint8, pin_memory=source.is_cuda)

    def copy() -> None:
        target.copy_(source, non_blocking=True)

    return copy


def _has_reusable_stager() -> bool:
    """In torch 2.11 and 2.12 a DefaultStager drops its pinned memory after a save, and fails if it is used again."""
    if not hasattr(staging, "DefaultStager"):  # before torch 2.9
        return False
    stager = staging.DefaultStager(staging.StagingOptions(False, False, False, False))
    try:
        for _ in range(2):
            stager.stage({"tensor": torch.ones(1)})
    except KeyError:
        return False
    return True


def _dcp_pauses(state: DeviceState, path: Path) -> dict[str, Pause]:
    """DCP does not sync its files here: that comes after the pause, and would only make the benchmark longer."""
    is_cuda = state.device == "cuda"  # without which DCP neither pins nor queues
    writer = functools.partial(dcp.FileSystemWriter, path, sync_files=False)
    # DCP's thread talks to the other ranks while this one does, so it needs a group of its own.
    save = functools.partial(dcp.async_save, state.tensors, process_group=dist.new_group(backend="gloo"))
    cached = writer(cache_staged_state_dict=is_cuda)
    pauses: dict[str, Pause] = {"DCP, cached pinned state": lambda: save(storage_writer=cached)}
    if not _has_reusable_stager():
        once(lambda: print(f"torch {torch.__version__} has no DefaultStager that keeps its pinned memory.\n"))
        return pauses

    def stager(on_thread: bool) -> Any:
        options = staging.StagingOptions(
            use_pinned_memory=is_cuda,
            use_shared_memory=False,
            use_async_staging=on_thread,
            use_non_blocking_copy=is_cuda,
        )
        return staging.DefaultStager(options)

    inline, threaded = stager(on_thread=False), stager(on_thread=True)

    def stage_on_thread() -> Future[Any]:
        response = save(storage_writer=writer(), async_stager=threaded)
        response.staging_completion.result()
        return response.upload_completion

    pauses["DCP, pinned DefaultStager"] = lambda: save(storage_writer=writer(), async_stager=inline)
    pauses["DCP, pinned DefaultStager on a thread"] = stage_on_thread
    return pauses


def _pauses(state: DeviceState, settings: Settings) -> str:
    path, samples = settings.folder / "checkpoint", Samples()
    peers = _dcp_pauses(state, path)
    pauses = {"zckpt.async_save": lambda: zckpt.async_save(path, state.tensors), BARE_COPY: _bare_copy(state), **peers}
    first = Samples()  # which allocates and pins
    for round_, into in enumerate([first] + [samples] * settings.rounds):
        for name in in_turn(list(pauses), round_):
            rest = _measure(into, name, state.device, pauses[name])
            if rest is not None:
                rest.result()
            _discard(path)
    best = min(peers, key=samples.median)
    rows = [
        [
            name,
            samples.spread(name),
            samples.ratio(name, BARE_COPY),
            samples.ratio(name, best),
            f"{first.median(name):.2f}",
        ]
        for name in pauses
    ]
    return table(["", "Pause, s", "x bare copy", "x DCP's best", "First pause, s"], rows)


def _saves_and_loads(state: DeviceState, settings: Settings) -> str:
    ours, theirs, samples = settings.folder / "zckpt", settings.folder / "dcp", Samples()
    _measure(samples, "save: zckpt", state.device, lambda: zckpt.save(ours, state.tensors))
    _measure(samples, "save: DCP", state.device, lambda: dcp.save(state.tensors, checkpoint_id=theirs))
    loads = {
        "load: zckpt, verified": lambda: zckpt.load(ours, state.tensors),
        "load: zckpt, fast": lambda: zckpt.load(ours, state.tensors, verify="fast"),
        "load: DCP": lambda: dcp.load(state.tensors, checkpoint_id=theirs),
    }
    for round_ in range(settings.rounds):
        for name in in_turn(list(loads), round_):
            state.clear()
            _measure(samples, name, state.device, loads[name])
            state.check()
    rows = [
        [name, len(rounds), samples.spread(name), samples.ratio(name, f"{name.partition(':')[0]}: DCP")]
        for name, rounds in samples.rounds.items()
    ]
    return table(["Durable save, warm load", "Rounds", "Seconds", "x DCP"], rows)


def _on_rank(rank: int, settings: Settings, shapes: workloads.Shapes, device: str, ranks: int) -> None:
    """Each table is printed as soon as it is known, so that a slow disk loses only the later one."""
    if device == "cuda":
        torch.cuda.set_device(rank)
    state = DeviceState(shapes, device, ranks)
    for benchmark in (_pauses, _saves_and_loads):
        result = benchmark(state, settings)
        if rank == 0:
            print(f"{result}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the benchmark's code")
    parser.add_argument("--small", action="store_true", help="8 MB instead of 1.49 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"), help="on the disk to measure")
    arguments = parser.parse_args()
    ranks = min(2, torch.cuda.device_count()) if arguments.device == "cuda" else 2
    if not ranks:
        parser.error(f"torch {torch.__version__} finds no CUDA device")
    shapes = workloads.uniform(8, (512, 512)) if arguments.small else workloads.gpt2()
    print(
        f"{workloads.nbytes(shapes) / 1e9:.2f} GB in {len(shapes)} tensors, on {ranks} x {arguments.device}.\n",
        flush=True,
    )
    if digests.sha256_blocks is digests.sha256_singly:
        print("SHA-256 is hashlib's. For the compiled one, run `python setup.py build_ext --inplace` first.\n")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        run(ranks, _on_rank, Settings(Path(folder).resolve(), arguments.rounds), shapes, arguments.device, ranks)


if __name__ == "__main__":
    main()
