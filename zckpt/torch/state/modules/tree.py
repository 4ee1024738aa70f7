"""The modules of a model, and the three names that each has.

Wrappers such as DDP, FSDP, torch.compile and activation checkpointing put a component of their own into the path of
the module that they wrap. Some take it out of `state_dict`'s keys again. For `DDP(Sequential(checkpointed(Linear)))`:

| Prefix | Of the Linear | Used by |
|---|---|---|
| clean | `0.` | zckpt's names |
| raw | `module.0.` | the keys of `state_dict` |
| full | `module.0._checkpoint_wrapped_module.` | load hooks, module versions, and torch's errors |
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from torch import nn

from zckpt.torch import internals


class Member(NamedTuple):
    """A module at one path within the model. A shared module is a member once for each of its paths."""

    module: nn.Module
    clean: str = ""
    raw: str = ""
    full: str = ""
    #: The DDP that it lies in, if any, and the full prefix of the module that this wraps.
    ddp: nn.parallel.DistributedDataParallel | None = None
    ddp_prefix: str = ""

    def ddp_copies(self) -> int:
        """How many ranks DDP keeps its parameters equal on. If DDP ignores any, none is trusted to be equal."""
        if self.ddp is None or self.ddp.parameters_to_ignore:
            return 1
        return self.ddp.process_group.size()

    def is_broadcast(self, buffer: str) -> bool:
        """Whether DDP overwrites one of its buffers with rank 0's before each forward pass."""
        if self.ddp is None or not self.ddp.broadcast_buffers:
            return False
        return self.full.removeprefix(self.ddp_prefix) + buffer not in self.ddp.parameters_to_ignore


class ModuleTree:
    """All members of a model, and the translation between their names."""

    def __init__(self, root: nn.Module, ddp: nn.parallel.DistributedDataParallel | None = None) -> None:
        """`ddp` is a wrapper around the root, if that has been taken out of one."""
        self.root = root
        #: Parents come before their children. So where several have one prefix, the last is the real module.
        self.members = _members(Member(root, ddp=ddp))
        self._by_raw = {member.raw: member for member in self.members}

    @functools.cached_property
    def by_clean(self) -> dict[str, Member]:
        """The real modules by their clean prefix."""
        return {member.clean: member for member in self.members}

    @functools.cached_property
    def by_full(self) -> dict[str, Member]:
        """All members, wrappers too, by their full prefix."""
        return {member.full: member for member in self.members}

    @functools.cached_property
    def hooked(self) -> tuple[str, ...]:
        """The clean prefixes of the outermost modules that customize loading. Each sees only the entries below it."""
        return self._outermost(lambda module: internals.customizes_loading(module, is_root=module is self.root))

    def unwrapped(self) -> "ModuleTree":
        """The tree of the real model, if wrappers would keep its own `state_dict` or `load_state_dict` from working.

        torch never calls a child's `load_state_dict`, and ignores what its `state_dict` returns.
        """
        *wrappers, real = itertools.takewhile(lambda member: not member.clean, self.members)
        has_override = internals.overrides(real.module, "state_dict") or internals.overrides(
            real.module, "load_state_dict"
        )
        if not wrappers or not has_override:
            return self
        if any(internals.customizes_saving(one.module) or internals.customizes_loading(one.module) for one in wrappers):
            return self  # as FSDP1 does
        return ModuleTree(real.module, real.ddp)

    def customized_modules(self) -> list[nn.Module]:
        """The modules whose tensors pass through any code of the model's own, in a save or in a load."""
        prefixes = self.hooked + self._outermost(internals.customizes_saving)
        return [member.module for member in self.members if member.clean.startswith(prefixes)]

    def _outermost(self, test: Callable[[nn.Module], bool]) -> tuple[str, ...]:
        prefixes: list[str] = []
        for member in self.members:
            is_inside = bool(prefixes) and member.clean.startswith(prefixes[-1])
            if not is_inside and test(member.module):
                prefixes.append(member.clean)
        return tuple(prefixes)

    def locate(self, raw_key: str) -> tuple[Member, str]:
        """The module that a key of `state_dict` belongs to, and the rest of the key."""
        return _locate(raw_key, self._by_raw)

    def locate_clean(self, name: str) -> tuple[Member, str]:
        """The same for one of zckpt's names."""
        return _locate(name, self.by_clean)

    def clean_name(self, raw_key: Hashable) -> Hashable:
        """zckpt's name for a key of `state_dict`."""
        if not isinstance(raw_key, str):
            return raw_key
        member, rest = self.locate(raw_key)
        return member.clean + rest

    def raw_key(self, name: Hashable) -> Hashable:
        """The key that `load_state_dict` expects for one of zckpt's names."""
        if not isinstance(name, str):
            return name
        member, rest = self.locate_clean(name)
        return member.raw + rest

    def clean_name_of_full(self, full_key: str) -> str:
        """zckpt's name for a key as a load hook sees it."""
        member, rest = _locate(full_key, self.by_full)
        return member.clean + rest

    def version_paths(self) -> dict[str, str]:
        """Each real module's key among the versions of a `state_dict`, by its key without wrappers."""
        return {member.clean[:-1]: member.full[:-1] for member in self.by_clean.values()}


def _members(root: Member) -> list[Member]:
    found, stack = [], [root]
    while stack:
        member = stack.pop()
        found.append(member)
        children = internals.children(member.module)
        if not children:
            continue
        wrapped, is_in_keys = internals.wrapped_child(member.module) or (None, False)
        ddp, ddp_prefix = member.ddp, member.ddp_prefix
        if isinstance(member.module, nn.parallel.DistributedDataParallel):
            ddp, ddp_prefix = member.module, f"{member.full}{wrapped}."
        for name, child in reversed(children):
            clean = member.clean if name == wrapped else f"{member.clean}{name}."
            raw = member.raw if name == wrapped and not is_in_keys else f"{member.raw}{name}."
            stack.append(Member(child, clean, raw, f"{member.full}{name}.", ddp, ddp_prefix))
    return found


def _locate(key: str, by_prefix: Mapping[str, Member]) -> tuple[Member, str]:
    """The member with the longest prefix of the key. The root's is empty, so there always is one."""
    prefix = key[: key.rfind(".") + 1]
    while prefix not in by_prefix:
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return by_prefix[prefix], key[len(prefix) :]
