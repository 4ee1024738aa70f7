"""torchdata's StatefulDataLoader, resumed without disturbing the global generators."""

from typing import Any

from zckpt.engine.adapter import Adapter, Holder
from zckpt.engine.binder import Binder, Finish
from zckpt.engine.capture import rng_preserved
from zckpt.format.names import Keys
from zckpt.format.values import Node
from zckpt.torch import internals


class LoaderHolder(Holder):
    is_per_rank = True

    def __init__(self, loader: Any, adapter: Adapter) -> None:
        super().__init__(loader)
        self._adapter = adapter

    def contents(self) -> Any:
        pending = internals.pending_loader_state(self.owner)
        return self.owner.state_dict() if pending is None else pending

    def bind(self, binder: Binder, node: Node, keys: Keys) -> Finish:
        return binder.bind(None, node, keys, "free")

    def restore(self, contents: Any) -> None:
        self.owner.load_state_dict(contents)
        if contents:
            # A new iterator draws a seed; the run that was saved had drawn it already. Starting the iterator here
            # instead would fix the order of the data before the loop has called `sampler.set_epoch`.
            adapter = type(self._adapter)(self._adapter.world_size)
            internals.around_next_iterator(self.owner, lambda: rng_preserved(adapter))
        else:
            internals.cancel_around_next_iterator(self.owner)
