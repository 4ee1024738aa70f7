"""Rank lists: long, regular sequences of ranks, stored as a few arithmetic runs.

The run (first, step, count, repeat) stands for `count` ranks from `first` on, `step` apart, each given `repeat` times.
So (4, 2, 3, 2) is 4, 4, 6, 6, 8, 8.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, TypeAlias

from msgspec import Meta

from zckpt.format.limits import MAX_RANKS, Positive, Size

Run: TypeAlias = tuple[Size, Annotated[int, Meta(ge=-MAX_RANKS, le=MAX_RANKS)], Positive, Positive]
Runs: TypeAlias = tuple[Run, ...]


def encode_ranks(ranks: Iterable[int]) -> Runs:
    """The runs of a sequence. Each rank, with its repeats, extends the last run if it can."""
    runs: list[Run] = []
    for rank, copies in itertools.groupby(ranks):
        repeat = len(list(copies))
        if runs:
            first, step, count, last_repeat = runs[-1]
            if count == 1:  # a run's second rank sets its step
                step = rank - first
            if repeat == last_repeat and rank == first + step * count:
                runs[-1] = (first, step, count + 1, repeat)
                continue
        runs.append((rank, 0, 1, repeat))
    return tuple(runs)


class RankList:
    """Random access to runs, without expanding them."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._starts = [0, *itertools.accumulate(count * repeat for _, _, count, repeat in runs)]
        self.length = self._starts[-1]

    def __getitem__(self, position: int) -> int:
        run = bisect.bisect_right(self._starts, position) - 1
        first, step, _, repeat = self._runs[run]
        return first + step * ((position - self._starts[run]) // repeat)

    def __iter__(self) -> Iterator[int]:
        for first, step, count, repeat in self._runs:
            for term in range(count):
                yield from itertools.repeat(first + step * term, repeat)

    def __contains__(self, rank: int) -> bool:
        return next(self.positions(rank), None) is not None

    def positions(self, rank: int) -> Iterator[int]:
        """Where a rank appears, ascending."""
        for start, (first, step, count, repeat) in zip(self._starts, self._runs, strict=False):
            if step == 0:
                if first == rank:
                    yield from range(start, start + count * repeat)
                continue
            term, remainder = divmod(rank - first, step)
            if remainder == 0 and 0 <= term < count:
                yield from range(start + term * repeat, start + (term + 1) * repeat)

    def counts(self) -> Counter[int]:
        """How often each rank appears."""
        counts: Counter[int] = Counter()
        for first, step, count, repeat in self._runs:
            if step == 0:
                counts[first] += count * repeat
            else:
                counts.update(dict.fromkeys(range(first, first + step * count, step), repeat))
        return counts

    def all_below(self, bound: int) -> bool:
        """Whether every rank is at least 0 and less than `bound`."""
        return all(first < bound and 0 <= first + step * (count - 1) < bound for first, step, count, _ in self._runs)
