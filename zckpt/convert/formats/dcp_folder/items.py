"""The data files of a DCP folder, and the items in them. A file is opened, and an item parsed, only when needed."""

import threading
from typing import Any

import torch

from zckpt.convert.files.inputs import InputFile, interpreting
from zckpt.convert.formats import torch_file
from zckpt.convert.formats.dcp_folder.metadata import Listing, Place, TensorItem
from zckpt.convert.formats.torch_file import pickles
from zckpt.convert.request import ReadOptions
from zckpt.convert.state.contents import Stored
from zckpt.convert.state.inventory import take_apart
from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.plan.boxes import Index, volume

KIND = "part of a DCP checkpoint"
_RESAVE = "which zckpt does not read. Load the checkpoint with DCP, and save it with the default writer."


class DataFiles:
    """The files that a `.metadata` lists. Threads may share this."""

    def __init__(self, metadata_file: InputFile, listing: Listing, options: ReadOptions) -> None:
        """Raises for a file that is missing, and for a way of writing them that is not read."""
        self.metadata_path = metadata_file.path
        self._folder = metadata_file.folder
        self._options = options
        self._opened: dict[str, InputFile] = {}
        for name, item in listing.items.items():
            self._require_readable(name, item)
        for name in sorted(listing.files - {*self._folder.files, *self._folder.folders}):
            self._open(name)

    def _require_readable(self, name: str, item: TensorItem | Place) -> None:
        """All chunks of a tensor were written alike, so one tells."""
        if isinstance(item, Place):
            place, bare_length = item, None
        elif item.chunks and item.dtype in ITEMSIZE:
            box, place = next(iter(item.chunks.items()))
            bare_length = volume(box) * ITEMSIZE[item.dtype]
        else:
            return
        subject = f"{name!r} in {self._folder.path} was written"
        if place.transforms:
            raise UnsupportedValueError(f"{subject} through the DCP extensions {list(place.transforms)}, {_RESAVE}")
        if place.length == bare_length:  # a `torch.save` is longer than its elements
            raise UnsupportedValueError(f"{subject} with SerializationFormat.SAFETENSORS, {_RESAVE}")

    def _open(self, name: str) -> InputFile:
        if name not in self._opened:  # two threads may both open it, which does no harm
            self._opened[name] = self._folder.open_listed(name, self.metadata_path)
        return self._opened[name]

    def label(self, name: str, place: Place) -> str:
        """Names the file and the item, for errors."""
        return f"{self._folder.path}/{place.file} (at {name!r})"

    def load(self, name: str, place: Place) -> Any:
        """The value that lies at a place, with its tensors still in the file."""
        file, label = self._open(place.file), self.label(name, place)
        with interpreting(label, KIND):
            window = file.window(place.offset, place.length)
        return torch_file.load(window, label, self._options)


class Chunk:
    """One chunk of a tensor, with the dtype and shape that `.metadata` gives it. Threads may share it."""

    def __init__(self, files: DataFiles, name: str, place: Place, dtype: str, shape: Index) -> None:
        self._files = files
        self._name = name
        self._place = place
        self._expected = (dtype, shape)
        self._stored: Stored | None = None
        self._lock = threading.Lock()

    def stored(self) -> Stored:
        """The chunk as a tensor of its own. The first call reads its header."""
        with self._lock:
            if self._stored is None:
                self._stored = self._parse()
            return self._stored

    def _parse(self) -> Stored:
        chunk = self._files.load(self._name, self._place)
        with interpreting(self._files.label(self._name, self._place), KIND):
            if isinstance(chunk, torch.Tensor):  # its bytes are not its values, as after `conj`, so torch has read it
                (chunk,) = take_apart(pickles.contents_of({self._name: chunk}), keeps_ranks=False).tensors.values()
            if not isinstance(chunk, Stored):
                raise ValueError("a chunk is not a tensor")
            dtype, shape = self._expected
            if (chunk.dtype, chunk.shape) != self._expected:
                raise ValueError(f"a chunk is torch.{chunk.dtype}{list(chunk.shape)}, not {dtype}{list(shape)}")
        return chunk
