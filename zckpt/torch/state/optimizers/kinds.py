"""Whether the state of one kind of optimizer can serve another."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from zckpt.format.values import Node, entries
from zckpt.torch.internals import customizes_optimizer_state
from zckpt.torch.state.optimizers.groups import SavedGroup


class _Needs(NamedTuple):
    """What the step of one of torch's optimizers looks up, and would not find after loading another's state."""

    state: set[str]
    options: set[str]


_ADAM = {"step", "exp_avg", "exp_avg_sq"}
_NEEDS = {
    "Adadelta": _Needs({"step", "square_avg", "acc_delta"}, {"rho", "eps"}),
    "Adafactor": _Needs({"step"}, {"beta2_decay", "d"}),
    "Adagrad": _Needs({"step", "sum"}, {"lr_decay"}),
    "Adam": _Needs(_ADAM, {"betas"}),
    "Adamax": _Needs({"step", "exp_avg", "exp_inf"}, {"betas"}),
    "ASGD": _Needs({"step", "ax", "eta", "mu"}, {"lambd", "t0"}),
    "LBFGS": _Needs({"n_iter"}, {"history_size"}),
    "Muon": _Needs({"momentum_buffer"}, {"ns_steps", "ns_coefficients"}),
    "NAdam": _Needs(_ADAM | {"mu_product"}, {"betas", "momentum_decay"}),
    "RAdam": _Needs(_ADAM, {"betas"}),
    "RMSprop": _Needs({"step", "square_avg"}, {"alpha"}),
    "Rprop": _Needs({"step", "prev", "step_size"}, {"etas"}),
    "SGD": _Needs(set(), {"momentum", "dampening"}),
    "SparseAdam": _Needs(_ADAM, {"betas"}),
}
#: Options that tell algorithms apart, in torch's optimizers and in most others.
_TRAITS = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd", "beta2_decay", "history_size", "ns_steps"}


def class_name(optimizer: Any) -> str:
    """The label that a checkpoint records."""
    module = type(optimizer).__module__.replace("__mp_main__", "__main__")  # a script's name in a spawned process
    return f"{module}.{type(optimizer).__qualname__}"


def why_unfit(
    optimizer: Any,
    own_states: Iterable[Any],
    saved_class: str | None,
    saved_groups: list[SavedGroup],
    saved_states: Mapping[Hashable, Node],
) -> str | None:
    """Why a saved state cannot serve the optimizer; None if it may. Only format 1.1 has the saved class."""
    is_same_class, needs = saved_class == class_name(optimizer), _needs(optimizer)
    if is_same_class and needs is None:
        return None
    own_options = {str(key) for group in optimizer.param_groups for key in group}
    saved_options = {str(key) for group in saved_groups for key in group.options}
    classes = f"{class_name(optimizer)} in the state, {saved_class or 'another'} in the checkpoint"
    only_own, only_saved = _TRAITS & (own_options - saved_options), _TRAITS & (saved_options - own_options)
    if only_own and only_saved and not is_same_class:
        return f"an optimizer with {sorted(only_own)} in the state, one with {sorted(only_saved)} in the checkpoint"
    saved_keys = {key for node in saved_states.values() for key in entries(node) or ()}
    lacking: set[Any] = set()
    if needs is not None and (saved_keys or saved_class) and not is_same_class:
        lacking |= needs.options - saved_options
    if needs is not None and saved_keys:  # even in the same class, a hook may have saved them under other keys
        lacking |= needs.state - saved_keys
    elif saved_keys and saved_class:  # all that is known of its step is what its state has now
        lacking = {key for state in own_states if isinstance(state, dict) for key in state} - saved_keys
    if lacking:
        return f"{classes}, which has no {sorted(map(str, lacking))}; exclude the optimizer to start it afresh"
    return None


def _needs(optimizer: Any) -> _Needs | None:
    """None unless it takes its steps with torch's code, and loads its state with it too."""
    if not type(optimizer).step.__module__.startswith("torch.optim.") or customizes_optimizer_state(optimizer):
        return None
    bases = (cls.__name__ for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim"))
    return next((_NEEDS[name] for name in bases if name in _NEEDS), None)


def goes_by_order(optimizer: Any) -> bool:
    """Whether its state is for all parameters laid end to end, so that they must come in the saved order."""
    return isinstance(optimizer, torch.optim.LBFGS)
