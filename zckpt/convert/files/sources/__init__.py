"""From the name of a source, as a person gives it, to its storage."""

import os

from zckpt.convert.files.sources import hub, links
from zckpt.storage import Path, StorageOptions, locate_readable, locate_readable_run
from zckpt.storage.base import Storage
from zckpt.storage.readonly.storage import ReadOnlyStorage


def locate_source(path: Path, storage_options: StorageOptions = None) -> Storage:
    """The storage of a source in any format. A foreign one on the hub is downloaded now, by one process on a machine.

    The options never go to the hub: those of a conversion may be meant for its target, and hold that one's keys.
    """
    if _is_on_the_hub(path):
        return hub.locate_on_hub(os.fsdecode(path), "weights")
    storage = locate_readable(path, storage_options)
    if isinstance(storage, ReadOnlyStorage):
        return storage
    return links.with_its_neighbours(path, storage)


def locate_checkpoint(path: Path, storage_options: StorageOptions = None) -> Storage:
    """The storage of a zckpt checkpoint that will only be read. No other format is downloaded."""
    if _is_on_the_hub(path):
        return hub.locate_on_hub(os.fsdecode(path), "checkpoint")
    return locate_readable(path, storage_options)


def locate_run(path: Path, storage_options: StorageOptions = None) -> Storage:
    """The directory of a run that will only be read. On a web server and on the hub it lists no steps."""
    if _is_on_the_hub(path):
        return hub.locate_on_hub(os.fsdecode(path), "run")
    return locate_readable_run(path, storage_options)


def locate_companions(path: Path, storage_options: StorageOptions = None) -> Storage:
    """A model's folder, for its configuration and its tokenizer. From the hub, these come without the weights."""
    if _is_on_the_hub(path):
        return hub.locate_on_hub(os.fsdecode(path), "companions")
    return locate_readable(path, storage_options)


def _is_on_the_hub(path: Path) -> bool:
    """What is no path at all is for `locate` to refuse."""
    return isinstance(path, str | os.PathLike) and hub.is_name(os.fsdecode(path))
