"""The names and the layout that a model's tensors have in its files.

transformers converts many checkpoints as it loads them: Mixtral's experts lie apart in the files, and are stacked in
the model. Its `save_pretrained` reverses that. So does this, by running transformers' own code on stand-ins for the
tensors, which move no element and only note where each piece ends up.

All names of transformers that an export needs, and that it does not document, are touched here.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zckpt.convert.formats.hf_export import rearranging
from zckpt.engine.results import log
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import UnsupportedValueError
from zckpt.integrations.transformers.lookup import member, module_of
from zckpt.torch.tensors.describe import DTYPES


def names_to_leave_out(model: Any, tensors: Mapping[str, Tensor]) -> set[str]:
    """Those that the model never saves, and those that `from_pretrained` will tie to another again.

    Any other tie is written under each name, since `from_pretrained` would give a missing one random values.
    """
    names = set(member(model, "_keys_to_ignore_on_save") or ())
    for target, source in member(model, "get_expanded_tied_weights_keys")(all_submodels=True).items():
        if target == source or target not in tensors or source not in tensors or source in names:
            continue
        if tensors[target].identity == tensors[source].identity:
            names.add(target)
    return names


def stays_float32(model: Any, dtype: str) -> Callable[[str], bool]:
    """A test for the names that `from_pretrained` keeps in float32 when it is asked for `dtype`."""
    patterns = [glob.replace("*", ".*") for glob in member(model, "_get_dtype_plan")(DTYPES[dtype])]
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def as_in_files(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as the stock `save_pretrained` would write them, or else in a form that `from_pretrained` takes."""
    revert = member(module_of("core_model_loading"), "revert_weight_conversion")
    try:
        reverted = revert(model, {name: _StandIn(tensor) for name, tensor in tensors.items()})
        return {name: stand_in.tensor for name, stand_in in reverted.items()}
    except Exception as error:  # whatever a conversion raises on meeting a stand-in
        reason = f"zckpt cannot reverse the conversion of {type(model).__name__}'s weights ({error})"
    converted = _converted_on_load(model, tensors)
    if converted:
        raise UnsupportedValueError(
            f"{reason}, and from_pretrained would convert {converted[0]!r} again. Use the model's own save_pretrained."
        )
    log.warning("%s. They are written as the model has them, which from_pretrained opens too.", reason)
    return dict(tensors)


def _converted_on_load(model: Any, tensors: Mapping[str, Tensor]) -> list[str]:
    """The model's own names that `from_pretrained` would not take as they are, if it met them in a file."""
    loading = module_of("core_model_loading")
    mapping = member(module_of("conversion_mapping"), "get_model_conversion_mapping")(model)
    renamings = [one for one in mapping if isinstance(one, member(loading, "WeightRenaming"))]
    converters = [one for one in mapping if isinstance(one, member(loading, "WeightConverter"))]
    converted = []
    for name in tensors:
        target, pattern = member(loading, "rename_source_key")(name, renamings, converters)
        # A name that would be converted into none of the model's is taken as it is.
        if target in tensors and (target != name or pattern is not None):
            converted.append(name)
    return converted


class _StandIn:
    """Has those methods of a torch tensor that only rearrange its elements. Any other use of it raises."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = torch.Size(tensor.shape)
        self.ndim = len(tensor.shape)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """`torch.chunk(x, 2)` becomes `_StandIn.chunk(x, 2)`."""
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return self.shape
        return self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def contiguous(self) -> "_StandIn":
        return self

    def transpose(self, dim0: int, dim1: int) -> "_StandIn":
        return _StandIn(rearranging.transpose(self.tensor, dim0, dim1))

    def reshape(self, *shape: Any) -> "_StandIn":
        return self._shaped_as(self._meta().reshape(*shape))

    def view(self, *shape: Any) -> "_StandIn":
        return self.reshape(*shape)

    def squeeze(self, dim: int) -> "_StandIn":
        return self._shaped_as(self._meta().squeeze(dim))

    def unsqueeze(self, dim: int) -> "_StandIn":
        return self._shaped_as(self._meta().unsqueeze(dim))

    def chunk(self, chunks: int, dim: int = 0) -> list["_StandIn"]:
        return self._cut_as(self._meta().chunk(chunks, dim), dim)

    def split(self, sizes: int | list[int], dim: int = 0) -> list["_StandIn"]:
        return self._cut_as(torch.split(self._meta(), sizes, dim), dim)

    def unbind(self, dim: int = 0) -> list["_StandIn"]:
        return [one.squeeze(dim) for one in self.split(1, dim)]

    @staticmethod
    def cat(tensors: Sequence["_StandIn"], dim: int = 0) -> "_StandIn":
        return _StandIn(rearranging.concatenate([one.tensor for one in tensors], dim))

    @staticmethod
    def stack(tensors: Sequence["_StandIn"], dim: int = 0) -> "_StandIn":
        return _StandIn.cat([one.unsqueeze(dim) for one in tensors], dim)

    def _meta(self) -> torch.Tensor:
        """A tensor without memory, on which torch works out the shapes of a result."""
        return torch.empty(self.shape, device="meta")

    def _shaped_as(self, result: torch.Tensor) -> "_StandIn":
        return _StandIn(rearranging.reshape(self.tensor, tuple(result.shape)))

    def _cut_as(self, results: Sequence[torch.Tensor], dim: int) -> list["_StandIn"]:
        cut = []
        start = 0
        for result in results:
            stop = start + result.shape[dim]
            cut.append(_StandIn(rearranging.narrow(self.tensor, dim, start, stop)))
            start = stop
        return cut
