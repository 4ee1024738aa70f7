"""What an optimizer keeps for one parameter. A load builds it from the manifest, not by taking a step."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from zckpt.engine.load.binder import Binder
from zckpt.engine.state.finish import Finish, Unchanged
from zckpt.format.dtypes import is_float
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, entries
from zckpt.torch.state.roles import Role
from zckpt.torch.tensors.describe import DTYPES, is_dtensor

# In torch's optimizers these have no axes; only by name can they be told from the moments of a parameter without any.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# In torch's optimizers these have the shape of their parameter.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "variance")


def share_of(role: Role, param: torch.Tensor, state: Any) -> Any:
    """What is saved, for one of its roles, of a parameter with this state."""
    if role.cut is None or not isinstance(state, dict):
        return state
    return {
        key: role.cut(value) if key not in _COUNTERS and _is_like(value, param.shape) else value
        for key, value in state.items()
    }


def _is_like(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == shape


class StateBinder:
    """Plans the load of one parameter's state. `saved` is that of all parameters, by name, and lies at `keys`."""

    def __init__(
        self, binder: Binder, saved: Mapping[Hashable, Node], keys: Keys, param: Any, current: Any, *, is_builtin: bool
    ) -> None:
        self._binder, self._saved, self._keys, self._param = binder, saved, keys, param
        self._current, self._is_builtin = current, is_builtin
        self._old: dict[Hashable, Any] = current if isinstance(current, dict) else {}
        #: The roles of a flat parameter fill one tensor between them.
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self._plain: dict[Hashable, Node] = {}
        self._finishes: dict[Hashable, Finish] = {}
        self._stateless: list[Role] = []
        self._step_device = torch.device("cpu")

    def bind(self, roles: list[Role], *, is_step_on_device: bool) -> Finish:
        """What `optimizer.state[param]` becomes, given the roles to load; None for no state."""
        selection = self._binder.selection
        if not roles:
            return Unchanged(self._current)
        self._stateless = [role for role in roles if role.name not in self._saved]
        if len(self._stateless) == len(roles):
            return lambda: None
        if is_step_on_device:
            self._step_device = self._param.device
        loaded = []
        for role in (role for role in roles if role.name in self._saved):
            keys, node = (*self._keys, role.name), self._saved[role.name]
            if (entry := entries(node)) is None:
                return self._binder.bind(self._current, node, keys, "free")
            if self._bind_role(role, entry, keys):
                loaded.append(keys)
        if not loaded:
            return Unchanged(self._current)
        for key, value in self._old.items():
            if key not in self._finishes and not selection.takes(name_of((*loaded[0], key))):
                self._finishes[key] = Unchanged(value)
        return lambda: {key: finish() for key, finish in self._finishes.items()}

    def _bind_role(self, role: Role, entry: dict[Hashable, Node], keys: Keys) -> bool:
        """False if the saved state does not fit."""
        binder = self._binder
        shape = tuple(self._param.shape) if role.shape is None else role.shape
        infos = {key: info for key, child in entry.items() if (info := binder.info(child))}
        saved_shape = self._saved_shape(role, infos, shape)
        if entry and (problem := self._misfit(role, infos, shape, saved_shape, name_of(keys))):
            binder.mismatch(None, name_of(keys), problem)
            return False
        for key, child in entry.items():
            name = name_of((*keys, key))
            if not binder.selection.takes(name):
                binder.skip(None, name)
            elif key in infos:
                target = self._target(role, key, infos[key], name, shape, saved_shape)
                is_new = self._tensors[key] is not self._old.get(key)
                binder.fill(target, child["name"], name, pad=shape != saved_shape, is_new=is_new)
            elif key not in self._plain:
                self._plain[key] = child
                self._finishes[key] = self._on_device(binder.bind(self._old.get(key), child, (*keys, key), "free"))
            elif self._plain[key] != child:
                binder.mismatch(None, name, "it differs from that of others in the same flat parameter")
        return True

    def _saved_shape(self, role: Role, infos: dict[Hashable, TensorInfo], shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the parameter had in the checkpoint."""
        if self._is_builtin and (moment := next((infos[key] for key in _MOMENTS if key in infos), None)):
            return moment.shape
        info = self._binder.info(self._binder.saved_at(role.keys)) if role.keys else None
        return info.shape if info else shape

    def _misfit(
        self, role: Role, infos: dict[Hashable, TensorInfo], shape: tuple[int, ...], saved: tuple[int, ...], name: str
    ) -> str | None:
        pad = self._binder.selection.pad
        if shape != saved:
            is_allowed = name in pad or (role.keys is not None and name_of(role.keys) in pad)
            if not is_allowed or any(len(info.shape) not in (0, len(shape)) for info in infos.values()):
                return f"for a parameter of shape {list(shape)}, but saved for one of {list(saved)}"
        if role.cut and (odd := [key for key, info in infos.items() if info.shape not in ((), saved)]):
            return f"{odd[0]!r} has not the shape of its parameter, and so cannot be sharded like it"
        return None

    def _target(
        self, role: Role, key: Hashable, info: TensorInfo, name: str, shape: tuple[int, ...], saved: tuple[int, ...]
    ) -> Any:
        """Where one saved tensor goes."""
        is_elementwise = key not in _COUNTERS and info.shape == saved
        if key not in self._tensors:
            dtype = DTYPES[info.dtype]
            if key not in _COUNTERS and is_float(info.dtype) and name in self._binder.selection.cast:
                dtype = self._param.dtype if self._param.is_floating_point() else dtype
            if is_elementwise:
                tensor = self._like_param(key, dtype, is_covered=role.cut is None and shape == saved)
            else:
                tensor = self._unlike_param(key, dtype, _grown(info.shape, saved, shape))
            self._tensors[key], self._finishes[key] = tensor, lambda: tensor
        return role.cut(self._tensors[key]) if role.cut and is_elementwise else self._tensors[key]

    def _like_param(self, key: Hashable, dtype: torch.dtype, *, is_covered: bool) -> torch.Tensor:
        """What a load does not cover stays as it is, or else is zero: padding, and other roles of a flat parameter."""
        old: Any = self._old.get(key)
        if not _is_like(old, self._param.shape) or (is_covered and old.dtype != dtype):
            return (torch.empty_like if is_covered else torch.zeros_like)(self._param, dtype=dtype, requires_grad=False)
        tensor: torch.Tensor = old.to(dtype, copy=bool(self._stateless))
        for role in self._stateless:
            assert role.cut is not None
            role.cut(tensor).local.zero_()
        return tensor

    def _unlike_param(self, key: Hashable, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        old, device = self._old.get(key), self._step_device if key == "step" else self._param.device
        if isinstance(old, torch.Tensor) and (old.shape, old.dtype, old.device) == (shape, dtype, device):
            return old
        tensor = torch.zeros(shape, dtype=dtype, device=device)
        if shape and is_dtensor(self._param):
            from torch.distributed.tensor import DTensor

            return DTensor.from_local(tensor, self._param.device_mesh)
        return tensor

    def _on_device(self, finish: Finish) -> Finish:
        """New tensors are made on the CPU, and those in lists, such as L-BFGS's history, must follow the parameter."""

        def moved(value: Any) -> Any:
            if type(value) is dict:
                return {key: moved(item) for key, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(map(moved, value))
            return value.to(self._param.device) if isinstance(value, torch.Tensor) else value

        return finish if self._param.is_cpu else lambda: moved(finish())


def _grown(own: tuple[int, ...], before: tuple[int, ...], after: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a factored moment, such as Adafactor's, once its parameter's has changed."""
    if before == after or not len(own) == len(before) == len(after):
        return own
    return tuple(new if size == old else size for size, old, new in zip(own, before, after, strict=True))
