"""One rank's `PerRank` under a name that another rank uses for something else. No rank can see that alone."""

import numpy as np
import pytest

import zckpt
from tests.engine.samples import save_on_threads
from zckpt import PerRank
from zckpt.errors import UnsupportedValueError

ARRAY = np.arange(2)


@pytest.mark.parametrize("replicas", ["compare", "lowest"])
@pytest.mark.parametrize(
    "values",
    [
        [ARRAY, PerRank(1)],
        [PerRank(1), ARRAY],
        [1, PerRank(2)],
        [PerRank(ARRAY), [ARRAY + 1] * 3, PerRank(ARRAY + 2)],
    ],
)
def test_a_value_is_per_rank_on_all_ranks_or_on_none(values, replicas, tmp_path):
    with pytest.raises(zckpt.ReplicaMismatchError, match=r"'x' differs between ranks: .* on every rank that has it"):
        save_on_threads(tmp_path / "c", [{"x": value} for value in values], replicas=replicas)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "states",
    [
        [{"a/0": ARRAY}, {"a": [PerRank(1)]}],
        [{"a/0": PerRank(1)}, {"a": [PerRank(2)]}],
        [{"a": {0: PerRank(1)}}, {"a": {"0": PerRank(2)}}],
        [{"a": PerRank(ARRAY)}, {"a/0": PerRank(2)}],
    ],
)
def test_other_keys_that_make_the_same_name_are_refused(states, tmp_path):
    with pytest.raises(UnsupportedValueError, match="The ranks use the name 'a/0' for two entries"):
        save_on_threads(tmp_path / "c", states)
    assert not list(tmp_path.iterdir())


def test_lowest_drops_a_later_ranks_placeholder_for_a_per_rank_value(tmp_path):
    save_on_threads(tmp_path / "c", [{"x": PerRank(7)}, {"x": None}], replicas="lowest")
    assert zckpt.open(tmp_path / "c").state["x"][0] == 7
