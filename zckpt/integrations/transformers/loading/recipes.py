"""Stand-ins for saved tensors, on which transformers' own conversion code can run before anything is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

#: The lazy tensors that `zckpt.load` hands to `derive`, by saved name.
Saved = Mapping[str, Any]


class Recipe:
    """How to make one tensor of saved ones. It has just those of a tensor's methods that `derive` can follow.

    `like` is a meta tensor with the result's shape and dtype. `make` builds the result from lazy tensors.
    """

    def __init__(self, like: torch.Tensor, make: Callable[[Saved], Any]) -> None:
        self.like, self.make = like, make
        self.shape, self.ndim, self.size = like.shape, like.ndim, like.size

    @staticmethod
    def of_saved(name: str, shape: Sequence[int], dtype: torch.dtype) -> "Recipe":
        """A saved tensor as it is."""
        return Recipe(torch.empty(shape, dtype=dtype, device="meta"), lambda saved: saved[name])

    def __getitem__(self, index: Any) -> "Recipe":
        return Recipe(self.like[index], lambda saved: self.make(saved)[index])

    def contiguous(self) -> "Recipe":
        """The tensor that is loaded into decides the order in memory."""
        return self

    def transpose(self, dim0: int, dim1: int) -> "Recipe":
        """As torch's."""
        return Recipe(self.like.transpose(dim0, dim1), lambda saved: self.make(saved).transpose(dim0, dim1))

    def squeeze(self, dim: int) -> "Recipe":
        """As torch's."""
        return self._along(dim, 0) if self.shape[dim] == 1 else self

    def unbind(self, dim: int = 0) -> list["Recipe"]:
        """As torch's."""
        return [self._along(dim, index) for index in range(self.shape[dim])]

    def chunk(self, chunks: int, dim: int = 0) -> list["Recipe"]:
        """As torch's."""
        return self._cut(self.like.chunk(chunks, dim), dim)

    def split(self, sizes: int | list[int], dim: int = 0) -> list["Recipe"]:
        """As torch's."""
        return self._cut(torch.split(self.like, sizes, dim), dim)

    def _cut(self, parts: Sequence[torch.Tensor], dim: int) -> list["Recipe"]:
        recipes, start = [], 0
        for part in parts:
            recipes.append(self._along(dim, slice(start, start + part.shape[dim])))
            start += part.shape[dim]
        return recipes

    def _along(self, dim: int, index: int | slice) -> "Recipe":
        before = [slice(None)] * (dim % self.ndim)
        return self[(*before, index)]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Makes `torch.cat(recipes)` work, and `torch.chunk(recipe, ...)` call the method of that name."""
        first, *others = args
        options = kwargs or {}
        if function not in (torch.cat, torch.stack):
            return getattr(first, function.__name__)(*others, **options)
        parts = list(first)
        like = function([part.like for part in parts], *others, **options)
        return Recipe(like, lambda saved: function([part.make(saved) for part in parts], *others, **options))
