"""An open checkpoint, for reading with numpy alone."""

import difflib
import functools
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from zckpt.engine.chunks.source import Source
from zckpt.engine.reader import zarr_tree
from zckpt.engine.reader.lazy import LazyArray
from zckpt.engine.reader.lazy_values import ReadingDecoder, metadata_of
from zckpt.errors import UsageError
from zckpt.format.dtypes import Array
from zckpt.format.layouts import FlatLayout, Layout
from zckpt.format.ranks import RankList
from zckpt.plan.boxes import shape_of, slices, span_boxes
from zckpt.plan.ownership import boxes_of, owned_boxes
from zckpt.plan.resplit import Target, layouts_at

if TYPE_CHECKING:
    import zarr


@dataclass(frozen=True)
class Region:
    """A box of a tensor, and the ranks that own it."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]


class Checkpoint(Mapping[str, LazyArray]):
    """The tensors of a checkpoint by name. Get one from `zckpt.open`; it holds no file open."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._manifest = source.manifest
        self.path = source.storage.url
        self.world_size = source.manifest.world_size
        self.step = source.manifest.step
        self.format_version = source.manifest.format_version

    @functools.cached_property
    def metadata(self) -> dict[Any, Any]:
        return metadata_of(self._source)

    @functools.cached_property
    def state(self) -> dict[Any, Any]:
        """The saved tree: plain values as they were, tensors as lazy arrays, per-rank values as sequences."""
        state: dict[Any, Any] = ReadingDecoder(self._source).decode(self._manifest.state)
        return state

    def __getitem__(self, name: str) -> LazyArray:
        if name not in self._manifest.tensors:
            raise KeyError(_NoSuchTensor(name, self))
        return LazyArray(self._source, name)

    def __contains__(self, name: object) -> bool:
        return name in self._manifest.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest.tensors)

    def __len__(self) -> int:
        return len(self._manifest.tensors)

    # A Mapping would compare by contents.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._source,)

    def regions(self, name: str) -> list[Region]:
        """Who owns what of a tensor. A flat range appears as the few boxes that it is made of."""
        layout = self._manifest.layouts[self._manifest.tensors[self[name].name].layout]
        return [Region(tuple(start for start, _ in box), shape_of(box), ranks) for box, ranks in owned_boxes(layout)]

    def read_rank(self, rank: int, *, world_size: int | None = None) -> dict[str, Any]:
        """One rank's region of each tensor that it has a share in; with `world_size`, as `reshard` would assign them.

        A flat range comes as an array with one axis, and several regions of one tensor as a list of arrays.
        Where there are fewer rows than ranks, a share may be empty.
        """
        size = Target.parse(self.world_size if world_size is None else world_size).world_size
        rank = operator.index(rank)
        if not 0 <= rank < size:
            raise UsageError(f"There is no rank {rank} among {size}. Pass a rank from 0 to {size - 1}.")
        layouts = layouts_at(self._manifest, size)
        found = {name: self._read_regions(name, layout, rank) for name, layout in layouts.items()}
        return {name: arrays if len(arrays) > 1 else arrays[0] for name, arrays in found.items() if arrays}

    def _read_regions(self, name: str, layout: Layout, rank: int) -> list[Array]:
        if not isinstance(layout, FlatLayout):
            return [self[name][slices(box)] for box in boxes_of(layout, rank)]
        return [
            np.concatenate([self[name][slices(box)].reshape(-1) for box in boxes])
            for span in layout.regions
            if rank in RankList(span.ranks)
            and (boxes := span_boxes((span.start, span.start + span.length), layout.shape))
        ]

    def zarr(self) -> "zarr.Group":
        """The tensors as a read-only Zarr group, whose store verifies every chunk and raises on a missing one."""
        from zckpt.engine.reader.zarr_store import open_group

        return open_group(self._source)

    def references(self) -> dict[str, Any]:
        """Kerchunk references to the chunks, through which stock zarr and fsspec read even a packed checkpoint.

        The group of tensors is at reference://arrays. The result is plain JSON and holds absolute paths or URLs.
        Nothing that is read through it is verified.
        """
        return zarr_tree.references(self._source)

    def __repr__(self) -> str:
        size = self._manifest.tensor_bytes()
        unit = min(5, int(math.log10(max(size, 1))) // 3)
        shown = f"{size / 1000**unit:.4g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[unit]}"
        return (
            f"<zckpt.Checkpoint {self.path!r}: {len(self)} tensors, {shown}, "
            f"world_size={self.world_size}, step={self.step}>"
        )


class _NoSuchTensor:
    """A KeyError's message. It looks for near names only if someone reads it, which `get` never does."""

    def __init__(self, name: object, checkpoint: Checkpoint) -> None:
        self._name, self._checkpoint = name, checkpoint

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (repr(self),)

    def __repr__(self) -> str:
        names = list(self._checkpoint)
        below = [name for name in names if name.startswith(f"{self._name}/")]
        short = [name for name in names[:20_000] if len(name) < 300]
        near = below[:3] or difflib.get_close_matches(str(self._name), short)
        hint = f"Did you mean one of {near}?" if near else "Values that are not tensors are in `.state`."
        return f"{self._checkpoint.path} has no tensor {self._name!r}. {hint}"
