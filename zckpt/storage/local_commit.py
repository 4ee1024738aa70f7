"""The commit on a file system, and the clean-up after attempts that died.

An attempt at `NAME` lives in the sibling folder `.NAME.zckpt-ID`:

    lock        held by the coordinator; names its machine, and is touched as a heartbeat
    data/       the checkpoint; renaming it to NAME is the commit
    previous/   the old checkpoint, for a moment, where two paths cannot be swapped atomically
"""

import contextlib
import errno
import logging
import os
import re
import secrets
import shutil
import socket
import stat
import time
from collections.abc import Callable
from pathlib import Path

from zckpt.errors import CheckpointExistsError, UsageError
from zckpt.format.manifest import SEAL
from zckpt.format.names import ARRAYS, INDEX, MANIFEST, PACKS, ZARR_JSON
from zckpt.storage import base, syscalls
from zckpt.storage.base import Attempt, Heartbeat, exists_error, lost_race_error
from zckpt.storage.local_sink import create, write_fully

log = logging.getLogger("zckpt")

_ATTEMPT = re.compile(r"\.(.+)\.zckpt-[0-9a-f]{32}", re.DOTALL)
_TRASH = re.compile(r"\.zckpt-trash-[0-9a-f]{32}")
_OWN = re.compile(rf"{MANIFEST}|{ZARR_JSON}|{ARRAYS}|{INDEX}|{PACKS}|attempt-[0-9a-f]{{32}}|\.zckpt")
_MAX_NAME_BYTES = 200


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


def displaced(path: str) -> str | None:
    """The old checkpoint, if an overwrite moved it aside and has not put the new one in its place."""
    if os.path.lexists(path):
        return None
    parent, name = os.path.split(path)
    for folder in listing(parent):
        if (match := _ATTEMPT.fullmatch(folder)) and match[1] == name and _is_mid_swap(os.path.join(parent, folder)):
            return os.path.join(parent, folder, "previous")
    return None


def _is_mid_swap(folder: str) -> bool:
    """Once `data` has been committed, `previous` is rubbish, even if the user then deletes its successor."""
    return {"previous", "data"} <= set(listing(folder))


def discard(path: str) -> None:
    """Delete a folder, after a durable rename, so that no half of it is ever seen under its name."""
    # Its successor may come from a process that died between its rename and its fsync.
    syscalls.sync_folder(os.path.dirname(path))
    _empty_trash(_to_trash(path))


def _to_trash(path: str) -> str:
    trash = os.path.join(os.path.dirname(path), f".zckpt-trash-{secrets.token_hex(16)}")
    os.rename(path, trash)
    return trash


def _empty_trash(trash: str) -> None:
    syscalls.sync_folder(os.path.dirname(trash))
    syscalls.flush_drive(os.path.dirname(trash))
    _delete(trash)


def _delete(path: str) -> None:
    if os.path.islink(path):
        os.unlink(path)
        return
    with contextlib.suppress(OSError):  # some errors get past `ignore_errors`
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        log.warning("Could not delete all of %s; a later save will try again.", path)


def sweep(directory: str, *, only: str | None = None, spare: str | None = None) -> None:
    """Remove trash and dead attempts; with `only`, just the attempts at that name."""
    for folder in listing(directory):
        path = os.path.join(directory, folder)
        try:
            if _TRASH.fullmatch(folder):
                _empty_trash(path)
            elif (match := _ATTEMPT.fullmatch(folder)) and only in (None, match[1]) and folder != spare:
                _remove_if_dead(path, os.path.join(directory, match[1]))
        except FileNotFoundError:
            pass  # its owner, or another sweep, was faster
        except OSError as error:
            log.warning("Could not clean up %s: %s", path, error)


def _remove_if_dead(folder: str, final: str) -> None:
    if os.path.islink(folder):
        return
    lock = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        free = syscalls.try_lock(lock)
        # Some network file systems lock within one machine only, so elsewhere the heartbeat decides.
        is_local = free and _machine().startswith(os.pread(lock, 512, 0))
        if is_local or (free is not False and time.time() - os.fstat(lock).st_mtime > base.ABANDONED_SECONDS):
            _retire(folder, final)
    finally:
        os.close(lock)


def _retire(folder: str, final: str) -> None:
    if _is_mid_swap(folder) and not _exists(final):
        os.rename(f"{folder}/previous", final)
    discard(folder)


def _exists(path: str) -> bool:
    """Unlike `os.path.lexists`, does not take a failing disk for an answer."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def listing(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _machine() -> bytes:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname().encode() + b" " + (boot.read_bytes() if boot.exists() else b"")


def _make_folders(path: str) -> None:
    if not os.path.isdir(path):
        _make_folders(parent := os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        syscalls.sync_folder(parent)


class LocalAttempt(Attempt):
    root = ""

    def __init__(self, final: str, attempt_id: str, *, overwrite: bool) -> None:
        self._parent, name = os.path.split(final)
        if os.path.ismount(final) or len(os.fsencode(name)) > _MAX_NAME_BYTES:
            raise UsageError(
                f"{final} is a mount point, or its name is over {_MAX_NAME_BYTES} bytes long. A checkpoint is "
                "committed by renaming it into place: save to a short-named folder inside."
            )
        self._final, self._overwrite = final, overwrite
        own = f".{name}.zckpt-{attempt_id}"
        self.ticket = f"{own}/data"
        self._folder = os.path.join(self._parent, own)
        self._data = f"{self._folder}/data"
        #: Whether the path has changed in a way that may not last.
        self._is_unsettled = False
        _make_folders(self._parent)
        # An attempt that came as far as its commit may hold the old checkpoint, and is not one to resume.
        is_spent = _exists(f"{self._data}/{MANIFEST}") or _exists(f"{self._folder}/previous")
        sweep(self._parent, only=name, spare=None if is_spent else own)
        self._check_destination()
        self._lock: int | None = self._take_lock()
        self._heartbeat = Heartbeat(lambda: os.utime(f"{self._folder}/lock"))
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
        if not _exists(self._final) or (os.path.isdir(self._final) and not os.listdir(self._final)):
            return False
        if not holds_checkpoint(self._final):
            raise CheckpointExistsError(
                f"{self._final} exists and is not a checkpoint, so it is never replaced. Choose a new folder."
            )
        if not self._overwrite:
            raise exists_error(self._final)
        return True

    def _take_lock(self) -> int:
        try:
            return self._wait_for_lock()
        except OSError:
            if not os.path.lexists(self._data):
                _delete(self._folder)
            raise

    def _wait_for_lock(self) -> int:
        # Until the lock is held, another job's sweep may take the folder for dead.
        for _ in range(20):
            with contextlib.ExitStack() as undo, contextlib.suppress(FileNotFoundError):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self._folder)
                lock = os.open(f"{self._folder}/lock", os.O_RDWR | os.O_CREAT, 0o666)
                undo.callback(os.close, lock)
                if syscalls.try_lock(lock) is not False and os.path.samestat(
                    os.fstat(lock), os.stat(f"{self._folder}/lock")
                ):
                    os.ftruncate(lock, 0)
                    write_fully(lock, _machine())
                    undo.pop_all()
                    return lock
            time.sleep(0.05)
        raise CheckpointExistsError(f"Another process is writing this same checkpoint to {self._final}. Wait for it.")

    def commit(self, manifest: bytes) -> None:
        fd = create(f"{self._data}/{MANIFEST}")
        try:
            write_fully(fd, manifest)
            syscalls.sync_file(fd)
        finally:
            os.close(fd)
        replaces = self._overwrite and self._check_destination()
        if replaces:
            self._carry_over()
        with contextlib.suppress(OSError):  # a private folder stays private, where the file system has modes
            os.chmod(self._data, stat.S_IMODE(os.stat(self._final).st_mode) | stat.S_IRWXU)
        syscalls.sync_folder(self._data)
        syscalls.flush_drive(self._data)
        self._is_unsettled = True
        try:
            undo = self._swap() if replaces else self._move_in()
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise lost_race_error(self._final) from error
            raise
        try:
            syscalls.sync_folder(self._parent)
            syscalls.flush_drive(self._parent)
        except OSError:
            with contextlib.suppress(OSError):
                undo()  # nobody must rely on a checkpoint that may not last
            raise
        self._is_unsettled = False
        self.abort()

    def _carry_over(self) -> None:
        """Keep what the user put beside the old checkpoint's own files."""
        for name in os.listdir(self._final):
            if not _OWN.fullmatch(name) and not os.path.lexists(f"{self._data}/{name}"):
                _clone(f"{self._final}/{name}", f"{self._data}/{name}")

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
        if (lock := self._lock) is None:
            return
        self._lock = None
        self._heartbeat.stop()
        # The lock goes first: NFS cannot delete a folder that holds an open file.
        with contextlib.suppress(OSError):
            os.close(lock)
        try:
            if self._is_unsettled:
                _retire(self._folder, self._final)
            elif not keep_files:
                # Nothing here is needed after a crash, so a disk that fails every fsync still gets its space back.
                doomed = self._folder
                with contextlib.suppress(OSError):  # the rename stops late writers, but may need space itself
                    doomed = _to_trash(doomed)
                _delete(doomed)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("Could not remove %s; the next save will: %s", self._folder, error)


def _clone(source: str, target: str) -> None:
    if os.path.isdir(source) and not os.path.islink(source):
        os.mkdir(target)
        for name in os.listdir(source):
            _clone(f"{source}/{name}", f"{target}/{name}")
        syscalls.sync_folder(target)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
        if not os.path.islink(target):
            with open(target, "rb") as file:
                syscalls.sync_file(file.fileno())
