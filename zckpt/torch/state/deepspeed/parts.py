"""Take an engine apart into the model, optimizer and other objects that a loop without DeepSpeed would have."""

import functools
from typing import Any

import torch

from zckpt.engine.load.match.matching import Matching
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.holders import Accessors, Holder
from zckpt.format.names import Keys
from zckpt.torch.state.deepspeed import internals
from zckpt.torch.state.deepspeed.optimizer import MastersOptimizerHolder, is_elementwise
from zckpt.torch.state.deepspeed.weights import WeightsHolder
from zckpt.torch.state.modules.holder import ModuleHolder
from zckpt.torch.state.objects import ObjectHolder
from zckpt.torch.state.optimizers.holder import OptimizerHolder, optimizer_holder
from zckpt.torch.state.roles import Role


class Parts:
    """The holders of an engine's parts. `model_keys` says where its model lies in the state."""

    def __init__(self, engine: Any, model_keys: Keys, adapter: Adapter) -> None:
        self._engine, self._model_keys, self._adapter = engine, model_keys, adapter
        #: The feature that keeps zckpt from taking the engine apart, if any. Nothing else may be used then.
        self.unsupported = internals.unsupported_feature(engine) or self._unsupported_state()

    def _unsupported_state(self) -> str | None:
        base = internals.base_optimizer(self._engine)
        if not isinstance(base, torch.optim.Optimizer | None):
            return f"a {type(base).__name__}, which is no torch optimizer"
        if base is not None and not is_elementwise(base, self._masters):
            return f"a {type(base).__name__}, whose state is not shaped like the weights"
        if any(id(one.param) not in self._roles for master in self._masters for one in master.fragments):
            return "an optimizer that has parameters from outside the model"
        computed = self.model.computed_entries() if isinstance(self.model, WeightsHolder) else []
        if computed:
            return f"a model whose own state_dict code makes the entry {computed[0]!r}"
        return None

    @functools.cached_property
    def _masters(self) -> list[internals.Master]:
        return internals.masters(self._engine)

    @functools.cached_property
    def model(self) -> ModuleHolder:
        """The holder of the weights and buffers."""
        shards = internals.partitioned_weights(self._engine)
        for master in self._masters:
            shards |= {id(fragment.param): fragment.cut(master.tensor) for fragment in master.fragments}
        if not shards:
            return ModuleHolder(self._engine.module, self._model_keys, self._adapter)
        return WeightsHolder(self._engine, self._model_keys, self._adapter, shards)

    @property
    def has_shards(self) -> bool:
        """Whether the real weights lie outside the model's parameters."""
        return isinstance(self.model, WeightsHolder)

    @functools.cached_property
    def _roles(self) -> dict[int, list[Role]]:
        """What each tensor of the model stands for, by its id. A tied one goes by its first name."""
        model = self.model
        listed = model.roles if isinstance(model, WeightsHolder) else list(model.entries.roles())
        return {id(tensor): roles for tensor, roles in reversed(listed)}

    @functools.cached_property
    def _optimizer(self) -> Holder | None:
        base = internals.base_optimizer(self._engine)
        if base is None:
            return None
        if self._masters:
            return MastersOptimizerHolder(self._engine, base, self._masters, self._roles)
        return optimizer_holder(base, self._roles)

    def _group_origins(self, matcher: Matching, _: object) -> list[set[int]] | None:
        if not isinstance(self._optimizer, OptimizerHolder | MastersOptimizerHolder):
            return None
        return self._optimizer.group_origins(matcher.saved.at((*self._model_keys[:-1], "optim")))

    def by_name(self) -> dict[str, Any]:
        """The parts that this engine has, in the order in which they are loaded."""
        engine = self._engine
        parts: dict[str, Any] = {"model": self.model, "optim": self._optimizer}
        if engine.lr_scheduler is not None:
            parts["lr_scheduler"] = ObjectHolder(engine.lr_scheduler, self._group_origins, lambda tensor: None)
        scaler = internals.dynamic_loss_scaler(engine)
        if scaler is not None:
            parts["loss_scaler"] = Accessors(lambda: internals.loss_scaler_state(scaler), vars(scaler).update)
        parts["grad_scaler"] = internals.autocast_scaler(engine)
        return {key: part for key, part in parts.items() if part is not None} | internals.counters(engine)
