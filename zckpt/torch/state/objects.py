"""Any other object with `state_dict`: a scheduler, a scaler, an EMA, or a user's wrapper around model and optimizer.

Its `load_state_dict` gets the saved structure, with the tensors that it has handed out filled in place. zckpt cannot
know what it does with them, but looks for the modules and optimizers behind it, and protects those as it would if they
stood in the state themselves.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zckpt.engine.load.match.finish import Finish, Unchanged
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.engine.load.trials import Trial
from zckpt.format.values import Node
from zckpt.torch import internals
from zckpt.torch.state import schedulers
from zckpt.torch.state.modules.tree import ModuleTree
from zckpt.torch.state.reach import reachable
from zckpt.torch.tensors import frameworks
from zckpt.torch.tensors.memory import detached_copy, map_tensors, storage_key, tensors_in

#: For an optimizer of the state, the saved groups that each of its groups draws on; None if that is not known.
GroupOrigins = Callable[[Matching, torch.optim.Optimizer], schedulers.Origins]


class DcpStateful:
    """A Stateful object in a DCP call, whose tensors must be the saved ones. DCP may have its `contents` already."""

    def __init__(self, owner: Any, contents: Any = None) -> None:
        self.owner = owner
        #: What the owner has handed out. A load fills it in, as DCP's own would.
        self.last_contents = owner.state_dict() if contents is None else contents

    def state_dict(self) -> Any:
        """What the owner has handed out, without asking it again."""
        return self.last_contents

    def load_state_dict(self, contents: Any) -> None:
        """Load the owner."""
        self.owner.load_state_dict(contents)


class ObjectHolder(MatchingHolder):
    """An object that zckpt knows only by its `state_dict` and `load_state_dict`."""

    def __init__(self, owner: Any, group_origins: GroupOrigins, master_keeper: Callable[[Any], str | None]) -> None:
        """`master_keeper` names the framework that keeps a master copy of a tensor, if any does."""
        super().__init__(owner)
        self._group_origins, self._master_keeper = group_origins, master_keeper

    @functools.cached_property
    def _behind(self) -> list[Any]:
        return reachable(self.owner)

    @functools.cached_property
    def _trees(self) -> list[ModuleTree]:
        return [ModuleTree(one) for one in self._behind if isinstance(one, nn.Module)]

    def contents_now(self) -> Any:
        owner = self.owner.owner if isinstance(self.owner, DcpStateful) else self.owner
        return owner.state_dict()

    def objects(self) -> list[Any]:
        return [self.owner, *self._behind]

    def is_stateless(self) -> bool:
        return isinstance(self.owner, torch.amp.GradScaler) and not self.owner.is_enabled()

    def contents(self) -> Any:
        frameworks.require_whole_optimizer(self.owner)
        contents = self.owner.state_dict()
        if any(type(tensor) is torch.Tensor and tensor.shape == (0,) for tensor in tensors_in(contents)):
            for tree in self._trees:
                for name, param in tree.root.named_parameters():
                    frameworks.require_real_values(param, name)
        return schedulers.with_named_annealing(contents)

    def restore(self, contents: Any) -> None:
        super().restore(schedulers.with_annealing_function(contents))

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        contents = self.contents()
        if matcher.selection.takes(place.name):
            difference = schedulers.difference(matcher, contents, node, lambda: self._origins(matcher))
            if difference:
                return matcher.mismatch(None, place.name, difference)
        node = schedulers.with_dropped_entries(contents, node)
        tensors = tensors_in(contents)
        contents = self._with_mastered_tensors_copied(matcher, contents, tensors, place)
        if tensors and self._trees:
            contents = self._with_hooked_tensors_copied(matcher, contents)
        rule = Rule.STATE_DECIDES if isinstance(self.owner, DcpStateful) else Rule.SAVED_DECIDES
        finish = matcher.match_object(self, contents, node, place.under(rule))
        if isinstance(finish, Unchanged) or not self._can_be_tried(contents, tensors):
            return finish
        return matcher.as_trial(Trial(place.name), finish)

    def _origins(self, matcher: Matching) -> list[schedulers.Origins]:
        """Those of each optimizer behind the object. Which of them a scheduler belongs to, its state does not say."""
        return [self._group_origins(matcher, one) for one in self._behind if isinstance(one, torch.optim.Optimizer)]

    def _can_be_tried(self, contents: Any, tensors: list[torch.Tensor]) -> bool:
        """Whether it hands on the state of modules or optimizers, whose own loads may refuse."""
        has_optimizer = any(isinstance(one, torch.optim.Optimizer) for one in self._behind)
        return bool(tensors and self._trees) or (has_optimizer and _has_key(contents, "param_groups"))

    def _with_hooked_tensors_copied(self, matcher: Matching, contents: Any) -> Any:
        """The contents, with copies for the tensors of modules that customize saving or loading.

        Filled in place, such a tensor would reach a hook as both the saved value and the model's own.
        """
        modules = [module for tree in self._trees for module in tree.customized_modules()]
        hooked = {storage_key(one) for module in modules for one in internals.own_tensors(module).values()} - {None}
        if not hooked:
            return contents
        loaders = [module for module in modules if internals.customizes_loading(module, is_root=False)]
        resizable = {storage_key(one) for module in loaders for one in internals.buffers(module).values()}

        def copy_if_hooked(tensor: torch.Tensor) -> torch.Tensor:
            key = storage_key(tensor)
            if key not in hooked and tensor.shape != (0,):  # an empty one has no memory to be known by
                return tensor
            copy = detached_copy(tensor)
            if key in resizable or key is None:  # as an observer's are
                matcher.targets.resizable.add(id(copy))
            return copy

        return map_tensors(contents, copy_if_hooked)

    def _with_mastered_tensors_copied(
        self, matcher: Matching, contents: Any, tensors: list[torch.Tensor], place: Place
    ) -> Any:
        """Only a warning, since the object's own load may refresh the masters. It is left to do the copying, too."""
        params = [param for tree in self._trees for param in tree.root.parameters()] if tensors else []
        keepers = {}  # by storage, since what an object hands out is detached, and has lost a parameter's marks
        for tensor in (*params, *tensors):
            keeper = self._master_keeper(tensor)
            if keeper and storage_key(tensor) is not None:
                keepers[storage_key(tensor)] = keeper
        if not keepers:
            return contents
        mastered = [key for key in map(storage_key, tensors) if key in keepers]
        if not mastered:
            return contents
        if not frameworks.is_deepspeed_optimizer(self.owner) and matcher.selection.takes(place.name):
            matcher.findings.warnings.append(frameworks.undone_by(keepers[mastered[0]], place.name))
        return map_tensors(contents, lambda one: detached_copy(one) if storage_key(one) in keepers else one)


def _has_key(value: Any, key: str) -> bool:
    """Whether a dict has the key, anywhere in nested dicts and lists."""
    if isinstance(value, dict):
        return key in value or any(_has_key(item, key) for item in value.values())
    return isinstance(value, list | tuple) and any(_has_key(item, key) for item in value)
