"""The symbolic links that must not be followed to their end.

In Hugging Face's cache every file of a model is a link into a folder `blobs`, where its name is a hash. The other files
of the model lie beside the link, and not beside its target.
"""

import os
from urllib.parse import unquote

from zckpt.storage import Path, locate
from zckpt.storage.base import Storage


def with_its_neighbours(path: Path, located: Storage) -> Storage:
    """For a source: `located`, or the link to it that has the file's name, and its shards and config beside it."""
    place = keep_last_link(path, located)
    if place is located or os.path.isdir(place.url):
        return located
    if place.url.endswith(".safetensors.index.json"):
        return place
    while os.path.islink(place.url) and os.path.exists(place.url):
        folder, name = os.path.split(os.path.join(os.path.dirname(place.url), os.readlink(place.url)))
        if os.path.basename(folder) == "blobs":
            return place
        place = locate(folder).child(name)
    return located


def keep_last_link(path: Path, located: Storage) -> Storage:
    """`locate` follows every link. If the path itself names a symbolic link, this is the link and not its target."""
    if located.remote:
        return located
    text = os.fsdecode(path).rstrip("/")
    name = os.path.basename(text)
    folder = locate(text.removesuffix(name) or ".")
    link = folder.child(unquote(name) if text.startswith("file://") else name)
    if os.path.islink(link.url) and os.path.realpath(link.url) == located.url:
        return link
    return located
