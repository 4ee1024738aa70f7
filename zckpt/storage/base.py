"""The interface that the engine sees. Failures are OSError; a missing key is FileNotFoundError.

To write a checkpoint, rank 0 calls `Storage.begin` and sends the attempt's ticket to all ranks. Each calls
`Storage.join`, writes its files into that sink, and finishes it. Rank 0 then commits the attempt with the manifest.
A key is a file's path inside a checkpoint.
"""

import contextlib
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from zckpt.errors import CheckpointError, CheckpointExistsError
from zckpt.format.digests import Bytes
from zckpt.format.sealing import SEAL

# Fills a buffer from an offset.
ReadInto: TypeAlias = Callable[[int, memoryview], None]

HEARTBEAT_SECONDS = 30.0
# How long an attempt must be silent to count as dead, where no lock can tell.
ABANDONED_SECONDS = 600.0
#: The name of a file in `index/`. One such file shows that a folder is, or was, a checkpoint.
PART_NAME = re.compile(r"\d{5,}\.json")


class WrongSizeError(OSError):
    """A file ends before the bytes that were asked for, or is longer than it may be."""


class FileChangedError(OSError):
    """A file is no longer the one that was first seen."""


class Listing(NamedTuple):
    """The names directly inside a folder or prefix."""

    folders: list[str]
    files: list[str]


class File(ABC):
    """One version of a file that has no digests, for threads to read at random.

    It holds nothing open. Once the file has been changed or replaced, reading it raises FileChangedError.
    """

    url: str
    remote: bool
    size: int
    #: Its ETag, time or checksum. With the size, it tells another process whether that has the same version.
    tag: str | None = None

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill a buffer from an offset."""

    @abstractmethod
    def borrow(self, start: int, stop: int) -> contextlib.AbstractContextManager[memoryview]:
        """A range of a few MiB, until the end of a `with` block. It suits a caller that picks some of its bytes."""

    def retained(self, start: int, stop: int) -> "File":
        """This file, made ready for reading a range of it twice, and nothing else."""
        return self

    def mapped(self) -> memoryview | None:
        """All of the file as memory that may be written without changing it; None if it cannot be mapped."""
        return None


class Repeatable(Iterable[Bytes]):
    """The pieces of a file, which `make` can produce anew from the first."""

    def __init__(self, make: Callable[[], Iterator[Bytes]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Bytes]:
        return self._make()


class Sink(ABC):
    """Where one rank puts the files of an attempt. Threads may write different keys at once."""

    @abstractmethod
    def write(self, key: str, pieces: Iterable[Bytes]) -> None:
        """Create a file. Each piece is valid only until the next is taken.

        An upload that the store breaks off is begun again, unless `pieces` is an iterator. See `Repeatable`.
        """

    @abstractmethod
    def link(self, key: str, source: "Storage", source_key: str) -> bool:
        """Create a file from another without moving its bytes through this process; False if that cannot be done."""

    @abstractmethod
    def reuse(self, key: str, source: "Storage", source_key: str, is_right: Callable[["Storage", str], bool]) -> bool:
        """As `link`, but the new file counts only if `is_right` finds it so. If not, `key` must be written instead."""

    @abstractmethod
    def adopt(self, key: str, size: int, is_right: Callable[["Storage", str], bool]) -> bool:
        """Keep a file that an interrupted run of this attempt left, if it is whole."""

    @abstractmethod
    def finish(self) -> None:
        """Make all that was written durable."""

    @abstractmethod
    def close(self) -> None:
        """Release what is held, finished or not."""


class Attempt(ABC):
    """An uncommitted checkpoint, held by the coordinator."""

    #: What `Storage.join` needs to find this attempt.
    ticket: str
    #: The folder of the attempt's files, seen from where its manifest will lie.
    root: str

    @abstractmethod
    def commit(self, manifest: bytes) -> None:
        """Make the checkpoint appear, whole and durably. Raises CheckpointExistsError if another job won."""

    @abstractmethod
    def abort(self, *, keep_files: bool = False) -> None:
        """Give the attempt up. Never raises, and never touches what was, or may have been, committed."""


class Storage(ABC):
    """A folder or prefix: one checkpoint, or the directory of a run."""

    url: str
    remote: bool

    @abstractmethod
    def child(self, name: str) -> "Storage":
        """The folder of this name inside. It need not exist."""

    @abstractmethod
    def parent(self) -> "Storage":
        """The folder that this lies in. That of a root or of a bucket is itself."""

    @abstractmethod
    def listing(self) -> Listing:
        """The names directly inside, sorted; none if this does not exist or is a file. Links are followed."""

    @abstractmethod
    def as_file(self) -> File:
        """The file that lies at this path in the place of a folder. Raises FileNotFoundError if there is none."""

    @abstractmethod
    def children(self) -> list[str]:
        """The names of the folders directly inside; none if this one does not exist."""

    @abstractmethod
    def holds_checkpoint(self) -> bool:
        """Whether a checkpoint was committed here, even if it has been damaged since."""

    def is_occupied(self) -> bool:
        """Whether something is here that no unfinished save can have left. False where that cannot be told."""
        return False

    def committed(self) -> "Storage":
        """Where to read the checkpoint from: here, unless an overwrite was interrupted."""
        return self

    def spooled(self) -> contextlib.AbstractContextManager["Storage"]:
        """This storage, made ready for reading the same ranges twice."""
        return contextlib.nullcontext(self)

    @abstractmethod
    def read(self, key: str, limit: int) -> bytes:
        """A whole file. Raises WrongSizeError, without reading it, if it is longer than `limit`."""

    @abstractmethod
    def size(self, key: str) -> int:
        """A file's length in bytes."""

    @abstractmethod
    def open(self, key: str, ranges: Sequence[tuple[int, int]]) -> contextlib.AbstractContextManager[ReadInto]:
        """Prepare to read these ascending (start, stop) ranges, in order, each in one or several calls."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Create or replace one small file that is no part of a checkpoint, atomically and durably."""

    @abstractmethod
    def begin(self, attempt_id: str, *, overwrite: bool) -> Attempt:
        """Start an attempt. An id that was used before resumes that attempt."""

    @abstractmethod
    def join(self, ticket: str) -> Sink:
        """A sink for this rank's files. Raises FileNotFoundError if this process cannot see the attempt."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the checkpoint, so that at each moment it is either whole or not there, also after an error.

        Where it is a symbolic link, only the link goes.
        """

    @abstractmethod
    def rename(self, name: str) -> None:
        """Give the checkpoint another name in the same directory. Of a symbolic link, only the link is renamed."""

    @abstractmethod
    def sweep(self) -> None:
        """Remove what dead attempts and interrupted deletions left of the checkpoints in this directory."""

    @abstractmethod
    def unfinished(self) -> list[str]:
        """The children that are attempts or deletions, under way or cut short."""

    def free_bytes(self) -> int | None:
        """The space that is left here; None where there is no known limit."""
        return None

    def reclaimable_bytes(self) -> int:
        """The space that `remove` would free."""
        return 0

    def require_space(self, need: int, reclaimable: int = 0) -> None:
        """Raise CheckpointError unless `need` bytes fit, once `reclaimable` bytes have been freed."""
        free = self.free_bytes()
        if free is not None and need > free + reclaimable:
            raise CheckpointError(
                f"No space for {self.url}: it needs {need:,} bytes, and the disk has {free + reclaimable:,} to spare. "
                f"Free {need - free - reclaimable:,} more, or save elsewhere. Nothing was written or removed."
            )


def looks_like_a_manifest(data: bytes) -> bool:
    """Whether a file begins as a manifest of zckpt's does, even one that has been damaged or reformatted."""
    name_of_seal = SEAL.strip(b'{":')
    return b'"%s"' % name_of_seal in data[:128]


def exists_error(url: str) -> CheckpointExistsError:
    """For a path that held a checkpoint when the save began."""
    return CheckpointExistsError(
        f"A checkpoint already exists at {url}. Choose another path, or pass overwrite=True to replace it."
    )


def lost_race_error(url: str) -> CheckpointExistsError:
    """For a path that another job took while the save ran."""
    return CheckpointExistsError(
        f"Another job saved to {url} while this save ran, and its checkpoint stands. Give each job its own path."
    )


class Heartbeat:
    """Shows other machines that an attempt is alive, by calling `beat` now and then on a thread."""

    def __init__(self, beat: Callable[[], object]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(beat,), name="zckpt-heartbeat", daemon=True)
        with contextlib.suppress(RuntimeError):  # see `threads.run_all`
            self._thread.start()

    def _run(self, beat: Callable[[], object]) -> None:
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # one missed beat is no harm, and the save will meet the fault itself
                beat()

    def stop(self) -> None:
        """Return once no beat is under way, and none will follow."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
