"""The rules for what belongs to which rank: per-rank values, layouts and rank copies."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator

from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.strict.rules import Rule, Violation
from zckpt.format.layouts import BoxLayout, FlatLayout, Layout, owners_of
from zckpt.format.manifest import Manifest, clashing_names
from zckpt.format.names import part_key
from zckpt.format.rank_copies import copy_names
from zckpt.format.ranks import RankList
from zckpt.format.values import references
from zckpt.plan.boxes import box_at, cover_fault, intersect, volume


def check(source: Source) -> Iterator[Violation]:
    """The rules `unique-names`, `per-rank-tensors`, `cover` and `rank-copies`."""
    manifest = source.manifest
    for name in clashing_names(manifest.state, manifest.tensors):
        yield Violation(Rule.UNIQUE_NAMES, f"{name!r} names a per-rank value, and a tensor or another one. Rename one.")
    yield from _check_per_rank_tensors(source)
    for position, layout in enumerate(manifest.layouts):
        if _has_overlap(layout):
            yield Violation(
                Rule.COVER, f"The regions of layout {position} overlap and leave a gap. Put each element in one region."
            )
    yield from _check_rank_copies(manifest)


def _check_per_rank_tensors(source: Source) -> Iterator[Violation]:
    manifest = source.manifest
    names_per_path = Counter(info.path for info in manifest.tensors.values())

    @functools.cache
    def has_several_owners(layout: int) -> bool:
        return len(set(itertools.chain(*owners_of(manifest.layouts[layout])))) > 1

    for part in manifest.parts:
        for value_name, node in source.rank_values(part.rank, "the index").items():
            prefix = f"{value_name}/{part.rank}"
            for name in (reference["name"] for reference in references(node)):
                place = f"The tensor {name!r} lies in the per-rank value {value_name!r} of {part_key(part.rank)}"
                if name != prefix and not name.startswith(f"{prefix}/"):
                    yield Violation(Rule.PER_RANK_TENSORS, f"{place}. Call it {prefix!r}, or {prefix + '/...'!r}.")
                info = manifest.tensors[name]
                if names_per_path[info.path] == 1 and has_several_owners(info.layout):
                    yield Violation(Rule.PER_RANK_TENSORS, f"{place}, but has several owners. Give it to one rank.")


def _has_overlap(layout: Layout) -> bool:
    """Readers have checked that the regions' sizes add up, so there is a gap just if there is an overlap."""
    if isinstance(layout, FlatLayout):
        spans = [box_at([span.start], [span.length]) for span in layout.regions]
        return cover_fault(spans, [math.prod(layout.shape)]) is not None
    if not isinstance(layout, BoxLayout):
        return False  # a mesh's cells cannot overlap
    boxes = [box_at(region.offset, region.shape) for region in layout.regions]
    boxes = [box for box in boxes if volume(box)]
    # `cover_fault` visits each corner of each box. With many axes, there are fewer pairs of boxes than that.
    if 2 ** len(layout.shape) > len(boxes):
        return any(intersect(one, other) is not None for one, other in itertools.combinations(boxes, 2))
    return cover_fault(boxes, layout.shape) is not None


def _check_rank_copies(manifest: Manifest) -> Iterator[Violation]:
    for name, copies in manifest.rank_copies.items():
        ranks = [rank for held in copies.held for rank in RankList(held.ranks)]
        if len(set(ranks)) < len(ranks):
            yield Violation(Rule.RANK_COPIES, f"The rank copies of {name!r} list a rank twice. List it once.")
        if min(ranks) not in RankList(copies.held[0].ranks):
            yield Violation(
                Rule.RANK_COPIES, f"{name!r} is not the value of rank {min(ranks)}. Store the lowest rank's under it."
            )
    referred_to = {node["name"] for node in references(manifest.state)}
    for name in sorted(copy_names(manifest.rank_copies) & referred_to):
        yield Violation(Rule.RANK_COPIES, f"A node refers to the rank copy {name!r}. Refer to the ordinary name.")
