"""torchdata's StatefulDataLoader, resumed with every generator where it was."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zckpt.engine.load.match.finish import Finish, filling
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.engine.load.match.saved import saved_kind
from zckpt.engine.state.adapter import Adapter
from zckpt.errors import UnsupportedValueError
from zckpt.format.values import Node, entries
from zckpt.torch import internals

#: Added to the loader's state, which has no generators before the first epoch, and never has the one for its seeds.
GENERATORS = "zckpt_generators"
#: The keys by which the states of the two other kinds of loader are known.
POSITION, PROGRESS = "zckpt_position", "zckpt_progress"
_OTHER_KINDS = {POSITION: "with an ElasticSampler", PROGRESS: "that Accelerate had prepared"}


class LoaderHolder(MatchingHolder):
    """Each rank has its own loader. Its state is built anew, since asking an idle one for it would start it."""

    is_per_rank = True

    def __init__(self, loader: Any, adapter: Adapter) -> None:
        super().__init__(loader)
        self._adapter = adapter

    def objects(self) -> list[Any]:
        return [self.owner, sampler_of(self.owner)]

    def contents(self) -> Any:
        generators = {name: state_of(one) for name, one in _generators(self.owner).items()}
        pending = internals.pending_loader_state(self.owner)
        state = self.owner.state_dict() if pending is None else pending
        return {**state, GENERATORS: generators} if generators else state

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        for key, kind in _OTHER_KINDS.items():
            if key in (entries(node) or {}):
                return matcher.mismatch(None, place.name, f"the checkpoint has a loader {kind}, the state has not")
        return self._match_whole(matcher, node, place)

    def _match_whole(self, matcher: Matching, node: Node, place: Place) -> Finish:
        if entries(node) is None:
            return matcher.mismatch(None, place.name, f"the state has a loader, the checkpoint {saved_kind(node)}")
        return filling(None, self.restore, matcher.match(None, node, place.under(Rule.SAVED_DECIDES)))

    def restore(self, contents: Any) -> None:
        undoing = self._load(contents)
        if set(contents) - {GENERATORS}:
            # A new iterator draws a seed; the run that was saved had drawn it already. Starting the iterator here
            # instead would fix the order of the data before the loop has called `sampler.set_epoch`.
            internals.around_next_iterator(self.owner, undoing)

    def _load(self, contents: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Load the loader and its generators. The result undoes what is drawn from those and from the global ones."""
        loader, state = self.owner, dict(contents)
        saved = state.pop(GENERATORS, {})
        internals.reset_loader(loader)
        loader.load_state_dict(state)
        restored = {name: generator for name, generator in _generators(loader).items() if name in saved}
        for name, generator in restored.items():
            set_generator(generator, saved[name])
        adapter = type(self._adapter)(self._adapter.world_size)  # one that holds on to no state
        return lambda: undoing_draws(adapter, list(restored.values()))


def sampler_of(loader: Any) -> Any:
    """A loader's sampler of single indices."""
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def require_in_order(loader: Any) -> None:
    """Refuse a loader whose workers may overtake one another."""
    if loader.num_workers and not getattr(loader, "in_order", True):
        raise UnsupportedValueError("with in_order=False, a loader has no position. Leave that option out.")


def state_of(generator: torch.Generator) -> bytes:
    """A generator's state, as a plain value."""
    return generator.get_state().numpy().tobytes()


def set_generator(generator: torch.Generator, state: bytes) -> None:
    """Set a generator to a result of `state_of`."""
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _generators(loader: Any) -> dict[str, torch.Generator]:
    return generators_in(loader, sampler_of(loader))


def generators_in(loader: Any, sampler: Any) -> dict[str, torch.Generator]:
    """The generators that a loader and its sampler have of their own, by name."""
    owners = {"loader": loader, "sampler": sampler}
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}


@contextlib.contextmanager
def undoing_draws(adapter: Adapter, generators: list[torch.Generator]) -> Iterator[None]:
    """Put these generators and the global ones back afterwards."""
    before = [generator.get_state() for generator in generators]
    with adapter.rng_preserved():
        yield
    for generator, state in zip(generators, before, strict=True):
        generator.set_state(state)
