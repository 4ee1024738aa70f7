"""Tell a source's format by its content, and find the module that reads or writes a format."""

import importlib
import os
import re
import zipfile
from types import ModuleType

from zckpt.convert.files import archives
from zckpt.convert.files.inputs import InputFile, interpreting
from zckpt.convert.formats import hf_folder
from zckpt.convert.request import TORCH_ENDINGS
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import some
from zckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from zckpt.storage.base import Storage

_MODULES = {
    "safetensors": "safetensors_file",
    "hf": "hf_folder",
    "dcp": "dcp_folder",
    "torch": "torch_file",
    "npz": "npz",
}
# What torch.save began with before it wrote zips: this number, pickled.
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_PICKLE_PROTOCOL = re.compile(rb"\x80[\x02-\x05]")


def module_of(name: str) -> ModuleType:
    """It has `read(file, request)` and `write(inventory, request)`; one for folders also has their `KIND`."""
    if name in ("torch", "dcp"):
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise UsageError(f"The format {name} needs torch. Install zckpt with its `torch` extra.") from error
    return importlib.import_module(f"zckpt.convert.formats.{_MODULES[name]}")


def identify(source: Storage) -> tuple[str, InputFile] | None:
    """A foreign format, and the file to begin with. None leaves the source to zckpt's own reader and its errors."""
    path = source.url
    if source.remote:
        if path.endswith((".safetensors", ".npz", *TORCH_ENDINGS)) and not source.holds_checkpoint():
            raise UsageError(f"{path} is a URL, where only zckpt is read. Download it first.")
        return None
    if not os.path.exists(path) or source.holds_checkpoint():
        return None
    if os.path.isdir(path):
        if os.path.exists(metadata := f"{path}/.metadata"):
            return "dcp", InputFile(metadata)
        if (weights := hf_folder.entry_point(path)) is None:
            _explain_folder(path)
            return None
        path = weights
    file = InputFile(path)
    return _format_of(file), file


def _explain_folder(path: str) -> None:
    names = sorted(os.listdir(path))
    if any(name.endswith(".distcp") for name in names):
        raise CorruptCheckpointError(
            f"{path} has DCP's data files, but no .metadata: the save did not finish, it used use_collectives=False, "
            "or a copy left out the hidden file. Copy it again, or use another checkpoint."
        )
    if files := [name for name in names if name.endswith((".npz", *TORCH_ENDINGS))]:
        raise CheckpointNotFoundError(f"The folder {path} is not a checkpoint. Name a file in it: {some(files)}.")


def _format_of(file: InputFile) -> str:
    head = file.head
    # A header's length may begin with any two bytes, but no other format has zeros and a brace after them.
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return "safetensors"
    if head.startswith(archives.MAGIC):
        with interpreting(file.path, "a whole zip file, as npz and torch.save write"):
            names = zipfile.ZipFile(file.window(0, file.size)).namelist()
        if any(name.partition("/")[2] == "data.pkl" for name in names):
            return "torch"
        if not names or any(name.endswith((".npy", envelope.FILE)) for name in names):
            return "npz"
    elif _PICKLE_PROTOCOL.match(head) and _OLD_TORCH_MAGIC in head:
        return "torch"
    elif _PICKLE_PROTOCOL.match(head) and b"torch.distributed.checkpoint" in head:
        return "dcp"
    elif head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return "hf"
    raise CorruptCheckpointError(
        f"{file.path} is damaged, or in none of the formats that zckpt converts: safetensors, DCP, torch.save, npz. "
        "Check the path, or get another copy."
    )
