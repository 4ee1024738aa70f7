"""Find the checkpoint in a zip file that a path names, or leads into."""

import posixpath
import re
from collections.abc import Callable
from urllib.parse import unquote

from zckpt.errors import CheckpointError, CorruptCheckpointError, UsageError
from zckpt.format.names import INDEX, MANIFEST
from zckpt.storage.base import PART_NAME, Storage
from zckpt.storage.readonly.storage import ReadOnlyStorage
from zckpt.storage.readonly.zip_tree import ZipTree

# The checkpoint's folder, in the path of an index part. An object store's may have an attempt's folder in between.
_PART = re.compile(rf"((?P<folder>.*?)/)??(attempt-[0-9a-f]{{32}}/)?{INDEX}/{PART_NAME.pattern}")
_ENDING = ".zip"


def mentions_a_zip(storage: Storage) -> bool:
    """Whether the path, or one that leads to it, ends as a zip file's does."""
    return f"{_ENDING}/" in f"{storage.url.lower()}/"


def unzipped(storage: Storage) -> Storage:
    """The checkpoint in the zip at this path, or the place inside a zip that the path goes on to; or else `storage`.

    Other zips, such as npz and torch.save write, are left to the readers of those formats.
    """
    return _looked_into(storage, _checkpoint_in)


def unzipped_run(storage: Storage) -> Storage:
    """As `unzipped`, for the directory of a run: the folder in the zip that has the steps."""
    return _looked_into(storage, _run_in)


def _looked_into(storage: Storage, find: Callable[[Storage], Storage | None]) -> Storage:
    try:
        return find(storage) or _place_inside(storage) or storage
    except PermissionError:  # S3 answers so for what does not exist; if it does, the next read says so
        return storage
    except OSError as error:
        raise CheckpointError(f"Cannot read {storage.url}: {error}. Check the path and the access to it.") from error


def _checkpoint_in(storage: Storage) -> Storage | None:
    tree = ZipTree(storage)
    if not _is_zip(tree):
        return None
    try:
        tree.paths()
    except (CorruptCheckpointError, UsageError):
        if storage.url.lower().endswith(_ENDING):
            raise
        return None
    folders = _checkpoint_folders(tree)
    if len(folders) > 1:
        raise UsageError(
            f"{storage.url} holds {len(folders)} checkpoints. Name one of them, such as {storage.url}/{folders[-1]}."
        )
    return ReadOnlyStorage(tree, folders[0]) if folders else None


def _run_in(storage: Storage) -> Storage | None:
    tree = ZipTree(storage)
    if not _is_zip(tree):
        return None
    steps = [folder for folder in _checkpoint_folders(tree) if posixpath.basename(folder).startswith("step_")]
    runs = sorted({posixpath.dirname(step) for step in steps})
    if len(runs) > 1:
        raise UsageError(f"{storage.url} holds {len(runs)} runs. Name one of them, such as {storage.url}/{runs[-1]}.")
    return ReadOnlyStorage(tree, runs[0] if runs else "")


def _is_zip(tree: ZipTree) -> bool:
    try:
        return tree.is_zip()
    except PermissionError:
        return False


def _checkpoint_folders(tree: ZipTree) -> list[str]:
    """Index parts count too, so that a lost or damaged manifest is reported as that."""
    visible = [path for path in tree.paths() if not _is_hidden(path)]
    folders = {part["folder"] or "" for part in map(_PART.fullmatch, visible) if part}
    with_manifest = {posixpath.dirname(path) for path in visible if posixpath.basename(path) == MANIFEST}
    folders |= {folder for folder in with_manifest - folders if ReadOnlyStorage(tree, folder).holds_checkpoint()}
    if "" in folders:  # what lies inside a checkpoint's folder is no second one
        return [""]
    return sorted(folders)


def _is_hidden(path: str) -> bool:
    """macOS keeps the files' attributes in a tree of its own, and a run's directory may have unfinished saves."""
    return any(name.startswith((".zckpt", "__MACOSX")) for name in path.split("/"))


def _place_inside(storage: Storage) -> Storage | None:
    """For a path such as `run.zip/step_100`."""
    outer = storage.parent()
    while mentions_a_zip(outer):
        tree = ZipTree(outer)
        if outer.url.lower().endswith(_ENDING) and _is_zip(tree):
            inside = storage.url.removeprefix(f"{outer.url}/")
            if isinstance(storage, ReadOnlyStorage):  # a URL's path is percent-encoded
                inside = unquote(inside)
            return ReadOnlyStorage(tree, inside)
        if outer.parent().url == outer.url:  # the name of a host or of a bucket may end so too
            break
        outer = outer.parent()
    return None
