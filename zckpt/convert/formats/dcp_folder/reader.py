"""Read a DCP folder. Plain values are unpickled now; of a tensor's chunks, only the strides of one."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

import torch

from zckpt.convert.files.archives import Archive
from zckpt.convert.files.buffers import Deferred, FileBuffer, Tiled
from zckpt.convert.files.inputs import InputFile, Window, file_inside, interpreting
from zckpt.convert.formats.dcp_folder import metadata, nesting, side_files
from zckpt.convert.formats.dcp_folder.metadata import Listing, Place, TensorItem
from zckpt.convert.formats.torch_file import pickles
from zckpt.convert.request import ReadOptions
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Refused, Stored, warn_of_other_files
from zckpt.convert.state.inventory import take_apart
from zckpt.engine.state.buffers import Buffer, Piece
from zckpt.engine.state.memory_order import order_of
from zckpt.errors import CheckpointError, UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.names import name_of
from zckpt.plan.boxes import Box, Index, cover_fault, intersect, shape_of, whole

_KIND = "part of a DCP checkpoint"


def read(file: InputFile, options: ReadOptions) -> Contents:
    """The contents of the folder that has this `.metadata`, with what its framework saved beside DCP's files."""
    folder = os.path.dirname(file.path)
    with interpreting(file.path, _KIND):
        listing = metadata.decode(file.whole().readall(), file.path, trusted=options.trust_pickle)
        reader = _ItemReader(file.path, options.trust_pickle)
        items = [(listing.keys[name], reader.read(name, item)) for name, item in listing.items.items()]
        unread = _other_files(file.path, listing)
        if listing.envelope is not None:
            contents = _restore_export(listing.envelope, items, file.path)
        else:
            state = nesting.nest(items)
            unread -= side_files.merge_into(state, folder, options)
            contents = pickles.contents_of(state)
    warn_of_other_files(folder, unread, "tensors and values")
    return contents


def _other_files(metadata_path: str, listing: Listing) -> set[str]:
    """A rank that has no items still writes a file, which is empty."""
    folder, own_name = os.path.split(metadata_path)
    names = set(os.listdir(folder)) - listing.files - {own_name}
    return {name for name in names if os.lstat(os.path.join(folder, name)).st_size}


def _restore_export(envelope_text: str, items: list[tuple[nesting.Steps, Any]], path: str) -> Contents:
    """For a folder that zckpt wrote. The envelope has its plain values, so those items need no trust."""
    tensors = {}
    for steps, value in items:
        if isinstance(value, Stored):
            tensors[name_of(steps)] = value
        elif isinstance(value, tuple | list):  # DCP pickles a tuple whole, with any tensors in it
            tensors |= take_apart(pickles.contents_of({name_of(steps): value}), keeps_ranks=False).tensors
    found = pickles.contents_of({})
    contents = envelope.apply(envelope_text, found, tensors, path)
    if contents.state is found.state:  # the envelope does not fit
        return dataclasses.replace(contents, state=nesting.nest(items))
    return contents


class _ItemReader:
    def __init__(self, metadata_path: str, trusted: bool) -> None:
        self._metadata_path = metadata_path
        self._trusted = trusted
        self._files: dict[str, InputFile] = {}

    def read(self, name: str, item: TensorItem | Place) -> object:
        """A value, a tensor that is still on disk, or a refusal."""
        if isinstance(item, Place):
            return self._value(self._find(name, item))
        if item.dtype not in ITEMSIZE:
            remedy = "Choose a subtree without it (--subtree)"
            return Refused(UnsupportedValueError(f"{name!r} has the dtype {item.dtype}, which zckpt lacks. {remedy}."))
        return self._tensor(name, item)

    def _find(self, name: str, place: Place) -> "_Saved":
        if place.file not in self._files:
            folder = os.path.dirname(self._metadata_path)
            self._files[place.file] = file_inside(folder, place.file, self._metadata_path)
        file = self._files[place.file]
        if place.transforms:
            raise UnsupportedValueError(
                f"{name!r} in {file.path} was written through the DCP extensions {list(place.transforms)}, which zckpt "
                "does not read. Load the checkpoint with DCP, and save it without them."
            )
        label = f"{file.path} (at {name!r})"
        with interpreting(label, _KIND):
            return _Saved(label, file.window(place.offset, place.length), self._trusted)

    def _value(self, saved: "_Saved") -> object:
        try:
            with interpreting(saved.label, _KIND):
                pickles.checked_records(Archive(saved.window))
                return saved.load()
        except CheckpointError as error:
            return Refused(error)

    def _tensor(self, name: str, item: TensorItem) -> Stored:
        chunks = {box: self._find(name, place) for box, place in item.chunks.items()}
        pieces = [Piece(box, Deferred(functools.partial(_chunk, one, item.dtype, box))) for box, one in chunks.items()]
        tensor = Stored(item.dtype, item.shape, Tiled(pieces), "torch", _order_of_chunks(chunks))
        lie_inside = all(intersect(box, whole(item.shape)) == box for box in chunks)
        if not lie_inside or cover_fault(list(chunks), item.shape):
            raise ValueError(f"the chunks of {name!r} do not cover its shape {list(item.shape)} exactly")
        return tensor


@dataclasses.dataclass(frozen=True)
class _Saved:
    """The `torch.save` of one item."""

    #: Names the file and the item, for errors.
    label: str
    window: Window
    trusted: bool

    def load(self, device: str = "cpu") -> Any:
        """On the meta device torch reads no elements, and gives just a tensor's dtype, shape and strides."""
        return pickles.load(self.window.rest(), self.label, trusted=self.trusted, device=device)


def _order_of_chunks(chunks: dict[Box, _Saved]) -> Index:
    """`.metadata` calls every tensor contiguous, but the chunks keep their strides."""

    def long_axes(box: Box) -> int:
        return sum(size > 1 for size in shape_of(box))

    box = max(chunks, key=long_axes, default=())
    if long_axes(box) < 2:
        return ()
    # What is wrong with a chunk is raised when it is read, and so only if the tensor is converted.
    with contextlib.suppress(CheckpointError), interpreting(chunks[box].label, _KIND):
        chunk = chunks[box].load("meta")
        if chunk.shape == shape_of(box):
            return order_of(shape_of(box), chunk.stride())
    return ()


def _chunk(saved: _Saved, dtype: str, box: Box) -> Buffer:
    """An ordinary chunk is read from where it lies, whatever its size. Any other is loaded by torch."""
    with interpreting(saved.label, _KIND):
        archive = Archive(saved.window)
        records = pickles.checked_records(archive)
        chunk = saved.load("meta")
        if (chunk.dtype, chunk.shape) != (getattr(torch, dtype), shape_of(box)):
            raise ValueError(f"a chunk is {chunk.dtype}{list(chunk.shape)}, not {dtype}{list(shape_of(box))}")
        storages = [member for name, member in records.items() if name.startswith("data/")]
        is_big_endian = "byteorder" in records and archive.window_of(records["byteorder"]).readall() == b"big"
        if _lies_as_it_reads(chunk) and len(storages) == 1 and not is_big_endian:
            data = archive.window_of(storages[0]).rest(chunk.storage_offset() * ITEMSIZE[dtype])
            return FileBuffer(data, chunk.shape, ITEMSIZE[dtype], chunk.stride())
        described = pickles.contents_of({}).describe(saved.load(), saved.label)
        if described is None:
            raise ValueError("a chunk is not a tensor")
        return described.pieces[0].buffer


def _lies_as_it_reads(chunk: torch.Tensor) -> bool:
    """Whether the bytes of its storage are its elements."""
    is_dense = type(chunk) in (torch.Tensor, torch.nn.Parameter) and chunk.layout == torch.strided
    return is_dense and not chunk.is_conj() and not chunk.is_neg()
