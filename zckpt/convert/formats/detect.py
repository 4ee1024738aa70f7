"""Tell a source's format by its content, and find the reader and the writer of each foreign format."""

import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from zckpt.convert.files import archives
from zckpt.convert.files.inputs import InputFile, interpreting
from zckpt.convert.files.outputs import FolderKind
from zckpt.convert.formats import hf_folder
from zckpt.convert.request import TORCH_ENDINGS, ReadOptions, Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, some
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from zckpt.storage.base import Storage

_MODULES = {
    "safetensors": "safetensors_file",
    "hf": "hf_folder",
    "dcp": "dcp_folder",
    "torch": "torch_file",
    "npz": "npz",
}
# What torch.save began with before it wrote zips: this number, pickled. Protocols 0 and 1 write it as text.
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_BINARY_PICKLE = re.compile(rb"\x80[\x02-\x05]")


@dataclass(frozen=True)
class Format:
    """What the module of every foreign format has."""

    read: Callable[[InputFile, ReadOptions], Contents]
    write: Callable[[Inventory, Request], None]
    #: None for a format that is a single file.
    folder_kind: FolderKind | None


def format_named(name: str) -> Format:
    """Imports the format's module only now, since two of them import torch."""
    if name in ("torch", "dcp"):
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise UsageError(f"The format {name} needs torch. Install zckpt with its `torch` extra.") from error
    module = importlib.import_module(f"zckpt.convert.formats.{_MODULES[name]}")
    return Format(module.read, module.write, getattr(module, "KIND", None))


def read_foreign(source: Storage, options: ReadOptions) -> Contents | None:
    """The contents of a source in a foreign format. None leaves it to zckpt's own reader and its errors."""
    path = source.url
    if source.remote:
        if path.endswith((".safetensors", ".npz", *TORCH_ENDINGS)) and not source.holds_checkpoint():
            raise UsageError(f"{path} is a URL, where only zckpt is read. Download it first.")
        return None
    if not os.path.exists(path) or source.holds_checkpoint():
        return None
    if os.path.exists(f"{path}/.metadata"):
        return format_named("dcp").read(InputFile(f"{path}/.metadata"), options)
    file = hf_folder.entry_point(path) if os.path.isdir(path) else InputFile(path)
    if file is None:
        _explain_folder(path)
        return None
    hf_folder.warn_of_missing_shards(file.path, {os.path.basename(file.path)})
    return format_named(_format_of(file)).read(file, options)


def _explain_folder(path: str) -> None:
    """Raise for a folder that has no entry point, if its files say what it is."""
    names = sorted(os.listdir(path))
    if any(name.endswith(".distcp") for name in names):
        raise CorruptCheckpointError(
            f"{path} has DCP's data files, but no .metadata: the save did not finish, it used use_collectives=False, "
            "or a copy left out the hidden file. Copy it again, or use another checkpoint."
        )
    if "zero_to_fp32.py" in names or any(name.endswith("_optim_states.pt") for name in names):
        raise CheckpointNotFoundError(
            f"{path} is a DeepSpeed ZeRO checkpoint, which zckpt does not read. Run the zero_to_fp32.py that DeepSpeed "
            "wrote with it, and convert the result."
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
            names = [member.filename for member in archives.Archive(file.whole()).members]
        if any(name.partition("/")[2] == "data.pkl" for name in names):
            return "torch"
        if not names or any(name.endswith((".npy", envelope.FILE)) for name in names):
            return "npz"
    if head.startswith(b"L%d" % _OLD_TORCH_MAGIC):
        return "torch"
    if _BINARY_PICKLE.match(head) and _OLD_TORCH_MAGIC.to_bytes(10, "little") in head:
        return "torch"
    if _BINARY_PICKLE.match(head) and b"torch.distributed.checkpoint" in head:
        return "dcp"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return "hf"
    raise CorruptCheckpointError(
        f"{file.path} is damaged, or in none of the formats that zckpt converts: safetensors, DCP, torch.save, npz. "
        "Check the path, or get another copy."
    )
