"""Votes among ranks that are threads. `tests/torch/ranks` has those that need processes."""

import msgspec
import numpy as np
import pytest

import zckpt
from tests.engine.samples import on_threads


class Point(msgspec.Struct, frozen=True):
    at: tuple[int, int]


def test_ballots_and_decisions_arrive_as_their_declared_types():
    def run(team):
        own = Point((team.rank, 1))
        return team.vote("v", lambda: own, lambda points: points[::-1], ballot=Point, decision=list[Point])

    assert on_threads(2, run) == [[Point((1, 1)), Point((0, 1))]] * 2


def test_a_ballot_of_another_type_fails_the_vote_on_all():
    def run(team):
        with pytest.raises(zckpt.CheckpointError, match="Expected `int`, got `str`"):
            team.vote("v", lambda: [0, "one"][team.rank], sum, ballot=int, decision=int)
        return team.each("next", lambda: team.rank)

    assert on_threads(2, run) == [0, 1]


def test_a_result_that_is_not_declared_stays_on_rank_0():
    unsendable = object()
    assert on_threads(2, lambda team: team.lead("l", lambda: unsendable)) == [unsendable, None]
    assert on_threads(2, lambda team: team.lead("l", lambda: team.rank + 5, decision=int)) == [5, 5]


def test_a_pool_gives_each_distinct_message_once_with_its_ranks():
    def run(team):
        return team.pool("p", lambda: ["all", f"half {team.rank % 2}", "all"], lambda found: found, message=str)

    found = [(one.message, one.ranks) for one in on_threads(3, run)[0]]
    assert found == [("all", [0, 1, 2]), ("half 0", [0, 2]), ("half 1", [1])]


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_failure_to_prepare_is_raised_on_all_by_the_vote_that_follows(culprit):
    def run(team):
        def both():
            own = team.prepare("p", lambda: 1 // (team.rank != culprit))
            team.pool("p", lambda: [own], len, message=int)

        with pytest.raises(zckpt.CheckpointError, match=f"On rank {culprit}: ZeroDivisionError during 'p'"):
            both()

    on_threads(3, run)


def test_an_oserror_of_the_users_own_code_is_not_blamed_on_storage(tmp_path):
    def fail(*_):
        return (tmp_path / "vocabulary").read_text()

    class Holder:
        def __init__(self, get=dict, put=len):
            self.state_dict, self.load_state_dict = get, put

    path = tmp_path / "c"
    zckpt.save(path, {"x": Holder(), "w": np.ones(1)})
    for call in (
        lambda: zckpt.save(tmp_path / "d", {"x": Holder(get=fail)}),
        lambda: zckpt.async_save(tmp_path / "d", {"x": Holder(get=fail)}),
        lambda: zckpt.load(path, {"x": Holder(get=fail)}),
        lambda: zckpt.load(path, {"x": Holder(put=fail)}),
        lambda: zckpt.load(path, {"w": np.ones(1)}, rename=fail),
    ):
        with pytest.raises(zckpt.CheckpointError, match=r"FileNotFoundError.*vocabulary.*test_team\.py") as caught:
            call()
        assert "Storage" not in str(caught.value)
    (tmp_path / "file").touch()
    with pytest.raises(zckpt.CheckpointError, match="Storage failed"):
        zckpt.save(tmp_path / "file/below/c", {})
