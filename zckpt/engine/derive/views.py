"""A saved state with some more tensors, which are views of its own, and with another tree."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from zckpt.engine.saved.state import Reading, SavedState, Wanted
from zckpt.engine.saved.table import TensorTable
from zckpt.engine.state.buffers import Buffer, Piece
from zckpt.errors import UsageError
from zckpt.format.dtypes import Array
from zckpt.format.values import TAG, Node
from zckpt.plan.authorship import Tables
from zckpt.plan.boxes import Box, Index, shape_of, shifted, within
from zckpt.plan.ownership import is_replicated, whole_layout
from zckpt.plan.views import Axes, View


class NewTensors:
    """Collects the views, and describes each as a manifest would."""

    def __init__(self, base: SavedState) -> None:
        self.base = base
        manifest = base.manifest
        self.table = TensorTable(manifest.world_size, Tables(manifest.tensors, manifest.layouts, manifest.writers))
        self.views: dict[str, View] = {}

    def add(self, name: str, view: View, origin: str) -> Node:
        """The node of a new tensor. It has the dtype of the saved tensor `origin`, and was laid out as that was."""
        manifest = self.base.manifest
        for source in view.names:
            if source in manifest.rank_copies:
                raise UsageError(f"Cannot derive {name!r} from {source!r}, which differs by rank. Leave it as it is.")
        name += " (derived)"
        while name in self.table.tensors:
            name += "'"
        info = manifest.tensors[origin]
        axes = next((segment.axes for segment in view.segments if segment.name == origin), ())
        position_of: dict[int | None, int] = {axis: at for at, axis in enumerate(axes) if axis is not None}
        was_whole = is_replicated(manifest.layouts[info.layout], manifest.world_size)
        self.table.add(
            name,
            info.dtype,
            view.shape,
            info.library,
            layout=None if was_whole else whole_layout(view.shape, [0]),
            order=_order_along(axes, info.order),
            placements=tuple(map(position_of.get, info.placements)),
        )
        self.views[name] = view
        return {TAG: "tensor", "name": name}


def _order_along(axes: Axes, saved_order: Index) -> Index:
    """A saved order in memory, in terms of a view's axes. New axes lie outermost."""
    if not saved_order:
        return ()
    order = [at for at, axis in enumerate(axes) if axis is None]
    order += [axes.index(axis) for axis in saved_order if axis in axes]
    return () if order == sorted(order) else tuple(order)


class DerivedState(SavedState):
    """Turns what is wanted of a view into what is wanted of the saved tensors, which are then read as ever."""

    def __init__(self, new: NewTensors, tree: Node) -> None:
        base = self._base = new.base
        self._views = new.views
        tables = new.table.tables()
        self.manifest = replace(
            base.manifest, state=tree, tensors=tables.tensors, layouts=tables.layouts, writers=tables.writers
        )
        self.url, self.format, self.threads = base.url, base.format, base.threads
        self.has_digests, self.has_ranks = base.has_digests, base.has_ranks

    def plan(self, wanted: Wanted) -> Reading:
        # By saved tensor, so that a block which serves several views is read once.
        by_name: defaultdict[str, list[Piece]] = defaultdict(list)
        for name, pieces in wanted:
            if name not in self._views:
                by_name[name] += pieces
                continue
            for box, buffer in pieces:
                for segment in self._views[name].segments_in(box):
                    turned = _SegmentBuffer(buffer, within(segment.place, box), segment.axes, len(segment.box))
                    by_name[segment.name].append(Piece(segment.box, turned))
        return self._base.plan(by_name.items())

    def require_backing(self, name: str, boxes: Iterable[Box], nbytes: int) -> None:
        if name not in self._views:
            self._base.require_backing(name, boxes, nbytes)
            return
        for box in boxes:
            for segment in self._views[name].segments_in(box):
                self._base.require_backing(segment.name, [segment.box], nbytes)

    def ranks_with_values(self) -> Collection[int]:
        return self._base.ranks_with_values()

    def rank_values(self, rank: int, needed_for: str) -> dict[str, Node]:
        return self._base.rank_values(rank, needed_for)

    def values_of_ranks(self, world_size: int, needed_for: str) -> dict[int, dict[str, Node]]:
        return self._base.values_of_ranks(world_size, needed_for)


class _SegmentBuffer(Buffer):
    """A place in a target's buffer, seen with the axes of the saved tensor that fills it."""

    def __init__(self, inner: Buffer, place: Box, axes: Axes, saved_ndim: int) -> None:
        self._inner, self._place, self._axes = inner, place, axes
        #: The saved axes in the target's order, and after them those that the target lacks.
        self._order = [axis for axis in axes if axis is not None]
        self._order += [axis for axis in range(saved_ndim) if axis not in axes]

    def _inside(self, box: Box) -> Box:
        return shifted(tuple((0, 1) if axis is None else box[axis] for axis in self._axes), self._place)

    def view(self, box: Box) -> Array | None:
        found = self._inner.view(self._inside(box))
        if found is None:
            return None
        shape = shape_of(box)
        # Only axes of length 1 come and go, so the reshape copies nothing.
        in_targets_order = found.reshape([shape[axis] for axis in self._order])
        return in_targets_order.transpose([self._order.index(axis) for axis in range(len(shape))])

    def read(self, box: Box, out: Array) -> None:
        """Not needed; a load only writes."""
        raise NotImplementedError("this buffer is only written to")

    def write(self, box: Box, values: Array) -> None:
        inside = self._inside(box)
        self._inner.write(inside, values.transpose(self._order).reshape(shape_of(inside)))
