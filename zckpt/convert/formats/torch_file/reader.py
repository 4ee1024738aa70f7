"""Read a file from `torch.save`. Its tensors are mapped, where the file allows that."""

import dataclasses
import io
import re
import shutil
import zipfile
from typing import Any, BinaryIO

import torch

from zckpt.convert.files import archives
from zckpt.convert.files.archives import Archive
from zckpt.convert.files.inputs import InputFile, interpreting
from zckpt.convert.files.spool import Spool
from zckpt.convert.formats.torch_file import deepspeed, pickles, protocols
from zckpt.convert.request import ReadOptions
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, log, some
from zckpt.errors import UsageError

_KIND = "a file from torch.save"
_PICKLE = "data.pkl"
_OWN_RECORDS = re.compile(r"data\.pkl|data/.*|byteorder|version|\..*|zckpt\.json|")
# The old format has these pickles: a magic number, a version, the machine, the state, and the storages' keys.
_OLD_FORMAT_PICKLES = 5


def read(file: InputFile, options: ReadOptions) -> Contents:
    """The state that was saved. A module gives its `state_dict()`, and any other value gets a name."""
    with interpreting(file.path, _KIND):
        if file.head.startswith(archives.MAGIC):
            contents = _read_zip(file, options)
        else:
            contents = _contents_of(_load_old_format(file, options), file.path)
        return dataclasses.replace(contents, state=deepspeed.without_placeholders(contents.state, file.path))


def _contents_of(loaded: Any, path: str) -> Contents:
    if isinstance(loaded, torch.nn.Module):
        log.warning("%s holds a whole module. Its state_dict() is converted.", path)
        loaded = loaded.state_dict()
    if not isinstance(loaded, dict):
        log.warning("%s holds a %s, which gets the name 'value'.", path, type(loaded).__name__)
        loaded = {"value": loaded}
    return pickles.contents_of(loaded)


def _read_zip(file: InputFile, options: ReadOptions) -> Contents:
    archive = Archive(file.whole())
    archive.check_directory()
    records = pickles.checked_records(archive)
    if "constants.pkl" in records:
        raise UsageError(f"{file.path} is a TorchScript program. Load it, and save its state_dict().")
    if others := [name for name in records if not _OWN_RECORDS.fullmatch(name)]:
        log.warning("%s has members that torch.load ignores, which are not converted: %s.", file.path, some(others))

    head = next(pickles.pieces_of(archive, records[_PICKLE]))
    if protocols.must_rewrite(head, trusted=options.trust_pickle):
        loaded = _load_rewritten_zip(file.path, archive, options)
    elif all(map(archives.is_stored, archive.members)) and not file.path.endswith(".safetensors"):
        loaded = pickles.load(file.path, file.path, trusted=options.trust_pickle, mmap=True)
    else:
        # torch would map a compressed member as if it were not, and go by the ending of a path.
        with open(file.path, "rb") as stream:
            loaded = pickles.load(stream, file.path, trusted=options.trust_pickle)

    contents = _contents_of(loaded, file.path)
    if envelope.FILE in records:
        return envelope.apply(archive.read(records[envelope.FILE]), contents, {}, file.path)
    return contents


def _load_rewritten_zip(path: str, archive: Archive, options: ReadOptions) -> Any:
    """From a copy whose pickle has protocol 2. The mapping keeps the copy alive while its tensors are in use."""
    spool = Spool(options.spool_near)
    with spool.writing() as copy, zipfile.ZipFile(copy, "w") as new:
        for member in archive.members:
            pieces = pickles.pieces_of(archive, member)
            if pickles.record_name(member) == _PICKLE:
                pieces = iter([protocols.rewrite(io.BytesIO(b"".join(pieces)))])
            # The version promises offsets that can be computed, which holds only for torch's own zip writer.
            if pickles.record_name(member) != ".format_version":
                archives.add_member(new, copy, member.filename, pieces)
    return pickles.load(spool.path(), path, trusted=options.trust_pickle, mmap=True)


def _load_old_format(file: InputFile, options: ReadOptions) -> Any:
    with open(file.path, "rb") as stream:
        if not protocols.must_rewrite(file.head, trusted=options.trust_pickle):
            return _load_first_state(stream, file.path, options)
        rewritten = [protocols.rewrite(stream) for _ in range(_OLD_FORMAT_PICKLES)]
        spool = Spool(options.spool_near)
        with spool.writing() as copy:
            copy.writelines(rewritten)
            shutil.copyfileobj(stream, copy)
    with open(spool.path(), "rb") as stream:
        return _load_first_state(stream, file.path, options)


def _load_first_state(stream: BinaryIO, path: str, options: ReadOptions) -> Any:
    """The old format let a program save several states into one open file, and load them one by one."""
    loaded = pickles.load(stream, path, trusted=options.trust_pickle)
    if stream.read(1):
        log.warning("%s goes on after its state, as if torch.save was called again. The rest is not converted.", path)
    return loaded
