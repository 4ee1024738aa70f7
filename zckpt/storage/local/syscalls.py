"""System calls that `os` lacks, or that differ between platforms."""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Callable

from zckpt.errors import UsageError
from zckpt.storage.descriptors import Descriptor

try:
    import fcntl
    import resource
except ImportError:
    #: False on Windows. Only writing needs the calls here, but reading imports them.
    IS_POSIX = False
else:
    IS_POSIX = True

_LIBC = ctypes.CDLL(None, use_errno=True) if IS_POSIX else None
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_SYNC_FILE_RANGE_WRITE = 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)

_sync_file_range = getattr(_LIBC, "sync_file_range", None)
if _sync_file_range:
    _sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


def require_posix(path: str) -> None:
    """Call this before anything at `path` is created, renamed or removed."""
    if not IS_POSIX:
        raise UsageError(
            f"zckpt cannot change {path}: on Windows it only reads folders, since a safe commit needs POSIX locks "
            "and folder syncs. Write from Linux, macOS or WSL."
        )


def start_writeback(fd: int, offset: int, length: int) -> None:
    """Have the disk start on these bytes now; a length of 0 means all. Only a hint: `sync_file` reports failures."""
    if _sync_file_range:
        _sync_file_range(fd, offset, length, _SYNC_FILE_RANGE_WRITE)


def drop_from_cache(fd: int) -> None:
    """Free those of a file's pages that are on the disk already. It is only a hint."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def sync_file(fd: int) -> None:
    """Wait until a file's bytes are on the disk.

    Never retry this: after a failure Linux marks the lost pages clean, and a second call succeeds.
    """
    os.fsync(fd)


def sync_folder(path: str) -> None:
    """Wait until a folder's entries are on the disk."""
    _sync_if_supported(path, os.O_DIRECTORY, os.fsync)


def flush_drive(path: str) -> None:
    """Empty the drive's own cache on macOS, where fsync stops short of it."""
    if sys.platform == "darwin":
        _sync_if_supported(path, 0, lambda fd: fcntl.fcntl(fd, fcntl.F_FULLFSYNC))


def _sync_if_supported(path: str, flags: int, sync: Callable[[int], object]) -> None:
    """SMB and some FUSE file systems cannot sync a folder, or flush their drive."""
    with Descriptor.open(path, os.O_RDONLY | flags) as opened:
        try:
            sync(opened.fd)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


def exchange(first: str, second: str) -> bool:
    """Swap two paths atomically; False where the platform or the file system cannot."""
    if _LIBC is None or not hasattr(_LIBC, "renameat2"):
        return False
    if _LIBC.renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in _UNSUPPORTED:
        return False
    raise OSError(code, os.strerror(code), first, None, second)


def descriptor_limit() -> int | None:
    """How many files this process may have open; None for any number."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if allowed == resource.RLIM_INFINITY else allowed


def try_lock(fd: int) -> bool | None:
    """Whether the lock was free and is now ours; None where the file system has no locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
