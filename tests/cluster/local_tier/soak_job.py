"""One rank of the job that the soak kills. It judges nothing: it notes in a journal what zckpt told it."""

import faulthandler
import hashlib
import itertools
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch.distributed as dist

import zckpt
from zckpt.torch.ranks import gloo

SHAPE = (400, 96)
FILE_EVENTS = {"open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir"}


@dataclass(frozen=True)
class Plan:
    """One life of the job."""

    life: int
    root: Path
    directory: Path | None
    #: The local folder of each rank.
    folders: list[Path]
    options: dict
    #: Whether the job waits after its restore, which lets the copies be made whole.
    waits_for_repair: bool
    #: After this many saves it goes back by one.
    rolls_back_after: int | None
    #: After this many it closes the manager and ends.
    ends_after: int | None
    victim: int
    #: The victim kills itself before the n-th file operation of these kinds. With None, the soak kills it.
    dies_at: tuple[int, frozenset[str]] | None

    @property
    def journal(self):
        return self.root / "journal"


def values(step, branch):
    """What a step holds. Each restore begins a new branch, so two saves of one step never hold the same."""
    chance = np.random.default_rng([step, branch])
    frozen = np.random.default_rng(0).random(SHAPE, np.float32)
    return {"table": chance.random(SHAPE, np.float32), "frozen": frozen, "bias": chance.random(SHAPE[1])}


def rows_of(rank, size):
    """Uneven, so that slivers travel."""
    cuts = [0, *(SHAPE[0] * at // size + 13 * (-1) ** at for at in range(1, size)), SHAPE[0]]
    return slice(cuts[rank], cuts[rank + 1])


def share_of(whole, rank, size):
    rows = rows_of(rank, size)
    return {"table": whole["table"][rows], "frozen": whole["frozen"][rows], "bias": whole["bias"]}


def digest(arrays):
    return hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays))).hexdigest()


def state_of(arrays, stamp, rank, size):
    offset = (rows_of(rank, size).start, 0)
    shards = {name: zckpt.Shard(arrays[name], shape=SHAPE, offset=offset) for name in ("table", "frozen")}
    return shards | {
        "bias": arrays["bias"],
        "stamp": stamp,
        "own": zckpt.PerRank(stamp and [*stamp, rank], on_reshard="keep"),
    }


class Job(logging.Handler):
    def __init__(self, rank, plan):
        super().__init__()
        self.rank, self.size, self.plan = rank, len(plan.folders), plan
        self.journal = os.open(plan.journal, os.O_WRONLY | os.O_APPEND)
        self.branch_of = {}

    def note(self, event, **fields):
        os.write(self.journal, json.dumps({"event": event, "rank": self.rank, **fields}).encode() + b"\n")

    def emit(self, record):
        """A save that any rank has logged as done is acknowledged."""
        if record.msg.startswith("saved"):
            step = int(record.args[0].rpartition("step_")[2])
            if step in self.branch_of:
                self.note("acknowledged", step=step, branch=self.branch_of.pop(step))

    def die_at(self, count, kinds):
        seen, root = itertools.count(1), str(self.plan.root)

        def hook(event, arguments):
            # Removals name their files relative to a descriptor.
            if event in kinds and (event != "open" or str(arguments[0]).startswith(root)) and next(seen) == count:
                self.note("dying", before=f"{event} {arguments[0]}")
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)

    def restore(self, run):
        arrays = {name: np.zeros_like(one) for name, one in share_of(values(0, 0), self.rank, self.size).items()}
        state = state_of(arrays, None, self.rank, self.size)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            step = run.restore(state, reshard=True)
        found = {"step": step, "stamp": state["stamp"], "own": state["own"].value, "digest": digest(arrays)}
        saved_on = run.report and run.report.saved_world_size
        self.note("restored", **found, saved_on=saved_on, warnings=[str(one.message) for one in heard])
        return step or 0

    def train(self, run):
        plan, branch = self.plan, 2 * self.plan.life
        step = self.restore(run)
        if plan.waits_for_repair:
            run.wait()
            self.note("repaired")
        for saves in itertools.count(1):
            step += 1
            self.branch_of[step] = branch
            self.note("saving", step=step, branch=branch)
            arrays = share_of(values(step, branch), self.rank, self.size)
            run.save(step, state_of(arrays, [step, branch], self.rank, self.size))
            if saves == plan.ends_after:
                return
            if saves == plan.rolls_back_after:
                run.wait()
                self.note("rolling back", step=step - 1, branch=branch)
                run.rollback(step - 1)
                self.note("rolled back", step=step - 1, branch=branch)
                step, branch = self.restore(run), branch + 1


def main(rank, plan, port):
    faulthandler.register(signal.SIGUSR1)
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    gloo._REVIVAL_SECONDS = 0.02  # it is spent only on making sure of a death
    job = Job(rank, plan)
    logging.getLogger("zckpt").addHandler(job)
    logging.getLogger("zckpt").setLevel(logging.DEBUG)
    try:
        store = dist.PrefixStore(str(plan.life), dist.TCPStore("127.0.0.1", port))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=job.size, timeout=timedelta(seconds=300))
        zckpt.CheckpointManager(plan.root / "nothing").restore({})  # connects the ranks
        job.note("ready")
        if rank == plan.victim and plan.dies_at:
            job.die_at(*plan.dies_at)
        with zckpt.CheckpointManager(plan.directory, local=plan.folders[rank], **plan.options) as run:
            job.train(run)
        job.note("closed")
        dist.barrier()
    except Exception:
        job.note("raised", trace=traceback.format_exc())
    os._exit(0)
