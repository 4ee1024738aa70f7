"""`load(..., device=)`: the meta tensors of a state get memory, and keep it only if the load fills all of it.

They get it before the match, which then sees an ordinary state. That each is filled is shown in one of two ways:

- Most are filled in place, so the match tells beforehand.
- What a module's own load code does cannot be foreseen. Its tensors are *marked* with a pattern of bits, which must be
  gone once that code has run.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from zckpt.engine.load.match.findings import NOTHING_LOADED, some
from zckpt.engine.state.holders import record_fields
from zckpt.engine.state.tensors import Tensor, unsupported
from zckpt.engine.state.wrappers import FlatShard, PerRank, Shard
from zckpt.errors import StateMismatchError, UsageError
from zckpt.format.limits import MAX_DEPTH
from zckpt.format.names import Keys, name_of
from zckpt.torch import internals
from zckpt.torch.state.modules.swapping import give_memory, plain_tensors
from zckpt.torch.state.modules.tree import ModuleTree

# By the size of an element. As floats of two bytes or more, these are NaNs that no computation gives.
_MARKS = {
    1: (torch.int8, 0x5B),
    2: (torch.int16, 0x7FDB),
    4: (torch.int32, 0x7FDB_5B5B),
    8: (torch.int64, 0x7FFB_5B5B_5B5B_5B5B),
}


class MetaTensors:
    """The tensors that one load has given memory. Without `device` there are none."""

    def __init__(self) -> None:
        #: By id, each with its first name.
        self._given: dict[int, tuple[str, torch.Tensor]] = {}
        self._marked: set[int] = set()

    @contextlib.contextmanager
    def with_memory(self, state: Any, device: Any, *, keep: bool) -> Iterator[None]:
        """Give the state's meta tensors memory. They lose it again after an error, or without `keep`."""
        search = _Search()
        search.visit(state, ())
        self._given = search.tensors
        with contextlib.ExitStack() as undo:
            give_memory([tensor for _, tensor in self._given.values()], search.modules, real_device(device), undo)
            yield
            if keep:
                undo.pop_all()

    def leave_to_module(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Mark those of the tensors that were given memory, and return them. The caller checks them after the load."""
        given = {name: tensor for name, tensor in tensors.items() if id(tensor) in self._given}
        for tensor in given.values():
            mark(tensor)
            self._marked.add(id(tensor))
        return given

    def require_filled(self, targets: Iterable[Tensor]) -> None:
        """Raise StateMismatchError unless each is marked, or is among the targets that the load fills entirely."""
        if not self._given:
            return
        filled = {view for target in targets for tensor in _held_by(target.value) for view in _views(tensor)}
        unfilled = [
            name for name, tensor in self._given.values() if id(tensor) not in self._marked and _views(tensor) - filled
        ]
        if unfilled:
            raise StateMismatchError(f"The load would leave garbage in the state{NOTHING_LOADED}: {advice(unfilled)}")


def advice(unfilled: Iterable[str]) -> str:
    """The text that refuses meta tensors for which a load has no values."""
    return (
        f"{some(unfilled)} are on the meta device, and would get no values, or only some. They are buffers that are "
        "never saved, or are missing, mismatched, padded or excluded. Give those tensors values on a real device "
        "first. For a transformers model, zckpt.integrations.transformers.load_pretrained does that."
    )


def real_device(device: Any) -> torch.device:
    """The argument `device`, checked."""
    try:
        found = torch.empty(0, device=torch.device(device)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UsageError(f"device is {device!r}, which torch cannot use here: {error!s:.300}") from None
    if found.type == "meta":
        raise UsageError("device is 'meta', which has no memory. Pass one such as 'cpu' or 'cuda'.")
    return found


def mark(tensor: torch.Tensor) -> None:
    """Overwrite a tensor with bits by which `is_marked` can tell that nothing has filled it since."""
    for bits, pattern, _ in _as_bits(tensor):
        bits.fill_(pattern)


def is_marked(tensor: torch.Tensor) -> bool:
    """Whether some of the mark is left. Where the pattern is also an ordinary value, only all of it counts."""
    for bits, pattern, is_nan in _as_bits(tensor):
        matches = bits == pattern
        if matches.all() or (is_nan and matches.any()):
            return True
    return False


def _as_bits(tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, int, bool]]:
    """The memory as integers, each with its mark, and whether that is a NaN."""
    for plain in plain_tensors(tensor):
        if not plain.numel():
            continue
        values = plain.data
        if values.is_complex():
            values = torch.view_as_real(values)
        dtype, pattern = _MARKS[values.itemsize]
        yield values.view(dtype), pattern, values.is_floating_point() and values.itemsize > 1


def _held_by(value: Any) -> list[torch.Tensor]:
    """The torch tensors of a tensor of the state, which may be a Shard of several."""
    if isinstance(value, Shard | FlatShard):
        value = value.local
    if not isinstance(value, list | tuple):
        value = [value]
    return [one for one in value if isinstance(one, torch.Tensor) and not internals.is_sharded_tensor(one)]


def _views(tensor: torch.Tensor) -> set[Hashable]:
    """Equal for tensors with the same elements in memory."""
    plains = [plain for plain in plain_tensors(tensor) if plain.numel()]
    return {(plain.device, plain.data_ptr(), _extent(plain), plain.dtype) for plain in plains}


def _extent(plain: torch.Tensor) -> Hashable:
    """A quantized tensor's inner ones are filled through views of another shape."""
    if plain.is_contiguous():
        return plain.numel()
    return plain.shape, plain.stride()


class _Search:
    """Finds the meta tensors in a state's modules, optimizers and containers. The match refuses any others."""

    def __init__(self) -> None:
        self.tensors: dict[int, tuple[str, torch.Tensor]] = {}
        self.modules: list[nn.Module] = []
        #: By id. The values are kept, so that no other gets the id of one.
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any, keys: Keys) -> None:
        if id(value) in self._seen or len(keys) >= MAX_DEPTH:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor | Shard | FlatShard):
            for tensor in filter(_is_meta, _held_by(value)):
                self.tensors.setdefault(id(tensor), (name_of(keys), tensor))
        elif isinstance(value, nn.Module):
            self._visit_model(value, keys)
        elif isinstance(value, torch.optim.Optimizer):
            for number, state in enumerate(getattr(value, "state", {}).values()):
                self.visit(state, (*keys, "state", number))
        elif (fields := record_fields(value)) is not None:
            self.visit(fields, keys)
        elif isinstance(value, dict):
            for key, item in value.items():
                self.visit(item, (*keys, key))
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                self.visit(item, (*keys, index))
        elif isinstance(value, PerRank):
            self.visit(value.value, keys)

    def _visit_model(self, model: nn.Module, keys: Keys) -> None:
        for member in ModuleTree(model).members:
            self.modules.append(member.module)
            for attribute, tensor in internals.own_tensors(member.module).items():
                tensor_keys = (*keys, member.clean + attribute)
                if member.ddp is not None and isinstance(tensor, nn.Parameter) and tensor.is_meta:
                    what = "a meta tensor inside DistributedDataParallel, whose buckets would stay on the meta device"
                    raise unsupported(name_of(tensor_keys), what, "Load the model first, and wrap it then")
                self.visit(tensor, tensor_keys)


def _is_meta(tensor: torch.Tensor) -> bool:
    """Whether it is a meta tensor of a kind that can be given memory."""
    return not nn.parameter.is_lazy(tensor) and tensor.is_meta and tensor.layout == torch.strided
