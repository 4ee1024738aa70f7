"""Learning-rate schedulers."""

from zckpt.engine.load.binder import Binder
from zckpt.engine.state.adapter import Holder
from zckpt.engine.state.finish import Finish
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, elements, entries


class SchedulerHolder(Holder):
    """A scheduler goes by the position of the optimizer's groups, and so cannot follow them as the optimizer does."""

    def bind(self, binder: Binder, node: Node, keys: Keys) -> Finish:
        saved, own = elements((entries(node) or {}).get("base_lrs")), getattr(self.owner, "base_lrs", None)
        if saved is not None and own is not None and binder.selection.takes(name := name_of(keys)):
            are_numbers = all(isinstance(rate, int | float) for rate in (*saved, *own))
            if len(saved) != len(own) or (are_numbers and saved != own and sorted(saved) == sorted(own)):
                text = f"a scheduler for groups with the rates {own} in the state, {saved} in the checkpoint"
                return binder.mismatch(None, name, f"{text}; give the optimizer its groups as they were")
        return super().bind(binder, node, keys)
