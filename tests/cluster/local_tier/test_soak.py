"""A short soak, and that its checks can fail."""

import re
import shutil

import pytest

import zckpt
from benchmarks.soak import SoakError
from tests.cluster.local_tier.soak_checks import History, require_two_copies
from tests.cluster.local_tier.soak_job import digest, state_of, values
from tests.cluster.test_long_runs import python


def test_a_short_soak_finds_no_loss_or_mix(tmp_path):
    options = ["--rounds", 24, "--rounds-per-run", 8, "--seed", 1, "--directory", tmp_path]
    report = python("-m", "tests.cluster.local_tier.soak", *options)
    assert re.search(r"24 rounds .*a node [a-z ]+: [1-9].*: no loss or mix", report)


def saved(step, branch):
    return [{"event": kind, "rank": 0, "step": step, "branch": branch} for kind in ("saving", "acknowledged")]


def restored(step, branch, holding=None):
    found = {"step": step, "stamp": [step, branch], "own": None, "digest": digest(values(*holding or (step, branch)))}
    return [{"event": "restored", "rank": 0, "saved_on": 2, "warnings": [], **found}]


ROLLBACK = [{"event": kind, "rank": 0, "step": 1, "branch": 0} for kind in ("rolling back", "rolled back")]


@pytest.mark.parametrize(
    ("events", "problem"),
    [
        (restored(1, 0), "step 2 was lost"),
        (restored(2, 0, holding=(2, 1)), "mixed values"),
        (ROLLBACK + restored(2, 0), "abandoned save"),
        (ROLLBACK[:1] + saved(2, 1) + restored(2, 0), "abandoned save"),
    ],
)
def test_the_soak_notices_a_lost_mixed_or_abandoned_step(events, problem):
    history = History()
    history.follow(saved(1, 0) + saved(2, 0) + restored(2, 0), size=1)
    with pytest.raises(SoakError, match=problem):
        history.follow(events, size=1)


def test_the_soak_notices_a_file_with_one_intact_copy(tmp_path):
    nodes, history = [tmp_path / "a", tmp_path / "b"], History()
    history.follow(saved(1, 0), size=1)
    zckpt.save(nodes[0] / "step_00000001", state_of(values(1, 0), [1, 0], 0, 1), step=1)
    shutil.copytree(*nodes)
    require_two_copies(nodes, history)
    (nodes[1] / "step_00000001/arrays/bias/c.0").write_bytes(b"")
    with pytest.raises(SoakError, match="two intact copies"):
        require_two_copies(nodes, history)
