import argparse
import itertools
import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.filesystem import SerializationFormat  # noqa: E402

import zckpt  # noqa: E402
from tests.convert.formats.test_dcp_folder import edit_metadata  # noqa: E402
from tests.convert.training import MakesFolder  # noqa: E402
from zckpt.convert.formats import torch_file  # noqa: E402
from zckpt.convert.state import contents  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WEIGHT = torch.arange(512 * 512.0).reshape(512, 512)


def save_in_chunks(folder, state, elements):
    """A DCP folder, as from many ranks: no chunk has more elements."""
    zckpt.save(folder.with_name("whole"), state)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contents, "_SLAB_ELEMENTS", elements)
        zckpt.convert(folder.with_name("whole"), folder, to="dcp")
    return folder


def rows(start, stop):
    return zckpt.Shard(torch.zeros(stop - start, 512), shape=(512, 512), offset=(start, 0))


def test_a_load_parses_only_the_chunks_that_it_overlaps(tmp_path, monkeypatch):
    folder = save_in_chunks(tmp_path / "dcp", {"w": WEIGHT}, 1024)
    parsed, load = [], torch_file.load
    monkeypatch.setattr(torch_file, "load", lambda *arguments: parsed.append(1) or load(*arguments))
    zckpt.load(folder, state := {"w": rows(101, 105)})
    assert torch.equal(state["w"].local, WEIGHT[101:105])
    assert len(parsed) == 3 + 1  # one more tells the order in memory


def test_a_load_from_an_object_store_fetches_only_its_ranges(tmp_path, s3, proxy):
    dcp.save({"w": WEIGHT, "step": 3}, checkpoint_id=tmp_path / "dcp")
    torch.save({"epoch": 2}, tmp_path / "dcp/meta.pt")
    url = s3.new_url()
    for file in (tmp_path / "dcp").iterdir():
        s3.put(f"{url}/{file.name}", file.read_bytes())
    zckpt.load(url, state := {"w": rows(128, 256), "step": 0, "epoch": 0}, storage_options=proxy.options)
    assert torch.equal(state["w"].local, WEIGHT[128:256])
    assert (state["step"], state["epoch"]) == (3, 2)
    assert sum(one.received for one in proxy.requests) < WEIGHT.nbytes / 3


def flip_a_value(file):
    data = bytearray(file.read_bytes())
    data[data.index(WEIGHT[500].numpy().tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_a_value, "CRC-32"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9000]), "should have at least"),
        (lambda file: file.unlink(), "missing"),
    ],
)
def test_damage_names_the_file_and_leaves_the_state_as_it_was(tmp_path, damage, words):
    folder = save_in_chunks(tmp_path / "dcp", {"a": torch.ones(3), "w": WEIGHT}, 128 * 512)
    damage(folder / "__0_0.distcp")
    state = {"a": torch.zeros(3), "w": torch.zeros(512, 512)}
    with pytest.raises(zckpt.CorruptCheckpointError, match=rf"__0_0\.distcp.*{words}"):
        zckpt.load(folder, state)
    assert not any(one.any() for one in state.values())


def test_a_damaged_value_is_not_passed_over_as_a_mismatch(tmp_path):
    dcp.save({"note": "original"}, checkpoint_id=tmp_path)
    file = tmp_path / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(b"original", b"replaced"))
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"__0_0\.distcp.*note"):
        zckpt.load(tmp_path, {"note": ""}, strict=False)


def test_a_damaged_side_file_is_an_error_for_a_load(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path)
    torch.save({"epoch": 2}, tmp_path / "meta.pt")
    (tmp_path / "meta.pt").write_bytes((tmp_path / "meta.pt").read_bytes()[:-30])
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"meta\.pt"):
        zckpt.load(tmp_path, {})


def test_an_entry_of_a_side_file_needs_trust_only_if_it_is_asked_for(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=(folder := tmp_path / "dcp"))
    side = {"args": argparse.Namespace(lr=1), "hooks": [{"a": MakesFolder(tmp_path / "ran")}], "iteration": 7}
    torch.save(side, folder / "common.pt")
    zckpt.load(folder, state := {"iteration": 0})
    assert state == {"iteration": 7}
    for key in ("args", "hooks"):
        with pytest.raises(zckpt.CheckpointError, match="trust_pickle"):
            zckpt.load(folder, {key: None})
    assert not (tmp_path / "ran").exists()
    zckpt.load(folder, state := {"args": None}, trust_pickle=True)
    assert state["args"].lr == 1


def save_as_flattened_ranges(folder, tensor, grid, claimed_shape):
    """As megatron-core before 0.16: an axis for the elements of each cell of a grid, cut into ranges."""
    cell = [size // cells for size, cells in zip(tensor.shape, grid, strict=True)]
    flattened = torch.empty(*grid, int(np.prod(cell)))
    for position in itertools.product(*map(range, grid)):
        index = tuple(slice(at * size, (at + 1) * size) for at, size in zip(position, cell, strict=True))
        flattened[position] = tensor[index].flatten()
    save_in_chunks(folder, {"exp_avg": flattened}, 7)
    described = {"exp_avg": {"nd_reformulated_orig_global_shape": claimed_shape}}
    edit_metadata(folder, lambda metadata: vars(metadata).update(mcore_data=described, zckpt=None))
    return folder


def test_megatrons_flattened_ranges_get_their_real_shape(tmp_path):
    tensor = torch.arange(2 * 8 * 10.0).reshape(2, 8, 10)
    opened = zckpt.open(save_as_flattened_ranges(tmp_path / "dcp", tensor, (2, 2, 2), (2, 8, 10)))
    np.testing.assert_array_equal(opened["exp_avg"][...], tensor)
    np.testing.assert_array_equal(opened["exp_avg"][1, 3:6, 4:], tensor[1, 3:6, 4:])


def test_flattened_ranges_that_do_not_fit_their_shape_are_refused(tmp_path):
    folder = save_as_flattened_ranges(tmp_path / "dcp", torch.ones(8, 10), (2, 1), (8, 9))
    with pytest.raises(zckpt.CorruptCheckpointError, match="cannot have been flattened"):
        zckpt.load(folder, {})


def test_another_version_of_megatrons_format_is_refused_by_name(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path)
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 2}))
    with pytest.raises(zckpt.CheckpointError, match="'torch_dist', version 2"):
        zckpt.open(tmp_path)


def test_safetensors_inside_the_data_files_are_refused_by_name(tmp_path):
    pytest.importorskip("safetensors")
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"w": torch.ones(4)}, storage_writer=writer)
    with pytest.raises(zckpt.CheckpointError, match="SAFETENSORS"):
        zckpt.open(tmp_path)
