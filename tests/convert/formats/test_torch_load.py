"""The lazy reader of `torch.save` files. `torch.load` gives the right answers."""

import argparse
import enum
import io
import json
import pickle
import zipfile
from collections import OrderedDict, defaultdict

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import zckpt  # noqa: E402
from tests.convert.training import MakesFolder  # noqa: E402
from zckpt.convert.files.inputs import InputFile  # noqa: E402
from zckpt.convert.formats import torch_file  # noqa: E402
from zckpt.convert.request import ReadOptions  # noqa: E402
from zckpt.convert.state.contents import Stored  # noqa: E402
from zckpt.plan.boxes import whole  # noqa: E402
from zckpt.storage.local import files  # noqa: E402

both_formats = pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "old"])


class Colour(enum.Enum):
    RED = 1


class Doubler:
    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.tensor = state["tensor"] * 2

    class Nested(dict):
        pass


class Marked(torch.Tensor):
    pass


def load(path, *, trusted=False, stand_ins=None):
    options = ReadOptions(trust_pickle=trusted, spool_near=None, converting=False)
    return torch_file.load(InputFile(str(path)).whole(), str(path), options, stand_ins)


def values_of(tensor):
    assert isinstance(tensor, Stored)
    tensor.check([whole(tensor.shape)])
    return tensor.read(whole(tensor.shape)).view(tensor.dtype).tolist()


def rewritten(path, changes):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            change = changes.get(name.partition("/")[2], bytes)
            new.writestr(name, change(old.read(name)))
    return path


@both_formats
@pytest.mark.parametrize("trusted", [False, True])
def test_only_the_pickle_and_the_rows_that_are_asked_for_are_read(tmp_path, monkeypatch, as_zip, trusted):
    state = {"w": torch.nn.Parameter(torch.rand(1000, 500)), "args": argparse.Namespace(lr=1) if trusted else None}
    torch.save(state, tmp_path / "in.pt", _use_new_zipfile_serialization=as_zip)
    sizes, read_fully = [], files.read_fully
    monkeypatch.setattr(files, "read_fully", lambda fd, at, to: (sizes.append(len(to)), read_fully(fd, at, to)))
    rows = zckpt.open(tmp_path / "in.pt", trust_pickle=trusted)["w"][100:200]
    assert rows.tolist() == state["w"][100:200].tolist()
    assert rows.nbytes < sum(sizes) < rows.nbytes + 100_000


@both_formats
def test_every_kind_of_ordinary_tensor_loads_as_torch_loads_it(tmp_path, as_zip):
    base, noted = torch.arange(24.0).view(2, 3, 4), torch.ones(2)
    noted.note = "an attribute"
    waves = torch.tensor([1 + 2j, 3 - 1j])
    state = {"base": base, "tied": base.view(2, 3, 4), "turned": base.permute(2, 0, 1)[1:], "scalar": base[1, 1, 1]}
    state |= {"windows": base.flatten().unfold(0, 3, 2), "none": torch.ones(0, 2), "noted": noted}
    state |= {"conjugate": waves.conj(), "negative": waves.clone().conj().imag, "flags": base > 3}
    torch.save(state, path := tmp_path / "in.pt", _use_new_zipfile_serialization=as_zip)
    target = {name: torch.zeros(tensor.shape[::-1], dtype=tensor.dtype) for name, tensor in state.items()}
    target = {name: tensor.permute(tuple(reversed(range(tensor.ndim)))) for name, tensor in target.items()}
    zckpt.load(path, target)
    torch.testing.assert_close(target, torch.load(path), rtol=0, atol=0)
    loaded = load(path)
    assert loaded["tied"] is loaded["base"]
    assert isinstance(loaded["noted"], Stored)


def test_a_file_from_a_big_endian_machine_is_swapped(tmp_path):
    torch.save({"real": torch.arange(6.0).view(2, 3).T, "complex": torch.tensor([1 + 2j])}, path := tmp_path / "in.pt")
    swap = dict.fromkeys(["data/0", "data/1"], lambda data: np.frombuffer(data, "u4").byteswap().tobytes())
    loaded = load(rewritten(path, swap | {"byteorder": lambda _: b"big"}))
    assert (values_of(loaded["real"]), values_of(loaded["complex"])) == ([[0, 3], [1, 4], [2, 5]], [1 + 2j])


@both_formats
def test_stand_ins_record_what_a_pickle_would_make(tmp_path, as_zip):
    state = {"object": Doubler(torch.ones(2)), "colour": Colour.RED, "lists": defaultdict(list, a=[torch.ones(1)])}
    torch.save(state, path := tmp_path / "in.pt", _use_new_zipfile_serialization=as_zip)
    names = [f"{__name__}.Doubler", f"{__name__}.Colour", "collections.defaultdict", "builtins.list"]
    loaded = load(path, stand_ins={name: torch_file.stand_in(name) for name in names}.get)
    assert values_of(loaded["object"].state["tensor"]) == [1, 1]
    assert (loaded["colour"].name, loaded["colour"].arguments) == (names[1], (1,))
    [(key, [tensor])] = loaded["lists"].entries
    assert (key, values_of(tensor)) == ("a", [1])
    with pytest.raises(zckpt.CheckpointError, match=r"Colour.*trust_pickle"):
        load(path, stand_ins={names[0]: torch_file.stand_in(names[0])}.get)


@both_formats
def test_a_class_that_the_program_allows_gets_real_tensors(tmp_path, as_zip):
    state = {"object": Doubler(torch.arange(3.0)), "w": torch.arange(3.0)}
    torch.save(state, path := tmp_path / "in.pt", _use_new_zipfile_serialization=as_zip)
    with torch.serialization.safe_globals([Doubler]):
        loaded = load(path)
    assert (loaded["object"].tensor.tolist(), values_of(loaded["w"])) == ([0, 2, 4], [0, 1, 2])
    with pytest.raises(zckpt.CheckpointError, match=r"Doubler.*trust_pickle"):
        load(path)


SETS_AN_ITEM_OF_A_TENSOR = b"ctorch\nTensor\nK\x01\x85RK\x00K\x01s."


@pytest.mark.parametrize(
    "program",
    [
        b"ccollections\nCounter\n(N}X\x01\0\0\0xK\x01stb.",  # sets an attribute of a class
        SETS_AN_ITEM_OF_A_TENSOR,
        b"cbuiltins\nbytearray\n)RK\x01a.",  # appends to what is no list
        b"ccollections\nOrderedDict\n)R}X\x06\0\0\0extendctorch\nSize\nsb(K\x01e.",  # and so calls an attribute
        b"ctorch\nSize\n)R)R.",  # calls a result
        b"(ctorch\nSize\no.",  # makes an object as Python 2 did
        b"\x82\x01.",  # names a global by an extension code
        b"ctorch.storage\nUntypedStorage\n)}X\x06\0\0\0deviceX\x03\0\0\0cpus\x92.",  # passes a keyword
    ],
)
def test_what_torchs_restricted_reader_refuses_is_refused(tmp_path, program):
    torch.save({}, path := tmp_path / "in.pt")
    rewritten(path, {"data.pkl": lambda _: b"\x80\x02" + program})
    if program != SETS_AN_ITEM_OF_A_TENSOR or torch.__version__ >= "2.10":  # zckpt refuses it on older ones too
        with pytest.raises(pickle.UnpicklingError):
            torch.load(path, weights_only=True)
    with pytest.raises(zckpt.CheckpointError, match="restricted reading refuses"):
        load(path)


@both_formats
def test_a_tensor_stays_tied_to_one_inside_a_trusted_object(tmp_path, as_zip):
    state = {"w": (tensor := torch.arange(3.0)), "object": Doubler.Nested(w=tensor.detach())}
    torch.save(state, tmp_path / "in.pt", _use_new_zipfile_serialization=as_zip)
    zckpt.convert(tmp_path / "in.pt", tmp_path / "out.pt", trust_pickle=True)
    loaded = torch.load(tmp_path / "out.pt")
    assert loaded["w"] is loaded["object"]["w"]
    assert loaded["w"].tolist() == [0, 1, 2]


@both_formats
def test_the_weights_load_without_trust_in_what_lies_beside_them(tmp_path, as_zip):
    model, path = torch.nn.Linear(2, 3), tmp_path / "last.ckpt"
    others = {"args": argparse.Namespace(lr=1), "best": [np.float64(1)], "nested": Doubler.Nested(a=1)}
    others |= {"callbacks": {Doubler: {}}, "colours": {Colour.RED}, "marked": torch.ones(1).as_subclass(Marked)}
    others |= {"hook": MakesFolder(tmp_path / "ran")}
    torch.save({"model": model.state_dict(), "epoch": 3} | others, path, _use_new_zipfile_serialization=as_zip)
    zckpt.load(path, state := {"model": torch.nn.Linear(2, 3), "epoch": 0})
    assert (state["model"].weight.tolist(), state["epoch"]) == (model.weight.tolist(), 3)
    zckpt.convert(path, tmp_path / "out", subtree="model")
    with pytest.raises(zckpt.CheckpointError, match=r"entry 'args' of .*argparse"):
        zckpt.convert(path, tmp_path / "whole")
    for name in others:
        with pytest.raises(zckpt.CheckpointError, match=rf"(?s){name}.*needs '\w+\..*trust_pickle=True"):
            zckpt.load(path, {name: None})
    assert not (tmp_path / "ran").exists()
    zckpt.load(path, {"model": model}, trust_pickle=True)  # though no checkpoint can hold a class as a key


def test_a_trusted_class_that_is_not_installed_is_no_damage(tmp_path):
    torch.save({"args": argparse.Namespace()}, path := tmp_path / "in.pt")
    rewritten(path, {"data.pkl": lambda data: data.replace(b"argparse", b"their_script")})
    with pytest.raises(zckpt.CheckpointError, match=r"'their_script\.Namespace', which cannot be imported"):
        zckpt.open(path, trust_pickle=True)


def test_an_allowed_class_never_gets_a_stand_in(tmp_path):
    torch.save({"object": Doubler(np.float64(1))}, tmp_path / "in.pt")
    with torch.serialization.safe_globals([Doubler]), pytest.raises(zckpt.CheckpointError, match=r"numpy.*trust_"):
        zckpt.open(tmp_path / "in.pt")


def test_a_storage_of_the_old_format_may_be_a_view_of_another(tmp_path):
    torch.save({"w": torch.arange(5.0)[:2]}, path := tmp_path / "in.pt", _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"K\x05Nt", b"K\x05(X\x01\0\0\0vK\x02K\x03tt"))
    assert values_of(load(path)["w"]) == torch.load(path)["w"].tolist() == [2, 3]


def test_a_tensor_that_reaches_past_its_storage_is_refused_at_once(tmp_path):
    torch.save({"w": torch.ones(77)}, path := tmp_path / "in.pt")
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"shape \[78\] does not fit"):
        load(rewritten(path, {"data.pkl": lambda data: data.replace(b"KM\x85", b"KN\x85")}))
    with pytest.raises(zckpt.CorruptCheckpointError, match="'data/0' has 304 bytes"):
        load(rewritten(path, {"data/0": lambda data: data[4:]}))


def test_a_file_of_the_old_format_must_have_its_storages_in_place(tmp_path):
    torch.save({"w": torch.ones(77)}, path := tmp_path / "in.pt", _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    for damaged in (data[:-1], data[: -77 * 4 - 8] + b"\0" + data[-77 * 4 - 8 : -1]):
        path.write_bytes(damaged)
        with pytest.raises(zckpt.CorruptCheckpointError, match=r"in\.pt is damaged"):
            zckpt.load(path, {"w": torch.zeros(77)})


def test_parts_of_a_flat_tensor_share_its_checksum(tmp_path):
    flat = torch.arange(100_003.0)[3:]
    torch.save({"flat": flat, "every_other": flat[::2]}, path := tmp_path / "in.pt")
    path.write_bytes(path.read_bytes().replace(flat[-4:].numpy().tobytes(), bytes(16)))
    loaded = load(path)
    assert values_of(torch_file.part_of(loaded["flat"], 10, (500, 100))) == flat[10:50_010].view(500, 100).tolist()
    with pytest.raises(zckpt.CorruptCheckpointError, match="CRC-32"):
        values_of(torch_file.part_of(loaded["flat"], 50_010, (49_990,)))
    for name, start in (("flat", 99_999), ("flat", -1), ("every_other", 0)):
        with pytest.raises(ValueError, match=r"no part|not contiguous"):
            torch_file.part_of(loaded[name], start, (2,))


def test_a_conversion_tests_a_member_of_which_it_takes_little(tmp_path):
    flat = torch.arange(100_000.0)
    torch.save({"w": flat[:2]}, path := tmp_path / "in.pt")
    path.write_bytes(path.read_bytes().replace(flat[-4:].numpy().tobytes(), bytes(16)))
    with pytest.raises(zckpt.CorruptCheckpointError, match="CRC-32"):
        zckpt.convert(path, tmp_path / "out")


def test_a_folder_of_bin_shards_loads_into_a_module(tmp_path):
    def new_model():
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

    state = new_model().state_dict()
    weight_map = {name: f"pytorch_model-0000{int(name[0]) + 1}-of-00002.bin" for name in state}
    for shard in set(weight_map.values()):
        torch.save(OrderedDict(one for one in state.items() if weight_map[one[0]] == shard), tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    zckpt.load(tmp_path, {"model": (model := new_model())})
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
