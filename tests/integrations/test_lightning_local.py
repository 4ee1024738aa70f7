"""Steps on the nodes' own disks, under zckpt's strategy. The right answer is a run that was never interrupted."""

import contextlib
import functools
import shutil

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

import zckpt
from tests.integrations.test_lightning_strategy import every_step, fit, on_batch, outcome, recording
from tests.support.ranks import on_ranks
from zckpt.integrations.lightning import ModelParallelStrategy


def train(
    folder, nodes, *, seed=1, resume="local", crash_after=None, shared_every=None, keeper=None, every=1, **options
):
    """Returns the states by step."""

    def crash(trainer):
        if trainer.global_step == crash_after:
            raise InterruptedError

    seen = {}
    callbacks = [recording(seen), on_batch(crash)]
    if shared_every:
        callbacks.append(every_step(folder / "shared", shared_every))
    if keeper:
        callbacks.append(ModelCheckpoint(folder / "shared", save_last=True, **keeper))
    local = nodes and folder / nodes[dist.get_rank()]
    strategy = functools.partial(ModelParallelStrategy, local=local, local_every=every, background=True)
    with contextlib.suppress(InterruptedError):
        trainer = fit(
            folder, *callbacks, seed=seed, resume=resume, strategy=strategy, loader=StatefulDataLoader, **options
        )
        seen[trainer.global_step] = outcome(trainer)
    dist.barrier()
    return seen


def since(step, states):
    return {number: state for number, state in states.items() if number >= step}


def test_a_run_without_shared_storage_loses_a_node_and_goes_on_bit_for_bit_or_on_the_rest(tmp_path):
    def first(rank):
        train(tmp_path, ["a", "b", "c"], seed=0, crash_after=4)
        return train(tmp_path, None, seed=0, resume=None)

    unbroken = on_ranks(3, first, timeout=600)[0]
    shutil.rmtree(tmp_path / "a")
    for node in "bc":
        shutil.copytree(tmp_path / node, tmp_path / f"{node}-copy")

    assert on_ranks(3, lambda _: train(tmp_path, ["new", "c", "b"]), timeout=600) == [since(4, unbroken)] * 3
    for states in on_ranks(2, lambda _: train(tmp_path, ["b-copy", "c-copy"]), timeout=600):
        assert min(states) == 4
        assert states[4] == unbroken[4]


def test_local_steps_and_those_of_model_checkpoint_stand_in_for_one_another(tmp_path):
    def job(rank):
        def spoil(folder):
            for chunk in (folder / "ab"[rank]).glob("step_*/arrays/optimizer_states/**/c.*"):
                chunk.unlink()
            dist.barrier()

        def crashed(name, after, **options):
            train(tmp_path / name, "ab", seed=0, crash_after=after, shared_every=5, **options)
            return tmp_path / name

        unbroken = train(tmp_path, None, seed=0, resume=None)
        for last in (4, 5, 7):  # the end of an epoch, the step of "last", and a later one
            assert train(crashed(f"after{last}", last), "ab", shared_every=5) == since(last, unbroken)

        spoil(folder := crashed("spoiled", 7))
        with pytest.warns(RuntimeWarning, match="goes on from step 5, and will remove step 7"):
            assert train(folder, "ab", shared_every=5) == since(5, unbroken)

        folder = crashed("back", 8)
        with pytest.warns(RuntimeWarning, match="not told to resume"):
            train(folder, "ab", shared_every=5, resume="last", crash_after=6)
        assert min(train(folder, "ab", shared_every=5)) == 6

        accumulating = train(tmp_path, None, seed=0, resume=None, accumulate_grad_batches=2)
        folder = crashed("accumulating", 3, accumulate_grad_batches=2)
        assert train(folder, "ab", accumulate_grad_batches=2) == since(3, accumulating)

        spoil(folder := crashed("lost", 3))
        with pytest.raises(zckpt.CorruptCheckpointError, match="No local step"):
            train(folder, "ab", shared_every=5)

    on_ranks(2, job, timeout=900)


def test_a_resume_is_never_silently_from_scratch_or_from_a_stale_step(tmp_path):
    def job(rank):
        with pytest.warns(RuntimeWarning, match="no node has a trace"):
            train(tmp_path / "ledger", "ab", crash_after=2)
        (tmp_path / "ledger" / "ab"[rank] / "zckpt-ledger.json").unlink()
        with pytest.raises(zckpt.CorruptCheckpointError, match="holds step 2"):
            train(tmp_path / "ledger", "ab")

        # The second run's only checkpoint is that at the end of an epoch.
        train(tmp_path / "again", "ab", resume=None, crash_after=8, every=7)
        per_epoch = {"keeper": {"save_on_train_epoch_end": True}, "every": 7}
        with pytest.warns(RuntimeWarning, match="will remove step 7"):
            train(tmp_path / "again", "ab", resume=None, crash_after=5, **per_epoch)
        assert min(train(tmp_path / "again", "ab", crash_after=5, **per_epoch)) == 4

        weights = {"keeper": {"every_n_train_steps": 2, "save_weights_only": True}}
        train(tmp_path / "weights", "ab", resume=None, crash_after=2, **weights)
        assert min(train(tmp_path / "weights", "ab", crash_after=3, **weights)) == 2

        train(tmp_path / "damaged", "ab", resume=None, crash_after=2, shared_every=2)
        if rank == 0:
            manifest = tmp_path / "damaged/shared/last.ckpt/manifest.json"
            manifest.chmod(0o644)
            manifest.write_text("{")
        with pytest.warns(RuntimeWarning, match="local step 1, although .*last.ckpt may be newer"):
            train(tmp_path / "damaged", "ab", crash_after=1, shared_every=2)

    on_ranks(2, job, timeout=900)
