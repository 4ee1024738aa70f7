"""What it takes, beyond loading the state, for a resumed run to see the batches and the draws of an unbroken one.

Lightning makes its first data iterator before it has told the sampler the epoch, and whether or not the run that was
saved would have made one there. Making an iterator draws a seed from the global generator.
"""

from typing import Any

from zckpt.engine.state.adapter import Adapter
from zckpt.errors import StateMismatchError
from zckpt.integrations.lightning.framework import Position


class Resumption:
    """Lives from a load until training starts. `loader_states` are this rank's, in the order of its loaders."""

    def __init__(self, adapter: Adapter, position: Position, loader_states: list[Any]) -> None:
        self._adapter = adapter
        self._position = position
        self._loader_states = list(loader_states)
        self._has_loader_states = bool(loader_states)
        self._rng = adapter.rng_state()
        #: Loaders with persistent workers make one iterator for all epochs, so a resumed run's is always one more.
        self._all_persist = True

    def prepare(self, loader: Any) -> None:
        """Bring the next training loader to where the saved run would have gone on."""
        self._all_persist &= bool(getattr(loader, "persistent_workers", False))
        samplers: list[Any] = [
            getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None))
        ]
        samplers = [sampler for sampler in samplers if hasattr(sampler, "set_epoch")]
        for sampler in samplers:
            sampler.set_epoch(self._position.epoch)
        if not (self._has_loader_states and hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")):
            return
        if not self._loader_states:
            raise _other_loaders("fewer")
        state = self._loader_states.pop(0)
        # A loader that is told the epoch needs no more to start one. From its state it would make an empty epoch.
        if self._position.is_mid_epoch or not samplers:
            loader.load_state_dict(state)

    def finish(self) -> None:
        """Called once Lightning has made its first iterator."""
        if self._loader_states:
            raise _other_loaders("more")
        if self._position.has_spare_iterator or self._all_persist:
            self._adapter.set_rng_state(self._rng)


def _other_loaders(comparison: str) -> StateMismatchError:
    return StateMismatchError(
        f"The checkpoint has the states of {comparison} data loaders than the trainer has with a state_dict. Train "
        "with the loaders that it was saved with."
    )
