"""The part of a state that a framework saves with `torch.save`, beside DCP's files.

Lightning's `meta.pt` has the loops, the schedulers and the callbacks. Megatron's `common.pt` has all that is not
sharded. Both frameworks merge that file into the top level of the state, and so does zckpt. An entry that cannot be
read is an error only for a load that asks for it. A conversion leaves it out with a warning.
"""

from typing import Any

from zckpt.convert.files.inputs import Folder
from zckpt.convert.formats import torch_file
from zckpt.convert.request import ReadOptions
from zckpt.convert.state.contents import Contents, log
from zckpt.convert.state.inventory import check_convertible
from zckpt.errors import CheckpointError, CorruptCheckpointError

_NAMES = ("meta.pt", "common.pt")


def merge_into(state: dict[Any, Any], folder: Folder, options: ReadOptions) -> set[str]:
    """Add the entries of the folder's side files to the state. Returns the names of the files that it found."""
    found = [name for name in _NAMES if name in folder.files]
    for name in found:
        path = f"{folder.path}/{name}"
        try:
            contents = torch_file.read(folder.open(name), options)
        except CheckpointError as error:
            if isinstance(error, CorruptCheckpointError) and not options.converting:
                raise
            log.warning("%s is not %s. %s", path, _done(options), error)
        else:
            _merge(state, contents, path, options)
    return set(found)


def _done(options: ReadOptions) -> str:
    return "converted" if options.converting else "read"


def _merge(state: dict[Any, Any], contents: Contents, path: str, options: ReadOptions) -> None:
    for key, value in _named_as_in(state, contents.state):
        if key in state:
            log.warning("%r in %s is not %s, since DCP's files have an entry of that name.", key, path, _done(options))
            continue
        try:
            if options.converting:
                check_convertible(Contents({key: value}, describe=contents.describe))
        except CheckpointError as error:
            log.warning("%r in %s is not converted. %s", key, path, error)
        else:
            state[key] = value


def _named_as_in(state: dict[Any, Any], side: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The entries of `side`. Beside Megatron's flat "optimizer.state...", those of its "optimizer" become flat too."""
    prefixes = {str(key).partition(".")[0] for key in state if "." in str(key)}
    entries = []
    for key, value in side.items():
        if key in prefixes and isinstance(value, dict):
            entries += [(f"{key}.{inner}", item) for inner, item in value.items()]
        else:
            entries.append((key, value))
    return entries
