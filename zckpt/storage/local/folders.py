"""Durable changes to folders."""

import contextlib
import logging
import os
import re
import shutil
import stat

from zckpt.storage.descriptors import Descriptor, no_fork
from zckpt.storage.local import syscalls

log = logging.getLogger("zckpt")


def names_in(folder: str) -> list[str]:
    """As `os.listdir`, for which a forked child could inherit a descriptor."""
    with no_fork():
        return os.listdir(folder)


def listing(directory: str) -> list[str]:
    """The names in a folder; none if there is no such folder."""
    try:
        return names_in(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def exists(path: str) -> bool:
    """As `os.path.lexists`, except that a failing disk raises, and does not count as a missing path."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def make_durable(folder: str) -> None:
    """Make a folder's entries last through a loss of power."""
    syscalls.sync_folder(folder)
    syscalls.flush_drive(folder)


def make_folders(path: str) -> None:
    """Make a folder and those above it, durably."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        make_folders(parent)
        os.makedirs(path, exist_ok=True)
        syscalls.sync_folder(parent)


def delete(path: str) -> None:
    """Delete all that can be of a folder, and log if something stays. No symbolic link is followed."""
    if os.path.islink(path):
        os.unlink(path)
        return
    with contextlib.suppress(OSError):
        _delete_tree(path)
    if os.path.lexists(path):
        log.warning("Could not delete all of %s; a later save will try again.", path)


def _delete_tree(name: str, **parent: int) -> None:
    """As `shutil.rmtree`, but with descriptors that no child inherits. A fork could not wait for a whole deletion."""
    with Descriptor.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, **parent) as folder:
        with no_fork(), os.scandir(folder.fd) as found:
            entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in found]
        for child, is_folder in entries:
            with contextlib.suppress(OSError):
                if is_folder:
                    _delete_tree(child, dir_fd=folder.fd)
                else:
                    os.unlink(child, dir_fd=folder.fd)
    os.rmdir(name, **parent)


def keep_mode(old: str, new: str) -> None:
    """Give `new` the mode of `old`, so that a private folder stays private, where the file system has modes."""
    with contextlib.suppress(OSError):
        os.chmod(new, stat.S_IMODE(os.stat(old).st_mode) | stat.S_IRWXU)


def carry_over(old: str, new: str, own: re.Pattern[str]) -> None:
    """Keep what the user put beside an old checkpoint's `own` files. The caller syncs `new` itself."""
    for name in names_in(old):
        if not own.fullmatch(name) and not os.path.lexists(f"{new}/{name}"):
            _clone(f"{old}/{name}", f"{new}/{name}")


def _clone(source: str, target: str) -> None:
    """Hard-link a file or a tree, and copy what cannot be linked."""
    if os.path.isdir(source) and not os.path.islink(source):
        os.mkdir(target)
        for name in names_in(source):
            _clone(f"{source}/{name}", f"{target}/{name}")
        keep_mode(source, target)
        syscalls.sync_folder(target)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        with no_fork():
            shutil.copy2(source, target, follow_symlinks=False)
        if not os.path.islink(target):
            with Descriptor.open(target, os.O_RDONLY) as file:
                syscalls.sync_file(file.fd)
