from hypothesis import given
from hypothesis import strategies as st

from zckpt.format.ranks import RankList, encode_ranks


@given(st.lists(st.integers(0, 5), max_size=20))
def test_runs_answer_as_the_list_would(ranks):
    found = RankList(encode_ranks(ranks))
    assert list(found) == [found[at] for at in range(found.length)] == ranks
    for rank in range(7):
        assert list(found.positions(rank)) == [at for at, one in enumerate(ranks) if one == rank]
        assert found.all_below(rank) == all(one < rank for one in ranks)


def test_a_regular_sequence_is_one_run():
    assert encode_ranks(rank for rank in range(16_384, 0, -2) for _ in range(3)) == ((16_384, -2, 8192, 3),)
