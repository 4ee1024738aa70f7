"""The hidden folder inside PATH in which the doctor writes, and its removal."""

import contextlib
import os
import secrets
import time
from dataclasses import dataclass

from zckpt.errors import CheckpointError
from zckpt.storage import locate
from zckpt.storage.base import Storage
from zckpt.storage.local import folders

_TRIES = 5
_PAUSE_SECONDS = 0.3


@dataclass(frozen=True)
class Scratch:
    """Only rank 0 creates it. So where the storage is not shared, the other machines have nothing to remove."""

    name: str
    #: How many of the folders that lead to it, from PATH upwards, are made for it.
    new_folders: int

    @staticmethod
    def choose(path: Storage) -> "Scratch":
        """A name that nothing has. This creates nothing."""
        missing = 0
        while not path.remote and not folders.exists(path.url):
            missing += 1
            path = path.parent()
        return Scratch(f".zckpt-doctor-{secrets.token_hex(8)}", missing)

    def remove(self, path: str, *, is_creator: bool) -> None:
        """Delete it, and the folders that were made for it unless they hold something else by now.

        Raises CheckpointError or OSError if something stays.
        """
        folder = locate(path)
        storage = folder.child(self.name)
        was_there = _is_there(storage)
        # Another rank may still be writing, or a request of one that was killed may be under way.
        for attempt in range(_TRIES):
            if not _is_there(storage):
                break
            if attempt:
                time.sleep(_PAUSE_SECONDS)
            _delete(storage)
        if _is_there(storage):
            raise CheckpointError("Some of the files cannot be deleted.")
        # On a machine that does not share the storage, folders of the same names are the user's own.
        if is_creator or was_there:
            for _ in range(self.new_folders):
                with contextlib.suppress(OSError):
                    os.rmdir(folder.url)
                folder = folder.parent()


def _is_there(storage: Storage) -> bool:
    if storage.remote:
        return any(storage.listing())
    return folders.exists(storage.url)


def _delete(storage: Storage) -> None:
    if storage.remote:
        with contextlib.suppress(FileNotFoundError):
            storage.remove()  # which takes all that lies below, as it takes a user's files in a checkpoint
    else:
        folders.delete(storage.url)  # `remove` needs renames and syncs, which may be what failed
