"""The names under which an optimizer's parameters are saved."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from zckpt.format.names import Keys


class Role(NamedTuple):
    """One named tensor that a parameter stands for. An FSDP1 flat parameter stands for many."""

    name: str
    #: Where the tensor lies in the state; None if only the optimizer has it.
    keys: Keys | None = None
    #: For a parameter that is a piece of the tensor without knowing it: the global shape, and a function that gives
    #: its elements in any tensor like the parameter as a Shard or FlatShard.
    shape: tuple[int, ...] | None = None
    cut: Callable[[torch.Tensor], Any] | None = None
    #: FSDP1 gives a parameter with no local elements no gradient, so this rank has no state for it.
    is_idle: bool = False
    #: Whether a load hook sees the parameter, and so may have it under another name than the checkpoint has.
    is_hooked: bool = False


def name_parameters(optimizer: Optimizer, known: Mapping[int, list[Role]]) -> dict[int, list[Role]]:
    """By the parameter's id. One that is not known goes by the name that it was given, or by its position."""
    params = [
        (id(param), group["param_names"][at] if "param_names" in group else None)
        for group in optimizer.param_groups
        for at, param in enumerate(group["params"])
    ]
    roles = {param: found for param, _ in params if (found := known.get(param))}
    every = [role for found in roles.values() for role in found]
    if len({role.name for role in every}) < len({role.keys for role in every}):  # two modules, each with a "weight"
        roles = {
            param: [role._replace(name=".".join(map(str, role.keys or ()))) for role in found]
            for param, found in roles.items()
        }
    taken = {role.name for found in roles.values() for role in found}
    for at, (param, given) in enumerate(params):
        if param not in roles:
            name = given or str(at)
            while name in taken:
                name += "_"
            taken.add(name)
            roles[param] = [Role(name)]
    return roles
