from hypothesis import given
from hypothesis import strategies as st

from zckpt.plan.new_copies import place_new_copies


@given(st.lists(st.sampled_from("xyz"), min_size=1, max_size=6), st.integers(1, 4), st.data())
def test_copies_stay_and_new_ones_go_to_as_many_machines_as_there_can_be(machines, copies, data):
    some_nodes = st.lists(st.sampled_from(range(len(machines))), unique=True)
    holders = dict(enumerate(data.draw(st.lists(some_nodes, max_size=8))))
    held = place_new_copies(holders, machines, copies)
    for writer, before in holders.items():
        after = [node for node, writers in enumerate(held) if writer in writers]
        assert set(before) <= set(after)
        assert len(after) == max(len(before), min(copies, len(machines)))
        most = len({machines[node] for node in before}) + len(after) - len(before)
        assert len({machines[node] for node in after}) == min(most, len(set(machines)))


def test_a_node_that_takes_the_place_of_a_lost_one_gets_what_that_had():
    held = place_new_copies({0: [0], 1: [2], 2: [2, 3], 3: [3, 0]}, ["a", "new", "c", "d"], 2)
    assert held == [[0, 3], [0, 1], [1, 2], [2, 3]]
