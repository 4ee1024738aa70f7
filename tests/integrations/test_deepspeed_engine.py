"""A live DeepSpeed engine as a value of the state. Importing DeepSpeed is slow, so each job makes many checks."""

import contextlib
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import zckpt
from tests.integrations import deepspeed_jobs as jobs
from tests.integrations.deepspeed_jobs import Net, assert_same, engine_for, state_of, train, weights_of
from tests.support.ranks import Died, on_ranks, outcomes
from zckpt.torch.state.adapter import TorchAdapter
from zckpt.torch.state.deepspeed.holder import why_not_whole

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 8, "warmup_max_lr": 0.01}}
#: The arguments of `engine_for`.
SETUPS = {
    "1": {"stage": 1},
    "2-bf16": {"stage": 2, "precision": "bfloat16", "zero": {"parameter_alignment": True}},
    "2-fp16": {"stage": 2, "precision": "float16", "zero": OFFLOAD},
    "3": {"stage": 3, "zero": {"sub_group_size": 10}},
    "3-bf16": {"stage": 3, "precision": "bfloat16"},
    "3-fp16": {"stage": 3, "precision": "float16", "zero": OFFLOAD | {"offload_param": {"device": "cpu"}}},
    "1-bf16": {"stage": 1, "precision": "bfloat16", "data_types": {"grad_accum_dtype": "fp32"}},
    "2-round-robin": {"stage": 2, "zero": {"round_robin_gradients": True}, "scheduler": WARMUP},
    "0": {"stage": 0},
    "0-bf16": {"stage": 0, "precision": "bfloat16"},
    "0-fp16": {"stage": 0, "precision": "float16"},
}
#: Each setup resumes as this other one.
OTHER_STAGE = {"1": "3", "3": "1", "2-bf16": "3-bf16", "3-bf16": "1-bf16", "1-bf16": "2-bf16", "2-fp16": "3-fp16"}


def with_dropout(setup, seed):
    engine = engine_for(model=Net(seed, dropout=0.3), **SETUPS[setup])
    torch.manual_seed(seed + dist.get_rank())
    return engine, {"engine": engine, "rng": zckpt.RngState()}


def progress_of(engine):
    scale = getattr(engine.optimizer, "cur_scale", 1.0)
    return engine.global_steps, engine.global_samples, engine.get_lr(), scale


def train_until_killed(rank, folder):
    """Each run saves in the background at step 3, and trains on."""
    jobs.start()
    for setup in SETUPS:
        engine, state = with_dropout(setup, seed=0)
        manager = zckpt.CheckpointManager(folder / setup)
        train(engine, 3)
        expected = {"state": state_of(engine) if setup in OTHER_STAGE else None, "progress": progress_of(engine)}
        expected["weights at 3"] = weights_of(engine)
        manager.save(3, state)
        expected |= {"losses": train(engine, 3), "weights": weights_of(engine), "end": progress_of(engine)}
        manager.wait()
        torch.save(expected, folder / f"{setup}-{rank}.pt")
    engine.backward(engine(jobs.batch(6)))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    found = outcomes(2, train_until_killed, folder)
    assert Died(-signal.SIGKILL) in found, found[0].trace
    return folder


def test_a_killed_job_resumes_bit_for_bit(killed):
    def job(rank):
        jobs.start()
        for setup in SETUPS:
            engine, state = with_dropout(setup, seed=1)
            expected = torch.load(killed / f"{setup}-{rank}.pt")
            for _ in ("into a fresh engine", "into one that has trained"):
                zckpt.CheckpointManager(killed / setup).restore(state)
                assert progress_of(engine) == expected["progress"], setup
                assert train(engine, 3) == expected["losses"], setup
                assert progress_of(engine) == expected["end"], setup
                assert_same(weights_of(engine), expected["weights"])

    on_ranks(2, job)


def test_it_resumes_on_another_rank_count_and_stage(killed):
    def job(rank):
        jobs.start()
        for setup, other in OTHER_STAGE.items():
            engine, state = with_dropout(other, seed=1)
            expected = torch.load(killed / f"{setup}-0.pt")
            zckpt.CheckpointManager(killed / setup).restore(state, reshard=True)
            assert_same(state_of(engine), expected["state"])
            assert_same(weights_of(engine), expected["weights at 3"])
            assert progress_of(engine) == expected["progress"]
            train(engine, 1)
        for setup, other in {
            "0": "3",
            "2-round-robin": "2-round-robin",
            "0-bf16": "3-bf16",
            "3-bf16": "0-bf16",
        }.items():
            engine, state = with_dropout(other, seed=1)
            zckpt.CheckpointManager(killed / setup).restore(state, reshard=True)
            assert_same(weights_of(engine), torch.load(killed / f"{setup}-0.pt")["weights at 3"])

    on_ranks(3, job)


def plain_job(seed):
    model = Net(seed)
    optim = jobs.adamw(model)
    return {"model": model, "optim": optim, "lr_scheduler": jobs.scheduler(optim)}


def check_exchange_with_plain_torch(folder):
    for stage in (0, 2, 3):
        engine, plain = engine_for(stage, zero={"round_robin_gradients": True}), plain_job(1)
        train(engine, 2)
        zckpt.save(folder / f"engine{stage}", {"engine": engine})
        zckpt.load(folder / f"engine{stage}", plain, rename={"engine/": ""})
        assert jobs.train_plain(*plain.values(), range(2, 5)) == pytest.approx(train(engine, 3), rel=1e-5)
        zckpt.save(folder / f"plain{stage}", plain)
        engine = engine_for(stage, seed=2)
        zckpt.load(folder / f"plain{stage}", {"engine": engine})
        engine.global_steps = 5
        if stage:
            assert_same(state_of(engine), jobs.state_of_plain(plain["model"], plain["optim"]))
        assert train(engine, 3) == pytest.approx(jobs.train_plain(*plain.values(), range(5, 8)), rel=1e-5)


def check_fresh_engine(folder):
    engine, other = engine_for(2), engine_for(3, seed=1)
    zckpt.save(folder / "fresh", {"engine": engine})
    train(other, 1)
    zckpt.load(folder / "fresh", {"engine": other})
    assert not any(other.optimizer.optimizer.state.values())
    assert train(other, 3) == pytest.approx(train(engine, 3), rel=1e-5)


def check_partial_loads(folder):
    source = Net(5).bfloat16()
    source.shift = Net(5).shift  # DeepSpeed leaves buffers as they are
    zckpt.save(folder / "module", {"engine": source})
    if dist.get_rank() == 0:  # as on the Hugging Face hub, without the tied copy
        (folder / "weights").mkdir()
        entries = {name: value for name, value in source.state_dict().items() if name != "head.weight"}
        save_file(entries, folder / "weights/model.safetensors")
    dist.barrier()
    for stage in (0, 2, 3):
        engine, expected = engine_for(stage, "bfloat16"), engine_for(stage, "bfloat16", model=Net(5))
        report = zckpt.load(folder / "weights", {"engine": engine})
        assert "engine/optim" in report.skipped
        assert_same(weights_of(engine), weights_of(expected))
        # At stage 0, DeepSpeed has already decayed the masters of `expected` once.
        assert train(engine, 2) == pytest.approx(train(expected, 2), rel=0 if stage else 0.02)

    engine = engine_for(3, seed=1)
    train(engine, 1)
    before, saved = state_of(engine), zckpt.open(folder / "engine2")
    zckpt.load(folder / "engine2", {"engine": engine}, include="engine/model", exclude="engine/model/hidden")
    loaded = ("embed.weight", "head.weight", "frozen.weight", "frozen.bias", "gain", "shift")
    assert_same(state_of(engine), before | {name: torch.tensor(saved[f"engine/model/{name}"][...]) for name in loaded})
    assert engine.global_steps == 1

    for stage in (0, 3):
        inference = engine_for(stage, "bfloat16", seed=1, make_optimizer=None)
        inference(jobs.batch(0))
        zckpt.load(folder / "module", {"engine": inference})
        assert inference(jobs.batch(0)).item() == source(jobs.batch(0)).item()
        zckpt.save(folder / f"inference{stage}", {"engine": inference})
        engine = engine_for(stage, "bfloat16")
        with pytest.warns(RuntimeWarning, match="saved without an optimizer"):
            zckpt.load(folder / f"inference{stage}", {"engine": engine})
        assert_same(weights_of(engine), weights_of(inference))


class Picky(torch.nn.Linear):
    def _load_from_state_dict(self, *args):
        raise ValueError("not today")


def check_refused_loads(folder):
    plain = plain_job(1)
    jobs.train_plain(*plain.values(), range(2))
    zckpt.save(folder / "picky", {"engine": plain, "picky": Picky(1, 1)})
    zckpt.save(folder / "no optimizer", {"engine": {"model": plain["model"]}})
    plain["optim"].state[plain["model"].gain]["step"] += 1
    zckpt.save(folder / "uneven", {"engine": plain})
    for stage in (2, 3):
        engine, untouched = engine_for(stage), engine_for(stage)
        for name, message in {"picky": "not today", "no optimizer": "optim: missing", "uneven": "differ"}.items():
            state = {"engine": engine} | ({"picky": Picky(1, 1)} if name == "picky" else {})
            with pytest.raises(zckpt.StateMismatchError, match=message):
                zckpt.load(folder / name, state)
            assert train(engine, 1) == train(untouched, 1), (stage, name)
        assert_same(state_of(engine), state_of(untouched))
        with pytest.raises(zckpt.CheckpointError, match=r"DeepSpeed ZeRO optimizer.*'engine': engine"):
            zckpt.save(folder / "refused", {"optim": engine.optimizer})
        with pytest.raises(zckpt.CheckpointError, match="'engine': engine"):
            zckpt.load(folder / "plain0", {"model": engine.module})


class Odd(torch.nn.Module):
    """With a scalar parameter, running statistics, extra state and a shared module."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = torch.nn.Conv2d(3, 3, 2)
        self.norm = torch.nn.BatchNorm2d(3)
        self.again = self.conv
        self.scale = torch.nn.Parameter(torch.rand(()))
        self.calls = 0

    def forward(self, tokens):
        self.calls += 1
        images = tokens.repeat(8).view(2, 3, 4, 4).to(self.scale.dtype) / self.calls
        return (self.again(self.norm(self.conv(images))) * self.scale).square().mean()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def check_odd_model(folder):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    for stage, precision in ((0, "float32"), (2, "float32"), (3, "float32")):
        engine, other = (engine_for(stage, precision, model=Odd(seed), make_optimizer=sgd) for seed in (0, 1))
        train(engine, 2)
        zckpt.async_save(folder / f"odd{stage}", {"engine": engine}).result()
        zckpt.load(folder / f"odd{stage}", {"engine": other})
        assert train(other, 3) == train(engine, 3)
        assert torch.equal(other.module.norm.running_mean, engine.module.norm.running_mean)


def check_earlier_programs(folder):
    """An engine was a module with the child `module`, which is what `torch.nn.ModuleDict` makes of it here."""
    engine, other = engine_for(0), engine_for(0, seed=1)
    train(engine, 2)
    zckpt.save(folder / "apart", {"model": engine, "optim": engine.optimizer})
    assert zckpt.open(folder / "apart")["optim/state/module.gain/exp_avg"].shape == (1,)
    zckpt.load(folder / "apart", {"model": other, "optim": other.optimizer})
    assert_same(*(jobs.state_of_plain(one.module, one.optimizer) for one in (engine, other)))
    for stage in (0, 3):
        other = engine_for(stage, seed=1)
        with pytest.warns(RuntimeWarning, match="gets no optimizer state") if stage else contextlib.nullcontext():
            zckpt.load(folder / "apart", {"model": other})
        assert_same(weights_of(other), weights_of(engine))

    engine, module = engine_for(2, "bfloat16"), Net(1).bfloat16()
    train(engine, 2)
    zckpt.save(folder / "alone", {"model": engine})
    zckpt.load(folder / "alone", {"model": module})
    assert_same(module.state_dict(), {name: value.bfloat16() for name, value in weights_of(engine).items()})
    other = engine_for(2, "bfloat16", seed=1)
    before = weights_of(other)
    zckpt.load(folder / "alone", {"model": other}, include="model/module", exclude="model/module.gain")
    assert_same(weights_of(other), weights_of(engine) | {"gain": before["gain"]})


def check_accumulation(folder):
    engine = engine_for(2, gradient_accumulation_steps=2)
    train(engine, 2)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        zckpt.save(folder / "boundary", {"engine": engine})
        losses = train(engine, 4)
        zckpt.load(folder / "boundary", {"engine": engine})
    assert train(engine, 5)[:4] == losses
    with pytest.warns(RuntimeWarning, match="without the gradients"):
        zckpt.save(folder / "midway", {"engine": engine})
    with pytest.warns(RuntimeWarning, match="gradients from before the load"):
        zckpt.load(folder / "boundary", {"engine": engine})


def check_compiled_engine(folder):
    engine, other = engine_for(2, "bfloat16"), engine_for(3, "bfloat16", seed=1)
    train(engine, 2)
    compiled = torch._dynamo.optimize("eager")  # `start` has disabled torch.compile
    zckpt.save(folder / "compiled", {"engine": compiled(engine)})
    zckpt.load(folder / "compiled", {"engine": compiled(other)})
    assert_same(state_of(other), state_of(engine))
    assert other.global_steps == 2


def check_inner_optimizer_beside_the_engine(folder):
    engine = engine_for(0, "bfloat16")
    with pytest.warns(RuntimeWarning, match="no masters.*Leave the optimizer out"):
        zckpt.save(folder / "beside", {"engine": engine, "optim": engine.basic_optimizer})
    engine = engine_for(3)
    with pytest.raises(zckpt.CheckpointError, match="Leave the optimizer out"):
        zckpt.save(folder / "refused", {"engine": engine, "optim": engine.basic_optimizer})


def check_attributes_of_older_versions(folder):
    """Versions up to 0.18 lack these."""
    engine, other = engine_for(2), engine_for(2, seed=1)
    train(engine, 2)
    expected = state_of(engine)
    del engine.optimizer.parameter_alignment, engine.optimizer.round_robin_bit16_offsets
    zckpt.save(folder / "older", {"engine": engine})
    zckpt.load(folder / "older", {"engine": other})
    assert_same(state_of(other), expected)


def check_unsupported_engines(folder):
    engine = engine_for(3, zero={"zero_hpz_partition_size": 2})
    assert why_not_whole(engine, TorchAdapter(2)) == "hpZ"
    assert why_not_whole(engine_for(3), TorchAdapter(2)) is None
    with pytest.raises(zckpt.CheckpointError, match="engine with hpZ"):
        zckpt.save(folder / "refused", {"engine": engine})
    model = Net(0)
    model.register_state_dict_post_hook(
        lambda module, entries, prefix, _: entries.update({f"{prefix}twice": 2 * module.gain})
    )
    with pytest.warns(RuntimeWarning, match="makes the entry 'twice', zckpt saves only"):
        zckpt.save(folder / "weights only", {"engine": engine_for(2, model=model)})
    engine = engine_for(2)
    del engine.optimizer.round_robin_bit16_offsets
    with pytest.raises(zckpt.CheckpointError, match=r"lacks something.*round_robin_bit16_offsets"):
        zckpt.save(folder / "refused", {"engine": engine})


def test_other_states_and_partial_loads_are_right_or_refused(tmp_path):
    def job(rank):
        jobs.start()
        check_exchange_with_plain_torch(tmp_path)
        check_fresh_engine(tmp_path)
        check_partial_loads(tmp_path)
        check_refused_loads(tmp_path)
        check_odd_model(tmp_path)
        check_earlier_programs(tmp_path)
        check_accumulation(tmp_path)
        check_compiled_engine(tmp_path)
        check_inner_optimizer_beside_the_engine(tmp_path)
        check_attributes_of_older_versions(tmp_path)
        check_unsupported_engines(tmp_path)

    on_ranks(2, job)
