"""Ownership for another number of ranks."""

import functools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zckpt.errors import UsageError
from zckpt.format.layouts import Layout, MeshLayout
from zckpt.format.limits import MAX_AXES, MAX_RANKS
from zckpt.format.manifest import Manifest
from zckpt.format.values import references, tag_of
from zckpt.plan.boxes import Index
from zckpt.plan.ownership import is_replicated, mesh_layout, split_axes, whole_layout


def even_cuts(size: int, parts: int) -> list[int]:
    """The lengths that `torch.chunk` gives, padded with zeros: the cells of a regular grid."""
    edge = -(-size // parts)
    return [max(0, min(edge, size - part * edge)) for part in range(parts)]


@dataclass(frozen=True)
class Target:
    """A mesh of ranks, and the tensor axis that each of its dimensions splits (None: it replicates)."""

    mesh: tuple[int, ...]
    axes: tuple[int | None, ...] | None = None

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh)

    @staticmethod
    def parse(
        world_size: int, mesh: Sequence[int] | None = None, axis: int | Sequence[int | None] | None = None
    ) -> "Target":
        try:
            sizes = tuple(map(operator.index, (world_size,) if mesh is None else mesh))
            wanted = axis if isinstance(axis, Sequence) else [None] * (len(sizes) - 1) + [axis]
            axes = None if axis is None else tuple(None if one is None else operator.index(one) for one in wanted)
        except TypeError as error:
            raise UsageError(f"world_size, mesh and axis take whole numbers: {error}.") from error
        if not 1 <= world_size <= MAX_RANKS:
            raise UsageError(f"world_size is {world_size}. It must lie between 1 and {MAX_RANKS}.")
        if not 1 <= len(sizes) <= MAX_AXES or min(sizes) < 1 or math.prod(sizes) != world_size:
            raise UsageError(
                f"A mesh of {list(sizes)} does not hold {world_size} ranks. Its sizes must multiply to it."
            )
        if axes is not None and len(axes) != len(sizes):
            raise UsageError(f"axis has {len(axes)} entries. Give one for each of the mesh's {len(sizes)} dimensions.")
        return Target(sizes, axes)


def resplit(layout: Layout, old_world_size: int, target: Target) -> MeshLayout:
    """The layout that a tensor gets on the target's ranks."""
    shape, mesh = layout.shape, target.mesh
    if target.axes is not None and _has_axes(shape, target.axes):
        return _split(shape, mesh, [None if axis is None else axis % len(shape) for axis in target.axes])
    if not shape or (old_world_size > 1 and is_replicated(layout, old_world_size)):
        return whole_layout(shape, range(math.prod(mesh)))
    kept = (split_axes(layout) or [0])[: len(mesh)]
    return _split(shape, mesh, [*[None] * (len(mesh) - len(kept)), *kept])


def resplit_all(manifest: Manifest, target: Target) -> dict[str, Layout]:
    """Each tensor's new layout. Equal layouts are one object."""
    if target.axes and not any(_has_axes(layout.shape, target.axes) for layout in manifest.layouts):
        raise UsageError(f"No tensor has the axis or axes {list(target.axes)}. Axes count from 0.")
    per_rank = {node["name"] for node in references(manifest.state) if tag_of(node) == "per_rank"}
    shared = functools.cache(lambda number: resplit(manifest.layouts[number], manifest.world_size, target))
    layouts: dict[str, Layout] = {}
    by_path: dict[str, Layout] = {}
    for name, info in manifest.tensors.items():
        if info.path not in by_path:
            # A tensor inside a per-rank value is not a piece of anything, and stays whole.
            found = re.finditer("/([0-9]{1,7})(?=/|$)", name) if per_rank else ()
            rank = next((int(match[1]) for match in found if name[: match.start()] in per_rank), None)
            own = None if rank is None else whole_layout(info.shape, [rank % target.world_size])
            by_path[info.path] = own or shared(info.layout)
        layouts[name] = by_path[info.path]
    return layouts


def layouts_at(manifest: Manifest, world_size: int) -> dict[str, Layout]:
    """Each tensor's layout as it was saved, or as a reshard to another world size would give it."""
    if world_size == manifest.world_size:
        return {name: manifest.layouts[info.layout] for name, info in manifest.tensors.items()}
    return resplit_all(manifest, Target.parse(world_size))


def _has_axes(shape: Index, axes: Sequence[int | None]) -> bool:
    return all(axis is None or -len(shape) <= axis < len(shape) for axis in axes)


def _split(shape: Index, mesh: Index, axes: Sequence[int | None]) -> MeshLayout:
    lengths = [[size] for size in shape]
    for parts, axis in zip(mesh, axes, strict=True):
        if axis is not None:
            lengths[axis] = [length for outer in lengths[axis] for length in even_cuts(outer, parts)]
    order = sorted(range(len(mesh)), key=lambda dim: -1 if (axis := axes[dim]) is None else axis)
    ranks = np.arange(math.prod(mesh)).reshape(mesh).transpose(order).ravel().tolist()
    return mesh_layout(shape, lengths, len(ranks) // math.prod(map(len, lengths)), ranks)
