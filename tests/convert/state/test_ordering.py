import itertools
import json

import numpy as np
import pytest

import zckpt
from tests.convert.samples import FOREIGN, needs_torch, plain, random_array, saved
from zckpt.convert import run_conversion
from zckpt.convert.state import contents


def in_order(array, order):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


STATE = {
    "".join(map(str, order)): in_order(random_array("int16", (3, 4, 5)), order)
    for order in itertools.permutations(range(3))
}
ORDERS = {name: list(map(int, name)) for name in STATE if name != "012"}


def orders(path):
    tensors = json.loads((path / "manifest.json").read_text())["tensors"]
    return {name: record["order"] for name, record in tensors.items() if "order" in record}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_SLAB_ELEMENTS", 16)
    zckpt.save(tmp_path / "source", STATE, packed=True)
    return tmp_path / "source"


@pytest.mark.parametrize("to", ["zckpt", *FOREIGN])
def test_every_order_comes_back_from_every_format(source, tmp_path, to):
    heard = []
    run_conversion(source, tmp_path / "out", to=to, dtype="float32", progress=lambda *pair: heard.append(pair))
    zckpt.convert(tmp_path / "out", tmp_path / "back", packed=True)
    assert (saved(tmp_path / "back"), orders(tmp_path / "back")) == (plain(STATE), ORDERS)
    assert heard[-1] == (6 * 120, 6 * 120), "each element is read once"


def test_fortran_order_goes_to_and_from_numpy(source, tmp_path):
    zckpt.convert(source, tmp_path / "out.npz")
    loaded = dict(np.load(tmp_path / "out.npz"))
    assert plain(loaded) == plain(STATE)
    assert [name for name, array in loaded.items() if array.flags.f_contiguous] == ["210"]
    np.savez(tmp_path / "in.npz", **loaded)
    zckpt.convert(tmp_path / "in.npz", tmp_path / "back")
    assert orders(tmp_path / "back") == {"210": [2, 1, 0]}


@needs_torch
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_strides_go_to_and_from_torch(source, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    tensors = {name: torch.from_numpy(array) for name, array in STATE.items()}
    zckpt.convert(source, tmp_path / "out.pt")
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), tensors, check_stride=True)
    torch.save(tensors, tmp_path / "in.pt")
    dcp.save(tensors, checkpoint_id=tmp_path / "in.dcp")
    for name in ("in.pt", "in.dcp"):
        zckpt.convert(tmp_path / name, tmp_path / "back", overwrite=True)
        assert (saved(tmp_path / "back"), orders(tmp_path / "back")) == (plain(STATE), ORDERS)


@needs_torch
def test_a_fused_optimizer_resumes_from_an_export(tmp_path, caplog):
    import torch

    def new_job(seed):
        torch.manual_seed(seed)
        model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)}

    def train(job):
        for _ in range(3):
            job["model"](torch.arange(27.0).view(1, 3, 3, 3).sin()).square().sum().backward()
            job["optim"].step()
            job["optim"].zero_grad()
        return job["model"].weight.tolist()

    train(job := new_job(0))
    zckpt.save(tmp_path / "ckpt", job)
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.pt")
    for key, value in (resumed := new_job(1)).items():
        value.load_state_dict(torch.load(tmp_path / "out.pt")[key])
    assert train(resumed) == train(job)
    assert caplog.messages == []
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.dcp")
    assert "fused optimizer needs: 'optim/state/weight/exp_avg'" in caplog.text
