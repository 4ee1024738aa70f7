"""A folder from torch.distributed.checkpoint: `.metadata`, and files that hold a `torch.save` for each item."""

import functools
import io
import os
import pickle
import re
from typing import Any, BinaryIO

import numpy as np
import torch

from zckpt.convert.files import archives
from zckpt.convert.files.inputs import Deferred, FileBuffer, InputFile, Window, file_inside, interpreting
from zckpt.convert.files.outputs import FolderKind, durable_file, new_folder
from zckpt.convert.formats import dcp_metadata, dcp_nesting, pickles
from zckpt.convert.formats.dcp_metadata import Listing, Place, TensorItem
from zckpt.convert.request import Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Refused, Stored
from zckpt.convert.state.inventory import Inventory
from zckpt.engine.state.buffers import Buffer, Piece
from zckpt.errors import CheckpointError, UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE, Array
from zckpt.format.names import name_of
from zckpt.plan.boxes import Box, cover_fault, intersect, shape_of, slices, whole, within

_METADATA = ".metadata"
_DATA = "__0_0.distcp"
_KIND = "part of a DCP checkpoint"

KIND = FolderKind(re.compile(r"(__\d+)?\.metadata(\.tmp)?|.*\.distcp"), (_METADATA,))


def read(file: InputFile, request: Request) -> Contents:
    """From `.metadata`."""
    with interpreting(file.path, _KIND):
        listing = dcp_metadata.decode(file.window(0, file.size).readall(), file.path, trusted=request.trust_pickle)
        reader = _Reader(file.path, request.trust_pickle)
        items = [
            (listing.keys[name], reader.value(name, item) if isinstance(item, Place) else reader.tensor(name, item))
            for name, item in listing.items.items()
        ]
        if listing.note is None:
            return pickles.contents_of(dcp_nesting.nest(items))
        tensors = {name_of(keys): value for keys, value in items if isinstance(value, Stored)}
        contents, fits = envelope.unseal(listing.note, pickles.contents_of({}), tensors)
        if not fits:  # DCP pickles a tuple whole, with any tensors in it
            contents.state.update(dcp_nesting.nest(items))
        return contents


class _Reader:
    def __init__(self, metadata: str, trusted: bool) -> None:
        self._trusted = trusted
        self._file = functools.cache(lambda name: file_inside(os.path.dirname(metadata), name, metadata))

    def _window(self, name: str, place: Place) -> tuple[str, Window]:
        """Also gives the words for it in errors."""
        file = self._file(place.file)
        if place.transforms:
            raise UnsupportedValueError(
                f"{name!r} in {file.path} was written through the DCP extensions {list(place.transforms)}, which zckpt "
                "does not read. Load the checkpoint with DCP, and save it without them."
            )
        with interpreting(label := f"{file.path} (at {name!r})", _KIND):
            return label, file.window(place.offset, place.length)

    def value(self, name: str, place: Place) -> Any:
        label, window = self._window(name, place)
        try:
            with interpreting(label, _KIND):
                pickles.checked_members(window)
                return pickles.load(window.part(0, window.length), label, trusted=self._trusted)
        except CheckpointError as error:
            return Refused(error)

    def tensor(self, name: str, item: TensorItem) -> Stored | Refused:
        if item.dtype not in ITEMSIZE:
            remedy = "Choose a subtree without it (--subtree)"
            return Refused(UnsupportedValueError(f"{name!r} has the dtype {item.dtype}, which zckpt lacks. {remedy}."))
        # A replicated chunk may be listed once for each rank that has it.
        chunks = dict(item.chunks)
        pieces = [
            Piece(box, Deferred(functools.partial(self._chunk, *self._window(name, place), item.dtype, box)))
            for box, place in chunks.items()
        ]
        tensor = Stored(item.dtype, item.shape, _Tiled(pieces), "torch")
        if any(intersect(box, whole(item.shape)) != box for box in chunks) or cover_fault(list(chunks), item.shape):
            raise ValueError(f"the chunks of {name!r} do not cover its shape {list(item.shape)} exactly")
        return tensor

    def _chunk(self, label: str, window: Window, dtype: str, box: Box) -> Buffer:
        with interpreting(label, _KIND):
            members = {one.filename.partition("/")[2]: one for one in pickles.checked_members(window)}
            load = functools.partial(pickles.load, place=label, trusted=self._trusted)
            # On the meta device torch reads no elements, so a chunk of any size can be read from where it lies.
            chunk = load(window.part(0, window.length), device="meta")
            if (chunk.dtype, chunk.shape) != (getattr(torch, dtype), shape_of(box)):
                raise ValueError(f"a chunk is {chunk.dtype}{list(chunk.shape)}, not {dtype}{list(shape_of(box))}")
            storages = [member for name, member in members.items() if name.startswith("data/")]
            order = archives.member_window(window, members["byteorder"]).readall() if "byteorder" in members else None
            is_plain = type(chunk) in (torch.Tensor, torch.nn.Parameter) and chunk.layout == torch.strided
            if is_plain and len(storages) == 1 and order != b"big" and not (chunk.is_conj() or chunk.is_neg()):
                data, start = archives.member_window(window, storages[0]), chunk.storage_offset() * ITEMSIZE[dtype]
                return FileBuffer(data.part(start, data.length - start), chunk.shape, ITEMSIZE[dtype], chunk.stride())
            found = pickles.contents_of({}).describe(load(window.part(0, window.length)), label)
            assert found is not None
            return found.pieces[0].buffer


class _Tiled(Buffer):
    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces

    def read(self, box: Box, out: Array) -> None:
        for place, buffer in self._pieces:
            if (common := intersect(box, place)) is not None:
                buffer.read(within(common, place), out[slices(within(common, box))])


def write(inventory: Inventory, request: Request) -> None:
    keys: dict[str, dcp_nesting.Steps] = {}
    values = {}
    for steps, value in dcp_nesting.flatten(pickles.values_of(inventory, inventory.tensors.__getitem__)):
        if (name := ".".join(map(str, steps))) in keys:
            raise UnsupportedValueError(
                f"DCP would name two entries {name!r}, since it joins keys by dots. Choose a subtree (--subtree), or "
                "another format."
            )
        keys[name], values[name] = steps, value
    with new_folder(request.destination.url, KIND, request.overwrite) as folder:
        with durable_file(f"{folder}/{_DATA}") as file:
            once = functools.cache(functools.partial(_write_tensor, file))
            items = {name: once(one) if isinstance(one, Stored) else _append(file, one) for name, one in values.items()}
        with durable_file(f"{folder}/{_METADATA}") as file:
            file.write(dcp_metadata.encode(Listing(items, keys, envelope.seal(inventory, "torch"))))


def _write_tensor(file: BinaryIO, tensor: Stored) -> TensorItem:
    chunks = [(box, _append(file, _as_torch(values, tensor.dtype))) for box, values in tensor.slabs()]
    if not chunks:
        chunks = [(whole(tensor.shape), _append(file, _in_memory(tensor)))]
    return TensorItem(tensor.dtype, tensor.shape, chunks)


def _as_torch(values: Array, dtype: str) -> torch.Tensor:
    return torch.from_numpy(values.reshape(-1).view(np.uint8)).view(getattr(torch, dtype)).reshape(values.shape)


def _in_memory(tensor: Stored) -> torch.Tensor:
    result = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype))
    for box, values in tensor.slabs():
        result[slices(box)] = _as_torch(values, tensor.dtype)
    return result


class _Pickle:
    """A `pickle_module` that reads in the tensors of an item that DCP stores whole, such as a tuple."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            return _in_memory(value).__reduce_ex__(2) if isinstance(value, Stored) else NotImplemented


def _append(file: BinaryIO, value: Any) -> Place:
    # Through memory, since torch would turn the OSError of a full disk into a RuntimeError.
    torch.save(value, data := io.BytesIO(), pickle_module=_Pickle)
    return Place(_DATA, file.tell(), file.write(data.getbuffer()))
