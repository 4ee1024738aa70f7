"""What a save writes, and what waits for it."""

import errno
import json
import threading
import time

import pytest
import torch
import transformers

import zckpt
from tests.integrations.trainer.runs import (
    Watch,
    WithOwnExport,
    arguments,
    assert_same,
    examples,
    make,
    steps_in,
    tiny_model,
    weights,
    with_lora,
)
from zckpt.integrations.transformers import CheckpointMixin, Trainer
from zckpt.storage.local.commit import LocalAttempt


def before_commit(monkeypatch, step, action):
    commit = LocalAttempt.commit

    def patched(attempt, manifest):
        if f"checkpoint-{step}/" in attempt._final:
            action()
        commit(attempt, manifest)

    monkeypatch.setattr(LocalAttempt, "commit", patched)


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


class AfterStep(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def test_training_goes_on_during_a_save_and_the_step_before_stays_until_the_commit(tmp_path, monkeypatch):
    has_trained, found = threading.Event(), []

    def hold_back():
        found.append(has_trained.wait(30))
        found.append(zckpt.verify(tmp_path / "checkpoint-2" / "zckpt").ok)

    before_commit(monkeypatch, 4, hold_back)
    trainer = make(tmp_path, max_steps=6, save_total_limit=1, callbacks=[AfterStep(5, has_trained.set)])
    trainer.train()
    assert found == [True, True]
    assert steps_in(tmp_path) == [6]
    assert trainer.args.save_total_limit == 1


def test_a_growing_log_leaves_the_tensors_as_they_are_so_that_the_plan_is_reused(tmp_path):
    make(tmp_path, max_steps=4).train()
    first, second = (zckpt.open(tmp_path / f"checkpoint-{step}" / "zckpt") for step in (2, 4))
    assert [first[name].shape for name in first] == [second[name].shape for name in second]


@pytest.mark.parametrize("failing", [4, 6])
def test_a_failed_save_is_raised_and_removes_nothing(tmp_path, monkeypatch, failing):
    before_commit(monkeypatch, failing, no_space)
    with pytest.raises(zckpt.CheckpointError, match="No space"):
        make(tmp_path, max_steps=6, save_total_limit=1).train()
    assert steps_in(tmp_path) == [failing - 2, failing]
    assert zckpt.verify(tmp_path / f"checkpoint-{failing - 2}" / "zckpt").ok


def test_a_failure_is_raised_at_the_end_of_training_if_no_save_follows(tmp_path, monkeypatch):
    class SaveOnlyAtTwo(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 2

    before_commit(monkeypatch, 2, no_space)
    with pytest.raises(zckpt.CheckpointError, match="No space"):
        make(tmp_path, max_steps=3, callbacks=[SaveOnlyAtTwo()]).train()


def interrupt():
    raise KeyboardInterrupt


def test_an_interrupted_run_finishes_its_save_and_a_save_in_the_handler_is_waited_for(tmp_path, monkeypatch):
    for step in (2, 3):
        before_commit(monkeypatch, step, lambda: time.sleep(0.2))
    trainer = make(tmp_path, callbacks=[AfterStep(3, interrupt)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert zckpt.verify(tmp_path / "checkpoint-2" / "zckpt").ok
    trainer._save_checkpoint(trainer.model, None)
    assert zckpt.verify(tmp_path / "checkpoint-3" / "zckpt").ok


def test_a_failed_save_is_a_note_on_the_error_that_ends_training_and_troubles_no_later_run(tmp_path, monkeypatch):
    before_commit(monkeypatch, 2, no_space)
    with pytest.raises(KeyboardInterrupt, match="No space"):
        make(tmp_path, callbacks=[AfterStep(3, interrupt)]).train()
    make(tmp_path, max_steps=1).train()


def test_a_step_that_is_saved_again_never_has_one_runs_weights_and_the_others_log(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint-2" / "trainer_state.json"
    make(tmp_path, max_steps=2).train()
    first = path.read_text()
    make(tmp_path, max_steps=2, model=tiny_model(seed=1)).train()
    second = path.read_text()
    assert second != first

    before_commit(monkeypatch, 2, no_space)
    with pytest.raises(zckpt.CheckpointError, match="No space"):
        make(tmp_path, max_steps=2, model=tiny_model(seed=2)).train()
    with pytest.warns(RuntimeWarning, match="has been restored"):
        make(tmp_path, max_steps=3).train(resume_from_checkpoint=True)
    assert path.read_text() == second


@pytest.mark.parametrize(("limit", "setup"), [(1, "plain"), (2, "plain"), (3, "lora")])
def test_the_best_model_and_the_kept_steps_are_those_of_trainer(tmp_path, limit, setup):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    trainers = {}
    for name in ("stock", "ours"):
        trainers[name] = make(tmp_path / name, stock=name == "stock", setup=setup, save_total_limit=limit, **options)
        trainers[name].train()
    assert trainers["stock"].state.best_global_step < 10
    assert steps_in(tmp_path / "ours") == steps_in(tmp_path / "stock")
    assert_same(weights(trainers["ours"].model), weights(trainers["stock"].model))


def test_a_callback_with_on_save_finds_the_whole_checkpoint_and_may_add_to_it(tmp_path):
    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            folder = tmp_path / f"checkpoint-{state.global_step}"
            (folder / "verdict").write_text(str(zckpt.verify(folder / "zckpt").ok))

    with pytest.warns(RuntimeWarning, match="on_save of Upload") as caught:
        make(tmp_path, max_steps=6, callbacks=[Upload()]).train()
    assert len([one for one in caught if one.category is RuntimeWarning]) == 1
    assert [path.read_text() for path in tmp_path.glob("*/verdict")] == ["True"] * 3


def test_background_saves_can_be_forced_beside_such_a_callback(tmp_path, monkeypatch):
    was_called, found = threading.Event(), []

    class Note(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            (tmp_path / f"checkpoint-{state.global_step}" / "note").touch()
            was_called.set()

    before_commit(monkeypatch, 2, lambda: found.append(was_called.wait(30)))
    trainer = make(tmp_path, max_steps=3, callbacks=[Note()])
    trainer.background_saves = True
    trainer.train()
    assert found == [True]
    assert (tmp_path / "checkpoint-2" / "note").exists()


def test_a_save_after_sigterm_is_complete_when_trainer_says_so(tmp_path):
    trainer = make(tmp_path, save_steps=100, enable_jit_checkpoint=True)
    [manager] = [one.jit_manager for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager")]
    found = []

    class AfterTheSave(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            manager.is_checkpoint_requested = state.global_step == 2

        def on_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 2:
                found.append(zckpt.verify(tmp_path / "checkpoint-2" / "zckpt").ok)

    trainer.add_callback(AfterTheSave())
    trainer.train()
    assert found == [True]


def test_a_step_opens_with_from_pretrained_once_it_is_exported_or_converted(tmp_path):
    trainer = make(tmp_path, max_steps=2)
    trainer.export_checkpoints = True
    trainer.train()
    step = tmp_path / "checkpoint-2"
    assert_same(weights(transformers.AutoModelForCausalLM.from_pretrained(step)), weights(trainer.model))

    second = make(tmp_path, max_steps=2, model=tiny_model(seed=1))
    second.train()
    with pytest.raises(OSError, match=r"model\.safetensors"):  # and not the first run's weights
        transformers.AutoModelForCausalLM.from_pretrained(step)
    zckpt.convert(step / "zckpt", tmp_path / "checkpoint-2", to="hf", subtree="model")
    assert_same(weights(transformers.AutoModelForCausalLM.from_pretrained(step)), weights(second.model))
    assert json.loads((step / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]  # servers go by it


def test_a_step_is_pushed_with_its_model_and_only_once_it_is_complete(tmp_path):
    pushed = []

    class WithoutAHub(Trainer):
        def init_hf_repo(self, *args, **kwargs):
            self.push_in_progress = None

        def _push_from_checkpoint(self, folder):
            transformers.AutoModelForCausalLM.from_pretrained(folder)
            pushed.append(zckpt.open(f"{folder}/zckpt").step)

    WithoutAHub(tiny_model(), arguments(tmp_path, max_steps=4, push_to_hub=True), train_dataset=examples()).train()
    assert pushed == [2, 4]


def saved_weights(folder):
    return {name.removeprefix("model/") for name in zckpt.open(folder / "zckpt") if name.startswith("model/")}


def test_under_peft_a_step_holds_all_adapters_and_not_the_frozen_model(tmp_path):
    model = with_lora(tiny_model(), modules_to_save=["post_attention_layernorm"])
    model.add_adapter("reference", model.peft_config["default"])
    make(tmp_path, model=model, max_steps=2).train()
    expected = {name for name in model.state_dict() if ".lora_" in name or ".modules_to_save." in name}
    assert any(".reference." in name for name in expected)
    assert saved_weights(tmp_path / "checkpoint-2") == expected


@pytest.mark.parametrize("tokens", [64, 70])
def test_under_peft_frozen_embeddings_are_saved_if_they_have_new_rows(tmp_path, tokens):
    tiny_model().save_pretrained(tmp_path / "base")

    def resized(seed):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(tokens, mean_resizing=False)
        return with_lora(model)

    first = make(tmp_path, model=resized(0), max_steps=4)
    first.train()
    assert any("embed_tokens" in name for name in saved_weights(tmp_path / "checkpoint-2")) == (tokens == 70)
    second = make(tmp_path, model=resized(1), max_steps=4)
    second.train(str(tmp_path / "checkpoint-2"))
    assert_same(weights(second.model), weights(first.model))


class WithSideFiles(transformers.Trainer):
    """Keeps state of its own beside Trainer's, as TRL's GRPOTrainer does."""

    restored = None

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        with open(f"{self.args.output_dir}/checkpoint-{self.state.global_step}/own.json", "w") as file:
            json.dump(self.state.global_step, file)

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        with open(f"{checkpoint}/own.json") as file:
            self.restored = json.load(file)


@pytest.mark.parametrize("bases", [(CheckpointMixin, WithSideFiles), (WithSideFiles, CheckpointMixin)])
def test_a_subclass_keeps_its_own_files_with_the_mixin_on_either_side(tmp_path, bases):
    kind = type("Mixed", bases, {})
    first, second = (kind(tiny_model(), arguments(tmp_path, max_steps=4), train_dataset=examples()) for _ in range(2))
    watch = Watch(first)
    first.train()
    second.train(str(tmp_path / "checkpoint-2"))
    assert second.restored == 2
    assert_same(weights(second.model), watch.states[4]["model"])
    assert not (tmp_path / "checkpoint-2" / "optimizer.pt").exists()


def test_a_subclass_whose_save_would_be_hidden_is_named(tmp_path):
    class TwoOptimizers(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            pass

    class Mixed(CheckpointMixin, TwoOptimizers):
        pass

    with pytest.warns(RuntimeWarning, match="TwoOptimizers's own _save_optimizer_and_scheduler"):
        Mixed(tiny_model(), arguments(tmp_path, max_steps=1), train_dataset=examples()).train()


def test_a_subclass_that_loads_its_own_optimizer_without_calling_ours_still_gets_the_step(tmp_path):
    class OwnLoad(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    first = make(tmp_path, max_steps=4)
    first.train()
    second = OwnLoad(tiny_model(seed=7), arguments(tmp_path / "next", max_steps=4), train_dataset=examples())
    second.train(str(tmp_path / "checkpoint-2"))
    assert_same(weights(second.model), weights(first.model))


def test_a_subclass_that_adds_to_save_model_is_told_how_to_get_its_files_into_a_step(tmp_path):
    trainer = WithOwnExport(tiny_model(), arguments(tmp_path, max_steps=1), train_dataset=examples())
    with pytest.warns(RuntimeWarning, match=r"WithOwnExport\._save.*export_checkpoints"):
        trainer.train()
    trainer.export_checkpoints = True
    trainer.train()
    assert (tmp_path / "checkpoint-1" / "own").exists()


def test_a_hook_that_is_gone_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_rng_state")
    with pytest.raises(zckpt.CheckpointError, match=r"Trainer\._save_rng_state"):
        make(tmp_path).train()


def test_an_unsupported_setup_keeps_trainers_checkpoints_and_refuses_ours(tmp_path):
    make(tmp_path, max_steps=2).train()
    with pytest.warns(RuntimeWarning), pytest.raises(zckpt.CheckpointError, match="cannot resume from it"):
        make(tmp_path, save_on_each_node=True).train(True)
    with pytest.warns(RuntimeWarning, match="with save_on_each_node"):
        make(tmp_path, max_steps=2, save_on_each_node=True).train()
    assert (tmp_path / "checkpoint-2" / "optimizer.pt").exists()
    assert not (tmp_path / "checkpoint-2" / "zckpt").exists()
