import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.engine.samples import Forgery
from zckpt.cli.info.ownership_map import ownership_map
from zckpt.cli.info.tensor_table import tensor_lines
from zckpt.cli.text import Page, spans, width_of
from zckpt.engine.chunks.source import Source
from zckpt.format.manifest import TensorInfo
from zckpt.plan.ownership import infer_layout
from zckpt.plan.resplit import Target, resplit
from zckpt.storage import locate

TERMINAL = Page(80, True)


def texts(lines):
    return ["".join(text for text, _ in spans(line)).rstrip() for line in lines]


def test_json_has_the_world_size_the_step_and_the_tensors(cli, small):
    data = cli("info", "small", "--json").json
    assert (data["world_size"], data["step"], data["metadata"], data["bytes"]) == (4, 7, {"loss": 0.5}, 448)
    assert list(data["tensors"]) == ["model/weight", "model/bias", "model/tied"]
    assert data["tensors"]["model/tied"] == {
        "dtype": "float32",
        "shape": [8, 12],
        "bytes": 384,
        "chunks": [2, 12],
        "split_axes": [0],
        "replicas": 1,
        "tied_to": "model/weight",
    }


def test_json_stays_strict_whatever_the_metadata(cli):
    zckpt.save("odd", {}, metadata={"nan": float("nan"), "big": 1 << 20000, "bytes": b"\xff", 3: {1 << 20000: 1}})
    assert ["nan", {"$": "float", "value": "nan"}] in cli("info", "odd", "--json").json["metadata"]["value"]
    assert "nan=nan" in cli("info", "odd").out


def test_a_small_checkpoint_is_listed_in_full(cli, small):
    rows = cli("info", "small").rows
    assert ["world", "size", "4"] in rows
    assert ["model/weight", "float32[8,", "12]", "384", "B", "4x1"] in rows
    assert ["lr", "0.1"] in rows


def tree_of(names):
    zckpt.save("many", {name: np.zeros(2, np.float32) for name in names}, packed=True)
    manifest = Source.open(locate("many")).manifest
    lines = texts(tensor_lines(manifest, list(manifest.tensors), TERMINAL, everything=False))
    assert len(lines) <= 60
    assert max(map(width_of, lines)) <= 80
    return [line.split() for line in lines]


def test_a_thousand_tensors_fold_by_the_numbers_in_their_names(cli):
    names = [f"layers.{at}.experts.{one}.{part}" for at in range(50) for one in range(10) for part in ("up", "down")]
    rows = tree_of(names)
    assert rows[1] == ["layers.{0..49}.experts.{0..9}.", "1,000", "8", "kB"]
    assert rows[2] == ["up", "500", "float32[2]", "4", "kB"]
    assert set(names) <= {row[0] for row in cli("info", "many", "--all").rows if row}


def test_a_thousand_unlike_names_are_cut_short_and_still_counted():
    rows = tree_of(["名前" * 20 + "".join(chr(97 + int(digit)) for digit in str(at)) for at in range(1000)])
    assert rows[-2][:4] == ["…", "945", "more", "945"]
    assert len(rows) == 55 + 3


def test_folding_never_claims_a_tensor_that_is_not_there():
    rows = tree_of([f"a{at}_b{at}" for at in range(30)] + [f"gap{at}" for at in (0, 1, 2, 5)])
    assert [row[:2] for row in rows[1:3]] == [["a*_b*", "30"], ["gap{0..2,5}", "4"]]


def test_layers_of_another_shape_are_not_folded_in(cli):
    zckpt.save("many", {f"h.{at}": np.zeros(3 if at == 29 else 2) for at in range(30)}, packed=True)
    rows = [row[:3] for row in cli("info", "many").rows]
    assert ["{0..28}", "29", "float64[2]"] in rows
    assert ["29", "float64[3]", "24"] in rows


@pytest.mark.parametrize(("name", "found"), [("model", 3), ("model/", 3), ("*bias", 1), ("model/weight", 1)])
def test_a_name_may_be_a_subtree_or_a_pattern(cli, small, name, found):
    assert len(cli("info", "small", name, "--json").json["tensors"]) == found


def test_an_unknown_tensor_is_wrong_usage_and_gets_a_suggestion(cli, small):
    assert "'model/weight'" in cli("info", "small", "model/wieght", status=2).err


def test_the_map_shows_owners_and_chunk_borders_without_colour(cli, small):
    out = cli("info", "small", "model/weight", "--world-size", 3).out
    assert "│ 0 │ 1 │ 2 │ 3 │" in out
    assert "│ 0 │ 0   1 │ 1 │ 2 │" in out
    assert "\x1b" not in out
    data = cli("info", "small", "model/weight", "--world-size", 3, "--json").json
    assert data["tensors"]["model/weight"]["regions"][1] == {"offset": [2, 0], "shape": [2, 12], "ranks": [1]}
    assert data["tensors"]["model/weight"]["writers"] == [0, 1, 2, 3]
    assert data["reshard"]["ranks"][0] == {"rank": 0, "owned_bytes": 144, "read_bytes": 192, "chunks": 2}


def drawn(layout, chunks, page=TERMINAL, everything=False):
    info = TensorInfo("float32", layout.shape, "arrays/w", chunks, 0, 0)
    return texts(ownership_map(info, layout, page, everything=everything))


def meshed(shape, mesh, axes):
    return resplit(infer_layout(shape, {tuple((0, size) for size in shape): [0]}, {}), 1, Target(mesh, axes))


def labels(lines):
    return [re.split(r"[ │]+", line.strip(" │"))[1:] for line in lines if re.match(r" *\d+ │", line)]


def test_the_map_of_a_mesh_names_every_replica():
    lines = drawn(meshed((4, 6), (2, 2, 3), (None, 0, 1)), (2, 2))
    assert labels(lines) == [["0,6", "1,7", "2,8"], ["3,9", "4,10", "5,11"]]


def test_the_map_of_flat_ranges_follows_them_across_rows():
    layout = infer_layout((3, 4), {}, {(0, 5): [0], (5, 12): [1]})
    assert labels(drawn(layout, (3, 4))) == [["0", "0"], ["0", "1"], ["1", "1"]]


@pytest.mark.parametrize("page", [TERMINAL, Page(80, False)])
@pytest.mark.parametrize(
    ("mesh", "axes", "chunks"),
    [
        ((1024,), (0,), (4, 1024, 8)),
        ((1024,), (None,), (4, 1024, 8)),
        ((32, 32), (0, 1), (128, 32, 8)),
        ((128, 8), (None, 1), (100, 128, 8)),
        ((16, 16, 4), (0, 1, 2), (256, 64, 2)),
    ],
)
def test_the_map_of_1024_ranks_fits_a_screen(page, mesh, axes, chunks):
    lines = drawn(meshed((4096, 1024, 8), mesh, axes), chunks, page)
    assert len(lines) <= 26
    assert max(map(len, lines)) <= 80
    assert "1023" in lines[-1] + lines[-2]
    assert page.is_unicode or all(line.isascii() for line in lines)


def test_the_whole_map_has_every_rank_in_its_place():
    lines = drawn(meshed((64, 64), (32, 32), (0, 1)), (2, 2), everything=True)
    assert np.array_equal(np.array(labels(lines), int), np.arange(1024).reshape(32, 32))


@pytest.mark.parametrize("name", ["scalar", "empty"])
def test_tensors_without_axes_or_elements_are_shown(cli, name):
    zckpt.save("edge", {"scalar": np.array(1.0), "empty": np.zeros((0, 3))})
    assert cli("info", "edge", name, "--world-size", 2).rows[0] == [name]


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("world_size", [2, 3])
def test_the_forecast_is_what_the_ranks_then_read(cli, monkeypatch, compression, world_size):
    values = np.random.default_rng(0).random((2, 700, 700), np.float32)
    zckpt.save("one", {"a": values[0], "b": values[1], "c": np.arange(5)}, compression=compression)
    zckpt.reshard("one", "two", world_size=2, rechunk=True)
    ranks = cli("info", "two", "--world-size", world_size, "--json").json["reshard"]["ranks"]
    preadv, counts = os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(count := preadv(*args)) or count)
    for rank in range(world_size):
        counts.clear()
        arrays = zckpt.open("two").read_rank(rank, world_size=world_size)
        assert ranks[rank]["read_bytes"] == sum(counts) > 0
        assert ranks[rank]["owned_bytes"] == sum(array.nbytes for array in arrays.values())


def test_info_needs_only_the_manifest(cli, small):
    shutil.rmtree("small/arrays")
    shutil.rmtree("small/index")
    assert "On 3 ranks" in cli("info", "small", "--world-size", 3).out


def save_flat(names):
    zckpt.save("flat", {name: np.zeros(2, np.float32) for name in names}, packed=True)


@pytest.mark.parametrize("command", ["info", "stats"])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("layer1", ["layer1.0.bn1.bias", "layer1.0.conv1.weight"]),
        ("layer1.", ["layer1.0.bn1.bias", "layer1.0.conv1.weight"]),
        ("layer1?", ["layer10.weight"]),
        ("*.bn1", ["layer1.0.bn1.bias"]),
        ("optim/fc", ["optim/fc.weight/step"]),
        ("a[0]", ["a[0].x"]),
        ("fc.weight", ["fc.weight"]),
        ("*c.weight", ["fc.weight"]),
    ],
)
def test_a_pattern_selects_as_in_a_load_unless_it_names_tensors_directly(cli, command, pattern, expected):
    layers = ["layer1.0.bn1.bias", "layer1.0.conv1.weight", "layer10.weight"]
    save_flat([*layers, "fc.weight", "fc.weight.scale", "optim/fc.weight/step", "a[0].x"])
    assert list(cli(command, "flat", pattern, "--json").json["tensors"]) == expected


def test_layers_are_listed_by_number_and_all_else_as_it_was_saved(cli):
    parts = ["conv1", "bn1", "conv2", "bn2"]
    saved = ["wte", *(f"h.{at}.{part}" for part in parts for at in (3, 10, 2)), "final"]
    expected = ["wte", *(f"h.{at}.{part}" for at in (2, 3, 10) for part in parts), "final"]
    save_flat(saved)
    zckpt.save("ones", {name: np.ones(2, np.float32) for name in saved}, packed=True)
    for line, status in (("info flat --all", 0), ("stats flat", 0), ("diff flat ones", 1)):
        assert [row[0] for row in cli(*line.split(), status=status).rows if row and row[0] in saved] == expected
    assert list(zckpt.open("flat")) == saved


def test_layers_fold_in_whatever_order_their_tensors_were_saved(cli):
    names = [f"h.{at}.{part}" for at in range(12) for part in ("attn.weight", "attn.bias", "mlp.weight", "norm")]
    save_flat(np.random.default_rng(0).permutation(names).tolist())
    assert ["h.{0..11}.", "48", "384", "B"] in cli("info", "flat").rows


def test_memory_order_and_an_optimizers_class_are_shown_and_are_no_difference(cli):
    weight = np.arange(24.0).reshape(2, 3, 4)
    zckpt.save("old", {"w": weight, "optims": [{"state": {}, "lr": 0.1}]})
    forgery = Forgery(shutil.copytree(Path("old"), Path("new")))
    [optim] = forgery.manifest["state"]["optims"]
    forgery.manifest["state"]["optims"] = [{"$": "dict", "class": "torch.optim.SGD", "value": list(optim.items())}]
    forgery.manifest["tensors"]["w"] |= {"order": [0, 2, 1], "placements": [0]}
    forgery.manifest["format_version"] = "1.9"
    forgery.write()

    data = cli("info", "new", "--json").json
    assert (data["classes"], data["tensors"]["w"]["order"]) == ({"optims/0": "torch.optim.SGD"}, [0, 2, 1])
    rows = cli("info", "new").rows
    assert ["optimizer", "optims/0:", "torch.optim.SGD"] in rows
    assert ["w", "float64[2,", "3,", "4]", "192", "B", "0,2,1"] in rows
    assert "axes 0, 2, 1 in memory" in cli("info", "new", "w").out
    assert cli("diff", "old", "new", "--json").json["equal_by_digest"] == 1
    for array in (np.asarray(zckpt.open("new")["w"]), zckpt.open("new").read_rank(0)["w"]):
        assert array.flags.c_contiguous
        assert np.array_equal(array, weight)
