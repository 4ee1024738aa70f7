"""Modules under the names that they would have without DDP, FSDP, torch.compile or activation checkpointing."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from zckpt.engine.load.binder import Binder, saved_kind
from zckpt.engine.state.adapter import Adapter, Holder
from zckpt.engine.state.finish import Finish
from zckpt.engine.state.wrappers import FlatShard
from zckpt.errors import UnsupportedValueError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, entries
from zckpt.torch import internals
from zckpt.torch.state.roles import Role


class _Place(NamedTuple):
    """A module within the model."""

    module: nn.Module
    #: The prefix of its tensors: without wrappers, as `state_dict` has it, and with every wrapper.
    clean: str = ""
    raw: str = ""
    full: str = ""
    #: How many ranks the enclosing DDP keeps equal.
    copies: int = 1
    is_data_parallel: bool = False


def _places(root: nn.Module) -> list[_Place]:
    """Parents come before their children."""
    found, stack = [], [_Place(root)]
    fsdp2 = internals.loaded("torch.distributed.fsdp", "FSDPModule")
    while stack:
        module, clean, raw, full, copies, is_parallel = stack.pop()
        if isinstance(module, nn.parallel.DistributedDataParallel):
            # What DDP is told to ignore is not kept equal; a comparison costs little, so all of it is compared then.
            is_parallel = not module.parameters_to_ignore
            copies = module.process_group.size() if is_parallel else 1
        is_parallel = is_parallel or isinstance(module, fsdp2) or internals.is_fsdp1(module)
        found.append(_Place(module, clean, raw, full, copies, is_parallel))
        children = internals.children(module)
        wrapped, is_shown = (internals.wrapped_child(module) if children else None) or (None, False)
        for name, child in reversed(children):
            own_clean = clean if name == wrapped else f"{clean}{name}."
            own_raw = raw if name == wrapped and not is_shown else f"{raw}{name}."
            stack.append(_Place(child, own_clean, own_raw, f"{full}{name}.", copies, is_parallel))
    return found


class ModuleHolder(Holder):
    def __init__(self, module: nn.Module, keys: Keys, adapter: Adapter) -> None:
        super().__init__(module)
        self._keys, self._adapter = keys, adapter
        self._places = _places(module)
        self._by_raw = {place.raw: place for place in self._places}
        self._fsdp1 = [place.module for place in self._places if internals.is_fsdp1(place.module)]
        # With keep_vars the parameters themselves come back, which is how ties and optimizers find them.
        options: dict[str, Any] = {"keep_vars": True} if _takes_keep_vars(module) and not self._fsdp1 else {}
        with self._sharded_state_dicts():
            self._raw: Any = module.state_dict(**options)
        self._names = {key: self._clean(key) for key in self._raw}
        self._values = {name: self._raw[key] for key, name in self._names.items()}
        if len(self._values) < len(self._names):
            raise UnsupportedValueError(f"Two entries of {name_of(keys)!r} have one name once wrappers are removed.")
        if self._fsdp1:
            self._tie_copies()

    def _sharded_state_dicts(self) -> contextlib.AbstractContextManager[Any]:
        if not self._fsdp1:
            return contextlib.nullcontext()
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        context: contextlib.AbstractContextManager[Any]
        context = FullyShardedDataParallel.state_dict_type(self.owner, StateDictType.SHARDED_STATE_DICT)
        return context

    @functools.cached_property
    def _prefixes(self) -> dict[nn.Module, str]:
        return {place.module: place.clean for place in reversed(self._places)}

    def _tie_copies(self) -> None:
        """FSDP1 hands out a separate copy for each name of a tied parameter."""
        for wrapper in self._fsdp1:
            for pair in internals.flat_ties(wrapper):
                first, later = (self._prefixes[module] + attribute for module, attribute in pair)
                if first in self._values and later in self._values:
                    self._values[later] = self._values[first]

    def _locate(self, key: str) -> tuple[_Place, str]:
        """The module that an entry of `state_dict` belongs to, and its name there."""
        prefix = key[: key.rfind(".") + 1]
        while prefix not in self._by_raw:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
        return self._by_raw[prefix], key[len(prefix) :]

    def _clean(self, key: Any) -> Any:
        if not isinstance(key, str):
            return key
        place, attribute = self._locate(key)
        return place.clean + attribute

    def roles(self) -> Iterator[tuple[torch.Tensor, list[Role]]]:
        """Each tensor that an optimizer might hold, with what it stands for. A tied one's first name comes first."""
        for wrapper in self._fsdp1:
            for flat, members in internals.flat_members(wrapper):
                yield flat, [self._flat_role(member, member.offset) for member in members]
                for member in members:
                    if member.param is not None:
                        yield member.param, [self._flat_role(member, 0)._replace(is_idle=not member.length)]
        seen = set()
        for name, value in self._values.items():
            if isinstance(value, torch.Tensor):
                seen.add(id(value))
                yield value, [Role(str(name), (*self._keys, name))]
        for place in self._places:  # `state_dict` may have given copies
            for attribute, param in internals.parameters(place.module).items():
                if param is not None and id(param) not in seen:
                    yield param, [Role(place.clean + attribute, (*self._keys, place.clean + attribute))]

    def _flat_role(self, member: internals.FlatMember, offset: int) -> Role:
        def cut(tensor: torch.Tensor) -> FlatShard:
            return FlatShard(tensor.view(-1)[offset : offset + member.length], shape=member.shape, start=member.start)

        name = self._prefixes[member.module] + member.attribute
        return Role(name, (*self._keys, name), member.shape, cut)

    def contents(self) -> Any:
        contents: Any = OrderedDict(self._values)
        for key, name in self._names.items():
            tensor = self._adapter.tensor(contents[name], name_of((*self._keys, name)))
            if tensor is None or not isinstance(key, str):
                continue
            place, attribute = self._locate(key)
            if not tensor.is_distributed and attribute in internals.buffers(place.module):
                # Running statistics drift apart between data-parallel ranks, as they are meant to.
                tensor.lowest = place.is_data_parallel or internals.is_norm(place.module)
            elif not tensor.is_distributed and isinstance(contents[name], nn.Parameter):
                tensor.copies = place.copies
            contents[name] = tensor
        if versions := internals.module_versions(self._raw):
            pairs = ((clean, versions[full]) for full, clean in self._paths() if full in versions)
            internals.set_module_versions(contents, OrderedDict(pairs))
        return contents

    def _paths(self) -> Iterator[tuple[str, str]]:
        """Each real module's key among the versions, with wrappers and without."""
        return ((one.full[:-1], one.clean[:-1]) for one in self._places if not internals.wrapped_child(one.module))

    def bind(self, binder: Binder, node: Node, keys: Keys) -> Finish:
        if entries(node) is None:
            return binder.mismatch(None, name_of(keys), f"the state has a module, the checkpoint {saved_kind(node)}")
        return binder.bind(self._values, node, keys, "closed")

    def restore(self, contents: Any) -> None:
        if self._is_in_place(contents):
            return  # `load_state_dict` would do nothing, in time that is quadratic in a container's length
        raw: Any = OrderedDict((key, contents[name]) for key, name in self._names.items() if name in contents)
        versions, saved = OrderedDict(internals.module_versions(self._raw)), internals.module_versions(contents)
        versions.update((full, saved[clean]) for full, clean in self._paths() if clean in saved)
        internals.set_module_versions(raw, versions)
        with self._sharded_state_dicts():
            self.owner.load_state_dict(raw)

    def _is_in_place(self, contents: Any) -> bool:
        """Whether the contents are the modules' own tensors, and no code of the modules' own waits to see them."""

        def is_own(key: Any, value: Any) -> bool:
            place, attribute = self._locate(str(key))
            held = internals.parameters(place.module), internals.buffers(place.module)
            return value is not None and any(one.get(attribute) is value for one in held)

        return not any(internals.customizes_loading(place.module) for place in self._places) and all(
            is_own(key, contents.get(name)) for key, name in self._names.items()
        )


def _takes_keep_vars(module: nn.Module) -> bool:
    parameters = inspect.signature(module.state_dict).parameters.values()
    return any(one.name == "keep_vars" or one.kind is one.VAR_KEYWORD for one in parameters)
