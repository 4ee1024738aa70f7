"""A copy of an object's state that needs none of its code to be put back."""

import dataclasses
import math
import random
from collections import deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from zckpt.engine.state.adapter import SCALARS, Adapter
from zckpt.engine.state.holders import has_state_dict
from zckpt.torch import internals
from zckpt.torch.tensors.memory import plain_part, storage_key
from zckpt.torch.tensors.subclasses.inner import inner_tensors, is_subclass, local_part

Undo = Callable[[], object]

# What each reference in a container counts towards the limit, so that the search through a large dataset ends soon.
_BYTES_PER_ITEM = 256
_CONTAINERS = (dict, list, set, deque)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class ObjectBackup:
    """Covers the attributes of the `roots`, and all the containers, tensors, generators and stateful objects in them.

    Other objects, such as a logger or a process group, are left alone: another thread may be changing those.
    """

    def __init__(self, roots: Iterable[Any], limit: float = math.inf, *, with_children: bool = True) -> None:
        self.nbytes: float = 0
        self._containers: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        self._storages: dict[Any, torch.UntypedStorage] = {}
        self._arrays: list[np.ndarray[Any, Any]] = []
        self._generators: list[Any] = []
        self._objects: list[Any] = []
        stack: list[Any] = []
        for root in roots:
            stack += [root] if isinstance(root, dict) else self._attributes(root)
        seen: dict[int, Any] = {}
        while stack and self.nbytes <= limit:
            value = stack.pop()
            if id(value) not in seen and (with_children or not isinstance(value, nn.Module)):
                seen[id(value)] = value  # kept, so that no other value gets its id
                inside = self._note(value)
                self.nbytes += _BYTES_PER_ITEM * len(inside)
                stack += [item for item in inside if type(item) not in SCALARS]

    def _note(self, value: Any) -> list[Any]:
        """Returns the values inside it."""
        if is_subclass(value):
            return list(inner_tensors(local_part(value)).values())
        if isinstance(value, torch.Tensor):
            self._note_tensor(value)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._arrays.append(value)
            self.nbytes += value.nbytes
        elif isinstance(value, _GENERATORS):
            self._generators.append(value)
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, _CONTAINERS):
            self._containers.append(value)
            return _contents(value)
        elif isinstance(value, nn.Module) and internals.is_fsdp1(value):
            self.nbytes += math.inf  # its load frees and gathers memory that other ranks count on
        elif has_state_dict(value) or isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
            return self._attributes(value)
        return []

    def _attributes(self, value: Any) -> list[Any]:
        """The dicts that hold an object's attributes, and those of the plain objects that its load is apt to change."""
        if not hasattr(value, "__dict__"):
            return []
        self._objects.append(value)
        owners = [value]
        if isinstance(value, nn.Module) and internals.overrides(value, "set_extra_state"):
            owners += [one for one in vars(value).values() if hasattr(one, "__dict__") and not callable(one)]
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):  # which loads the attributes of its callables
            callables = [*vars(value).get("lr_lambdas", ()), vars(value).get("_scale_fn_custom")]
            owners += [one for one in callables if hasattr(one, "__dict__")]
        return list(map(vars, owners))

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        plain, key = plain_part(tensor), storage_key(tensor)
        if plain is None:
            self.nbytes += 0 if tensor.is_meta else math.inf  # there is no way to put it back
            return
        self._tensors.append(plain)
        if key is not None and key not in self._storages:
            self._storages[key] = plain.untyped_storage()
            self.nbytes += plain.untyped_storage().nbytes()

    def take(self) -> Callable[[], None]:
        """Make the copy, in host memory. The result puts everything back as it is now."""
        undos = [
            *map(_keep_class, self._objects),
            *map(_keep_container, self._containers),
            *map(_keep_storage, self._storages.values()),
            *map(_keep_view, self._tensors),
            *map(_keep_array, self._arrays),
            *map(_keep_generator, self._generators),
        ]

        def undo_all() -> None:
            for undo in undos:
                undo()

        return undo_all


def _keep_class(value: Any) -> Undo:
    """A parametrization gives its module another class."""
    before = type(value)

    def undo() -> None:
        if type(value) is not before:
            value.__class__ = before

    return undo


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(container)


def _keep_container(container: Any) -> Undo:
    before = _contents(container)

    def undo() -> None:
        if list(map(id, _contents(container))) == list(map(id, before)):
            return
        container.clear()
        if isinstance(container, dict):
            middle = len(before) // 2
            for key, item in zip(before[:middle], before[middle:], strict=True):
                container[key] = item
        elif isinstance(container, set):
            container.update(before)
        else:
            container.extend(before)

    return undo


def _keep_storage(storage: torch.UntypedStorage) -> Undo:
    before = torch.UntypedStorage(storage.nbytes())
    before.copy_(storage)

    def undo() -> None:
        if storage.nbytes() != before.nbytes():
            storage.resize_(before.nbytes())
        storage.copy_(before)

    return undo


def _keep_view(tensor: torch.Tensor) -> Undo:
    """A hook may resize a tensor, or point it at other memory."""
    before = tensor.data

    def undo() -> None:
        if not tensor.is_set_to(before) or tensor.dtype != before.dtype:
            tensor.data = before

    return undo


def _keep_array(array: np.ndarray[Any, Any]) -> Undo:
    before = array.copy()
    return lambda: np.copyto(array, before)


def _keep_generator(generator: Any) -> Undo:
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return lambda: generator.set_state(state)
    holder = Adapter(1).holder(generator)
    assert holder is not None
    before = holder.contents()
    return lambda: holder.restore(before)
