"""Arrays that lie in the members of an npz file or of a file from `torch.save`, and when their checksums are tested.

A CRC-32 covers a whole member, so a rank that needs a part of one cannot test it without reading the rest. It is tested
once this process has announced reads of nearly as many bytes as the member has. A conversion tests all that it uses.
"""

import threading
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from zckpt.convert.files import archives
from zckpt.convert.files.archives import Archive
from zckpt.convert.files.buffers import FileBuffer, require_room
from zckpt.convert.files.inputs import interpreting
from zckpt.convert.files.spool import Spool
from zckpt.convert.files.windows import Window
from zckpt.engine.state.buffers import Buffer
from zckpt.format.dtypes import ITEMSIZE, Array
from zckpt.plan.boxes import Box, Index, volume

# So many bytes more are read for the sake of a checksum. A member of this size is therefore always tested.
_SPARE_BYTES = 64 << 10


@dataclass(frozen=True)
class Origin:
    """What all members of one file have in common."""

    #: The file and what it should be, as `interpreting` takes them.
    path: str
    kind: str
    #: Whether to test a member however little of it is read.
    tests_all: bool


class Member(ABC):
    """The bytes of one array or storage. Nothing is read until they are needed. Threads may share it."""

    def __init__(self, origin: Origin, size: int) -> None:
        self.size = size
        self._origin = origin
        self._window: Window | None = None
        self._is_tested = False
        self._announced: dict[Hashable, int] = {}
        self._lock = threading.RLock()

    @abstractmethod
    def _locate(self) -> Window:
        """Where the bytes lie, once all that surrounds them has been checked."""

    def _tested(self, window: Window) -> Window:
        """Test the checksum, if there is one, and return where to read the same bytes again."""
        return window

    def window(self) -> Window:
        """Where the bytes lie. They may not have been tested."""
        with self._lock:
            if self._window is None:
                with interpreting(self._origin.path, self._origin.kind):
                    self._window = self._locate()
            return self._window

    def tested_window(self) -> Window:
        """Where the bytes lie. Raises CorruptCheckpointError if they do not match their checksum."""
        with self._lock:
            if not self._is_tested:
                with interpreting(self._origin.path, self._origin.kind):
                    self._window = self._tested(self.window())
                self._is_tested = True
            return self.window()

    def announce(self, reads: Mapping[Hashable, int]) -> None:
        """Check all that can be before some reads. Each has a key, by which it counts once, and a number of bytes."""
        with self._lock:
            if self._is_tested:
                return
            self._announced.update(reads)
            if self._origin.tests_all or sum(self._announced.values()) + _SPARE_BYTES >= self.size:
                self.tested_window()
            else:
                self.window()


class ZipMember(Member):
    """One that is compressed can only be read from its start, so it is inflated into the spool, which tests it."""

    def __init__(
        self, origin: Origin, archive: Archive, entry: zipfile.ZipInfo, spool: Spool, *, has_crc: bool = True
    ) -> None:
        super().__init__(origin, entry.file_size)
        self._archive = archive
        self._entry = entry
        self._spool = spool
        self._has_crc = has_crc

    def _locate(self) -> Window:
        if archives.is_stored(self._entry):
            window = self._archive.window_of(self._entry)
        else:
            window = self._spool.append(self._archive.pieces(self._entry)).part(0, self.size)
        del self._archive  # DCP has a zip for each chunk, and their directories add up
        return window

    def _tested(self, window: Window) -> Window:
        if self._has_crc and archives.is_stored(self._entry):
            window = window.retained()
            archives.require_crc(self._entry, window.crc32())
        return window


@dataclass(frozen=True)
class MemberArray(Buffer):
    """An array in a member. Two that are equal are the same elements. Raises ValueError if it does not fit."""

    member: Member
    #: In bytes.
    start: int
    dtype: str
    shape: Index
    #: In elements.
    strides: Index
    is_big_endian: bool

    def __post_init__(self) -> None:
        if self.start < 0:
            raise ValueError("a tensor begins before its storage")
        require_room(self.shape, self.strides, ITEMSIZE[self.dtype], self.member.size - self.start)

    def check(self, boxes: Sequence[Box]) -> None:
        """For `Stored.check`."""
        itemsize = ITEMSIZE[self.dtype]
        reads: dict[Hashable, int] = {
            (self.start, self.strides, box): volume(box) * itemsize for box in boxes if volume(box)
        }
        if reads:
            self.member.announce(reads)

    def read(self, box: Box, out: Array) -> None:
        """The elements come in this machine's byte order."""
        if not out.size:
            return
        window = self.member.window().rest(self.start)
        FileBuffer(window, self.shape, out.itemsize, self.strides).read(box, out)
        if self.is_big_endian:
            _swap_bytes(out, self.dtype)


def _swap_bytes(values: Array, dtype: str) -> None:
    if dtype.startswith("complex"):  # two numbers, which keep their order
        values = values.view(dtype)
    values.byteswap(inplace=True)
