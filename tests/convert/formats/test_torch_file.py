import argparse
import zipfile

import pytest

torch = pytest.importorskip("torch")

import zckpt  # noqa: E402
from tests.convert.samples import plain, random_array, saved  # noqa: E402
from tests.convert.training import MakesFolder, assert_runs_only_when_trusted, new_job, state_dicts, train  # noqa: E402
from zckpt.format.dtypes import ITEMSIZE  # noqa: E402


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
    arrays = {dtype: random_array(dtype, (3, 5)) for dtype in ITEMSIZE}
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
