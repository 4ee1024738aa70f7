"""From the name of a source, as a person gives it, to its storage."""

import os

from zckpt.convert.files.sources import hub, links
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.base import Storage


def locate_source(path: Path, storage_options: StorageOptions = None) -> Storage:
    """The storage of a source in any format. An `hf://` name is downloaded now, which several processes may do at once.

    The options never go to the hub: those of a conversion may be meant for its target, and hold that one's keys.
    """
    if _is_on_the_hub(path):
        return hub.download(os.fsdecode(path))
    return links.with_its_neighbours(path, locate(path, storage_options))


def locate_companions(path: Path, storage_options: StorageOptions = None) -> Storage:
    """A model's folder, for its configuration and its tokenizer. From the hub, these come without the weights."""
    if _is_on_the_hub(path):
        return hub.download(os.fsdecode(path), companions=True)
    return locate(path, storage_options)


def _is_on_the_hub(path: Path) -> bool:
    """What is no path at all is for `locate` to refuse."""
    return isinstance(path, str | os.PathLike) and hub.is_name(os.fsdecode(path))
