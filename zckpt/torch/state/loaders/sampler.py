"""A sampler whose position in an epoch does not depend on the number of ranks.

All ranks know one order of the whole dataset, and deal it out like cards. So once each of n ranks has taken m samples,
exactly the first n * m of that order are used up. That one number is the position. Any number of ranks can deal out
the rest.
"""

import os
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from zckpt.engine.results import warn
from zckpt.errors import StateMismatchError, UsageError


class Position(NamedTuple):
    """How far all ranks together have come, and in which order."""

    epoch: int
    #: How many samples of the epoch's order have been taken.
    taken: int
    length: int
    seed: int
    shuffle: bool

    @property
    def is_inside_epoch(self) -> bool:
        """Whether some samples have been taken, and some are left."""
        return 0 < self.taken < self.length

    def difference(self, own: "Position") -> str | None:
        """Why this saved position does not lie in a sampler's own order, if it does not."""
        differences = [
            f"{name} is {getattr(own, name)} and was {getattr(self, name)}"
            for name in ("length", "seed", "shuffle")
            if getattr(own, name) != getattr(self, name)
        ]
        return f"the ElasticSampler's {', and its '.join(differences)}" if differences else None


class ElasticSampler(DistributedSampler[int]):
    """A DistributedSampler whose position in an epoch survives a change of rank count, batch size or worker count.

    Give it to torchdata's `StatefulDataLoader`, and put that loader in the state. The arguments, the order, `len` and
    `set_epoch` are those of `DistributedSampler`. Where not all ranks are data-parallel, pass the size of that group
    as `num_replicas` and this process's place in it as `rank`. After a load, `epoch` is the one to go on with.

    Raises:
        UsageError: `rank` is not below `num_replicas`, or the job has several ranks and no process group yet.

    Example:
        sampler = zckpt.torch.ElasticSampler(dataset, seed=0)
        state = {"model": model, "loader": StatefulDataLoader(dataset, batch_size=8, sampler=sampler)}
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None or rank is None:
            world_size, world_rank = _world()
            num_replicas = world_size if num_replicas is None else num_replicas
            rank = world_rank if rank is None else rank
        if not 0 <= rank < num_replicas:
            raise UsageError(
                f"rank is {rank} and num_replicas is {num_replicas}. Pass the size of the data-parallel group, and "
                "this process's rank in that group."
            )
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)  # type: ignore[arg-type]
        self._data = dataset
        self._is_epoch_set = False
        #: Whether a loader has asked for indices since the epoch was chosen.
        self._is_epoch_begun = False
        #: Where new iterators begin, while a loader that zckpt has loaded is yet to start.
        self._pending: Position | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A position that was saved in this epoch still holds."""
        super().set_epoch(epoch)
        self._is_epoch_set, self._is_epoch_begun = True, False

    def __len__(self) -> int:
        """This rank's samples in a whole epoch, also if a part of it has been taken."""
        return share_of(self, len(self._data))

    def __iter__(self) -> Iterator[int]:
        return _Pass(self, self._pending or beginning(self))


def _world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size(), dist.get_rank()
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise UsageError(
            "This job has several ranks, but no process group yet, so each would get all samples. Create the "
            "ElasticSampler after init_process_group, or pass num_replicas and rank."
        )
    return 1, 0


def beginning(sampler: ElasticSampler) -> Position:
    """The start of a sampler's current epoch."""
    return Position(int(sampler.epoch), 0, len(sampler._data), int(sampler.seed), bool(sampler.shuffle))


def after_pass(sampler: ElasticSampler) -> Position:
    """Where a loop goes on after a pass has ended: with the next epoch, unless it has chosen one or never does."""
    start = beginning(sampler)
    if sampler._is_epoch_set and sampler._is_epoch_begun:
        return start._replace(epoch=start.epoch + 1)
    return start


def resume_at(sampler: ElasticSampler, position: Position) -> None:
    """Take up a position that was loaded."""
    sampler.epoch, sampler._is_epoch_begun = position.epoch, False
    set_pending(sampler, position if position.taken else None)


def share_of(sampler: ElasticSampler, samples: int) -> int:
    """How many of these samples each rank gets, with padding or without the uneven rest."""
    if sampler.drop_last:
        return samples // sampler.num_replicas
    return -(-samples // sampler.num_replicas)


def pending_of(sampler: ElasticSampler) -> Position | None:
    """The position that `set_pending` has given."""
    return sampler._pending


def set_pending(sampler: ElasticSampler, position: Position | None) -> None:
    """Have all new iterators begin at a position; or, with None, at the start of the epoch again."""
    sampler._pending = position


def goes_on_at(sampler: ElasticSampler, saved: Position) -> bool:
    """Whether a pass is to go on at a saved position. It begins anew if the loop has moved to a later epoch."""
    is_later = sampler.epoch > saved.epoch
    if sampler._is_epoch_set and sampler.epoch != saved.epoch and saved.is_inside_epoch:
        result = f"its last {saved.length - saved.taken} samples are left out" if is_later else "that epoch goes on"
        warn(
            f"set_epoch({sampler.epoch}) was called on an ElasticSampler that was saved within epoch {saved.epoch}, so "
            f"{result}. After a load, begin the loop over epochs at sampler.epoch."
        )
    if is_later:
        return False
    sampler.epoch = saved.epoch
    return True


class _Pass(Iterator[int]):
    """One rank's indices from a position on. torchdata saves its state as of the last batch that it handed out."""

    def __init__(self, sampler: ElasticSampler, start: Position) -> None:
        self._sampler = sampler
        self._begin_at(start)

    def _begin_at(self, start: Position) -> None:
        self._start, self._count = start, 0
        self._share = share_of(self._sampler, start.length - start.taken)
        self._indices: list[int] | None = None  # a loader makes iterators that it never uses

    def __next__(self) -> int:
        self._sampler._is_epoch_begun = True
        if self._count == self._share:
            raise StopIteration
        if self._indices is None:
            self._indices = self._own_indices()
        self._count += 1
        return self._indices[self._count - 1]

    def _own_indices(self) -> list[int]:
        start, sampler = self._start, self._sampler
        places = start.taken + sampler.rank + sampler.num_replicas * torch.arange(self._share, device="cpu")
        places %= start.length  # padding comes from the front
        if not start.shuffle:
            return places.tolist()
        generator = torch.Generator().manual_seed(start.seed + start.epoch)
        return torch.randperm(start.length, generator=generator, device="cpu")[places].tolist()

    def state_dict(self) -> dict[str, Any]:
        """The position, which is the same on all ranks."""
        taken = self._start.taken + self._count * self._sampler.num_replicas
        return self._start._replace(taken=self._start.length if self._count == self._share else taken)._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on at a position, which any number of ranks may have reached."""
        saved, own = Position(**state), beginning(self._sampler)
        difference = saved.difference(own)
        if difference and saved.is_inside_epoch:
            raise StateMismatchError(f"Cannot go on within the epoch, since {difference}. Build it as it was.")
        self._begin_at(saved if goes_on_at(self._sampler, saved) else own)
