import argparse
import zipfile
from collections import Counter

import pytest

torch = pytest.importorskip("torch")

import zckpt  # noqa: E402
from tests.convert.samples import hide_last_member, plain, random_array, saved  # noqa: E402
from tests.convert.training import MakesFolder, assert_runs_only_when_trusted, new_job, state_dicts, train  # noqa: E402
from zckpt.format.dtypes import UNPACKED  # noqa: E402


def save_without_checksums(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)


def save_deflated(state, path):
    torch.save(state, stored := path.with_name("stored"))
    with zipfile.ZipFile(stored) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def save_in_the_old_format(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("save", [torch.save, save_without_checksums, save_deflated, save_in_the_old_format])
def test_views_and_every_kind_of_file_are_read(tmp_path, save):
    base = torch.arange(24.0).reshape(4, 6)
    state = {"base": base, "turned": base.T, "part": base[1:, ::2], "wide": base[0].expand(2, 6)}
    save(state | {"size": base.shape}, tmp_path / "in.pt")
    zckpt.convert(tmp_path / "in.pt", tmp_path / "out")
    expected = {name: tensor.numpy() for name, tensor in state.items()}
    assert saved(tmp_path / "out") == plain(expected | {"size": base.shape})


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_every_dtype_with_weights_only(tmp_path, mmap):
    arrays = {dtype: random_array(dtype, (3, 5)) for dtype in UNPACKED}
    zckpt.save(tmp_path / "ckpt", arrays | {"tied": arrays["int8"]}, step=1, packed=True)
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.pth")
    loaded = torch.load(tmp_path / "out.pth", weights_only=True, mmap=mmap)
    assert loaded.pop("tied") is loaded["int8"]
    assert all(one.data_ptr() % 64 == 0 for one in loaded.values())
    assert {name: (one.dtype, one.view(torch.uint8).numpy().tobytes()) for name, one in loaded.items()} == {
        dtype: (getattr(torch, dtype), array.tobytes()) for dtype, array in arrays.items()
    }


def test_training_resumes_from_a_converted_file(tmp_path):
    train(job := new_job(0), range(2))
    torch.save(state_dicts(job), tmp_path / "in.pt")
    zckpt.convert(tmp_path / "in.pt", tmp_path / "ckpt")
    zckpt.load(tmp_path / "ckpt", resumed := new_job(1))
    assert train(resumed, range(2, 6)) == train(job, range(2, 6))


def test_training_resumes_from_an_export_without_zckpt(tmp_path):
    train(job := new_job(0), range(2))
    zckpt.save(tmp_path / "ckpt", job | {"rng": zckpt.RngState()})
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.pt")
    loaded, resumed = torch.load(tmp_path / "out.pt", weights_only=True), new_job(1)
    for key, value in resumed.items():
        value.load_state_dict(loaded[key])
    assert loaded["model"]._metadata == job["model"].state_dict()._metadata
    assert train(resumed, range(2, 6)) == train(job, range(2, 6))


def test_a_pickle_runs_only_when_it_is_trusted(tmp_path):
    torch.save({"w": torch.ones(1), "hook": MakesFolder(tmp_path / "ran")}, tmp_path / "in.pt")
    assert_runs_only_when_trusted(tmp_path / "in.pt", tmp_path / "ran")


def test_a_trusted_module_gives_its_state_dict(tmp_path):
    torch.save(model := torch.nn.Linear(2, 3), tmp_path / "in.pt")
    zckpt.convert(tmp_path / "in.pt", tmp_path / "out", trust_pickle=True)
    assert plain(zckpt.open(tmp_path / "out")["weight"]) == plain(model.weight.detach().numpy())


@pytest.mark.parametrize("odd", [torch.eye(2).to_sparse(), object()], ids=["sparse", "object"])
def test_what_zckpt_cannot_store_is_refused_unless_it_is_left_out(tmp_path, odd):
    torch.save({"model": {"w": torch.ones(2)}, "odd": odd}, tmp_path / "in.pt")
    with pytest.raises(zckpt.CheckpointError, match="'odd'"):
        zckpt.convert(tmp_path / "in.pt", tmp_path / "out", trust_pickle=True)
    zckpt.convert(tmp_path / "in.pt", tmp_path / "out", trust_pickle=True, subtree="model")
    assert list(zckpt.open(tmp_path / "out")) == ["w"]


def test_values_that_weights_only_refuses_are_kept_and_mentioned(tmp_path, caplog):
    zckpt.save(tmp_path / "ckpt", {"args": argparse.Namespace(lr=1), "own": zckpt.Opaque("mine.Config", {"n": 2})})
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.pt")
    assert torch.load(tmp_path / "out.pt", weights_only=False) == {"args": argparse.Namespace(lr=1), "own": {"n": 2}}
    assert "'argparse.Namespace', which torch.load reads only with weights_only=False" in caplog.text
    assert "'mine.Config' are written as the plain values" in caplog.text


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_every_pickle_protocol_is_read_and_stays_restricted(tmp_path, protocol, as_zip):
    def converted(state, protocol, **options):
        torch.save(state, tmp_path / "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
        zckpt.convert(tmp_path / "in.pt", tmp_path / "out", overwrite=True, packed=True, **options)
        return saved(tmp_path / "out")

    model = torch.nn.BatchNorm1d(3)
    state = {"model": model.state_dict(), "param": model.weight, "half": torch.arange(6).bfloat16().view(2, 3).T}
    state |= {"plain": [{1, 2}, b"\xff", bytearray(b"a"), 1j, 2**70, True, "näme", (), Counter(a=2), torch.Size([2])]}
    assert converted(state, protocol) == converted(state, 2)
    assert converted(state, protocol, trust_pickle=True) == converted(state, 2)

    hostile = {"w": torch.ones(1), "hook": MakesFolder(tmp_path / "ran")}
    with pytest.raises(zckpt.CheckpointError, match=r"mkdir.*trust_pickle=True"):
        converted(hostile, protocol)
    assert not (tmp_path / "ran").exists()


def test_wrappers_prefixes_and_old_numbering_are_kept(tmp_path):
    param = 140_234_567_890_128  # before torch 1.6, the id of the parameter
    optim = {"state": {param: {"step": 3}}, "param_groups": [{"params": [param]}]}
    torch.save({"model": {"_orig_mod.module.weight": torch.ones(1)}, "optim": optim}, tmp_path / "in.pt")
    zckpt.convert(tmp_path / "in.pt", tmp_path / "ckpt")
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.pt")
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), torch.load(tmp_path / "in.pt"))


def test_members_that_torch_ignores_are_not_lost_silently(tmp_path, caplog):
    torch.save({"w": torch.ones(1)}, file := tmp_path / "in.pt")
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("in/extra/config.json", "{}")
    zckpt.convert(file, tmp_path / "out")
    assert "not converted: 'extra/config.json'" in caplog.text
    hide_last_member(file)
    with pytest.raises(zckpt.CorruptCheckpointError, match="does not list the member"):
        zckpt.convert(file, tmp_path / "hidden")


def save_as_deepspeed(path, weight, **more):
    module = {"embed.weight": weight, "head.weight": weight, "count": torch.ones(1)}
    listed = {"param_shapes": [{"embed.weight": torch.Size([2, 3])}], "buffer_names": ["count"]}
    torch.save({"module": module, "ds_version": "0.20.0", "global_steps": 7} | listed | more, path)


@pytest.mark.parametrize(
    ("weight", "more"),
    [
        (torch.empty(0), {}),
        (torch.ones(1), {}),
        (torch.empty(0), {"param_shapes": None, "ds_config": {"zero_optimization": {"stage": 3}}}),
    ],
)
def test_the_placeholders_of_zero_3_are_refused(tmp_path, weight, more):
    save_as_deepspeed(file := tmp_path / "in.pt", weight, **more)
    for subtree in (None, "module/head"):
        with pytest.raises(zckpt.CheckpointError, match=r"weight' in .* is a placeholder.*zero_to_fp32"):
            zckpt.convert(file, tmp_path / "out", subtree=subtree)
    zckpt.convert(file, tmp_path / "out", subtree="module/count")


def test_the_model_file_of_zero_2_converts_and_says_what_it_lacks(tmp_path, caplog):
    save_as_deepspeed(tmp_path / "mp_rank_00_model_states.pt", torch.ones(2, 3))
    zckpt.convert(tmp_path / "mp_rank_00_model_states.pt", tmp_path / "out")
    assert zckpt.open(tmp_path / "out")["module/head.weight"].shape == (2, 3)
    assert "master weights and the optimizer's state" in caplog.text
    (tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt").touch()
    with pytest.raises(zckpt.CheckpointError, match="not a file of a DeepSpeed checkpoint"):
        zckpt.convert(tmp_path, tmp_path / "whole")


def test_a_part_of_a_module_keeps_its_versions(tmp_path):
    model = torch.nn.ModuleDict({"body": torch.nn.Sequential(torch.nn.BatchNorm1d(2)), "body2": torch.nn.Linear(1, 1)})
    torch.save(model.state_dict(), tmp_path / "in.pt")
    zckpt.convert(tmp_path / "in.pt", tmp_path / "out.pt", subtree="body")
    assert torch.load(tmp_path / "out.pt")._metadata == model["body"].state_dict()._metadata


def test_arrays_among_tensors_are_named(tmp_path, caplog):
    zckpt.save(tmp_path / "ckpt", {"w": torch.ones(1), "order": random_array("int64", (2,))})
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.pt")
    assert caplog.messages == ["These numpy arrays become torch tensors: 'order'."]


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("states", [1, 2])
def test_a_second_state_in_a_file_of_the_old_format_is_reported(tmp_path, caplog, protocol, states):
    with open(tmp_path / "old.pt", "wb") as file:
        for _ in range(states):
            torch.save({"w": torch.ones(3)}, file, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    zckpt.convert(tmp_path / "old.pt", tmp_path / "out")
    assert caplog.text.count("The rest is left out") == states - 1
