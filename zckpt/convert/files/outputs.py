"""Foreign files and folders, which appear durably and whole, or not at all.

They are drafted in the same hidden folders as a save's attempts, so that one sweep removes what either leaves. A draft
takes its place by a rename. So a link that lies there is replaced, and what it leads to is never written to.
"""

import contextlib
import filecmp
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from zckpt.errors import CheckpointExistsError
from zckpt.storage.base import lost_race_error
from zckpt.storage.descriptors import Descriptor
from zckpt.storage.local import attempts, syscalls
from zckpt.storage.local.caches import refresh
from zckpt.storage.local.commit import holds_checkpoint
from zckpt.storage.local.folders import (
    carry_over,
    delete,
    keep_mode,
    make_durable,
    make_folders,
    names_in,
    rename,
    require_renames,
)
from zckpt.storage.local.storage import LocalStorage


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
    syscalls.require_posix(path)
    refresh(path)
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
        require_renames(os.path.dirname(draft), path, of_folders=False)
        with durable_file(draft) as file:
            yield file
        syscalls.flush_drive(draft)
        if check_destination(path, None, overwrite):
            rename(draft, path)
        else:
            _place_new(draft, path)
        make_durable(parent)


@contextlib.contextmanager
def new_folder(path: str, kind: FolderKind, overwrite: bool) -> Iterator[str]:
    """A folder to fill with durable files, which appear at `path` when the block ends without an error."""
    with contextlib.closing(FolderDraft(path, kind, overwrite)) as draft:
        yield draft.path
        draft.commit()


class FolderDraft:
    """A hidden folder to fill with durable files, which `commit` puts at `final`. It must be closed in any case.

    An earlier checkpoint is replaced by swapping the two folders. With `prefers_in_place` the folder stays, and its
    files are replaced, in two cases: if a single rename does it, and if the folder is busy. A mount point cannot be
    swapped, and a process that works in a folder would be left in a deleted one.
    """

    def __init__(self, final: str, kind: FolderKind, overwrite: bool, prefers_in_place: bool = False) -> None:
        self._final, self._kind, self._overwrite = final, kind, overwrite
        parent, name = os.path.split(final)
        is_taken = check_destination(final, kind, overwrite)
        self._prefers_in_place = is_taken and prefers_in_place
        self._is_busy = self._prefers_in_place and _is_busy(final)
        # A folder that has just a configuration, say, is not exchanged: it may be a mount point, or someone's home.
        self._adds_files = os.path.isdir(final) and not is_taken
        if self._is_busy or self._adds_files:
            parent = final
        elif is_taken:
            attempts.sweep(final, only=name)  # or a dead draft in there would be carried over as the user's
        with contextlib.ExitStack() as on_failure:
            #: Where the files go until the commit.
            self.path = on_failure.enter_context(_drafting(parent, name))
            require_renames(os.path.dirname(self.path), final, of_folders=parent != final)
            os.mkdir(self.path)
            self._cleanup = on_failure.pop_all()

    def commit(self) -> None:
        """Make the files appear, durably."""
        if self._is_busy or (self._prefers_in_place and len(_changed(self.path, self._final, self._kind)) == 1):
            _replace_files(self.path, self._final, self._kind)
        elif self._adds_files:
            _move_files_in(self.path, self._final, self._kind)
        elif check_destination(self._final, self._kind, self._overwrite):
            _replace_folder(self.path, self._final, self._kind.own)
        else:
            make_durable(self.path)
            rename(self.path, self._final)
            make_durable(os.path.dirname(self._final))

    def close(self) -> None:
        """Remove what was not committed, and what was replaced."""
        self._cleanup.close()


def wait_for_draft(draft: str) -> None:
    """Return once this machine sees a draft that another has made. Raises FileNotFoundError if it never does."""
    hidden, name = os.path.split(draft)
    # A save's ranks find their attempt in the same way, by its path from the folder that holds it.
    LocalStorage(hidden).join(f"{os.path.basename(hidden)}/{name}").close()


def sync_files(folder: str) -> None:
    """Sync the files that other code has written into a draft."""
    for name in names_in(folder):
        with Descriptor.open(f"{folder}/{name}", os.O_RDONLY) as file:
            syscalls.sync_file(file.fd)


@contextlib.contextmanager
def in_place_of_link(link: str, own: re.Pattern[str]) -> Iterator[str]:
    """A path to commit a zckpt checkpoint at, which then replaces `link`. A commit at the link would follow it.

    `link` may also be a checkpoint of another format, which a commit would refuse to replace.
    """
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
        rename(path, os.path.join(os.path.dirname(draft), "previous"))
        rename(draft, path)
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
        if not os.path.lexists(path):
            rename(draft, path)  # the file system has no links
        elif not os.path.samestat(os.lstat(draft), os.lstat(path)):  # NFS may answer the same request's second copy
            raise lost_race_error(path) from error


def _move_files_in(draft: str, path: str, kind: FolderKind) -> None:
    """One by one, with the entry points last, so that a reader finds all of them or none.

    A file that only accompanies the checkpoint, such as a configuration, replaces one of its name.
    """
    placed = []
    replaced = []
    aside = os.path.dirname(draft)
    try:
        for name in _entry_points_last(draft, kind):
            if name in kind.entry_points:
                make_durable(path)
            if not kind.own.fullmatch(name) and os.path.isfile(f"{path}/{name}"):
                shutil.copy2(f"{path}/{name}", f"{aside}/old-{name}", follow_symlinks=False)
                rename(f"{draft}/{name}", f"{path}/{name}")
                replaced.append(name)
            else:
                _place_new(f"{draft}/{name}", f"{path}/{name}")
                placed.append(name)
    except BaseException:
        for name in reversed(placed):
            os.unlink(f"{path}/{name}")
        for name in replaced:
            rename(f"{aside}/old-{name}", f"{path}/{name}")
        raise
    make_durable(path)


def _entry_points_last(folder: str, kind: FolderKind) -> list[str]:
    return sorted(names_in(folder), key=lambda name: name in kind.entry_points)


def _is_busy(folder: str) -> bool:
    """Whether a folder cannot be swapped for another, or this process works inside it."""
    if os.path.ismount(folder) or not os.access(os.path.dirname(folder), os.W_OK):
        return True
    return f"{os.getcwd()}/".startswith(f"{folder}/")


def _replace_files(draft: str, path: str, kind: FolderKind) -> None:
    """Replace a checkpoint inside its folder. A reader finds the old one, the new one or, for a moment, none.

    If only one file changes, as with new weights of the same model, a single rename does it.
    """
    changed = _changed(draft, path, kind)
    if len(changed) == 1:
        rename(f"{draft}/{changed[0]}", f"{path}/{changed[0]}")
    else:
        _exchange_files(draft, path, kind, changed)
    make_durable(path)
    for name in names_in(path):
        if kind.own.fullmatch(name) and name not in changed:
            os.unlink(f"{path}/{name}")
    make_durable(path)


def _exchange_files(draft: str, path: str, kind: FolderKind, changed: list[str]) -> None:
    """Move the old files beside the draft, and then the new ones in. After an error all go back."""

    def move(source: str, target: str) -> None:
        rename(source, target)
        undo.callback(rename, target, source)

    with contextlib.ExitStack() as undo:
        for name in reversed(_entry_points_last(path, kind)):
            if kind.own.fullmatch(name) or name in changed:
                move(f"{path}/{name}", f"{os.path.dirname(draft)}/old-{name}")
        make_durable(path)
        for name in changed:
            if name in kind.entry_points:
                make_durable(path)
            move(f"{draft}/{name}", f"{path}/{name}")
        undo.pop_all()


def _changed(draft: str, path: str, kind: FolderKind) -> list[str]:
    """The draft's files, but for the small ones that the folder has just so."""
    changed = []
    for name in _entry_points_last(draft, kind):
        old = f"{path}/{name}"
        if (
            kind.own.fullmatch(name)
            or not os.path.isfile(old)
            or not filecmp.cmp(f"{draft}/{name}", old, shallow=False)
        ):
            changed.append(name)
    return changed
