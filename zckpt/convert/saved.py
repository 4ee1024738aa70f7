"""A source in a foreign format as a saved state, so that loads, `zckpt.open` and the commands read it as any other."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from zckpt.convert.formats import detect
from zckpt.convert.request import ReadOptions
from zckpt.convert.state.contents import Contents, Stored
from zckpt.convert.state.inventory import Inventory, take_apart
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.save.commit import draft_manifest
from zckpt.engine.saved.state import Reading, SavedState, Verify, Wanted
from zckpt.engine.saved.table import TensorTable
from zckpt.engine.state.buffers import WINDOW, Buffer, array_in, scratch
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.manifest import Manifest
from zckpt.format.values import Node
from zckpt.plan.boxes import Box, intersect, shape_of, shifted, slabs, volume, whole, within
from zckpt.storage.base import Storage
from zckpt.threads import run_all, thread_count


def open_saved(storage: Storage, *, trust_pickle: bool = False) -> SavedState:
    """A place without a manifest of zckpt's. If it is in no other format either, zckpt's reader raises its error."""
    options = ReadOptions(trust_pickle=trust_pickle, spool_near=None, converting=False)
    try:
        contents = detect.read_foreign(storage, options)
    except OSError as error:
        raise CheckpointError(f"Cannot read {storage.url}: {error}. Check the path and the access to it.") from error
    if contents is None:
        return Source.open(storage)
    return ForeignState(storage, contents, trust_pickle=trust_pickle)


class ForeignState(SavedState):
    """What a format's reader has found. An entry that it could not read is an error only for those who ask for it."""

    has_digests = False

    def __init__(self, storage: Storage, contents: Contents, *, trust_pickle: bool) -> None:
        self._storage, self._trust_pickle = storage, trust_pickle
        self._inventory = take_apart(contents, keeps_ranks=True, defers_errors=True)
        self.url = storage.url
        self.format = contents.format
        self.manifest = _manifest_of(self._inventory)
        self.threads = thread_count(remote=storage.remote)
        self.unreadable = self._inventory.unreadable
        self.has_ranks = contents.world_size > 1
        self.files_version = contents.files_version

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._storage, self._trust_pickle, self.files_version)

    def plan(self, wanted: Wanted) -> Reading:
        parts: dict[Stored, list[_Part]] = {}
        for name, pieces in wanted:
            tensor = self._inventory.tensors[name]
            for box, buffer in pieces:
                inside = intersect(box, whole(tensor.shape))
                if inside is not None:
                    parts.setdefault(tensor, []).append(_Part(tensor, inside, buffer, within(inside, box)))
        return _ForeignReading(parts, self.threads)

    def require_backing(self, name: str, boxes: Iterable[Box], nbytes: int) -> None:
        tensor = self._inventory.tensors[name]
        if tensor.require_backing:
            tensor.require_backing()

    def ranks_with_values(self) -> Collection[int]:
        return self._inventory.per_rank.keys()

    def rank_values(self, rank: int, needed_for: str) -> dict[str, Node]:
        return self._inventory.per_rank.get(rank, {})


def _reopen(storage: Storage, trust_pickle: bool, files_version: str) -> SavedState:
    """Unpickle a source. dask joins what its workers read, so all must have the files that were first opened."""
    saved = open_saved(storage, trust_pickle=trust_pickle)
    if saved.files_version != files_version:
        raise CheckpointError(f"{storage.url} was changed or replaced after it was opened. Open it again.")
    return saved


def _manifest_of(inventory: Inventory) -> Manifest:
    table, ties = TensorTable(inventory.world_size), inventory.ties
    for name, tensor in inventory.tensors.items():
        if name in ties:
            table.tie(name, ties[name])
        else:
            table.add(
                name,
                tensor.dtype,
                tensor.shape,
                tensor.library,
                layout=tensor.layout,
                order=tensor.order,
                placements=tensor.placements,
            )
    return draft_manifest(
        table.tables(),
        Encoding(),
        world_size=inventory.world_size,
        step=inventory.step,
        metadata=inventory.metadata,
        state=inventory.tree,
    )


class _Part(NamedTuple):
    """A box of a stored tensor, and its place in the buffer that it goes to."""

    tensor: Stored
    box: Box
    buffer: Buffer
    place: Box

    def windows(self) -> Iterator["_Part"]:
        """The same elements, in parts that each fit a thread's scratch memory."""
        for slab in slabs(shape_of(self.box), WINDOW // ITEMSIZE[self.tensor.dtype]):
            yield _Part(self.tensor, shifted(slab, self.box), self.buffer, shifted(slab, self.place))

    def copy(self) -> None:
        """Straight into the buffer, if that lies in host memory."""
        view = self.buffer.view(self.place)
        if view is not None:
            self.tensor.buffer.read(self.box, view)
            return
        with scratch() as memory:
            values = array_in(memory, self.box, self.tensor.dtype)
            self.tensor.buffer.read(self.box, values)
            self.buffer.write(self.place, values)


class _ForeignReading(Reading):
    def __init__(self, parts: dict[Stored, list[_Part]], threads: int) -> None:
        self._parts, self._threads = parts, threads
        self.nbytes = sum(volume(part.box) * ITEMSIZE[tensor.dtype] for tensor, own in parts.items() for part in own)

    def check(self, verify: Verify) -> None:
        """All that the format allows, whatever `verify` says: there is no second, cheaper digest to fall back on."""

        def check_one(tensor: Stored) -> None:
            if tensor.require_backing:
                tensor.require_backing()
            if tensor.check:
                tensor.check([part.box for part in self._parts[tensor]])

        run_all(check_one, [tensor for tensor in self._parts if tensor.require_backing or tensor.check], self._threads)

    def copy(self) -> None:
        windows = [window for own in self._parts.values() for part in own for window in part.windows()]
        run_all(_Part.copy, windows, self._threads)
