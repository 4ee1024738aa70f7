"""Modules under the names that they would have without DDP, FSDP, torch.compile or activation checkpointing."""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zckpt.engine.adapter import Adapter, Holder
from zckpt.engine.binder import Binder, Finish
from zckpt.errors import UnsupportedValueError
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, entries
from zckpt.torch import internals


@dataclass(frozen=True)
class Member:
    """A tensor of the model, or part of one, that an optimizer's parameter stands for."""

    #: Where the tensor lies in the state.
    keys: Keys
    flat: internals.FlatMember | None = None

    @property
    def name(self) -> str:
        return str(self.keys[-1])


@dataclass(frozen=True)
class _Place:
    module: nn.Module
    #: The prefix of its tensors without wrappers, and as `state_dict` has it.
    clean: str
    raw: str
    #: How many ranks the enclosing DDP keeps equal.
    copies: int
    is_data_parallel: bool


def _places(
    module: nn.Module, clean: str = "", raw: str = "", copies: int = 1, parallel: bool = False
) -> Iterator[_Place]:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        # What DDP is told to ignore is not kept equal; a comparison costs little, so all of it is compared then.
        copies, parallel = (
            1 if module.parameters_to_ignore else module.process_group.size(),
            not module.parameters_to_ignore,
        )
    parallel = (
        parallel
        or internals.is_fsdp1(module)
        or isinstance(module, internals.loaded("torch.distributed.fsdp", "FSDPModule"))
    )
    yield _Place(module, clean, raw, copies, parallel)
    wrapped, is_shown = internals.wrapped_child(module) or (None, False)
    # `named_children` would leave out the second name of a shared module.
    for name, child in vars(module)["_modules"].items():
        if child is not None:
            own_raw = f"{raw}{name}." if name != wrapped or is_shown else raw
            yield from _places(child, clean if name == wrapped else f"{clean}{name}.", own_raw, copies, parallel)


class ModuleHolder(Holder):
    def __init__(self, module: nn.Module, keys: Keys, adapter: Adapter) -> None:
        super().__init__(module)
        self._keys, self._adapter = keys, adapter
        self._all = list(_places(module))
        self._by_raw = {place.raw: place for place in self._all}
        self._fsdp1 = [place.module for place in self._all if internals.is_fsdp1(place.module)]
        with self._sharded_state_dicts():
            # With keep_vars the parameters themselves come back, which is how ties and optimizers find them.
            self._raw: Any = (
                module.state_dict(keep_vars=True)
                if _takes_keep_vars(module) and not self._fsdp1
                else module.state_dict()
            )
        self._names = {key: self._clean(key) for key in self._raw}
        if len(set(self._names.values())) < len(self._names):
            raise UnsupportedValueError(f"Two entries of {name_of(keys)!r} have one name once wrappers are removed.")

    def _sharded_state_dicts(self) -> contextlib.AbstractContextManager[Any]:
        if not self._fsdp1:
            return contextlib.nullcontext()
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        context: contextlib.AbstractContextManager[Any]
        context = FullyShardedDataParallel.state_dict_type(self.owner, StateDictType.SHARDED_STATE_DICT)
        return context

    def _place(self, key: str) -> _Place:
        prefix = key
        while prefix:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
            if prefix in self._by_raw:
                break
        return self._by_raw[prefix]

    def _clean(self, key: Any) -> Any:
        if not isinstance(key, str):
            return key
        place = self._place(key)
        return place.clean + key[len(place.raw) :]

    def members(self) -> Iterator[tuple[torch.Tensor, list[Member]]]:
        """Each tensor that an optimizer might hold, with what it stands for. A tied one's first name comes first."""
        prefixes = {id(place.module): place.clean for place in reversed(self._all)}
        for wrapper in self._fsdp1:
            for flat, inside in internals.flat_members(wrapper):
                named = [Member((*self._keys, prefixes[id(one.module)] + one.attribute), one) for one in inside]
                yield flat, named
                yield from (
                    (one.param, [member]) for one, member in zip(inside, named, strict=True) if one.param is not None
                )
        for key, value in self._raw.items():
            if isinstance(value, torch.Tensor):
                yield value, [Member((*self._keys, self._names[key]))]
        for place in self._all:
            for name, param in place.module.named_parameters(recurse=False):
                yield param, [Member((*self._keys, place.clean + name))]

    def contents(self) -> Any:
        contents: Any = OrderedDict()
        for key, value in self._raw.items():
            name = self._names[key]
            contents[name] = value
            if isinstance(key, str) and (tensor := self._adapter.tensor(value, name_of((*self._keys, name)))):
                contents[name] = tensor
                place = self._place(key)
                if not tensor.is_distributed and key[len(place.raw) :] in vars(place.module)["_buffers"]:
                    # Running statistics drift apart between data-parallel ranks, as they are meant to.
                    tensor.lowest = place.is_data_parallel or internals.is_norm(place.module)
                elif not tensor.is_distributed and isinstance(value, nn.Parameter):
                    tensor.copies = place.copies
        if metadata := getattr(self._raw, "_metadata", None):
            versions = ((place.clean[:-1], metadata.get(path)) for path, place in self._paths())
            contents._metadata = OrderedDict((name, version) for name, version in versions if version is not None)
        return contents

    def _paths(self) -> Iterator[tuple[str, _Place]]:
        """Each real module, with its key in `_metadata`, where even the wrappers that hide their names appear."""
        paths = (path for path, _ in self.owner.named_modules(remove_duplicate=False))
        return (pair for pair in zip(paths, self._all, strict=True) if not internals.wrapped_child(pair[1].module))

    def bind(self, binder: Binder, node: Node, keys: Keys) -> Finish:
        contents = self.contents()
        if entries(node) is None:
            return binder.mismatch(contents, name_of(keys), "the state has a module, the checkpoint has not")
        return binder.bind(contents, node, keys, "closed")

    def restore(self, contents: Any) -> None:
        """The tensors are in place already, unless `state_dict` gave copies; and the module's own hooks must run."""
        raw: Any = OrderedDict((key, contents[name]) for key, name in self._names.items() if name in contents)
        saved = getattr(contents, "_metadata", {})
        raw._metadata = OrderedDict(getattr(self._raw, "_metadata", {}))
        raw._metadata.update(
            (path, saved[place.clean[:-1]]) for path, place in self._paths() if place.clean[:-1] in saved
        )
        with self._sharded_state_dicts():
            self.owner.load_state_dict(raw)


def _takes_keep_vars(module: nn.Module) -> bool:
    parameters = inspect.signature(module.state_dict).parameters.values()
    return any(one.name == "keep_vars" or one.kind is one.VAR_KEYWORD for one in parameters)
