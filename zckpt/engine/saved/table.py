"""A manifest's tables for tensors that do not lie in chunks: those of another format, and derived ones."""

import math

from zckpt.format.layouts import Layout
from zckpt.format.manifest import TensorInfo
from zckpt.format.ranks import encode_ranks
from zckpt.plan.authorship import Tables
from zckpt.plan.boxes import Index
from zckpt.plan.ownership import whole_layout


class TensorTable:
    """Describes each added tensor as a single chunk with a path of its own, by which ties are told."""

    def __init__(self, world_size: int, start: Tables | None = None) -> None:
        start = start or Tables({}, (), ())
        self.tensors = dict(start.tensors)
        self._world_size = world_size
        self._layouts = list(start.layouts)
        self._whole_layouts: dict[Index, int] = {}
        self._writers = (*start.writers, encode_ranks([]), encode_ranks([0]))

    def add(
        self,
        name: str,
        dtype: str,
        shape: Index,
        library: str,
        *,
        layout: Layout | None = None,
        order: Index = (),
        placements: tuple[int | None, ...] = (),
    ) -> None:
        """Without a `layout`, every rank counts as having held all of the tensor."""
        no_chunk, one_chunk = len(self._writers) - 2, len(self._writers) - 1
        self.tensors[name] = TensorInfo(
            dtype=dtype,
            shape=shape,
            path=f"#{len(self.tensors)}",
            chunks=tuple(max(size, 1) for size in shape),
            layout=self._whole(shape) if layout is None else self._number(layout),
            writers=one_chunk if math.prod(shape) else no_chunk,
            library=library,
            order=order,
            placements=placements,
        )

    def tie(self, name: str, first_name: str) -> None:
        """Add another name of a tensor."""
        self.tensors[name] = self.tensors[first_name]

    def tables(self) -> Tables:
        """All that was there at the start, and all that was added."""
        return Tables(self.tensors, tuple(self._layouts), self._writers)

    def _whole(self, shape: Index) -> int:
        if shape not in self._whole_layouts:
            self._whole_layouts[shape] = self._number(whole_layout(shape, range(self._world_size)))
        return self._whole_layouts[shape]

    def _number(self, layout: Layout) -> int:
        self._layouts.append(layout)
        return len(self._layouts) - 1
