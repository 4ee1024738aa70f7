"""The model of an engine whose real weights are not in its parameters, but in masters or in ZeRO-3's partitions."""

from collections.abc import Hashable
from typing import Any

from zckpt.engine.load.match.findings import some
from zckpt.engine.load.match.finish import Finish, Unchanged, all_unchanged, filling, giving
from zckpt.engine.load.match.matching import Matching, Place, Rule
from zckpt.engine.load.match.saved import ABSENT, saved_kind
from zckpt.engine.load.trials import Trial
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.wrappers import FlatShard
from zckpt.format.names import Keys
from zckpt.format.values import Node, entries
from zckpt.torch.internals import EXTRA_STATE
from zckpt.torch.state.deepspeed import internals
from zckpt.torch.state.modules.holder import ModuleHolder
from zckpt.torch.state.modules.saved_names import without_wrapper_names
from zckpt.torch.tensors.describe import DTYPE_NAMES
from zckpt.torch.tensors.memory import detached_copy, map_tensors


class WeightsHolder(ModuleHolder):
    """The engine's module, with each entry in `shards` replaced. `shards` goes by the ids of the parameters."""

    def __init__(self, engine: Any, keys: Keys, adapter: Adapter, shards: dict[int, FlatShard]) -> None:
        super().__init__(engine.module, keys, adapter)
        self._engine = engine
        values = self.entries.values
        #: What the module's tensors stand for. It cannot tell any more once they are replaced.
        self.roles = list(self.entries.roles())
        #: For each entry that is replaced, the dtype in which the model computes with it.
        self._dtypes = {name: DTYPE_NAMES[value.dtype] for name, value in values.items() if id(value) in shards}
        for name in self._dtypes:
            values[name] = shards[id(values[name])]

    def computed_entries(self) -> list[Hashable]:
        """What the model's own code makes of its parameters. Such code sees neither masters nor partitions."""
        foreign = (name for name in self.entries.values if name not in self.entries.own)
        return [name for name in foreign if not str(name).endswith(EXTRA_STATE)]

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        """The checkpoint must have the same entries. The model's `load_state_dict` has no part in it."""
        if entries(node) is None:
            return matcher.mismatch(None, place.name, f"the state has a module, the checkpoint {saved_kind(node)}")
        place = place.under(Rule.STATE_DECIDES)
        saved = entries(without_wrapper_names(node, self.entries)) or {}
        finishes = [
            self._match_entry(matcher, name, saved.get(name, ABSENT), place.child(name)) for name in self.entries.values
        ]
        for name in saved:
            if name not in self.entries.values:
                matcher.surplus(place.child(name))
        if all_unchanged(finishes):
            return Unchanged(None)
        if self.entries.tree.hooked:
            hooked = [place.child(prefix).name.rstrip("./") for prefix in self.entries.tree.hooked]
            matcher.findings.warnings.append(
                f"The load hooks of {some(hooked)} are not run, since DeepSpeed keeps the weights outside the model. "
                "If they are to convert what was saved, load the model before deepspeed.initialize."
            )

        def finish() -> None:
            internals.refresh_weights(self._engine)
            for one in finishes:
                one()

        return finish

    def _match_entry(self, matcher: Matching, name: Hashable, node: Node, place: Place) -> Finish:
        value = self.entries.values[name]
        if name not in self.entries.own:
            return self._match_extra_state(matcher, str(name), node, place)
        info = None if node is ABSENT else matcher.saved.info(node)
        if info is None or info.dtype != self._dtypes.get(name) or not matcher.selection.takes(place.name):
            return matcher.match(value, node, place)
        # Weights in the model's own precision need no `cast`: a master takes them exactly.
        matcher.claimed.add(place.name)
        tensor = matcher.targets.describe(value, place.name)
        if matcher.targets.fill(tensor, node, place.name, pad=place.name in matcher.selection.pad, cast=True):
            return giving(None)
        return Unchanged(None)

    def _match_extra_state(self, matcher: Matching, name: str, node: Node, place: Place) -> Finish:
        member, _ = self.entries.tree.locate_clean(name)
        own = map_tensors(self.entries.values[name], detached_copy)
        loaded = matcher.match(own, node, place.under(Rule.SAVED_DECIDES))
        if isinstance(loaded, Unchanged):
            return loaded
        return matcher.as_trial(Trial(place.name), filling(None, member.module.set_extra_state, loaded))
