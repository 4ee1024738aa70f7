"""Bring the doctor's ranks together at the job's store, and let them leave together.

`init_process_group` alone would not say which ranks are missing. And with gloo it would connect every rank to every
other, which a job on NCCL never does. So the default group here is only a list of ranks, and all connections that
the doctor tests are zckpt's own.

| Key | Holds |
|---|---|
| `size` | The world size, by the first rank that came |
| `came/RANK`, `came`, `left` | Counters of processes |
| `judges` | How many ranks have stopped waiting. The first of them writes `missing` |
| `missing` | The ranks that did not come, as JSON |
| `reported` | Set once the rank that prints has its report |
"""

import contextlib
import json
import os
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from zckpt.errors import CheckpointError

_BACKEND = "zckpt_doctor"
# One process serves the store, so the more ranks there are, the less often each asks.
_POLLS_PER_SECOND = 5000
_LEAST_PAUSE, _MOST_PAUSE = 0.05, 1.0


class _UnconnectedGroup(dist.ProcessGroup):
    """Torch takes a subclass as the group itself, and looks for no transport in it."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        # On torch 2.8 a subclass cannot use the form with a store, which is the only one in the stubs.
        super().__init__(rank, size)  # type: ignore[call-arg]


class Rendezvous:
    """One rank's connection to the store. It is served by torchrun, or else by rank 0."""

    def __init__(self, address: str, port: int, rank: int, size: int, seconds: float) -> None:
        """Raises RuntimeError if the store cannot be reached or started, which may take longer than `seconds`."""
        self._rank, self._size = rank, size
        self._timeout = timedelta(seconds=seconds)
        is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = dist.TCPStore(address, port, None, is_server, self._timeout, wait_for_workers=False, multi_tenant=True)
        # torchrun may keep its store when it restarts the ranks.
        life = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"zckpt-doctor/{life}", store)

    def call_roll(self, seconds: float) -> list[int]:
        """Wait for all ranks, and return those that did not come in time. Every rank gets the same list."""
        store = self._store
        agreed_size = int(store.compare_set("size", "", str(self._size)))
        if agreed_size != self._size:
            raise CheckpointError(f"This rank's world size is {self._size}, but another's is {agreed_size}.")
        if store.add(f"came/{self._rank}", 1) > 1:
            raise CheckpointError(f"Another process has come as rank {self._rank} too.")
        if store.add("came", 1) == self._size:
            store.compare_set("missing", "", "[]")
        if not self._comes_true(lambda: store.check(["missing"]), seconds) and store.add("judges", 1) == 1:
            absent = [rank for rank in range(self._size) if not store.check([f"came/{rank}"])]
            store.compare_set("missing", "", json.dumps(absent))
        missing: list[int] = json.loads(store.get("missing"))
        return missing

    def start_job(self) -> None:
        """Make these ranks the default group of torch.distributed."""
        dist.Backend.register_backend(_BACKEND, _UnconnectedGroup, devices="cpu")
        store = dist.PrefixStore("job", self._store)
        dist.init_process_group(_BACKEND, store=store, rank=self._rank, world_size=self._size, timeout=self._timeout)

    def leave(self, seconds: float, *, is_reporter: bool) -> bool:
        """Wait until all that came are through, since a launcher ends every rank when the first one fails.

        Returns whether the rank that prints is known to have its report.
        """
        store = self._store
        is_reported = is_reporter
        with contextlib.suppress(RuntimeError):  # the store goes with rank 0
            if is_reporter:
                store.set("reported", "")
            is_reported = self._comes_true(lambda: store.check(["reported"]), seconds)
            store.add("left", 1)
            if is_reported:
                self._comes_true(lambda: store.add("left", 0) >= store.add("came", 0), seconds)
        return is_reported

    def _comes_true(self, is_true: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not is_true():
            if time.monotonic() > deadline:
                return False
            time.sleep(min(_MOST_PAUSE, _LEAST_PAUSE + self._size / _POLLS_PER_SECOND))
        return True
