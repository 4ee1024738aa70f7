"""torchdata's StatefulDataLoader, resumed with every generator where it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from zckpt.engine.load.match.finish import Finish, filling
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.engine.load.match.saved import saved_kind
from zckpt.engine.state.adapter import Adapter
from zckpt.format.values import Node, entries
from zckpt.torch import internals

# Added to the loader's state, which has no generators before the first epoch, and never has the one for its seeds.
_GENERATORS = "zckpt_generators"


class LoaderHolder(MatchingHolder):
    """Each rank has its own loader. Its state is built anew, since asking an idle one for it would start it."""

    is_per_rank = True

    def __init__(self, loader: Any, adapter: Adapter) -> None:
        super().__init__(loader)
        self._adapter = adapter

    def contents(self) -> Any:
        generators = {name: one.get_state().numpy().tobytes() for name, one in _generators(self.owner).items()}
        pending = internals.pending_loader_state(self.owner)
        state = self.owner.state_dict() if pending is None else pending
        return {**state, _GENERATORS: generators} if generators else state

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        if entries(node) is None:
            return matcher.mismatch(None, place.name, f"the state has a loader, the checkpoint {saved_kind(node)}")
        return filling(None, self.restore, matcher.match(None, node, place.under(Rule.SAVED_DECIDES)))

    def restore(self, contents: Any) -> None:
        loader, state = self.owner, dict(contents)
        saved = state.pop(_GENERATORS, {})
        internals.reset_loader(loader)
        loader.load_state_dict(state)
        for name, generator in _generators(loader).items():
            if name in saved:
                generator.set_state(torch.frombuffer(bytearray(saved[name]), dtype=torch.uint8))
        if state:
            # A new iterator draws a seed; the run that was saved had drawn it already. Starting the iterator here
            # instead would fix the order of the data before the loop has called `sampler.set_epoch`.
            adapter = type(self._adapter)(self._adapter.world_size)  # one that holds on to no state
            restored = [generator for name, generator in _generators(loader).items() if name in saved]
            internals.around_next_iterator(loader, lambda: _undoing_draws(adapter, restored))


def _generators(loader: Any) -> dict[str, torch.Generator]:
    owners = {"loader": loader, "sampler": getattr(loader.batch_sampler, "sampler", loader.sampler)}
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}


@contextlib.contextmanager
def _undoing_draws(adapter: Adapter, generators: list[torch.Generator]) -> Iterator[None]:
    before = [generator.get_state() for generator in generators]
    with adapter.rng_preserved():
        yield
    for generator, state in zip(generators, before, strict=True):
        generator.set_state(state)
