"""The order of one pass over a loader: noted as the pass begins, so that a resumed run can draw it again."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch.utils.data import BatchSampler, RandomSampler

from zckpt.engine.state.adapter import Adapter
from zckpt.torch.state.loaders.stateful import set_generator, state_of

#: What a sampler may draw from, by name: "globals", its own "generator", or a "private" one that it made for the pass.
Sources: TypeAlias = dict[str, Any]
#: The sources when the sampler was asked for an iterator, and when that was asked for its first batch.
Order: TypeAlias = list[Sources]
_OWN_ATTRIBUTES = ("wrapped", "order", "_adapter", "_replayed", "_left_out")


class NotingSampler(BatchSampler):
    """Stands in for a loader's batch sampler, and gives the same batches."""

    def __init__(self, batch_sampler: Any, adapter: Adapter) -> None:
        self.wrapped = batch_sampler
        self._adapter = adapter
        #: That of the latest pass. None if it began before this object was there.
        self.order: Order | None = None
        self._replayed: Order | None = None
        self._left_out = range(0)

    def __getattr__(self, name: str) -> Any:
        if "wrapped" not in vars(self):  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Accelerate sets `even_batches` and `sampler` on what it takes for the batch sampler."""
        if name in _OWN_ATTRIBUTES:
            vars(self)[name] = value
        else:
            setattr(self.wrapped, name, value)

    def __len__(self) -> int:
        return len(self.wrapped)

    def __iter__(self) -> Iterator[Any]:
        order = self.order = list(self._replayed or [self._sources(), {}])
        with self._drawing_from(order[0]) if self._replayed else contextlib.nullcontext():
            batches = iter(self.wrapped)
        return self._batches(batches, order, self._left_out, is_replay=self._replayed is not None)

    def _batches(self, batches: Iterator[Any], order: Order, left_out: range, *, is_replay: bool) -> Iterator[Any]:
        if not is_replay:
            order[1] = self._sources()
        with self._drawing_from(order[1]) if is_replay else contextlib.nullcontext():
            first = list(itertools.islice(batches, 1))
        for number, batch in enumerate(itertools.chain(first, batches)):
            if number not in left_out:
                yield batch

    @contextlib.contextmanager
    def replaying(self, order: Order, left_out: range) -> Iterator[None]:
        """Passes that begin meanwhile have this order, without the batches whose numbers are `left_out`."""
        self._replayed, self._left_out = order, left_out
        try:
            yield
        finally:
            self._replayed, self._left_out = None, range(0)

    def _sources(self) -> Sources:
        sources = {"globals": self._adapter.rng_state()}
        generator = generator_of(innermost(self.wrapped)[1])
        return sources if generator is None else sources | {"generator": state_of(generator)}

    @contextlib.contextmanager
    def _drawing_from(self, sources: Sources) -> Iterator[None]:
        parent, sampler = innermost(self.wrapped)
        generator = generator_of(sampler)
        if "globals" in sources:
            self._adapter.set_rng_state(sources["globals"])
        if "generator" in sources and generator is not None:
            set_generator(generator, sources["generator"])
        if "private" not in sources or parent is None:
            yield
            return
        private = torch.Generator()
        set_generator(private, sources["private"])
        parent.sampler = RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples, private)
        try:
            yield
        finally:
            parent.sampler = sampler


def innermost(batch_sampler: Any) -> tuple[Any, Any]:
    """The sampler of single indices behind any wrappers, after the batch sampler that has it, if one does."""
    while hasattr(batch_sampler, "batch_sampler"):
        batch_sampler = batch_sampler.batch_sampler
    if isinstance(batch_sampler, NotingSampler):
        batch_sampler = batch_sampler.wrapped
    if hasattr(batch_sampler, "sampler"):
        return batch_sampler, batch_sampler.sampler
    return None, batch_sampler


def generator_of(owner: Any) -> torch.Generator | None:
    """The generator of a sampler or loader, if it has one of its own."""
    generator = getattr(owner, "generator", None)
    return generator if isinstance(generator, torch.Generator) else None
