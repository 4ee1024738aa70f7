"""Rank lists: long, regular sequences of ranks, stored as a few arithmetic runs."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, TypeAlias

from msgspec import Meta

from zckpt.format.limits import MAX_RANKS, Positive, Size

# (first, step, count, repeat): `count` ranks from `first` on, `step` apart, each given `repeat` times.
Run: TypeAlias = tuple[Size, Annotated[int, Meta(ge=-MAX_RANKS, le=MAX_RANKS)], Positive, Positive]
Runs: TypeAlias = tuple[Run, ...]


def encode_ranks(ranks: Iterable[int]) -> Runs:
    runs: list[list[int]] = []
    for rank, copies in itertools.groupby(ranks):
        repeat = len(list(copies))
        if runs and runs[-1][3] == repeat:
            first, step, count, _ = run = runs[-1]
            if count == 1 or rank == first + step * count:
                run[1:3] = (rank - first) // count, count + 1
                continue
        runs.append([rank, 0, 1, repeat])
    return tuple((first, step, count, repeat) for first, step, count, repeat in runs)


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

    def positions(self, rank: int) -> Iterator[int]:
        for start, (first, step, count, repeat) in zip(self._starts, self._runs, strict=False):
            if step == 0:
                if first == rank:
                    yield from range(start, start + count * repeat)
            elif (rank - first) % step == 0 and 0 <= (term := (rank - first) // step) < count:
                yield from range(start + term * repeat, start + (term + 1) * repeat)

    def __contains__(self, rank: int) -> bool:
        return next(self.positions(rank), None) is not None

    def all_below(self, bound: int) -> bool:
        return all(first < bound and 0 <= first + step * (count - 1) < bound for first, step, count, _ in self._runs)
