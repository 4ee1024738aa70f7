"""See what other machines have changed on NFS.

An NFS client remembers for up to 60 s what each name in a folder leads to, and also that a name leads nowhere. So it
may miss a new checkpoint, or find the old one under a name that another has taken. It asks the server again when a
folder or file is opened, which nfs(5) calls close-to-open consistency, and forgets the names of a folder that changed.
"""

import errno
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from zckpt.storage.descriptors import Descriptor

T = TypeVar("T")


def refresh(path: str) -> None:
    """Open each folder on the way to `path`, and that too if it is one. Any of them may have a stale name."""
    if not hasattr(os, "O_DIRECTORY"):
        return
    # Each operation on a checkpoint begins here, and pathlib would take several times as long as the system calls.
    folder = ""
    for name in (path if path.startswith("/") else f"./{path}").split("/"):
        folder += f"{name}/"
        try:
            if may_be_cached(os.stat(folder)):
                Descriptor.open(folder, os.O_RDONLY | os.O_DIRECTORY).close()
        except OSError:
            continue  # a folder that may not be read is still refreshed, and what comes next reports any real fault


def refreshing_if_missing(use: Callable[[str], T], path: str) -> T:
    """Return `use(path)`. That the path is missing or stale is believed only after a refresh."""
    try:
        return use(path)
    except OSError as error:
        if not is_gone(error):
            raise
    refresh(path)
    return use(path)


def is_gone(error: OSError) -> bool:
    """Whether an error says that a file is not there. NFS says ESTALE of one that another machine has removed."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


def may_be_cached(status: os.stat_result) -> bool:
    """Whether this result of `stat` may come from NFS. Linux gives that no device of its own, but the major 0."""
    return sys.platform != "linux" or os.major(status.st_dev) == 0
