"""Run a function on real processes that share a gloo group.

The processes are forked from a server that has imported torch once, so a fresh group costs a fraction of a second.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import cloudpickle

PRELOAD = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "pytest",
    "zckpt",
    "zckpt.torch.runtime",
]
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOAD)


@dataclass
class Died:
    """The outcome of a rank that ended without returning."""

    exitcode: int | None


@dataclass
class Raised:
    """The outcome of a rank whose function raised."""

    kind: type
    message: str
    trace: str


def join_fake_group(store, rank, size, timeout=100):
    """A group that has a store and no connections. Its collectives do nothing."""
    import torch.distributed as dist
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("fake", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))


def _main(rank, size, folder, job, environment, backend, group_timeout):
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    if backend == "fake":
        join_fake_group(dist.FileStore(f"{folder}/store", size), rank, size, group_timeout)
    elif backend:
        store = dist.FileStore(f"{folder}/store", size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=group_timeout)
        )
    try:
        function, args = pickle.loads(job)
        outcome = function(rank, *args)
    except BaseException as error:
        outcome = Raised(type(error), str(error), traceback.format_exc())
    Path(f"{folder}/{rank}.part").write_bytes(cloudpickle.dumps(outcome))
    os.rename(f"{folder}/{rank}.part", f"{folder}/{rank}")
    sys.stdout.flush()
    if not isinstance(outcome, Raised):
        # A rank that left now would look dead to those that are still at work.
        multiprocessing.parent_process().join()
    os._exit(0)


def outcomes(size, function, *args, timeout=200, group_timeout=100, backend="gloo"):
    """Each rank's result of `function(rank, *args)`, or Raised or Died. Closures are fine."""
    job = cloudpickle.dumps((function, args))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(size)]
        ranks = [
            CONTEXT.Process(target=_main, args=(rank, size, folder, job, dict(os.environ), backend, group_timeout))
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            started = time.monotonic()
            while busy := [rank for rank in range(size) if ranks[rank].is_alive() and not files[rank].exists()]:
                waited = time.monotonic() - started
                assert waited < timeout, f"ranks {busy} did not finish within {timeout} s"
                time.sleep(min(0.2, 0.005 + waited / 50))
            return [
                pickle.loads(file.read_bytes()) if file.exists() else Died(process.exitcode)
                for file, process in zip(files, ranks, strict=True)
            ]
        finally:
            for process in ranks:
                if process.pid:
                    process.kill()
                    process.join()


def on_ranks(size, function, *args, **options):
    """Each rank's result of `function(rank, *args)`. Fails the test if any rank raises or dies."""
    found = outcomes(size, function, *args, **options)
    failures = [
        f"rank {rank}: {outcome.trace if isinstance(outcome, Raised) else outcome}"
        for rank, outcome in enumerate(found)
        if isinstance(outcome, Raised | Died)
    ]
    assert not failures, "\n".join(failures)
    return found


def alone(function, *args, **options):
    """The outcome of `function(*args)` in a process of its own, without a group."""
    return outcomes(1, lambda rank: function(*args), backend=None, **options)[0]
