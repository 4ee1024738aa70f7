"""The hidden folders that unfinished work lives in, and their removal once it has died.

An attempt at `NAME` lives in the sibling folder `.NAME.zckpt-ID`:

    lock        held by the coordinator; names its machine, and is touched as a heartbeat
    data/       the checkpoint; renaming it to NAME is the commit
    previous/   the old checkpoint, for a moment, where two paths cannot be swapped atomically

A folder that is to be deleted is first renamed to `.zckpt-trash-ID`, so that no half of it is ever seen under its name.
"""

import contextlib
import logging
import os
import re
import secrets
import socket
import time
import weakref
from pathlib import Path

from zckpt.errors import CheckpointExistsError
from zckpt.storage import base
from zckpt.storage.base import Heartbeat
from zckpt.storage.descriptors import Descriptor, no_fork
from zckpt.storage.local import syscalls
from zckpt.storage.local.caches import is_gone
from zckpt.storage.local.folders import delete, exists, listing, make_durable, rename
from zckpt.storage.local.sink import write_fully

log = logging.getLogger("zckpt")

#: The longest NAME that leaves room for the rest of an attempt's.
MAX_NAME_BYTES = 200
_ATTEMPT = re.compile(r"\.(?P<name>.+)\.zckpt-[0-9a-f]{32}", re.DOTALL)
_TRASH = re.compile(r"\.zckpt-trash-[0-9a-f]{32}")


def attempt_name(name: str, attempt_id: str) -> str:
    """The name of the folder for an attempt at the checkpoint `name`."""
    return f".{name}.zckpt-{attempt_id}"


def is_hidden(name: str) -> bool:
    """Whether a name is that of an attempt or of trash."""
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
        _claims[os.path.realpath(folder)] = self

    @property
    def is_held(self) -> bool:
        """False after `release`, and in a forked child."""
        return self._lock.fd >= 0

    def release(self) -> None:
        """Call this before deleting the folder: NFS cannot delete one that holds an open file."""
        self._heartbeat.stop()
        self._lock.close_quietly()


# This process's claims, by the real paths of their folders.
_claims: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()


def _is_claimed_here(folder: str) -> bool:
    """Its lock cannot tell: some file systems have none, and others grant a process the one that it holds already."""
    claim = _claims.get(os.path.realpath(folder))
    return claim is not None and claim.is_held


def _wait_for_lock(folder: str, final: str) -> Descriptor:
    # Until the lock is held, another job's sweep may take the folder for dead, and lock or remove it.
    for _ in range(20):
        with contextlib.suppress(FileNotFoundError):
            lock = _take_lock(folder)
            if lock is not None:
                return lock
        time.sleep(0.05)
    raise CheckpointExistsError(f"Another process is writing this same checkpoint to {final}. Wait for it.")


def _take_lock(folder: str) -> Descriptor | None:
    """Make the folder if need be, lock it, and write this machine's name into the lock. None if it is taken."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    with contextlib.ExitStack() as on_failure:
        lock = on_failure.enter_context(Descriptor.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT))
        if syscalls.try_lock(lock.fd) is False:
            return None
        if not os.path.samestat(os.fstat(lock.fd), os.stat(f"{folder}/lock")):
            return None  # the folder was removed and made again since the file was opened
        os.ftruncate(lock.fd, 0)
        write_fully(lock.fd, _machine())
        # NFS sends the name at a close. Until then other machines see an empty lock, and take it for their own.
        lock.duplicate().close()
        on_failure.pop_all()
        return lock


def displaced(path: str) -> str | None:
    """The old checkpoint, if an overwrite moved it aside and has not put the new one in its place."""
    if os.path.lexists(path):
        return None
    parent, name = os.path.split(path)
    for folder in listing(parent):
        if _checkpoint_name(folder) == name and _is_mid_swap(os.path.join(parent, folder)):
            return os.path.join(parent, folder, "previous")
    return None


def _checkpoint_name(folder: str) -> str | None:
    """The reverse of `attempt_name`; None for a folder that is no attempt."""
    match = _ATTEMPT.fullmatch(folder)
    return match["name"] if match else None


def _is_mid_swap(folder: str) -> bool:
    """Whether an attempt holds both the old checkpoint and the new one.

    Once `data` has been committed, `previous` never counts again, even if the user then deletes its successor.
    """
    return {"previous", "data"} <= set(listing(folder))


def discard(path: str) -> None:
    """Delete a folder, or a symbolic link to one, by way of the trash. If it cannot be renamed, it stays whole."""
    _empty_trash(_to_trash_after_successor(path))


def _to_trash_after_successor(path: str) -> str:
    # Make its successor durable first: that may come from a process that died between its rename and its fsync.
    syscalls.sync_folder(os.path.dirname(path))
    return to_trash(path)


def to_trash(path: str) -> str:
    """Rename a folder so that any sweep deletes it, and return its new path."""
    trash = os.path.join(os.path.dirname(path), f".zckpt-trash-{secrets.token_hex(16)}")
    rename(path, trash)
    return trash


def _empty_trash(trash: str) -> None:
    make_durable(os.path.dirname(trash))
    delete(trash)


def sweep(directory: str, *, only: str | None = None, spare: str | None = None) -> None:
    """Remove trash and dead attempts; with `only`, just the attempts at that name. The folder `spare` stays."""
    for folder in listing(directory):
        path = os.path.join(directory, folder)
        name = _checkpoint_name(folder)
        try:
            if _TRASH.fullmatch(folder):
                _empty_trash(path)
            elif name is not None and only in (None, name) and folder != spare:
                _remove_if_dead(path, os.path.join(directory, name))
        except OSError as error:
            if not is_gone(error):  # otherwise its owner, or another sweep, was faster
                log.warning("Could not clean up %s: %s", path, error)


def _remove_if_dead(folder: str, final: str) -> None:
    if os.path.islink(folder) or _is_claimed_here(folder):
        return
    with Descriptor.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as lock:
        if not _is_dead(lock):
            return
        _put_back(folder, final)
        trash = _to_trash_after_successor(folder)
    # Only now: NFS would rename the open lock to .nfsXXXX, and keep its folder.
    _empty_trash(trash)


def _is_dead(lock: Descriptor) -> bool:
    """Whether an attempt's owner has gone. The lock, if it is free, stays taken until it is closed."""
    is_free = syscalls.try_lock(lock.fd)
    if is_free is False:
        return False
    if is_free and _machine().startswith(os.pread(lock.fd, 512, 0)):
        return True
    # Some network file systems have no locks, or lock within one machine only. Then the heartbeat decides.
    return time.time() - os.fstat(lock.fd).st_mtime > base.ABANDONED_SECONDS


def retire(folder: str, final: str) -> None:
    """Remove an attempt, once the old checkpoint is back in its place if it had been moved aside."""
    _put_back(folder, final)
    discard(folder)


def _put_back(folder: str, final: str) -> None:
    if _is_mid_swap(folder) and not exists(final):
        rename(f"{folder}/previous", final)


def _machine() -> bytes:
    """What tells this machine, since it last started, from any other."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    name = socket.gethostname().encode() + b" "
    if not boot_id.exists():
        return name
    with no_fork():
        return name + boot_id.read_bytes()
