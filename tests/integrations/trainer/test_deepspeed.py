"""Trainer with a real DeepSpeed engine."""

import os
import signal

import pytest
import torch
import transformers
from accelerate import DistributedType, PartialState

from tests.integrations import deepspeed_jobs
from tests.integrations.trainer.runs import Watch, assert_same, die_while_saving, make, tiny_model
from tests.support.ranks import Died, on_ranks, outcomes

OWN_SCHEDULE = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
}


def with_deepspeed(folder, stage, config=(), **options):
    deepspeed_jobs.start()
    # Without an accelerator, Accelerate would take each rank for a job of its own.
    PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_CPU)
    config = dict(config) | {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    return make(folder, deepspeed=config, use_cpu=False, max_steps=6, **options)


def masters_and_moments(trainer):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    engine = trainer.model_wrapped
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()  # a step links only its first group
    found = {}
    for name, parameter in engine.module.named_parameters():
        found[name] = safe_get_full_fp32_param(parameter).clone()
        for key in deepspeed_jobs.MOMENTS:
            found[f"{name}/{key}"] = safe_get_full_optimizer_state(parameter, key).clone()
    return found


class AtTheStart(transformers.TrainerCallback):
    def __init__(self, look):
        self._look = look

    def on_train_begin(self, args, state, control, **kwargs):
        self.found = self._look()


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_a_killed_run_resumes_with_its_stage_with_another_on_three_ranks_and_without_deepspeed(tmp_path):
    def train_and_die(rank):
        stock = with_deepspeed(tmp_path / "stock", 2, stock=True, save_strategy="no")
        stock.train()
        torch.save(masters_and_moments(stock), tmp_path / f"unbroken-{rank}.pt")
        die_while_saving(4)
        with_deepspeed(tmp_path / "run", 2).train()

    def resume(rank):
        trainer = with_deepspeed(tmp_path / "run", 2, model=tiny_model(seed=7))
        with pytest.warns(RuntimeWarning, match="checkpoint-4 did not finish"):
            trainer.train(resume_from_checkpoint=True)
        return masters_and_moments(trainer)

    def on_three(rank):
        last = str(tmp_path / "run" / "checkpoint-6")
        trainer = with_deepspeed(tmp_path / "three", 3, per_device_train_batch_size=2)
        start = AtTheStart(lambda: masters_and_moments(trainer))
        trainer.add_callback(start)
        trainer.train(last)
        return start.found

    def without_deepspeed(rank):
        trainer = make(tmp_path / "plain", per_device_train_batch_size=6)
        watch = Watch(trainer)
        trainer.train(str(tmp_path / "run" / "checkpoint-6"))
        return watch.states[6]["model"] | watch.states[6]["moments"]

    assert outcomes(2, train_and_die)[0] == Died(-signal.SIGKILL)
    unbroken = torch.load(tmp_path / "unbroken-0.pt")
    assert_same(on_ranks(2, resume)[0], unbroken)
    assert "global_step6" not in os.listdir(tmp_path / "run" / "checkpoint-6")
    assert_same(on_ranks(3, on_three)[0], unbroken)
    [plain] = on_ranks(1, without_deepspeed, backend=None)
    assert_same({name: plain[name] for name in unbroken}, unbroken)


def test_an_engine_loses_a_node_and_resumes_from_a_local_step(tmp_path):
    class Crash(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 5:
                raise InterruptedError

    def job(rank):
        def on_nodes(stage, nodes, **options):
            trainer = with_deepspeed(tmp_path / f"run{stage}", stage, save_steps=3, **options)
            trainer.local_checkpoints, trainer.local_every = tmp_path / f"{nodes[rank]}{stage}", 1
            return trainer

        for stage in (2, 3):
            stock = with_deepspeed(tmp_path / "stock", stage, stock=True, save_strategy="no")
            stock.train()
            with pytest.raises(InterruptedError):
                on_nodes(stage, "ab", callbacks=[Crash()]).train()
            resumed = on_nodes(stage, "bc", model=tiny_model(seed=7))
            start = AtTheStart(lambda trainer=resumed: trainer.state.global_step)
            resumed.add_callback(start)
            with pytest.warns(RuntimeWarning):  # of the files that were on the lost node
                resumed.train(resume_from_checkpoint=True)
            assert start.found == 5
            assert_same(losses(resumed), losses(stock))
            assert_same(masters_and_moments(resumed), masters_and_moments(stock))

    on_ranks(2, job, timeout=600)


def test_an_engines_own_schedule_goes_on_and_the_best_model_is_loaded(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}

    def job(rank):
        trainers = [with_deepspeed(tmp_path / "stock", 3, OWN_SCHEDULE, stock=True, **best)]
        trainers[0].train()
        for resume_from in (None, str(tmp_path / "checkpoint-2"), str(tmp_path / "stock" / "checkpoint-2")):
            trainers.append(with_deepspeed(tmp_path, 3, OWN_SCHEDULE, **best))
            trainers[-1].train(resume_from)
        assert trainers[0].state.best_global_step < 6
        for trainer in trainers[1:]:
            assert_same(losses(trainer), losses(trainers[0]))
            assert_same(*(deepspeed_jobs.weights_of(one.model_wrapped) for one in (trainer, trainers[0])))

        with pytest.warns(RuntimeWarning, match="DeepSpeed and PEFT"):
            with_deepspeed(tmp_path / "lora", 2, setup="lora").train()

    on_ranks(2, job)
    assert (tmp_path / "lora" / "checkpoint-6" / "global_step6").is_dir()


def test_an_engine_resumes_from_checkpoints_with_only_its_trained_weights(tmp_path):
    def trainer():
        model = tiny_model()
        model.model.layers[0].mlp.requires_grad_(False)
        return with_deepspeed(tmp_path, 2, model=model)

    def job(rank):
        first = trainer()
        first.checkpoint_include = ["*attn", "*norm", "*embed_tokens", "lm_head"]
        first.incremental_checkpoints = True
        first.train()
        second = trainer()
        second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
        assert losses(second) == losses(first)

    on_ranks(1, job)
    saved = os.listdir(tmp_path / "checkpoint-4/zckpt/arrays/engine/model")
    assert "model.norm.weight" in saved
    assert not [name for name in saved if "mlp" in name]
