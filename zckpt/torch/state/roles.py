"""The names under which an optimizer's parameters are saved."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from zckpt.engine.state.tensors import unsupported
from zckpt.engine.state.wrappers import located, locator_of
from zckpt.format.names import Keys, name_of
from zckpt.torch.tensors.memory import storage_key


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


def as_located(param: torch.Tensor, roles: list[Role]) -> list[Role]:
    """The roles of a parameter, with its moments cut as it is itself if its class was given to `register_shard`."""
    if locator_of(param) is None or len(roles) != 1:
        return roles
    (role,) = roles
    name = name_of(role.keys or ())
    shard = located(param, name)
    pieces = shard.local if isinstance(shard.local, list | tuple) else [shard.local]

    def same_view(piece: Any, moment: torch.Tensor) -> torch.Tensor:
        is_inside = storage_key(piece) == storage_key(param) and piece.dtype == param.dtype
        if not is_inside or (moment.stride() != param.stride() and moment.numel() > 1):
            what = "a parameter whose moments cannot be cut as its function cuts it"
            raise unsupported(name, what, "Make it contiguous, and locate it in views of itself")
        start = piece.storage_offset() - param.storage_offset() + moment.storage_offset()
        return moment.as_strided(piece.shape, piece.stride(), start)

    def cut(moment: torch.Tensor) -> Any:
        views = [same_view(piece, moment) for piece in pieces]
        return dataclasses.replace(shard, local=views if pieces is shard.local else views[0])

    return [role._replace(shape=tuple(shard.shape), cut=cut)]


def name_parameters(optimizer: Optimizer, known: Mapping[int, list[Role]]) -> dict[int, list[Role]]:
    """The roles of each parameter, by its id. One that is not `known` goes by its given name, or by its position."""
    given_names: dict[int, str | None] = {}
    positions: dict[int, int] = {}
    params = [(param, group, at) for group in optimizer.param_groups for at, param in enumerate(group["params"])]
    for position, (param, group, at) in enumerate(params):
        positions.setdefault(id(param), position)
        given_names.setdefault(id(param), group["param_names"][at] if "param_names" in group else None)
    roles = _with_distinct_names({param: known[param] for param in positions if known.get(param)})
    taken = {role.name for found in roles.values() for role in found}
    for param, position in positions.items():
        if param not in roles:
            name = given_names[param] or str(position)
            while name in taken:
                name += "_"
            taken.add(name)
            roles[param] = [Role(name)]
    return roles


def _with_distinct_names(roles: dict[int, list[Role]]) -> dict[int, list[Role]]:
    """If two modules each have a "weight", all names begin with their module's keys in the state."""
    every = [role for found in roles.values() for role in found]
    if len({role.name for role in every}) >= len({role.keys for role in every}):
        return roles
    return {
        param: [role._replace(name=".".join(map(str, role.keys or ()))) for role in found]
        for param, found in roles.items()
    }
