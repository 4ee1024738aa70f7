"""Which rank holds which elements: what each rank reports, and what rank 0 makes of the reports."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import StateMismatchError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.plan.boxes import Box, Index, cover_fault, volume


class Spec(Struct, frozen=True, array_like=True):
    """What all ranks must say alike of a tensor."""

    name: str
    dtype: str
    shape: Index

    @property
    def nbytes(self) -> int:
        """The size of its elements together."""
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


class Region(Struct, frozen=True, array_like=True):
    """A box of a tensor, and the ranks that may write it."""

    box: Box
    owners: tuple[int, ...]


class Holdings(Struct, frozen=True):
    """One rank's boxes. Most tensors are cut like some other, so each distinct list of boxes travels once."""

    distinct: list[tuple[Box, ...]]
    #: For each tensor, a position in `distinct`.
    choices: list[int]


class Catalog(Struct, frozen=True):
    """The regions of all tensors. Those of one tensor cover it exactly once."""

    layouts: list[list[Region]]
    #: For each tensor, a position in `layouts`.
    choices: list[int]
    #: The tensors that several ranks hold, though nothing says that they are equal.
    to_compare: list[str]


def specs_of(tensors: Mapping[str, Tensor]) -> list[Spec]:
    """The names, dtypes and shapes, in order."""
    return [Spec(name, str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()]


def require_same_specs(pooled: Sequence[Pooled[list[Spec]]]) -> None:
    """On rank 0: raise StateMismatchError unless all ranks have one list of tensors."""
    if len(pooled) == 1:
        return
    first, other = pooled[:2]
    names = sorted({spec.name for spec in set(first.message) ^ set(other.message)})
    difference = "the order of their tensors"
    if names:
        difference = f"the presence, dtype or shape of {names[0]!r}"
    raise StateMismatchError(
        f"Rank 0 and rank {other.ranks[0]} differ in {difference}. Every rank must pass its part of one and the same "
        "model; the stages of a pipeline cannot be exported."
    )


def holdings_of(tensors: Mapping[str, Tensor]) -> Holdings:
    """This rank's report."""
    positions: dict[tuple[Box, ...], int] = {}
    choices = []
    for tensor in tensors.values():
        boxes = tuple(box for box, _ in tensor.pieces if volume(box))
        choices.append(positions.setdefault(boxes, len(positions)))
    return Holdings(list(positions), choices)


def make_catalog(tensors: Mapping[str, Tensor], by_rank: Sequence[Holdings]) -> Catalog:
    """On rank 0, whose `tensors` these are. Raises StateMismatchError if the ranks' boxes do not fit together."""
    catalog = Catalog([], [], [])
    positions: dict[object, int] = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        key = (tensor.shape, tensor.lowest, tuple(holdings.choices[number] for holdings in by_rank))
        if key not in positions:
            positions[key] = len(catalog.layouts)
            boxes_by_rank = [holdings.distinct[holdings.choices[number]] for holdings in by_rank]
            catalog.layouts.append(_regions(name, tensor, boxes_by_rank))
        catalog.choices.append(positions[key])
        if any(len(region.owners) > tensor.copies for region in catalog.layouts[positions[key]]):
            catalog.to_compare.append(name)
    return catalog


def _regions(name: str, tensor: Tensor, boxes_by_rank: Sequence[Sequence[Box]]) -> list[Region]:
    owners: dict[Box, list[int]] = {}
    for rank, boxes in enumerate(boxes_by_rank):
        for box in boxes:
            owners.setdefault(box, []).append(rank)
    fault = cover_fault(list(owners), tensor.shape)
    if fault is not None:
        element, count = fault
        raise StateMismatchError(
            f"The ranks' pieces of {name!r} do not fit together: {count} of them hold the element {list(element)}. "
            "Call this on all ranks that the model is sharded over."
        )
    if tensor.lowest:
        return [Region(box, (ranks[0],)) for box, ranks in owners.items()]
    return [Region(box, tuple(ranks)) for box, ranks in owners.items()]
