"""Optimizers, with their state keyed by parameter name. Loading builds it from the manifest, not by a step."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from zckpt.engine.adapter import Holder
from zckpt.engine.binder import ABSENT, Binder, Finish
from zckpt.engine.wrappers import FlatShard
from zckpt.format.dtypes import is_float
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, entries
from zckpt.torch import internals
from zckpt.torch.modules import Member
from zckpt.torch.param_groups import match_groups
from zckpt.torch.tensors import DTYPES, is_dtensor

_UNNAMED = "pass the model in the same state, as in {'model': model, 'optim': optim}"


@dataclass(frozen=True)
class _Part:
    """One named tensor that a parameter stands for. An FSDP1 flat parameter stands for many."""

    name: str
    param: torch.Tensor
    member: Member | None

    @property
    def flat(self) -> internals.FlatMember | None:
        return self.member.flat if self.member else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.flat.shape if self.flat else tuple(self.param.shape)

    def view(self, key: Hashable, value: Any) -> Any:
        """This part's share of one entry of the parameter's state."""
        flat = self.flat
        if flat is None or key == "step" or not isinstance(value, torch.Tensor) or not value.ndim:
            return value
        offset = 0 if flat.param is self.param else flat.offset
        return FlatShard(value.reshape(-1)[offset : offset + flat.length], shape=flat.shape, start=flat.start)


class OptimizerHolder(Holder):
    groups_key = "param_groups"

    def __init__(self, optimizer: Optimizer, members: Mapping[int, list[Member]]) -> None:
        # Accelerate's wrapper forwards to the real one.
        while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
            optimizer = inner
        super().__init__(optimizer)
        zero = internals.loaded("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
        #: The optimizer that has this rank's state. Under ZeRO the owner has just the groups.
        self._local: Any = self.owner.optim if isinstance(optimizer, zero) else optimizer
        self._parts = _name_parts(optimizer, members)

    def _params(self, optimizer: Any) -> list[torch.Tensor]:
        return [param for group in optimizer.param_groups for param in group["params"]]

    def _names(self, group: Mapping[str, Any]) -> list[str]:
        return [part.name for param in group["params"] for part in self._parts[id(param)]]

    def contents(self) -> Any:
        own = self._local.state_dict()
        numbers = [number for group in own["param_groups"] for number in group["params"]]
        params = dict(zip(numbers, self._params(self._local), strict=True))
        state = {}
        for number, entry in own["state"].items():
            if number not in params:  # state of the optimizer as a whole
                state[number] = entry
                continue
            for part in self._parts[id(params[number])]:
                is_flat = part.flat is not None
                if not is_flat or part.flat.length:  # type: ignore[union-attr]
                    state[part.name] = (
                        {key: part.view(key, value) for key, value in entry.items()} if is_flat else entry
                    )
        options = own["param_groups"] if self._local is self.owner else self.owner.param_groups
        groups = [
            {key: value for key, value in saved.items() if key not in ("params", "param_names")}
            | {"params": self._names(live)}
            for saved, live in zip(options, self.owner.param_groups, strict=True)
        ]
        return {**own, "state": state, "param_groups": groups}

    def bind(self, binder: Binder, node: Node, keys: Keys) -> Finish:
        current = self.contents()
        saved = entries(node) or {}
        saved_state = entries(saved.get("state"))
        if saved_state is None or type(saved.get("param_groups")) is not list:
            binder.mismatch(None, name_of(keys), "the state has an optimizer, the checkpoint has not")
            return lambda: None
        is_unnamed = any(part.member is None for parts in self._parts.values() for part in parts)
        hint = f" (to match parameters by name, {_UNNAMED})" if is_unnamed else ""
        left = {part.name for parts in self._parts.values() for part in parts if _is_left_out(binder, part, keys)}
        groups, known = match_groups(binder, current["param_groups"], saved["param_groups"], keys, left, hint)
        names = {part.name for parts in self._parts.values() for part in parts}
        binder.claimed.update(name_of((*keys, "state", name)) for name in names)
        states = {}
        for group in self._local.param_groups:
            for param in group["params"]:
                wanted = [part for part in self._parts[id(param)] if part.name in known and part.name not in left]
                states[param] = self._bind_param(binder, param, group, wanted, saved_state, (*keys, "state"))
        listed = {name for group in saved["param_groups"] for name in group.get("params", ())}
        general = {
            key: binder.bind(current["state"].get(key), child, (*keys, "state", key), "free")
            for key, child in saved_state.items()
            if key not in names and key not in listed
        }
        extras = {
            key: binder.bind(current.get(key), saved.get(key, ABSENT), (*keys, key), "free")
            for key in (*current, *saved)
            if key not in ("state", "param_groups")
        }
        return lambda: _Loaded(_finished(states), _finished(general), _finished(extras), groups())

    def _bind_param(
        self,
        binder: Binder,
        param: Any,
        group: Mapping[str, Any],
        parts: list[_Part],
        saved: dict[Hashable, Node],
        keys: Keys,
    ) -> Finish:
        """What `state[param]` becomes; None for no state."""
        current = self._local.state.get(param)
        built: dict[Hashable, Any] = {}
        finishes: dict[Hashable, Finish] = {}
        loaded = 0
        for part in parts:
            saved_shape = _saved_shape(binder, part)
            own, entry = (*keys, part.name), entries(saved.get(part.name, {}))
            if entry is None:
                return binder.bind(current, saved[part.name], own, "free")
            model_name = name_of(part.member.keys) if part.member else ""
            if entry and saved_shape != part.shape:
                if name_of(own) not in binder.selection.pad and model_name not in binder.selection.pad:
                    text = f"for a parameter of shape {list(part.shape)}, but saved for one of {list(saved_shape)}"
                    binder.mismatch(None, name_of(own), text)
                    continue
                binder.selection.pad.add(name_of(own))
            loaded += 1
            if part.flat and not part.flat.length and part.flat.param is param:
                continue  # FSDP1 gives a parameter with no local elements no gradient, and so no state
            for key, child in entry.items():
                old = (current or {}).get(key)
                if not binder.selection.takes(name_of((*own, key))):
                    binder.findings.skipped.append(name_of((*own, key)))
                    built.update({key: old} if key in (current or {}) else {})
                elif (info := binder.info(child)) is None:
                    finishes[key] = binder.bind(old, child, (*own, key), "free")
                else:
                    is_elementwise = key != "step" and info.shape == saved_shape
                    if key not in built:
                        casts = (
                            is_elementwise and is_float(info.dtype) and name_of((*own, key)) in binder.selection.cast
                        )
                        built[key] = _room(info, key, param, old, group, is_elementwise, casts)
                    elif not is_elementwise:
                        continue  # one step count serves all members of a flat parameter
                    target = part.view(key, built[key]) if is_elementwise else built[key]
                    binder.bind_own(target, child, (*own, key), is_new=built[key] is not old)
        if not loaded:
            return lambda: current
        order = [key for part in parts for key in entries(saved.get(part.name)) or ()]
        if not order and not any(part.name in saved for part in parts):
            return lambda: None
        return lambda: {
            key: finishes[key]() if key in finishes else built[key] for key in order if key in finishes or key in built
        }

    def restore(self, contents: Any) -> None:
        if not isinstance(contents, _Loaded):
            raise TypeError("An optimizer's state cannot come from a merge function.")
        local, params = self._local, self._params(self._local)
        states = {param: state for param, state in contents.states.items() if state is not None}
        counter = iter(range(len(params)))
        groups = [
            {**options, "params": [next(counter) for _ in group["params"]]}
            for options, group in zip(contents.groups, local.param_groups, strict=True)
        ]
        # The stock method would only copy each state into the parameter's dtype. An override may need to see it.
        is_stock = type(local).load_state_dict is Optimizer.load_state_dict
        numbered = {} if is_stock else {at: states[param] for at, param in enumerate(params) if param in states}
        old_groups = list(local.param_groups)
        local.load_state_dict({**contents.extras, "state": numbered | contents.general, "param_groups": groups})
        for param, state in states.items():
            if is_stock:
                local.state[param] = state
            else:
                local.state[param].update(_recast(state, local.state[param]))
        if is_stock:  # whoever holds one of the old groups, a scheduler or a logger, goes on seeing the live one
            for old, new in zip(old_groups, local.param_groups, strict=True):
                old.clear()
                old.update(new)
            local.param_groups = old_groups
        if local is not self.owner:
            for group, options in zip(self.owner.param_groups, contents.groups, strict=True):
                group.update(options)


@dataclass(frozen=True)
class _Loaded:
    states: dict[Any, Any]
    general: dict[Any, Any]
    extras: dict[Any, Any]
    groups: list[dict[str, Any]]


def _finished(finishes: dict[Any, Finish]) -> dict[Any, Any]:
    return {key: finish() for key, finish in finishes.items()}


def _recast(saved: dict[Any, Any], loaded: dict[Any, Any]) -> dict[Any, Any]:
    """The saved tensors that `load_state_dict` turned into another dtype."""
    return {
        key: value
        for key, value in saved.items()
        if isinstance(value, torch.Tensor) and getattr(loaded.get(key), "dtype", value.dtype) != value.dtype
    }


def _name_parts(optimizer: Optimizer, members: Mapping[int, list[Member]]) -> dict[int, list[_Part]]:
    """By the parameter's id. Without its module, a parameter goes by the name it was given, or by its position."""
    params = [
        (param, group["param_names"][at] if "param_names" in group else None)
        for group in optimizer.param_groups
        for at, param in enumerate(group["params"])
    ]
    found = [member for param, _ in params for member in members.get(id(param), ())]
    is_ambiguous = len({member.name for member in found}) < len({member.keys for member in found})

    def label(member: Member) -> str:
        return ".".join(map(str, member.keys)) if is_ambiguous else member.name

    parts: dict[int, list[_Part]] = {}
    taken = {label(member) for member in found}
    for at, (param, given) in enumerate(params):
        if id(param) in members:
            parts[id(param)] = [_Part(label(member), param, member) for member in members[id(param)]]
        elif id(param) not in parts:
            name = given or str(at)
            while name in taken:
                name += "_"
            taken.add(name)
            parts[id(param)] = [_Part(name, param, None)]
    return parts


def _is_left_out(binder: Binder, part: _Part, keys: Keys) -> bool:
    """Excluding a parameter excludes its optimizer state too."""
    name = name_of((*keys, "state", part.name))
    is_excluded = part.member and name_of(part.member.keys) in binder.selection.exclude
    if is_excluded or not binder.selection.takes(name):
        binder.findings.skipped.append(name)
        return True
    return False


def _saved_shape(binder: Binder, part: _Part) -> tuple[int, ...]:
    """The shape that the parameter had in the checkpoint."""
    node = binder.saved_at(part.member.keys) if part.member else None
    return info.shape if (info := binder.info(node)) else part.shape


def _room(
    info: TensorInfo, key: Hashable, param: Any, old: Any, group: Mapping[str, Any], is_elementwise: bool, casts: bool
) -> torch.Tensor:
    """The tensor to load one entry of a parameter's state into: the one it has, if that fits."""
    dtype = param.dtype if casts else DTYPES[info.dtype]
    shape = tuple(param.shape) if is_elementwise else info.shape
    if isinstance(old, torch.Tensor) and (old.dtype, tuple(old.shape)) == (dtype, shape):
        return old
    if is_elementwise:
        # What a load does not cover must be zero: padding, and the members of a flat parameter that have no state.
        make = torch.empty_like if shape == info.shape else torch.zeros_like
        return make(param, dtype=dtype, requires_grad=False)
    on_device = bool(shape) or bool(group.get("capturable") or group.get("fused"))
    tensor = torch.empty(shape, dtype=dtype, device=param.device if on_device else "cpu")
    if shape and is_dtensor(param):
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(tensor, param.device_mesh)
    return tensor
