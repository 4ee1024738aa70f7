"""Real runs that a SIGKILL ends, on one process and on several."""

import shutil
import signal
import warnings

import peft
import pytest
import torch
import transformers

from tests.integrations.trainer.runs import (
    EXAMPLES,
    Watch,
    WithOwnExport,
    arguments,
    assert_same,
    die_while_saving,
    examples,
    flip_a_bit,
    make,
    state_of,
    steps_in,
    tiny_model,
    weights,
)
from tests.support.ranks import Died, on_ranks, outcomes
from zckpt.integrations.transformers import Trainer


def train_and_die(rank, folder, setup):
    stock = make(folder / "stock", stock=True, setup=setup, save_steps=8)
    watch = Watch(stock)
    stock.train()
    torch.save(watch.states, folder / f"unbroken-{rank}.pt")
    die_while_saving(10)
    make(folder / "run", setup=setup, save_total_limit=1).train()


def resume(rank, folder, setup):
    unbroken = torch.load(folder / f"unbroken-{rank}.pt")
    trainer = make(folder / "run", setup=setup, save_total_limit=1)
    with pytest.warns(RuntimeWarning, match="checkpoint-10 did not finish"):
        trainer.train(resume_from_checkpoint=True)
    assert_same(state_of(trainer), unbroken[12])
    trainer.save_model()

    from_stock = make(folder / "stock", setup=setup, save_steps=8)
    from_stock.train(resume_from_checkpoint=str(folder / "stock" / "checkpoint-8"))
    assert_same(weights(from_stock.model), unbroken[12]["model"])


def resume_on_three(rank, folder, setup):
    trainer = make(folder / "copy", setup=setup, per_device_train_batch_size=2)
    watch = Watch(trainer)
    with warnings.catch_warnings(record=True) as caught:
        trainer.train(resume_from_checkpoint=str(folder / "copy" / "checkpoint-8"))
    assert_same(watch.states[8], torch.load(folder / "unbroken-0.pt")[8])
    assert trainer.state.global_step == 12
    return [str(one.message) for one in caught if "global batch" in str(one.message)]


def exported(folder, setup):
    if "lora" in setup:
        return peft.PeftModel.from_pretrained(tiny_model(), folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("setup", "size"), [("plain", 1), ("ddp", 2), ("fsdp2", 2), ("ddp trl lora", 2), ("fsdp2 lora", 2)]
)
def test_a_killed_run_ends_as_an_unbroken_one_and_has_the_same_state_on_three_ranks(tmp_path, setup, size):
    backend = "gloo" if size > 1 else None
    assert outcomes(size, train_and_die, tmp_path, setup, backend=backend)[0] == Died(-signal.SIGKILL)
    assert steps_in(tmp_path / "run") == [8, 10]
    shutil.copytree(tmp_path / "run", tmp_path / "copy")

    on_ranks(size, resume, tmp_path, setup, backend=backend)
    assert steps_in(tmp_path / "run") == [12]
    assert not [path for path in (tmp_path / "run").glob("*/**/*") if path.suffix in (".pt", ".pth", ".bin")]
    assert_same(weights(exported(tmp_path / "run", setup)), torch.load(tmp_path / "unbroken-0.pt")[12]["model"])

    # On 2 ranks the global batch was 12, as it is now.
    for messages in on_ranks(3, resume_on_three, tmp_path, setup):
        assert len(messages) == (size == 1)


def test_all_ranks_pass_over_a_step_that_one_finds_damaged_and_load_the_best_under_fsdp2(tmp_path):
    options = {"setup": "fsdp2", "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}

    def job(rank):
        unbroken = make(tmp_path, **options)
        watch = Watch(unbroken)
        unbroken.train()
        best = watch.states[unbroken.state.best_global_step]["model"]
        assert_same(weights(unbroken.model), best)
        if rank == 0:
            flip_a_bit(tmp_path / "checkpoint-6")
        trainer = make(tmp_path, **options)
        resumed = Watch(trainer)
        with pytest.warns(RuntimeWarning, match="checkpoint-6 is damaged"):
            trainer.train(resume_from_checkpoint=True)
        assert_same(resumed.states[6], watch.states[6])
        assert_same(weights(trainer.model), best)
        return resumed.first_step, unbroken.state.best_global_step

    first, second = on_ranks(2, job)
    assert first == second
    assert first[0] == 4
    assert first[1] < 6


def test_under_fsdp2_save_model_does_not_go_around_a_subclass_that_adds_to_it(tmp_path):
    def job(rank):
        args = arguments(tmp_path, fsdp=True, max_steps=1, save_strategy="no")
        trainer = WithOwnExport(tiny_model(), args, train_dataset=examples())
        trainer.train()
        trainer.save_model()

    on_ranks(2, job)
    assert (tmp_path / "own").exists()


def test_no_example_is_lost_or_repeated_when_the_global_batch_changes_with_the_ranks(tmp_path):
    def job(rank, resume_from):
        trainer = make(tmp_path, max_steps=-1, num_train_epochs=2, per_device_train_batch_size=1, save_steps=3)
        watch = Watch(trainer)
        trainer.train(resume_from_checkpoint=resume_from)
        return watch.seen, trainer.state.global_step, trainer.lr_scheduler.get_last_lr()[0]

    def in_order(results):
        return [batch[0] for batches in zip(*(seen for seen, _, _ in results), strict=True) for batch in batches]

    unbroken = in_order(on_ranks(3, job, None))
    assert len(unbroken) == 2 * EXAMPLES
    resumed = on_ranks(2, job, str(tmp_path / "checkpoint-6"))
    assert in_order(resumed) == unbroken[6 * 6 :]
    assert resumed[0][1:] == (6 + (2 * EXAMPLES - 6 * 6) // 4, 0)


def test_a_trainer_on_one_rank_of_a_job_does_not_wait_for_the_others(tmp_path):
    def job(rank):
        if rank == 0:
            args = transformers.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, report_to="none")
            with pytest.warns(RuntimeWarning, match="fewer ranks than the job has"):
                Trainer(tiny_model(), args, train_dataset=examples()).train()

    on_ranks(2, job, group_timeout=20)
