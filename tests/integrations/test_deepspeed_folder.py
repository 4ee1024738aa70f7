"""Folders that real DeepSpeed wrote on 3 ranks. Only the jobs that write them, or load an engine, import it."""

import argparse
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import zckpt
from tests.integrations import deepspeed_jobs as jobs
from tests.integrations.deepspeed_jobs import Net, assert_same, engine_for, state_of, train, weights_of
from tests.support.ranks import on_ranks

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
#: The arguments of `engine_for`.
SETUPS = {
    **{f"{stage}-float32": {"stage": stage} for stage in (1, 2, 3)},
    **{f"{stage}-bfloat16": {"stage": stage, "precision": "bfloat16"} for stage in (1, 2, 3)},
    "bf16-optimizer": {"stage": 1, "precision": "bfloat16", "data_types": {"grad_accum_dtype": "fp32"}},
    "aligned": {"stage": 2, "precision": "bfloat16", "zero": {"parameter_alignment": True}},
    "2-offload": {"stage": 2, "precision": "float16", "zero": OFFLOAD},
    "3-offload": {"stage": 3, "precision": "bfloat16", "zero": OFFLOAD | {"offload_param": {"device": "cpu"}}},
    "sub-groups": {"stage": 3, "zero": {"sub_group_size": 10}},
    "hpz": {"stage": 3, "zero": {"zero_hpz_partition_size": 3}},
}
OPTIM_FILE = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"


def write_folders(rank, root):
    jobs.start()
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    expected = {}
    for setup, arguments in SETUPS.items():
        engine = engine_for(**arguments)
        train(engine, 2)
        engine.save_checkpoint(root / setup)
        train(engine, 1)
        engine.save_checkpoint(root / setup, client_state={"epoch": 4, "seen": torch.arange(3)})
        if setup.endswith("float32"):
            engine.save_checkpoint(root / setup, "lean", save_latest=False, exclude_frozen_parameters=True)
            client_state = {"rank": torch.tensor(rank), "args": argparse.Namespace(rate=2)}
            engine.save_checkpoint(root / setup, "odd", client_state, save_latest=False)
        expected[setup] = {"state": state_of(engine), "losses": train(engine, 3)}
        if rank == 0 and setup != "bf16-optimizer":  # which that script does not read
            expected[setup]["fp32"] = get_fp32_state_dict_from_zero_checkpoint(root / setup)
    others = {
        "round-robin": engine_for(2, zero={"round_robin_gradients": True}),
        "elastic": engine_for(2, zero={"elastic_checkpoint": True}),
        "0-float32": engine_for(0),
        "0-bfloat16": engine_for(0, "bfloat16"),
    }
    for setup, engine in others.items():
        train(engine, 3)
        engine.save_checkpoint(root / setup)
        expected[setup] = {"weights": weights_of(engine), "losses": train(engine, 3)}
    engine = engine_for(3)
    engine.save_checkpoint(root / "untrained")
    expected["untrained"] = {"weights": weights_of(engine), "losses": train(engine, 3)}
    for stage in (2, 3):
        engine = engine_for(stage, model=wrapped_net(is_compiled=stage == 2))  # ZeRO-3 fails on a compiled root
        train(engine, 3)
        engine.save_checkpoint(root / f"wrapped{stage}")
    write_variants(root)
    return expected


def wrapped_net(*, is_compiled):
    model = Net(0)
    model.hidden, model.frozen = checkpoint_wrapper(model.hidden), checkpoint_wrapper(model.frozen)
    if not is_compiled:
        return model
    return torch._dynamo.disable(model)  # the wrapper of torch.compile, without the wait for a compiler


def write_variants(root):
    """A pipeline and a mixture of experts, which zckpt neither reads nor takes apart."""
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    models = {
        "MoE layers": lambda: MoE(4, torch.nn.Linear(4, 4), num_experts=3, ep_size=3),
        "pipeline parallelism": lambda: PipelineModule([torch.nn.Linear(4, 4) for _ in range(3)], num_stages=3),
    }
    for variant, make_model in models.items():
        engine = engine_for(0, model=make_model(), make_optimizer=sgd)
        engine.save_checkpoint(root / variant)
        with pytest.raises(zckpt.CheckpointError, match=f"engine with {variant}"):
            zckpt.load(root / "1-float32", {"engine": engine})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


@pytest.fixture(scope="module", autouse=True)
def expected(root):
    return on_ranks(3, write_folders, root)[0]


def plain_state(*, is_sharded=False):
    model = Net(1)
    if is_sharded:
        fully_shard(model)
    optim = jobs.adamw(model)
    return {"model": model, "optim": optim, "lr_scheduler": jobs.scheduler(optim)}


def test_each_resumes_under_fsdp2_with_exact_masters_and_moments(root, expected):
    def job(rank):
        for setup, arguments in SETUPS.items():
            plain = plain_state(is_sharded=True)
            state = plain | {"global_steps": 0, "client_state": {}}
            zckpt.load(root / setup, state, cast="model/frozen")
            assert_same(jobs.state_of_plain(plain["model"], plain["optim"]), expected[setup]["state"])
            assert state["global_steps"] == 3
            assert (state["client_state"]["epoch"], state["client_state"]["seen"].tolist()) == (4, [0, 1, 2])
            tolerance = 0.05 if "precision" in arguments else 1e-5  # the later steps are in float32
            losses = jobs.train_plain(*plain.values(), range(3, 6))
            torch.testing.assert_close(losses, expected[setup]["losses"], rtol=tolerance, atol=0)
            assert [int(one["step"]) for one in plain["optim"].state.values()] == [6] * 4
        assert "deepspeed" not in sys.modules

    on_ranks(2, job)


def test_a_folder_resumes_an_engine_on_another_rank_count_and_stage(root, expected):
    def job(rank):
        jobs.start()
        for setup, stage, precision in (("3-bfloat16", 2, "bfloat16"), ("2-offload", 3, "float16")):
            engine = engine_for(stage, precision, seed=1)
            state = {"engine": engine, "client_state": {}}
            zckpt.load(root / setup, state)
            assert_same(state_of(engine), expected[setup]["state"])
            assert (engine.global_steps, state["client_state"]["epoch"]) == (3, 4)
            torch.testing.assert_close(train(engine, 3), expected[setup]["losses"], rtol=0.01, atol=0)
        assert engine.optimizer.loss_scaler.cur_iter == 6
        with pytest.warns(RuntimeWarning, match="gets only the saved 'model'"):
            zckpt.load(root / setup, {"model": engine})

    on_ranks(2, job)


@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup != "bf16-optimizer"])
def test_the_converted_model_is_that_of_zero_to_fp32(root, expected, tmp_path, setup, caplog):
    zckpt.convert(root / setup, tmp_path / "model.pt", subtree="model")
    found = torch.load(tmp_path / "model.pt")
    fp32 = expected[setup]["fp32"]
    if setup.startswith("1-"):  # there that script forgets the frozen parameters
        fp32 = fp32 | {name: expected[setup]["state"][name] for name in ("frozen.weight", "frozen.bias")}
    assert_same(found, fp32)
    assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr()
    assert not caplog.text


def test_a_converted_folder_keeps_everything_and_any_box_can_be_read(root, expected, tmp_path):
    zckpt.convert(root / "sub-groups", tmp_path / "out")
    state = plain_state()
    zckpt.load(tmp_path / "out", state)
    assert_same(jobs.state_of_plain(state["model"], state["optim"]), expected["sub-groups"]["state"])
    for setup in ("2-float32", "3-float32"):
        moment = zckpt.open(root / setup / "global_step3")["optim/state/embed.weight/exp_avg"]
        whole = expected[setup]["state"]["embed.weight/exp_avg"].numpy()
        for index in (np.s_[3:9, 2:5], np.s_[3, 4:6], np.s_[:, 6], np.s_[10:]):
            np.testing.assert_array_equal(moment[index], whole[index])


@pytest.mark.parametrize(("setup", "step"), [("round-robin", 3), ("0-float32", 3), ("untrained", 0)])
def test_other_layouts_train_on_alike(root, expected, setup, step):
    state = plain_state()
    zckpt.load(root / setup, state)
    assert_same(state["model"].state_dict(), expected[setup]["weights"])
    assert jobs.train_plain(*state.values(), range(step, step + 3)) == pytest.approx(expected[setup]["losses"], 1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_names_show_neither_torch_compile_nor_activation_checkpointing(root, expected, stage, caplog):
    state = plain_state()
    zckpt.load(root / f"wrapped{stage}", state)
    found = jobs.state_of_plain(state["model"], state["optim"])
    torch.testing.assert_close(found, expected[f"{stage}-float32"]["state"])
    assert not caplog.text


@pytest.mark.parametrize(("setup", "why"), [("elastic", "elastic_checkpoint"), ("0-bfloat16", "stage 0 in 16 bits")])
def test_an_optimizer_that_cannot_be_read_leaves_the_model_readable(root, expected, setup, why):
    state = plain_state()
    with pytest.raises(zckpt.CheckpointError, match=why):
        zckpt.load(root / setup, state, cast=True)
    zckpt.load(root / setup, {"model": state["model"]}, cast=True)
    assert_same(state["model"].state_dict(), expected[setup]["weights"])


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_excluded_frozen_parameters_are_missing(root, stage):
    report = zckpt.load(root / f"{stage}-float32/lean", plain_state(), strict=False)
    assert sorted(report.missing) == ["model/frozen.bias", "model/frozen.weight"]


def test_the_clients_state_goes_by_rank_and_its_objects_need_trust(root):
    def job(rank):
        state = {"model": Net(1), "client_state": {"rank": zckpt.PerRank(None), "args": None}}
        with pytest.raises(zckpt.CheckpointError, match=r"argparse\.Namespace.*trust_pickle"):
            zckpt.load(root / "3-float32/odd", state)
        zckpt.load(root / "3-float32/odd", state, exclude="client_state/args")
        return int(state["client_state"]["rank"].value)

    assert on_ranks(3, job) == [0, 1, 2]


@pytest.mark.parametrize("variant", ["MoE layers", "pipeline parallelism"])
def test_a_variant_is_refused_by_name(root, variant):
    with pytest.raises(zckpt.CheckpointError, match=f"checkpoint with {variant}, which"):
        zckpt.open(root / variant)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-300])


def replace_by(source):
    return lambda path: shutil.copy(path.parent / source.format(name=path.name), path)


def flip_a_bit(path):
    with zipfile.ZipFile(path) as archive:
        members = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    data = bytearray(path.read_bytes())
    data[data.index(max(members, key=len)) + 1] ^= 1
    path.write_bytes(data)


OLDER = replace_by("../global_step2/{name}")


@pytest.mark.parametrize(
    ("setup", "name", "damage", "message"),
    [
        ("2-float32", OPTIM_FILE.format(2), lambda path: path.unlink(), "lacks"),
        ("2-float32", "mp_rank_00_model_states.pt", lambda path: path.unlink(), "lacks"),
        ("3-float32", MODEL_FILE.format(1), lambda path: path.unlink(), "lacks"),
        ("3-float32", OPTIM_FILE.format(1), truncate, "damaged"),
        ("3-float32", MODEL_FILE.format(2), truncate, "damaged"),
        ("3-float32", OPTIM_FILE.format(2), flip_a_bit, "damaged"),
        ("3-float32", OPTIM_FILE.format(1), OLDER, "not from the same save"),
        ("3-float32", MODEL_FILE.format(1), OLDER, "not from the same save"),
        ("2-float32", "mp_rank_00_model_states.pt", OLDER, "not from the same save"),
        ("2-float32", OPTIM_FILE.format(1), replace_by(OPTIM_FILE.format(0)), "not from the same save"),
        ("2-float32", OPTIM_FILE.format(3), replace_by(OPTIM_FILE.format(0)), "Two saves"),
        ("3-float32", "mp_rank_00_model_states.pt", replace_by(MODEL_FILE.format(0)), "two saves"),
        ("3-float32", OPTIM_FILE.format(1), replace_by(MODEL_FILE.format(1)), "not what DeepSpeed writes"),
    ],
)
def test_a_bad_file_is_named_and_the_state_is_untouched(root, tmp_path, setup, name, damage, message):
    shutil.copytree(root / setup, tmp_path / "run")
    damage(tmp_path / "run/global_step3" / name)
    state = plain_state()
    with pytest.raises(zckpt.CheckpointError, match=message) as caught:
        zckpt.load(tmp_path / "run", state)
    assert name in str(caught.value)
    assert_same(state["model"].state_dict(), Net(1).state_dict())
    assert not state["optim"].state
