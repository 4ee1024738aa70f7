"""The commit on a file system: a rename, or a swap. `attempts` describes the folder that it happens from."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Callable

from zckpt.errors import CheckpointExistsError, UsageError
from zckpt.format.names import ARRAYS, INDEX, MANIFEST, PACKS, ZARR_JSON
from zckpt.storage.base import PART_NAME, Attempt, exists_error, looks_like_a_manifest, lost_race_error
from zckpt.storage.descriptors import no_fork
from zckpt.storage.local import syscalls
from zckpt.storage.local.attempts import MAX_NAME_BYTES, Claim, attempt_name, displaced, retire, sweep, to_trash
from zckpt.storage.local.caches import is_gone, refresh
from zckpt.storage.local.folders import (
    carry_over,
    delete,
    exists,
    keep_mode,
    listing,
    make_durable,
    make_folders,
    names_in,
    rename,
    require_renames,
)
from zckpt.storage.local.sink import create, write_fully

log = logging.getLogger("zckpt")

#: The names in a checkpoint's folder that are zckpt's. All others are the user's, and outlast an overwrite.
OWN_FILES = re.compile(rf"{MANIFEST}|{ZARR_JSON}|{ARRAYS}|{INDEX}|{PACKS}|attempt-[0-9a-f]{{32}}|\.zckpt")


def holds_checkpoint(path: str) -> bool:
    """Whether a folder has an index or a manifest of zckpt's. Either will do, since the other may have been lost."""
    names = listing(path)
    return _has_index(path, names) or _has_manifest(path, names)


def _has_index(path: str, names: list[str]) -> bool:
    if INDEX not in names:
        return False
    parts = listing(f"{path}/{INDEX}")
    if parts:
        return any(map(PART_NAME.fullmatch, parts))
    # The purge of a scratch file system takes the files, and leaves the folders.
    return (ARRAYS in names or PACKS in names) and all(map(OWN_FILES.fullmatch, names))


def _has_manifest(path: str, names: list[str]) -> bool:
    if MANIFEST not in names or not os.path.isfile(f"{path}/{MANIFEST}"):
        return False
    try:
        with no_fork(), open(f"{path}/{MANIFEST}", "rb") as file:
            return ZARR_JSON in names or looks_like_a_manifest(file.read(128))
    except OSError as error:
        if is_gone(error):
            return False
        raise


class LocalAttempt(Attempt):
    """An attempt in a hidden folder beside its destination."""

    root = ""

    def __init__(self, final: str, attempt_id: str, *, overwrite: bool) -> None:
        self._parent, name = os.path.split(final)
        if os.path.ismount(final) or len(os.fsencode(name)) > MAX_NAME_BYTES:
            raise UsageError(
                f"{final} is a mount point, or its name is over {MAX_NAME_BYTES} bytes long. A checkpoint is "
                "committed by renaming it into place: save to a short-named folder inside."
            )
        self._final = final
        self._overwrite = overwrite
        own = attempt_name(name, attempt_id)
        self.ticket = f"{own}/data"
        self._folder = os.path.join(self._parent, own)
        self._data = f"{self._folder}/data"
        #: Whether the commit has begun to rename, and is not yet sure to survive a loss of power.
        self._is_half_committed = False
        make_folders(self._parent)
        # An attempt that came as far as its commit may hold the old checkpoint, and is not one to resume.
        is_spent = exists(f"{self._data}/{MANIFEST}") or exists(f"{self._folder}/previous")
        sweep(self._parent, only=name, spare=None if is_spent else own)
        self._check_destination()
        self._claim = Claim(self._folder, final)
        try:
            require_renames(self._folder, final)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._data)
        except BaseException:
            self.abort()
            raise

    def _check_destination(self) -> bool:
        """Whether there is a checkpoint to replace. Raises if whatever is there must stay."""
        refresh(self._final)
        previous = displaced(self._final)
        if previous:  # moved aside by a job on another machine, which cannot be called dead yet
            if not self._overwrite:
                raise exists_error(self._final)
            rename(previous, self._final)
        if not exists(self._final) or (os.path.isdir(self._final) and not names_in(self._final)):
            return False
        if not holds_checkpoint(self._final):
            raise CheckpointExistsError(
                f"{self._final} exists and is not a checkpoint, so it is never replaced. Choose a new folder."
            )
        if not self._overwrite:
            raise exists_error(self._final)
        return True

    def commit(self, manifest: bytes) -> None:
        with create(f"{self._data}/{MANIFEST}") as file:
            write_fully(file.fd, manifest)
            syscalls.sync_file(file.fd)
        replaces = self._overwrite and self._check_destination()
        if replaces:
            carry_over(self._final, self._data, OWN_FILES)
        keep_mode(self._final, self._data)
        make_durable(self._data)
        self._is_half_committed = True
        try:
            undo = self._swap() if replaces else self._move_in()
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise lost_race_error(self._final) from error
            raise
        try:
            make_durable(self._parent)
        except OSError:
            with contextlib.suppress(OSError):
                undo()  # nobody must rely on a checkpoint that may not last
            raise
        self._is_half_committed = False
        self.abort()

    def _move_in(self) -> Callable[[], object]:
        """Put the new checkpoint in its empty place. Returns a function that undoes that."""
        rename(self._data, self._final)
        return lambda: rename(self._final, self._data)

    def _swap(self) -> Callable[[], object]:
        """Put the new checkpoint in the place of the old one. Returns a function that undoes that."""
        if syscalls.exchange(self._data, self._final):
            return lambda: syscalls.exchange(self._data, self._final)
        # Readers find the old checkpoint through the attempt's folder, which therefore must last.
        syscalls.sync_folder(self._parent)
        syscalls.sync_folder(self._folder)
        rename(self._final, f"{self._folder}/previous")
        syscalls.sync_folder(self._folder)
        return self._move_in()

    def abort(self, *, keep_files: bool = False) -> None:
        if not self._claim.is_held:
            return
        self._claim.release()
        try:
            if self._is_half_committed:
                retire(self._folder, self._final)
            elif not keep_files:
                # Nothing here is needed after a crash, so a disk that fails every fsync still gets its space back.
                folder = self._folder
                with contextlib.suppress(OSError):  # the rename stops late writers, but may need space itself
                    folder = to_trash(folder)
                delete(folder)
        except OSError as error:
            if not is_gone(error):
                log.warning("Could not remove %s; the next save will: %s", self._folder, error)
