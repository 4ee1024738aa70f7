"""The optimizer of an engine that has masters, in the form of a torch optimizer over the model's parameters.

To the rule for optimizers a master is a flat parameter, as under FSDP1: it stands for pieces of several named ones.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from zckpt.engine.load.match.finish import Finish, Unchanged
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place
from zckpt.errors import UnsupportedValueError
from zckpt.format.values import Node
from zckpt.torch.state.deepspeed import internals
from zckpt.torch.state.deepspeed.internals import Fragment, Master
from zckpt.torch.state.optimizers.holder import OptimizerHolder, optimizer_holder
from zckpt.torch.state.roles import Role
from zckpt.torch.tensors.memory import map_tensors, tensors_in


def is_elementwise(base: torch.optim.Optimizer, masters: list[Master]) -> bool:
    """Whether the state is of moments that can be cut as the masters are, and of counters."""
    return all(
        tensor.shape in ((), master.tensor.shape)
        for master in masters
        for tensor in tensors_in(base.state.get(master.tensor))
    )


class MastersOptimizerHolder(MatchingHolder):
    """The base optimizer of an engine. `known` says what the model's parameters are, by their id."""

    groups_key = "param_groups"

    def __init__(
        self, engine: Any, base: torch.optim.Optimizer, masters: list[Master], known: Mapping[int, list[Role]]
    ) -> None:
        super().__init__(base)
        self._engine, self._masters = engine, masters
        roles = {id(master.tensor): [_role_of(one, known) for one in master.fragments] for master in masters}
        with self._masters_in_groups():
            inner = optimizer_holder(base, roles)
        if not isinstance(inner, OptimizerHolder):
            raise UnsupportedValueError(
                f"The state_dict of the DeepSpeed engine's {type(base).__name__} has not the form of torch's, so zckpt "
                "cannot name its moments. Use the engine's save_checkpoint and load_checkpoint."
            )
        self._inner = inner
        self.class_name = inner.class_name

    @contextlib.contextmanager
    def _masters_in_groups(self) -> Iterator[None]:
        """ZeRO-3 keeps the groups empty between its steps."""
        groups = self.owner.param_groups
        before = [group["params"] for group in groups]
        for at, group in enumerate(groups):
            group["params"] = [master.tensor for master in self._masters if master.group == at]
        try:
            yield
        finally:
            for group, params in zip(self.owner.param_groups, before, strict=True):
                group["params"] = params

    def contents(self) -> Any:
        with self._masters_in_groups():
            contents = self._inner.contents()
        # All parameters of a master have one `step`. Saved as a tie, it might be counted up once for each of them.
        return contents | {"state": map_tensors(contents["state"], torch.clone)}

    def parameter_entries(self) -> dict[str, str]:
        with self._masters_in_groups():
            return self._inner.parameter_entries()

    def group_origins(self, node: Node) -> list[set[int]] | None:
        """As `OptimizerHolder.group_origins`."""
        with self._masters_in_groups():
            return self._inner.group_origins(node)

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        with self._masters_in_groups():
            restore = self._inner.match(matcher, node, place)
        if isinstance(restore, Unchanged):
            return restore

        def finish() -> None:
            with self._masters_in_groups():
                restore()
            for master in self._masters:
                self._adapt_state(master.tensor)
            internals.relink_moments(self._engine)

        return finish

    def _adapt_state(self, master: torch.Tensor) -> None:
        """Give what another optimizer saved the types that this one's step needs. No value changes."""
        state = self.owner.state.get(master, {})
        counts_in_ints = type(self.owner).__module__.startswith("deepspeed.ops.")
        for key, value in state.items():
            if not isinstance(value, torch.Tensor) or not value.is_floating_point():
                continue
            if key == "step" and counts_in_ints:
                state[key] = int(value)
            elif value.shape == master.shape and value.itemsize < master.itemsize:  # of a plain bfloat16 model
                state[key] = value.to(master.dtype)


def _role_of(fragment: Fragment, known: Mapping[int, list[Role]]) -> Role:
    return known[id(fragment.param)][0]._replace(shape=fragment.shape, cut=fragment.cut, is_hooked=False)
