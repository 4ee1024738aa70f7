"""Kill random ranks of a training job again and again, and check that no checkpoint is lost or mixed and nothing hangs.

    python benchmarks/soak.py --kills 500

The job saves every step in the background, rotates, and now and then overwrites one fixed path. Its arithmetic is
the same on any number of ranks, so after each kill every checkpoint is compared with an undisturbed run, bit for bit.
"""

import argparse
import collections
import faulthandler
import hashlib
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import zckpt
from zckpt.storage.local import syscalls
from zckpt.torch.ranks import gloo

SHAPE = (1000, 96)
KEEP = 3
# The trainer's own group may miss a death in mid-transfer. It then raises at the timeout; any later is a hang.
TIMEOUT_SECONDS = 45
HANG_SECONDS = 120
LOST_A_PEER = 3


class SoakError(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise SoakError(problem)


class Trainer:
    """A table split unevenly, so that slivers travel, and a replicated layer with an optimizer."""

    def __init__(self, rank, size):
        cuts = [0, *(SHAPE[0] * at // size + 37 * (-1) ** at for at in range(1, size)), SHAPE[0]]
        self.rows = slice(cuts[rank], cuts[rank + 1])
        self.table = torch.zeros(SHAPE)[self.rows].clone()
        self.layer = torch.nn.ParameterDict({"weight": torch.zeros(SHAPE[1])})
        self.optim = torch.optim.SGD(self.layer.parameters(), lr=0.25, momentum=0.5)
        shard = zckpt.Shard(self.table, shape=SHAPE, offset=(self.rows.start, 0))
        self.state = {"table": shard, "layer": self.layer, "optim": self.optim, "step": 0}

    def train(self):
        self.state["step"] += 1
        batch = torch.rand(SHAPE, generator=torch.Generator().manual_seed(self.state["step"]))[self.rows]
        self.table += (batch - self.table) / 4
        target = self.table.amax(0)  # a maximum, unlike a sum, does not depend on how the rows are split
        if dist.is_initialized():
            dist.all_reduce(target, dist.ReduceOp.MAX)
        self.optim.zero_grad()
        (self.layer["weight"] - target).square().sum().backward()
        self.optim.step()
        return self.state["step"]


def digest(table, weight, momentum):
    return hashlib.sha256(b"".join(np.asarray(one).tobytes() for one in (table, weight, momentum))).digest()


class Reference:
    """The undisturbed run."""

    def __init__(self):
        self._trainer, self._digests = Trainer(0, 1), {}

    def check(self, path):
        """The step of the checkpoint at `path`, which must be whole and right."""
        require(not (problems := zckpt.verify(path).problems), f"{path} is damaged: {problems}")
        found, trainer = zckpt.open(path), self._trainer
        while found.step not in self._digests:
            step, weight = trainer.train(), trainer.layer["weight"]
            self._digests[step] = digest(trainer.table, weight.detach(), trainer.optim.state[weight]["momentum_buffer"])
        arrays = (found[name][...] for name in ("table", "layer/weight", "optim/state/weight/momentum_buffer"))
        require(digest(*arrays) == self._digests[found.step], f"{path} does not hold the values of its step")
        return found.step


class Progress:
    """Shared with the ranks, without locks, which a killed rank would keep."""

    def __init__(self, context):
        self.ready, self.step, self.in_run, self.in_latest = (context.RawValue("q", 0) for _ in range(4))


class Acknowledgements(logging.Handler):
    """A save that any rank has logged as done must survive."""

    def __init__(self, progress):
        super().__init__()
        self._progress = progress

    def emit(self, record):
        if record.msg.startswith("saved") and (name := Path(record.args[0]).name).startswith("step_"):
            self._progress.in_run.value = int(name.removeprefix("step_"))


def work(rank, size, port, folder, life, keep, can_exchange, progress):
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    gloo._REVIVAL_SECONDS = 0.02  # it is spent only on making sure of a death
    if not can_exchange:
        syscalls.exchange = lambda *_: False
    logging.getLogger("zckpt").addHandler(Acknowledgements(progress))
    logging.getLogger("zckpt").setLevel(logging.DEBUG)
    try:
        store = dist.PrefixStore(str(life), dist.TCPStore("127.0.0.1", port))
        timeout = timedelta(seconds=TIMEOUT_SECONDS)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        zckpt.CheckpointManager(folder / "nothing").restore({})  # connects; until then only a timeout can tell
        trainer = Trainer(rank, size)
        dist.barrier()
        progress.ready.value = life
        with zckpt.CheckpointManager(folder / "run", keep, packed=life % 4 == 0) as run:
            run.restore(trainer.state, reshard=True)
            while True:
                run.save(step := trainer.train(), trainer.state)
                progress.step.value = step
                if step % 3 == 0:
                    zckpt.save(folder / "latest", trainer.state, step=step, overwrite=True)
                    progress.in_latest.value = step
    except Exception as error:
        is_expected = "Gave up on rank" in str(error) or (isinstance(error, RuntimeError) and "gloo" in str(error))
        if not is_expected:
            traceback.print_exc()
        os._exit(LOST_A_PEER if is_expected else 1)


def wait_until(condition, ranks, what):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        require(all(rank.is_alive() for rank in ranks), f"a rank ended by itself, {what}")
        require(time.monotonic() < deadline, f"the job hung, {what}")
        time.sleep(0.002)


def live_and_die(ranks, life, progress, chance, pace):
    """Let the job get somewhere between its restore and its fourth save, and kill a rank.

    Returns that rank, and the seconds until all had ended.
    """
    try:
        for rank in ranks:
            rank.start()
        wait_until(lambda: progress.ready.value == life, ranks, "while starting")
        for _ in range(chance.randrange(4)):
            started, step = time.monotonic(), progress.step.value
            wait_until(lambda step=step: progress.step.value != step, ranks, "while training")
            pace.append(time.monotonic() - started)
        time.sleep(chance.random() * 1.5 * float(np.median(pace)))
        require(all(rank.is_alive() for rank in ranks), "a rank ended before the kill")
        victim = chance.randrange(len(ranks))
        ranks[victim].kill()
        killed = time.monotonic()
        for number, rank in enumerate(ranks):
            rank.join(HANG_SECONDS)
            require(rank.exitcode is not None, f"rank {number} hung after rank {victim} was killed")
            require(number == victim or rank.exitcode == LOST_A_PEER, f"rank {number} ended with {rank.exitcode}")
        return victim, time.monotonic() - killed
    except SoakError:
        for rank in filter(lambda one: one.is_alive(), ranks):
            os.kill(rank.pid, signal.SIGUSR1)  # prints where it is
            rank.join(1)
        raise
    finally:
        for rank in ranks:
            if rank.pid:
                rank.kill()
                rank.join()


def inspect(folder, progress, reference):
    """Check all that a life left. Returns the newest step, and the names of what is unfinished."""
    steps = zckpt.CheckpointManager(folder / "run").steps()
    names = os.listdir(folder / "run") if (folder / "run").exists() else []
    require(len(steps) == sum(not name.startswith(".") for name in names), f"something is half there: {names}")
    require([reference.check(folder / "run" / f"step_{step:08d}") for step in steps] == steps, "a step is misnamed")
    require(len(steps) <= KEEP, f"more than {KEEP} checkpoints: {steps}")
    newest = max(steps, default=0)
    require(newest >= progress.in_run.value, f"step {progress.in_run.value} was lost; there are {steps}")
    progress.in_run.value = newest  # what was seen once must stay, too
    if progress.in_latest.value:
        require(reference.check(folder / "latest") >= progress.in_latest.value, "an overwrite was lost")
    leftovers = [name for name in (*names, *os.listdir(folder)) if name.startswith(".")]
    require(len(leftovers) <= 8, f"leftovers are piling up: {leftovers}")
    return newest, leftovers


def serve_store():
    """Outside the ranks, as under torchrun. A FileStore would not do: a kill can tear it, and its readers then hang."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())


def soak(folder, kills, seed, seconds):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "zckpt", "zckpt.torch.runtime"])
    torch.set_num_threads(1)
    store = serve_store()
    chance, progress, reference = random.Random(seed), Progress(context), Reference()
    pace, tally, leftovers = collections.deque([0.05], maxlen=15), collections.Counter(), []
    started, size, newest = time.monotonic(), 2, 0
    for life in range(1, kills + 1):
        require(time.monotonic() - started < seconds, f"out of time after {life - 1} kills")
        before, size = size, chance.choice([1, 2, 3, 4]) if chance.random() < 0.3 else size
        keep = chance.randint(1, KEEP)
        arguments = size, store.port, folder, life, keep, chance.random() < 0.5, progress
        ranks = [context.Process(target=work, args=(rank, *arguments)) for rank in range(size)]
        victim, delay = live_and_die(ranks, life, progress, chance, pace)
        tally["of rank 0"] += victim == 0
        tally["noticed only at the timeout"] += delay > TIMEOUT_SECONDS / 2
        earlier, (newest, leftovers) = leftovers, inspect(folder, progress, reference)
        tally["left a save or a deletion half done"] += bool(set(leftovers) - set(earlier))
        tally["followed a change of the rank count"] += size != before
        if life % 50 == 0:
            print(f"{life} kills, step {newest}", flush=True)
    details = ", ".join(f"{count} {what}" for what, count in tally.items())
    print(f"{kills} kills over {newest} steps ({details}): no loss, mix or hang")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="chooses victims, rank counts and delays")
    parser.add_argument("--seconds", type=float, default=3600, help="fail if the kills take longer")
    parser.add_argument("--directory", help="work in a new folder under this one, to test its file system")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="zckpt-soak-", dir=options.directory) as folder:
        try:
            soak(Path(folder), options.kills, options.seed, options.seconds)
        except (SoakError, zckpt.CheckpointError) as error:
            sys.exit(f"The soak failed: {error}")


if __name__ == "__main__":
    main()
