"""Kill the ranks of a job with a local tier and ruin its nodes, and check that no acknowledged step is lost or mixed.

    python -m tests.cluster.local_tier.soak --rounds 300

A round ruins a node, starts the job on other nodes and ranks than before, and kills a rank during the restore, a save,
a copy, a rotation or a rollback. Only one failure is promised to be survived, so the next comes only once a save was
acknowledged, or the job has waited after its restore. The seed fixes each choice, but not how the ranks interleave.
"""

import argparse
import collections
import json
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.soak import HANG_SECONDS, SoakError, require, serve_store
from tests.cluster.local_tier import soak_job
from tests.cluster.local_tier.soak_checks import History, require_two_copies, steps_in
from zckpt.engine.tier.folder import ledger_in
from zckpt.storage import locate

NODES = 6
KEPT_ON_PURPOSE = (".zckpt-probe", ".zckpt-reserve", "other-run", "passed-over")
#: How long ranks may outlive a dead one, before they are killed as by a launcher.
GRACE_SECONDS = 1.0
FAILURES = {"none": 2, "a node left": 4, "a node was wiped": 4, "a node was damaged": 4, "all nodes were wiped": 1}
#: The kinds of file operation that a rank may die before, and about how many a restore and three saves make.
MOMENTS = [(soak_job.FILE_EVENTS, 250), ({"os.rename"}, 12), ({"os.remove", "os.rmdir"}, 50)]


def damage(folder, chance):
    """Spoil a few of a node's files or all of them, the ledger and manifests included."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    share = chance.choice([0.1, 0.5, 1])
    for path in files:
        if chance.random() >= share:
            continue
        contents = bytearray(path.read_bytes())
        how = chance.choice(["flip", "flip", "flip", "cut", "remove"])
        if how == "remove" or not contents:
            path.unlink()
            continue
        at = chance.randrange(len(contents))
        if how == "flip":
            contents[at] ^= 1 << chance.randrange(8)
        else:
            del contents[at:]
        path.chmod(0o644)
        path.write_bytes(contents)


class Soak:
    def __init__(self, root, seed):
        self.root, self.seed = root, seed
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["torch", "zckpt.torch.runtime", "benchmarks.soak", soak_job.__name__])
        self.store = serve_store()
        self.all_nodes = [root / f"node{number}" for number in range(NODES)]
        self.nodes = self.all_nodes[:3]
        self.directory, self.history = None, History()
        #: Seconds from one save to the next.
        self.pace = collections.deque([0.1], maxlen=15)
        self.tally = collections.Counter()

    def begin_run(self, number):
        """Of three runs, the first has no directory, and the third finds the second's leftovers on its nodes."""
        self.directory = self.root / f"shared{number}" if number % 3 else None
        self.history = History()
        for node in self.all_nodes:
            # Steps without a ledger might be the new run's own, so its first restore would rightly refuse them.
            if number % 3 != 2 or ledger_in(locate(node)) is None:
                shutil.rmtree(node, ignore_errors=True)

    def play_round(self, life):
        chance = random.Random(f"{self.seed}/{life}")
        failure = "none" if self.history.is_exposed else self.fail(chance)
        plan = self.plan(life, chance)
        events = []
        try:
            events = self.live_and_die(plan, chance)
            self.check(plan, events)
        except SoakError as error:
            journal = plan.journal.read_text().replace("\\n", "\n")
            raise SoakError(f"{error}\nFailure: {failure}\n{plan}\n{journal}\nIn round {life}: {error}") from None
        kinds = {event["event"] for event in events}
        self.tally[failure] += 1
        self.tally["kills"] += not plan.ends_after
        self.tally["kills in a restore"] += "restored" not in kinds
        self.tally["rollbacks"] += "rolling back" in kinds
        self.tally["restores on another rank count"] += any(
            event.get("saved_on") not in (None, len(plan.folders)) for event in events
        )

    def fail(self, chance):
        (failure,) = chance.choices(list(FAILURES), FAILURES.values())
        node = chance.choice(self.nodes)
        if failure == "a node left":
            spare = chance.choice([one for one in self.all_nodes if one not in self.nodes])
            self.nodes.remove(node)
            if len(self.nodes) < 2 or chance.random() < 0.3:
                self.join(spare)
        elif failure == "a node was wiped":
            shutil.rmtree(node, ignore_errors=True)
        elif failure == "a node was damaged":
            damage(node, random.Random(chance.random()))
        elif failure == "all nodes were wiped" and self.directory and steps_in(self.directory):
            for node in self.nodes:
                shutil.rmtree(node, ignore_errors=True)
            self.history.floor = steps_in(self.directory)[-1][0]
        else:
            if len(self.nodes) < 4:
                self.join(chance.choice([one for one in self.all_nodes if one not in self.nodes]))
            return "none"
        self.history.is_exposed = True
        return failure

    def join(self, node):
        self.nodes.append(node)
        self.tally["stale nodes came back"] += any(node.glob("step_*"))

    def plan(self, life, chance):
        folders = self.nodes + chance.choices(self.nodes, k=chance.choice([0, 0, 1, 2]))
        chance.shuffle(folders)
        options = {
            "keep": chance.randint(1, 3),
            "background": chance.random() < 0.7,
            "packed": chance.random() < 0.3,
            "incremental": chance.random() < 0.3,
        }
        if self.directory:
            options["durable_every"] = chance.randint(1, 3)
        kinds, most = chance.choice(MOMENTS)
        ends_after = chance.randint(1, 3) if chance.random() < 0.05 else None
        dies_at = chance.randint(1, most), frozenset(kinds)
        return soak_job.Plan(
            life=life,
            root=self.root,
            directory=self.directory,
            folders=folders,
            options=options,
            waits_for_repair=chance.random() < 0.5,
            rolls_back_after=2 if options["keep"] > 1 and chance.random() < 0.4 else None,
            ends_after=ends_after,
            victim=chance.randrange(len(folders)),
            dies_at=dies_at if not ends_after and chance.random() < 0.6 else None,
        )

    def live_and_die(self, plan, chance):
        """Returns the journal."""
        plan.journal.write_text("")
        size = len(plan.folders)
        ranks = [self.context.Process(target=soak_job.main, args=(rank, plan, self.store.port)) for rank in range(size)]
        victim = ranks[plan.victim]

        def count(kind):
            return plan.journal.read_text().count(f'"event": "{kind}"')

        def wait_for(kind, times):
            """Or for the end of a rank."""
            deadline = time.monotonic() + HANG_SECONDS
            while count(kind) < times and all(rank.is_alive() for rank in ranks):
                if time.monotonic() > deadline:
                    for rank in ranks:
                        os.kill(rank.pid, signal.SIGUSR1)  # prints where it is
                        rank.join(0.5)
                    raise SoakError("the job hung")
                time.sleep(0.003)

        try:
            for rank in ranks:
                rank.start()
            wait_for("ready", size)
            if plan.ends_after:
                wait_for("closed", size)
                require(count("closed") == size, "the job did not come to its end")
            else:
                # A rank that leads no node may never make the file operation that it is to die at.
                saves = 5 if plan.dies_at else chance.randrange(4)
                for number in range(1, saves + 1):
                    started = time.monotonic()
                    wait_for("saving", number * size)
                    if victim.is_alive():
                        self.pace.append(time.monotonic() - started)
                victim.join(chance.random() * 1.5 * statistics.median(self.pace))
                require(count("dying") or not count("raised"), "a rank raised before the kill")
                require(count("dying") or all(rank.is_alive() for rank in ranks), "a rank ended before the kill")
                victim.kill()
                deadline = time.monotonic() + chance.choice([0, GRACE_SECONDS, GRACE_SECONDS])
                for rank in ranks:
                    rank.join(max(0, deadline - time.monotonic()))
        finally:
            for rank in ranks:
                if rank.pid:
                    rank.kill()
            for rank in ranks:
                if rank.pid:
                    rank.join()
        return [json.loads(line) for line in plan.journal.read_text().splitlines()]

    def check(self, plan, events):
        history = self.history
        history.follow(events, len(plan.folders))
        for event in events:
            if event["event"] == "raised" and not plan.ends_after:
                require("Gave up on rank" in event["trace"], "a rank raised for another reason than the kill")
        if not history.is_exposed:
            require_two_copies(self.nodes, history)
        if self.directory:
            stamps = steps_in(self.directory)
            if plan.ends_after:
                require(stamps and stamps[-1][0] == history.floor, f"the last step is not in the directory: {stamps}")
        for node in self.nodes:
            names = [path.name for path in node.glob("*") if not path.name.startswith(KEPT_ON_PURPOSE)]
            require(len(names) <= 12, f"leftovers are piling up in {node}: {names}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--rounds-per-run", type=int, default=25, help="after these, a new run begins")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="work in a new folder under this one, to test its file system")
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="zckpt-soak-", dir=options.directory))
    soak = Soak(root, options.seed)
    try:
        for life in range(options.rounds):
            if life % options.rounds_per_run == 0:
                soak.begin_run(life // options.rounds_per_run)
                print(f"round {life}", flush=True)
            soak.play_round(life)
    except SoakError as error:
        sys.exit(f"The soak failed with seed {options.seed}, and left its files in {root}: {error}")
    shutil.rmtree(root)
    del soak.tally["none"]
    details = ", ".join(f"{what}: {count}" for what, count in sorted(soak.tally.items()))
    print(f"{options.rounds} rounds ({details}): no loss or mix")


if __name__ == "__main__":
    main()
