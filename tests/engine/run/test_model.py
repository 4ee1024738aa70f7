"""Random histories of a run, against a model that knows only what was saved, damaged and linked.

ZCKPT_MODEL_SEEDS sets the number of histories.
"""

import contextlib
import math
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest

import zckpt
from tests.engine.run.runs import Full
from tests.support.disk import state_at, version_of
from zckpt.cli.runs import prune_run
from zckpt.engine.run.steps.retention import Retention

SEEDS = int(os.environ.get("ZCKPT_MODEL_SEEDS", "4"))
ACTIONS = {
    "save": 6,
    "save_beside_a_reader": 2,
    "fail_to_save": 3,
    "fail_to_mirror": 1,
    "damage": 5,
    "link": 3,
    "restore": 2,
    "roll_back": 1,
    "prune": 2,
    "restart": 2,
    "lose_the_local_disk": 0.3,
}


@dataclass
class Files:
    """The files of one checkpoint. Steps that are links to one another share them."""

    version: int
    loss: float | None
    is_intact: bool = True


class Directory:
    """What the model expects in a directory. It learns from the disk only which steps have gone."""

    def __init__(self, path):
        self.path = path
        self.steps = {}
        self.links = {}

    def at(self, step):
        return self.path / f"step_{step:08d}"

    def intact(self):
        return {step: files for step, files in self.steps.items() if files.is_intact}

    def best(self, sign):
        scored = [files for files in self.intact().values() if files.loss is not None and not math.isnan(files.loss)]
        return min(scored, key=lambda files: sign * files.loss, default=None)

    def check(self, sign, keep_every):
        """Nothing that matters has gone, and the rest is forgotten. `sign` is None without keep_best."""
        intact, best = self.intact(), sign and self.best(sign)
        present = {int(path.name[5:]) for path in self.path.glob("step_????????") if path.is_dir()}
        assert present <= self.steps.keys()
        self.steps = {step: files for step, files in self.steps.items() if step in present}
        self.links = {step: target for step, target in self.links.items() if step in present}
        assert not intact or max(intact) in present, "the newest intact step is lost"
        assert not best or best in self.steps.values(), "the best intact step is lost"
        assert {step for step in intact if keep_every and step % keep_every == 0} <= present
        for step, files in self.intact().items():
            if step == max(intact) or files == best or step in self.links:
                zckpt.load(self.at(step), state := state_at(-1))
                assert version_of(state) == files.version
        for path in self.path.glob("*.corrupt-*"):
            with contextlib.suppress(zckpt.CheckpointNotFoundError):  # a link whose target has gone
                assert not zckpt.verify(path).ok, "an intact step was set aside"
            path.unlink() if path.is_symlink() else shutil.rmtree(path)

    def check_budget(self, keep, keep_every, has_best):
        present = [step for step in self.intact() if self.at(step).is_dir()]
        counted = [step for step in present if not (keep_every and step % keep_every == 0)]
        assert len(set(counted) - set(self.links.values())) <= keep + has_best


class History:
    def __init__(self, root, seed):
        self.random = random.Random(seed)
        self.local = Directory(root / "local")
        self.mirror = Directory(root / "mirror") if self.random.random() < 0.4 else None
        self.directories = [self.local, self.mirror] if self.mirror else [self.local]
        self.sign = self.random.choice([None, 1, 1, -1])
        self.keep_every = self.random.choice([None, None, 7])
        self.options = {
            "keep_every": self.keep_every,
            "keep_best": self.sign and "loss",
            "best": "max" if self.sign == -1 else "min",
        }
        self.version = 0
        self.run = None
        self.restart()

    def act(self):
        (name,) = self.random.choices(list(ACTIONS), list(ACTIONS.values()))
        print(name, *(directory.steps for directory in self.directories), self.local.links)
        getattr(self, name)()
        for directory in self.directories:
            directory.check(self.sign, self.keep_every)
        assert self.run.steps() == self.all_steps()

    def all_steps(self):
        return sorted({step for directory in self.directories for step in directory.steps})

    def next_step(self):
        return max(self.all_steps(), default=0) + self.random.choice([1, 1, 2])

    def restart(self):
        if self.run:
            self.run.close()
        self.keep = self.random.choice([1, 1, 2, 3])
        self.run = zckpt.CheckpointManager(
            self.local.path,
            self.keep,
            background=self.random.random() < 0.5,
            mirror=self.mirror and self.mirror.path,
            **self.options,
        )

    def start_save(self, directories):
        """Save the next step, and expect it in these directories."""
        self.version += 1
        step, loss = self.next_step(), self.random.choice([None, math.nan, *[self.random.random()] * 6])
        for directory in directories:
            directory.steps[step] = Files(self.version, loss)
        assert self.run.save(step, state_at(self.version), metadata={} if loss is None else {"loss": loss})

    def save(self):
        for _ in range(self.random.choice([1, 1, 3])):
            self.start_save(self.directories)
        self.run.wait()
        for directory in self.directories:
            directory.check_budget(self.keep, self.keep_every, has_best=bool(self.sign))

    def save_beside_a_reader(self):
        if not self.local.intact():
            return
        first, done = max(self.local.intact()), threading.Event()

        def read():
            reader, seen = zckpt.CheckpointManager(self.local.path), []
            while not (seen and done.is_set()):
                assert max(reader.steps()) >= first
                state = state_at(-1)
                seen.append((reader.restore(state), version_of(state)))
            return seen

        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read)
            try:
                for _ in range(3):
                    self.start_save(self.directories)
                self.run.wait()
            finally:
                done.set()
        for step, version in reading.result():
            assert step >= first
            assert version == self.local.intact()[step].version

    def fail_to_save(self):
        with Full(self.local.path).watching(), pytest.raises(zckpt.CheckpointError, match="No space"):  # noqa: PT012
            self.start_save([])
            self.run.wait()

    def fail_to_mirror(self):
        if self.mirror:
            with Full(self.mirror.path).watching():
                self.start_save([self.local])
                with pytest.raises(zckpt.CheckpointError, match="not mirrored"):
                    self.run.wait()

    def damage(self):
        directory = self.random.choice(self.directories)
        intact = directory.intact()
        if not intact:
            return
        best = [step for step, files in intact.items() if files is directory.best(self.sign or 1)]
        step = self.random.choice([max(intact), self.random.choice(list(intact)), *best])
        name = self.random.choice(["arrays/bias/c.0", "arrays/bias/c.0", "index/00000.json", "manifest.json"])
        file = (directory.at(step) / name).resolve()
        data = file.read_bytes()
        harm = self.random.choice(["flip", "truncate", "delete"])
        if harm == "delete":
            file.unlink()
        else:
            middle = len(data) // 2
            flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
            file.write_bytes(flipped if harm == "flip" else data[:middle])
            os.utime(file, (0, 0))  # some file systems' clocks have not ticked since the save
        intact[step].is_intact = False

    def link(self):
        """Give a step a newer number, as one does to resume from it."""
        if not self.local.intact():
            return
        target, step = self.random.choice(list(self.local.intact())), self.next_step()
        old, new = self.local.at(target), self.local.at(step)
        kind = self.random.choice(["relative", "absolute", "each file"])
        if kind == "each file":
            shutil.copytree(old, new, copy_function=os.symlink)
        else:
            new.symlink_to(old.name if kind == "relative" else old)
        self.local.steps[step] = self.local.steps[target]
        self.local.links[step] = target

    def restore(self):
        intact = {step: files for one in reversed(self.directories) for step, files in one.intact().items()}
        state = state_at(-1)
        if not intact:
            if self.all_steps():
                with pytest.raises(zckpt.CorruptCheckpointError):
                    self.run.restore(state)
            else:
                assert self.run.restore(state) is None
            return
        step = max(intact)
        assert (self.run.restore(state), version_of(state)) == (step, intact[step].version)
        self.run.wait()
        if self.mirror and step not in self.mirror.steps:
            self.mirror.steps[step] = replace(intact[step])

    def roll_back(self):
        if self.all_steps():
            step = self.random.choice(self.all_steps())
            self.run.rollback(step)
            for directory in self.directories:
                directory.steps = {one: files for one, files in directory.steps.items() if one <= step}

    def prune(self):
        directory = self.random.choice(self.directories)
        if self.sign and directory.best(self.sign) is None:  # a key that no step has is refused
            return
        if directory.steps:
            keep = self.random.choice([1, 2])
            prune_run(str(directory.path), Retention(keep, **self.options), dry_run=False)
            directory.check_budget(keep, self.keep_every, has_best=bool(self.sign))

    def lose_the_local_disk(self):
        shutil.rmtree(self.local.path, ignore_errors=True)
        self.local.steps, self.local.links = {}, {}
        self.restart()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_history_loses_the_newest_or_the_best_intact_step(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("ZCKPT_THREADS", "1")  # quicker, for files this small
    history = History(tmp_path, seed)
    for _ in range(25):
        history.act()
    history.restore()
    history.run.close()
