"""Follows the passes over a prepared loader from the time that zckpt first sees it, and resumes a saved one.

A resumed pass draws the saved order again and catches up. It skips the indices of the batches that were taken, but for
the first and the last: reading those leaves Accelerate's own look-ahead and padding as they were.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.holders import has_state_dict
from zckpt.torch.state.loaders import accelerate_internals
from zckpt.torch.state.loaders.order import NotingSampler, Order, innermost
from zckpt.torch.state.loaders.recovery import recover_order
from zckpt.torch.state.loaders.stateful import generators_in, undoing_draws

_TRACKER = "_zckpt_tracker"


@dataclass
class Progress:
    """How far a pass has come. The fields are saved under these names."""

    epoch: int
    #: How many batches were handed out. 0 between passes; None if a loop left a pass that nobody counted.
    taken: int | None = 0
    #: None if the order is not known.
    order: Order | None = None
    #: Whether the last batch was among them.
    is_complete: bool = False
    #: Whether the next pass draws no seed, since persistent workers have one.
    has_workers: bool = False
    #: torchdata's state, for a dataset that has a state of its own.
    inner_state: dict[str, Any] | None = None


class Tracker:
    """Lives in the loader, whose class becomes a subclass that hands each pass to `run_pass`."""

    def __init__(self, loader: Any, adapter: Adapter) -> None:
        base = loader.base_dataloader
        self._adapter = type(adapter)(adapter.world_size)  # one that holds on to no state
        self._sampler = NotingSampler(accelerate_internals.index_sampler(base), self._adapter)
        #: What a load has given, until the next pass takes it up.
        self.pending: Progress | None = None
        #: The epoch of the latest pass, and how many batches it has handed out if it has not ended.
        self._epoch, self._taken = loader.iteration, 0
        self._is_first_pass = accelerate_internals.was_left_early(loader)
        self._running: Callable[[], Any] = _nothing
        if not isinstance(base.dataset, IterableDataset):
            accelerate_internals.set_index_sampler(base, self._sampler)

    @staticmethod
    def of(loader: Any, adapter: Adapter) -> "Tracker":
        """The loader's tracker, which is put in if it has none."""
        if _TRACKER not in vars(loader):
            vars(loader)[_TRACKER] = Tracker(loader, adapter)
        cls: Any = type(loader)
        if cls.__module__ != __name__:  # also in a copy, which has Accelerate's class again
            accelerate_internals.set_real_class(loader, _tracked(cls))
        tracker: Tracker = vars(loader)[_TRACKER]
        return tracker

    @staticmethod
    def found_in(loader: Any) -> "Tracker | None":
        """The loader's tracker, if it has one already."""
        tracker: Tracker | None = vars(loader).get(_TRACKER)
        return tracker

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": _nothing}

    def progress(self, loader: Any) -> Progress:
        """Where the loader is now."""
        if self.pending is not None:
            return self.pending if self.pending.epoch == loader.iteration else Progress(loader.iteration)
        taken = self._taken_in_first_pass(loader) if self._is_first_pass else self._taken
        if loader.iteration != self._epoch:
            taken = 0
        progress = Progress(loader.iteration, taken)
        progress.has_workers = accelerate_internals.has_resting_workers(loader.base_dataloader)
        if keeps_inner_state(loader) and not accelerate_internals.has_unused_iterator(loader.base_dataloader):
            progress.inner_state = loader.state_dict()
        if taken:
            if self._sampler.order is None:
                self._sampler.order = recover_order(loader, self._running())
            progress.order, progress.is_complete = self._sampler.order, bool(loader.end_of_dataloader)
        return progress

    def _taken_in_first_pass(self, loader: Any) -> int | None:
        """For the pass that had begun before the tracker was there."""
        running = self._running() or accelerate_internals.running_pass(loader)
        if running is None or not running.gi_suspended:
            return 0 if loader.end_of_dataloader else accelerate_internals.batches_before_break(loader)
        self._running = weakref.ref(running)
        taken = accelerate_internals.batches_taken(loader, running)
        if loader.end_of_dataloader and operator.length_hint(loader, taken) != taken:
            return 0  # another pass has ended since, so this one was abandoned
        return taken

    def run_pass(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Hand out the batches of Accelerate's own `__iter__`, from the pending position if there is one."""
        saved, self.pending = self.pending, None
        self._is_first_pass, self._running = False, weakref.ref(batches)
        self._epoch, self._taken = loader.iteration, 0
        if not accelerate_internals.has_unused_iterator(loader.base_dataloader):
            self._sampler.order = None
        rest: Iterator[Any] = batches
        if saved is not None and saved.taken and saved.epoch == loader.iteration:
            rest, self._taken = self._catch_up(loader, batches, saved), saved.taken
        elif saved is not None:
            self._begin_anew(loader, saved)
        for batch in rest:
            if self._taken == 0 and self._sampler.order is None:  # while the sampler still has it
                self._sampler.order = recover_order(loader, batches)
            self._taken += 1
            yield batch
        self._taken = 0

    def _catch_up(self, loader: Any, batches: Iterator[Any], saved: Progress) -> Iterator[Any]:
        """Bring a new pass to the saved position, and return the rest of it."""
        base, taken = loader.base_dataloader, saved.taken or 0
        order = saved.order or [{}, {}]
        if saved.inner_state is not None and not saved.is_complete:
            base.load_state_dict(saved.inner_state)
            with self._sampler.replaying(order, range(0)), self._adapter.rng_preserved():
                return itertools.chain(list(itertools.islice(batches, 1)), batches)
        if saved.inner_state is not None:
            self._begin_anew(loader, saved)
            loader.iteration += 1
            return iter(())
        can_skip = not isinstance(base.dataset, IterableDataset) and not loader.skip_batches
        skipped = max(0, taken - 2) if can_skip else 0
        width = accelerate_internals.batches_per_step(loader)
        with self._sampler.replaying(order, range(width, width * (1 + skipped))), self._undoing_draws(loader):
            for _ in itertools.islice(batches, taken - skipped):
                pass
        return batches

    def _begin_anew(self, loader: Any, saved: Progress) -> None:
        """Leave the inner loader as it was between two passes."""
        base = loader.base_dataloader
        if saved.inner_state is not None:
            base.load_state_dict(accelerate_internals.as_finished(saved.inner_state))
            with self._undoing_draws(loader):
                base.state_dict()  # starts it, which gives the dataset its state
            accelerate_internals.mark_iterator_used(base)
        elif saved.has_workers:
            with self._undoing_draws(loader):
                iter(base)

    def _undoing_draws(self, loader: Any) -> contextlib.AbstractContextManager[None]:
        return undoing_draws(self._adapter, list(generators_of(loader).values()))


def keeps_inner_state(loader: Any) -> bool:
    """Whether torchdata has the state of the loader's dataset. A dispatcher's copy of that is some batches off."""
    is_stateful = loader.use_stateful_dataloader and not accelerate_internals.is_dispatcher(loader)
    return bool(is_stateful and has_state_dict(loader.base_dataloader.dataset))


def generators_of(loader: Any) -> dict[str, torch.Generator]:
    """The generators of a prepared loader and of its sampler, by name."""
    base = loader.base_dataloader
    return generators_in(base, innermost(accelerate_internals.index_sampler(base))[1])


def _nothing() -> None:
    return None


@functools.cache
def _tracked(cls: Any) -> type:
    def run_pass(loader: Any) -> Iterator[Any]:
        tracker: Tracker = vars(loader)[_TRACKER]
        return tracker.run_pass(loader, cls.__iter__(loader))

    return type(cls.__name__, (cls,), {"__iter__": run_pass, "__module__": __name__})
