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
import time
from pathlib import Path

from zckpt.errors import CheckpointExistsError, UsageError
from zckpt.format.manifest import SEAL
from zckpt.format.names import ARRAYS, INDEX, MANIFEST, PACKS, ZARR_JSON
from zckpt.storage import base, syscalls
from zckpt.storage.base import Attempt, Heartbeat, exists_error, lost_race_error
from zckpt.storage.local_sink import write_fully

log = logging.getLogger("zckpt")

_ATTEMPT = re.compile(r"\.(.+)\.zckpt-[0-9a-f]{32}", re.DOTALL)
_TRASH = re.compile(r"\.zckpt-trash-[0-9a-f]{32}")
_OWN = re.compile(rf"{MANIFEST}|{ZARR_JSON}|{ARRAYS}|{INDEX}|{PACKS}|attempt-[0-9a-f]{{32}}|\.zckpt")
_MAX_NAME_BYTES = 200


def holds_checkpoint(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = os.listdir(path)
        if INDEX in names and any(re.fullmatch(r"\d{5,}\.json", name) for name in os.listdir(f"{path}/{INDEX}")):
            return True
        if MANIFEST in names and os.path.isfile(f"{path}/{MANIFEST}"):
            with open(f"{path}/{MANIFEST}", "rb") as file:
                return SEAL[1:-2] in file.read(128) or ZARR_JSON in names
    return False


def displaced(path: str) -> str | None:
    """The old checkpoint, if an overwrite moved it aside and has not put the new one in its place."""
    if os.path.lexists(path):
        return None
    parent, name = os.path.split(path)
    for folder in _listing(parent):
        if (match := _ATTEMPT.fullmatch(folder)) and match[1] == name:
            previous = os.path.join(parent, folder, "previous")
            if os.path.isdir(previous):
                return previous
    return None


def discard(path: str) -> None:
    """Delete a folder, after a durable rename, so that no half of it is ever seen under its name."""
    trash = os.path.join(os.path.dirname(path), f".zckpt-trash-{secrets.token_hex(16)}")
    os.rename(path, trash)
    _empty_trash(trash)


def _empty_trash(trash: str) -> None:
    syscalls.sync_folder(os.path.dirname(trash))
    if os.path.islink(trash):
        os.unlink(trash)
    else:
        shutil.rmtree(trash, ignore_errors=True)  # what stays is met again by the next sweep


def sweep(directory: str, *, only: str | None = None, spare: str | None = None) -> None:
    """Remove trash and dead attempts; with `only`, just the attempts at that name."""
    for folder in _listing(directory):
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
        is_local = free and os.pread(lock, 512, 0) in (b"", _machine())
        if is_local or (free is not False and time.time() - os.fstat(lock).st_mtime > base.ABANDONED_SECONDS):
            _retire(folder, final)
    finally:
        os.close(lock)


def _retire(folder: str, final: str) -> None:
    if os.path.isdir(f"{folder}/previous") and not os.path.lexists(final):
        os.rename(f"{folder}/previous", final)
    discard(folder)


def _listing(directory: str) -> list[str]:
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
        _make_folders(self._parent)
        sweep(self._parent, only=name, spare=own)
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
        if not os.path.lexists(self._final) or (os.path.isdir(self._final) and not os.listdir(self._final)):
            return False
        if not holds_checkpoint(self._final):
            raise CheckpointExistsError(
                f"{self._final} exists and is not a checkpoint, so it is never replaced. Choose a new folder."
            )
        if not self._overwrite:
            raise exists_error(self._final)
        return True

    def _take_lock(self) -> int:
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
        fd = os.open(f"{self._data}/{MANIFEST}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            write_fully(fd, manifest)
            syscalls.sync_file(fd)
        finally:
            os.close(fd)
        replaces = self._overwrite and self._check_destination()
        if replaces:
            self._carry_over()
        syscalls.sync_folder(self._data)
        syscalls.flush_drive(self._data)
        try:
            if replaces:
                self._swap()
            else:
                os.rename(self._data, self._final)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise lost_race_error(self._final) from error
            raise
        try:
            syscalls.sync_folder(self._parent)
            syscalls.flush_drive(self._parent)
        except BaseException:
            self.abort(keep_files=True)  # the rename may not last, so the old checkpoint must
            raise
        self.abort()

    def _carry_over(self) -> None:
        """Keep what the user put beside the old checkpoint's own files."""
        for name in os.listdir(self._final):
            if not _OWN.fullmatch(name) and not os.path.lexists(f"{self._data}/{name}"):
                _clone(f"{self._final}/{name}", f"{self._data}/{name}")

    def _swap(self) -> None:
        if syscalls.exchange(self._data, self._final):
            return
        syscalls.sync_folder(self._parent)
        os.rename(self._final, f"{self._folder}/previous")
        syscalls.sync_folder(self._folder)
        os.rename(self._data, self._final)

    def abort(self, *, keep_files: bool = False) -> None:
        if (lock := self._lock) is None:
            return
        self._lock = None
        self._heartbeat.stop()
        # The lock goes first: NFS cannot delete a folder that holds an open file.
        with contextlib.suppress(OSError):
            os.close(lock)
        try:
            if not keep_files:
                _retire(self._folder, self._final)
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
