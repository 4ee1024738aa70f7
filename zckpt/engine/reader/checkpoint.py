"""An open checkpoint, for reading with numpy alone."""

import functools
import operator
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from zckpt.engine.chunks.source import Source
from zckpt.engine.reader import claims, display, notebook, zarr_tree
from zckpt.engine.reader.lazy import LazyArray
from zckpt.engine.reader.lazy_values import ReadingDecoder, metadata_of
from zckpt.engine.saved.state import SavedState
from zckpt.errors import UsageError
from zckpt.format.dtypes import Array
from zckpt.format.layouts import FlatLayout, Layout
from zckpt.format.rank_copies import choose
from zckpt.format.ranks import RankList
from zckpt.plan.boxes import shape_of, slices, span_boxes
from zckpt.plan.ownership import boxes_of, owned_boxes
from zckpt.plan.resplit import Target, layouts_at

if TYPE_CHECKING:
    import zarr


@dataclass(frozen=True)
class Region:
    """A box of a tensor, and the ranks that own it. `Checkpoint.regions` gives these.

    Attributes:
        offset: The index of the box's first element.
        shape: The box's length along each axis.
        ranks: Its owners. There are several where ranks held replicas.

    Example:
        Region(offset=(4, 0), shape=(4, 6), ranks=(1, 3))  # ranks 1 and 3 each hold tensor[4:8, 0:6]
    """

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]


def regions_of(layout: Layout) -> list[Region]:
    """The boxes of a layout that are not empty, with their owners."""
    regions = []
    for box, ranks in owned_boxes(layout):
        offset = tuple(start for start, _ in box)
        regions.append(Region(offset, shape_of(box), ranks))
    return regions


class Checkpoint(Mapping[str, LazyArray]):
    """A mapping from the names of a checkpoint's tensors to lazy arrays, in saved order. Get one from `zckpt.open`.

    A name is a tensor's keys in the saved state, joined by "/". Where a module's buffer differed between ranks, its
    name gives the lowest rank's value, and `read_rank` gives any rank's.

    A checkpoint holds no file open, so it needs no closing, though `with` is allowed. It can be shared between threads,
    and pickles as its location. It equals only itself; `zckpt diff` compares contents.

    Attributes:
        path: Its folder or URL.
        world_size: The number of ranks that it belongs to.
        step: The step that the save was given, or None.
        format_version: The version of the format that it was written in, such as "1.1". For a source in another
            format, that format's name.

    Raises:
        CorruptCheckpointError: From whatever reads, if a file that it needs is missing or damaged.
        CheckpointNotFoundError: From whatever reads, if the checkpoint was removed or replaced since it was opened.

    Example:
        ckpt = zckpt.open("run/step_00001000")
        for name, array in ckpt.items():
            print(name, array.shape, array.dtype)
    """

    def __init__(self, source: SavedState) -> None:
        self._source = source
        self._manifest = source.manifest
        self._tensors = source.manifest.state_tensors()
        self.path = source.url
        self.world_size = source.manifest.world_size
        self.step = source.manifest.step
        self.format_version = source.manifest.format_version if isinstance(source, Source) else source.format

    @functools.cached_property
    def metadata(self) -> dict[Any, Any]:
        """The dict that the save was given as `metadata`.

        Raises:
            CheckpointError: If the `decode` of a registered type in it fails.
        """
        return metadata_of(self._source)

    @functools.cached_property
    def state(self) -> dict[Any, Any]:
        """The saved tree: plain values as they were, tensors as lazy arrays, per-rank values as sequences.

        An object is an `Opaque` if its type is not registered, or is the user's own and holds tensors.

        Raises:
            CheckpointError: If the `decode` of a registered type in it fails.

        Example:
            learning_rate = ckpt.state["optim"]["param_groups"][0]["lr"]
        """
        state: dict[Any, Any] = ReadingDecoder(self._source).decode(self._manifest.state)
        return state

    def __getitem__(self, name: str) -> LazyArray:
        """The tensor of that name, unread. Raises KeyError, which suggests similar names, if there is none."""
        if name in self._source.unreadable:
            raise KeyError(f"{name!r} in {self.path} cannot be read. {self._source.unreadable[name]}")
        if name not in self._tensors:
            raise KeyError(_NoSuchTensor(name, self))
        return LazyArray(self._source, name)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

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
        """Which ranks own which boxes of a tensor. A flat range appears as the few boxes that it is made of.

        Raises:
            KeyError: If there is no such tensor.
            CorruptCheckpointError: If the manifest claims a huge tensor that the files do not hold.

        Example:
            for region in ckpt.regions("model/wte.weight"):
                print(region.ranks, region.offset, region.shape)
        """
        if name not in self:
            raise KeyError(_NoSuchTensor(name, self))
        claims.check_before_listing_regions(self._source, name)
        return regions_of(self._manifest.layouts[self._tensors[name].layout])

    def read_rank(self, rank: int, *, world_size: int | None = None) -> dict[str, Any]:
        """Read one rank's share of each tensor that it has a share in.

        Args:
            rank: Whose shares to read.
            world_size: Divide the tensors as `zckpt.reshard` would for this many ranks. By default, as they were saved.

        Returns:
            New arrays in C order, by name. A flat range comes as an array with one axis, and several regions of one
            tensor as a list of arrays. Where there are fewer rows than ranks, a share may be empty. Of a buffer that
            differed between ranks, this rank's own value; at another world size the lowest rank's, with a warning.

        Raises:
            ValueError: If the rank or the world size is out of range. It is a CheckpointError too.
            CorruptCheckpointError: If a file that holds some of these shares is missing or damaged.

        Example:
            last_quarter = ckpt.read_rank(3, world_size=4)["model/wte.weight"]
        """
        if world_size is None:
            world_size = self.world_size
        world_size = Target.parse(world_size).world_size
        rank = operator.index(rank)
        if not 0 <= rank < world_size:
            raise UsageError(f"There is no rank {rank} among {world_size}. Pass a rank from 0 to {world_size - 1}.")

        layouts = layouts_at(self._manifest, world_size)
        shares: dict[str, Array | list[Array]] = {}
        substituted = []
        for name in self:
            copies = self._manifest.rank_copies.get(name)
            if copies is not None and copies.world_size == world_size:
                arrays = self._read_own_copy(name, rank, world_size)
            else:
                arrays = self._read_share(name, layouts[name], rank)
                if copies is not None and arrays:
                    substituted.append(name)
            if len(arrays) == 1:
                shares[name] = arrays[0]
            elif arrays:
                shares[name] = arrays
        if substituted:
            warnings.warn(
                f"{len(substituted)} of the tensors in {self.path} differed between the ranks that saved them, such as "
                f"{substituted[:3]}. At a world size of {world_size}, they have the lowest of those ranks' values.",
                RuntimeWarning,
                stacklevel=2,
            )
        return shares

    def _read_own_copy(self, name: str, rank: int, world_size: int) -> list[Array]:
        choice = choose(self._manifest.rank_copies, name, rank, world_size)
        if choice.has_unusable_copies:  # this rank did not hold the name, as in another stage of a pipeline
            return []
        return [LazyArray(self._source, choice.tensor)[...]]

    def _read_share(self, name: str, layout: Layout, rank: int) -> list[Array]:
        claims.check_before_listing_regions(self._source, name)
        tensor = self[name]
        if not isinstance(layout, FlatLayout):
            return [tensor[slices(box)] for box in boxes_of(layout, rank)]
        arrays = []
        for span in layout.regions:
            if span.length and rank in RankList(span.ranks):
                boxes = span_boxes((span.start, span.start + span.length), layout.shape)
                arrays.append(np.concatenate([tensor[slices(box)].reshape(-1) for box in boxes]))
        return arrays

    def zarr(self) -> "zarr.Group":
        """The tensors as a read-only Zarr group, whose store verifies every chunk that it serves.

        Raises:
            CorruptCheckpointError: From a read, if a chunk is missing or damaged. From opening an array, if it is
                large and the files hold next to none of it.

        Example:
            rows = ckpt.zarr()["model/wte.weight"][2:4]
            tree = xarray.open_datatree(ckpt.zarr().store, engine="zarr")
        """
        from zckpt.engine.reader.zarr_store import open_group  # zarr is slow to import

        return open_group(self._as_zarr())

    def references(self) -> dict[str, Any]:
        """Kerchunk references to the chunks, through which stock zarr and fsspec read even a packed checkpoint.

        The result is plain JSON and holds absolute paths or URLs. Nothing that is read through it is verified.

        Raises:
            CorruptCheckpointError: If the index is damaged, or lacks a chunk.

        Example:
            group = zarr.open_group("reference://arrays", mode="r", storage_options={"fo": ckpt.references()})
        """
        return zarr_tree.references(self._as_zarr())

    def _as_zarr(self) -> Source:
        if not isinstance(self._source, Source):
            raise UsageError(f"{self.path} is not a zckpt checkpoint, so it has no Zarr arrays. Convert it first.")
        return self._source

    def _repr_html_(self) -> str:
        facts = [
            f"{len(self):,} tensors",
            display.size(self._manifest.tensor_bytes()),
            f"world_size={self.world_size}",
            f"step={self.step}",
            f"format {self.format_version}",
        ]
        return notebook.tensor_table(f"zckpt.Checkpoint {self.path}", facts, self._tensors)

    def __repr__(self) -> str:
        size = display.size(self._manifest.tensor_bytes())
        return (
            f"<zckpt.Checkpoint {self.path!r}: {len(self)} tensors, {size}, "
            f"world_size={self.world_size}, step={self.step}>"
        )


class _NoSuchTensor:
    """A KeyError's message. It looks for similar names only if someone reads it, which `get` never does."""

    def __init__(self, name: object, checkpoint: Checkpoint) -> None:
        self._name = name
        self._checkpoint = checkpoint

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (repr(self),)

    def __repr__(self) -> str:
        similar = display.similar_names(str(self._name), list(self._checkpoint))
        hint = f"Did you mean one of {similar}?" if similar else "Values that are not tensors are in `.state`."
        return f"{self._checkpoint.path} has no tensor {self._name!r}. {hint}"
