"""Foreign files and folders, which appear durably and whole, or not at all.

They are drafted in the same hidden folders as a save's attempts, so that one sweep removes what either leaves. A draft
takes its place by a rename. So a link that lies there is replaced, and what it leads to is never written to.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from zckpt.errors import CheckpointExistsError
from zckpt.storage.base import lost_race_error
from zckpt.storage.descriptors import Descriptor
from zckpt.storage.local import attempts, syscalls
from zckpt.storage.local.commit import holds_checkpoint
from zckpt.storage.local.folders import carry_over, delete, keep_mode, make_durable, make_folders


@dataclass(frozen=True)
class FolderKind:
    """Which of a folder's files make up a checkpoint. All others are the user's, and stay."""

    own: re.Pattern[str]
    #: The files by which readers find the rest.
    entry_points: tuple[str, ...]

    def is_in(self, folder: str) -> bool:
        """Whether the folder has any file of such a checkpoint."""
        return any(self.own.fullmatch(name) for name in os.listdir(folder))


def check_destination(path: str, kind: FolderKind | None, overwrite: bool) -> bool:
    """Whether there is something to replace at the place of a file (`kind` is None) or a folder.

    Raises CheckpointExistsError if what is there must stay.
    """
    if not os.path.lexists(path):
        return False
    if os.path.exists(path):  # otherwise it is a link that leads nowhere
        is_same_type = os.path.isdir(path) if kind else os.path.isfile(path)
        if not is_same_type or holds_checkpoint(path):
            raise CheckpointExistsError(
                f"{path} exists and is not a {'folder' if kind else 'file'} of the target's format, so it is never "
                "replaced. Choose another path."
            )
        if kind and not kind.is_in(path):
            return False
    if not overwrite:
        raise CheckpointExistsError(
            f"{path} is taken. Choose another path, or pass overwrite=True (--overwrite) to replace it."
        )
    return True


@contextlib.contextmanager
def durable_file(path: str) -> Iterator[BinaryIO]:
    """A new file inside a draft, which is synced when the block ends. A forked child does not keep it open."""
    with (
        Descriptor.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor,
        open(descriptor.fd, "wb", closefd=False) as file,
    ):
        yield file
        file.flush()
        syscalls.sync_file(descriptor.fd)


@contextlib.contextmanager
def new_file(path: str, overwrite: bool) -> Iterator[BinaryIO]:
    """A file to write, which appears at `path` when the block ends without an error."""
    parent, name = os.path.split(path)
    with _drafting(parent, name) as draft:
        with durable_file(draft) as file:
            yield file
        syscalls.flush_drive(draft)
        if check_destination(path, None, overwrite):
            os.replace(draft, path)
        else:
            _place_new(draft, path)
        make_durable(parent)


@contextlib.contextmanager
def new_folder(path: str, kind: FolderKind, overwrite: bool) -> Iterator[str]:
    """A folder to fill with durable files, which appear at `path` when the block ends without an error."""
    parent, name = os.path.split(path)
    if os.path.isdir(path) and not check_destination(path, kind, overwrite):
        # A folder that has just a configuration, say, is not exchanged: it may be a mount point, or someone's home.
        with _drafting(path, name) as draft:
            os.mkdir(draft)
            yield draft
            _move_files_in(draft, path, kind)
        return
    with _drafting(parent, name) as draft:
        os.mkdir(draft)
        yield draft
        if check_destination(path, kind, overwrite):
            _replace_folder(draft, path, kind.own)
        else:
            make_durable(draft)
            os.rename(draft, path)
            make_durable(parent)


@contextlib.contextmanager
def in_place_of_link(link: str, own: re.Pattern[str]) -> Iterator[str]:
    """A path to commit a zckpt checkpoint at, which then replaces `link`. A commit at the link would follow it."""
    with _drafting(*os.path.split(link)) as draft:
        yield draft
        _replace_folder(draft, link, own)


@contextlib.contextmanager
def _drafting(parent: str, name: str) -> Iterator[str]:
    """The path for a draft of `name`, in a hidden folder that is laid out as `attempts` describes."""
    make_folders(parent)
    label = name if len(os.fsencode(name)) <= attempts.MAX_NAME_BYTES else "convert"
    attempts.sweep(parent, only=label)
    folder = os.path.join(parent, attempts.attempt_name(label, secrets.token_hex(16)))
    final = os.path.join(parent, name)
    claim = attempts.Claim(folder, final)
    try:
        yield f"{folder}/data"
    finally:
        claim.release()
        if os.path.lexists(f"{folder}/previous"):
            attempts.retire(folder, final)
        else:
            delete(folder)  # with no sync, so that a disk that fails every sync still gets its space back


def _replace_folder(draft: str, path: str, own: re.Pattern[str]) -> None:
    """Put the draft in the place of a folder or a link, with the user's files from there."""
    if os.path.isdir(path):
        carry_over(path, draft, own)
        keep_mode(path, draft)
        if os.path.islink(path):
            _make_links_absolute(draft, path)
    make_durable(draft)
    if not syscalls.exchange(draft, path):
        os.rename(path, os.path.join(os.path.dirname(draft), "previous"))
        os.rename(draft, path)
    make_durable(os.path.dirname(path))


def _make_links_absolute(draft: str, origin: str) -> None:
    """Links that were copied from a folder that lies elsewhere must still lead where they did."""
    for folder, subfolders, files in os.walk(draft):
        for name in subfolders + files:
            link = os.path.join(folder, name)
            if os.path.islink(link):
                os.unlink(link)
                os.symlink(os.path.realpath(os.path.join(origin, os.path.relpath(link, draft))), link)
        syscalls.sync_folder(folder)


def _place_new(draft: str, path: str) -> None:
    """Give a file its name, unless that is taken."""
    try:
        os.link(draft, path)
    except OSError as error:
        if os.path.lexists(path):
            raise lost_race_error(path) from error
        os.rename(draft, path)  # the file system has no links


def _move_files_in(draft: str, path: str, kind: FolderKind) -> None:
    """One by one, with the entry points last, so that a reader finds all of them or none."""
    placed = []
    try:
        for name in sorted(os.listdir(draft), key=lambda name: name in kind.entry_points):
            if name in kind.entry_points:
                make_durable(path)
            _place_new(f"{draft}/{name}", f"{path}/{name}")
            placed.append(f"{path}/{name}")
    except BaseException:
        for file in reversed(placed):
            os.unlink(file)
        raise
    make_durable(path)
