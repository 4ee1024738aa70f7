"""Buffers that differed between ranks, in the commands and in `zckpt.open`."""

import dataclasses
import json
from unittest import mock

import numpy as np
import pytest

import zckpt
from tests.engine.samples import save_on_threads
from zckpt.engine.state.tensors import describe_array

COPY = "zckpt.rank_copies/scale/1"


def save_scales(path, *scales):
    """Each rank has a buffer `scale` with its own elements, or none."""

    def as_buffer(*args):
        tensor = describe_array(*args)
        return tensor and dataclasses.replace(tensor, keeps_rank_copies=True)

    states = [{"w": np.ones(2)} | ({} if scale is None else {"scale": np.array(scale, float)}) for scale in scales]
    with mock.patch("zckpt.engine.state.adapter.describe_array", as_buffer):
        return save_on_threads(path, states)


def test_open_lists_the_state_and_read_rank_gives_each_rank_its_own():
    scales = [[1, 2], [3, 4, 5], None, [1, 2]]
    ckpt = zckpt.open(save_scales("c", *scales))
    assert sorted(ckpt) == sorted(ckpt.zarr().keys()) == ["scale", "w"]
    assert (len(ckpt), COPY in ckpt, ckpt["scale"][...].tolist()) == (2, False, [1, 2])
    assert "rank_copies" not in json.dumps(ckpt.references())
    shares = [ckpt.read_rank(rank) for rank in range(4)]
    assert [share["scale"].tolist() if "scale" in share else None for share in shares] == scales
    assert all(set(share) <= set(ckpt) for share in shares)
    with pytest.warns(RuntimeWarning, match="differed between the ranks.*'scale'"):
        assert ckpt.read_rank(0, world_size=1)["scale"].tolist() == [1, 2]


def test_info_shows_the_copies_with_their_tensor(cli):
    save_scales("c", [1], [2], [1])
    tensors = cli("info", "c", "--json").json["tensors"]
    assert list(tensors) == ["w", "scale"]
    held = [{"tensor": "scale", "ranks": [0, 2]}, {"tensor": COPY, "ranks": [1]}]
    assert tensors["scale"]["rank_copies"] == [COPY]
    assert cli("info", "c", "scale", "--json").json["tensors"]["scale"]["held"] == held
    assert ["scale", "float64[1]", "8", "B", "by", "rank"] in cli("info", "c").rows
    assert ["1", COPY, "float64[1]"] in cli("info", "c", "scale").rows
    assert cli("info", "c", COPY).rows[0] == [COPY]


def test_stats_and_verify_see_every_ranks_value(cli, tmp_path):
    save_scales("c", [1], [np.nan])
    found = cli("stats", "c", "scale", "--json").json["tensors"]
    assert {name: one["nan"] for name, one in found.items()} == {"scale": 0, COPY: 1}
    (tmp_path / "c/arrays" / COPY / "c.0").unlink()
    assert COPY in cli("verify", "c", status=1).out


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([[1], [2], [2], [1]], {}),
        ([[1], [2], [1], [2]], {"scale on rank 2": [2, 1], "scale on rank 3": [1, 2]}),  # the same arrays are stored
        ([[1], [1], [1], [1]], {"scale on rank 1": [2, 1]}),
        ([[1], [2], [7]], {"scale": None, "scale on rank 2": [2, 7]}),
    ],
)
def test_diff_compares_what_each_rank_held(cli, other, expected):
    save_scales("a", [1], [2], [2], [1])
    zckpt.reshard("a", "resharded", world_size=2)
    save_scales("b", *other)
    status = 1 if expected else 0
    found = cli("diff", "resharded", "b", "--json", status=status).json["differences"]
    assert {one["name"]: one.get("at") for one in found} == expected
    assert all(f"{name}: " in cli("diff", "a", "b", status=status).out for name in expected)


def test_a_name_in_diff_covers_its_rank_copies(cli):
    save_scales("a", [1], [2])
    save_scales("b", [1], [3])
    (found,) = cli("diff", "a", "b", "scale", "--sort", "change", "--json", status=1).json["differences"]
    assert (found["name"], found["relative_change"]) == ("scale on rank 1", 0.5)
    cli("diff", "a", "b", "w")


def test_average_goes_rank_by_rank_or_warns_that_it_cannot(cli):
    save_scales("a", [1], [10, 20])
    save_scales("b", [3], [30, 40])
    save_scales("three", [5], [6], [7])
    assert not cli("average", "mean", "a", "b").err
    assert [zckpt.open("mean").read_rank(rank)["scale"].tolist() for rank in range(2)] == [[2], [20, 30]]
    assert "lowest rank's: 'scale'" in cli("average", "mixed", "a", "three").err
    assert cli("stats", "mixed", "scale").rows[1:3] == [["scale", "3", "3", "0", "0", "3", "0", "3"], []]
    assert zckpt.verify("mixed").ok
