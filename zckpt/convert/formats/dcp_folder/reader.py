"""Read a DCP folder. Plain values are unpickled now; a tensor's chunks are read when they are asked for."""

import dataclasses
from typing import Any

from zckpt.convert.files.inputs import Folder, InputFile, interpreting
from zckpt.convert.formats.dcp_folder import megatron, metadata, nesting, side_files
from zckpt.convert.formats.dcp_folder.items import KIND, DataFiles
from zckpt.convert.formats.dcp_folder.metadata import Listing, Place, TensorItem
from zckpt.convert.formats.dcp_folder.tensors import stored_tensor
from zckpt.convert.formats.torch_file import pickles
from zckpt.convert.request import ReadOptions
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Refused, Stored, warn_of_other_files
from zckpt.convert.state.inventory import take_apart
from zckpt.errors import CheckpointError, CorruptCheckpointError, UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.names import name_of
from zckpt.threads import run_all, thread_count


def read(file: InputFile, options: ReadOptions) -> Contents:
    """The contents of the folder that has this `.metadata`, with what its framework saved beside DCP's files."""
    folder = file.folder
    with interpreting(file.path, KIND):
        listing = metadata.decode(file.whole().readall(), file.path, trusted=options.trust_pickle)
        values = _read_items(DataFiles(file, listing, options), listing, remote=folder.remote)
        if not options.converting and not options.trust_pickle:
            _require_intact(values)
        known = {file.name, *listing.files}
        if megatron.has_written(folder):
            known.add(megatron.CONFIG)
            if options.converting:
                values = megatron.without_untrusted_objects(values)
        items = [(listing.keys[name], value) for name, value in values.items()]
        if listing.envelope is not None:
            contents = _restore_export(listing.envelope, items, file.path)
        else:
            state = nesting.nest(items)
            known |= side_files.merge_into(state, folder, options)
            contents = pickles.contents_of(state)
    if options.converting:
        warn_of_other_files(folder.path, _other_files(folder, known), "tensors and values")
    return contents


def _read_items(files: DataFiles, listing: Listing, *, remote: bool) -> dict[str, object]:
    """Each item takes a small read. Threads hide an object store's latency; on a disk they would only slow it."""
    threads = thread_count(remote=True) if remote else 1
    values = run_all(lambda pair: _read_item(files, *pair), list(listing.items.items()), threads)
    return dict(zip(listing.items, values, strict=True))


def _read_item(files: DataFiles, name: str, item: TensorItem | Place) -> object:
    """A value, a tensor that is still on disk, or a refusal."""
    if isinstance(item, Place):
        try:
            return files.load(name, item)
        except CheckpointError as error:
            return Refused(error)
    if item.dtype not in ITEMSIZE:
        remedy = "Choose a subtree without it (--subtree)"
        return Refused(UnsupportedValueError(f"{name!r} has the dtype {item.dtype}, which zckpt lacks. {remedy}."))
    return stored_tensor(files, name, item)


def _require_intact(values: dict[str, object]) -> None:
    """A load would take a damaged value for one that does not fit, which `strict=False` passes over.

    A trusted pickle may fail for reasons of its own, which look the same.
    """
    for value in values.values():
        if isinstance(value, Refused) and isinstance(value.error, CorruptCheckpointError):
            raise value.error


def _other_files(folder: Folder, known: set[str]) -> set[str]:
    """A rank that has no items still writes a file, which is empty."""
    others = {*folder.files, *folder.folders} - known
    data_files = {name for name in others if name.endswith(".distcp") and name in folder.files}
    return others - {name for name in data_files if not folder.open(name).size}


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
