"""What each rank tells rank 0 of its tensors, and how rank 0 finds each tensor's layout from that.

A rank's description has two halves. *Sections* list names, dtypes and shapes. They are the same on most ranks, and
each distinct one travels once. *Slots* hold the rank's own regions, with one slot for all tensors that are cut alike.
So rank 0's work follows ranks times distinct layouts, not ranks times tensors.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from msgspec import Struct

from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.state.capture import Captured
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import StateMismatchError
from zckpt.format.layouts import Layout
from zckpt.plan.authorship import Placed
from zckpt.plan.boxes import Box, Index, Span, volume
from zckpt.plan.ownership import infer_layout, most_replicas

T = TypeVar("T")

_MAX_SECTIONS = 16


class Listed(Struct, array_like=True, gc=False):
    """One tensor of a section. The fields without a comment are those of `Tensor`."""

    keys: tuple[str, ...]
    #: Which of the section's slots has its regions.
    slot: int
    #: The first name of this tensor on this rank, if this is a later one.
    tie: str | None
    dtype: str | None
    shape: Index
    library: str
    copies: int
    lowest: bool
    keeps_rank_copies: bool
    order: Index
    placements: tuple[int | None, ...]


class Section(Struct, array_like=True):
    """The tensors under one top-level key. `number` is its position among the rank's sections."""

    number: int
    tensors: list[Listed]


class Slot(Struct, frozen=True, array_like=True, gc=False):
    """The regions that one rank holds of a tensor: boxes, or flat ranges."""

    boxes: tuple[Box, ...]
    spans: tuple[Span, ...]


#: One rank's slots, for each of its sections.
Slots: TypeAlias = list[list[Slot]]


class Description(Struct, frozen=True):
    """All that the plan needs to know of one rank's tensors."""

    sections: list[Section]
    slots: Slots


@dataclass(frozen=True)
class Catalog:
    """The tensors of all ranks."""

    placed: list[Placed]
    #: The names of those with replicas that nobody has declared equal.
    to_compare: list[str]


def group_by_top_key(items: Iterable[tuple[Hashable, T]]) -> list[list[T]]:
    """Items in sections, so that ranks whose optimizers differ still share the description of their model.

    Each item comes with its top-level key. A flat state with many keys is one section, as is an empty one.
    """
    listed = list(items)
    groups: dict[Hashable, list[T]] = {}
    for key, item in listed:
        groups.setdefault(key, []).append(item)
    if 1 <= len(groups) <= _MAX_SECTIONS:
        return list(groups.values())
    return [[item for _, item in listed]]


def describe(captured: Captured) -> Description:
    """This rank's sections and slots."""
    description = Description([], [])
    for number, names in enumerate(group_by_top_key((keys[0], name) for name, keys in captured.keys.items())):
        # With the shape, since tensors share a slot only if they will share a layout.
        slots: dict[tuple[Index, Slot], int] = {}
        listed = []
        for name in names:
            tensor = captured.tensors[name]
            entry = Listed(
                keys=captured.keys[name],
                slot=slots.setdefault((tensor.shape, _slot_of(tensor)), len(slots)),
                tie=captured.ties.get(name),
                dtype=tensor.dtype,
                shape=tensor.shape,
                library=tensor.library,
                copies=tensor.copies,
                lowest=tensor.lowest,
                keeps_rank_copies=tensor.keeps_rank_copies,
                order=tensor.order,
                placements=tensor.placements,
            )
            listed.append(entry)
        description.sections.append(Section(number, listed))
        description.slots.append([slot for _, slot in slots])
    return description


def _slot_of(tensor: Tensor) -> Slot:
    if tensor.spans is not None:
        return Slot((), tensor.spans)
    return Slot(tuple([piece.box for piece in tensor.pieces]), ())


class _Claim(NamedTuple):
    """What the ranks that share one section say of one tensor."""

    section: Pooled[Section]
    listed: Listed


def place_tensors(sections: Sequence[Pooled[Section]], slots_by_rank: Sequence[Slots], *, lowest: bool) -> Catalog:
    """On rank 0: every tensor with its layout. With `lowest`, no replicas are compared.

    Raises StateMismatchError if the ranks' pieces of a tensor do not fit together.
    """
    claims_by_name: defaultdict[str, list[_Claim]] = defaultdict(list)
    for section in sections:  # in the order of their lowest ranks, and so are the claims
        for listed in section.message.tensors:
            claims_by_name["/".join(listed.keys)].append(_Claim(section, listed))

    catalog = Catalog([], [])
    # Tensors that have the same slots of the same sections have the same layout, and as many replicas.
    layouts: dict[Hashable, tuple[Layout, int]] = {}
    for name, claims in claims_by_name.items():
        first, dtype = _agreed_form(name, claims)
        key = tuple([(id(claim.section), claim.listed.slot) for claim in claims])
        if key not in layouts:
            layout = _layout(name, first.shape, claims, slots_by_rank)
            layouts[key] = layout, most_replicas(layout)
        layout, replicas = layouts[key]

        views = [claim.listed for claim in claims]
        # Rank copies account for a difference only if every rank that has the name took part in them.
        may_differ = all(view.lowest and view.keeps_rank_copies == first.keeps_rank_copies for view in views)
        is_undeclared = not may_differ and replicas > min(view.copies for view in views)
        tie = _common_tie(claims, claims_by_name)
        if is_undeclared and not lowest and tie is None:
            catalog.to_compare.append(name)
        placed = Placed(
            name=name,
            keys=first.keys,
            dtype=dtype,
            layout=layout,
            library=first.library,
            tie=tie,
            lowest=may_differ or (is_undeclared and lowest),
            # A rank whose piece is empty, or has axes of size 1, may not be able to tell the order.
            order=next((view.order for view in views if view.order), ()),
            placements=next((view.placements for view in views if view.placements), ()),
        )
        catalog.placed.append(placed)
    return catalog


def _agreed_form(name: str, claims: list[_Claim]) -> tuple[Listed, str]:
    """The first listing that has a dtype, and that dtype, if no rank contradicts it."""
    section, first = next((claim for claim in claims if claim.listed.dtype), claims[0])
    if first.dtype is None:
        raise StateMismatchError(f"No rank holds a piece of {name!r}. Give each of its elements to a rank.")
    for other_section, other in claims:
        if other.shape != first.shape or other.dtype not in (None, first.dtype) or other.keys != first.keys:
            raise StateMismatchError(
                f"The ranks disagree on {name!r}: it is {first.dtype}{list(first.shape)} at {first.keys} on rank "
                f"{section.ranks[0]}, and {other.dtype}{list(other.shape)} at {other.keys} on rank "
                f"{other_section.ranks[0]}. Wrap pieces of one tensor in zckpt.Shard, with its global shape, and "
                "unrelated tensors in zckpt.PerRank."
            )
    return first, first.dtype


def _layout(name: str, shape: Index, claims: list[_Claim], slots_by_rank: Sequence[Slots]) -> Layout:
    box_owners: defaultdict[Box, list[int]] = defaultdict(list)
    span_owners: defaultdict[Span, list[int]] = defaultdict(list)
    for section, listed in claims:
        for rank in section.ranks:
            slot = slots_by_rank[rank][section.message.number][listed.slot]
            for box in slot.boxes:
                box_owners[box].append(rank)
            for span in slot.spans:
                span_owners[span].append(rank)
    try:
        for box, owners in box_owners.items():
            _sort_owners(box, owners)
        for span, owners in span_owners.items():
            _sort_owners((span,), owners)
        return infer_layout(shape, box_owners, span_owners)
    except ValueError as error:
        raise StateMismatchError(
            f"The ranks' regions do not cover {name!r} of shape {list(shape)} exactly: {error}. "
            "Check the offsets, and that every rank that holds a piece takes part in the save."
        ) from error


def _sort_owners(region: Box, owners: list[int]) -> None:
    owners.sort()
    if len(set(owners)) < len(owners) and volume(region):
        raise ValueError(f"one rank holds the region {list(region)} twice, so its pieces overlap")


def _common_tie(claims: list[_Claim], claims_by_name: dict[str, list[_Claim]]) -> str | None:
    """The name whose array this tensor shares: the same ranks must hold both, and on each they must be one tensor."""
    tie = claims[0].listed.tie
    if tie is None or any(claim.listed.tie != tie for claim in claims):
        return None
    is_first_name = all(claim.listed.tie is None for claim in claims_by_name[tie])
    # Every rank that has this name has the other too, so equal numbers of ranks are the same ranks.
    if is_first_name and _count_ranks(claims) == _count_ranks(claims_by_name[tie]):
        return tie
    return None


def _count_ranks(claims: list[_Claim]) -> int:
    return sum(len(claim.section.ranks) for claim in claims)
