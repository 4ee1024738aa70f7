import collections

from hypothesis import given
from hypothesis import strategies as st

from zckpt.plan.copies import partner_nodes, partner_ranks


@given(st.lists(st.sampled_from("abcde"), min_size=1, max_size=12), st.integers(1, 5))
def test_copies_lie_on_distinct_nodes_and_on_as_many_machines_as_there_are(machines, copies):
    for node, partners in enumerate(partner_nodes(machines, copies)):
        holders = [node, *partners]
        assert len(holders) == len(set(holders)) == min(copies, len(machines))
        assert len({machines[one] for one in holders}) == min(copies, len(set(machines)))


@given(st.integers(3, 20), st.integers(1, 3), st.integers(2, 3))
def test_in_an_even_cluster_each_rank_receives_as_much_as_it_sends(machines, nodes_each, copies):
    count = machines * nodes_each
    nodes = [range(4 * node, 4 * node + 4) for node in range(count)]
    partners = partner_ranks(nodes, [str(node % machines) for node in range(count)], copies)
    received = collections.Counter(rank for receivers in partners.values() for rank in receivers)
    assert received == dict.fromkeys(range(4 * count), copies - 1)
