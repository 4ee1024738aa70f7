"""The files and folders of a foreign source, on a disk or in an object store. Their errors name the file."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TypeAlias

from zckpt.convert.files.windows import Window, unreadable
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.sealing import lfs_remedy
from zckpt.storage.base import Listing, Storage
from zckpt.storage.local.storage import LocalStorage

_HEAD_BYTES = 128

#: The size and the `File.tag` of each file of one source that has been opened, by its path.
Versions: TypeAlias = dict[str, tuple[int, str | None]]


@contextlib.contextmanager
def interpreting(path: str, kind: str) -> Iterator[None]:
    """Report any error as damage to the file, since other projects' parsers raise errors of every class.

    `kind` says what the file should be, as in "an npz file".
    """
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename is not None:
            raise unreadable(path, error) from error
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise CorruptCheckpointError(
            f"{path} is damaged, or is not {kind}: {cause.rstrip('.'):.400}. Get another copy of it."
        ) from error


class InputFile:
    """A file of the source, given its storage or its local path. It holds nothing open, and threads can share it.

    Once the file has been changed or replaced, reading it raises CheckpointError.
    """

    def __init__(self, place: Storage | str, versions: Versions | None = None) -> None:
        storage = _storage_of(place)
        #: A path or a URL, for messages.
        self.path = storage.url
        self.name = os.path.basename(self.path)
        self.folder = Folder(storage.parent(), versions)
        try:
            self._file = storage.as_file()
        except OSError as error:
            raise unreadable(self.path, error) from error
        self.size = self._file.size
        self.folder.versions[self.path] = self.size, self._file.tag
        #: The first bytes, which tell the format.
        self.head = self.window(0, min(self.size, _HEAD_BYTES)).readall()
        remedy = lfs_remedy(self.head)
        if remedy:
            raise CorruptCheckpointError(f"{self.path} {remedy}.")

    def window(self, start: int, length: int) -> Window:
        """A range of the file. Raises ValueError if the file is too short for it."""
        if not 0 <= start <= start + length <= self.size:
            raise ValueError(f"it has {self.size:,} bytes, and should have at least {start + length:,}")
        return Window(self._file, start, length)

    def whole(self) -> Window:
        """All of the file."""
        return self.window(0, self.size)


class Folder:
    """A folder of the source, given its storage or its local path. It is listed once, and is empty if it is not there.

    Links are followed: Hugging Face's cache consists of them.
    """

    def __init__(self, place: Storage | str, versions: Versions | None = None) -> None:
        self.storage = _storage_of(place)
        #: Shared by all files and folders that are reached from this one.
        self.versions = {} if versions is None else versions
        #: A path or a URL, for messages.
        self.path = self.storage.url
        self.name = os.path.basename(self.path)
        self.remote = self.storage.remote

    @functools.cached_property
    def _listing(self) -> Listing:
        try:
            return self.storage.listing()
        except OSError as error:
            raise unreadable(self.path, error) from error

    @property
    def files(self) -> list[str]:
        """The names of the files directly inside, sorted."""
        return self._listing.files

    @property
    def folders(self) -> list[str]:
        """The names of the folders directly inside, sorted."""
        return self._listing.folders

    def child(self, name: str) -> "Folder":
        """The folder of this name inside."""
        return Folder(self.storage.child(name), self.versions)

    def parent(self) -> "Folder":
        """The folder that this lies in."""
        return Folder(self.storage.parent(), self.versions)

    def open(self, name: str) -> InputFile:
        """One of `files`."""
        file = InputFile(self.storage.child(name), self.versions)
        if "/" not in name:
            file.folder = self  # which may have been listed already
        return file

    def open_listed(self, name: object, listed_in: str) -> InputFile:
        """A file that the index `listed_in` names. It may lie in a folder inside this one, but not outside."""
        if not isinstance(name, str) or "\0" in name or any(part in ("", "..") for part in name.split("/")):
            raise CorruptCheckpointError(
                f"{listed_in} names the file {name!r:.200}, which does not lie inside its folder. "
                "Get another copy of it."
            )
        try:
            return self.open(name.removeprefix("./"))
        except CheckpointError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            raise CorruptCheckpointError(
                f"{listed_in} names the file {name!r:.200}, which is missing. Copy it again."
            ) from error.__cause__


def _storage_of(place: Storage | str) -> Storage:
    if isinstance(place, str):
        return LocalStorage(place)
    return place
