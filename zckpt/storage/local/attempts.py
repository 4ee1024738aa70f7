"""The hidden folders that unfinished work lives in, and their removal once it has died.

An attempt at `NAME` lives in the sibling folder `.NAME.zckpt-ID`:

    lock        held by the coordinator; names its machine, and is touched as a heartbeat
    data/       the checkpoint; renaming it to NAME is the commit
    previous/   the old checkpoint, for a moment, where two paths cannot be swapped atomically
"""

import contextlib
import logging
import os
import re
import secrets
import socket
import time
from pathlib import Path

from zckpt.errors import CheckpointExistsError
from zckpt.storage import base
from zckpt.storage.base import Heartbeat
from zckpt.storage.local import syscalls
from zckpt.storage.local.folders import delete, exists, listing, settle
from zckpt.storage.local.sink import write_fully

log = logging.getLogger("zckpt")

#: The longest NAME that leaves room for the rest of an attempt's.
MAX_NAME_BYTES = 200
_ATTEMPT = re.compile(r"\.(.+)\.zckpt-[0-9a-f]{32}", re.DOTALL)
_TRASH = re.compile(r"\.zckpt-trash-[0-9a-f]{32}")


def attempt_name(name: str, attempt_id: str) -> str:
    return f".{name}.zckpt-{attempt_id}"


def is_hidden(name: str) -> bool:
    return bool(_ATTEMPT.fullmatch(name) or _TRASH.fullmatch(name))


class Claim:
    """Makes an attempt's folder, or takes it up again, and keeps sweeps away from it until `release`."""

    def __init__(self, folder: str, final: str) -> None:
        try:
            self._lock = _wait_for_lock(folder, final)
        except OSError:
            if not os.path.lexists(f"{folder}/data"):
                delete(folder)
            raise
        self._heartbeat = Heartbeat(lambda: os.utime(f"{folder}/lock"))

    def release(self) -> None:
        """Call this before deleting the folder: NFS cannot delete one that holds an open file."""
        self._heartbeat.stop()
        with contextlib.suppress(OSError):
            os.close(self._lock)


def _wait_for_lock(folder: str, final: str) -> int:
    # Until the lock is held, another job's sweep may take the folder for dead.
    for _ in range(20):
        with contextlib.ExitStack() as undo, contextlib.suppress(FileNotFoundError):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
            lock = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o666)
            undo.callback(os.close, lock)
            if syscalls.try_lock(lock) is not False and os.path.samestat(os.fstat(lock), os.stat(f"{folder}/lock")):
                os.ftruncate(lock, 0)
                write_fully(lock, _machine())
                undo.pop_all()
                return lock
        time.sleep(0.05)
    raise CheckpointExistsError(f"Another process is writing this same checkpoint to {final}. Wait for it.")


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
    _empty_trash(to_trash(path))


def to_trash(path: str) -> str:
    trash = os.path.join(os.path.dirname(path), f".zckpt-trash-{secrets.token_hex(16)}")
    os.rename(path, trash)
    return trash


def _empty_trash(trash: str) -> None:
    settle(os.path.dirname(trash))
    delete(trash)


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
            retire(folder, final)
    finally:
        os.close(lock)


def retire(folder: str, final: str) -> None:
    """Remove an attempt, once the old checkpoint is back in its place if it had been moved aside."""
    if _is_mid_swap(folder) and not exists(final):
        os.rename(f"{folder}/previous", final)
    discard(folder)


def _machine() -> bytes:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname().encode() + b" " + (boot.read_bytes() if boot.exists() else b"")
