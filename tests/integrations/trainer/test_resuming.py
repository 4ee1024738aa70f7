"""Which step a run resumes from, and that it then goes on as an unbroken one."""

import json
import shutil
import warnings

import pytest
import torch
import transformers

import zckpt
from tests.integrations.trainer.runs import (
    EXAMPLES,
    Watch,
    arguments,
    assert_same,
    examples,
    flip_a_bit,
    make,
    state_of,
    steps_in,
    tiny_model,
    tokenizer,
    weights,
)
from zckpt.integrations.transformers import CheckpointMixin


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder and the states of a run of transformers' own Trainer."""
    folder = tmp_path_factory.mktemp("stock")
    trainer = make(folder, stock=True)
    watch = Watch(trainer)
    trainer.train()
    return folder, watch.states


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    make(folder).train()
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A run of 12 steps that has come as far as step 6."""
    for step in (4, 6):
        shutil.copytree(finished / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    return tmp_path


def resume(folder, resume_from=True, **options):
    trainer = make(folder, model=tiny_model(seed=7), **options)
    watch = Watch(trainer)
    trainer.train(resume_from_checkpoint=resume_from)
    return trainer, watch


@pytest.mark.parametrize("step", [4, 10])
def test_a_run_resumes_within_an_epoch_and_after_one_without_unpickling(
    finished, unbroken, tmp_path, monkeypatch, step
):
    monkeypatch.delattr(torch, "load")
    trainer, watch = resume(tmp_path, str(finished / f"checkpoint-{step}"))
    assert watch.first_step == step
    assert_same(state_of(trainer), unbroken[1][12])


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def uncommitted(folder):
    empty(folder / "zckpt")
    (folder / "model.safetensors").write_bytes(b"from export_checkpoints")


def half_written_by_trainer(folder):
    empty(folder)
    (folder / "optimizer.pt").write_bytes(b"PK")
    (folder / "trainer_state.json").write_text('{"global_')


def without_manifest(folder):
    (folder / "zckpt" / "manifest.json").unlink()


@pytest.mark.parametrize("harm", [empty, uncommitted, half_written_by_trainer, flip_a_bit, without_manifest])
def test_a_bad_last_step_is_passed_over_and_saved_anew(run, unbroken, harm):
    harm(run / "checkpoint-6")
    with pytest.warns(RuntimeWarning, match="checkpoint-6 (is damaged|did not finish)"):
        trainer, watch = resume(run)
    assert watch.first_step == 4
    assert_same(state_of(trainer), unbroken[1][12])
    assert len(list(run.glob("_damaged-checkpoint-6-*"))) == (harm in (flip_a_bit, without_manifest))
    again, _ = resume(run, str(run / "checkpoint-6"), save_strategy="no")
    assert_same(state_of(again), unbroken[1][12])


def test_a_run_without_a_good_step_fails_the_same_way_each_time(run):
    flip_a_bit(run / "checkpoint-4")
    empty(run / "checkpoint-6")
    for _ in range(2):
        with pytest.raises(zckpt.CorruptCheckpointError, match=r"(?s)checkpoint-6 did not.*checkpoint-4 is damaged"):
            resume(run)


def test_a_run_that_never_saved_raises_trainers_error(tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint found"):
        resume(tmp_path)


def test_a_bad_step_that_is_named_is_an_error(run):
    flip_a_bit(run / "checkpoint-4")
    with pytest.raises(zckpt.CorruptCheckpointError):
        resume(run, str(run / "checkpoint-4"))
    uncommitted(run / "checkpoint-6")
    with pytest.raises(zckpt.CheckpointNotFoundError, match="resume_from_checkpoint=True"):
        resume(run, str(run / "checkpoint-6"))
    with pytest.raises(zckpt.CheckpointError, match="bare zckpt checkpoint"):
        resume(run, str(run / "checkpoint-4" / "zckpt"))


def test_an_unfinished_later_step_does_not_count_in_rotation(run):
    (run / "checkpoint-100").mkdir()
    (run / "checkpoint-5").mkdir()
    with pytest.warns(RuntimeWarning, match="checkpoint-100"):
        resume(run, save_total_limit=2)
    assert steps_in(run) == [10, 12, 100]


def test_an_export_among_the_steps_stays_while_the_limit_has_room_for_it(run):
    tiny_model().save_pretrained(run / "checkpoint-5")
    resume(run, max_steps=8, save_total_limit=4)
    assert steps_in(run) == [4, 5, 6, 8]


def test_a_run_that_starts_over_is_warned_of_the_higher_steps_of_the_one_before(run):
    with pytest.warns(RuntimeWarning, match="checkpoint-6 is left from an earlier"):
        resume(run, None, max_steps=1)


def test_a_lost_trainer_state_is_restored_and_an_edited_one_is_used_with_a_warning(run, unbroken):
    path = run / "checkpoint-6" / "trainer_state.json"
    path.write_text("")
    with pytest.warns(RuntimeWarning, match="has been restored"):
        trainer, _ = resume(run, save_strategy="no")
    assert_same(state_of(trainer), unbroken[1][12])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"save_steps": 7}))
    with pytest.warns(RuntimeWarning, match="has changed since it was saved"):
        resume(run, str(path.parent))
    assert 7 in steps_in(run)


def test_a_run_of_trainers_own_goes_on_in_zckpt(unbroken, tmp_path):
    shutil.copytree(unbroken[0] / "checkpoint-4", tmp_path / "checkpoint-4")
    trainer = make(tmp_path, save_total_limit=2)
    trainer.train(resume_from_checkpoint=True)
    assert_same(state_of(trainer), unbroken[1][12])
    assert steps_in(tmp_path) == [10, 12]
    assert zckpt.verify(tmp_path / "checkpoint-12" / "zckpt").ok


def test_save_only_model_saves_no_more_and_its_resume_warns(tmp_path, unbroken):
    make(tmp_path, save_only_model=True, save_steps=4).train()
    assert set(zckpt.open(tmp_path / "checkpoint-4" / "zckpt").state) == {"model", "trainer_state"}
    with pytest.warns(RuntimeWarning, match="save_only_model"):
        _, watch = resume(tmp_path, str(tmp_path / "checkpoint-4"), max_steps=5, save_strategy="no")
    assert_same(watch.states[4]["model"], unbroken[1][4]["model"])
    assert watch.states[4]["moments"] == {}


def test_weights_can_be_loaded_outside_a_run_and_into_another_dtype(run, unbroken):
    trainer = make(run, model=tiny_model(seed=7).double())
    with pytest.warns(RuntimeWarning, match="were cast"):
        trainer._load_from_checkpoint(str(run / "checkpoint-4"))
    assert_same(weights(trainer.model.float()), unbroken[1][4]["model"])


class Counter(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    count = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.count += 1

    def state(self):
        return {"args": {}, "attributes": {"count": self.count}}


def test_the_scaler_and_stateful_callbacks_go_on(tmp_path):
    def train(resume_from):
        trainer = make(tmp_path, callbacks=[Counter()], save_steps=8, restore_callback_states_from_checkpoint=True)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=5)
        trainer.train(resume_from)
        return trainer.accelerator.scaler.state_dict(), trainer.pop_callback(Counter).count, weights(trainer.model)

    expected = train(None)
    assert (expected[0]["scale"], expected[1]) == (2.0**18, 12)
    assert_same(train(str(tmp_path / "checkpoint-8")), expected)


def test_trls_dpo_goes_on_against_its_reference_model(tmp_path):
    import datasets
    import trl

    pairs = [{"prompt": f"w{word}", "chosen": f" w{word + 1}", "rejected": f" w{word + 9}"} for word in range(3, 33)]

    def train(kind, folder, resume_from=None):
        trainer = kind(
            tiny_model(seed=7 if resume_from else 0),
            ref_model=tiny_model(),
            args=arguments(tmp_path / folder, trl.DPOConfig, max_steps=4),
            train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=tokenizer(),
        )
        trainer.train(resume_from)
        return state_of(trainer)

    class DPOTrainer(CheckpointMixin, trl.DPOTrainer):
        pass

    expected = train(trl.DPOTrainer, "stock")
    assert len(set(expected["losses"])) > 1
    train(DPOTrainer, "first")
    assert_same(train(DPOTrainer, "second", str(tmp_path / "first" / "checkpoint-2")), expected)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples())


def seen_after(folder, step, **options):
    """The examples that a run trains on, its last step, and whether it warned of its global batch."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer, watch = resume(folder, step and str(folder / f"checkpoint-{step}"), **options)
    seen = [example for batch in watch.seen for example in batch]
    return seen, trainer.state.global_step, any("global batch was" in str(one.message) for one in caught)


def test_epochs_are_kept_through_two_changes_of_the_global_batch_and_a_plain_resume(tmp_path):
    epochs = {"max_steps": -1, "num_train_epochs": 2}
    order, _, _ = seen_after(tmp_path, None, **epochs)
    # 8 steps of 6 examples, and then steps of 12. Trainer's own arithmetic would land in the second epoch.
    assert seen_after(tmp_path, 8, per_device_train_batch_size=6, **epochs) == (order[48:], 14, True)
    assert seen_after(tmp_path, 10, per_device_train_batch_size=6, **epochs) == (order[72:], 14, False)
    # 12 examples of the second epoch are done, which is within its second step of 10.
    assert seen_after(tmp_path, 10, per_device_train_batch_size=5, **epochs) == (order[70:], 15, True)


@pytest.mark.parametrize("data", [examples(), Stream()], ids=["list", "stream"])
def test_max_steps_is_kept_when_the_global_batch_changes(tmp_path, data):
    order, _, _ = seen_after(tmp_path / "long", None, data=data, max_steps=22, save_strategy="no")
    seen_after(tmp_path, None, data=data)
    assert seen_after(tmp_path, 8, data=data, per_device_train_batch_size=1) == (order[48:56], 12, True)
    assert seen_after(tmp_path, 10, data=data, per_device_train_batch_size=1) == (order[52:56], 12, False)
    larger = {"per_device_train_batch_size": 6, "save_strategy": "no"}
    assert seen_after(tmp_path, 2, data=data, **larger) == (order[12:132], 12, True)


def test_a_stream_goes_on_when_a_run_that_reached_max_steps_is_extended(tmp_path):
    seen_after(tmp_path, None, data=Stream(), max_steps=2)
    assert seen_after(tmp_path, 2, data=Stream(), max_steps=3) == (list(range(12, 18)), 3, False)
    assert seen_after(tmp_path, 3, data=Stream(), max_steps=4) == (list(range(18, 24)), 4, False)


def test_the_schedule_ends_with_the_run_when_drop_last_gives_the_same_global_batch_one_more_step(tmp_path):
    options = {"data": examples(8), "max_steps": -1, "num_train_epochs": 3, "dataloader_drop_last": True}
    resume(tmp_path, None, **options)
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "warmup_steps": 0}
    trainer, _ = resume(tmp_path, str(tmp_path / "checkpoint-2"), **options)
    assert (trainer.state.global_step, trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (4, 3, 0)


def test_another_model_is_refused_with_a_remedy_that_trainer_has(run):
    with pytest.raises(zckpt.StateMismatchError, match="train without resume_from_checkpoint"):
        resume(run, setup="lora")


def test_other_data_warns(run):
    with pytest.warns(RuntimeWarning, match=f"had {EXAMPLES} examples, and now has 30"):
        resume(run, data=examples(30), max_steps=7)


@pytest.mark.parametrize(
    "settings",
    [
        {"incremental_checkpoints": True},
        {"checkpoint_exclude": ["*.mlp", "model.norm"]},
        {"checkpoint_include": ["*attn", "*attention*", "*input_layernorm", "*embed_tokens", "lm_head"]},
    ],
    ids=["incremental", "exclude", "include"],
)
def test_frozen_weights_are_shared_or_left_out_and_the_run_resumes_bit_for_bit(tmp_path, settings):
    def trainer(folder, **options):
        model = tiny_model()
        model.model.layers[0].mlp.requires_grad_(False)
        model.model.norm.requires_grad_(False)
        return make(tmp_path / folder, model=model, max_steps=6, **options)

    stock = trainer("stock", stock=True)
    stock.train()
    first = trainer("run", save_total_limit=2)
    vars(first).update(settings)
    first.train()
    frozen = tmp_path / "run/checkpoint-4/zckpt/arrays/model/model.norm.weight/c.0"
    assert frozen.stat().st_nlink == 2 if "incremental_checkpoints" in settings else not frozen.exists()
    shutil.rmtree(tmp_path / "run/checkpoint-6")
    second = trainer("run")
    second.train(resume_from_checkpoint=True)
    assert_same(state_of(second), state_of(stock))


@pytest.mark.parametrize("settings", [{"checkpoint_include": "*lora_*"}, {"checkpoint_exclude": "*lora_B*"}], ids=min)
def test_patterns_that_would_leave_a_part_of_an_adapter_untrained_are_refused_before_training(tmp_path, settings):
    trainer = make(tmp_path, setup="lora")
    vars(trainer).update(settings)
    with pytest.raises(zckpt.CheckpointError, match=r"require grad, such as .*(lora_B|modules_to_save)"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_lora_run_resumes_bit_for_bit_from_a_part_that_has_all_it_trains(tmp_path):
    first = make(tmp_path, setup="lora", max_steps=6)
    first.checkpoint_include = ["*lora_*", "*modules_to_save*"]
    first.incremental_checkpoints = True
    first.train()
    second = make(tmp_path, setup="lora", max_steps=6)
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_same(state_of(second), state_of(first))
