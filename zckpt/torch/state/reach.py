"""Find the modules, optimizers and other stateful objects that a user's own object stands for."""

import functools
import inspect
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from zckpt.engine.state.adapter import SCALARS

_MAX_DEPTH = 6
# A longer container is data, such as a replay buffer. The second bound ends the search through a large trainer.
_MAX_LENGTH = 4096
_MAX_OBJECTS = 20_000


def reachable(owner: Any) -> list[Any]:
    """The stateful objects that an object's attributes and its two methods refer to, the nearest first.

    If its `load_state_dict` is a method of another object, that one counts as stateful too.
    """
    found: list[Any] = []
    loaders = {id(getattr(owner.load_state_dict, "__self__", None))}
    seen: dict[int, Any] = {id(owner): owner}
    level = [*_references(owner), owner.state_dict, owner.load_state_dict]
    for _ in range(_MAX_DEPTH):
        further: list[Any] = []
        for value in level:
            if type(value) in SCALARS or id(value) in seen or len(seen) > _MAX_OBJECTS:
                continue
            seen[id(value)] = value  # kept, so that no other value gets its id
            load = inspect.getattr_static(value, "load_state_dict", None)  # which runs none of its code
            if not isinstance(value, type) and (load is not None or id(value) in loaders):
                found.append(value)
                loaders.add(id(getattr(load, "__self__", None)))
            if not isinstance(value, nn.Module | torch.Tensor | type | ModuleType):
                further += _references(value)
        level = further
    return found


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MAX_LENGTH else []
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        return _variables(value)
    if isinstance(value, torch.optim.Optimizer):  # it may wrap others; its state and its groups lead nowhere
        return [item for name, item in vars(value).items() if name not in ("state", "param_groups")]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots]


def _variables(function: FunctionType) -> list[Any]:
    """What a function closes over, and the globals that it names, as a script's `model`. Not other functions."""
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    found = [value for value in found if not isinstance(value, FunctionType)]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            continue
    return found
