"""What a load does alike for every foreign format. Each format's reader is tested in tests/convert."""

import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import zckpt
from tests.support.ranks import on_ranks


def net(seed, width=12):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Linear(width, 3))


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_each_rank_reads_its_own_rows_and_all_must_see_the_same_file(tmp_path):
    save_file(net(0).state_dict(), tmp_path / "w.safetensors")
    save_file(net(0, width=9).state_dict(), tmp_path / "other.safetensors")

    def load(rank):
        model = fully_shard(net(1))
        report = zckpt.load(tmp_path / "w.safetensors", {"model": model})
        for name, param in net(0).named_parameters():
            assert torch.equal(model.get_parameter(name).full_tensor(), param)
        if rank == 2:  # as if its machine had another file at that path
            from zckpt.convert import saved

            open_saved, other = saved.open_saved, zckpt.storage.locate(tmp_path / "other.safetensors")
            saved.open_saved = lambda storage, **options: open_saved(other, **options)
        with pytest.raises(zckpt.CheckpointError, match="other contents on rank 2"):
            zckpt.load(tmp_path / "w.safetensors", {"model": model})
        return report

    params, buffers = (sum(one.nbytes for one in part) for part in (net(0).parameters(), net(0).buffers()))
    assert [(one.bytes, one.verified) for one in on_ranks(3, load)] == [(params // 3 + buffers, False)] * 3


def test_loose_tensors_go_into_the_only_module_and_only_there(tmp_path):
    torch.save({**net(0).state_dict(), "epoch": 3, "noise": torch.ones(2)}, tmp_path / "w.pt")
    state = {"net": net(1), "epoch": 0, "noise": torch.zeros(2), "loss": nn.MSELoss()}
    zckpt.load(tmp_path / "w.pt", state)
    assert_same(state["net"], net(0))
    assert (state["epoch"], state["noise"].tolist()) == (3, [1, 1])
    with pytest.raises(zckpt.StateMismatchError, match=r"teacher: missing.*\nAt its top level.*'0\.weight'"):
        zckpt.load(tmp_path / "w.pt", {"student": net(1), "teacher": net(2)})


@pytest.mark.parametrize("rename", [{"body.": ""}, lambda name: name.replace("body.", "model/")])
def test_a_renaming_sees_the_names_in_the_file(tmp_path, rename):
    save_file(nn.ModuleDict({"body": net(0)}).state_dict(), tmp_path / "w.safetensors")
    model = net(1)
    assert not zckpt.load(tmp_path / "w.safetensors", {"model": model}, rename=rename).warnings
    assert_same(model, net(0))


def test_a_partial_load_pads_casts_and_excludes(tmp_path):
    small, model = net(0, width=9).bfloat16(), net(1)
    save_file(small.state_dict(), tmp_path / "w.safetensors")
    zckpt.load(tmp_path / "w.safetensors", {"model": model}, pad=True, cast=True, exclude="model/2")
    assert torch.equal(model[0].weight, torch.cat([small[0].weight.float(), net(1)[0].weight[9:]]))
    assert_same(model[2], net(1)[2])


def test_an_entry_that_cannot_be_read_stops_only_a_load_that_asks_for_it(tmp_path):
    torch.save({"model": net(0).state_dict(), "hook": len}, tmp_path / "w.pt")
    state = {"model": net(1), "hook": None}
    with pytest.raises(zckpt.CheckpointError, match="trust_pickle"):
        zckpt.load(tmp_path / "w.pt", state)
    with pytest.raises(zckpt.StateMismatchError, match="hook: cannot be loaded"):
        zckpt.load(tmp_path / "w.pt", state, trust_pickle=True)
    with pytest.raises(zckpt.CheckpointError, match="Use True or False"):
        zckpt.load(tmp_path / "w.pt", state, trust_pickle="no")
    assert_same(state["model"], net(1))
    zckpt.load(tmp_path / "w.pt", state, trust_pickle=True, exclude="hook")
    assert_same(state["model"], net(0))


def test_what_needs_a_zckpt_checkpoint_says_to_convert_first(tmp_path):
    save_file(net(0).state_dict(), tmp_path / "model.safetensors")
    for source in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(zckpt.CheckpointNotFoundError, match="convert it first"):
            zckpt.verify(source)


def test_an_opened_file_slices_and_pickles_but_is_no_zarr_group(tmp_path):
    save_file(net(0).state_dict(), tmp_path / "w.safetensors")
    ckpt = pickle.loads(pickle.dumps(zckpt.open(tmp_path / "w.safetensors")))
    assert ckpt["0.weight"][[7, 1], ::-2].tolist() == net(0)[0].weight.detach().numpy()[[7, 1], ::-2].tolist()
    assert ckpt.read_rank(1, world_size=2)["0.bias"].tolist() == net(0)[0].bias[6:].tolist()
    with pytest.raises(zckpt.CheckpointError, match="Convert it first"):
        ckpt.zarr()
