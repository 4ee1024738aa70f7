"""A copy of a model without its wrappers, its sharding and its memory.

transformers' code expects the model as it was built: it goes by class names and paths, and writes to whole tensors. So
it runs on this copy, which also keeps the user's model unchanged if it fails.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from zckpt.engine.load.match.findings import some
from zckpt.errors import UnsupportedValueError
from zckpt.integrations.transformers.loading import internals as transformers_internals
from zckpt.torch import internals
from zckpt.torch.state.modules.meta import is_marked, mark
from zckpt.torch.state.modules.tree import ModuleTree


class Skeleton:
    """`model` is the copy. Its tensors are plain ones on the meta device, tied as the originals are."""

    def __init__(self, tree: ModuleTree) -> None:
        #: The parameters and buffers of the original, by their names without wrappers.
        self.originals: dict[str, torch.Tensor] = {}
        self._modules: dict[str, nn.Module] = {}
        stand_ins: dict[int, torch.Tensor] = {}
        for prefix, member in tree.by_clean.items():
            self._modules[prefix] = _without_children(member.module)
            if prefix:
                parent, dot, attribute = prefix[:-1].rpartition(".")
                self._modules[parent + dot]._modules[attribute] = self._modules[prefix]
            for attribute, tensor in internals.own_tensors(member.module).items():
                self.originals[prefix + attribute] = tensor
                self._put(prefix + attribute, stand_ins.setdefault(id(tensor), _whole_like(tensor, "meta")))
        self.model: Any = self._modules[""]

    def initial_values(self, names: Collection[str], seed: int) -> dict[str, torch.Tensor]:
        """Whole tensors on the CPU, as `from_pretrained` would initialize those that a file lacks.

        A tensor that the model's code leaves alone is left out if the original has values, and refused otherwise.
        """
        if not names:
            return {}
        blanks: dict[int, torch.Tensor] = {}
        for name in names:
            original = self.originals[name]
            if id(original) not in blanks:
                blanks[id(original)] = _whole_like(original, "cpu")
                mark(blanks[id(original)])
            self._put(name, blanks[id(original)])
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            transformers_internals.initialize(self.model, names)
        values = {name: self._get(name) for name in names if self._is_set(name)}
        without_values = [name for name in names if name not in values and self.originals[name].is_meta]
        if without_values:
            raise UnsupportedValueError(
                f"{some(without_values)} are on the meta device and not in the checkpoint, and the _init_weights of "
                f"{type(self.model).__name__} does not set them. Give them values on a real device first."
            )
        return values

    def _is_set(self, name: str) -> bool:
        value = self._get(name)
        return value.shape == self.originals[name].shape and not value.is_meta and not is_marked(value)

    def _get(self, name: str) -> torch.Tensor:
        prefix, dot, attribute = name.rpartition(".")
        return internals.own_tensors(self._modules[prefix + dot])[attribute].detach()

    def _put(self, name: str, tensor: torch.Tensor) -> None:
        prefix, dot, attribute = name.rpartition(".")
        module = self._modules[prefix + dot]
        table = module._parameters if attribute in module._parameters else module._buffers
        table[attribute] = tensor  # type: ignore[assignment]


def _without_children(module: nn.Module) -> nn.Module:
    """A shallow copy. FSDP2 gives a module a subclass of its own making, which the copy does not have."""
    fsdp_module = internals.loaded("torch.distributed.fsdp", "FSDPModule")
    cls: Any = next(one for one in type(module).__mro__ if not issubclass(one, fsdp_module))
    copy: nn.Module = object.__new__(cls)
    vars(copy).update(
        vars(module),
        _parameters=dict(module._parameters),
        _buffers=dict(module._buffers),
        _modules=dict.fromkeys(module._modules),
    )
    return copy


def _whole_like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(whole, requires_grad=tensor.requires_grad)
    return whole
