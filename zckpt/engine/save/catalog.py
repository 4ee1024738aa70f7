"""What each rank tells the coordinator of its tensors, and how the coordinator makes one plan of it.

A rank's description has two halves. *Sections* list names, dtypes and shapes; they are the same on most ranks, and
each distinct one travels once. *Slots* hold the rank's own regions, one for all tensors that are cut alike. So the
work follows ranks times distinct layouts, not ranks times tensors.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from zckpt.engine.state.capture import Captured
from zckpt.errors import StateMismatchError
from zckpt.format.layouts import Layout
from zckpt.plan.authorship import Placed
from zckpt.plan.boxes import Box, Index, Span, volume
from zckpt.plan.ownership import infer_layout, most_replicas

T = TypeVar("T")

_MAX_SECTIONS = 16


class _Listed(Struct, array_like=True, gc=False):
    keys: tuple[str, ...]
    dtype: str | None
    shape: Index
    slot: int
    library: str
    tie: str | None
    copies: int
    lowest: bool


_Slot = tuple[tuple[Box, ...], tuple[Span, ...]]
_SECTION = msgspec.msgpack.Decoder(list[_Listed])
_SLOTS = msgspec.msgpack.Decoder(list[list[_Slot]])


def sections(items: Iterable[tuple[object, T]]) -> list[list[T]]:
    """Group items by top-level key, so that ranks whose optimizers differ still share their model's description."""
    listed = list(items)
    groups: dict[object, list[T]] = {}
    for key, item in listed:
        groups.setdefault(key, []).append(item)
    return list(groups.values()) if 1 <= len(groups) <= _MAX_SECTIONS else [[item for _, item in listed]]


def describe(captured: Captured) -> tuple[list[bytes], bytes]:
    """This rank's sections, and its slots for each."""
    encoded, all_slots = [], []
    for names in sections((keys[0], name) for name, keys in captured.keys.items()):
        slots: dict[tuple[Index, _Slot], int] = {}
        listed = []
        for name in names:
            tensor = captured.tensors[name]
            slot = ((), tensor.spans) if tensor.spans is not None else (tuple([box for box, _ in tensor.pieces]), ())
            place = slots.setdefault((tensor.shape, slot), len(slots))
            keys, tie = captured.keys[name], captured.ties.get(name)
            listed.append(
                _Listed(keys, tensor.dtype, tensor.shape, place, tensor.library, tie, tensor.copies, tensor.lowest)
            )
        encoded.append(msgspec.msgpack.encode(listed))
        all_slots.append([slot for _, slot in slots])
    return encoded, msgspec.msgpack.encode(all_slots)


class _Section:
    """One distinct section, and the ranks that sent it with their slots."""

    def __init__(self) -> None:
        self.ranks: list[int] = []
        self.slots: list[list[_Slot]] = []


_Claim = tuple[_Section, _Listed]


def place_tensors(
    sections_by_rank: Sequence[Sequence[bytes]], slots_by_rank: Sequence[bytes], *, lowest: bool
) -> tuple[list[Placed], list[str]]:
    """Every tensor with its layout, and the names of those whose replicas nobody has declared equal."""
    distinct: defaultdict[bytes, _Section] = defaultdict(_Section)
    for rank, (blobs, slots) in enumerate(zip(sections_by_rank, slots_by_rank, strict=True)):
        for blob, own in zip(blobs, _SLOTS.decode(slots), strict=True):
            distinct[blob].ranks.append(rank)
            distinct[blob].slots.append(own)
    claims: defaultdict[str, list[_Claim]] = defaultdict(list)
    for blob, section in distinct.items():
        for listed in _SECTION.decode(blob):
            claims["/".join(listed.keys)].append((section, listed))

    layouts: dict[tuple[tuple[int, int], ...], tuple[Layout, int]] = {}
    placed, undeclared = [], []
    for name, found in claims.items():
        first, dtype = _agree(name, found)
        key = tuple([(id(section), listed.slot) for section, listed in found])
        if key not in layouts:
            layout = _layout(name, first.shape, found)
            layouts[key] = layout, most_replicas(layout)
        layout, replicas = layouts[key]
        is_lowest = all(listed.lowest for _, listed in found)
        needs_proof = not is_lowest and replicas > min(listed.copies for _, listed in found)
        tie = first.tie if _is_tied_everywhere(found, claims) else None
        if needs_proof and not lowest and tie is None:
            undeclared.append(name)
        placed.append(
            Placed(name, first.keys, dtype, layout, first.library, tie, is_lowest or (lowest and needs_proof))
        )
    return placed, undeclared


def _agree(name: str, found: list[_Claim]) -> tuple[_Listed, str]:
    section, first = next((claim for claim in found if claim[1].dtype), found[0])
    if first.dtype is None:
        raise StateMismatchError(f"No rank holds a piece of {name!r}. Give each of its elements to a rank.")
    for other_section, other in found:
        if other.shape != first.shape or other.dtype not in (None, first.dtype) or other.keys != first.keys:
            raise StateMismatchError(
                f"The ranks disagree on {name!r}: it is {first.dtype}{list(first.shape)} at {first.keys} on rank "
                f"{section.ranks[0]}, and {other.dtype}{list(other.shape)} at {other.keys} on rank "
                f"{other_section.ranks[0]}. Wrap pieces of one tensor in zckpt.Shard, with its global shape, and "
                "unrelated tensors in zckpt.PerRank."
            )
    return first, first.dtype


def _layout(name: str, shape: Index, found: list[_Claim]) -> Layout:
    boxes: defaultdict[Box, list[int]] = defaultdict(list)
    spans: defaultdict[Span, list[int]] = defaultdict(list)
    for section, listed in found:
        for rank, slots in zip(section.ranks, section.slots, strict=True):
            own_boxes, own_spans = slots[listed.slot]
            for box in own_boxes:
                boxes[box].append(rank)
            for span in own_spans:
                spans[span].append(rank)
    try:
        for region, ranks in (*boxes.items(), *(((span,), owners) for span, owners in spans.items())):
            ranks.sort()
            if len(set(ranks)) < len(ranks) and volume(region):
                raise ValueError(f"one rank holds the region {list(region)} twice, so its pieces overlap")
        return infer_layout(shape, boxes, spans)
    except ValueError as error:
        raise StateMismatchError(
            f"The ranks' regions do not cover {name!r} of shape {list(shape)} exactly: {error}. "
            "Check the offsets, and that every rank that holds a piece takes part in the save."
        ) from error


def _is_tied_everywhere(found: list[_Claim], claims: dict[str, list[_Claim]]) -> bool:
    """Two names share an array only if the same ranks hold both, and on each they are one tensor."""
    tie = found[0][1].tie
    if tie is None or any(listed.tie != tie for _, listed in found) or any(one.tie for _, one in claims[tie]):
        return False
    return sum(len(section.ranks) for section, _ in found) == sum(len(section.ranks) for section, _ in claims[tie])
