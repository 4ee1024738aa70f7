"""What it takes, beyond loading the state, for a resumed run to see the batches and the draws of an unbroken one.

Lightning makes its first data iterator before it has told the sampler the epoch, and whether or not the run that was
saved would have made one there. Making an iterator draws a seed from the global generator. And Lightning ends an epoch
by its own count of batches, so a loader never learns that its pass is over.
"""

from typing import Any, NamedTuple

from zckpt.engine.results import warn
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.holders import has_state_dict
from zckpt.errors import StateMismatchError
from zckpt.integrations.lightning import framework
from zckpt.torch.state.loaders import loader_holder
from zckpt.torch.state.loaders import sampler as samplers
from zckpt.torch.state.loaders.accelerate_internals import as_finished
from zckpt.torch.state.loaders.elastic import ElasticLoaderHolder
from zckpt.torch.state.loaders.stateful import POSITION, LoaderHolder, sampler_of


class SavedData(NamedTuple):
    """What a checkpoint has of the training loaders for this rank."""

    #: In the order of the loaders. None unless the checkpoint is from the same mesh.
    states: list[Any] | None
    #: That of the only loader's ElasticSampler, for another mesh.
    elastic_position: dict[str, Any] | None


def elastic_position(loader: Any, adapter: Adapter) -> dict[str, Any] | None:
    """How far all ranks together have come; None unless this is a StatefulDataLoader with an ElasticSampler."""
    holder = loader_holder(loader, adapter)
    if not isinstance(holder, ElasticLoaderHolder):
        return None
    return dict(holder.contents()[POSITION])


class Resumption:
    """Lives from a load until training starts."""

    def __init__(self, trainer: Any, adapter: Adapter, position: framework.Position, data: SavedData) -> None:
        self._trainer = trainer
        self._adapter = adapter
        self._position = position
        self._data = data
        self._states_left = list(data.states or ())
        self._longest_epoch = 0
        self._rng = adapter.rng_state()
        #: Loaders with persistent workers make one iterator for all epochs, so a resumed run's is always one more.
        self._all_persist = True

    def prepare(self, loader: Any) -> None:
        """Bring the next training loader to where the saved run would have gone on."""
        self._all_persist &= bool(getattr(loader, "persistent_workers", False))
        for sampler in _samplers_with_epochs(loader):
            sampler.set_epoch(self._position.epoch)
        if self._data.states is None:
            self._prepare_on_other_mesh(loader)
        elif self._data.states and hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            self._load_next_state(loader)

    def _load_next_state(self, loader: Any) -> None:
        if not self._states_left:
            raise _other_loaders("fewer")
        state = self._states_left.pop(0)
        _warn_of_hidden_shuffle(loader)
        if self._position.is_mid_epoch:
            loader.load_state_dict(state)
        elif has_state_dict(getattr(loader, "dataset", None)) or not _samplers_with_epochs(loader):
            self._load_ended_pass(loader, state)  # any other needs only the epoch

    def _load_ended_pass(self, loader: Any, state: Any) -> None:
        if isinstance(loader_holder(loader, self._adapter), LoaderHolder):
            # Unless it is told, torchdata's loader goes on with that pass, and so makes an empty epoch.
            LoaderHolder(loader, self._adapter).restore(as_finished(state))
        else:
            loader.load_state_dict(state)

    def _prepare_on_other_mesh(self, loader: Any) -> None:
        """An epoch may have another number of batches now, so Lightning's count must follow."""
        if not self._position.is_mid_epoch:
            self._longest_epoch = max(self._longest_epoch, _length(loader))
            if self._longest_epoch:
                framework.set_batches_done(self._trainer, self._longest_epoch)
        elif self._data.elastic_position is not None:
            self._go_on_at(samplers.Position(**self._data.elastic_position), loader)

    def _go_on_at(self, position: samplers.Position, loader: Any) -> None:
        holder = loader_holder(loader, self._adapter)
        if not isinstance(holder, ElasticLoaderHolder):
            raise _other_order("the checkpoint's loader has an ElasticSampler, and the trainer's has not")
        sampler = sampler_of(loader)
        difference = position.difference(samplers.beginning(sampler))
        if difference:
            raise _other_order(difference)
        holder.restore({POSITION: position._asdict()})
        samples_left = samplers.share_of(sampler, position.length - position.taken)
        batches_left, rest = divmod(samples_left, loader.batch_size or 1)
        if rest and not loader.drop_last:
            batches_left += 1
        framework.set_batches_done(self._trainer, len(loader) - batches_left)

    def finish(self) -> None:
        """Called once Lightning has made its first iterator."""
        if self._states_left:
            raise _other_loaders("more")
        if self._position.has_spare_iterator or self._all_persist:
            self._adapter.set_rng_state(self._rng)


def _samplers_with_epochs(loader: Any) -> list[Any]:
    found = [getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None))]
    return [sampler for sampler in found if hasattr(sampler, "set_epoch")]


def _length(loader: Any) -> int:
    """0 for a stream."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0


def _warn_of_hidden_shuffle(loader: Any) -> None:
    if any(map(framework.wraps_random_sampler, _samplers_with_epochs(loader))):
        warn(
            "Lightning has wrapped the random sampler of a training loader, as it does for StatefulDataLoader("
            "shuffle=True). That hides the sampler's state, so the order of the samples is not restored: within an "
            "epoch some are repeated and some left out. Give the loader a zckpt.torch.ElasticSampler instead."
        )


def _other_order(cause: str) -> StateMismatchError:
    return StateMismatchError(f"Cannot go on within the epoch, since {cause}. Build the loader as it was.")


def _other_loaders(comparison: str) -> StateMismatchError:
    return StateMismatchError(
        f"The checkpoint has the states of {comparison} data loaders than the trainer has with a state_dict. Train "
        "with the loaders that it was saved with."
    )
