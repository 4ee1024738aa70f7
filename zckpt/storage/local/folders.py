"""Durable changes to folders."""

import contextlib
import logging
import os
import re
import shutil
import stat

from zckpt.storage.local import syscalls

log = logging.getLogger("zckpt")


def listing(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def exists(path: str) -> bool:
    """Unlike `os.path.lexists`, does not take a failing disk for an answer."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def settle(folder: str) -> None:
    """Make a folder's entries last through a loss of power."""
    syscalls.sync_folder(folder)
    syscalls.flush_drive(folder)


def make_folders(path: str) -> None:
    if not os.path.isdir(path):
        make_folders(parent := os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        syscalls.sync_folder(parent)


def delete(path: str) -> None:
    if os.path.islink(path):
        os.unlink(path)
        return
    with contextlib.suppress(OSError):  # some errors get past `ignore_errors`
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        log.warning("Could not delete all of %s; a later save will try again.", path)


def keep_mode(old: str, new: str) -> None:
    """A private folder's successor is private too, where the file system has modes."""
    with contextlib.suppress(OSError):
        os.chmod(new, stat.S_IMODE(os.stat(old).st_mode) | stat.S_IRWXU)


def carry_over(old: str, new: str, own: re.Pattern[str]) -> None:
    """Keep what the user put beside an old checkpoint's `own` files. The caller syncs `new` itself."""
    for name in os.listdir(old):
        if not own.fullmatch(name) and not os.path.lexists(f"{new}/{name}"):
            _clone(f"{old}/{name}", f"{new}/{name}")


def _clone(source: str, target: str) -> None:
    if os.path.isdir(source) and not os.path.islink(source):
        os.mkdir(target)
        for name in os.listdir(source):
            _clone(f"{source}/{name}", f"{target}/{name}")
        keep_mode(source, target)
        syscalls.sync_folder(target)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
        if not os.path.islink(target):
            with open(target, "rb") as file:
                syscalls.sync_file(file.fileno())
