"""Find out what lies at a source, and find the reader and the writer of each foreign format."""

import dataclasses
import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from zckpt.convert.files.inputs import Folder, InputFile
from zckpt.convert.files.outputs import FolderKind
from zckpt.convert.files.sources import model_files
from zckpt.convert.formats import hf_folder, signatures
from zckpt.convert.formats.deepspeed_folder.names import is_deepspeed
from zckpt.convert.request import TORCH_ENDINGS, ReadOptions, Request
from zckpt.convert.state.contents import Contents, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, UsageError
from zckpt.format.digests import sha256
from zckpt.storage.base import Storage

_MODULES = {
    "safetensors": "safetensors_file",
    "hf": "hf_folder",
    "dcp": "dcp_folder",
    "torch": "torch_file",
    "npz": "npz",
}
_NEED_TORCH = ("torch", "dcp")
_DCP_METADATA = ".metadata"
_STEP = re.compile(r"step_\d+")


@dataclass(frozen=True)
class Format:
    """What the module of every foreign format has."""

    read: Callable[[InputFile, ReadOptions], Contents]
    write: Callable[[Inventory, Request], None]
    #: None for a format that is a single file.
    folder_kind: FolderKind | None


def format_named(name: str) -> Format:
    """The format that `convert` knows by this name."""
    module = _module_of(name)
    return Format(module.read, module.write, getattr(module, "KIND", None))


def _module_of(name: str) -> ModuleType:
    """A format's module is imported only now, since some of them import torch."""
    if name in _NEED_TORCH:
        signatures.require_torch(name)
    return importlib.import_module(f"zckpt.convert.formats.{_MODULES[name]}")


def read_foreign(source: Storage, options: ReadOptions) -> Contents | None:
    """The contents of a source in a foreign format. None leaves it to zckpt's own reader and its errors."""
    folder = Folder(source)
    contents = _read_folder_or_file(folder, options)
    if contents is None:
        return None
    if any(tag is None for _, tag in folder.versions.values()):
        log.warning(
            "%s comes with neither an ETag nor a Last-Modified, and has no digests. If it is replaced while it is "
            "read, old and new values may be mixed. To be safe, download it first.",
            source.url,
        )
    versions = [version for _, version in sorted(folder.versions.items())]
    return dataclasses.replace(contents, files_version=sha256(repr(versions).encode()))


def _read_folder_or_file(folder: Folder, options: ReadOptions) -> Contents | None:
    source = folder.storage
    if _has_entries(folder):
        return _read_folder(folder, options)
    try:
        file = InputFile(source, folder.versions)
    except CheckpointError as error:
        # Without the right to list a bucket, S3 answers "forbidden" for an object that does not exist.
        is_forbidden = source.remote and isinstance(error.__cause__, PermissionError)
        if is_forbidden or isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
    if source.remote and not file.size and "." not in file.name:  # some tools mark a folder so
        return None
    name = signatures.format_of(file)
    if options.converting:
        hf_folder.warn_of_missing_shards(file.path, {file.name})
    return _labelled(_module_of(name).read(file, options), name)


def _has_entries(folder: Folder) -> bool:
    """False for a file and for nothing. Files can be read by name, zckpt's too, without the right to list them."""
    try:
        return bool(folder.files or folder.folders)
    except CheckpointError as error:
        if folder.remote and isinstance(error.__cause__, PermissionError):
            return False
        raise


def _read_folder(folder: Folder, options: ReadOptions) -> Contents | None:
    if signatures.is_zckpt(folder):
        return None
    if _DCP_METADATA in folder.files:
        return _labelled(_module_of("dcp").read(folder.open(_DCP_METADATA), options), "dcp")
    if not options.converting and _is_a_run(folder):
        return None
    # Trainer puts the weights beside DeepSpeed's folder, which is read only if they are not there.
    file = hf_folder.entry_point(folder, options)
    if file is not None:
        contents = _module_of(signatures.format_of(file)).read(file, options)
        return _labelled(contents, "hf")
    if is_deepspeed(folder):
        return _read_deepspeed(folder, options)
    _explain_folder(folder)
    return None


def _read_deepspeed(folder: Folder, options: ReadOptions) -> Contents:
    signatures.require_torch("deepspeed")
    from zckpt.convert.formats.deepspeed_folder import reader

    return reader.read(folder, options)


def _labelled(contents: Contents, name: str) -> Contents:
    return dataclasses.replace(contents, format=name)


def _is_a_run(folder: Folder) -> bool:
    """A job that means to resume from a run's directory must not get the weights that were exported into it."""
    steps = list(filter(_STEP.fullmatch, folder.folders))
    return any(signatures.is_zckpt(folder.child(name)) for name in steps)


def _explain_folder(folder: Folder) -> None:
    """Raise for a folder that has no entry point, if its files say what it is."""
    names, path = folder.files, folder.path
    if any(name.endswith(".distcp") for name in names):
        raise CorruptCheckpointError(
            f"{path} has DCP's data files, but no .metadata: the save did not finish, it used use_collectives=False, "
            "or a copy left out the hidden file. Copy it again, or use another checkpoint."
        )
    if "latest_checkpointed_iteration.txt" in names:
        raise CheckpointNotFoundError(f"{path} is a run of Megatron's. Name a step in it: {some(folder.folders)}.")
    if "common.pt" in names and "metadata.json" in names:
        raise UsageError(
            f"{path} is in a format of Megatron's that zckpt does not read, such as 'zarr'. "
            "Load it with Megatron, and save it as 'torch_dist'."
        )
    files = [name for name in names if name.endswith((".npz", *TORCH_ENDINGS))]
    if files:
        raise CheckpointNotFoundError(f"The folder {path} is not a checkpoint. Name a file in it: {some(files)}.")
    model_files.explain_lack(names, path)
