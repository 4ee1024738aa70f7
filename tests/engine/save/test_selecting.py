"""`include` and `exclude` on saves, without torch."""

import dataclasses
import os
import threading

import numpy as np
import pytest

import zckpt
from tests.engine.samples import save_on_threads
from tests.support.disk import skip_fsync
from tests.support.sharing import chunk_files

TIED = np.arange(4.0)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    skip_fsync(monkeypatch)


class Table:
    def __init__(self, **contents):
        self.contents = contents

    def state_dict(self):
        return dict(self.contents)

    def load_state_dict(self, contents):
        self.contents = contents


@dataclasses.dataclass
class Job:
    weights: np.ndarray
    token: object


def sample():
    return {
        "model": {"embed.weight": TIED, "body.weight": np.ones(2), "head.weight": TIED, "head.bias": np.zeros(1)},
        "table": Table(seen=np.arange(3), count=3),
        "own": zckpt.PerRank({"position": 1, "order": np.arange(2)}),
        "step": 7,
    }


def names(value, prefix=""):
    if not isinstance(value, dict):
        return [prefix[:-1]]
    return [name for key, item in value.items() for name in names(item, f"{prefix}{key}/")]


@pytest.mark.parametrize(
    ("options", "expected", "arrays"),
    [
        ({"include": "model/head"}, ["model/head.weight", "model/head.bias"], 2),
        ({"include": ["step", "table/count"]}, ["table/count", "step"], 0),
        ({"include": "*.weight", "exclude": "*/body"}, ["model/embed.weight", "model/head.weight"], 1),
        ({"exclude": ["model", "own"]}, ["table/seen", "table/count", "step"], 1),
        ({"include": "own"}, ["own"], 1),
    ],
)
def test_only_what_the_patterns_choose_is_written(tmp_path, options, expected, arrays):
    zckpt.save(tmp_path / "c", sample(), **options)
    assert names(dict(zckpt.open(tmp_path / "c").state)) == expected
    assert len([file for file in chunk_files(tmp_path / "c") if file.is_file()]) == arrays
    assert zckpt.verify(tmp_path / "c").problems == []


def test_a_tied_tensor_is_kept_under_the_name_that_is_left(tmp_path):
    zckpt.async_save(tmp_path / "c", sample(), exclude="model/embed").result()
    assert zckpt.open(tmp_path / "c")["model/head.weight"][...].tolist() == TIED.tolist()


def test_a_load_takes_the_same_patterns_and_without_them_names_what_is_missing(tmp_path):
    with zckpt.CheckpointManager(tmp_path) as run:
        run.save(1, sample(), exclude="model/body")
        state = {"model": {name: np.full_like(array, 9) for name, array in sample()["model"].items()}}
        with pytest.raises(zckpt.StateMismatchError, match=r"model/body\.weight: missing"):
            run.restore(state)
        run.restore(state, exclude="model/body")
    np.testing.assert_equal(state["model"], sample()["model"] | {"body.weight": np.full(2, 9.0)})


@pytest.mark.parametrize("options", [{"include": "*/weights"}, {"exclude": ["lock", "*/token", "own"]}])
def test_what_is_left_out_need_not_be_fit_to_save(tmp_path, options):
    lock = threading.Lock()
    state = {"own": zckpt.PerRank([lock]), "lock": lock, "job": Job(TIED, lock), "table": Table(token=lock, weights=1)}
    zckpt.save(tmp_path / "c", state, **options)
    assert zckpt.open(tmp_path / "c")["job/weights"][...].tolist() == TIED.tolist()
    assert b"token" not in (tmp_path / "c/manifest.json").read_bytes()


@pytest.mark.parametrize(
    "holder", [lambda bad: Table(weights=bad), lambda bad: Job(bad, 0), lambda bad: {"weights": zckpt.PerRank(bad)}]
)
def test_what_is_chosen_and_cannot_be_saved_is_never_dropped(tmp_path, holder):
    with pytest.raises(zckpt.CheckpointError, match=r"Cannot save 'bad/weights.*lock"):
        zckpt.save(tmp_path / "c", {"good": {"weights": TIED}, "bad": holder(threading.Lock())}, include="*/weights")


def test_an_excluded_entry_at_the_top_is_not_asked_for_its_state(tmp_path):
    table = Table()
    table.state_dict = lambda: pytest.fail("it was asked")
    zckpt.save(tmp_path / "c", {"table": table, "step": 1}, exclude="table")
    assert dict(zckpt.open(tmp_path / "c").state) == {"step": 1}


def test_the_items_of_a_list_keep_their_places(tmp_path):
    zckpt.save(tmp_path / "c", {"parts": ({"a": 1}, {"b": 2}), "sizes": [1, 2]}, include="*/b")
    assert dict(zckpt.open(tmp_path / "c").state) == {"parts": ({}, {"b": 2})}
    with pytest.raises(zckpt.CheckpointError, match="'sizes/0' cannot be left out"):
        zckpt.save(tmp_path / "d", {"sizes": [1, 2]}, exclude="sizes/0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["step", "modle"]}, r"include has \['modle'\], which nothing in the state matches"),
        ({"include": "own/position"}, "which nothing in the state matches"),
        ({"include": []}, "nothing would be saved"),
        ({"exclude": "*"}, "nothing would be saved"),
        ({"exclude": True}, "nothing would be saved"),
        ({"exclude": [1]}, "Pass a pattern"),
    ],
)
def test_patterns_that_would_lose_the_state_are_refused(tmp_path, options, message):
    with pytest.raises(zckpt.CheckpointError, match=message):
        zckpt.save(tmp_path / "c", sample(), **options)
    assert os.listdir(tmp_path) == []


def test_an_exclude_that_matches_nothing_is_logged(tmp_path, caplog):
    zckpt.save(tmp_path / "c", sample(), exclude=["step", "modle"])
    assert "exclude has ['modle']" in caplog.text


def test_a_pattern_may_match_on_one_rank_alone(tmp_path):
    stages = [{"model": {"first": TIED}, "noise": 0}, {"model": {"second": TIED, "third": np.ones(1)}, "noise": 1}]
    save_on_threads(tmp_path / "c", stages, include="model/second")
    assert names(dict(zckpt.open(tmp_path / "c").state)) == ["model/second"]
