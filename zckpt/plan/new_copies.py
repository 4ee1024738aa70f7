"""Where a step's files get new copies, after some were lost. Copies that exist stay where they are."""

from collections import Counter
from collections.abc import Mapping, Sequence


def place_new_copies(holders: Mapping[int, Sequence[int]], machines: Sequence[str], copies: int) -> list[list[int]]:
    """For each node, the writers whose files it is to hold: those that it has, and those that it is to get.

    `holders` has the nodes that hold each writer's files now, and `machines` has each node's machine. A new copy goes
    to a machine that has none if there is one, and then to the node that holds least.
    """
    held: list[list[int]] = [[] for _ in machines]
    for writer, nodes in holders.items():
        for node in nodes:
            held[node].append(writer)
    for writer in sorted(holders):
        nodes = list(holders[writer])
        while len(nodes) < min(copies, len(machines)):
            on_machine = Counter(machines[node] for node in nodes)
            free = (node for node in range(len(machines)) if node not in nodes)
            *_, chosen = min((on_machine[machines[node]], len(held[node]), node) for node in free)
            nodes.append(chosen)
            held[chosen].append(writer)
    return [sorted(writers) for writers in held]
