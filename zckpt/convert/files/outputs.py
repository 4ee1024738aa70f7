"""Foreign files and folders, which appear durably and whole, or not at all.

They are built in the same hidden folders as a save's attempts, so that one sweep removes what either leaves.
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
from zckpt.storage.local import attempts, syscalls
from zckpt.storage.local import commit as local_commit
from zckpt.storage.local.attempts import Claim, attempt_name
from zckpt.storage.local.folders import carry_over, delete, keep_mode, make_folders, settle


@dataclass(frozen=True)
class FolderKind:
    """Which of a folder's files make up a checkpoint. All others are the user's, and stay."""

    own: re.Pattern[str]
    #: The files by which readers find the rest.
    entry_points: tuple[str, ...]


def check_free(path: str, kind: FolderKind | None, overwrite: bool) -> bool:
    """Whether there is something to replace at the place of a file, or of a folder of some kind."""
    if not os.path.lexists(path):
        return False
    if not (os.path.isdir(path) if kind else os.path.isfile(path)) or local_commit.holds_checkpoint(path):
        raise CheckpointExistsError(
            f"{path} exists and is not a {'folder' if kind else 'file'} of the target's format, so it is never "
            "replaced. Choose another path."
        )
    if kind and not any(map(kind.own.fullmatch, os.listdir(path))):
        return False
    if not overwrite:
        raise CheckpointExistsError(
            f"{path} is taken. Choose another path, or pass overwrite=True (--overwrite) to replace it."
        )
    return True


@contextlib.contextmanager
def durable_file(path: str) -> Iterator[BinaryIO]:
    with open(path, "xb") as file:
        yield file
        file.flush()
        syscalls.sync_file(file.fileno())


@contextlib.contextmanager
def new_file(path: str, overwrite: bool) -> Iterator[BinaryIO]:
    parent, name = os.path.split(path)
    with _workshop(parent, name) as workshop:
        with durable_file(draft := f"{workshop}/data") as file:
            yield file
        syscalls.flush_drive(workshop)
        if check_free(path, None, overwrite):
            os.replace(draft, path)
        else:
            _place(draft, path)
        settle(parent)


@contextlib.contextmanager
def new_folder(path: str, kind: FolderKind, overwrite: bool) -> Iterator[str]:
    """Gives a folder to fill with durable files."""
    parent, name = os.path.split(path)
    # A folder that has just a configuration, say, is not exchanged: it may be a mount point, or someone's home.
    joins = os.path.isdir(path) and not check_free(path, kind, overwrite)
    with _workshop(path if joins else parent, name) as workshop:
        os.mkdir(draft := f"{workshop}/data")
        yield draft
        settle(draft)
        if joins:
            _move_in(draft, path, kind)
            return
        if check_free(path, kind, overwrite):
            carry_over(path, draft, kind.own)
            keep_mode(path, draft)
            settle(draft)
            if not syscalls.exchange(draft, path):
                os.rename(path, f"{workshop}/previous")
                os.rename(draft, path)
        else:
            os.rename(draft, path)
        settle(parent)


@contextlib.contextmanager
def _workshop(parent: str, name: str) -> Iterator[str]:
    make_folders(parent)
    label = name if len(os.fsencode(name)) <= attempts.MAX_NAME_BYTES else "convert"
    attempts.sweep(parent, only=label)
    folder, final = (os.path.join(parent, one) for one in (attempt_name(label, secrets.token_hex(16)), name))
    claim = Claim(folder, final)
    try:
        yield folder
    finally:
        claim.release()
        if os.path.isdir(f"{folder}/previous") and not os.path.lexists(final):
            os.rename(f"{folder}/previous", final)
        delete(folder)


def _place(draft: str, path: str) -> None:
    """Give a file its name, unless that is taken."""
    try:
        os.link(draft, path)
    except OSError as error:
        if os.path.lexists(path):
            raise lost_race_error(path) from error
        os.rename(draft, path)  # the file system has no links


def _move_in(draft: str, path: str, kind: FolderKind) -> None:
    placed = []
    try:
        for name in sorted(os.listdir(draft), key=kind.entry_points.__contains__):
            if name in kind.entry_points:
                settle(path)
            _place(f"{draft}/{name}", f"{path}/{name}")
            placed.append(f"{path}/{name}")
    except BaseException:
        for file in reversed(placed):
            os.unlink(file)
        raise
    settle(path)
