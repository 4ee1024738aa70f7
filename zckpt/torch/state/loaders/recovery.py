"""The order of a pass that began before zckpt first saw its loader, worked out from what the sampler still has."""

from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from zckpt.torch.state.loaders import accelerate_internals
from zckpt.torch.state.loaders.order import Order, generator_of, innermost
from zckpt.torch.state.loaders.stateful import state_of

# A script may look at a first batch before it trains, which begins a pass and leaves it.
_MOST_PASSES_LEFT = 3


def recover_order(loader: Any, running: Any) -> Order | None:
    """None if it cannot be known. `running` is the pass's generator, if that is still there."""
    base = loader.base_dataloader
    if isinstance(base.dataset, IterableDataset) or not accelerate_internals.reads_data(loader):
        return [{}, {}]
    _, sampler = innermost(accelerate_internals.index_sampler(base))
    shuffling = accelerate_internals.running_shuffle(base, running)
    if shuffling is not None and shuffling.seed is not None:
        return [{"private": state_of(torch.Generator().manual_seed(shuffling.seed))}] * 2
    if shuffling is not None and shuffling.state is not None:
        return [{"generator": shuffling.state.numpy().tobytes()}] * 2
    if accelerate_internals.is_seedable(sampler):
        # The first pass of a stateful loader with workers began before Accelerate put this sampler in.
        is_too_late = loader.use_stateful_dataloader and base.num_workers > 0 and loader.iteration == 0
        return None if is_too_late else [{}, {}]
    if isinstance(sampler, SequentialSampler | DistributedSampler | list | range):
        return [{}, {}]
    if type(sampler) is not RandomSampler:
        return None
    state = _state_before_shuffle(sampler, base, loader.iteration, is_exhausted=shuffling is None)
    return None if state is None else [{"generator": state}] * 2


def _state_before_shuffle(sampler: Any, base: Any, epoch: int, *, is_exhausted: bool) -> bytes | None:
    """Go through the earlier passes again, from the generator's seed, until that gives the state that it has now.

    In a pass, a loader that shares the generator draws a seed from it. Then the sampler draws its order. When that is
    used up it draws another, and discards it.
    """
    generator, length = generator_of(sampler), len(sampler.data_source)
    if generator is None or sampler.replacement or sampler.num_samples != length:
        return None
    now, twin = state_of(generator), torch.Generator(generator.device)

    def begin_pass() -> bytes:
        if base.generator is generator:
            torch.empty((), dtype=torch.int64).random_(generator=twin)
        before = state_of(twin)
        torch.randperm(length, generator=twin)
        return before

    for passes_left in range(_MOST_PASSES_LEFT + 1):
        twin.manual_seed(generator.initial_seed())
        for _ in range(passes_left):
            begin_pass()
        for _ in range(epoch + 1):
            before = begin_pass()
            if not is_exhausted and state_of(twin) == now:
                return before
            torch.randperm(length, generator=twin)
            if is_exhausted and state_of(twin) == now:
                return before
    return None
