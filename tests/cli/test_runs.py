import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.cli.files import contents, flip
from tests.engine.run.runs import Pinned
from zckpt.storage import locate

LOSSES = {10: 3.0, 20: 1.0, 30: 9.0, 40: 2.0, 50: float("nan"), 60: 4.0}
ABANDONED = f".step_00000070.zckpt-{'0' * 32}"


def at(step):
    return f"run/step_{step:08d}"


def steps():
    return zckpt.CheckpointManager("run").steps()


@pytest.fixture(autouse=True)
def _run(_plain_surroundings):
    for step, loss in LOSSES.items():
        zckpt.save(at(step), {"x": np.full(4, step)}, step=step, metadata={"loss": loss})


def test_ls_lists_steps_in_order_with_what_else_is_there(cli):
    zckpt.save("run/final", {}, step=61)
    os.rename(at(60), f"{at(60)}.corrupt-0a1b")
    os.makedirs(f"run/{ABANDONED}/data")
    os.mkdir("run/logs")
    data = cli("ls", "run", "--json").json
    assert [one["step"] for one in data["checkpoints"]] == [61, 10, 20, 30, 40, 50, 60]
    assert [one["set_aside"] for one in data["checkpoints"]] == [None] * 6 + ["corrupt"]
    assert data["unfinished"] == [ABANDONED]
    shown = cli("ls", "run")
    assert [*shown.rows[2][:5], shown.rows[2][-1]] == ["step_00000010", "1", "1", "32", "B", "loss=3"]
    assert "Set aside: step_00000060.corrupt-0a1b" in shown.out


def test_ls_reports_an_unreadable_manifest_and_lists_the_rest(cli):
    flip(f"{at(20)}/manifest.json")
    os.remove(f"{at(30)}/manifest.json")
    found = cli("ls", "run", "--json", status=1).json["checkpoints"]
    assert [bool(one["problem"]) for one in found] == [False, True, True, False, False, False]
    assert ["step_00000020", "unreadable"] in cli("ls", "run", status=1).rows


def test_ls_tells_an_empty_directory_from_a_missing_one_and_from_a_checkpoint(cli):
    os.mkdir("empty")
    assert "no checkpoints" in cli("ls", "empty").out
    assert "no directory" in cli("ls", "nowhere", status=1).err
    assert "zckpt info" in cli("ls", at(10), status=2).err


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--keep 2", [50, 60]),
        ("--keep 9", list(LOSSES)),
        ("--keep 1 --keep-every 20", [20, 40, 60]),
        ("--keep 1 --keep-best loss", [20, 60]),
        ("--keep 1 --keep-best loss --best max", [30, 60]),
    ],
)
def test_prune_keeps_what_was_asked_for_and_a_dry_run_foretells_it(cli, flags, kept):
    before = contents("run")
    rehearsal = cli("prune", "run", *flags.split(), "--dry-run", "--json").json
    assert contents("run") == before
    assert cli("prune", "run", *flags.split(), "--json").json == rehearsal | {"dry_run": False}
    assert steps() == rehearsal["kept"] == kept
    assert rehearsal["removed"] == sorted(LOSSES.keys() - kept)


def test_prune_never_removes_the_newest_good_checkpoint(cli):
    flip(f"{at(60)}/arrays/x/c.0")
    os.remove(f"{at(50)}/manifest.json")
    before = contents("run")
    assert ["damaged", "step_00000060"] in cli("prune", "run", "--keep", 1, "--dry-run", status=1).rows
    assert contents("run") == before
    assert cli("prune", "run", "--keep", 1, "--json", status=1).json["kept"] == [40]
    assert steps() == [40, 50, 60]


def test_damaged_checkpoints_count_neither_as_kept_nor_as_best(cli):
    os.remove(f"{at(50)}/arrays/x/c.0")
    flip(f"{at(20)}/arrays/x/c.0")
    data = cli("prune", "run", "--keep", 2, "--keep-best", "loss", "--json", status=1).json
    assert (data["kept"], [one["step"] for one in data["damaged"]]) == ([40, 60], [20, 50])


def test_prune_removes_nothing_where_all_is_damaged(cli):
    for step in LOSSES:
        flip(f"{at(step)}/arrays/x/c.0")
    cli("prune", "run", "--keep", 1, "--json", status=1)
    assert steps() == list(LOSSES)


def test_prune_spares_what_the_newest_step_links_to(cli):
    shutil.rmtree(at(60))
    os.symlink("step_00000010", at(60))
    cli("prune", "run", "--keep", 1)
    assert steps() == [10, 60]
    assert zckpt.verify(at(60)).ok


@pytest.mark.parametrize("flags", ["", "--keep 0", "--keep 1 --keep-best los", "--keep 1 --best max"])
def test_a_slip_in_the_flags_removes_nothing(cli, flags):
    cli("prune", "run", *flags.split(), status=2)
    assert steps() == list(LOSSES)


def test_prune_clears_abandoned_attempts_but_no_live_one_and_nothing_foreign(cli):
    os.makedirs(f"run/{ABANDONED}/data")
    os.mkdir("run/step_00000001")
    Path("run/step_00000001/notes.txt").write_text("mine")
    zckpt.save("run/final", {})
    live = locate(at(80)).begin("1" * 32, overwrite=False)
    try:
        assert len(cli("prune", "run", "--keep", 1, "--dry-run", "--json").json["unfinished"]) == 2
        data = cli("prune", "run", "--keep", 1, "--json").json
        assert (data["cleared"], len(data["unfinished"])) == ([ABANDONED], 1)
        assert sorted(os.listdir("run")) == [*data["unfinished"], "final", "step_00000001", "step_00000060"]
    finally:
        live.abort()


def test_prune_says_which_checkpoints_it_ignores_for_their_names(cli):
    for name in ("checkpoint-10", "checkpoint-9", "step-3"):
        zckpt.save(f"other/{name}", {})
    shown = " ".join(cli("prune", "other", "--keep", 1, "--dry-run").out.split())
    assert "Ignored 3 checkpoints (checkpoint-9, checkpoint-10, step-3)" in shown
    assert "would stay" not in shown
    ignored = cli("prune", "other", "--keep", 1, "--json").json["ignored"]
    assert sorted(ignored) == sorted(os.listdir("other")) == ["checkpoint-10", "checkpoint-9", "step-3"]


def test_prune_names_a_step_that_cannot_be_removed_and_removes_the_others(cli):
    with Pinned("run", 10).watching():
        data = cli("prune", "run", "--keep", 1, "--json", status=1).json
    assert ([one["step"] for one in data["unremovable"]], data["removed"]) == ([10], [20, 30, 40, 50])
    assert steps() == [10, 60]
