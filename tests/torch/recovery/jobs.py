"""Jobs on real ranks, each of which has the folder of the node that it is given."""

import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import zckpt
from tests.support.ranks import on_ranks

BLOCK = 256 << 10
SHAPES = {"large": (1536, 1024), "small": (12, 12)}


def values(name, step):
    return np.random.default_rng([len(name), step]).integers(0, 1000, SHAPES[name]).astype(np.float32)


def state_of(step, rank, size, axis=0):
    """Sharded tensors, a replicated one, a plain value, and one that differs by rank."""
    state = {}
    for name, shape in SHAPES.items():
        offset = [0, 0]
        offset[axis] = rank * shape[axis] // size
        local = np.split(values(name, step), size, axis)[rank].copy()
        state[name] = zckpt.Shard(local, shape=shape, offset=tuple(offset))
    own = zckpt.PerRank(100 * step + rank, on_reshard=sum)
    return state | {"bias": np.arange(50.0) + step, "step": step, "own": own}


def assert_is(state, step, rank, size, axis=0, saved_on=4):
    right = state_of(step, rank, size, axis)
    for name in SHAPES:
        np.testing.assert_array_equal(state[name].local, right[name].local)
    np.testing.assert_array_equal(state["bias"], right["bias"])
    assert state["step"] == step
    if step and size != saved_on:
        assert state["own"].value == sum(100 * step + saver for saver in range(saved_on))
    else:
        assert state["own"].value == right["own"].value


@dataclass
class Outcome:
    step: int | None = None
    report: zckpt.LoadReport | None = None
    error: Exception | None = None
    warnings: str = ""


@dataclass
class Cluster:
    """A node is a letter, and a job is a string with the node of each rank."""

    root: Path
    has_directory: bool = False

    def manager(self, node, **options):
        directory = self.root / "shared" if self.has_directory else None
        return zckpt.CheckpointManager(directory, local=self.root / node, **options)

    def copy_to(self, root):
        shutil.copytree(self.root, root, dirs_exist_ok=True)
        return Cluster(root, self.has_directory)

    def at(self, node, step):
        return self.root / node / f"step_{step:08d}"

    def holders(self, step, key):
        return sorted(path.name for path in self.root.glob("?") if (self.at(path.name, step) / key).exists())

    def lose(self, nodes):
        for node in nodes:
            shutil.rmtree(self.root / node)

    def save(self, job, steps, **options):
        def run(rank):
            with self.manager(job[rank], **options) as manager:
                for step in steps:
                    manager.save(step, state_of(step, rank, len(job)))

        on_ranks(len(job), run)
        return self

    def restore(self, job, axis=0, saved_on=4, before=None, may_fail_later=False, **options):
        """Each rank's outcome. The state is checked: it is that of the restored step, or else as it was."""

        def run(rank):
            if before:
                before(rank)
            state, outcome = state_of(0, rank, len(job), axis), Outcome()
            with warnings.catch_warnings(record=True) as caught, self.manager(job[rank]) as manager:
                warnings.simplefilter("always")
                try:
                    outcome.step = manager.restore(state, reshard=True, **options)
                    manager.wait()
                except zckpt.CheckpointError as error:
                    outcome.error = error
            assert_is(state, outcome.step or 0, rank, len(job), axis, saved_on)
            assert outcome.step is None or outcome.error is None or may_fail_later, outcome.error
            outcome.report, outcome.warnings = manager.report, "\n".join(str(one.message) for one in caught)
            return outcome

        return on_ranks(len(job), run)

    def assert_whole_without_any_one(self, nodes, step):
        """Laid over one another, the folders of all nodes but one are an ordinary checkpoint."""
        for lost in nodes:
            merged = self.root / f"merged-without-{lost}"
            for node in nodes.replace(lost, ""):
                shutil.copytree(self.at(node, step), merged, dirs_exist_ok=True)
            assert zckpt.verify(merged).problems == []
            shutil.rmtree(merged)


def flip(path, offset=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def total(outcomes, tier):
    return sum(outcome.report.tiers[tier] for outcome in outcomes)
