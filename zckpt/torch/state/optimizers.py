"""Optimizers, with their state keyed by parameter name."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from zckpt.engine.load.binder import ABSENT, Binder, saved_kind
from zckpt.engine.state.adapter import Accessors, Holder
from zckpt.engine.state.finish import Finish, Unchanged, all_unchanged
from zckpt.errors import UnsupportedValueError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, entries
from zckpt.torch import internals
from zckpt.torch.state.param_groups import GroupMatcher, foreign_options, names_for_numbers, options_of, parse_groups
from zckpt.torch.state.param_state import StateBinder, share_of
from zckpt.torch.state.roles import Role, name_parameters

_UNNAMED = "To match parameters by name, pass the model in the same state, as in {'model': model, 'optim': optim}."


def optimizer_holder(optimizer: Any, known: Mapping[int, list[Role]]) -> Holder:
    """`known` says what the tensors of the state are, by their id."""
    while isinstance(optimizer, internals.loaded("accelerate.optimizer", "AcceleratedOptimizer")):
        optimizer = vars(optimizer)["optimizer"]
    local = optimizer
    if isinstance(optimizer, internals.loaded("torch.distributed.optim", "ZeroRedundancyOptimizer")):
        local = vars(optimizer).get("optim")
        if not isinstance(local, Optimizer):
            raise UnsupportedValueError(
                "A ZeroRedundancyOptimizer with overlap_with_ddp=True gives no access to its state. Turn that off."
            )
    contents = local.state_dict()
    if _is_standard(contents, local):
        return OptimizerHolder(optimizer, local, contents, known)
    return Accessors(lambda: contents, local.load_state_dict)  # such as a container of several optimizers


def _is_standard(contents: Any, optimizer: Optimizer) -> bool:
    try:
        listed = [group["params"] for group in contents["param_groups"]]
        return (
            isinstance(contents["state"], dict)
            and [len(numbers) for numbers in listed] == [len(group["params"]) for group in optimizer.param_groups]
            and all(type(number) is int for numbers in listed for number in numbers)
        )
    except (LookupError, TypeError, AttributeError):
        return False


@dataclass(frozen=True)
class _Loaded:
    #: By parameter, and by any other key for the optimizer as a whole.
    state: dict[Any, Any]
    options: list[dict[str, Any]]
    #: What an override of `state_dict` has added.
    extras: dict[Any, Any]


class OptimizerHolder(Holder):
    groups_key = "param_groups"

    def __init__(self, owner: Optimizer, local: Any, contents: dict[str, Any], known: Mapping[int, list[Role]]) -> None:
        """`local` has this rank's state, and gave the contents. Under ZeRO the owner has just the groups."""
        super().__init__(owner)
        self._local, self._known = local, known
        self.class_name = f"{type(local).__module__}.{type(local).__qualname__}"
        numbers = [number for group in contents["param_groups"] for number in group["params"]]
        self._params = [param for group in local.param_groups for param in group["params"]]
        by_number = dict(zip(numbers, self._params, strict=True))
        self._states = {by_number[key]: value for key, value in contents["state"].items() if key in by_number}
        self._general = {key: value for key, value in contents["state"].items() if key not in by_number}
        self._options = list(map(options_of, contents["param_groups"] if local is owner else owner.param_groups))
        self._extras: dict[Any, Any] = {
            key: value for key, value in contents.items() if key not in ("state", "param_groups")
        }

    @functools.cached_property
    def _roles(self) -> dict[int, list[Role]]:
        return name_parameters(self.owner, self._known)

    @functools.cached_property
    def _names(self) -> list[list[str]]:
        """Those of each group."""
        groups = self.owner.param_groups
        return [[role.name for param in group["params"] for role in self._roles[id(param)]] for group in groups]

    def contents(self) -> Any:
        state = {
            role.name: share_of(role, param, self._states[param])
            for param in self._params
            if param in self._states
            for role in self._roles[id(param)]
            if not role.is_idle
        }
        groups = [options | {"params": names} for options, names in zip(self._options, self._names, strict=True)]
        return {"state": state | self._general, "param_groups": groups, **self._extras}

    def bind(self, binder: Binder, node: Node, keys: Keys) -> Finish:
        saved, name, state_keys = entries(node) or {}, name_of(keys), (*keys, "state")
        saved_state, groups = entries(saved.get("state")), parse_groups(saved.get("param_groups"))
        if saved_state is None or groups is None:
            return binder.mismatch(None, name, f"the state has an optimizer, the checkpoint {saved_kind(node)}")
        if foreign := foreign_options(groups, self._options):
            text = f"an optimizer with {foreign[0]} in the state, one with {foreign[1]} in the checkpoint"
            return binder.mismatch(None, name, text) if binder.selection.takes(name) else binder.skip(None, name)
        is_cut = any(role.cut for roles in self._roles.values() for role in roles)
        if not is_cut and (names := names_for_numbers(groups, self._names)):
            saved_state = {names.get(key, key): child for key, child in saved_state.items()}
            groups = [group._replace(names=[names[number] for number in group.names]) for group in groups]

        matcher = GroupMatcher(binder, groups, (*keys, "param_groups"))
        wanted = self._choose(binder, matcher.group_of, saved_state, state_keys)
        is_builtin = type(self._local).__module__.startswith("torch.optim.")
        options: list[Finish] = []
        state: dict[Any, Finish] = {}
        for at, group in enumerate(self._local.param_groups):
            finish, preview = matcher.bind(at, self._options[at], self._names[at])
            options.append(finish)
            for param in group["params"]:
                own = StateBinder(
                    binder, saved_state, state_keys, param, self._states.get(param), is_builtin=is_builtin
                )
                roles = [role for role in self._roles[id(param)] if role.name in wanted and not role.is_idle]
                state[param] = own.bind(
                    roles, is_step_on_device=bool(preview.get("capturable") or preview.get("fused"))
                )
        general = {key: child for key, child in saved_state.items() if key not in matcher.group_of}
        for key in self._general | general:
            if key in general or not binder.selection.takes(name_of((*state_keys, key))):
                state[key] = binder.bind(self._general.get(key), general.get(key, ABSENT), (*state_keys, key), "free")
        extras = {
            key: binder.bind(self._extras.get(key), saved.get(key, ABSENT), (*keys, key), "free")
            for key in self._extras | saved
            if key not in ("state", "param_groups")
        }
        if all_unchanged([*state.values(), *options, *extras.values()]):
            return Unchanged(None)
        return lambda: _Loaded(_finished(state), [finish() for finish in options], _finished(extras))

    def _choose(
        self, binder: Binder, saved_names: Mapping[Any, int], saved: dict[Hashable, Node], keys: Keys
    ) -> set[str]:
        """The names whose state is to be loaded. The others go into the findings."""
        selection, wanted = binder.selection, set()
        roles = {role.name: role for found in self._roles.values() for role in found}
        for role in roles.values():
            name = name_of((*keys, role.name))
            binder.claimed.add(name)
            inside = (f"{name}/{key}" for key in entries(saved.get(role.name)) or ())
            # Excluding a parameter excludes its optimizer state too.
            is_excluded = bool(selection.exclude) and role.keys is not None and name_of(role.keys) in selection.exclude
            if is_excluded or not (selection.takes(name) or any(map(selection.takes, inside))):
                binder.skip(None, name)
            elif role.name in saved_names:
                wanted.add(role.name)
            else:
                binder.findings.missing.append(name)
                if role.keys is None:
                    binder.findings.hints.append(_UNNAMED)
        modules = {role.keys[:-1] for role in roles.values() if role.keys}
        for other in (name for name in saved_names if name not in roles):
            if any(name_of((*module, other)) in selection.exclude for module in modules):
                binder.findings.unasked.append(name_of((*keys, other)))
            else:
                binder.surplus(name_of((*keys, other)))
        return wanted

    def restore(self, contents: _Loaded) -> None:
        state = {key: value for key, value in contents.state.items() if value is not None or not torch.is_tensor(key)}
        if internals.customizes_optimizer_state(self._local):
            self._restore_by_method(state, contents)
        else:
            self._restore_directly(state, contents.options)
        if self._local is not self.owner:
            _set_options(self.owner.param_groups, contents.options)

    def _restore_directly(self, state: dict[Any, Any], options: list[dict[str, Any]]) -> None:
        """As `load_state_dict` ends. Before that it would cast the state, in time quadratic in a group's length."""
        local = self._local
        local.state.clear()
        local.state.update(state)
        _set_options(local.param_groups, options)
        local.__setstate__({"state": local.state, "param_groups": local.param_groups})

    def _restore_by_method(self, state: dict[Any, Any], contents: _Loaded) -> None:
        local, numbers = self._local, {param: at for at, param in enumerate(self._params)}
        groups = [
            options | {"params": [numbers[param] for param in group["params"]]}
            for options, group in zip(contents.options, local.param_groups, strict=True)
        ]
        numbered = {numbers.get(key, key): value for key, value in state.items()}
        local.load_state_dict({"state": numbered, "param_groups": groups, **contents.extras})
        for param in self._params:
            _undo_casts(state.get(param), local.state.get(param), param)


def _finished(finishes: dict[Any, Finish]) -> dict[Any, Any]:
    return {key: finish() for key, finish in finishes.items()}


def _set_options(groups: list[dict[str, Any]], options: list[dict[str, Any]]) -> None:
    """In place, so that whoever holds a group, a scheduler or a logger, goes on seeing the live one."""
    for group, new in zip(groups, options, strict=True):
        for key in options_of(group).keys() - new.keys():
            del group[key]
        group.update(new)


def _undo_casts(saved: Any, loaded: Any, param: torch.Tensor) -> None:
    """`load_state_dict` turns every tensor into its parameter's dtype."""
    if isinstance(saved, dict) and isinstance(loaded, dict):
        for key, value in saved.items():
            if torch.is_tensor(value) and value.dtype != param.dtype == getattr(loaded.get(key), "dtype", None):
                loaded[key] = value
