"""Put a loaded state into an optimizer, as its `load_state_dict` would, but without changing any tensor's dtype."""

from dataclasses import dataclass
from typing import Any

import torch

from zckpt.torch import internals
from zckpt.torch.state.optimizers.groups import options_of
from zckpt.torch.tensors.describe import is_dtensor
from zckpt.torch.tensors.subclasses import torchao
from zckpt.torch.tensors.subclasses.inner import is_subclass


@dataclass(frozen=True)
class Loaded:
    """An optimizer's state, ready to be put in."""

    #: By parameter, and by any other key for the optimizer as a whole.
    state: dict[Any, Any]
    options: list[dict[str, Any]]
    #: What an override of `state_dict` has added.
    extras: dict[Any, Any]


def restore(optimizer: Any, loaded: Loaded) -> None:
    """Overrides and hooks are run if there are any."""
    if torchao.is_low_bit_optimizer(optimizer):  # its step refuses the float that another optimizer has saved
        for options in loaded.options:
            if not torch.is_tensor(options["lr"]):
                options["lr"] = torch.tensor(options["lr"], dtype=torch.float32)
    if internals.customizes_optimizer_state(optimizer):
        _restore_by_method(optimizer, loaded)
        return
    # This is how `load_state_dict` ends. Before that it would cast the state, in time quadratic in a group's length.
    optimizer.state.clear()
    optimizer.state.update(loaded.state)
    set_options(optimizer.param_groups, loaded.options)
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})


def set_options(groups: list[dict[str, Any]], options: list[dict[str, Any]]) -> None:
    """In place, so that whoever holds a group, a scheduler or a logger, goes on seeing the live one."""
    for group, new in zip(groups, options, strict=True):
        for key in options_of(group).keys() - new.keys():
            del group[key]
        group.update(new)


def _restore_by_method(optimizer: Any, loaded: Loaded) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    numbers = {param: at for at, param in enumerate(params)}
    groups = [
        options | {"params": [numbers[param] for param in group["params"]]}
        for options, group in zip(loaded.options, optimizer.param_groups, strict=True)
    ]
    state = {numbers.get(key, key): value for key, value in loaded.state.items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups, **loaded.extras})
    _undo_casts(optimizer, numbers, loaded.state)


def _undo_casts(optimizer: Any, numbers: dict[torch.Tensor, int], saved: dict[Any, Any]) -> None:
    """`load_state_dict` gives every tensor its parameter's dtype, which rounds float32 moments of bfloat16 weights.

    That is undone only where `state_dict` hands out the live tensor: one that converts it counts on the cast.
    """
    casts = [
        (param, key, value)
        for param in numbers
        if isinstance(saved.get(param), dict) and isinstance(optimizer.state.get(param), dict)
        for key, value in saved[param].items()
        if _is_cast_of(optimizer.state[param].get(key), value, param.dtype)
    ]
    handed_out = optimizer.state_dict()["state"] if casts else {}
    for param, key, value in casts:
        if handed_out.get(numbers[param], {}).get(key) is optimizer.state[param][key]:
            optimizer.state[param][key] = value


def _is_cast_of(live: Any, saved: Any, dtype: torch.dtype) -> bool:
    if not (torch.is_tensor(live) and torch.is_tensor(saved)) or saved.dtype == dtype or live.dtype != dtype:
        return False
    if is_subclass(live) or is_subclass(saved):  # a cast leaves their inner tensors as they are
        return False
    live, saved = (internals.local_tensor(one) if is_dtensor(one) else one for one in (live, saved))
    return live.shape == saved.shape and torch.allclose(live, saved.to(live), rtol=0, atol=0, equal_nan=True)
