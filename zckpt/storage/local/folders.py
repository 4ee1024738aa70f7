"""Durable changes to folders."""

import contextlib
import errno
import logging
import os
import re
import secrets
import shutil
import stat

from zckpt.errors import UsageError
from zckpt.storage.descriptors import Descriptor, no_fork
from zckpt.storage.local import syscalls
from zckpt.storage.local.caches import is_gone, refresh
from zckpt.storage.local.sink import create, write_fully

log = logging.getLogger("zckpt")

# How file systems refuse to rename a folder. mountpoint-s3 says EPERM, ENOTSUP or ENOSYS, and gcsfuse says EMFILE.
_NO_RENAMES = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMFILE, errno.EXDEV, errno.EINVAL)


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
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    # Another machine removed the folder while it was being read, and may have put another in its place.
    refresh(directory)
    return names_in(directory) if os.path.isdir(directory) else []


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
    syscalls.require_posix(path)
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        make_folders(parent)
        os.makedirs(path, exist_ok=True)
        syscalls.sync_folder(parent)


def rename(source: str, target: str) -> None:
    """As `os.rename`. An NFS server that restarts may get the request twice, and answer that the source is missing."""
    before = os.lstat(source)
    try:
        os.rename(source, target)
    except OSError as error:
        if not is_gone(error):
            raise
        refresh(target)
        if not (exists(target) and os.path.samestat(before, os.lstat(target))):
            raise


def replace_file(path: str, data: bytes) -> None:
    """Create or replace a small file, atomically and durably. Only one process may do so at a time."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.new")
    with create(draft) as file:
        write_fully(file.fd, data)
        syscalls.sync_file(file.fd)
    rename(draft, path)
    make_durable(folder)


def require_renames(scratch: str, final: str, *, of_folders: bool = True) -> None:
    """Try, inside the folder `scratch`, the rename that will commit `final`. Raises UsageError if it cannot be done."""
    source = f"{scratch}/{secrets.token_hex(4)}"
    target = f"{source}-renamed"
    # The folder has a file in it, since gcsfuse does rename empty ones.
    inside = "/file" if of_folders else ""
    if of_folders:
        os.mkdir(source)
    Descriptor.open(source + inside, os.O_WRONLY | os.O_CREAT).close()
    try:
        rename(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAMES:
            raise
        raise UsageError(
            f"The file system at {final} cannot rename {'folders' if of_folders else 'files'} "
            f"({errno.errorcode[error.errno]}), and that is how a checkpoint is committed. If it is a mounted bucket, "
            "as with mountpoint-s3 or gcsfuse, use the bucket's own s3:// or gs:// URL. Otherwise, and for other "
            "formats, write to another disk and copy the result. No checkpoint was written or removed."
        ) from error
    os.unlink(target + inside)
    if of_folders:
        os.rmdir(target)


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
