"""What an optimizer keeps for one parameter. A load builds it from the manifest, not by taking a step."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, cast

import torch

from zckpt.engine.load.match.finish import Finish, Unchanged, giving
from zckpt.engine.load.match.matching import Matching, Place
from zckpt.engine.load.match.saved import has_tensors
from zckpt.format.dtypes import is_float
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import name_of
from zckpt.format.subclass_nodes import header_of
from zckpt.format.values import Node, entries, references, tag_of
from zckpt.plan.boxes import Index
from zckpt.torch.state import subclass_holder
from zckpt.torch.state.optimizers import quantized
from zckpt.torch.state.optimizers.moments import Moments
from zckpt.torch.state.optimizers.unreadable import why_partly_unreadable
from zckpt.torch.state.roles import Role
from zckpt.torch.tensors.allocate import empty_as_saved, plain_like
from zckpt.torch.tensors.describe import DTYPES, is_dtensor
from zckpt.torch.tensors.placements import split_axes
from zckpt.torch.tensors.subclasses.inner import is_subclass

# In torch's optimizers these have no axes; only by name can they be told from the moments of a parameter without any.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# In torch's optimizers these have the shape of their parameter.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "variance")


def share_of(role: Role, param: torch.Tensor, state: Any) -> Any:
    """What is saved, for one of its roles, of a parameter with this state."""
    if role.cut is None or not isinstance(state, dict):
        return state
    return {
        key: role.cut(value) if key not in _COUNTERS and _has_shape(value, param.shape) else value
        for key, value in state.items()
    }


def _has_shape(value: Any, shape: Index) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == shape


class _Pairing(NamedTuple):
    """One role of the parameter, beside its saved state."""

    role: Role
    #: The shape that the role has now, and that it had in the checkpoint.
    shape: Index
    saved_shape: Index
    moments: Moments
    #: The parameter's dtype in the checkpoint, if it is there.
    saved_dtype: str | None


class ParamStateMatcher:
    """Plans the load of one parameter's state, which is `current` now. `options` are those that its group will have."""

    def __init__(
        self,
        matcher: Matching,
        optimizer: Any,
        param: Any,
        current: Any,
        options: Mapping[Any, Any],
        *,
        is_builtin: bool,
        shared: dict[str, torch.Tensor] | None,
    ) -> None:
        """`shared` collects the tensors of all parameters by their saved array, if tied ones are to stay tied."""
        self._shared, self._optimizer = shared, optimizer
        self._matcher, self._param, self._current, self._is_builtin = matcher, param, current, is_builtin
        self._old: dict[Hashable, Any] = current if isinstance(current, dict) else {}
        self._is_step_on_device = bool(options.get("capturable") or options.get("fused"))
        #: By key. The roles of a flat parameter fill one tensor between them, and must agree on each other value.
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self._others: dict[Hashable, Node] = {}
        self._finishes: dict[Hashable, Finish] = {}
        #: The roles that were saved without a state.
        self._stateless: list[Role] = []

    def match(self, roles: list[Role], saved: Mapping[Hashable, Node], place: Place) -> Finish:
        """What `optimizer.state[param]` becomes; None for no state. `saved` is that of all parameters, at `place`."""
        if not roles:
            return Unchanged(self._current)
        self._stateless = [role for role in roles if role.name not in saved]
        if len(self._stateless) == len(roles):
            return giving(None)
        loaded = []
        for role in (role for role in roles if role.name in saved):
            state = entries(saved[role.name])
            if state is None:
                return self._matcher.match(self._current, saved[role.name], place.child(role.name))
            if self._match_role(role, state, place.child(role.name)):
                loaded.append(place.child(role.name))
        if not loaded:
            return Unchanged(self._current)
        for key, value in self._old.items():
            if key not in self._finishes and not self._matcher.selection.takes(loaded[0].child(key).name):
                self._finishes[key] = Unchanged(value)
        return lambda: {key: finish() for key, finish in self._finishes.items()}

    def _match_role(self, role: Role, state: dict[Hashable, Node], place: Place) -> bool:
        """False if the saved state does not fit."""
        matcher = self._matcher
        records = {key: matcher.saved.info(node) for key, node in state.items()}
        infos = {key: info for key, info in records.items() if info is not None}
        pairing = self._pair(role, infos)
        problem = self._why_unreadable(state, place)
        if state and not problem:
            problem = self._why_unfit(pairing, infos, place.name)
        if problem:
            matcher.mismatch(None, place.name, problem)
            return False
        if not self._match_subclasses(state, place):
            return False
        for key, node in state.items():
            child = place.child(key)
            if not matcher.selection.takes(child.name):
                matcher.skip(None, child.name)
            elif self._involves_subclass(key, node):
                matcher.claimed.add(child.name)
            elif key in infos:
                self._match_tensor(pairing, key, node, infos[key], child.name)
            elif key not in self._others:
                self._others[key] = node
                self._finishes[key] = self._match_other(pairing, key, node, child)
            elif self._others[key] != node:
                matcher.mismatch(None, child.name, "it differs from that of others in the same flat parameter")
        return True

    def _why_unreadable(self, state: dict[Hashable, Node], place: Place) -> str | None:
        """No optimizer can go on with only the readable part of a parameter's state."""
        others = {key: node for key, node in state.items() if tag_of(node) != "tensor"}
        wanted = [node for key, node in others.items() if self._matcher.selection.takes(place.child(key).name)]
        return why_partly_unreadable(wanted)

    def _involves_subclass(self, key: Hashable, node: Node) -> bool:
        """An object of a registered type, even if it is a subclass, is rebuilt by its own code."""
        return header_of(node) is not None or (tag_of(node) == "tensor" and is_subclass(self._old.get(key)))

    def _match_subclasses(self, state: dict[Hashable, Node], place: Place) -> bool:
        """Plan the quantized moments. If one does not fit, nothing is planned, and the result is False."""
        matcher, found = self._matcher, {}
        for key, node in state.items():
            name, old = place.child(key).name, self._old.get(key)
            if not (self._involves_subclass(key, node) and matcher.selection.takes(name)):
                continue
            try:
                moment = quantized.room_for(matcher, self._optimizer, self._param, key, old, node)
                found[key] = moment, subclass_holder.pair(matcher, moment, node, name)
            except subclass_holder.UnfitError as difference:
                matcher.mismatch(None, name, str(difference))
                return False
        for key, (moment, pairs) in found.items():
            subclass_holder.fill(matcher, pairs, is_new=moment is not self._old.get(key))
            self._finishes[key] = giving(moment)
        return True

    def _pair(self, role: Role, infos: dict[Hashable, TensorInfo]) -> _Pairing:
        saved = self._matcher.saved
        shape = tuple(self._param.shape) if role.shape is None else role.shape
        saved_param = saved.info(saved.at(role.keys)) if role.keys else None
        moment = next((infos[key] for key in _MOMENTS if key in infos), None)
        saved_shape = saved_param.shape if saved_param else shape
        if self._is_builtin and moment:
            saved_shape = moment.shape
        moments = Moments(saved, self._param, saved_param or moment or self._sharded_like_param(infos))
        return _Pairing(role, shape, saved_shape, moments, saved_param.dtype if saved_param else None)

    def _sharded_like_param(self, infos: dict[Hashable, TensorInfo]) -> TensorInfo | None:
        """Without the model in the checkpoint, a tensor that is sharded as the parameter is now stands in for it."""
        if not is_dtensor(self._param):
            return None
        layout = self._param.shape, split_axes(self._param.placements)
        return next((info for info in infos.values() if (info.shape, info.placements) == layout), None)

    def _why_unfit(self, pairing: _Pairing, infos: dict[Hashable, TensorInfo], name: str) -> str | None:
        role, shape, saved_shape = pairing.role, pairing.shape, pairing.saved_shape
        if shape != saved_shape:
            pad = self._matcher.selection.pad
            may_pad = name in pad or (role.keys is not None and name_of(role.keys) in pad)
            if not may_pad or any(len(info.shape) not in (0, len(shape)) for info in infos.values()):
                return f"for a parameter of shape {list(shape)}, but saved for one of {list(saved_shape)}"
        odd = [key for key, info in infos.items() if info.shape not in ((), saved_shape)]
        if role.cut and odd:
            return f"{odd[0]!r} has not the shape of its parameter, and so cannot be sharded like it"
        return None

    def _match_tensor(self, pairing: _Pairing, key: Hashable, node: Node, info: TensorInfo, name: str) -> None:
        role, targets = pairing.role, self._matcher.targets
        is_elementwise = key not in _COUNTERS and info.shape == pairing.saved_shape
        is_cast = self._is_cast(pairing, key, info, name)
        if key not in self._tensors:
            dtype = self._param.dtype if is_cast else DTYPES[info.dtype]
            if self._shared is not None and info.path in self._shared:
                self._tensors[key] = self._shared[info.path]
            elif is_elementwise and (role.cut or pairing.moments.follows_param(info)):
                self._tensors[key] = self._like_param(pairing, key, info, dtype)
            else:
                self._tensors[key] = self._unlike_param(pairing, key, info, dtype)
            if self._shared is not None:
                self._shared[info.path] = self._tensors[key]
            self._finishes[key] = giving(self._tensors[key])
        tensor = self._tensors[key]
        target = role.cut(tensor) if role.cut and is_elementwise else tensor
        self._matcher.claimed.add(name)
        is_padded, is_new = pairing.shape != pairing.saved_shape, tensor is not self._old.get(key)
        targets.fill(targets.describe(target, name), node, name, pad=is_padded, cast=is_cast, is_new=is_new)

    def _is_cast(self, pairing: _Pairing, key: Hashable, info: TensorInfo, name: str) -> bool:
        """Whether a tensor takes its parameter's dtype. In torch's optimizers it must, if the parameter is cast."""
        cast_names, keys = self._matcher.selection.cast, pairing.role.keys
        if not cast_names or key in _COUNTERS or not is_float(info.dtype) or not self._param.is_floating_point():
            return False
        follows_param = self._is_builtin and info.dtype == pairing.saved_dtype
        return name in cast_names or (follows_param and keys is not None and name_of(keys) in cast_names)

    def _like_param(self, pairing: _Pairing, key: Hashable, info: TensorInfo, dtype: torch.dtype) -> torch.Tensor:
        """What a load does not cover stays as it is, or else is zero: padding, and other roles of a flat parameter."""
        old: Any = self._old.get(key)
        is_covered = pairing.role.cut is None and pairing.shape == pairing.saved_shape
        is_usable = _has_shape(old, self._param.shape) and pairing.moments.is_of_saved_kind(old, info)
        if not is_usable or (is_covered and old.dtype != dtype):
            new = plain_like(self._param, dtype)
            return new if is_covered else new.zero_()
        tensor: torch.Tensor = old.to(dtype, copy=bool(self._stateless))
        for role in self._stateless:
            assert role.cut is not None
            role.cut(tensor).local.zero_()
        return tensor

    def _unlike_param(self, pairing: _Pairing, key: Hashable, info: TensorInfo, dtype: torch.dtype) -> torch.Tensor:
        old: Any = self._old.get(key)
        shape = _padded_shape(info.shape, pairing.saved_shape, pairing.shape)
        device = torch.device("cpu") if key == "step" and not self._is_step_on_device else self._param.device
        fits = isinstance(old, torch.Tensor) and (old.shape, old.dtype, old.device) == (shape, dtype, device)
        if fits and pairing.moments.is_of_saved_kind(old, info):
            return cast(torch.Tensor, old)
        return pairing.moments.as_saved(info, shape, dtype, device)

    def _match_other(self, pairing: _Pairing, key: Hashable, node: Node, place: Place) -> Finish:
        """A plain value, or a container. Tensors in one, such as past gradients, follow the parameter too."""
        matcher = self._matcher
        is_ordinary = self._param.is_cpu and not is_dtensor(self._param)
        if is_ordinary or not has_tensors(node) or any(tag_of(one) != "tensor" for one in references(node)):
            return matcher.match(self._old.get(key), node, place)

        def plan_tensor(inner: Node) -> Finish:
            tensor = self._new_inner_tensor(pairing, inner)
            matcher.targets.fill(
                matcher.targets.describe(tensor, place.name), inner, place.name, pad=False, is_new=True
            )
            return giving(tensor)

        return matcher.fresh.value(node, place.name, plan_tensor)

    def _new_inner_tensor(self, pairing: _Pairing, node: Node) -> torch.Tensor:
        saved, info = self._matcher.saved, self._matcher.saved.info(node)
        assert info is not None
        dtype = DTYPES[info.dtype]
        if not info.placements and saved.was_replicated(info):
            return empty_as_saved(info, self._param.device)
        if info.shape == self._param.shape and pairing.moments.follows_param(info):
            return plain_like(self._param, dtype)
        return pairing.moments.as_saved(info, info.shape, dtype, self._param.device)


def _padded_shape(own: Index, before: Index, after: Index) -> Index:
    """The shape of a factored moment, such as Adafactor's, once its parameter's has changed."""
    if before == after or not len(own) == len(before) == len(after):
        return own
    return tuple(new if size == old else size for size, old, new in zip(own, before, after, strict=True))
