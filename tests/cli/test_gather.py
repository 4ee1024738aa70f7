"""`zckpt gather`, and the other commands on a node's folder. The folders are cut from ordinary checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.support import places
from tests.support.places import each_encoding
from zckpt.engine.tier.ledger import LEDGER, Entry, Ledger, write_ledger
from zckpt.engine.tools.transfer import Transfer
from zckpt.storage import locate

place = places.place
NODES = ["node0", "node1", "node2"]
BLOCK = 256 << 10


def weights(seed):
    return np.random.default_rng(seed).random((6, 40_000))  # each writer's chunk has three blocks


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def spread(step, seed, nodes=NODES, **encoding):
    """Put writer N's files on nodes N and N + 1, if those are among `nodes`. The whole checkpoint is `whole<seed>`."""
    whole = Path(f"whole{seed}")
    zckpt.save(f"single{seed}", {"w": weights(seed)}, step=step, **encoding)
    zckpt.reshard(f"single{seed}", whole, world_size=3, axis=0, rechunk=True)
    for writer in range(3):
        part = f"index/{writer:05d}.json"
        chunks = {entry["file"] for entry in json.loads((whole / part).read_bytes())["arrays"]["arrays/w"]}
        for node in {NODES[writer], NODES[(writer + 1) % 3]} & set(nodes):
            for key in ("manifest.json", part, *chunks):
                target = Path(node, f"step_{step:08d}", key)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(whole / key, target)
    return Entry(step, json.loads((whole / "manifest.json").read_bytes())["id"])


def acknowledge(*entries, nodes=NODES, run="a", epoch=1, directory=None):
    for node in nodes:
        Path(node).mkdir(exist_ok=True)
        write_ledger(locate(node), Ledger(run, directory, epoch, 0, entries, saves=len(entries)))


def flip(path, at=0):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    Path(path).write_bytes(data)


def said(text):
    return " ".join(text.split())


@each_encoding
def test_any_two_of_three_nodes_give_the_very_files_of_the_newest_step(cli, encoding):
    acknowledge(spread(1, 1, **encoding), spread(2, 2, **encoding))
    for lost in NODES:
        data = cli("gather", *(node for node in NODES if node != lost), f"without-{lost}", "--json").json
        assert (data["step"], data["damaged"], data["notes"]) == (2, [], [])
        assert files(f"without-{lost}") == files("whole2")
    assert "Gathered and verified step 1" in cli("gather", *NODES, "first", "--step", 1).out
    np.testing.assert_array_equal(zckpt.open("first")["w"][...], weights(1))


def test_damage_is_read_around_block_by_block_and_named(cli):
    acknowledge(spread(1, 1))
    flip("node0/step_00000001/arrays/w/c.0.0", 0)
    flip("node1/step_00000001/arrays/w/c.0.0", BLOCK)
    flip("node0/step_00000001/index/00002.json")
    flip("node2/step_00000001/manifest.json", 200)
    flip(f"node1/{LEDGER}", 100)
    data = cli("gather", *NODES, "out", "--json").json
    assert files("out") == files("whole1")
    damaged = ["node0/step_00000001/arrays/w/c.0.0", "node0/step_00000001/index/00002.json"]
    assert data["damaged"] == [str(Path(name).resolve()) for name in (*damaged, "node1/step_00000001/arrays/w/c.0.0")]
    assert ["node1" in data["notes"][0], "node2" in data["notes"][1]] == [True, True]


def test_a_step_that_cannot_be_made_whole_is_not_passed_over(cli):
    acknowledge(spread(1, 1), spread(2, 2))
    assert "index/00001.json, needed for 'the index', is in none" in said(cli("gather", "node0", "out", status=1).err)
    for node in NODES[:2]:
        flip(f"{node}/step_00000002/arrays/w/c.0.0", BLOCK)
    error = said(cli("gather", *NODES, "out", status=1).err)
    assert "Step 2 cannot be made whole" in error
    assert "--step 1" in error
    assert not [path for path in Path().iterdir() if "out" in path.name]


def test_what_a_node_kept_of_a_rolled_back_step_is_never_used(cli):
    first = spread(1, 1)
    acknowledge(first, spread(2, 2, ["node0"]), spread(3, 3, ["node0"]), nodes=["node0"])
    acknowledge(first, spread(2, 4, NODES[1:]), nodes=NODES[1:], epoch=2)
    assert "node0/step_00000002 is not used" in cli("gather", *NODES, "out", "--json").json["notes"][0]
    assert files("out") == files("whole4")
    assert "does not list step 3" in said(cli("gather", *NODES, "other", "--step", 3, status=1).err)


def test_two_runs_are_refused_unless_the_directory_tells_which_is_meant(cli):
    directory = str(Path("shared").resolve())
    acknowledge(spread(5, 1, ["node0"]), nodes=["node0"], run="b", epoch=9)
    acknowledge(spread(1, 2, NODES[1:]), nodes=[*NODES[1:], "shared"], directory=directory)
    assert "2 different runs" in said(cli("gather", *NODES, "out", status=1).err)
    cli("gather", *NODES, "shared", "out")
    assert files("out") == files("whole2")


def test_without_a_ledger_the_step_must_be_named(cli):
    spread(1, 1)
    assert "--step" in cli("gather", *NODES, "out", status=1).err
    assert "no ledger" in said(cli("gather", *NODES, "out", "--step", 1).out)
    assert files("out") == files("whole1")
    spread(1, 2, ["node0"])
    assert "different checkpoints" in said(cli("gather", *NODES, "other", "--step", 1, status=2).err)


def test_nothing_is_replaced_by_a_slip(cli):
    acknowledge(spread(1, 1), spread(2, 2))
    before = files("node2")
    cli("gather", *NODES, "--overwrite", status=1)  # DST is forgotten
    cli("gather", *NODES, "node2/step_00000001", "--overwrite", status=2)
    assert files("node2") == before
    assert "is one step" in said(cli("gather", "node0/step_00000001", "out", status=2).err)
    assert "no directory" in cli("gather", *NODES, "typo", "out", status=1).err
    cli("gather", *NODES, "out", "--step", 1)
    cli("gather", *NODES, "out", status=1)
    assert files("out") == files("whole1")
    cli("gather", *NODES, "out", "--overwrite")
    assert files("out") == files("whole2")


def test_an_interrupted_gather_is_taken_up_from_other_folders_and_trusts_nothing_that_it_left(cli, monkeypatch):
    acknowledge(spread(1, 1))
    real, written = Transfer.write_verified, []

    def write(self, file, *args):
        if len(written) == limit:
            raise OSError("interrupted")
        real(self, file, *args)
        written.append(file)

    monkeypatch.setenv("ZCKPT_THREADS", "1")
    monkeypatch.setattr(Transfer, "write_verified", write)
    limit = 2
    cli("gather", *NODES[:2], "out", status=1)
    assert not Path("out").exists()
    (left,) = Path().glob(f".*out*/**/{written[0]}")
    flip(left, BLOCK)
    limit = None
    cli("gather", *NODES[1:], "out")
    assert written[2:] == [written[0], "arrays/w/c.2.0"]
    assert files("out") == files("whole1")


def test_the_destination_may_be_an_object_store(cli, place, monkeypatch):
    for name, value in place.server.environment.items():
        monkeypatch.setenv(name, value)
    acknowledge(spread(1, 1))
    cli("gather", *NODES[1:], place.url)
    np.testing.assert_array_equal(zckpt.open(place.url, **place.options)["w"][...], weights(1))


def test_ls_shows_a_nodes_share_and_what_its_ledger_says(cli):
    acknowledge(spread(1, 1, ["node1"]), spread(2, 2))
    spread(3, 3)
    data = cli("ls", "node0", "--json").json
    assert data["node"] == {"directory": None, "steps": [1, 2], "absent": [1]}
    shares = [(one["step"], one["acknowledged"], one["parts_here"], one["part_count"]) for one in data["checkpoints"]]
    assert shares == [(2, True, [0, 2], 3), (3, False, [0, 2], 3)]
    text = said(cli("ls", "node0").out)
    for words in ("2 of 3", "zckpt gather", "step_00000003 is not in this node's ledger", "Step 1 is in the ledger"):
        assert words in text
    flip(f"node0/{LEDGER}", 100)
    assert LEDGER in cli("ls", "node0", "--json", status=1).json["problem"]


def test_prune_refuses_a_nodes_folder_but_not_the_runs_directory(cli):
    acknowledge(spread(1, 1), spread(2, 2), nodes=[*NODES, "shared"], directory=str(Path("shared").resolve()))
    before = files("node0")
    assert "one node's folder" in said(cli("prune", "node0", "--keep", 1, status=2).err)
    assert files("node0") == before
    for step in (1, 2):
        cli("gather", *NODES, f"shared/step_{step:08d}", "--step", step)
    assert "node" not in cli("ls", "shared", "--json").json
    assert cli("prune", "shared", "--keep", 1, "--json").json["removed"] == [1]


def test_readers_of_a_nodes_step_are_told_what_it_is(cli):
    acknowledge(spread(1, 1))
    step = "node0/step_00000001"
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"one node's folder.*zckpt gather"):
        zckpt.open(step)["w"][...]
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"one node's folder.*zckpt gather"):
        zckpt.load(step, {"w": weights(0)}, reshard=True)
    assert "zckpt gather" in said(cli("verify", step, status=1).out)
    Path("whole1/index/00001.json").unlink()
    assert "zckpt gather" not in said(cli("verify", "whole1", status=1).out)
