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
    """The ranks that a checkpoint is split for."""

    #: The number of ranks along each dimension of their mesh.
    mesh: tuple[int, ...]
    #: The tensor axis that each dimension splits, or None where it replicates. Without this, tensors keep their axes.
    axes: tuple[int | None, ...] | None = None

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return math.prod(self.mesh)

    @staticmethod
    def parse(
        world_size: int, mesh: Sequence[int] | None = None, axis: int | Sequence[int | None] | None = None
    ) -> "Target":
        """The target for the arguments of `zckpt.reshard`. Raises UsageError if they do not fit together."""
        try:
            sizes = tuple(map(operator.index, (world_size,) if mesh is None else mesh))
            axes = _parse_axes(axis, len(sizes))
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


def _parse_axes(axis: int | Sequence[int | None] | None, dimensions: int) -> tuple[int | None, ...] | None:
    """A single axis is split by the mesh's last dimension."""
    if axis is None:
        return None
    if not isinstance(axis, Sequence):
        return _on_last_dimensions([operator.index(axis)], dimensions)
    return tuple(None if one is None else operator.index(one) for one in axis)


def _on_last_dimensions(axes: Sequence[int], dimensions: int) -> tuple[int | None, ...]:
    """Have the last dimensions of a mesh split these axes, and the others replicate."""
    return (None,) * (dimensions - len(axes)) + tuple(axes)


def resplit(layout: Layout, old_world_size: int, target: Target) -> MeshLayout:
    """The layout that a tensor gets on the target's ranks.

    It is split along the target's axes if it has them. Otherwise a scalar or a replicated tensor is replicated, and
    any other is split along the axes that it was split along before, or else along its first.
    """
    shape, mesh = layout.shape, target.mesh
    if target.axes is not None and _has_axes(shape, target.axes):
        return _split(shape, mesh, [None if axis is None else axis % len(shape) for axis in target.axes])
    if not shape or (old_world_size > 1 and is_replicated(layout, old_world_size)):
        return whole_layout(shape, range(target.world_size))
    kept = split_axes(layout) or [0]
    return _split(shape, mesh, _on_last_dimensions(kept[: len(mesh)], len(mesh)))


def resplit_all(manifest: Manifest, target: Target) -> dict[str, Layout]:
    """Each tensor's new layout. Equal layouts are one object."""
    if target.axes and not any(_has_axes(layout.shape, target.axes) for layout in manifest.layouts):
        raise UsageError(f"No tensor has the axis or axes {list(target.axes)}. Axes count from 0.")
    per_rank = {node["name"] for node in references(manifest.state) if tag_of(node) == "per_rank"}
    new_layout = functools.cache(lambda number: resplit(manifest.layouts[number], manifest.world_size, target))
    by_path: dict[str, Layout] = {}
    for name, info in manifest.arrays().items():
        rank = _rank_in_name(name, per_rank)
        if rank is None:
            by_path[info.path] = new_layout(info.layout)
        else:
            # A tensor inside a per-rank value is not a piece of anything, and stays whole.
            by_path[info.path] = whole_layout(info.shape, [rank % target.world_size])
    return {name: by_path[info.path] for name, info in manifest.tensors.items()}


def _rank_in_name(name: str, per_rank: set[str]) -> int | None:
    """The rank whose own tensor this is: 3 for `loader/3/seen`, if `loader` is among the per-rank values."""
    if per_rank:
        for match in re.finditer("/([0-9]{1,7})(?=/|$)", name):
            if name[: match.start()] in per_rank:
                return int(match[1])
    return None


def layouts_at(manifest: Manifest, world_size: int) -> dict[str, Layout]:
    """Each tensor's layout as it was saved, or as a reshard to another world size would give it."""
    if world_size == manifest.world_size:
        return {name: manifest.layouts[info.layout] for name, info in manifest.tensors.items()}
    return resplit_all(manifest, Target.parse(world_size))


def _has_axes(shape: Index, axes: Sequence[int | None]) -> bool:
    return all(axis is None or -len(shape) <= axis < len(shape) for axis in axes)


def _split(shape: Index, mesh: Index, axes: Sequence[int | None]) -> MeshLayout:
    """Each dimension of the mesh in turn cuts every piece along its axis evenly, as DTensor does."""
    lengths = [[size] for size in shape]
    for parts, axis in zip(mesh, axes, strict=True):
        if axis is not None:
            lengths[axis] = [length for outer in lengths[axis] for length in even_cuts(outer, parts)]
    # A layout lists its ranks by replica first, and then by cell along each axis.
    replicating = [dim for dim, axis in enumerate(axes) if axis is None]
    splitting = sorted((axis, dim) for dim, axis in enumerate(axes) if axis is not None)
    order = replicating + [dim for _, dim in splitting]
    ranks = np.arange(math.prod(mesh)).reshape(mesh).transpose(order).ravel().tolist()
    replicas = math.prod(mesh[dim] for dim in replicating)
    return mesh_layout(shape, lengths, replicas, ranks)
