"""A StatefulDataLoader with an ElasticSampler.

Its position is one value for all ranks, so a save compares it, and any number of ranks can load it. Each rank's whole
torchdata state is saved too, for its workers' seeds and its dataset's own state. That is used while the ranks, the
batch size and the workers are the same.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from zckpt.engine.load.match.finish import Finish, Unchanged, giving
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.engine.state.holders import has_state_dict
from zckpt.engine.state.wrappers import PerRank
from zckpt.errors import UnsupportedValueError
from zckpt.format.values import Node, entries, tag_of
from zckpt.torch import internals
from zckpt.torch.state.loaders import sampler as samplers
from zckpt.torch.state.loaders.sampler import Position
from zckpt.torch.state.loaders.stateful import GENERATORS, POSITION, LoaderHolder, require_in_order, sampler_of

_RANK = "rank"


class ElasticLoaderHolder(LoaderHolder):
    """Saves one position for all ranks, and beside it each rank's own state."""

    is_per_rank = False

    def contents(self) -> Any:
        self._require_countable()
        state, sampler = super().contents(), sampler_of(self.owner)
        position = samplers.pending_of(sampler) or self._position_in(state)
        if position is not None and position.epoch < sampler.epoch:  # the loop has left that pass
            position, state = None, _only_generators(state)
        if position is None:
            position = samplers.after_pass(sampler) if internals.has_ended(state) else samplers.beginning(sampler)
        own = {"layout": self._layout(), "state": state}
        return {POSITION: position._asdict(), _RANK: PerRank(own)}

    def _require_countable(self) -> None:
        loader = self.owner
        if loader.batch_size is None and loader.batch_sampler is not None:
            raise UnsupportedValueError(
                "its batch_sampler hides how many samples of the ElasticSampler were used. Pass sampler= and "
                "batch_size= to the loader instead."
            )
        require_in_order(loader)

    def _position_in(self, state: dict[str, Any]) -> Position | None:
        """None before a pass, and after its end."""
        progress = internals.sampler_progress(state)
        if progress is None:
            return None
        loader, sampler = self.owner, sampler_of(self.owner)
        position, batch_size = Position(**progress.state), loader.batch_size or 1
        taken = min(position.length, position.taken + progress.later_batches * batch_size * sampler.num_replicas)
        smallest_batch = batch_size if loader.drop_last else 1
        if samplers.share_of(sampler, position.length - taken) < smallest_batch:
            taken = position.length
        return position._replace(taken=taken)

    def _layout(self) -> list[Any]:
        """All that torchdata's own state depends on."""
        loader, sampler = self.owner, sampler_of(self.owner)
        options = [loader.batch_size, loader.drop_last, loader.num_workers, loader.snapshot_every_n_steps]
        return [*options, int(sampler.num_replicas), int(sampler.rank), sampler.drop_last]

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        saved = entries(node) or {}
        if not matcher.selection.takes(place.name):
            return matcher.skip(None, place.name)
        if set(entries(saved.get(POSITION)) or ()) != set(Position._fields):
            return matcher.mismatch(None, place.name, "the state's loader has an ElasticSampler, the saved one has not")
        self._require_countable()
        position = Position(**matcher.saved.peek(saved[POSITION]))
        difference = position.difference(samplers.beginning(sampler_of(self.owner)))
        if difference and position.is_inside_epoch:
            return matcher.mismatch(None, place.name, f"{difference}, so samples would be lost or repeated")
        if difference:
            matcher.findings.warnings.append(f"{place.name!r} was saved between epochs, and now {difference}.")
        state = self._match_own_state(matcher, saved.get(_RANK), place, is_same_order=difference is None)
        return lambda: self._resume(position, state())

    def _match_own_state(self, matcher: Matching, node: Node, place: Place, *, is_same_order: bool) -> Finish:
        """As much of this rank's torchdata state as still applies."""
        if tag_of(node) == "per_rank":
            is_same_size = node["world_size"] == matcher.adapter.world_size
            node = matcher.saved.own_value(node, place.name) if is_same_size else None
        own = entries(node) or {}
        is_usable = is_same_order and own.get("layout") == self._layout()
        if not is_usable and has_state_dict(self.owner.dataset):
            matcher.findings.warnings.append(
                f"The dataset of {place.name!r} has a state of its own on each rank. It is not loaded, since the "
                "ranks, the batch size or the workers have changed."
            )
        if not own:
            return giving({})
        state = matcher.new_value(own["state"], place.child(_RANK).under(Rule.SAVED_DECIDES))
        if isinstance(state, Unchanged):
            return giving({})
        return state if is_usable else lambda: _only_generators(state())

    def restore(self, contents: Any) -> None:
        """For the result of a PerRank's merge function."""
        self._resume(Position(**contents[POSITION]), {})

    def _resume(self, position: Position, state: dict[str, Any]) -> None:
        loader, sampler = self.owner, sampler_of(self.owner)
        has_state = state != _only_generators(state)
        undoing_draws = self._load(state)
        samplers.resume_at(sampler, position)

        @contextlib.contextmanager
        def starting() -> Iterator[None]:
            """Only now is it known which epoch the loop wants."""
            is_started = has_state or position.taken > 0
            if position.taken and not samplers.goes_on_at(sampler, position):
                internals.reset_loader(loader)
                samplers.set_pending(sampler, None)
                is_started = False
            with undoing_draws() if is_started else contextlib.nullcontext():
                yield
            samplers.set_pending(sampler, None)

        internals.around_next_iterator(loader, starting)


def _only_generators(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key == GENERATORS}


class Misplaced(MatchingHolder):
    """An ElasticSampler by itself, or in a plain DataLoader. Neither knows which batches were only prefetched."""

    _REASON = (
        "an ElasticSampler's position is known only to torchdata's StatefulDataLoader, since a loader reads ahead. "
        "Give it to one, and put just that loader in the state"
    )

    def contents(self) -> Any:
        raise UnsupportedValueError(f"{self._REASON}.")

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        return matcher.mismatch(None, place.name, self._REASON)
