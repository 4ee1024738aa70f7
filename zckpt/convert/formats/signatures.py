"""Tell a file's format by its first bytes, and a folder of zckpt's by whatever is left of it."""

import importlib
import re

from zckpt.convert.files import archives
from zckpt.convert.files.inputs import Folder, InputFile, interpreting
from zckpt.convert.files.sources import model_files
from zckpt.convert.state import envelope
from zckpt.errors import CorruptCheckpointError, UsageError
from zckpt.format.names import ARRAYS, INDEX, MANIFEST, PACKS, ZARR_JSON
from zckpt.storage.base import PART_NAME, looks_like_a_manifest

# What torch.save began with before it wrote zips: this number, pickled. Protocols 0 and 1 write it as text.
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_BINARY_PICKLE = re.compile(rb"\x80[\x02-\x05]")
# Files that are often taken for checkpoints, by their first bytes.
_OTHER_FILES = {
    rb"\Z": "is empty",
    rb"\0+\Z": "begins with zeros, as a file does that was never written or downloaded to its end",
    rb"GGUF": "is a GGUF file",
    rb"\x89HDF": "is an HDF5 file",
    rb"\x93NUMPY": "is one array from np.save",
    rb"\x1f\x8b": "is compressed with gzip",
    rb"(?i)\s*<(!doctype|html|\?xml)": "is a web page, as a download that failed leaves",
    rb"PK": "is a zip file of something else",
    rb"\x80[\x02-\x05]": "is a pickle that torch.save did not write",
}
_ATTEMPT = re.compile(r"attempt-[0-9a-f]{32}")
#: The folders of a zckpt checkpoint, and the names of the files that only it has in them.
_OWN_FOLDERS = {INDEX: PART_NAME, PACKS: re.compile(r"\d{5,}\.\d+\.bin"), ARRAYS: re.compile(re.escape(ZARR_JSON))}


def format_of(file: InputFile) -> str:
    """The name of the file's format: "hf" for an index of shards, "dcp" for a `.metadata`. Raises if it has none."""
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
        if any(name.rpartition("/")[2] == MANIFEST for name in names) and file.folder.remote:
            raise UsageError(f"{file.path} is a zip file. If it holds a checkpoint, give it a name that ends in .zip.")
        _explain_zip_of_weights(file, names)
    if head.startswith(b"L%d" % _OLD_TORCH_MAGIC):
        return "torch"
    if _BINARY_PICKLE.match(head) and _OLD_TORCH_MAGIC.to_bytes(10, "little") in head:
        return "torch"
    if _BINARY_PICKLE.match(head) and b"torch.distributed.checkpoint" in head:
        return "dcp"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") or (head and model_files.is_index(file.name)):
        return "hf"
    raise _unknown(file)


def _explain_zip_of_weights(file: InputFile, names: list[str]) -> None:
    """Raise for a zip of a model's files, with the path of the one to read."""
    weights = [name for name in names if model_files.is_index(name)]
    weights += [name for name in names if name.endswith(".safetensors")]
    if weights:
        raise UsageError(f"{file.path} is a zip of files. Name the one to read, such as {file.path}/{weights[0]}.")


def _unknown(file: InputFile) -> CorruptCheckpointError:
    formats = "the formats that zckpt reads: safetensors, DCP, torch.save, npz"
    for pattern, what in _OTHER_FILES.items():
        if re.match(pattern, file.head):
            return CorruptCheckpointError(
                f"{file.path} {what}, and so in none of {formats}. Check the path, or get another copy."
            )
    return CorruptCheckpointError(
        f"{file.path} is damaged, or in none of {formats}. It begins with {file.head[:16]!r}. Check the path, or get "
        "another copy."
    )


def require_torch(format_name: str) -> None:
    """Raise UsageError if torch, which this format needs, is not installed."""
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise UsageError(f"The format {format_name} needs torch. Install zckpt with its `torch` extra.") from error


def is_zckpt(folder: Folder) -> bool:
    """Whether a folder is, or was, a zckpt checkpoint. Weights that were put beside its files must not stand in."""
    own_folders = [name for name in _OWN_FOLDERS if name in folder.folders]
    if any(map(_ATTEMPT.fullmatch, folder.folders)):
        return True
    if ZARR_JSON in folder.files and (own_folders or MANIFEST in folder.files):
        return True
    if INDEX in own_folders and len(own_folders) > 1:  # even empty: the purge of a scratch disk leaves the folders
        return True
    if MANIFEST in folder.files and looks_like_a_manifest(folder.open(MANIFEST).head):
        return True
    return any(any(map(_OWN_FOLDERS[name].fullmatch, folder.child(name).files)) for name in own_folders)
