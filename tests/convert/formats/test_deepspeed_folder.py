"""What can be told without DeepSpeed. Folders that it really wrote are read in tests/integrations."""

import math

import numpy as np
import pytest

import zckpt

torch = pytest.importorskip("torch")

SHAPES = {"cube": (3, 4, 5), "scalar": (), "row": (7,)}
WEIGHTS = {name: torch.arange(1.0, math.prod(shape) + 1).view(shape) for name, shape in SHAPES.items()}


def write_zero_3(folder, ranks=4, weights=WEIGHTS, **more):
    folder.mkdir(parents=True)
    padded = [torch.nn.functional.pad(one.view(-1), (0, -one.numel() % ranks)) for one in weights.values()]
    for rank in range(ranks):
        flat = torch.cat([one.view(ranks, -1)[rank] for one in padded])
        base = {"state": {0: {"step": 2, "exp_avg": -flat}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
        wrapper = {"partition_count": ranks, "fp32_flat_groups": [flat], "optimizer_state_dict": base}
        torch.save({"optimizer_state_dict": wrapper}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        shapes = {name: one.shape for name, one in weights.items()}
        model = {"module": {name: torch.empty(0) for name in shapes}, "param_shapes": [shapes]}
        model |= {"dp_world_size": ranks, "global_steps": 2} | more
        torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def test_the_latest_tag_is_read_with_its_ranks_in_numerical_order(tmp_path):
    write_zero_3(tmp_path / "step2", ranks=11)
    (tmp_path / "latest").write_text("step2\n")
    saved = zckpt.open(tmp_path)
    assert saved.step == 2
    for name, weight in WEIGHTS.items():
        np.testing.assert_array_equal(saved[f"model/{name}"][...], weight)
        np.testing.assert_array_equal(saved[f"optim/state/{name}/exp_avg"][...], -weight)
    np.testing.assert_array_equal(saved["model/cube"][1:, 1:3, 2:], WEIGHTS["cube"][1:, 1:3, 2:])


@pytest.mark.parametrize(("latest", "message"), [(None, "no file 'latest'"), ("step3", "'step3'"), ("..", "'..'")])
def test_a_parent_that_names_no_checkpoint_lists_those_that_it_has(tmp_path, latest, message):
    write_zero_3(tmp_path / "step2", ranks=1)
    (tmp_path / "zero_to_fp32.py").touch()
    if latest:
        (tmp_path / "latest").write_text(latest)
    with pytest.raises(zckpt.CheckpointNotFoundError, match=f"{message}.*'step2'"):
        zckpt.open(tmp_path)


@pytest.mark.parametrize(
    ("variant", "other_file", "zero"),
    [
        ("tensor parallelism", "zero_pp_rank_0_mp_rank_01_model_states.pt", {}),
        ("NVMe offload", "offloaded_tensors", {}),
        ("the universal format", "zero", {}),
        ("MiCS", "notes", {"mics_shard_size": 2}),
        ("ZenFlow", "notes", {"zenflow": {}}),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, variant, other_file, zero):
    write_zero_3(tmp_path / "tag", ranks=1, ds_config={"zero_optimization": zero})
    (tmp_path / "tag" / other_file).touch()
    with pytest.raises(zckpt.CheckpointError, match=f"with {variant}, which zckpt does not read"):
        zckpt.open(tmp_path / "tag")


def test_a_placeholder_without_values_is_never_read(tmp_path, caplog):
    write_zero_3(tmp_path / "tag", module={name: torch.empty(0) for name in (*SHAPES, "idle")})
    assert "model/idle" not in zckpt.open(tmp_path / "tag")
    assert "only placeholders for 'idle'" in caplog.text


def test_a_parameter_that_was_frozen_in_the_middle_of_the_run_keeps_its_master(tmp_path):
    rounded = WEIGHTS["row"].bfloat16()
    frozen = {"frozen_param_shapes": {"row": rounded.shape}, "frozen_param_fragments": {"row": rounded}}
    write_zero_3(tmp_path / "tag", ranks=1, **frozen)
    assert zckpt.open(tmp_path / "tag")["model/row"].dtype == np.float32


def test_the_remedy_for_missing_optimizer_files_gives_the_weights(tmp_path):
    file = tmp_path / "mp_rank_00_model_states.pt"
    torch.save({"module": WEIGHTS, "param_shapes": [SHAPES], "dp_world_size": 2}, file)
    with pytest.raises(zckpt.CheckpointError, match=f"For only the weights.*{file.name}"):
        zckpt.open(tmp_path)
    np.testing.assert_array_equal(zckpt.open(file)["module/row"][...], WEIGHTS["row"])


def test_an_optimizer_of_another_step_is_a_doubt(tmp_path, caplog):
    write_zero_3(tmp_path / "tag", global_steps=9)
    zckpt.open(tmp_path / "tag")
    assert "counts 9 steps, and the optimizer beside it 2" in caplog.text


def test_a_load_from_an_object_store_fetches_only_its_ranges(tmp_path, s3, proxy):
    weight, url = torch.randn(1024, 1024), s3.new_url()
    write_zero_3(tmp_path / "tag", ranks=2, weights={"w": weight})
    s3.put(f"{url}/latest", b"tag")
    for file in (tmp_path / "tag").iterdir():
        s3.put(f"{url}/tag/{file.name}", file.read_bytes())
    rows = zckpt.Shard(torch.empty(128, 1024), shape=weight.shape, offset=(450, 0))
    zckpt.load(url, {"model": {"w": rows}}, storage_options=proxy.options)
    assert torch.equal(rows.local, weight[450:578])
    assert sum(one.received for one in proxy.requests) < weight.nbytes / 3


def test_an_object_in_the_clients_state_is_read_once_it_is_trusted(tmp_path):
    write_zero_3(tmp_path / "tag", path=[tmp_path])
    with pytest.raises(zckpt.CheckpointError, match="trust_pickle"):
        zckpt.load(tmp_path / "tag", {"client_state": {}}, include="client_state/path")
    zckpt.load(tmp_path / "tag", state := {"client_state": {}}, include="client_state/path", trust_pickle=True)
    assert state == {"client_state": {"path": [tmp_path]}}


def test_the_state_of_deepspeeds_scheduler_is_refused_by_torchs(tmp_path):
    write_zero_3(tmp_path / "tag", lr_scheduler={"last_batch_iteration": 1})
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 3)
    with pytest.raises(zckpt.StateMismatchError, match="DeepSpeed"):
        zckpt.load(tmp_path / "tag", {"lr_scheduler": scheduler})
