"""Zip files, which is what npz and torch.save write.

A zip is its members end to end, each behind a local header, and then a directory that lists them all again.
"""

import struct
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, cast

from zckpt.convert.files.windows import PIECE_BYTES, Window

MAGIC = b"PK"

_LOCAL_MAGIC = b"PK\x03\x04"
_END_MAGIC = b"PK\x05\x06"
# The magic, and the lengths of the name and of the extra fields that follow the header.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# The id and the length of an extra field.
_FIELD_HEADER = struct.Struct("<2sH")
_END_RECORD_BYTES = 22
_ZIP64_FIELD_BYTES = 20
# A member's bytes may be followed by a descriptor that repeats its checksum and its sizes.
_DESCRIPTOR_BYTES = (0, 12, 16, 20, 24)
_ALIGNMENT = 64


class Archive:
    """A zip file in a window. Raises ValueError, or one of `zipfile`'s errors, where it is damaged."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._zip = zipfile.ZipFile(window.rest())
        self.members = self._zip.infolist()
        self.comment = self._zip.comment
        self.remote = window.remote
        #: Where each member begins, and then the directory.
        self._starts = {member.header_offset for member in self.members} | {self._zip.start_dir}

    def check_directory(self, members: Iterable[zipfile.ZipInfo]) -> None:
        """Refuse a directory that renames one of these members, or hides one after them or at the file's start.

        It has no checksum, and `zipfile` believes it. Each member costs a read, and is checked anyway when it is used.
        """
        self._refuse_hidden([0])
        for member in members:
            self._data_start(member)

    def _data_start(self, member: zipfile.ZipInfo) -> int:
        name, data_start = self._local_header(member.header_offset)
        if name.isascii() and name.decode() != member.orig_filename:
            raise ValueError(f"its directory calls the member {name.decode()!r} {member.orig_filename!r}")
        self._refuse_hidden([data_start + member.compress_size + length for length in _DESCRIPTOR_BYTES])
        return data_start

    def _refuse_hidden(self, starts: list[int]) -> None:
        """`starts` are the places at one of which the next member, or the directory, should begin."""
        if not self._starts.isdisjoint(starts):
            return
        for start in starts:
            if self._has(_LOCAL_MAGIC, start):
                name, _ = self._local_header(start)
                raise ValueError(f"its directory does not list the member {name.decode(errors='replace')!r}")

    def has_trailing_bytes(self) -> bool:
        """Whether anything follows the directory and the comment."""
        return not self._has(_END_MAGIC, self._window.length - len(self.comment) - _END_RECORD_BYTES)

    def open(self, member: zipfile.ZipInfo) -> IO[bytes]:
        """A member as a file. Reading it to its end checks its CRC-32."""
        return self._zip.open(member)

    def peek(self, member: zipfile.ZipInfo) -> IO[bytes]:
        """A member as a file, for its first bytes. Unlike with `open`, threads need not take turns at a stored one."""
        if is_stored(member):
            return cast(IO[bytes], self.window_of(member))
        return self.open(member)

    def read(self, member: zipfile.ZipInfo) -> bytes:
        """A small member, checked."""
        return self._zip.read(member)

    def pieces(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        """A member of any size, inflated if need be. Taking the last piece checks its CRC-32."""
        self._data_start(member)
        with self.open(member) as stream:
            while piece := stream.read(PIECE_BYTES):
                yield piece

    def window_of(self, member: zipfile.ZipInfo) -> Window:
        """Where the bytes of a member that is not compressed lie."""
        return self._window.part(self._data_start(member), member.file_size)

    def _has(self, magic: bytes, offset: int) -> bool:
        is_inside = 0 <= offset <= self._window.length - len(magic)
        return is_inside and self._window.part(offset, len(magic)).readall() == magic

    def _local_header(self, offset: int) -> tuple[bytes, int]:
        """The name of the member at this offset, and where its bytes begin."""
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(self._window.part(offset, _LOCAL_HEADER.size).readall())
        if magic != _LOCAL_MAGIC:
            raise ValueError(f"no member begins at byte {offset:,}, where its directory has one")
        name_start = offset + _LOCAL_HEADER.size
        return self._window.part(name_start, name_bytes).readall(), name_start + name_bytes + extra_bytes


def is_stored(member: zipfile.ZipInfo) -> bool:
    """Whether a member lies in the zip as it is, without compression."""
    return member.compress_type == zipfile.ZIP_STORED


def require_crc(member: zipfile.ZipInfo, crc: int) -> None:
    """Raise ValueError unless this is the checksum that the directory has for the member."""
    if crc != member.CRC:
        raise ValueError(f"its member {member.filename!r} does not match its CRC-32")


def add_member(archive: zipfile.ZipFile, file: IO[bytes], name: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Append a member whose bytes are aligned, so that readers can map them. `file` is what `archive` writes to."""
    header_bytes = _LOCAL_HEADER.size + len(name.encode()) + _FIELD_HEADER.size + _ZIP64_FIELD_BYTES
    padding = -(file.tell() + header_bytes) % _ALIGNMENT
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    member.extra = _FIELD_HEADER.pack(b"FB", padding) + bytes(padding)  # the field that torch pads with
    with archive.open(member, "w", force_zip64=True) as stream:
        for piece in pieces:
            stream.write(piece)
    member.extra = b""  # the directory needs no padding
