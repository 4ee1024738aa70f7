"""Where the local tier puts the further copies of each rank's files.

The nodes stand in a ring, those of one machine side by side, and a node's copies lie at even distances around it. So
each node holds as many as it sends, and they are far from their origin. A place on a machine that has a copy already
is passed over, as long as some machine has none.
"""

from collections.abc import Sequence


def partner_nodes(machines: Sequence[str], copies: int) -> list[list[int]]:
    """For each node, given by its machine, the other nodes that hold its files: `copies - 1`, or all there are."""
    count = len(machines)
    copies = min(copies, count)
    turns = {machine: turn for turn, machine in enumerate(dict.fromkeys(machines))}
    ring = sorted(range(count), key=lambda node: turns[machines[node]])

    def holders_from(start: int) -> list[int]:
        holders = [ring[start]]
        for copy in range(1, copies):
            used = {machines[node] for node in holders}
            barred = used if len(used) < len(turns) else set()
            first = start + copy * count // copies
            onward = (ring[(first + offset) % count] for offset in range(count))
            holders.append(next(node for node in onward if node not in holders and machines[node] not in barred))
        return holders

    partners = {node: others for node, *others in map(holders_from, range(count))}
    return [partners[node] for node in range(count)]


def partner_ranks(nodes: Sequence[Sequence[int]], machines: Sequence[str], copies: int) -> dict[int, list[int]]:
    """For each rank, the ranks that receive its files: one on each partner node. `nodes` has each node's ranks."""
    found = {}
    for ranks, partners in zip(nodes, partner_nodes(machines, copies), strict=True):
        for place, rank in enumerate(ranks):
            found[rank] = [nodes[partner][place % len(nodes[partner])] for partner in partners]
    return found
