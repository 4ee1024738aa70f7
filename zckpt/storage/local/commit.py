"""The commit on a file system: a rename, or a swap. `attempts` describes the folder that it happens from."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Callable

from zckpt.errors import CheckpointExistsError, UsageError
from zckpt.format.manifest import SEAL
from zckpt.format.names import ARRAYS, INDEX, MANIFEST, PACKS, ZARR_JSON
from zckpt.storage.base import Attempt, exists_error, lost_race_error
from zckpt.storage.local import syscalls
from zckpt.storage.local.attempts import MAX_NAME_BYTES, Claim, attempt_name, displaced, retire, sweep, to_trash
from zckpt.storage.local.folders import carry_over, delete, exists, keep_mode, listing, make_folders, settle
from zckpt.storage.local.sink import create, write_fully

log = logging.getLogger("zckpt")

_OWN = re.compile(rf"{MANIFEST}|{ZARR_JSON}|{ARRAYS}|{INDEX}|{PACKS}|attempt-[0-9a-f]{{32}}|\.zckpt")


def holds_checkpoint(path: str) -> bool:
    names = listing(path)
    if INDEX in names:
        parts = listing(f"{path}/{INDEX}")
        if any(re.fullmatch(r"\d{5,}\.json", name) for name in parts):
            return True
        # The purge of a scratch file system takes the files, and leaves the folders.
        if not parts and {ARRAYS, PACKS} & set(names) and all(map(_OWN.fullmatch, names)):
            return True
    if MANIFEST in names and os.path.isfile(f"{path}/{MANIFEST}"):
        with contextlib.suppress(FileNotFoundError), open(f"{path}/{MANIFEST}", "rb") as file:
            return ZARR_JSON in names or SEAL[1:-2] in file.read(128)
    return False


class LocalAttempt(Attempt):
    root = ""

    def __init__(self, final: str, attempt_id: str, *, overwrite: bool) -> None:
        self._parent, name = os.path.split(final)
        if os.path.ismount(final) or len(os.fsencode(name)) > MAX_NAME_BYTES:
            raise UsageError(
                f"{final} is a mount point, or its name is over {MAX_NAME_BYTES} bytes long. A checkpoint is "
                "committed by renaming it into place: save to a short-named folder inside."
            )
        self._final, self._overwrite = final, overwrite
        own = attempt_name(name, attempt_id)
        self.ticket = f"{own}/data"
        self._folder = os.path.join(self._parent, own)
        self._data = f"{self._folder}/data"
        #: Whether the path has changed in a way that may not last.
        self._is_unsettled = False
        make_folders(self._parent)
        # An attempt that came as far as its commit may hold the old checkpoint, and is not one to resume.
        is_spent = exists(f"{self._data}/{MANIFEST}") or exists(f"{self._folder}/previous")
        sweep(self._parent, only=name, spare=None if is_spent else own)
        self._check_destination()
        self._claim: Claim | None = Claim(self._folder, final)
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._data)
        except BaseException:
            self.abort()
            raise

    def _check_destination(self) -> bool:
        """Whether there is a checkpoint to replace. Raises if whatever is there must stay."""
        if previous := displaced(self._final):  # by a job on another machine, which cannot be called dead yet
            if not self._overwrite:
                raise exists_error(self._final)
            os.rename(previous, self._final)
        if not exists(self._final) or (os.path.isdir(self._final) and not os.listdir(self._final)):
            return False
        if not holds_checkpoint(self._final):
            raise CheckpointExistsError(
                f"{self._final} exists and is not a checkpoint, so it is never replaced. Choose a new folder."
            )
        if not self._overwrite:
            raise exists_error(self._final)
        return True

    def commit(self, manifest: bytes) -> None:
        fd = create(f"{self._data}/{MANIFEST}")
        try:
            write_fully(fd, manifest)
            syscalls.sync_file(fd)
        finally:
            os.close(fd)
        replaces = self._overwrite and self._check_destination()
        if replaces:
            carry_over(self._final, self._data, _OWN)
        keep_mode(self._final, self._data)
        settle(self._data)
        self._is_unsettled = True
        try:
            undo = self._swap() if replaces else self._move_in()
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise lost_race_error(self._final) from error
            raise
        try:
            settle(self._parent)
        except OSError:
            with contextlib.suppress(OSError):
                undo()  # nobody must rely on a checkpoint that may not last
            raise
        self._is_unsettled = False
        self.abort()

    def _move_in(self) -> Callable[[], object]:
        """Like `_swap`, returns the way back."""
        os.rename(self._data, self._final)
        return lambda: os.rename(self._final, self._data)

    def _swap(self) -> Callable[[], object]:
        if syscalls.exchange(self._data, self._final):
            return lambda: syscalls.exchange(self._data, self._final)
        # Readers find the old checkpoint through the attempt's folder, which therefore must last.
        syscalls.sync_folder(self._parent)
        syscalls.sync_folder(self._folder)
        os.rename(self._final, f"{self._folder}/previous")
        syscalls.sync_folder(self._folder)
        return self._move_in()

    def abort(self, *, keep_files: bool = False) -> None:
        claim, self._claim = self._claim, None
        if claim is None:
            return
        claim.release()
        try:
            if self._is_unsettled:
                retire(self._folder, self._final)
            elif not keep_files:
                # Nothing here is needed after a crash, so a disk that fails every fsync still gets its space back.
                doomed = self._folder
                with contextlib.suppress(OSError):  # the rename stops late writers, but may need space itself
                    doomed = to_trash(doomed)
                delete(doomed)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("Could not remove %s; the next save will: %s", self._folder, error)
