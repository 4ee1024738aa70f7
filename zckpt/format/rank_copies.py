"""Rank copies (format 1.1): the values that different ranks held under one name, where nothing keeps them in step.

A module's buffer, such as a scale for each of the rank's own experts, has the same name on every rank. If the ranks
hold the same dtype, shape and bytes, it is stored once and nothing here applies. Otherwise:

- The tensor under the ordinary name is that of the lowest rank that holds the name. A 1.0 reader sees only this one.
- Each other distinct value is a *copy*: an ordinary record in `tensors`, with its own dtype, shape, layout, chunks
  and digests, to which no node refers. Ranks with equal values share one copy.
- The manifest's optional member `rank_copies`, absent if it would be empty, says who held what:

      "rank_copies": {"model/scale": {"world_size": 4, "held": [
          {"tensor": "model/scale", "ranks": [[0, 2, 2, 1]]},
          {"tensor": "zckpt.rank_copies/model/scale/1", "ranks": [[1, 2, 2, 1]]}]}}

Each key of `rank_copies` is an ordinary name. Tied names have an entry each, and their copies may be tied too.
`world_size`, from 1 to `MAX_RANKS`, is that of the save. An offline reshard changes the manifest's world size, but
keeps this member and the copies as they are. `ranks` is a rank list. A rank that did not hold the name, such as
another stage of a pipeline, is in no list. Unknown members of these objects are ignored.

A reader refuses the manifest as corrupt unless, in each entry:

- `held` is not empty, and the `tensor` of its first item is the entry's key;
- the `tensor` of every other item is not a key of `rank_copies`;
- every `tensor` is a key of `tensors`;
- every rank list has at least one rank, all of its ranks are below `world_size`, and the lists together have no more
  than `world_size` items.

A writer also lists no rank twice in an entry (a reader takes the first list that has it), orders `held` by lowest
rank, and names a copy `zckpt.rank_copies/NAME/RANK` after the lowest rank that held it. A reader relies on neither the
order nor the names.

In a load, a rank reads the `tensor` that it is listed with, if the job has `world_size` ranks. Otherwise it reads the
tensor under the ordinary name, and should warn that the saved ranks had different values.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from zckpt.format.limits import MAX_RANKS
from zckpt.format.ranks import RankList, Runs

PREFIX = "zckpt.rank_copies"


class Held(Struct, frozen=True):
    """A saved tensor, and the ranks whose value it is."""

    tensor: str
    ranks: Runs


class RankCopies(Struct, frozen=True):
    """What the ranks of one save held under one name."""

    world_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    held: tuple[Held, ...]


class Choice(NamedTuple):
    """What one rank reads for a name."""

    #: A key of the manifest's `tensors`.
    tensor: str
    #: Whether the saved ranks had different values and none is this rank's, so that `tensor` is the lowest rank's.
    has_unusable_copies: bool


def choose(rank_copies: Mapping[str, RankCopies], name: str, rank: int, world_size: int) -> Choice:
    """The tensor that a rank of a job with `world_size` ranks reads for the saved `name`."""
    if name not in rank_copies:
        return Choice(name, has_unusable_copies=False)
    if rank_copies[name].world_size == world_size:
        for held in rank_copies[name].held:
            if rank in RankList(held.ranks):
                return Choice(held.tensor, has_unusable_copies=False)
    return Choice(name, has_unusable_copies=True)


def copy_names(rank_copies: Mapping[str, RankCopies]) -> set[str]:
    """The tensors that are copies, and so no entries of the state."""
    return {held.tensor for entry in rank_copies.values() for held in entry.held[1:]}


def check_rank_copies(rank_copies: Mapping[str, RankCopies], tensors: Collection[str]) -> None:
    """Raise ValueError if an entry breaks one of the reader's rules."""
    for name, entry in rank_copies.items():
        names = [held.tensor for held in entry.held]
        if names[:1] != [name] or any(copy in rank_copies for copy in names[1:]):
            raise ValueError(f"the rank copies of {name!r} do not list that tensor first, and then only copies")
        if not all(one in tensors for one in names):
            raise ValueError(f"the rank copies of {name!r} name a tensor that is not in the table of tensors")
        lists = [RankList(held.ranks) for held in entry.held]
        are_ranks = all(ranks.length and ranks.all_below(entry.world_size) for ranks in lists)
        if not are_ranks or sum(ranks.length for ranks in lists) > entry.world_size:
            raise ValueError(f"the rank copies of {name!r} do not share out {entry.world_size} ranks")
