"""Which rank sends which files, and which tries next if that one cannot. No I/O.

The unit is what one *writer* of the checkpoint wrote: its index part, and the files that the part lists. The ranks
that copy need not be those that saved, nor as many.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from zckpt.engine.ranks.votes import Failure


class Task(Struct, frozen=True, array_like=True):
    """Files of one writer that are to be sent."""

    writer: int
    #: None for the part and all its files.
    files: list[str] | None = None


class Unsent(Struct, frozen=True, array_like=True):
    """What a rank leaves for another, and why."""

    task: Task
    failure: Failure


def senders_from_shared(writers: Sequence[int], able: Sequence[int]) -> dict[int, list[int]]:
    """For each writer, the ranks to try in turn, where all see all files. Rank 0 makes up for any that fails."""
    load = Counter(dict.fromkeys(set(able).intersection(writers), 1))
    own = set(load)
    senders = {}
    for writer in writers:
        first = writer if writer in own else _take_least_busy(able, load)
        senders[writer] = list(dict.fromkeys([first, 0]))
    return senders


def senders_from_nodes(writers: Sequence[int], held: Mapping[int, Sequence[int]]) -> dict[int, list[int]]:
    """The same, where each rank sees only the writers' files that `held` lists. None may see a writer's."""
    holders: defaultdict[int, list[int]] = defaultdict(list)
    for rank, seen in held.items():
        for writer in seen:
            holders[writer].append(rank)
    load = Counter(writer for writer in writers if writer in holders[writer])
    senders: dict[int, list[int]] = {writer: [] for writer in writers}
    for writer in filter(holders.get, writers):
        first = writer if writer in holders[writer] else _take_least_busy(holders[writer], load)
        # Neighbours tend to share a node, and with it a damaged file. So the farthest rank is the second to try.
        others = sorted(set(holders[writer]) - {first}, key=lambda rank: (-abs(rank - first), rank))
        senders[writer] = [first, *others]
    return senders


def _take_least_busy(ranks: Sequence[int], load: Counter[int]) -> int:
    rank = min(ranks, key=load.__getitem__)
    load[rank] += 1
    return rank


class Rounds:
    """Hands out tasks, round after round, until all are done or one has no rank left to try it."""

    def __init__(self, senders: Mapping[int, Sequence[int]]) -> None:
        self._untried = {writer: list(ranks) for writer, ranks in senders.items()}

    def first(self) -> dict[int, list[Task]]:
        """Each rank's tasks. Every writer must have a sender."""
        return self._hand_out([Task(writer) for writer in self._untried])

    def after(self, unsent_by_rank: Sequence[Sequence[Unsent]]) -> dict[int, list[Task]]:
        """The tasks of the next round; none if all is sent. Raises the error of one that cannot be done."""
        tasks = []
        for rank, unsent in enumerate(unsent_by_rank):
            for one in unsent:
                if not self._untried[one.task.writer]:
                    where = f"On rank {rank}: " if rank else ""
                    raise Failure(one.failure.kind, where + one.failure.message).error()
                tasks.append(one.task)
        return self._hand_out(tasks)

    def _hand_out(self, tasks: Sequence[Task]) -> dict[int, list[Task]]:
        by_rank: dict[int, list[Task]] = {}
        for task in tasks:
            by_rank.setdefault(self._untried[task.writer].pop(0), []).append(task)
        return by_rank
